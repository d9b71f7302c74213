"""Tiny models with a tokenizer of bytes, and the outlier channels that real models have."""

import subprocess
from contextlib import contextmanager
from pathlib import Path

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

import mixedq
from mixedq.quantizer.job import Job

TEXT = Path(__file__).parents[2] / "LICENSE"
_SIZES = {
    "vocab_size": 256, "hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 2, "num_attention_heads": 4,
    "num_key_value_heads": 2, "head_dim": 32, "max_position_embeddings": 256, "initializer_range": 0.06,
    "bos_token_id": None, "eos_token_id": None, "pad_token_id": None,
}  # fmt: skip
_EXPERTS = {"intermediate_size": 128, "num_local_experts": 4, "num_experts_per_tok": 2}
KINDS = {
    "llama": {"tie_word_embeddings": True},
    "qwen2": {},  # biases
    "gemma2": {"sliding_window": 16},  # norms of `1 + weight`, before and after each part, and two kinds of mask
    "phi3": {},  # stored fused
    "olmo2": {},  # no norm in front of its layers
    "gptj": {"rotary_dim": 16},  # parallel parts, and blocks that return tuples
    "gpt2": {},  # transposed weights
    "mixtral": _EXPERTS,
    "granitemoe": _EXPERTS | {"residual_multiplier": 0.5},  # stacked experts
    "granitemoeshared": _EXPERTS | {"shared_intermediate_size": 128},
    "gpt_oss": _EXPERTS | {"sliding_window": 16},  # transposed, interleaved stacks with biases
    "qwen2_moe": {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 128,
                  "shared_expert_intermediate_size": 128},
}  # fmt: skip


def tokenizer():
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    core = Tokenizer(models.BPE({letter: index for index, letter in enumerate(alphabet)}, []))
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=core)


def build(folder, kind="llama", dtype=torch.bfloat16, **sizes):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **_SIZES | KINDS[kind] | sizes)
    model = transformers.AutoModelForCausalLM.from_config(config)
    with torch.no_grad():
        for name, tensor in model.named_parameters():
            if name.endswith("bias"):
                tensor.normal_(std=0.05)
            elif tensor.dim() == 1 and ("layers" in name or ".h." in name):
                tensor.add_(0.2 * torch.randn_like(tensor))[::37] *= 5
    model.to(dtype).save_pretrained(folder)
    tokenizer().save_pretrained(folder)
    return folder


def quantize(model, out, recipe=None, calibrate=True, **options):
    """Return what the command says."""
    said = []
    data = {"calibration": TEXT, "tokens": 1024, "window": 64} if calibrate else {}
    Job(str(model), out, recipe, device="cpu", say=said.append, **data | options).run()
    return "\n".join(said)


@contextmanager
def piped_text():
    """What a shell makes of `<(cat TEXT)`."""
    with subprocess.Popen(["cat", TEXT], stdout=subprocess.PIPE) as process:
        yield Path(f"/dev/fd/{process.stdout.fileno()}")


def held_out():
    return torch.tensor(tokenizer()(TEXT.read_text()[-700:])["input_ids"][:256]).view(4, 64)


def logits(model):
    if isinstance(model, Path):
        model = mixedq.load(model, device="cpu", dtype="float32")
    with torch.no_grad():
        return model(input_ids=held_out()).logits.float()


def stock(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
