"""The generated kernels against the schemes' own arithmetic, on every instruction set that this processor has."""

from dataclasses import replace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from mixedq.backends.cpu.isa import host_isas
from mixedq.backends.cpu.kernels import VectorExperts, VectorLinear
from mixedq.backends.kernel import LinearProblem, MoEProblem, Target
from mixedq.backends.samples import random_expert, random_inputs, random_routing, random_weight
from mixedq.recipe import parse_scheme
from mixedq.schemes import E2M1, E4M3, Gating, MoEScheme, Rule, Weight, linear_scheme, mix, registry
from tests.exported import relative_error

ISAS = {isa.name: isa for isa in host_isas()}
BEST = next(iter(ISAS))
ROWS = {name: row for name, row in registry().items() if not row.is_float}
VARIANTS = {
    "W8A8 rotated": parse_scheme("W8A8"),
    "W4A4 rotated": parse_scheme("W4A4"),
    "W4A4 per channel": parse_scheme("W4A4:channel"),
    "long Hadamard": ROWS["W4A16"].with_transform(hadamard=256, smooth=True),
    "static zero point": ROWS["W8A8_STATIC"].with_activation(zero_point=True).with_transform(smooth=True),
    "asymmetric": ROWS["W4A8_DYNAMIC"].with_activation(rule=Rule.RANGE).with_weight(zero=torch.int8),
    "float zero points": ROWS["W8A16"].with_weight(group=12, zero=torch.float32, scale=torch.float16),
    "unequal groups": ROWS["W4A4_DYNAMIC"].with_weight(group=32).with_activation(group=48, rule=Rule.CLIPPED),
    "input order": parse_scheme("W4A16:g32").with_transform(smooth=True, permutation=True),
    "MX, ties away": ROWS["MXFP4"].with_activation(rule=Rule.POWER_DOWN, divisor=3.5, ties_away=True),
}
SCHEMES = ROWS | VARIANTS
# Other instruction sets differ in their dot and in how they decode, which these cover.
SPREAD = ("W8A8 rotated", "asymmetric", "NVFP4", "FP8_BLOCK")
CASES = [
    pytest.param(isa, name, marks=() if isa == BEST or name in SPREAD else pytest.mark.full)
    for isa in ISAS
    for name in SCHEMES
]
LIMITS = {torch.float32: 1e-5, torch.float16: 5e-4, torch.bfloat16: 4e-3}  # a little over each type's rounding
quick = settings(max_examples=12, derandomize=True, deadline=None, database=None)


def bound(isa, weight):
    kernel, problem = (
        VectorLinear(ISAS[isa]),
        LinearProblem(weight.scheme, *weight.shape, torch.float32, Target("cpu", isa)),
    )
    assert kernel.declines(problem) is None
    tensors, run = kernel.pack(problem, weight), kernel.bind(problem)
    return lambda x, bias=None, as_float=False: run(x, bias, tensors, as_float), kernel.unpack(problem, tensors)


@pytest.mark.parametrize(("isa", "name"), CASES)
@quick
@given(
    outputs=st.integers(8, 150),
    blocks=st.integers(1, 5),
    extra=st.sampled_from([0, 0, 1, 18]),
    tokens=st.sampled_from([1, 2, 3, 4, 5, 6, 7, 13, 45]),
    dtype=st.sampled_from(list(LIMITS)),
    as_float=st.booleans(),
)
def test_linear_equals_the_reference(isa, name, outputs, blocks, extra, tokens, dtype, as_float):
    scheme = SCHEMES[name]
    inputs = 256 * blocks + (0 if scheme.transform.hadamard else extra - 100)
    weight, x = random_weight(scheme, outputs, inputs), random_inputs(tokens, inputs, dtype)
    run, unpacked = bound(isa, weight)
    bias = random_inputs(1, outputs, dtype, seed=1)[0]
    assert relative_error(run(x, bias, as_float), weight.linear(x, as_float) + bias) < LIMITS[dtype]
    assert unpacked.tensors.keys() == weight.tensors.keys()
    for field, tensor in weight.tensors.items():
        assert unpacked.tensors[field].dtype == tensor.dtype
        assert torch.equal(unpacked.tensors[field].float(), tensor.float())


@pytest.mark.parametrize("isa", ISAS)
@pytest.mark.parametrize("name", ["W8A8_STATIC", "W4A8_DYNAMIC"])
@pytest.mark.parametrize("weight_end", ["lowest", "highest"])
def test_extreme_codes_do_not_saturate(isa, name, weight_end):
    scheme = replace(ROWS[name], activation=ROWS["W8A8_STATIC"].activation)
    code, inputs = getattr(scheme.weight.number, weight_end), 4096
    scales = torch.ones(3, scheme.weight.groups(inputs), dtype=scheme.weight.scale)
    weight = Weight(scheme, torch.full((3, inputs), code, dtype=torch.int8), scales, input_scale=torch.tensor(1.0))
    x = torch.tensor([[-128.0], [127.0]]).repeat(1, inputs)
    assert torch.equal(bound(isa, weight)[0](x), x[:, :3] * code * inputs)


