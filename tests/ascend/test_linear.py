"""Linear layers on every chip, against float arithmetic."""

import re
from copy import deepcopy
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from mixedq.backends import backend_for, backend_for_target
from mixedq.backends.ascend import expand
from mixedq.backends.kernel import Rounding
from mixedq.backends.samples import random_inputs
from mixedq.backends.samples import random_weight as random_rows
from mixedq.layers import QuantizedLinear
from mixedq.recipe import parse_scheme
from mixedq.schemes import E2M1, Rule, linear_scheme, registry
from tests.ascend.emulator import Trace
from tests.ascend.peers import FLATQUANT, STATIC, UE8M0, W4A4, exported, stored
from tests.exported import relative_error
from tests.formats.building import modelslim_layer

DOCS = Path(__file__).parents[2] / "docs/ascend.md"
CHIPS = ("a2", "a3", "a5", "310p")
LIMITS = {torch.bfloat16: 0.006, torch.float16: 0.001, torch.float32: 0.006}
SCHEMES = {name: scheme for name, scheme in registry().items() if not scheme.is_float} | {
    "static with zero point": STATIC,
    "static, smoothed": STATIC.with_transform(smooth=True),
    "static, smoothed and rotated": STATIC.with_transform(smooth=True, hadamard=32),
    "W4A4 per channel": W4A4,
    "W4A16 with zero points": linear_scheme("W4A16").with_weight(zero=torch.int8).with_transform(smooth=True),
    "W4A16 g16": parse_scheme("W4A16:g16"),
    "W8A16 g32 with zero points": linear_scheme("W8A16").with_weight(group=32, zero=torch.int8),
    "W4A8 per channel": parse_scheme("W4A8:channel"),
    "recipe W8A8": parse_scheme("W8A8"),
    "recipe W4A4": parse_scheme("W4A4"),
    "QuaRot": linear_scheme("W8A8_DYNAMIC").with_transform(kronecker=True),
    "ue8m0 blocks": UE8M0,
    "MXFP4 with FlatQuant": linear_scheme("MXFP4").with_transform(kronecker=True),
    "permuted": linear_scheme("W4A16").with_transform(permutation=True),
    "NVFP4, smoothed": linear_scheme("NVFP4").with_transform(smooth=True),
}
DOCUMENTED = re.findall(r"^\| (`.+`) \| `(\w+)` \| `(\w+)` \| `(\w+)` \|$", DOCS.read_text(), re.M)
KERNELS = {name: kernels for names, *kernels in DOCUMENTED for name in re.findall("`(.+?)`", names)}


def random_weight(*arguments, **options):
    return exported(random_rows(*arguments, **options))


def by_the_ocp_rule(weight, ties_away):
    is_fp4 = weight.scheme.activation.number == E2M1
    rule = {"rule": Rule.POWER_DOWN, "divisor": 4.0 if is_fp4 else 256.0, "ties_away": is_fp4 and ties_away}
    return replace(weight, scheme=weight.scheme.with_activation(group=32, **rule))


def as_the_chip_rounds(weight, part):
    """The weight with the activation rule that its kernel is documented to follow."""
    if part.kernel.rounding(part.problem) is Rounding.NONE:
        return None
    if part.kernel.name == "mx":
        return by_the_ocp_rule(weight, ties_away="ratio" not in part.tensors)
    if part.kernel.name == "static" and weight.smooth is None:
        return replace(weight, input_scale=1 / part.tensors["factors"][0].float())
    return weight


def check(weight, dtype, tokens=24):
    layer = QuantizedLinear.of(weight, dtype=dtype)
    x, (part,) = random_inputs(tokens, weight.shape[1], dtype), layer.parts
    assert part.kernel.name != "reference"
    rounded, floating = as_the_chip_rounds(weight, part), weight.linear(x, True)
    want, limit = rounded.linear(x) if rounded else floating, LIMITS[dtype]
    if (
        rounded
        and str(weight.scheme.transform)
        and not (part.kernel.name == "static" and not weight.scheme.transform.hadamard)
    ):
        limit += 0.6 * relative_error(want, floating)  # a transformed input is held in 16 bits, which moves roundings
    got = layer(x)
    assert (got.dtype, got.is_contiguous()) == (dtype, True)
    assert relative_error(got, want) < limit
    layer.float_activations = True
    assert relative_error(layer(x), floating) < LIMITS[dtype]
    return layer


@pytest.mark.parametrize("name", SCHEMES)
@pytest.mark.parametrize("arch", ["a2", pytest.param("a3", marks=pytest.mark.full), "a5", "310p"])
def test_every_scheme_on_every_chip(chip, arch, name):
    chip(arch)
    for dtype in (torch.float16,) if arch == "310p" else (torch.bfloat16, torch.float16):
        for outputs, inputs, bias in ((64, 256, True), (1, 64, False), (37, 148, True)):
            check(random_weight(SCHEMES[name], outputs, inputs, bias), dtype)


