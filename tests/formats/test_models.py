"""Fused layers and experts, whole, against Transformers on the same numbers as floats."""

import json

import pytest
import torch
import transformers
from safetensors.torch import load_file
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import mixedq
from mixedq import MixedQConfig
from mixedq.layouts import LinearLayout
from mixedq.loader import Loader
from tests.exported import EXPORTED, edited_copy, relative_error
from tests.formats.building import FP4_VALUES, FP8, fp8, integers, pack, scales, spread, under, write

IDS = torch.arange(12)[None] * 5
SIZES = {
    "vocab_size": 64, "hidden_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 2,
    "num_experts_per_tok": 2, "initializer_range": 0.1, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2,
}  # fmt: skip
STACK = "model.layers.0.mlp.experts"


def tiny(kind, **fields):
    model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(kind, **SIZES | fields))
    for name, parameter in model.requires_grad_(False).named_parameters():
        if "bias" in name:
            parameter.normal_(std=0.3)
    return model.eval()


def saved(folder, model, tensors, description):
    return write(
        folder, tensors, config=json.loads(model.config.to_json_string()) | {"quantization_config": description}
    )


def logits(folder, recipe=None):
    model = mixedq.load(folder, recipe, device="cpu", dtype=torch.float32)
    return model(IDS).logits, {row.name: row for row in mixedq.report(model)}


@pytest.fixture(params=["reference", "default"])
def any_kernel(request):
    if request.param == "reference":
        request.getfixturevalue("reference_kernel")


