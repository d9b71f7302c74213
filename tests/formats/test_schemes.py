"""The schemes' arithmetic against plain Python floats, and packing as properties."""

import math
from bisect import bisect_left
from itertools import pairwise

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from mixedq import LinearScheme, MixedQError, register_scheme
from mixedq.backends.samples import random_expert, random_inputs, random_routing, random_weight
from mixedq.layers import QuantizedLinear
from mixedq.schemes import (
    E2M1,
    E4M3,
    INT4,
    INT8,
    ActivationSpec,
    Gating,
    Rule,
    Weight,
    linear_scheme,
    mix,
    moe_scheme,
    pack_nibbles,
    quantize_weight,
    registry,
    round_activations,
    unpack_bits,
)  # fmt: skip
from mixedq.schemes.transforms import hadamard
from tests.exported import relative_error
from tests.formats.building import FP4_VALUES, pack

QUANTIZED = [scheme for scheme in registry().values() if scheme.weight]
quick = settings(derandomize=True, max_examples=25, deadline=None, database=None)
MAGNITUDES = {  # in the order of their codes
    E2M1: [0, 0.5, 1, 1.5, 2, 3, 4, 6],
    E4M3: [m / 8 * 2**-6 if e == 0 else (1 + m / 8) * 2 ** (e - 7) for e in range(16) for m in range(8)][:-1],
    INT8: list(range(129)),
    INT4: list(range(9)),
}


def nearest(value, number, ties_away=False):
    value, grid = min(max(value, number.lowest), number.highest), MAGNITUDES[number]
    above = bisect_left(grid, abs(value))
    code = min({max(above - 1, 0), above}, key=lambda i: (abs(grid[i] - abs(value)), -i if ties_away else i % 2))
    return math.copysign(grid[code], value)


def rounded_token(token, spec, input_scale, input_zero):
    out, size = [], spec.group or len(token)
    for group in (token[start : start + size] for start in range(0, len(token), size)):
        step, zero = max(map(abs, group)) / spec.divisor, input_zero
        if spec.rule is Rule.RANGE:
            low, high = min(0, *group), max(0, *group)
            step = (high - low) / (spec.number.highest - spec.number.lowest)
            zero = round(spec.number.lowest - low / step)
        step = {
            Rule.STATIC: input_scale,
            Rule.CLIPPED: input_scale * step,
            Rule.TWO_LEVEL: nearest(max(step / input_scale, 2**-9), E4M3) * input_scale,
            Rule.POWER_UP: 2 ** math.ceil(math.log2(step)),
            Rule.POWER_DOWN: 2 ** math.floor(math.log2(step)),
        }.get(spec.rule, step)
        out += [(nearest(value / step + zero, spec.number, spec.ties_away) - zero) * step for value in group]
    return out


