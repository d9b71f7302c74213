"""Dense layers on Triton. Libraries' GEMMs build on this kernel, and leave it the token counts at which it wins."""

import math
from contextlib import AbstractContextManager
from importlib import import_module
from types import ModuleType

import torch
from torch import Tensor

from mixedq.backends.cuda import layout
from mixedq.backends.cuda.forms import PANEL, Form, form_of, round_up, unsupported
from mixedq.backends.cuda.table import Tile, table, tile_for
from mixedq.backends.kernel import LinearKernel, LinearProblem, LinearRunner, Tensors
from mixedq.schemes import E2M1, E4M3, INT4, INT8, Weight

_MOST_EXPANDED = 2**27  # weights that are held as floats at one time
_MOST_HADAMARD = 2**14
_FEWEST_STEPS, _MOST_SPLITS = 4, 16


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
        form, rows = self.form(problem), table(problem.target)
        forms = (form, form.on_floats()) if problem.scheme.activation else (form,)
        return tuple(sorted({tile.tokens for each in forms for tile in rows[family(problem, each)]}))

    def note(self, problem: LinearProblem) -> str | None:
        if problem.scheme.activation and self.form(problem).dot == "wide":
            return "activations are rounded by the scheme's rule, then multiplied as floats"
        return None

    def pack(self, problem: LinearProblem, weight: Weight) -> Tensors:
        return layout.pack(problem, self.form(problem), weight)

    def unpack(self, problem: LinearProblem, tensors: Tensors) -> Weight:
        return layout.unpack(problem, self.form(problem), tensors)

    def bind(self, problem: LinearProblem) -> LinearRunner:
        forms = self.form(problem), self.form(problem).on_floats()
        tiles = [[fitted(tile, problem.inputs) for tile in table(problem.target)[family(problem, f)]] for f in forms]

        def runner(x: Tensor, bias: Tensor | None, tensors: Tensors, as_float: bool) -> Tensor:
            rows, form = x.view(-1, problem.inputs), forms[as_float]
            with on_device_of(x):
                tile = tile_for(tiles[as_float], len(rows))
                y = self.multiply(
                    problem, form, tile, rows, bias if bias is None else bias.contiguous(), tensors, as_float
                )
            return y.view(*x.shape[:-1], problem.outputs)

        return runner

    def multiply(
        self, problem: LinearProblem, form: Form, tile: Tile, x: Tensor, bias: Tensor | None, tensors: Tensors,
        as_float: bool,
    ) -> Tensor:  # fmt: skip
        run, target = launches(), problem.target
        inputs, w = (
            run.quantize(problem, x, tensors, form.dot, as_float),
            run.Weights.of(tensors, problem.outputs, bias),
        )
        if tile.library and form.dot == "wide":
            return _on_expanded(problem, form, inputs.data, w).to(x.dtype)
        # The splits depend on the table's row alone, so that the first-use check meets every variant.
        programs = -(-problem.outputs // tile.n) * -(-tile.tokens // tile.m)
        splits = min(tile.programs // programs, problem.inputs // (tile.k * _FEWEST_STEPS), _MOST_SPLITS)
        steps = round_up(problem.inputs, PANEL) // tile.k
        splits = -(-steps // -(-steps // max(splits, 1)))  # none may be empty
        parts = x.new_empty(len(x), splits, problem.outputs, dtype=torch.float32 if splits > 1 else x.dtype)
        run.gemm(target, tile, parts, (inputs, w, form))
        return run.total(target, parts, x.dtype) if splits > 1 else parts[:, 0]


def _on_expanded(problem: LinearProblem, form: Form, x: Tensor, w) -> Tensor:
    """With thousands of tokens, decoding each weight once for cuBLAS beats decoding it in every tile."""
    y, step = x.new_empty(len(x), problem.outputs), round_up(_MOST_EXPANDED // problem.inputs, PANEL)
    for start in range(0, problem.outputs, step):
        rows = range(start, min(start + step, problem.outputs))
        matrix = launches().expand(problem.target, w, form, x.dtype, rows)[:, : x.shape[1]].T
        if w.bias is None:
            torch.mm(x, matrix, out=y[:, start : rows.stop])
        else:
            torch.addmm(w.bias[start : rows.stop].to(x.dtype), x, matrix, out=y[:, start : rows.stop])
    return y
