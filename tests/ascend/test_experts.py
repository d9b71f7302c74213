"""Experts on every chip, against float arithmetic."""

from copy import deepcopy
from dataclasses import replace

import pytest
import torch

from mixedq.backends.ascend import expand
from mixedq.backends.ascend.inputs import Codes
from mixedq.backends.samples import random_expert, random_inputs, random_routing
from mixedq.engines.ascend import dispatched_codes, run_dispatched
from mixedq.layers import QuantizedExperts
from mixedq.recipe import parse_scheme
from mixedq.reports import report
from mixedq.schemes import FLOAT, Expert, Gating, MoEScheme, linear_scheme, mix, registry
from tests.ascend.emulator import Trace
from tests.ascend.peers import UE8M0, exported
from tests.ascend.test_linear import by_the_ocp_rule
from tests.exported import relative_error

W8A8, W4A8, W4A4 = (parse_scheme(f"{family}:channel:plain") for family in ("W8A8", "W4A8", "W4A4"))
UNIFORM = {name: scheme for name, scheme in registry().items() if not scheme.is_float} | {
    "W4A8 per channel": W4A8,
    "W4A4 per channel": W4A4,
    "W4A8 with zero points": linear_scheme("W4A8_DYNAMIC").with_weight(zero=torch.int8),
    "W8A16 in groups": linear_scheme("W8A16").with_weight(group=32),
    "ue8m0 blocks": UE8M0,
    "MXFP4 by ue8m0 blocks": replace(linear_scheme("W4A8_MXFP"), activation=UE8M0.activation),
    "rotated MXFP8": linear_scheme("MXFP8").with_transform(hadamard=32),
    "AWQ": linear_scheme("W4A16").with_transform(smooth=True),
    "smoothed W8A8": W8A8.with_transform(smooth=True),
    **{f"recipe {family}": parse_scheme(family) for family in ("W8A8", "W4A8", "W4A4")},
}
SCHEMES = {name: MoEScheme(*[scheme] * 3) for name, scheme in UNIFORM.items()} | {
    "W4A8 then W8A8": MoEScheme(W4A8, W4A8, W8A8),
    "W4A4 then W8A8": MoEScheme(W4A4, W4A4, W8A8),
    "MXFP4 then MXFP8": MoEScheme(*[linear_scheme("MXFP4")] * 2, linear_scheme("MXFP8")),
    "W8A8 then float": MoEScheme(W8A8, W8A8, FLOAT),
    "gate and up differ": MoEScheme(W8A8, linear_scheme("W4A16"), W8A8),
    "not gated": MoEScheme(None, W8A8, W8A8),
}
ROUTE, FUSED, MATMUL = "npu_moe_init_routing_v2", "npu_grouped_matmul_swiglu_quant_v2", "npu_grouped_matmul"
QUANTIZE, COMBINE = "npu_dynamic_quant", "npu_moe_finalize_routing"
BLOCKS, ROUNDING = "npu_dynamic_block_quant", "npu_quant_grouped_matmul_dequant"


def make(name, count=4, hidden=128, width=64, bias=False):
    return [random_expert(SCHEMES[name], hidden, width, bias, seed).map(exported) for seed in range(count)]


def as_the_chip_rounds(expert, matrices):
    """The expert without the activation rounding of the projections that run weight-only."""

    def kept(weight, name):
        if weight is None:
            return None
        if (matrix := matrices.get(name) or matrices["w13"]).quantizes:
            return by_the_ocp_rule(weight, ties_away=False) if matrix.codes in (Codes.MXFP8, Codes.MXFP4) else weight
        return replace(weight, scheme=FLOAT, codes=weight.to_float()[0], smooth=None)

    return Expert(kept(expert.gate, "w1"), kept(expert.up, "w3"), kept(expert.down, "w2"))


def check(experts, dtype=torch.bfloat16, gating=Gating(), tokens=(1, 9)):
    layer = QuantizedExperts.of(*experts, gating=gating, dtype=dtype)
    (bank,) = layer.parts
    experts = [as_the_chip_rounds(expert, bank.kernel.matrices(bank.problem)) for expert in experts]
    limit = 0.002 if dtype == torch.float16 else 0.012  # two layers' limits
    for count in tokens:
        x = random_inputs(count, experts[0].up.shape[1], dtype)
        ids, weights = random_routing(count, len(experts), min(2, len(experts)))
        ids[1::4, 0], ids[2::4, -1] = -1, len(experts)
        routed = ids.where(ids < len(experts), -1)
        native, floating = (
            mix(x, routed, weights, lambda index, rows, mode=mode: experts[index].forward(rows, gating, mode))
            for mode in (False, True)
        )
        layer.float_activations = True
        assert relative_error(layer(x, ids, weights), floating) < limit
        layer.float_activations = False
        # The second product's input is held in 16 bits, which moves some roundings. Rounding afresh would give 1.4.
        allowance = 0.8 * relative_error(native, floating)
        assert relative_error(layer(x, ids, weights), native) < limit + allowance
    return layer


