"""Tiny models with seeded random weights."""

import json
import re

import torch

import mixedq
from mixedq.layers import QuantizedModule
from tests.diffusion.ranks import ROOT
from tests.exported import DIFFUSION, edited_copy

FLUX_FP8 = DIFFUSION["modelopt/flux_fp8"]
POLICY = {
    "schema_version": 1, "type": "first_last_n", "index_space": "denoising_loop_iteration", "scope": ["transformer"],
    "default_mode": "native", "first_steps": {"count": 2, "mode": "a16"}, "last_steps": {"count": 1, "mode": "a16"},
    "overlap": "a16", "reasoner": "a16",
}  # fmt: skip


def load(path, recipe=None, **options):
    return mixedq.load(path, recipe, "cpu", torch.float32, **options)


def quantized_names(model):
    return {name for name, module in model.named_modules() if isinstance(module, QuantizedModule)}


def flux_inputs(exported=FLUX_FP8):
    return {name.removeprefix("inputs."): t for name, t in exported.expected.items() if name.startswith("inputs.")}


def flux_fields():
    fields = json.loads((FLUX_FP8.path / "config.json").read_text())
    return {name: value for name, value in fields.items() if name != "quantization_config"}


def flux_with_policy(folder, policy=POLICY):
    def edit(config):
        config["quantization_config"]["runtime"] = {"diffusion_step_policy": policy}

    return edited_copy("modelopt/flux_fp8", folder, config=edit)


def tokenizers():
    from transformers import CLIPTokenizer, T5Tokenizer

    letters = "abcdefghijklmnopqrstuvwxyz"
    words = ["<|startoftext|>", "!", "<|endoftext|>", *letters, *(f"{letter}</w>" for letter in letters)]
    clip = CLIPTokenizer({word: index for index, word in enumerate(words)}, [], model_max_length=16)
    pieces = [(piece, -1.0) for piece in ("<pad>", "</s>", "<unk>", "▁", *letters)]
    return clip, T5Tokenizer(pieces, extra_ids=0, model_max_length=16)


def flux_pipeline():
    import diffusers
    import transformers

    torch.manual_seed(0)
    clip = transformers.CLIPTextConfig(
        vocab_size=64, hidden_size=32, intermediate_size=64, num_hidden_layers=1, num_attention_heads=2,
        max_position_embeddings=16, bos_token_id=0, eos_token_id=2,
    )  # fmt: skip
    t5 = transformers.T5Config(vocab_size=64, d_model=64, d_kv=32, d_ff=128, num_layers=1, num_heads=2)
    first, second = tokenizers()
    return diffusers.FluxPipeline(
        scheduler=diffusers.FlowMatchEulerDiscreteScheduler(),
        vae=diffusers.AutoencoderKL(block_out_channels=[16], norm_num_groups=4, shift_factor=0.0).eval(),
        text_encoder=transformers.CLIPTextModel(clip).eval(),
        tokenizer=first,
        text_encoder_2=transformers.T5EncoderModel(t5).eval(),
        tokenizer_2=second,
        transformer=diffusers.FluxTransformer2DModel.from_config(flux_fields()).eval(),
    )


def draw(pipeline, steps=8, seed=0, **options):
    pipeline.set_progress_bar_config(disable=True)
    options = {"height": 8, "width": 8, "max_sequence_length": 16, "output_type": "latent"} | options
    return pipeline("a cat", num_inference_steps=steps, generator=torch.Generator().manual_seed(seed), **options).images


def watch(layer):
    """For each call of a quantized linear, whether its output is that of float activations, by plain arithmetic."""
    modes, weight = [], layer.weight.clone()

    def record(layer, inputs, output):
        exact = torch.nn.functional.linear(inputs[0], weight, layer.bias)
        modes.append(bool((output - exact).norm() < 1e-4 * exact.norm()))

    layer.register_forward_hook(record)
    return modes


SHAPE = {
    "vocab_size": 96, "hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 1, "num_attention_heads": 4,
    "num_key_value_heads": 2, "head_dim": 32, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2,
}  # fmt: skip


def language_model(kind="llama", **fields):
    import transformers

    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **SHAPE | fields)
    return transformers.AutoModelForCausalLM.from_config(config).eval()


def held_bytes(model):
    return sum(tensor.nbytes for tensor in (*model.parameters(), *model.buffers()))


def example(page, language):
    """A page's code blocks in one language. Those marked `py` need ranks or an engine."""
    return "\n".join(re.findall(rf"^```{language}\n(.*?)^```", (ROOT / "docs" / page).read_text(), re.M | re.S))
