"""The grouped GEMM and its routing against the schemes' arithmetic."""

import pytest
import torch

from mixedq.backends.cuda import launches
from mixedq.backends.cuda.table import Tile
from mixedq.backends.samples import random_expert, random_inputs, random_routing
from mixedq.schemes import FLOAT, Expert, Gating, MoEScheme
from mixedq.schemes.experts import FUNCTIONS
from tests.cuda.conftest import HAS_GPU
from tests.cuda.layers import LIMITS, ROWS, SCHEMES, W4A16, W8A8, assert_same_weight, experts, experts_error
from tests.exported import relative_error

BF16, FP32 = torch.bfloat16, torch.float32
SPREAD = ["FP8_STATIC", "FP8_BLOCK", "static-zero", "w4a8-channel", "NVFP4", "act-order", "w4a4-g48-rotated"]


def members(scheme, count=3, hidden=72, width=40, bias=True):
    scheme = scheme if isinstance(scheme, MoEScheme) else MoEScheme(scheme, scheme, scheme)
    return [random_expert(scheme, hidden, width, bias, seed) for seed in range(count)]


def assert_right(layer, group, tokens, **options):
    """A 16-bit value between the GEMMs moves a few of the second one's roundings, each by a whole step."""
    error, rounding = experts_error(layer, group, tokens, **options)
    exact = layer.problem.dtype == FP32 and not HAS_GPU
    assert error < 2 * LIMITS[layer.problem.dtype] + (0 if exact else rounding / 2)


@pytest.mark.parametrize("name", [n if n in SPREAD else pytest.param(n, marks=pytest.mark.full) for n in SCHEMES])
def test_schemes(gpu, name):
    group = members(SCHEMES[name])
    layer = experts(gpu("sm90"), group, FP32)
    assert_right(layer, group, 2)
    for role, weight in layer.kernel.unpack(layer.problem, layer.tensors, 2).projections.items():
        assert_same_weight(weight, group[2].projections[role])


@pytest.mark.parametrize(
    "name", [n if n in ("FP8_BLOCK", "W4A16") else pytest.param(n, marks=pytest.mark.full) for n in ROWS]
)
def test_every_row_of_the_table_in_16_bits(gpu, monkeypatch, name):
    """The second GEMM is judged on the first one's result, so that no moved rounding needs an allowance."""
    group, results, gemm = members(ROWS[name], 2, bias=False), [], launches.gemm
    layer = experts(gpu("sm90"), group)
    monkeypatch.setattr(launches, "gemm", lambda *args, **fused: results.append(gemm(*args, **fused)) or results[-1])
    for tokens in layer.kernel.regimes(layer.problem):
        x, (ids, weights) = random_inputs(tokens, 72, BF16, tokens), random_routing(tokens, 2, 2, tokens)
        got = layer(*(tensor.to(layer.device) for tensor in (x, ids, weights))).cpu()
        inner = results[-2].cpu().view(tokens, 2, -1)
        first = torch.stack([Gating()(expert.gate.linear(x), expert.up.linear(x)) for expert in group], 1)
        assert relative_error(inner, first.take_along_dim(ids.long()[..., None], 1)) < 2 * LIMITS[BF16]
        second = torch.where(ids[..., None] == 0, *(expert.down.linear(inner) for expert in group))
        assert relative_error(got, (second * weights[..., None]).sum(1)) < 2 * LIMITS[BF16]
    assert_right(layer, group, 1, as_float=True)


@pytest.mark.parametrize("gating", [*map(Gating, FUNCTIONS), Gating("silu", 1.702, 1.0, 0.7)], ids=str)
@pytest.mark.parametrize("gated", [True, False])
def test_gatings(gpu, gating, gated):
    group = members(MoEScheme(ROWS["W8A16"] if gated else None, ROWS["W8A16"], ROWS["W8A16"]), 1, 24, 24)
    assert_right(experts(gpu("sm90"), group, FP32, gating), group, 1, top=1)