def traced(layer, tokens=3):
    x, routing = random_inputs(tokens, layer.parts[0].problem.hidden, layer.dtype), random_routing(tokens, 4, 2)
    with Trace() as trace:
        layer(x, *routing)
    return trace


@pytest.mark.parametrize("name", SCHEMES)
@pytest.mark.parametrize(
    ("arch", "dtype"), [("a2", torch.bfloat16), ("a3", torch.float16), ("a5", torch.bfloat16), ("310p", torch.float16)]
)
def test_every_scheme_on_every_chip(chip, arch, dtype, name):
    chip(arch)
    for bias in (False, True):
        layer = check(make(name, bias=bias), dtype)
        assert layer.parts[0].kernel.name not in ("loop", "reference")
        assert not {"_local_scalar_dense", "nonzero", "_unique2"} & set(traced(layer).names)
    x, routing = random_inputs(3, 128, dtype), random_routing(3, 4, 2)
    assert relative_error(deepcopy(layer)(x, *routing), layer(x, *routing)) < 0.001


@pytest.mark.parametrize(
    ("name", "calls"),
    [
        ("W8A8_DYNAMIC", [ROUTE, FUSED, MATMUL, COMBINE]),
        ("W4A8_DYNAMIC", [ROUTE, MATMUL, "npu_dequant_swiglu_quant", MATMUL, COMBINE]),
        ("W4A8 per channel", [ROUTE, FUSED, MATMUL, COMBINE]),
        ("W4A4 per channel", [ROUTE, QUANTIZE, MATMUL, "npu_swiglu", QUANTIZE, MATMUL, COMBINE]),
        ("W4A16", [ROUTE, MATMUL, "npu_swiglu", MATMUL, COMBINE]),
        ("recipe W8A8", ["mm", ROUTE, MATMUL, "npu_swiglu", "mm", QUANTIZE, MATMUL, COMBINE]),
    ],
)
def test_the_operators_that_run(chip, name, calls):
    chip("a2")
    names = traced(check(make(name, width=128))).names
    assert [name for name in names if name.startswith("npu") or name == "mm"] == calls


@pytest.mark.parametrize(
    ("arch", "name", "kernel", "calls"),
    [
        ("a5", "FP8_DYNAMIC", "grouped_fp8", [QUANTIZE, FUSED, MATMUL, COMBINE]),
        ("a5", "FP8_BLOCK", "grouped_block", [BLOCKS, MATMUL, "npu_swiglu", BLOCKS, MATMUL, COMBINE]),
        *(("a5", name, "grouped_mx", [FUSED, MATMUL, COMBINE]) for name in UNIFORM if "ue8m0" in name),
        *(("a5", name, "grouped_mx", [FUSED, MATMUL, COMBINE]) for name in ("MXFP8", "W4A8_MXFP")),
        ("a5", "MXFP4", "grouped_mx", ["npu_dynamic_mx_quant", FUSED, MATMUL, COMBINE]),
        ("a5", "W4A16_MXFP4", "grouped_fp4", [MATMUL, "npu_swiglu", MATMUL, COMBINE]),
        ("310p", "W8A8_DYNAMIC", "grouped", [ROUNDING, "npu_swiglu", ROUNDING]),
    ],
)
def test_the_operators_that_only_one_chip_has(chip, arch, name, kernel, calls):
    chip(arch)
    experts = make(name, hidden=256, width=256)
    layer = check(experts, torch.float16)
    assert layer.parts[0].kernel.name == kernel
    assert [name for name in traced(layer).names if name.startswith("npu")] == [ROUTE, *calls]
    for role, weight in experts[3].projections.items():
        assert torch.equal(layer.unpack()[f"3.{role}"].dequantize(), weight.dequantize())


def test_experts_too_wide_to_fuse(chip):
    chip("a2")
    layer = check(make("W8A8_DYNAMIC", hidden=32, width=5152), tokens=(2,))
    assert "npu_dequant_swiglu_quant" in traced(layer).names


@pytest.mark.parametrize("name", ["W8A8_DYNAMIC", "W4A8 per channel", "W4A4 per channel", "W4A16", "NVFP4"])
@pytest.mark.parametrize(("count", "hidden", "width"), [(1, 128, 64), (3, 72, 40), (3, 70, 33)])
def test_awkward_shapes(chip, name, count, hidden, width):
    chip("a2")
    assert check(make(name, count, hidden, width)).parts[0].kernel.name not in ("loop", "reference")


@pytest.mark.parametrize("name", ["MXFP8", "MXFP4", "W4A8_MXFP", "W4A16_MXFP4", "FP8_DYNAMIC", "ue8m0 blocks"])
@pytest.mark.parametrize(("count", "hidden", "width"), [(1, 128, 64), (3, 192, 96), (3, 70, 33)])
def test_awkward_shapes_on_an_a5(chip, name, count, hidden, width):
    chip("a5")
    assert check(make(name, count, hidden, width)).parts[0].kernel.name not in ("loop", "reference")


