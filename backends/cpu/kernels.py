"""The CPU's kernels, one for each instruction set."""

from dataclasses import replace
from math import inf

import torch

from mixedq.backends.cpu.design import choose
from mixedq.backends.cpu.isa import Isa
from mixedq.backends.cpu.layout import Layout, Panels, head_fields, span_of
from mixedq.backends.kernel import LinearKernel, LinearProblem, LinearRunner, MoEKernel, MoEProblem, MoERunner, Tensors
from mixedq.schemes import E2M1, E4M3, INT4, INT8, Expert, LinearScheme, Weight

_NUMBERS = (INT8, INT4, E4M3, E2M1)
_FIELD_TYPES = (
    torch.float32, torch.bfloat16, torch.float16, torch.float8_e4m3fn, torch.float8_e8m0fnu, torch.int8, torch.uint8,
)  # fmt: skip
_GATINGS = ("silu", "gelu", "gelu_tanh", "relu", "relu2")
_LONGEST_SPAN = 2**15  # sums of this many products fit 32 bits


class VectorLinear(LinearKernel):
    def __init__(self, isa: Isa) -> None:
        self.isa, self.name = isa, isa.name

    def declines(self, problem: LinearProblem) -> str | None:
        return _declines(problem.scheme)

    def regimes(self, problem: LinearProblem) -> tuple[int, ...]:
        return (1, _many_tokens(self.layout(problem), problem.dtype))

    def pack(self, problem: LinearProblem, weight: Weight) -> Tensors:
        return {"panels": self.layout(problem).pack(weight)}

    def unpack(self, problem: LinearProblem, tensors: Tensors) -> Weight:
        return self.layout(problem).unpack(tensors["panels"])

    def bind(self, problem: LinearProblem) -> LinearRunner:
        from mixedq.backends.cpu.runners import linear_runner

        return linear_runner(self.layout(problem))

    def layout(self, problem: LinearProblem) -> Layout:
        return Layout(Panels(self.isa, problem.scheme), problem.outputs, problem.inputs)


class VectorExperts(MoEKernel):
    """One call sorts tokens by expert, runs the projections and the activation, and sums the results."""

    def __init__(self, isa: Isa) -> None:
        self.isa, self.name = isa, isa.name

    def declines(self, problem: MoEProblem) -> str | None:
        if problem.gating.function not in _GATINGS:
            return f"has no {problem.gating.function} activation"
        return next(filter(None, map(_declines, problem.scheme.projections.values())), None)

    def regimes(self, problem: MoEProblem) -> tuple[int, ...]:
        return (1, max(_many_tokens(layout, problem.dtype) for layout in self.layouts(problem).values()))

    def pack(self, problem: MoEProblem, expert: Expert) -> Tensors:
        weights = expert.projections
        if _fuses(problem):
            weights["up"] = Weight.stack([weights.pop("gate"), weights["up"]])
        return {role: layout.pack(weights[role]) for role, layout in self.layouts(problem).items()}

    def unpack(self, problem: MoEProblem, tensors: Tensors, index: int) -> Expert:
        weights = {role: layout.unpack(tensors[role][index]) for role, layout in self.layouts(problem).items()}
        if _fuses(problem):
            both = weights["up"]
            weights |= {"gate": both.rows(slice(problem.width)), "up": both.rows(slice(problem.width, None))}
        return Expert(weights.get("gate"), weights["up"], weights["down"])

    def bind(self, problem: MoEProblem) -> MoERunner:
        from mixedq.backends.cpu.runners import moe_runner

        return moe_runner(problem, self.layouts(problem))

    def layouts(self, problem: MoEProblem) -> dict[str, Layout]:
        parts = problem.projections
        if _fuses(problem):
            parts["up"] = replace(parts.pop("gate"), outputs=2 * problem.width)
        return {
            role: Layout(Panels(self.isa, p.scheme, problem.bias), p.outputs, p.inputs) for role, p in parts.items()
        }


def _fuses(problem: MoEProblem) -> bool:
    """Whether every expert's gate and up treat their input alike, whatever their values."""
    return problem.scheme.gate == problem.scheme.up and not head_fields(problem.scheme.up)


def _many_tokens(layout: Layout, dtype: torch.dtype) -> int:
    """Enough for whole tiles and a partial one, on the design for many tokens."""
    limits = (choose(layout, dtype, mode)[2] for mode in (False, True))
    return max([layout.panels.isa.rows * 2, *(int(limit) for limit in limits if limit < inf)]) + 5


def _declines(scheme: LinearScheme) -> str | None:
    if (spec := scheme.weight) is None:
        return "takes no float weights"
    if scheme.transform.kronecker or scheme.transform.output_rotation:
        return "fuses only smoothing, Hadamard blocks and permutations"
    if any(part.number not in _NUMBERS for part in (spec, scheme.activation) if part):
        return f"has no code for {scheme.detail}"
    if any(dtype not in _FIELD_TYPES for dtype in (spec.scale, spec.zero) if dtype):
        return "has no code for this type of scale or zero point"
    if span_of(scheme) % 4 or span_of(scheme) > _LONGEST_SPAN:
        return f"needs groups that are multiples of 4, up to {_LONGEST_SPAN}"
    if scheme.activation and scheme.activation.zero_point and not scheme.activation.number.is_integer:
        return "takes zero points only on integer activations"
    return None
