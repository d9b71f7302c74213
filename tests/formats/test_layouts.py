"""The layouts that the exporters' checkpoints do not cover, each against its formula."""

from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from mixedq import CheckpointError, MixedQConfig
from mixedq.layers import QuantizedLinear
from mixedq.schemes import Rule
from tests.exported import relative_error
from tests.formats.building import (
    FP4_VALUES,
    FP8,
    assert_means,
    fp8,
    integers,
    modelslim_layer,
    one_layer,
    pack,
    read,
    scales,
    spread,
    under,
    write,
)  # fmt: skip

COMPRESSED = Path(__file__).parent / "compressed"
OUTPUTS = load_file(COMPRESSED / "outputs.safetensors")


@pytest.mark.parametrize("layer", sorted({name.partition(".")[0] for name in OUTPUTS}))
def test_compressed_tensors_layers_equal_the_library(layer, reference_kernel):
    module = QuantizedLinear.of(read(COMPRESSED, layer))
    assert relative_error(module(OUTPUTS[f"{layer}.input"]), OUTPUTS[f"{layer}.output"]) < 1e-5


def compressed(weights, inputs=None, layout="pack-quantized", **fields):
    group = {"targets": ["Linear"], "weights": weights, "input_activations": inputs}
    return {"quant_method": "compressed-tensors", "format": layout, "config_groups": {"g": group}, **fields}


def test_compressed_tensors_activation_order(tmp_path):
    codes, scale, groups = integers(-8, 7, 8, 64), scales(8, 4).bfloat16(), torch.randperm(64) // 16
    description = compressed({"num_bits": 4, "strategy": "group", "group_size": 16, "actorder": "group"})
    parts = {"weight_packed": pack(codes + 8, 4, torch.int32), "weight_scale": scale, "weight_g_idx": groups.int()}
    weight = one_layer(tmp_path, description, **parts)
    assert_means(weight, "W4A16", codes * scale.float()[:, groups])
    assert weight.scales.dtype == torch.bfloat16


def test_compressed_tensors_file_with_a_rule_of_its_own(tmp_path):
    notes = {"rule": "AMAX", "divisor": 127.0, "ties_away": False}
    inputs = {"strategy": "token", "dynamic": True, "observer_kwargs": notes}
    description = compressed({"strategy": "channel"}, inputs, "int-quantized+mixedq")
    weight = one_layer(tmp_path, description, weight=integers(-128, 127, 8, 32).char(), weight_scale=scales(8, 1))
    assert weight.scheme.activation.divisor == 127


def test_a_shared_rotation_is_not_lent_to_norms_or_embeddings(tmp_path):
    step = {"targets": ["Linear"], "location": "input"}
    rotations = {"config_groups": {"r": {"type": "random-matrix", "head_dim": 4, "apply": [step]}}}
    matrix, weight = torch.randn(4, 4), torch.randn(8, 8)
    tensors = {f"{layer}.weight": weight for layer in ("a", "b", "embed_tokens", "mlp.gate")}
    tensors |= {"a.r_input.weight": matrix, "norm.weight": torch.ones(8)}
    write(
        tmp_path,
        tensors,
        config={"quantization_config": {"quant_method": "compressed-tensors", "transform_config": rotations}},
    )
    assert_means(read(tmp_path, "b"), "FLOAT", weight @ torch.block_diag(matrix, matrix).T)
    layers = MixedQConfig.from_pretrained(tmp_path).checkpoint.layers
    assert [list(layers[name]) for name in ("norm", "embed_tokens", "mlp.gate")] == [["weight"]] * 3


def test_the_same_int8_weights_as_modelslim_and_as_compressed_tensors(tmp_path):
    parts = {"weight": integers(-128, 127, 8, 32).char(), "weight_scale": scales(8, 1)}
    description = compressed({"strategy": "channel"}, {"strategy": "token", "dynamic": True}, "int-quantized")
    for weight in (
        one_layer(tmp_path / "a", description, **parts),
        modelslim_layer(tmp_path / "b", "W8A8_DYNAMIC", **parts),
    ):
        assert_means(weight, "W8A8_DYNAMIC", parts["weight"] * parts["weight_scale"])