@pytest.mark.parametrize("name", ["W4A8_DYNAMIC", "W4A4_DYNAMIC"])
def test_integer_sums_in_groups_of_64(gpu, name):
    group = members(ROWS[name], 2, 136)
    assert_right(experts(gpu("sm89"), group, FP32), group, 2)


def test_projections_of_three_schemes(gpu):
    group = members(MoEScheme(W4A16, W8A8, FLOAT))
    assert_right(experts(gpu("sm90"), group, FP32), group, 2)


def test_gate_and_up_with_input_scales_of_their_own(gpu):
    alike, others = members(ROWS["W8A8_STATIC"]), members(ROWS["W8A8_STATIC"], 4)
    group = [*alike[:2], Expert(others[3].gate, alike[2].up, alike[2].down)]
    layer = experts(gpu("sm90"), group, FP32)
    assert_right(layer, group, 2, top=3)
    assert_same_weight(layer.kernel.unpack(layer.problem, layer.tensors, 2).gate, group[2].gate)


@pytest.mark.parametrize("ids", [[[-1, 1]], [[3, 0], [-1, -1], [2, 2], [99, -7]]], ids=str)
def test_ids_outside_the_stack_select_nothing(gpu, ids):
    group = members(ROWS["W8A8_STATIC"])
    assert_right(experts(gpu("sm90"), group, FP32), group, len(ids), ids=torch.tensor(ids))


def test_one_expert_with_several_tiles_of_tokens(gpu):
    group = members(ROWS["W8A16"], 2, 24, 24)
    assert_right(experts(gpu("sm90"), group, FP32), group, 40, top=1, ids=torch.ones(40, 1, dtype=torch.int32))


@pytest.mark.parametrize(("slots", "count"), [(6, 3), (64, 5), (2500, 7)])
def test_routing_lists_each_slot_once_in_a_tile_of_its_expert(gpu, slots, count):
    backend = gpu("sm90")
    ids = (torch.rand(slots // 2, 2, generator=torch.Generator().manual_seed(0)) ** 3 * (count + 2)).int() - 1
    tiles = (
        launches.route(backend.target, ids.to(backend.device), count, Tile(1, 64, 16, 128, 4, 2))
        .order.cpu()
        .view(-1, 16)
    )
    ids = ids.flatten()
    assert sorted(tiles[tiles >= 0].tolist()) == ((ids >= 0) & (ids < count)).nonzero()[:, 0].tolist()
    for tile in tiles[(tiles >= 0).any(1)]:
        assert tile[0] >= 0 and len(ids[tile[tile >= 0]].unique()) == 1


@pytest.mark.parametrize("name", ["W8A8_STATIC", "W4A16"])
def test_offsets_past_32_bits(gpu, name):
    """The last of so many experts that its codes lie over 2**32 bytes into the stack. Only its pages are touched."""
    backend, group = gpu("sm90"), members(ROWS[name], 1, 128, 128, bias=False)
    if HAS_GPU and torch.cuda.mem_get_info()[0] < 2**35:
        pytest.skip("needs 32 GiB of free device memory")
    layer = experts(backend, group)
    count = 2**31 // layer.tensors["up_codes"].numel() + 2
    spare = layer.tensors["up_codes"].new_empty(count + 2, *layer.tensors["up_codes"].shape[1:])
    shifts, tensors = iter(range(3)), {}
    for key, stack in layer.tensors.items():  # the three stacks of codes overlap, to ask for less memory
        tensors[key] = (
            spare[next(shifts) :][:count] if key.endswith("codes") else stack.new_empty(count, *stack.shape[1:])
        )
        tensors[key][-1] = stack[0]
    x, weights = random_inputs(1, 128, BF16).to(backend.device), torch.ones(1, 1, device=backend.device)
    problem = type(layer.problem)(**vars(layer.problem) | {"experts": count})
    got = layer.kernel.bind(problem)(x, (weights * (count - 1)).int(), weights, tensors, False)
    assert relative_error(got, layer(x, (weights * 0).int(), weights)) == 0
