"""Streaming a Transformers model's answer, and timing it."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from time import perf_counter
from typing import Any

import torch
from transformers import AutoTokenizer, TextStreamer

from mixedq.errors import CheckpointError, MixedQError

_GREEDY = 1e-5  # a lower temperature would overflow the logits
_WARM_UP = 16  # tokens of the prompt that run first, so that compiling and checking kernels is not timed


@dataclass(frozen=True)
class Timing:
    prompt_tokens: int
    prompt_seconds: float  # until the first new token
    new_tokens: int
    decode_seconds: float  # from the first new token to the last

    def __str__(self) -> str:
        prompt = f"prompt {self.prompt_tokens} tokens at {self.prompt_tokens / self.prompt_seconds:.1f} tokens/s"
        rate = f" at {(self.new_tokens - 1) / self.decode_seconds:.1f} tokens/s" if self.new_tokens > 1 else ""
        return f"{prompt}; generated {self.new_tokens}{rate}"


class _Streamer(TextStreamer):
    def __init__(self, tokenizer: Any, show: Callable[[str], None] | None) -> None:
        super().__init__(tokenizer, skip_prompt=True, skip_special_tokens=True)
        self.show, self.times = show, list[float]()

    def put(self, value: torch.Tensor) -> None:
        self.times.append(perf_counter())
        super().put(value)

    def on_finalized_text(self, text: str, stream_end: bool = False) -> None:
        if self.show:
            self.show(text)


def load_tokenizer(model: str, revision: str | None = None, trust_remote_code: bool = False) -> Any:
    source = str(path) if (path := Path(model).expanduser()).is_dir() else model
    try:
        tokenizer = AutoTokenizer.from_pretrained(source, revision=revision, trust_remote_code=trust_remote_code)
    except Exception as error:  # each kind of tokenizer fails in its own way
        reason = str(error).strip().partition("\n")[0]
        raise CheckpointError(f"{model} has no usable tokenizer ({reason}). Copy the float model's into it.") from error
    if len(tokenizer) <= len(tokenizer.all_special_ids) + 1:  # some are built empty when their files are absent
        raise CheckpointError(f"{model} has no tokenizer files. Copy the float model's into it.")
    return tokenizer


def generate(
    model: Any,
    tokenizer: Any,
    prompt: str,
    show: Callable[[str], None] | None,
    max_tokens: int,
    temperature: float = 0.0,
    chat: bool = True,
) -> Timing:
    if chat and tokenizer.chat_template:
        messages = [{"role": "user", "content": prompt}]
        inputs = tokenizer.apply_chat_template(
            messages, add_generation_prompt=True, return_tensors="pt", return_dict=True
        )
    else:
        inputs = tokenizer(prompt, return_tensors="pt")
    length = inputs["input_ids"].shape[1]
    context = getattr(model.config.get_text_config(), "max_position_embeddings", None) or length + max_tokens
    if length >= context:
        raise MixedQError(f"The prompt has {length} tokens, and the model's context holds {context}. Shorten it.")
    streamer = _Streamer(tokenizer, show)
    sampling = {"do_sample": True, "temperature": temperature} if temperature > _GREEDY else {"do_sample": False}
    fixed = {
        "num_beams": 1,  # a checkpoint may ask for more, which cannot be streamed
        "num_return_sequences": 1,
        "pad_token_id": tokenizer.eos_token_id if tokenizer.pad_token_id is None else tokenizer.pad_token_id,
    }
    inputs = inputs.to(model.device)
    with torch.inference_mode():
        opening = {name: ids[:, :_WARM_UP] for name, ids in inputs.items()}
        model.generate(**opening, **fixed, do_sample=False, max_new_tokens=min(2, context - length))
        model.generate(
            **inputs, **fixed, **sampling, max_new_tokens=min(max_tokens, context - length), streamer=streamer
        )
    start, first, *_ = streamer.times
    return Timing(length, first - start, len(streamer.times) - 1, streamer.times[-1] - first)
