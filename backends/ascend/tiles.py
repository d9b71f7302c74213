"""What the linear kernels share: a layer is cut into tiles of outputs that an operator takes."""

from abc import abstractmethod
from dataclasses import replace
from functools import cache

import torch
from torch import Tensor

from mixedq.backends.ascend.expand import Expand, side_by_side
from mixedq.backends.ascend.inputs import flatquant_tensors, transform, unfused_transform
from mixedq.backends.ascend.layouts import CHIPS, LONGEST_AXIS, half, kept_tensors
from mixedq.backends.kernel import LinearKernel, LinearProblem, LinearRunner, Rounding, Tensors, prefixed, under
from mixedq.backends.reference import Staged
from mixedq.schemes import Weight
from mixedq.schemes.weight import as_bytes, restored

Quantized = tuple[Tensor, Tensor | None]  # codes, and the scales of tokens or of their blocks

_LONGEST = LONGEST_AXIS // 64 * 64  # padding must not cross the limit
_TILE = 2**15  # a layer with more outputs than an operator takes is cut into tiles of this many


class OperatorKernel(LinearKernel):
    """Quantizes its input once, then multiplies it by each tile of the outputs."""

    def declines(self, problem: LinearProblem) -> str | None:
        if problem.target.arch not in CHIPS:
            return f"the operators are not documented for {problem.target}"
        if reason := self.refuses(problem):
            return reason
        if problem.inputs > _LONGEST:
            return f"takes at most {_LONGEST} inputs"
        return None if self.fuses_flatquant(problem) else unfused_transform(problem)

    def rounding(self, problem: LinearProblem) -> Rounding:
        return Rounding.VENDOR  # the pages leave ties open, and inputs reach the operators in 16 bits

    def pack(self, problem: LinearProblem, weight: Weight) -> Tensors:
        tensors = prefixed("kept", kept_tensors(weight)) | self.pack_input(problem, weight)
        for prefix, rows in tiles_of(problem.outputs):
            tensors |= prefixed(prefix, self.pack_tile(problem, weight.rows(rows), tensors))
        return tensors

    def unpack(self, problem: LinearProblem, tensors: Tensors) -> Weight:
        kept, tiles = under("kept", tensors), []
        for prefix, rows in tiles_of(problem.outputs):
            row_scales = kept["row_scales"][rows] if "row_scales" in kept else None
            tile = under(prefix, tensors) | ({} if row_scales is None else {"row_scales": row_scales})
            own = self.unpack_tile(replace(problem, outputs=rows.stop - rows.start), tile)
            tiles.append({name: tensor[: rows.stop - rows.start, : problem.inputs] for name, tensor in own.items()})
        whole = {name: torch.cat([as_bytes(tile[name]) for tile in tiles]) for name in tiles[0]}
        return Weight(problem.scheme, **restored(problem.scheme, whole | kept))

    def bind(self, problem: LinearProblem) -> LinearRunner:
        quantizes = self.rounding(problem) is not Rounding.NONE
        floats = Staged(Expand()) if Staged.helps(problem) else Expand()

        def runner(x: Tensor, bias: Tensor | None, tensors: Tensors, float_activations: bool) -> Tensor:
            if float_activations and quantizes:  # no operator reads tiled weights outside a compiled graph
                return floats.bind(problem)(x, bias, floats.pack(problem, self.unpack(problem, tensors)), True)
            y = self.multiply_tiles(problem, self.prepare(problem, x.view(-1, problem.inputs), tensors), bias, tensors)
            return y.to(x.dtype).view(*x.shape[:-1], problem.outputs)

        return runner

    def multiply_tiles(self, problem: LinearProblem, x: Quantized, bias: Tensor | None, tensors: Tensors) -> Tensor:
        parts = [
            self.multiply(
                problem, x, under(prefix, tensors), None if bias is None else bias[rows], rows.stop - rows.start
            )
            for prefix, rows in tiles_of(problem.outputs)
        ]
        return side_by_side(parts).contiguous()

    @abstractmethod
    def refuses(self, problem: LinearProblem) -> str | None:
        """Why the operator does not take these numbers on this chip."""

    def fuses_flatquant(self, problem: LinearProblem) -> bool:
        return False

    def pack_input(self, problem: LinearProblem, weight: Weight) -> Tensors:
        """What `prepare` needs."""
        return flatquant_tensors(problem, weight) if self.fuses_flatquant(problem) else {}

    @abstractmethod
    def pack_tile(self, problem: LinearProblem, weight: Weight, shared: Tensors) -> Tensors: ...

    @abstractmethod
    def unpack_tile(self, problem: LinearProblem, tile: Tensors) -> Tensors:
        """The codes, and any scales and zero points of groups. They may be padded."""

    def prepare(self, problem: LinearProblem, x: Tensor, tensors: Tensors) -> Quantized:
        """The input as `multiply` takes it. Here it is only smoothed and rotated."""
        return transform(x, tensors.get("kept_smooth"), problem.scheme.transform.hadamard, half(problem)), None

    @abstractmethod
    def multiply(self, problem: LinearProblem, x: Quantized, tile: Tensors, bias: Tensor | None, n: int) -> Tensor:
        """The `n` outputs of one tile."""


@cache
def tiles_of(outputs: int) -> list[tuple[str, slice]]:
    step = _TILE if outputs > _LONGEST else outputs
    return [(f"tile{start // step}", slice(start, min(start + step, outputs))) for start in range(0, outputs, step)]
