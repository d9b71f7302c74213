"""Text files as windows of tokens."""

import json
import re
from collections.abc import Iterator
from io import TextIOWrapper
from itertools import chain
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from mixedq.errors import MixedQError

LONGEST_RECORD = 2**26  # characters in one JSON line
_PIECE = 2**16  # characters of plain text that are tokenized at once
_RECORD = 'Each line is {"text": "..."} or {"messages": [{"role": "...", "content": "..."}, ...]}.'


class Text:
    """The first `most` tokens of a file that has at least `least`. It is read once, as a pipe must be."""

    def __init__(self, path: Path, tokenizer: Any, most: int, least: int = 2) -> None:
        ids: list[int] = []
        try:
            for piece in _token_pieces(path, tokenizer):
                ids += piece
                if len(ids) >= most:
                    break
        except UnicodeError as error:
            raise MixedQError(f"{path} is not UTF-8 text ({error}). Give plain text or JSON lines.") from error
        except OSError as error:
            raise MixedQError(f"{path} cannot be read: {error.strerror}. Give a file of text or JSON lines.") from error
        if len(ids) < least:
            found = f"is too short: it has {len(ids)} tokens" if ids else "is empty"
            raise MixedQError(f"{path} {found}. Give text of at least {least} tokens.")
        self.ids = torch.tensor(ids[:most])
        # Models that were trained with a first token lose their footing without it.
        self.start = [token for token in tokenizer("a")["input_ids"][:1] if token == tokenizer.bos_token_id]

    def windows(self, tokens: int, window: int) -> Tensor:
        """Up to `tokens` token ids as [windows, length], evenly spaced over the text."""
        length = min(min(window, tokens) - len(self.start), len(self.ids))
        available = self.ids.unfold(0, length, length)
        count = min(len(available), max(tokens // window, 1))
        chosen = available[torch.arange(count) * len(available) // count]
        return torch.cat([chosen.new_tensor(self.start).expand(count, -1), chosen], 1)


def context_length(model: Any, window: int) -> int:
    """The window, or as much of it as the model has positions for."""
    return min(window, getattr(model.config.get_text_config(), "max_position_embeddings", None) or window)


def require_language_model(model: Any, windows: Tensor, name: str) -> None:
    if not model.can_generate() or model.config.is_encoder_decoder:
        raise MixedQError(f"{name} is a {type(model).__name__}. Only causal language models can be run on text.")
    if (highest := int(windows.max())) >= (size := model.get_input_embeddings().num_embeddings):
        raise MixedQError(f"{name} has {size} tokens, but the tokenizer gave token {highest}. Use the model's own.")


def _token_pieces(path: Path, tokenizer: Any) -> Iterator[list[int]]:
    def encode(text: str) -> list[int]:
        return tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]

    with path.expanduser().open("rb") as raw, TextIOWrapper(raw, json.detect_encoding(raw.peek())) as file:
        head = ""
        while not head.strip() and (line := file.readline(_PIECE)):
            head = head[-_PIECE:] + line
        if not head.strip():
            return
        if path.suffix.lower() in (".json", ".jsonl", ".ndjson") or re.match(r'\s*(\[\s*)?\{\s*"', head):
            head += "" if head.endswith("\n") else file.readline(LONGEST_RECORD)
            lines = chain(head.removesuffix("\n").split("\n"), iter(lambda: file.readline(LONGEST_RECORD), ""))
            for number, line in enumerate(lines, 1):
                if line.strip():
                    yield from map(encode, _cut(iter([_record_text(line, tokenizer, f"{path}, line {number},")])))
        else:
            yield from map(encode, _cut(chain([head], iter(lambda: file.read(_PIECE), ""))))


def _cut(texts: Iterator[str]) -> Iterator[str]:
    """The same text in short pieces that end at the end of a word, where tokenizers cut too."""
    rest = ""
    for text in texts:
        for start in range(0, len(text), _PIECE):
            rest += text[start : start + _PIECE]
            if len(rest) > _PIECE:
                words = re.match(r"(?s).*\w(?= )", rest)
                yield rest[: (end := words.end() if words else len(rest))]
                rest = rest[end:]
    yield rest


def _record_text(line: str, tokenizer: Any, where: str) -> str:
    try:
        record = json.loads(line)
    except (ValueError, RecursionError) as error:
        problem = (
            f"is longer than {LONGEST_RECORD} characters" if len(line) >= LONGEST_RECORD else "is not JSON on its own"
        )
        raise MixedQError(f"{where} {problem}. {_RECORD}") from error
    content = (record.get("messages") or record.get("text")) if isinstance(record, dict) else record
    if isinstance(content, str):
        text = content + "\n\n" if content.strip() else ""
    elif content and isinstance(content, list) and all(isinstance(m, dict) and "role" in m for m in content):
        text = _chat_text(content, tokenizer, where)
    else:
        raise MixedQError(f"{where} has neither text nor messages. {_RECORD}")
    return text.encode(errors="replace").decode()  # JSON can spell half a surrogate pair


def _chat_text(messages: list[dict[str, Any]], tokenizer: Any, where: str) -> str:
    if not tokenizer.chat_template:
        return "".join(f"{message.get('content') or ''}\n\n" for message in messages)
    try:
        return tokenizer.apply_chat_template(messages, tokenize=False)
    except Exception as error:  # a template raises what it likes
        raise MixedQError(f"{where} does not fit the model's chat template: {error}. {_RECORD}") from error
