"""The dense Triton kernels against the schemes' arithmetic."""

from dataclasses import replace

import pytest
import torch

from mixedq.backends.cuda import launches, table
from mixedq.backends.cuda import linear as dense
from mixedq.backends.samples import random_inputs, random_weight
from mixedq.layers import QuantizedLinear
from mixedq.schemes import E4M3, INT8, ActivationSpec, LinearScheme, Rule, WeightSpec, round_activations
from tests.cuda.conftest import HAS_GPU
from tests.cuda.layers import LIMITS, ROWS, SCHEMES, W4A16, W8A8, assert_same_weight, linear, linear_error
from tests.exported import relative_error

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32


def check(backend, scheme, dtype, outputs, inputs, counts, modes=(False, True)):
    weight = random_weight(scheme, outputs, inputs, bias=True)
    layer = linear(backend, weight, dtype)
    assert_same_weight(layer.kernel.unpack(layer.problem, layer.tensors), replace(weight, bias=None))
    for as_float in modes if scheme.activation else (False,):
        on_fp8_cores = HAS_GPU and not as_float and scheme.activation and scheme.activation.number == E4M3
        for tokens in counts or layer.kernel.regimes(layer.problem):
            limit = max(LIMITS[dtype], LIMITS[FP16]) if on_fp8_cores else LIMITS[dtype]
            assert linear_error(layer, weight, tokens, as_float) < limit, (tokens, as_float)
    return layer


@pytest.mark.parametrize("name", SCHEMES)
def test_every_scheme_on_an_odd_shape(gpu, name):
    index = list(SCHEMES).index(name)
    check(gpu(("sm90", "sm80")[index % 2]), SCHEMES[name], (BF16, FP16, FP32)[index % 3], 37, 200, [2])


@pytest.mark.full
@pytest.mark.parametrize("dtype", [BF16, FP16, FP32], ids=str)
@pytest.mark.parametrize("arch", ["sm90"] if HAS_GPU else ["sm80", "sm90"])
@pytest.mark.parametrize("name", SCHEMES)
def test_every_scheme_type_and_row_of_the_table(gpu, name, arch, dtype):
    check(gpu(arch), SCHEMES[name], dtype, 137, 200, None)


@pytest.mark.parametrize(
    ("arch", "name", "inputs"),
    [
        ("sm89", "W4A8_DYNAMIC", 200),
        ("sm89", "W4A4_DYNAMIC", 1030),
        ("sm90", "w4a8-g128", 1030),
        ("sm80", "w8a8-g256", 600),
    ],
)
def test_integer_sums_are_scaled_by_group(gpu, arch, name, inputs):
    layer = check(gpu(arch), SCHEMES[name], FP32, 37, inputs, [1, 3])
    assert HAS_GPU or layer.kernel.form(layer.problem).dot == "int8"


@pytest.mark.parametrize(
    "name", ["W4A16", "W4A16_NVFP4", "W8A16", "W8A16_FP8", "FP8_BLOCK", "w4a8-channel", "W4A8_AWQ"]
)
def test_every_row_of_the_table(gpu, name):
    check(gpu("sm90"), SCHEMES[name], BF16, 70, 256, None, [False])


