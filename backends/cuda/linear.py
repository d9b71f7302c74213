"""Dense layers on Triton. Libraries' GEMMs build on this kernel, and leave it the token counts at which it wins."""

import math
from contextlib import AbstractContextManager
from importlib import import_module
from types import ModuleType
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from mixedq.backends.cuda import layout
from mixedq.backends.cuda.forms import PANEL, Form, form_of, unsupported
from mixedq.backends.cuda.table import Tile, launch_table, tile_for
from mixedq.backends.kernel import LinearKernel, LinearProblem, LinearRunner, Tensors, round_up
from mixedq.schemes import E2M1, E4M3, INT4, INT8, Rule, Weight

if TYPE_CHECKING:
    from mixedq.backends.cuda.launches import Inputs

_MOST_EXPANDED = 2**27  # weights that are held as floats at one time
_MOST_HADAMARD = 2**14
_FEWEST_STEPS, _MOST_SPLITS = 4, 16


class Step(NamedTuple):
    """One call of a layer, apart from its input."""

    problem: LinearProblem
    form: Form
    tile: Tile
    tensors: Tensors
    bias: Tensor | None
    dtype: torch.dtype  # of the result


def launches() -> ModuleType:
    """Planning must work without Triton."""
    return import_module("mixedq.backends.cuda.launches")


def on_device_of(x: Tensor) -> AbstractContextManager:
    """Triton launches on the current device, wherever the tensors are."""
    return torch.cuda.device(x.get_device())


def family(problem: LinearProblem, form: Form) -> str:
    return "float32" if form.dot == "wide" and problem.dtype.itemsize > 2 else form.family


def fitted(tile: Tile, inputs: int) -> Tile:
    """The tile with a step that divides the padded inputs."""
    return tile._replace(k=math.gcd(tile.k, round_up(inputs, PANEL)))


