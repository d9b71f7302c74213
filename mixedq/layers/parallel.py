"""Linear layers that are split over the ranks of a torch.distributed group."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.functional import pad

from mixedq.errors import MixedQError
from mixedq.layers.inputs import Input
from mixedq.layers.linear import QuantizedLinear
from mixedq.layers.split import Split
from mixedq.schemes import LinearScheme, Weight


@dataclass(frozen=True)
class ColumnParallel:
    """Each rank computes some of the outputs. `blocks` are the proportions of fused parts that are each split."""

    gather_output: bool = False
    blocks: tuple[int, ...] = (1,)


@dataclass(frozen=True)
class RowParallel:
    """Each rank takes some of the inputs. Without `reduce`, the caller sums the ranks' results and adds the bias."""

    split_input: bool = False
    reduce: bool = True
    blocks: tuple[int, ...] = (1,)


Style = ColumnParallel | RowParallel


class Shares:
    """How a dimension is dealt out: each rank has a piece of each block, the first ranks the longer ones."""

    def __init__(self, size: int, blocks: Sequence[int], group: dist.ProcessGroup | None) -> None:
        if not blocks or min(blocks) < 1 or size % sum(blocks):
            raise MixedQError(f"{size} features cannot be cut in the proportions {list(blocks)}.")
        self.size, self.group = size, group
        self.rank, self.ranks = dist.get_rank(group), dist.get_world_size(group)
        self.pieces: list[list[tuple[int, int]]] = [[] for _ in range(self.ranks)]
        offset = 0
        for length in (size // sum(blocks) * block for block in blocks):
            if length < self.ranks:
                raise MixedQError(f"{length} features cannot be split over {self.ranks} ranks.")
            for rank, pieces in enumerate(self.pieces):
                share = Split(rank, self.ranks).share(length)
                pieces.append((offset + share.start, offset + share.stop))
            offset += length
        self.widths = [sum(stop - start for start, stop in pieces) for pieces in self.pieces]

    @property
    def own(self) -> list[range]:
        return [range(*piece) for piece in self.pieces[self.rank]]

    def take(self, x: Tensor) -> Tensor:
        return torch.cat([x[..., start:stop] for start, stop in self.pieces[self.rank]], -1)

    def gather(self, x: Tensor) -> Tensor:
        """The inverse of `take`."""
        x = pad(x, (0, self.widths[0] - x.shape[-1])).contiguous()
        arrived = [torch.empty_like(x) for _ in range(self.ranks)]
        dist.all_gather(arrived, x, self.group)
        cut = [
            part[..., :width].split([stop - start for start, stop in pieces], -1)
            for part, width, pieces in zip(arrived, self.widths, self.pieces, strict=True)
        ]
        return torch.cat([piece for block in zip(*cut, strict=True) for piece in block], -1)


class ParallelLinear(QuantizedLinear):
    """One rank's part of a quantized or float layer. `in_features` and `out_features` are this rank's."""

    def __init__(
        self,
        inputs: int,
        outputs: int,
        style: Style,
        dtype: torch.dtype = torch.float32,
        device: torch.device | str = "cpu",
        group: dist.ProcessGroup | None = None,
    ) -> None:
        shares = Shares(outputs if isinstance(style, ColumnParallel) else inputs, style.blocks, group)
        if isinstance(style, ColumnParallel):
            super().__init__(inputs, shares.widths[shares.rank], dtype, device)
        else:
            whole = Shares(inputs, (1,), group)
            split = Split(shares.rank, shares.ranks, whole.gather)
            super().__init__(whole.widths[shares.rank], outputs, dtype, device, split)
        self.style, self.shares = style, shares
        self.window: tuple[int, int] | None = None  # of the whole input, where the pieces cannot be held as they are

    @property
    def rows(self) -> list[range]:
        """The outputs that `load` wants."""
        return self.shares.own if isinstance(self.style, ColumnParallel) else [range(self.out_features)]

    def columns(self, scheme: LinearScheme) -> list[range]:
        """The inputs that a row-parallel layer multiplies."""
        return self.shares.own if self._holds_pieces(scheme) else [self.split.share(self.shares.size)]

    def load(self, shards: Sequence[Weight]) -> None:
        if isinstance(self.style, RowParallel) and len(self.style.blocks) > 1:
            if all(self._holds_pieces(shard.scheme) for shard in shards):
                shards = [_by_rank(shard, self.shares) for shard in shards]
            else:
                share = self.split.share(self.shares.size)
                self.window = share.start, share.stop
        super().load(shards)

    def project_codes(self, input: Input) -> Tensor:
        return self.project(self.calibration.expand(input)).to(self.dtype)

    def project(self, x: Tensor) -> Tensor:
        style, shares = self.style, self.shares
        if isinstance(style, ColumnParallel):
            y = super().project(x)
            return shares.gather(y) if style.gather_output else y
        if self.window:
            x = (x if style.split_input else shares.gather(x))[..., self.window[0] : self.window[1]]
        elif style.split_input:
            x = shares.take(x)
        if not style.reduce:
            return self.multiply(x, None, self.uses_float_activations())
        return reduced(super().project(x), shares.group)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, {self.style}, rank {self.shares.rank} of {self.shares.ranks}"

    def _holds_pieces(self, scheme: LinearScheme) -> bool:
        edges = (edge for pieces in self.shares.pieces for piece in pieces for edge in piece)
        aligned = not any(edge % scheme.alignment for edge in edges)
        return aligned and len(set(self.shares.widths)) == 1 and not scheme.transform.spans_input


def reduced(y: Tensor, group: dist.ProcessGroup | None) -> Tensor:
    y = y.detach().contiguous()
    dist.all_reduce(y, group=group)
    return y


def _by_rank(weight: Weight, shares: Shares) -> Weight:
    """Reorder the inputs so that each rank's pieces are neighbours."""
    pieces = [weight.columns(*piece).tensors for pieces in shares.pieces for piece in pieces]
    grouped = weight.scheme.weight and weight.scheme.weight.group
    names = weight.tensors.keys() & ({"codes", "smooth", "scales", "zeros"} if grouped else {"codes", "smooth"})
    joined = {name: torch.cat([piece[name].contiguous().view(torch.uint8) for piece in pieces], -1) for name in names}
    return replace(weight, **{name: bits.view(weight.tensors[name].dtype) for name, bits in joined.items()})  # type: ignore[arg-type]
