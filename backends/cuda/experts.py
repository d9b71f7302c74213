"""Mixtures of experts on Triton: routed on the device, with the gating fused into the first GEMM."""

from functools import cache

import torch
from torch import Tensor

from mixedq.backends.cuda import layout
from mixedq.backends.cuda.forms import Form, form_of
from mixedq.backends.cuda.linear import TritonLinear, family, fitted, launches, on_device_of
from mixedq.backends.cuda.table import Tile, launch_table, tile_for
from mixedq.backends.kernel import LinearProblem, MoEKernel, MoEProblem, MoERunner, Tensors
from mixedq.schemes import Expert

_GATINGS = ("silu", "gelu", "gelu_tanh", "relu", "relu2")


class TritonExperts(MoEKernel):
    name = "triton_moe"

    def declines(self, problem: MoEProblem) -> str | None:
        if problem.gating.function not in _GATINGS:
            return f"does not fuse {problem.gating.function}"
        return next(filter(None, map(TritonLinear().declines, problem.projections.values())), None)

    def regimes(self, problem: MoEProblem) -> tuple[int, ...]:
        tiles = (
            tile for as_float in (False, True) for tile in launch_table(problem.target)[self.family(problem, as_float)]
        )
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

    def family(self, problem: MoEProblem, as_float: bool = False) -> str:
        """Projections of different families take settings that suit any."""
        names = {family(part, _form(part, as_float)) for part in problem.projections.values()}
        return f"experts {names.pop() if len(names) == 1 else 'float32' if 'float32' in names else 'general'}"

    def bind(self, problem: MoEProblem) -> MoERunner:
        tiles = [launch_table(problem.target)[self.family(problem, as_float)] for as_float in (False, True)]

        def runner(x: Tensor, ids: Tensor, weights: Tensor, tensors: Tensors, as_float: bool) -> Tensor:
            if not ids.numel():
                return torch.zeros_like(x)
            tile = tile_for(tiles[as_float], ids.numel() / problem.experts)
            return self.mix(problem, tile, x, ids, weights, tensors, as_float)

        return runner

    def mix(
        self, problem: MoEProblem, tile: Tile, x: Tensor, ids: Tensor, weights: Tensor, tensors: Tensors, as_float: bool
    ) -> Tensor:
        run, target, parts = launches(), problem.target, problem.projections

        def side(role: str, values: Tensor, inputs: object = None) -> tuple:
            own, form = _of(role, tensors), _form(parts[role], as_float)
            inputs = inputs or run.quantize(parts[role], values, own, form.dot, as_float, routing)
            return inputs, run.Weights.of(own, own.get("bias"), x.dtype), form

        def project(role: str, operands: tuple, **fused: object) -> Tensor:
            shape, step = (ids.numel(), 1, parts[role].outputs), fitted(tile, parts[role].inputs)
            return run.gemm(target, step, shape, x.dtype, operands, routing=routing, **fused)

        with on_device_of(x):
            routing = run.route(target, ids, problem.experts, tile)
            up, gate = side("up", x), (None, None, None)
            if "gate" in parts:
                shared = _alike(problem) and not any(f"gate_{name}" in tensors for name in layout.INPUT_SIDE)
                gate = side("gate", x, up[0] if shared else None)
            inner = project("up", up, gate=gate, gating=problem.gating)
            outer = project("down", side("down", inner[:, 0]), mixing=weights)
            return run.total(target, outer.view(*ids.shape, -1), x.dtype, routing)


@cache
def _form(problem: LinearProblem, as_float: bool) -> Form:
    return form_of(problem).on_floats() if as_float else form_of(problem)


def _alike(problem: MoEProblem) -> bool:
    return problem.scheme.gate == problem.scheme.up


def _of(role: str, tensors: Tensors) -> Tensors:
    return {name[len(role) + 1 :]: tensor for name, tensor in tensors.items() if name.startswith(role)}