@pytest.mark.parametrize("width", [64, 96])
def test_gpt_oss_equals_transformers(tmp_path, width, any_kernel):
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    model = tiny("gpt_oss", intermediate_size=width, num_local_experts=4, head_dim=32)
    tensors = dict(model.state_dict())
    for name in (f"{STACK}.gate_up_proj", f"{STACK}.down_proj"):
        experts, inputs, outputs = tensors[name].shape
        blocks = integers(0, 255, experts, outputs, inputs // 32, 16).byte()
        exponents = integers(123, 126, *blocks.shape[:3]).byte()  # large enough to reach the activation's limit
        tensors.pop(name).copy_(convert_moe_packed_tensors(blocks, exponents, dtype=torch.float32))
        tensors |= {f"{name}_blocks": blocks, f"{name}_scales": exponents}
    got, rows = logits(saved(tmp_path, model, tensors, {"quant_method": "mxfp4"}))
    assert rows[STACK].scheme == "W4A16_MXFP4"
    assert relative_error(got, model(IDS).logits) < 1e-4


def nvfp4(matrix, level):
    """Fill a float matrix with random NVFP4 values, and return their tensors."""
    codes, blocks = integers(0, 15, *matrix.shape), scales(len(matrix), matrix.shape[1] // 16).to(FP8)
    matrix.copy_(FP4_VALUES[codes] * spread(blocks, 1, 16, matrix.shape) * level)
    return {"weight": pack(codes, 4, torch.uint8), "weight_scale": blocks, "weight_scale_2": torch.tensor(level)}


def per_channel_fp8(matrix):
    codes, scale = fp8(*matrix.shape), scales(*matrix.shape[:-1], 1) / 500
    matrix.copy_(codes.float() * scale)
    return {"weight": codes, "weight_scale": scale}


def moe(experts=4):
    return tiny("qwen3_moe", moe_intermediate_size=32, num_experts=experts)


def one_by_one(model, encode):
    tensors = dict(model.state_dict())
    gate_up, down = tensors.pop(f"{STACK}.gate_up_proj"), tensors.pop(f"{STACK}.down_proj")
    for index in range(len(down)):
        for role, matrix in zip(("gate", "up", "down"), (*gate_up[index].chunk(2), down[index]), strict=True):
            tensors |= under(f"{STACK}.{index}.{role}_proj", **encode(index, role, matrix))
    return tensors


def test_each_experts_projection_keeps_its_own_global_scale(tmp_path, any_kernel):
    model = moe()
    tensors = one_by_one(
        model, lambda index, role, matrix: nvfp4(matrix, (1 + index) * (0.04 if role == "up" else 0.02))
    )
    got, _ = logits(saved(tmp_path, model, tensors, {"quant_algo": "W4A16_NVFP4"}))
    assert relative_error(got, model(IDS).logits) < 1e-4


def test_experts_and_their_projections_may_differ_in_scheme(tmp_path, any_kernel):
    model, table = moe(), {}

    def encode(index, role, matrix):
        if index == 3 or (index, role) == (2, "down"):
            return {"weight": matrix}
        table[f"{STACK}.{index}.{role}_proj"] = {"quant_algo": "W8A16_FP8" if role == "gate" else "W4A16_NVFP4"}
        return per_channel_fp8(matrix) if role == "gate" else nvfp4(matrix, 0.04)

    tensors = one_by_one(model, encode)
    got, _ = logits(saved(tmp_path, model, tensors, {"quant_algo": "MIXED_PRECISION", "quantized_layers": table}))
    assert relative_error(got, model(IDS).logits) < 1e-4


@pytest.mark.parametrize("transposed", [False, True])
def test_stacked_experts(tmp_path, transposed, any_kernel):
    model = moe()
    tensors = dict(model.state_dict())
    for name in (f"{STACK}.gate_up_proj", f"{STACK}.down_proj"):
        codes, scale = (t.mT if transposed else t for t in per_channel_fp8(tensors[name]).values())
        tensors |= {name: codes, f"{name}_weight_scale": scale}
    got, rows = logits(saved(tmp_path, model, tensors, {"quant_algo": "W8A16_FP8"}))
    assert rows[STACK].scheme == "W8A16_FP8"
    assert relative_error(got, model(IDS).logits) < 1e-4


@pytest.mark.parametrize(
    ("kind", "fields"),
    [
        ("qwen3_moe", {"moe_intermediate_size": 32, "num_experts": 4}),
        ("mixtral", {"intermediate_size": 32, "num_local_experts": 4}),
        ("granitemoe", {"intermediate_size": 32, "num_local_experts": 4}),
        ("gpt_oss", {"intermediate_size": 64, "num_local_experts": 4, "head_dim": 32}),
    ],
)
def test_recipes_quantize_experts(tmp_path, kind, fields, reference_kernel):
    model = tiny(kind, **fields)
    model.save_pretrained(tmp_path)
    expected = model(IDS).logits
    got, rows = logits(tmp_path, "*.experts=W8A8,*.experts.*.down_proj=W8A16")
    quantized = {row.scheme for row in rows.values()} - {"FLOAT"}
    assert quantized == {"gate W8A8_DYNAMIC; up W8A8_DYNAMIC; down W8A16"}
    assert 0 < relative_error(got, expected) < 0.02
    assert relative_error(mixedq.quantize(model, "*.experts=W8A8,*.experts.*.down_proj=W8A16")(IDS).logits, got) < 1e-5


def fused_layer(folder, name, outputs):
    config = MixedQConfig.from_pretrained(folder)
    loader = Loader(config, torch.float32, "cpu")
    layer = loader.linear(name, LinearLayout(outputs, 64))
    list(loader.feed(config.checkpoint.read()))
    loader.finish()
    return layer


def test_gate_and_up_with_global_scales_a_factor_of_two_apart(tmp_path, any_kernel):
    matrix, x = torch.empty(32, 64), torch.randn(3, 64)
    tensors = under("mlp.gate_proj", **nvfp4(matrix[:16], 0.5)) | under("mlp.up_proj", **nvfp4(matrix[16:], 1.0))
    layer = fused_layer(write(tmp_path, tensors, hf_quant_config={"quant_algo": "W4A16_NVFP4"}), "mlp.gate_up_proj", 32)
    assert len(layer.parts) == 1
    assert relative_error(layer(x), x @ matrix.T) < 1e-5


def static_fp8(x, codes, weight_scale, input_scale):
    return (x / input_scale).clamp(-448, 448).to(FP8).float() * input_scale @ (codes.float() * weight_scale).T


@pytest.mark.parametrize(("input_scales", "gemms"), [((0.01, 0.01, 0.01), 1), ((0.01, 0.003, 0.007), 3)])
def test_q_k_and_v_with_three_scales(tmp_path, input_scales, gemms, any_kernel):
    tensors, x, expected = {}, torch.randn(3, 64), []
    for letter, scale, input_scale in zip("qkv", (0.3, 1.0, 0.07), input_scales, strict=True):
        parts = {"weight": fp8(16, 64), "weight_scale": torch.tensor(scale), "input_scale": torch.tensor(input_scale)}
        tensors |= under(f"attn.{letter}_proj", **parts)
        expected.append(static_fp8(x, *parts.values()))
    layer = fused_layer(write(tmp_path, tensors, hf_quant_config={"quant_algo": "FP8"}), "attn.qkv_proj", 48)
    assert len(layer.parts) == gemms
    assert relative_error(layer(x), torch.cat(expected, 1)) < 1e-5


def test_a_layer_fused_on_disk_with_one_scale(tmp_path, any_kernel):
    parts = {"weight": fp8(48, 64), "weight_scale": torch.tensor(0.3), "input_scale": torch.tensor(0.01)}
    write(tmp_path, under("attn.qkv_proj", **parts), hf_quant_config={"quant_algo": "FP8"})
    x = torch.randn(3, 64)
    assert relative_error(fused_layer(tmp_path, "attn.qkv_proj", 48)(x), static_fp8(x, *parts.values())) < 1e-5


@pytest.mark.parametrize("excluded", ["k", "qkv"])
def test_a_fused_layer_with_float_parts(tmp_path, excluded, any_kernel):
    matrix, x, tensors = torch.randn(48, 64), torch.randn(3, 64), {}
    for letter, part in zip("qkv", matrix.chunk(3), strict=True):
        tensors |= under(f"attn.{letter}_proj", **({"weight": part} if letter in excluded else per_channel_fp8(part)))
    description = {"quant_algo": "W8A16_FP8", "exclude_modules": [f"attn.{letter}_proj" for letter in excluded]}
    layer = fused_layer(write(tmp_path, tensors, hf_quant_config=description), "attn.qkv_proj", 48)
    assert layer is None if excluded == "qkv" else relative_error(layer(x), x @ matrix.T) < 1e-5


@pytest.mark.parametrize("layer", ["model.embed_tokens", "model.layers.0.mlp.gate"])
def test_a_quantized_weight_for_a_float_parameter_is_dequantized_and_reported(tmp_path, layer, reference_kernel):
    model = moe()
    tensors = model.state_dict() | under(layer, **per_channel_fp8(model.get_submodule(layer).weight))
    loaded = mixedq.load(saved(tmp_path, model, tensors, {"quant_algo": "W8A16_FP8"}), device="cpu", dtype="float32")
    assert relative_error(loaded(IDS).logits, model(IDS).logits) < 1e-5
    assert any(note.startswith(layer) and "dequantized" in note for note in mixedq.report(loaded).notes)


@pytest.mark.parametrize("spelling", ["k_proj.k_scale", "qkv_proj.k_scale", "kv_scale", "attn.k_scale"])
def test_cache_scales_are_kept_and_a_float_cache_is_reported(tmp_path, spelling, reference_kernel):
    old, new = (f"model.layers.0.self_attn.{name}" for name in ("k_proj.k_scale", spelling))
    edited_copy("modelopt/fp8_kv", tmp_path, lambda tensors: tensors.update({new: tensors.pop(old)}))
    config = MixedQConfig.from_pretrained(tmp_path)
    loader = Loader(config, torch.float32, "cpu")
    list(loader.feed(config.checkpoint.read()))
    assert loader.cache_scales[new] == load_file(EXPORTED["modelopt/fp8_kv"].path / "model.safetensors")[old]
    assert "cache stays float" in str(mixedq.report(mixedq.load(tmp_path, device="cpu")))


class LiveBytes(TorchDispatchMode):
    """The most bytes that CPU tensors made inside it held at one time."""

    def __init__(self):
        super().__init__()
        self.storages, self.peak = {}, 0

    def now(self):
        self.storages = {reference: size for reference, size in self.storages.items() if not reference.expired()}
        return sum(self.storages.values())

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **kwargs or {})
        for tensor in tree_leaves(result):
            if isinstance(tensor, torch.Tensor) and tensor.is_cpu and tensor.untyped_storage().nbytes() > 1024:
                self.storages[StorageWeakRef(tensor.untyped_storage())] = tensor.untyped_storage().nbytes()
                self.peak = max(self.peak, self.now())
        return result


def test_64_experts_peak_near_their_final_size(tmp_path):
    model = tiny("qwen3_moe", hidden_size=256, moe_intermediate_size=128, num_experts=64, head_dim=16)
    tensors = one_by_one(model, lambda index, role, matrix: nvfp4(matrix, 0.02))
    saved(tmp_path, model, tensors, {"quant_algo": "W4A16_NVFP4"})
    mixedq.load(tmp_path, device="cpu", dtype=torch.float32)  # the first use also checks the kernel
    with LiveBytes() as memory:
        loaded = mixedq.load(tmp_path, device="cpu", dtype=torch.float32)
    experts = sum(tensor.nbytes for name, tensor in tensors.items() if name.startswith(STACK))
    floats = sum(parameter.nbytes for parameter in loaded.parameters())
    assert experts < memory.now() < 1.1 * experts + floats  # so no second layout survives
    assert memory.peak < 1.3 * memory.now()