@pytest.mark.parametrize("gating", [Gating("gelu_tanh"), Gating(alpha=1.702, beta=1.0, limit=1.5)], ids=repr)
def test_other_activations(chip, gating):
    chip("a2")
    check(make("W8A8_DYNAMIC"), gating=gating)


def test_expansion_is_bounded_and_decoding_expands_only_its_experts(chip, monkeypatch):
    chip("a2")
    monkeypatch.setattr(expand, "CHUNK", 4 * 16 * 128)
    layer = check(make("FP8_DYNAMIC"))
    for tokens, experts in ((1, 2), (9, 4)):
        shapes = [operands[1][1] for name, operands in traced(layer, tokens).calls if name == MATMUL]
        assert {(shape[0], torch.Size(shape).numel()) for shape in shapes} == {(experts, expand.CHUNK)}


@pytest.mark.parametrize("scheme", [W8A8, W4A4], ids=["W8A8", "W4A4"])
def test_experts_with_their_own_matrices_run_one_by_one(chip, scheme):
    chip("a2")
    expert = random_expert(MoEScheme(*[scheme.with_transform(kronecker=True)] * 3), 256, 64)
    layer, x = QuantizedExperts.of(expert, dtype=torch.float16), random_inputs(8, 256, torch.float16)
    native, floating = (expert.forward(x, Gating(), mode) for mode in (False, True))
    got = layer(x, torch.zeros(8, 1, dtype=torch.int32), torch.ones(8, 1))
    assert layer.parts[0].kernel.name == "loop"
    assert relative_error(got, native) < 0.8 * relative_error(native, floating)


def test_the_report_says_what_stays_float(chip):
    chip("a2")
    grouped = MoEScheme(W8A8, W8A8, linear_scheme("W4A4_DYNAMIC"))
    (partly,) = report(QuantizedExperts.of(random_expert(grouped, 128, 128), dtype=torch.bfloat16))
    (wholly,) = report(QuantizedExperts.of(*make("recipe W4A4", width=128), dtype=torch.bfloat16))
    assert (partly.kernel, partly.notes) == ("grouped", ("activations stay float in down",))
    assert (wholly.kernel, wholly.notes) == ("grouped_weight_only", ("activations stay float",))


@pytest.mark.parametrize("names", ["W8A8_DYNAMIC", "recipe W8A8", "FP8_BLOCK", "W4A8_DYNAMIC", "W4A8_DYNAMIC+W4A16"])
@pytest.mark.parametrize("cumulative", [False, True])
def test_dispatched_rows_get_no_routing_weight(chip, names, cumulative):
    chip("a2")
    experts = [make(name, bias="recipe" in name)[index] for index, name in enumerate((names.split("+") * 4)[:4])]
    layer, x = QuantizedExperts.of(*experts, dtype=torch.bfloat16), random_inputs(7, 128, torch.bfloat16)
    counts = torch.tensor([2, 0, 4, 1])
    want = layer(x, torch.arange(4).repeat_interleave(counts)[:, None], torch.ones(7, 1))
    sizes = counts.cumsum(0) if cumulative else counts
    assert torch.equal(run_dispatched(layer, x, None, sizes, cumulative), want)
    assert run_dispatched(layer, x[:0], None, sizes * 0, cumulative).shape == (0, 128)
    assert dispatched_codes(layer) is (Codes.INT8 if names in ("W8A8_DYNAMIC", "W4A8_DYNAMIC") else None)
    got = run_dispatched(layer, *torch.ops.npu.npu_dynamic_quant(x), sizes, cumulative)
    assert relative_error(got, want) <= (0 if dispatched_codes(layer) else 0.04)


@pytest.mark.parametrize(("name", "codes"), [("MXFP8", Codes.MXFP8), ("W8A8_DYNAMIC", Codes.INT8), ("W4A16", None)])
@pytest.mark.parametrize("sent", [Codes.INT8, Codes.MXFP8, Codes.FP8_BLOCKS])
def test_rows_may_come_in_another_type_than_was_asked_for(chip, name, codes, sent):
    chip("a5")
    layer = QuantizedExperts.of(*make(name, hidden=256), dtype=torch.bfloat16)
    x, counts = random_inputs(7, 256, torch.bfloat16), torch.tensor([2, 0, 4, 1])
    assert dispatched_codes(layer) is codes
    got, want = run_dispatched(layer, *sent.quantize(x), counts), run_dispatched(layer, x, None, counts)
    assert relative_error(got, want) <= (0 if sent is codes else 0.1)  # FP8 rounds each input by up to 6%


def test_rows_that_a_dispatcher_left_unfilled_do_not_spread(chip):
    chip("a2").tolerated.add("groups: cover all rows")
    layer, x = check(make("recipe W8A8", bias=True)), random_inputs(8, 128, torch.bfloat16)
    counts, x[5:] = torch.tensor([2, 0, 2, 1]), torch.nan
    assert torch.equal(run_dispatched(layer, x, None, counts)[:5], run_dispatched(layer, x[:5], None, counts))