def gptq_parts(bits, group, stored_offset, shuffled=False, inputs=64):
    codes, groups = integers(0, 2**bits - 1, 16, inputs), -(-inputs // group)
    zeros, scale = integers(0, 2**bits - 1, 16, groups), (scales(16, groups) - 1).half()
    zeros[0, 0], zeros[1, 0] = 0, 2**bits - 1
    index = (torch.randperm(inputs) if shuffled else torch.arange(inputs)) // group
    parts = {
        "qweight": pack(codes, bits, torch.int32).T,
        "qzeros": pack(zeros.T - stored_offset, bits, torch.int32),
        "scales": scale.T,
        "g_idx": index.int(),
    }
    return parts, (codes - zeros[:, index]) * scale.float()[:, index]


@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize(("layout", "offset"), [("gptq", 1), ("gptq_v2", 0)])
@pytest.mark.parametrize(("group", "shuffled"), [(16, False), (16, True), (-1, False), (-1, True), (48, True)])
def test_gptq(tmp_path, bits, layout, offset, group, shuffled):
    parts, matrix = gptq_parts(bits, group if group > 0 else 64, offset, shuffled)
    fields = {"bits": bits, "group_size": group, "sym": False, "desc_act": shuffled, "checkpoint_format": layout}
    weight = one_layer(tmp_path, {"quant_method": "gptq", **fields}, **parts)
    assert_means(weight, f"W{bits}A16", matrix)
    x = torch.randn(3, 64)
    assert relative_error(weight.linear(x), x @ matrix.T) < 1e-5


def test_gptq_tensors_outrank_a_description_that_forgets_order_and_zero_points(tmp_path):
    parts, matrix = gptq_parts(4, 16, 1, shuffled=True)
    write(tmp_path, under("layer", **parts), quantize_config={"bits": 4, "group_size": 16, "sym": True})
    assert_means(read(tmp_path), "W4A16", matrix)


def test_gptq_groups_of_unequal_size_are_refused(tmp_path):
    parts, _ = gptq_parts(4, 16, 1)
    parts["g_idx"][0] = 3
    with pytest.raises(CheckpointError, match=r"layer layer.*g_idx"):
        one_layer(tmp_path, {"quant_method": "gptq", "bits": 4, "group_size": 16}, **parts)


def test_gptq_dynamic_overrides(tmp_path):
    (four, four_matrix), (eight, eight_matrix) = gptq_parts(4, 16, 1), gptq_parts(8, 32, 1)
    tensors = under("mlp.up", **four) | under("mlp.down", **eight) | under("mlp.skip", weight=torch.ones(4, 4))
    dynamic = {r"-:.*skip": {}, r"+:.*\.(down|skip)": {"bits": 8, "group_size": 32}}
    write(tmp_path, tensors, quantize_config={"bits": 4, "group_size": 16, "dynamic": dynamic})
    assert_means(read(tmp_path, "mlp.up"), "W4A16", four_matrix)
    assert_means(read(tmp_path, "mlp.down"), "W8A16", eight_matrix)
    assert_means(read(tmp_path, "mlp.skip"), "FLOAT", torch.ones(4, 4))


def test_awq_described_in_its_own_file(tmp_path):
    codes, zeros, scale = integers(0, 15, 16, 64), integers(0, 15, 16, 2), scales(16, 2).half()
    order = (torch.arange(2)[:, None] * 8 + torch.tensor([0, 2, 4, 6, 1, 3, 5, 7])).flatten()
    qweight, qzeros = (pack(fields[order].T, 4, torch.int32) for fields in (codes, zeros))
    description = {"w_bit": 4, "q_group_size": 32, "zero_point": True, "version": "GEMM"}
    write(tmp_path, under("layer", qweight=qweight, qzeros=qzeros, scales=scale.T), quant_config=description)
    assert_means(
        read(tmp_path), "W4A16", (codes - spread(zeros, 1, 32, codes.shape)) * spread(scale, 1, 32, codes.shape)
    )


@pytest.mark.parametrize("stored_as", [torch.float32, torch.float8_e8m0fnu, torch.uint8])
@pytest.mark.parametrize(("shape", "block"), [((130, 200), [128, 128]), ((64, 96), [32, 64]), ((5, 64), [1, 32])])
def test_block_fp8_with_ragged_blocks_and_power_of_two_scales(tmp_path, shape, block, stored_as):
    codes, powers = fp8(*shape), integers(-9, 2, -(-shape[0] // block[0]), -(-shape[1] // block[1]))
    scale = 2.0**powers if stored_as == torch.float32 else (powers + 127).byte().view(stored_as)
    description = {"quant_method": "fp8", "weight_block_size": block, "scale_fmt": "ue8m0"}
    weight = one_layer(tmp_path, description, weight=codes, weight_scale_inv=scale)
    assert_means(weight, "FP8_BLOCK", codes.float() * spread(2.0**powers, *block, shape))
    assert (weight.scheme.activation.rule, weight.scheme.activation.group) == (Rule.POWER_UP, block[1])


def test_a_block_size_is_never_guessed_from_the_shapes(tmp_path):
    with pytest.raises(CheckpointError, match=r"weight_scale_inv of shape \[4, 4\] where \[2, 2\]"):
        description = {"quant_method": "fp8", "weight_block_size": [128, 128]}
        one_layer(tmp_path, description, weight=fp8(256, 256), weight_scale_inv=scales(4, 4))


def test_fp8_with_one_scale_for_the_layer(tmp_path):
    codes, description = fp8(8, 32), {"quant_method": "fp8", "activation_scheme": "static"}
    weight = one_layer(
        tmp_path, description, weight=codes, weight_scale=torch.tensor(0.5), input_scale=torch.tensor(3.0)
    )
    assert_means(weight, "FP8_STATIC", codes.float() / 2)
    assert weight.input_scale == 3


def test_fp8_model_with_fp4_experts(tmp_path):
    codes, powers, layer = integers(0, 15, 8, 64), integers(-3, 3, 8, 2), "layers.0.ffn.experts.3.w1"
    scale = (powers + 127).byte().view(torch.float8_e8m0fnu)
    description = {"quant_method": "fp8", "weight_block_size": [128, 128], "scale_fmt": "ue8m0"}
    tensors = under(layer, weight=pack(codes, 4, torch.int8), scale=scale)
    write(tmp_path, tensors, config={"expert_dtype": "fp4", "quantization_config": description})
    assert_means(read(tmp_path, layer), "W4A8_MXFP", FP4_VALUES[codes] * spread(2.0**powers, 1, 32, codes.shape))


def modelopt(algorithm, **fields):
    return {"quant_method": "modelopt", "quant_algo": algorithm, **fields}


@pytest.mark.parametrize("algorithm", ["W4A16_MXFP4", "W4A8_MXFP4_FP8", "W4A16_NVFP4", "W4A8_NVFP4_FP8"])
def test_modelopt_fp4_weights_with_other_inputs(tmp_path, algorithm):
    codes = integers(0, 15, 8, 64)
    parts = {"weight": pack(codes, 4, torch.uint8), "input_scale": torch.tensor(0.25)}
    if "MX" in algorithm:
        parts["weight_scale"] = integers(125, 129, 8, 2).byte()
        factors = spread(2.0 ** (parts["weight_scale"].int() - 127), 1, 32, codes.shape)
    else:
        parts |= {"weight_scale": scales(8, 4).to(FP8), "weight_scale_2": torch.tensor(0.3)}
        factors = 0.3 * spread(parts["weight_scale"], 1, 16, codes.shape)
    weight = one_layer(tmp_path, modelopt(algorithm.lower()), **parts)
    assert_means(weight, algorithm, FP4_VALUES[codes] * factors)
    assert weight.input_scale == (0.25 if "A8" in algorithm else None)


def test_modelopt_int8_weights(tmp_path):
    codes, scale = integers(-128, 127, 8, 32).char(), scales(8)
    assert_means(
        one_layer(tmp_path, modelopt("W8A16"), weight=codes, weight_scale=scale), "W8A16", codes * scale[:, None]
    )


@pytest.mark.parametrize("dtype", [FP8, torch.float8_e5m2, torch.float8_e4m3fnuz])
@pytest.mark.parametrize(
    ("shape", "block"), [((), (8, 32)), ((8,), (1, 32)), ((8, 1), (1, 32)), ((2, 1, 2, 1), (4, 16)), ((8, 32), (1, 1))]
)
def test_fp8_of_any_type_and_extent_keeps_its_values(tmp_path, dtype, shape, block):
    codes, scale = torch.randn(8, 32).to(dtype), scales(*shape)
    weight = one_layer(tmp_path, modelopt("FP8"), weight=codes, weight_scale=scale, input_scale=torch.tensor(1.0))
    scheme = "FP8_STATIC" if dtype == FP8 and block != (1, 1) else "FLOAT"
    assert_means(weight, scheme, codes.float() * spread(scale.reshape(8 // block[0], -1), *block, codes.shape))


def test_modelopt_stack_stored_with_its_inputs_first(tmp_path):
    codes, scale, layer = integers(0, 15, 3, 8, 64), scales(3, 8, 4).to(FP8), "mlp.experts.down_proj"
    tensors = {layer: pack(codes, 4, torch.uint8).mT, f"{layer}_weight_scale": scale.mT}
    tensors |= {f"{layer}_weight_scale_2": torch.tensor(0.5), f"{layer}_input_scale": torch.tensor(1.0)}
    write(tmp_path, tensors, config={"quantization_config": modelopt("NVFP4")})
    assert_means(read(tmp_path, layer, expert=2), "NVFP4", FP4_VALUES[codes[2]] * spread(scale[2], 1, 16, (8, 64)) / 2)


@pytest.mark.parametrize(
    ("kind", "groups", "packed_along", "version"),
    [
        ("W4A16", 1, 1, "1.0.0"), ("W4A16", 4, 0, "1.0.0"), ("W4A16", 1, None, None), ("W4A16", 4, None, None),
        ("W4A8_DYNAMIC", 1, None, None), ("W4A4_DYNAMIC", 4, None, "1.0.0"), ("W4A4_DYNAMIC", 1, 0, "1.0.0"),
    ],
)  # fmt: skip
def test_modelslim_int4_layouts(tmp_path, kind, groups, packed_along, version):
    codes, scale, offset = integers(-8, 7, 8, 64), scales(8, groups), integers(-3, 3, 8, groups).float()
    stored = codes.char() if packed_along is None else pack(codes, 4, torch.int8, packed_along)
    weight = modelslim_layer(
        tmp_path, kind, {"version": version}, weight=stored, weight_scale=scale, weight_offset=offset
    )
    scale, offset = (spread(grid, 1, 64 // groups, codes.shape) for grid in (scale, offset))
    assert_means(weight, kind, (codes - offset) * scale)


@pytest.mark.parametrize("kind", ["WFP8AFP8_DYNAMIC", "W8A8FP8_DYNAMIC"])
def test_modelslim_fp8(tmp_path, kind):
    codes, scale = fp8(8, 32), scales(8, 1)
    weight = modelslim_layer(tmp_path, kind, weight=codes, weight_scale=scale, weight_offset=torch.zeros(8, 1))
    assert_means(weight, "FP8_DYNAMIC", codes.float() * scale)


def test_modelslim_static_layer_derives_its_weight_scale_and_bias(tmp_path):
    codes, scale, bias = integers(-128, 127, 8, 32), scales(8) / 100, torch.randn(8)
    product = scale * 0.02
    folded = (bias / product - 5 * codes.sum(1)).round().int()
    parts = {"input_scale": torch.tensor([0.02]), "input_offset": torch.tensor([5.0]), "deq_scale": product}
    weight = modelslim_layer(tmp_path, "W8A8", weight=codes.char(), quant_bias=folded, **parts)
    x = torch.randn(4, 32)
    expected = ((x / 0.02 + 5).round().clamp(-128, 127) @ codes.float().T + folded) * product
    assert relative_error(weight.linear(x), expected) < 1e-5


def test_modelslim_smoothing_that_was_not_folded(tmp_path):
    codes, scale, smooth = integers(-128, 127, 8, 32).char(), scales(8, 1), scales(32)
    parts = {"linear.weight": codes, "linear.weight_scale": scale, "div.mul_scale": smooth}
    weight = modelslim_layer(tmp_path, "W8A8_DYNAMIC", {"layer.div.mul_scale": "FLOAT"}, **parts)
    assert_means(weight, "W8A8_DYNAMIC", codes * scale * smooth)


def test_modelslim_rotation_of_a_float_layer_is_applied(tmp_path, reference_kernel):
    matrix, rotation, x = torch.randn(8, 32), torch.randn(4, 4), torch.randn(3, 32)
    metadata = {"metadata": {"quarot": {"heads_rotation": {"layers": ["layer"]}}}}
    module = QuantizedLinear.of(modelslim_layer(tmp_path, "FLOAT", metadata, weight=matrix, heads_rotation=rotation))
    assert relative_error(module(x), (rotation.T @ x.view(3, 4, 8)).flatten(1) @ matrix.T) < 1e-5