def test_the_choice_needs_no_device_and_is_as_documented():
    assert len(KERNELS) > 10
    for name, kernels in KERNELS.items():
        problem = parse_scheme(name, calibrated=True), 4096, 4096, torch.float16
        chosen = [backend_for_target(f"ascend:{arch}").create_weights(*problem).kernel.name for arch in CHIPS]
        assert chosen == [kernels[0], *kernels], name


@pytest.mark.parametrize("name", SCHEMES)
@pytest.mark.parametrize("arch", ["a2", "a5", "310p"])
def test_weights_stay_compressed_and_come_back(chip, arch, name):
    chip(arch)
    weight = random_weight(SCHEMES[name], 256, 1024)
    layer = QuantizedLinear.of(weight, dtype=torch.float16)
    assert layer.parts[0].nbytes < 1.12 * weight.scheme.nbytes(256, 1024, torch.float16)
    (back,) = layer.unpack().values()
    assert {key: (t.dtype, t.shape) for key, t in back.tensors.items()} == {
        key: (t.dtype, t.shape) for key, t in weight.tensors.items()
    }
    assert torch.equal(back.codes.view(torch.uint8), weight.codes.view(torch.uint8))
    assert relative_error(back.dequantize(True), weight.dequantize(True)) < 2**-11
    x = random_inputs(3, 1024, torch.float16)
    assert torch.equal(deepcopy(layer)(x), layer(x))


@pytest.mark.parametrize("name", SCHEMES)
def test_a_call_reads_nothing_on_the_host_and_converts_no_float8(chip, name):
    chip("a2")
    weight = random_weight(SCHEMES[name], 64, 256, bias=True)
    layer = QuantizedLinear.of(weight, dtype=torch.bfloat16)
    x = random_inputs(2, 256, torch.bfloat16)
    with Trace() as trace:
        layer(x)
    assert not {"_local_scalar_dense", "nonzero", "npu_format_cast"} & set(trace.names)
    assert not [dtype for _, operands in trace.calls for dtype, *_ in operands if "float8" in str(dtype)]


@pytest.mark.parametrize("name", ["W8A8_DYNAMIC", "static with zero point", "W4A4 per channel", "W4A8_AWQ", "MXFP4"])
def test_an_output_head_wider_than_the_operators_is_cut(chip, name):
    chip("a5" if name == "MXFP4" else "a2")
    weight = random_weight(SCHEMES[name], 65541, 160 if name == "W4A8_AWQ" else 32, bias=True)
    assert check(weight, torch.bfloat16, tokens=2).parts[0].kernel.name != "expand"


def test_more_inputs_than_the_operators_take_are_expanded(chip):
    chip("a2")
    (part,) = check(random_weight(SCHEMES["W8A8_DYNAMIC"], 2, 65600), torch.bfloat16, tokens=1).parts
    assert (part.kernel.name, part.choice.refusals["dynamic"]) == ("expand", "takes at most 65472 inputs")


def test_expansion_is_bounded(chip, monkeypatch):
    chip("a2")
    monkeypatch.setattr(expand, "CHUNK", 4096)
    layer = check(random_weight(SCHEMES["NVFP4"], 200, 256, bias=True), torch.bfloat16)
    with Trace() as trace:
        layer(random_inputs(1, 256, torch.bfloat16))
    shapes = [shape for _, operands in trace.calls for dtype, shape, _ in operands if dtype.is_floating_point]
    assert max(torch.Size(shape).numel() for shape in shapes) == 4096


@pytest.mark.parametrize("missing", [None, "left", "right"])
def test_flatquant_is_one_operator(chip, missing):
    chip("a2")
    weight = random_weight(FLATQUANT, 64, 256, bias=True)
    layer = check(replace(weight, **{missing: None}) if missing else weight, torch.float16)
    layer.float_activations, x = False, random_inputs(2, 256, torch.float16)
    with Trace() as trace:
        layer(x)
    assert [name for name in trace.names if name.startswith("npu")] == ["npu_kronecker_quant", "npu_quant_matmul"]


def test_mxfp4_flatquant_loads_as_vllm_ascend_has_it_and_is_one_operator(chip, tmp_path):
    chip("a5")
    name = "W4A4_MXFP4_FLATQUANT"
    weight = random_weight(SCHEMES["MXFP4 with FlatQuant"], 64, 256)
    loaded = modelslim_layer(tmp_path, name, **stored(name, weight, torch.float32))
    assert torch.equal(loaded.to_float()[0], weight.to_float()[0])
    layer, x = check(loaded, torch.bfloat16), random_inputs(2, 256, torch.bfloat16)
    layer.float_activations = False
    with Trace() as trace:
        layer(x)
    assert trace.names == ["npu_kronecker_quant", "npu_quant_matmul"]


def test_flatquant_with_a_side_too_long_for_its_operator_gives_way(chip, caplog):
    chip("a2")
    weight = replace(random_weight(FLATQUANT, 8, 528), left=torch.eye(2), right=torch.eye(264))
    assert check(weight, torch.float16).parts[0].kernel.name == "weight_only"
    assert "up to 256 rows" in caplog.text
    caplog.clear()


