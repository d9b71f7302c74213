"""Mixtures of experts on Triton: routed on the device, with the gating fused into the first GEMM."""

import torch
from torch import Tensor

from mixedq.backends.cuda import layout
from mixedq.backends.cuda.forms import Form, form_of
from mixedq.backends.cuda.linear import TritonLinear, family, fitted, launches, on_device_of
from mixedq.backends.cuda.table import Tile, table, tile_for
from mixedq.backends.kernel import MoEKernel, MoEProblem, MoERunner, Tensors
from mixedq.schemes import Expert

_GATINGS = ("silu", "gelu", "gelu_tanh", "relu", "relu2")


class TritonExperts(MoEKernel):
    name = "triton_moe"

    def declines(self, problem: MoEProblem) -> str | None:
        if problem.gating.function not in _GATINGS:
            return f"does not fuse {problem.gating.function}"
        return next(filter(None, map(TritonLinear().declines, problem.projections.values())), None)

    def regimes(self, problem: MoEProblem) -> tuple[int, ...]:
        tiles = (tile for as_float in (False, True) for tile in _tiles(problem, _forms(problem, as_float)))
        return tuple(sorted({2, *(tile.tokens for tile in tiles)}))  # one token is not sorted, and two are

    def pack(self, problem: MoEProblem, expert: Expert) -> Tensors:
        packed: Tensors = {}
        for role, part in problem.projections.items():
            tensors = layout.pack(part, form_of(part), expert.projections[role])
            packed |= {f"{role}_{name}": tensor for name, tensor in tensors.items()}
        return packed

    def finish(self, problem: MoEProblem, stacks: Tensors) -> Tensors:
        """Where gate and up treat their input alike, as they nearly always do, it is quantized once."""
        names = [name for name in layout.INPUT_SIDE if f"gate_{name}" in stacks]
        if _alike(problem) and all(torch.equal(stacks[f"gate_{name}"], stacks[f"up_{name}"]) for name in names):
            return {key: stack for key, stack in stacks.items() if key not in [f"gate_{name}" for name in names]}
        return stacks

    def unpack(self, problem: MoEProblem, tensors: Tensors, index: int) -> Expert:
        own = {role: {name: t[index] for name, t in _of(role, tensors).items()} for role in problem.projections}
        if _alike(problem):
            own["gate"] = {name: t for name, t in own["up"].items() if name in layout.INPUT_SIDE} | own["gate"]
        weights = {role: layout.unpack(part, form_of(part), own[role]) for role, part in problem.projections.items()}
        return Expert(weights.get("gate"), weights["up"], weights["down"])

    def bind(self, problem: MoEProblem) -> MoERunner:
        forms = _forms(problem, False), _forms(problem, True)
        tiles = [_tiles(problem, each) for each in forms]

        def runner(x: Tensor, ids: Tensor, weights: Tensor, tensors: Tensors, as_float: bool) -> Tensor:
            if not ids.numel():
                return torch.zeros_like(x)
            with on_device_of(x):
                tile = tile_for(tiles[as_float], ids.numel() / problem.experts)
                return _mix(problem, forms[as_float], tile, x, ids, weights, tensors, as_float)

        return runner


def _mix(
    problem: MoEProblem, forms: dict[str, Form], tile: Tile, x: Tensor, ids: Tensor, weights: Tensor, tensors: Tensors,
    as_float: bool,
) -> Tensor:  # fmt: skip
    run, target, parts = launches(), problem.target, problem.projections
    routing = run.route(target, ids, problem.experts, tile)

    def side(role: str, values: Tensor, inputs: object = None) -> tuple:
        own = _of(role, tensors)
        inputs = inputs or run.quantize(parts[role], values, own, forms[role].dot, as_float, routing)
        return inputs, run.Weights.of(own, own.get("bias"), x.dtype), forms[role]

    up, gate = side("up", x), (None, None, None)
    if "gate" in parts:
        shared = _alike(problem) and not any(f"gate_{name}" in tensors for name in layout.INPUT_SIDE)
        gate = side("gate", x, up[0] if shared else None)
    inner, outer = (x.new_empty(ids.numel(), 1, size) for size in (problem.width, problem.hidden))
    run.gemm(target, fitted(tile, problem.hidden), inner, up, gate, problem.gating, routing)
    run.gemm(target, fitted(tile, problem.width), outer, side("down", inner[:, 0]), routing=routing, mixing=weights)
    return run.total(target, outer.view(*ids.shape, -1), x.dtype, routing)


def _forms(problem: MoEProblem, as_float: bool) -> dict[str, Form]:
    return {
        role: form_of(part).on_floats() if as_float else form_of(part) for role, part in problem.projections.items()
    }


def _tiles(problem: MoEProblem, forms: dict[str, Form]) -> list[Tile]:
    """Projections of different families take settings that suit any."""
    families = {family(problem.projections[role], form) for role, form in forms.items()}
    name = families.pop() if len(families) == 1 else "float32" if "float32" in families else "general"
    return table(problem.target)[f"experts {name}"]


def _alike(problem: MoEProblem) -> bool:
    return problem.scheme.gate == problem.scheme.up


def _of(role: str, tensors: Tensors) -> Tensors:
    return {name[len(role) + 1 :]: tensor for name, tensor in tensors.items() if name.startswith(role)}
