"""Tensor parallelism along a layer's inputs. Splitting changes no weight."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from math import lcm

from torch import Tensor

from mixedq.schemes import Expert, Weight


@dataclass(frozen=True)
class Split:
    """One of `ranks` equal slices of the inputs. The ranks' outputs are summed by the caller."""

    rank: int = 0
    ranks: int = 1
    gather: Callable[[Tensor], Tensor] | None = None  # joins the ranks' slices along the last dimension

    def share(self, total: int, block: int = 1) -> range:
        """This rank's part of `total` in whole blocks. The first ranks get any that are left over."""
        each, extra = divmod(-(-total // block), self.ranks)
        start, stop = (min(total, (rank * each + min(rank, extra)) * block) for rank in (self.rank, self.rank + 1))
        return range(start, stop)


@dataclass(frozen=True)
class Margins:
    """What surrounds a split layer's GEMM: zeros before and after its input and output, and a gather."""

    inputs: tuple[int, int] = (0, 0)
    outputs: tuple[int, int] = (0, 0)
    gathers: bool = False


def split_linear(weight: Weight, split: Split) -> tuple[Weight, Margins]:
    """Keep every whole group or Hadamard block that the rank's slice touches.

    A transform that spans the input needs all of it, so such a layer is split along its outputs instead.
    """
    outputs, inputs = weight.shape
    if weight.scheme.transform.spans_input:
        rows = split.share(outputs, 1 if weight.output_rotation is None else len(weight.output_rotation))
        margins = Margins(outputs=(rows.start, outputs - rows.stop), gathers=True)
        return weight.rows(slice(rows.start, rows.stop)), margins
    own, block = split.share(inputs), weight.scheme.alignment
    start, stop = own.start // block * block, min(inputs, -(-own.stop // block) * block)
    return weight.columns(start, stop), Margins(inputs=(own.start - start, stop - own.stop))


def split_expert(expert: Expert, index: int, split: Split) -> Expert | None:
    """The width is internal to an expert, so ranks take whole blocks of it, unevenly if they must.

    Which rank takes the first share turns with `index` only for experts that cannot be cut at all.
    """
    width = expert.down.shape[1]
    rotations = (w.output_rotation for w in (expert.gate, expert.up) if w and w.output_rotation is not None)
    block = lcm(expert.down.scheme.alignment, *map(len, rotations))
    if expert.down.scheme.transform.spans_input or block >= width:
        return expert if index % split.ranks == split.rank else None
    if not (own := split.share(width, block)):
        return None
    down = expert.down.columns(own.start, own.stop)
    if split.rank and down.bias is not None:
        down = replace(down, bias=down.bias * 0)
    rows = slice(own.start, own.stop)
    return Expert(expert.gate.rows(rows) if expert.gate else None, expert.up.rows(rows), down)