def plain_linear(weight, x):
    spec, rows = weight.scheme.weight, []
    codes = FP4_VALUES[weight.codes.long()] if spec.number == E2M1 else weight.codes.float()
    for n, row in enumerate(codes.tolist()):
        scale = weight.scales.float()[n].tolist()
        zero = [0] * len(scale) if weight.zeros is None else weight.zeros[n].tolist()
        group = spec.group or len(row)
        row = [(code - zero[k // group]) * scale[k // group] for k, code in enumerate(row)]
        row = [nearest(value, spec.reround) for value in row] if spec.reround else row
        rows.append([value * (1 if weight.row_scales is None else float(weight.row_scales[n])) for value in row])
    tokens = x.tolist()
    if weight.scheme.activation:
        calibrated = float(weight.input_scale or 1), float(weight.input_zero or 0)
        tokens = [rounded_token(token, weight.scheme.activation, *calibrated) for token in tokens]
    products = [[math.fsum(a * b for a, b in zip(token, row, strict=True)) for row in rows] for token in tokens]
    return torch.tensor(products) + weight.bias


@pytest.mark.parametrize("ties_away", [False, True])
@pytest.mark.parametrize("number", MAGNITUDES, ids=str)
def test_rounding_at_every_value_tie_and_limit(number, ties_away):
    grid = MAGNITUDES[number]
    values = [*grid, 1e9, *(a + (b - a) * t for a, b in pairwise(grid) for t in (0.49, 0.5, 0.51))]
    values = torch.tensor(values + [-value for value in values])
    expected = [nearest(value, number, ties_away) for value in values.tolist()]
    assert number.round(values, ties_away).tolist() == expected
    if not ties_away:
        assert number.decode(number.encode(values)).tolist() == expected


VARIANTS = [
    linear_scheme("W8A8_STATIC").with_activation(zero_point=True),
    linear_scheme("W8A8_DYNAMIC").with_activation(rule=Rule.RANGE),
    linear_scheme("W4A4_DYNAMIC").with_activation(rule=Rule.CLIPPED, group=0),
    linear_scheme("MXFP4").with_activation(rule=Rule.POWER_DOWN, divisor=3.5, ties_away=True),
    linear_scheme("W4A16").with_weight(zero=torch.int8),
]


@pytest.mark.parametrize("scheme", QUANTIZED + VARIANTS, ids=lambda scheme: f"{scheme.name} {scheme.detail}")
@settings(quick, max_examples=6)
@given(outputs=st.integers(1, 5), inputs=st.integers(1, 200), seed=st.integers(0, 99))
def test_the_reference_equals_plain_floats(scheme, outputs, inputs, seed):
    weight = random_weight(scheme, outputs, inputs, bias=True, seed=seed)
    x = torch.randn(2, inputs, generator=torch.Generator().manual_seed(seed))
    assert relative_error(weight.linear(x), plain_linear(weight, x)) < 1e-5


@pytest.mark.parametrize("scheme", QUANTIZED, ids=lambda scheme: scheme.name)
@settings(quick, max_examples=8)
@given(outputs=st.integers(1, 9), inputs=st.integers(1, 300))
def test_compressing_loses_nothing_and_takes_the_stated_bytes(scheme, outputs, inputs):
    weight = random_weight(scheme, outputs, inputs)
    tensors = weight.compress()
    assert torch.equal(Weight.expand(scheme, inputs, tensors).dequantize(), weight.dequantize())
    assert sum(t.nbytes for t in tensors.values() if t.dim()) == scheme.nbytes(outputs, inputs, torch.float32)


@quick
@given(
    bits=st.sampled_from([4, 8]), word=st.sampled_from([torch.uint8, torch.int8, torch.int32]), dim=st.integers(0, 1),
    signed=st.booleans(), rows=st.integers(1, 4), columns=st.integers(1, 4),
)  # fmt: skip
def test_unpacking_undoes_packing(bits, word, dim, signed, rows, columns):
    fields = torch.randint(2**bits, (8 * rows, 8 * columns)) - signed * 2 ** (bits - 1)
    assert torch.equal(unpack_bits(pack(fields, bits, word, dim), bits, dim, signed).long(), fields)


@quick
@given(codes=st.lists(st.integers(-8, 7), min_size=1, max_size=33))
def test_nibbles_round_trip_at_any_width(codes):
    packed = pack_nibbles(torch.tensor([codes], dtype=torch.int8))
    assert packed.shape == (1, (len(codes) + 1) // 2)
    assert unpack_bits(packed, 4, signed=True)[0, : len(codes)].tolist() == codes


@pytest.mark.parametrize("block", [2, 64, 512])
def test_hadamard_is_sylvesters_matrix(block):
    signs = [[(-1) ** (row & column).bit_count() for column in range(block)] for row in range(block)]
    x = torch.randn(3, 2 * block)
    assert (
        relative_error(hadamard(x, block), (x.view(6, block) @ torch.tensor(signs).float()).view(3, -1) / block**0.5)
        < 1e-5
    )


@pytest.mark.parametrize("rule", Rule)
def test_a_token_of_zeros_stays_zero(rule):
    spec = ActivationSpec(INT8 if rule is Rule.RANGE else E4M3, rule)
    assert not round_activations(torch.zeros(2, 32), spec, torch.tensor(0.1)).any()


@pytest.mark.parametrize("scheme", QUANTIZED, ids=lambda scheme: scheme.name)
def test_rounded_weights_have_the_error_of_their_bits(scheme):
    matrix = torch.randn(16, 200) / 50
    matrix[3] = 0
    restored = quantize_weight(matrix, scheme.with_transform(hadamard=64)).to_float()[0]
    assert relative_error(restored, matrix) < {INT8: 0.01, E4M3: 0.03, INT4: 0.13, E2M1: 0.13}[scheme.weight.number]
    assert not restored[3].any()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("scheme", registry().values(), ids=lambda scheme: scheme.name)
def test_every_scheme_takes_a_bias_in_half_precision(scheme, dtype, reference_kernel):
    weight, x = random_weight(scheme, 24, 128, bias=True), random_inputs(5, 128, dtype)
    y = QuantizedLinear.of(weight, dtype=dtype)(x)
    assert y.dtype == dtype
    assert relative_error(y, weight.linear(x)) < 6e-3


def test_a_mixture_is_each_tokens_weighted_sum():
    experts = [random_expert(moe_scheme("W8A16"), 16, 8, bias=True, seed=seed) for seed in range(4)]
    x, (ids, weights) = torch.randn(5, 16), random_routing(5, 4, 2)
    ids[0, 1] = -1
    expected = torch.zeros(5, 16)
    for token, choice in (ids >= 0).nonzero().tolist():
        expert = experts[ids[token, choice]]
        gate, up = (plain_linear(weight, x[token : token + 1]) for weight in (expert.gate, expert.up))
        expected[token] += weights[token, choice] * plain_linear(expert.down, gate / (1 + (-gate).exp()) * up)[0]
    assert (
        relative_error(mix(x, ids, weights, lambda index, rows: experts[index].forward(rows, Gating())), expected)
        < 1e-5
    )


def test_a_schemes_name_is_taken_once():
    assert register_scheme(linear_scheme("NVFP4")) is linear_scheme("NVFP4")
    with pytest.raises(MixedQError, match="already called NVFP4"):
        register_scheme(LinearScheme("NVFP4"))
    with pytest.raises(MixedQError, match="Did you mean NVFP4"):
        linear_scheme("NVPF4")


def test_clipping_shrinks_a_four_bit_layer_less_than_least_squares():
    matrix = torch.randn(256, 1024, generator=torch.Generator().manual_seed(0))
    rounded = quantize_weight(matrix, registry()["W4A16"]).dequantize()
    assert (rounded * matrix).sum() / matrix.square().sum() > 0.995  # least squares gives 0.992