@pytest.mark.parametrize(("name", "reason"), [("FP8_BLOCK", "128 outputs share"), ("ue8m0 blocks", "powers of two")])
def test_block_scales_that_no_operator_takes_are_not_rounded_again(chip, caplog, name, reason):
    chip("a5")
    assert check(random_rows(SCHEMES[name], 256, 256), torch.bfloat16).parts[0].kernel.name == "expand"
    assert reason in caplog.text
    caplog.clear()


@pytest.mark.parametrize(("arch", "dtype"), [("a2", torch.bfloat16), ("a2", torch.float16), ("310p", torch.float16)])
def test_a_static_layer_adds_its_bias_in_the_matmul(chip, arch, dtype):
    chip(arch)
    weight = random_weight(STATIC, 64, 256, bias=True)
    layer, x = QuantizedLinear.of(weight, dtype=dtype), random_inputs(4, 256, dtype)
    layer.fuse_bias()
    with Trace() as trace:
        got = layer.multiply(x, layer.fused_bias)
    assert trace.names == ["npu_quantize", "npu_quant_matmul"]
    assert relative_error(got, as_the_chip_rounds(weight, layer.parts[0]).linear(x)) < LIMITS[dtype]

    weight.scales[3] = 1e-12  # a dead output, whose bias is too many steps for an int32
    layer.load([weight])
    layer.fuse_bias()
    assert layer.fused_bias is None


def test_flatquant_splits_long_prompts(chip):
    chip("a2")
    check(random_weight(FLATQUANT, 8, 64), torch.float16, tokens=32769)


def test_the_default_recipe_adds_one_matmul(chip):
    chip("a2")
    layer = QuantizedLinear.of(random_weight(SCHEMES["recipe W8A8"], 64, 256, bias=True), dtype=torch.bfloat16)
    x = random_inputs(2, 256, torch.bfloat16)
    with Trace() as trace:
        layer(x)
    assert trace.names == ["mm", "npu_dynamic_quant", "npu_quant_matmul"]
    assert trace.calls[-1][1][1] == (torch.int8, [256, 64], "NZ")


def test_a_static_scale_whose_reciprocal_overflows_float16(chip):
    chip("a2")
    weight = replace(random_weight(STATIC, 32, 64), input_scale=torch.tensor(2.0**-17))
    weight = replace(weight, scales=weight.scales * 1000)
    x = (random_inputs(4, 64, torch.float32) * 2.0**-12).half()
    assert relative_error(QuantizedLinear.of(weight, dtype=torch.float16)(x), weight.linear(x)) < 0.001


@pytest.mark.parametrize("name", ["W8A8_DYNAMIC", "W8A8_STATIC", "W4A16", "FP8_BLOCK"])
def test_any_batch_shape_and_float_type(chip, name):
    chip("a2")
    layer = check(random_weight(SCHEMES[name], 64, 128, bias=True), torch.float32)
    layer.float_activations = False
    x = random_inputs(6, 128, torch.float32)
    assert torch.equal(layer(x.view(2, 3, 128)), layer(x).view(2, 3, 64))
    assert layer(x[:0]).shape == (0, 64)
    assert relative_error(layer(torch.zeros(1, 128))[0], layer.bias) < 0.004
    assert relative_error(layer(x.half()), layer(x)) < 0.001


def test_compiled_and_reloaded_in_place(chip):
    chip("a2")
    first, second = (random_weight(STATIC, 64, 128, bias=True, seed=seed) for seed in range(2))
    layer, x = QuantizedLinear.of(first, dtype=torch.bfloat16), random_inputs(3, 128, torch.bfloat16)
    addresses = [tensor.data_ptr() for tensor in layer.buffers()]
    layer.load([second])
    assert addresses == [tensor.data_ptr() for tensor in layer.buffers()]
    want = QuantizedLinear.of(second, dtype=torch.bfloat16)(x)
    assert torch.equal(torch.compile(layer, backend="aot_eager", fullgraph=True)(x), want)


def test_layers_that_treat_their_input_alike_share_its_codes(chip):
    chip("a2")
    weights = (random_weight(SCHEMES["recipe W8A8"], 64, 128, seed=seed) for seed in range(2))
    first, second = (QuantizedLinear.of(weight, dtype=torch.bfloat16).parts[0] for weight in weights)
    x = random_inputs(6, 128, torch.bfloat16).view(2, 3, 128)
    assert torch.equal(second.multiply_codes(*first.quantize(x), None, x.dtype), second(x))


def test_the_backend_follows_the_device(chip):
    for arch in CHIPS:
        device = chip(arch)
        assert str(backend_for("cpu").target) == f"ascend:{arch}"
        assert device.config.allow_internal_format


def test_an_unknown_chip_runs_no_vendor_operator(chip):
    chip("910a")
    assert check(random_weight(SCHEMES["W8A8_DYNAMIC"], 64, 128), torch.float16).parts[0].kernel.name == "expand"