@pytest.mark.parametrize("name", ["W4A16_MXFP4", "W8A16", "W8A16_FP8", "W4A16"])
@pytest.mark.parametrize("dtype", [BF16, FP16], ids=str)
def test_every_code_is_decoded_exactly(gpu, name, dtype):
    weight, number = random_weight(SCHEMES[name], 32, 128), SCHEMES[name].weight.number
    codes = (torch.arange(32 * 128).view(32, 128) // 3 % 2**number.bits).to(torch.uint8)
    codes = (
        codes.view(torch.int8) - 8 if number.name == "int4" else codes.where(codes % 128 != 127, 0).view(number.dtype)
    )
    weight = replace(weight, codes=codes, scales=torch.full(weight.scales.shape, 0.25).to(weight.scales.dtype))
    backend = gpu("sm90")
    layer = linear(backend, weight, dtype)
    step = dense.Step(
        layer.problem, layer.kernel.form(layer.problem), table.Tile(1, 64, 64, 128, 4, 2), layer.tensors, None, dtype
    )
    got = layer.kernel.multiply(step, torch.eye(128, dtype=dtype, device=backend.device))
    assert torch.equal(got.cpu().float().T, weight.dequantize())


@pytest.mark.parametrize(
    "name", [name for name, scheme in SCHEMES.items() if scheme.activation and not str(scheme.transform)]
)
def test_activations_are_rounded_exactly(gpu, name):
    """Eighths hit ties in every format; the other tokens are zero, tiny and far out of any calibrated range."""
    backend, weight = gpu("sm90"), random_weight(SCHEMES[name], 16, 200)
    layer = linear(backend, weight, FP32)
    x = random_inputs(4, 200, FP32) * torch.tensor([[1], [0], [1e-20], [1e4]])
    x[0] = (torch.arange(200) % 97 - 48) / 8
    got = launches.quantize(layer.problem, x.to(backend.device), layer.tensors, "wide").data.cpu()
    assert torch.equal(
        got[:, :200], round_activations(x, weight.scheme.activation, weight.input_scale, weight.input_zero)
    )
    assert not got[:, 200:].any()


@pytest.mark.parametrize(("outputs", "inputs"), [(1, 128), (32, 1), (3, 7), (20, 7392), (2880, 96)])
@pytest.mark.parametrize("name", ["W8A8_DYNAMIC", "W4A16"])
def test_extreme_shapes(gpu, name, outputs, inputs):
    check(gpu("sm90"), SCHEMES[name], FP32, outputs, inputs, [1], [False])


@pytest.mark.parametrize("name", ["static-zero", "range", "awq", "FP8_BLOCK"])
def test_split_sums_count_bias_and_zero_points_once(gpu, name):
    layer = check(gpu("sm90"), SCHEMES[name], BF16, 24, 3328, [1], [False])
    assert dense._splits(layer.problem, layer.kernel.tiles(layer.problem, layer.kernel.form(layer.problem))[0]) > 2


def test_many_tiles_of_tokens(gpu):
    backend, weight = gpu("sm90"), random_weight(W4A16, 70, 128, bias=True)
    layer, x = linear(backend, weight), random_inputs(150, 128, BF16)
    form, bias = layer.kernel.form(layer.problem), weight.bias.to(backend.device)
    step = dense.Step(layer.problem, form, table.Tile(1, 64, 16, 128, 4, 2), layer.tensors, bias, BF16)
    assert relative_error(layer.kernel.multiply(step, x.to(backend.device)).cpu(), weight.linear(x)) < LIMITS[BF16]


def test_a_large_weight_is_expanded_in_parts(gpu, monkeypatch):
    monkeypatch.setattr(dense, "_MOST_EXPANDED", 128 * 128)
    backend, weight = gpu("sm90"), random_weight(ROWS["W4A16_NVFP4"], 300, 128, bias=True)
    layer = linear(backend, weight)
    assert linear_error(layer, weight, layer.kernel.regimes(layer.problem)[-1]) < LIMITS[BF16]


def test_a_token_longer_than_one_program_holds(gpu, monkeypatch):
    monkeypatch.setattr(launches, "_LONG_CHUNK", 256)
    check(gpu("sm90"), SCHEMES["range"].with_transform(hadamard=64), BF16, 16, 832, [2], [False])


def test_a_hadamard_over_the_whole_input(gpu):
    check(gpu("sm90"), W8A8.with_transform(hadamard=2048), BF16, 16, 2048, [1])


@pytest.mark.parametrize(
    "transform", [{"kronecker": True}, {"output_rotation": True}, {"permutation": True, "hadamard": 32}], ids=str
)
def test_transforms_that_are_not_fused(gpu, transform):
    check(gpu("sm90"), ROWS["W8A16"].with_transform(**transform), BF16, 64, 192, [2])


def test_a_scheme_from_another_package(gpu):
    scheme = LinearScheme("OWN", WeightSpec(INT8, 32), ActivationSpec(E4M3, Rule.POWER_UP, 64))
    check(gpu("sm90"), scheme, BF16, 20, 192, [1])


@pytest.mark.parametrize("name", ["W8A8_DYNAMIC", "FP8_STATIC", "W4A4_DYNAMIC"])
def test_a_nan_spoils_its_own_token_only(gpu, name):
    backend = gpu("sm90")
    layer, x = linear(backend, random_weight(SCHEMES[name], 20, 128)), random_inputs(2, 128, BF16).to(backend.device)
    x[1, 5] = torch.nan
    assert layer(x).isnan().sum(1).tolist() == [0, 20]


@pytest.mark.parametrize("name", ["W4A16", "NVFP4", "W4A4_DYNAMIC", "W4A8_AWQ", "FP8_STATIC", "W8A8_DYNAMIC"])
def test_weights_stay_compressed(gpu, name):
    layer = linear(gpu("sm80"), random_weight(ROWS[name], 256, 1024))
    assert layer.nbytes < 1.02 * ROWS[name].nbytes(256, 1024, BF16)


def test_the_first_use_check_passes_on_the_real_kernels(emulate):
    layer = linear(emulate("sm90", proves=True), random_weight(ROWS["FP8_DYNAMIC"], 16, 128))
    assert layer.kernel.name == "scaled_mm"


@pytest.mark.parametrize("name", ["FP8_STATIC", "FP8_DYNAMIC", "FP8_BLOCK", "static-zero", "W4A8_AWQ", "w4a8-g128"])
def test_codes_give_the_result_of_floats(gpu, name):
    backend, weight = gpu("sm90"), random_weight(SCHEMES[name], 32, 200, bias=True)
    layer, bias = linear(backend, weight), weight.bias.to(backend.device)
    if layer.input_key is None:
        pytest.skip("this GPU multiplies the scheme as floats")
    for tokens in (1, layer.kernel.regimes(layer.problem)[-1]):
        x = random_inputs(tokens, 200, BF16).to(backend.device)[None]
        assert torch.equal(layer.multiply_codes(*layer.quantize(x), bias, BF16), layer(x, bias))
    assert layer.multiply_codes(*layer.quantize(x[:0]), bias, BF16).shape == (0, tokens, 32)
    with pytest.raises(ValueError, match="as codes"):
        layer.multiply_codes(x, None, None, BF16)


@pytest.fixture
def quantizations(monkeypatch):
    calls, quantize = [], launches._quantize
    monkeypatch.setattr(launches, "_quantize", lambda *arguments: calls.append(1) or quantize(*arguments))
    return calls


def test_shards_that_share_an_input_quantize_it_once(gpu, quantizations):
    backend = gpu("sm90")
    shards = [random_weight(SCHEMES[name], 16, 128, True) for name in ("W8A8_DYNAMIC", "w4a8-channel", "W8A8_STATIC")]
    layer, x = (
        QuantizedLinear.of(*(shard.to(backend.device) for shard in shards), dtype=BF16),
        random_inputs(2, 128, BF16),
    )
    quantizations.clear()
    assert relative_error(layer(x.to(backend.device)).cpu(), torch.cat([s.linear(x) for s in shards], 1)) < LIMITS[BF16]
    assert len(quantizations) == 2


def test_a_layer_takes_codes_as_they_are(gpu, quantizations):
    backend, weight = gpu("sm90"), random_weight(ROWS["W8A8_STATIC"], 16, 128, True)
    layer, x = QuantizedLinear.of(weight.to(backend.device), dtype=BF16), random_inputs(2, 128, FP32)
    quantizations.clear()
    got = layer(INT8.encode(x / weight.input_scale).to(backend.device))
    assert relative_error(got.cpu(), weight.linear(x)) < LIMITS[BF16] and not quantizations


def test_torch_compile_traces_floats_and_codes(gpu):
    backend = gpu("sm90")
    layer = linear(backend, random_weight(W8A8, 16, 128))

    def both(x):
        return layer(x), layer.multiply_codes(*layer.quantize(x), None, x.dtype)

    compiled = torch.compile(both, fullgraph=True, dynamic=True, backend="inductor" if HAS_GPU else "aot_eager")
    for tokens in (2, 3):
        x = random_inputs(tokens, 128, BF16).to(backend.device)
        assert all(torch.equal(result, layer(x)) for result in compiled(x))