class TritonLinear(LinearKernel):
    name = "triton"

    def declines(self, problem: LinearProblem) -> str | None:
        scheme, transform = problem.scheme, problem.scheme.transform
        if transform.kronecker or transform.output_rotation or (transform.permutation and transform.hadamard):
            return f"does not fuse the transform {transform}"
        if max(transform.hadamard, scheme.activation.group if scheme.activation else 0) > _MOST_HADAMARD:
            return f"takes Hadamard blocks and activation groups of up to {_MOST_HADAMARD}"
        if (spec := scheme.weight) and (
            spec.number not in (INT8, INT4, E4M3, E2M1) or spec.reround not in (None, E4M3)
        ):
            return f"does not decode {spec}"
        return unsupported(problem.target)

    def form(self, problem: LinearProblem) -> Form:
        return form_of(problem)

    def regimes(self, problem: LinearProblem) -> tuple[int, ...]:
        form = self.form(problem)
        forms = (form, form.on_floats()) if problem.scheme.activation else (form,)
        return tuple(sorted({tile.tokens for each in forms for tile in self.tiles(problem, each)}))

    def note(self, problem: LinearProblem) -> str | None:
        if problem.scheme.activation and self.form(problem).dot == "wide":
            return "activations are rounded by the scheme's rule, then multiplied as floats"
        return None

    def pack(self, problem: LinearProblem, weight: Weight) -> Tensors:
        return layout.pack(problem, self.form(problem), weight)

    def unpack(self, problem: LinearProblem, tensors: Tensors) -> Weight:
        return layout.unpack(problem, self.form(problem), tensors)

    def family(self, problem: LinearProblem) -> str:
        return family(problem, self.form(problem))

    def tiles(self, problem: LinearProblem, form: Form) -> list[Tile]:
        return [fitted(tile, problem.inputs) for tile in launch_table(problem.target)[family(problem, form)]]

    def bind(self, problem: LinearProblem) -> LinearRunner:
        forms = self.form(problem), self.form(problem).on_floats()
        tiles = [self.tiles(problem, form) for form in forms]

        def runner(x: Tensor, bias: Tensor | None, tensors: Tensors, as_float: bool) -> Tensor:
            rows = x.view(-1, problem.inputs)
            tile = tile_for(tiles[as_float], len(rows))
            y = self.multiply(Step(problem, forms[as_float], tile, tensors, bias, x.dtype), rows, as_float)
            return y.view(*x.shape[:-1], problem.outputs)

        return runner

    def takes_codes(self, problem: LinearProblem) -> bool:
        form, spec = self.form(problem), problem.scheme.activation
        if not spec or form.dot == "wide":
            return False
        return spec.rule is not Rule.RANGE and spec.number.bits == 8 and spec.group in (0, PANEL)

    def quantize(self, problem: LinearProblem, x: Tensor, tensors: Tensors) -> tuple[Tensor, Tensor]:
        with on_device_of(x):
            inputs = launches().quantize(problem, x, tensors, self.form(problem).dot)
        return inputs.data[:, : problem.inputs].contiguous(), inputs.scales

    def run_on_codes(
        self, problem: LinearProblem, codes: Tensor, scales: Tensor | None, bias: Tensor | None, tensors: Tensors,
        dtype: torch.dtype,
    ) -> Tensor:  # fmt: skip
        form, width = self.form(problem), round_up(problem.inputs, PANEL)
        if width > problem.inputs:
            codes = pad(codes.view(torch.uint8), (0, width - problem.inputs)).view(codes.dtype)
        zeros = tensors["input_zero"].expand(len(codes), 1).contiguous() if "input_zero" in tensors else None
        given = tensors["input_scale"] if scales is None else scales
        inputs = launches().Inputs(codes, given, zeros, width, stride=int(scales is not None))
        tile = tile_for(self.tiles(problem, form), len(codes))
        with on_device_of(codes):
            return self.product(Step(problem, form, tile, tensors, bias, dtype), inputs)

    def multiply(self, step: Step, x: Tensor, as_float: bool = False) -> Tensor:
        with on_device_of(x):
            inputs = launches().quantize(
                step.problem, x, step.tensors, step.form.dot, as_float, scale_layout=self.scale_layout(step)
            )
            y = self.product(step, inputs)
        return y if len(y) == len(x) else y[: len(x)]

    def scale_layout(self, step: Step) -> str:
        return "rows"

    def product(self, step: Step, inputs: "Inputs") -> Tensor:
        problem, form, tile, tensors, bias, dtype = step
        if tile.library and form.dot == "wide":
            return _on_expanded(step, inputs.data).to(dtype)
        run, splits = launches(), _splits(problem, tile)
        shape = len(inputs.data), splits, problem.outputs
        side = inputs, run.Weights.of(tensors, bias, dtype), form
        parts = run.gemm(problem.target, tile, shape, torch.float32 if splits > 1 else dtype, side)
        return run.total(problem.target, parts, dtype) if splits > 1 else parts[:, 0]


def _splits(problem: LinearProblem, tile: Tile) -> int:
    """It depends on the table's row and not on the tokens, so that the first-use check meets every variant."""
    steps, programs = (
        round_up(problem.inputs, PANEL) // tile.k,
        -(-problem.outputs // tile.n) * -(-tile.tokens // tile.m),
    )
    wanted = max(min(tile.programs // programs, steps // _FEWEST_STEPS, _MOST_SPLITS), 1)
    return -(-steps // -(-steps // wanted))  # none may be empty


def _on_expanded(step: Step, x: Tensor) -> Tensor:
    """With thousands of tokens, decoding each weight once for cuBLAS beats decoding it in every tile."""
    problem, run = step.problem, launches()
    w, y = run.Weights.of(step.tensors, None, x.dtype), x.new_empty(len(x), problem.outputs)
    chunk = round_up(_MOST_EXPANDED // problem.inputs, PANEL)
    for start in range(0, problem.outputs, chunk):
        stop = min(start + chunk, problem.outputs)
        matrix = run.expand(problem.target, w, step.form, x.dtype, range(start, stop))[:, : x.shape[1]].T
        if step.bias is None:
            torch.mm(x, matrix, out=y[:, start:stop])
        else:
            torch.addmm(step.bias[start:stop].to(x.dtype), x, matrix, out=y[:, start:stop])
    return y