@pytest.mark.parametrize("isa", ISAS)
@pytest.mark.parametrize(("name", "number"), [("W8A16_FP8", E4M3), ("W4A16_MXFP4", E2M1)])
def test_every_float_code_decodes_exactly(isa, name, number):
    codes = torch.arange(2**number.bits).to(torch.uint8).view(number.dtype)
    codes = codes[number.decode(codes).isfinite()][:, None].repeat(1, 32)
    weight = Weight(ROWS[name], codes, torch.ones(len(codes), 1).to(ROWS[name].weight.scale))
    torch.testing.assert_close(
        bound(isa, weight)[0](torch.eye(1, 32))[0], number.decode(codes[:, 0]), rtol=2e-7, atol=0
    )


@pytest.mark.parametrize("isa", sorted({BEST, "portable"}))
def test_float16_is_read_and_written_like_torch(isa):
    values = torch.arange(-(2**15), 2**15).short().view(torch.float16)
    weight = Weight(ROWS["W8A16_FP8"], torch.tensor([[1.0], [1.5], [0.375]]).to(E4M3.dtype), torch.ones(3, 1))
    want = (values.float()[:, None] * weight.codes.float().T).half()
    torch.testing.assert_close(bound(isa, weight)[0](values[:, None]), want, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("name", ["W8A8 rotated", "W4A4 rotated", "W8A8_STATIC", "W4A16", "NVFP4", "FP8_BLOCK"])
def test_zero_rows_give_zero_and_nan_stays_in_its_row(name):
    run, _ = bound(BEST, random_weight(SCHEMES[name], 20, 256))
    x = random_inputs(3, 256, torch.float32)
    x[0], x[1, 200] = 0, torch.nan
    y = run(x)
    assert not y[0].any() and y[1].isnan().all() and y[2].isfinite().all()


@pytest.mark.parametrize(("outputs", "inputs", "tokens"), [(1, 1, 1), (1, 7392, 3), (32, 2880, 2500), (2880, 64, 600)])
@pytest.mark.parametrize("name", ["W8A8_DYNAMIC", "W4A4_DYNAMIC", "FP8_BLOCK"])
def test_awkward_and_long_shapes(name, outputs, inputs, tokens):
    weight, x = random_weight(ROWS[name], outputs, inputs), random_inputs(tokens, inputs, torch.float32)
    assert relative_error(bound(BEST, weight)[0](x), weight.linear(x)) < 1e-5


@pytest.mark.parametrize(
    ("names", "gating", "bias"),
    [
        (("W4A8_DYNAMIC",) * 3, Gating(), False),
        (("W8A8_STATIC",) * 3, Gating("gelu"), True),
        (("W4A16_MXFP4",) * 3, Gating(alpha=1.702, beta=1.0, limit=1.5), True),
        (("FP8_BLOCK", "W8A16", "NVFP4"), Gating("gelu_tanh"), False),
        ((None, "W8A8_DYNAMIC", "W8A16"), Gating("relu2"), False),
    ],
)
@pytest.mark.parametrize(("tokens", "dtype"), [(1, torch.float32), (9, torch.float16), (700, torch.float32)])
def test_experts_equal_the_reference(names, gating, bias, tokens, dtype):
    scheme = MoEScheme(*(name and linear_scheme(name) for name in names))
    kernel, problem = (
        VectorExperts(ISAS[BEST]),
        MoEProblem(scheme, 5, 136, 72, dtype, Target("cpu", BEST), gating, bias),
    )
    experts = [random_expert(scheme, 136, 72, bias, seed) for seed in range(5)]
    packed = [kernel.pack(problem, expert) for expert in experts]
    stacks = {name: torch.stack([tensors[name] for tensors in packed]) for name in packed[0]}
    x, (ids, weights) = random_inputs(tokens, 136, dtype), random_routing(tokens, 7, 4)
    ids -= 1  # -1 and 5 select no expert
    restored = [kernel.unpack(problem, stacks, index) for index in range(5)]
    for source in (experts, restored):
        want = mix(x, ids.where(ids < 5, -1), weights, lambda index, rows, of=source: of[index].forward(rows, gating))
        # A last-bit difference in the activation can move one of the second layer's roundings.
        assert relative_error(kernel.bind(problem)(x, ids, weights, stacks, False), want) < 1e-3
