"""Reading only the part of a layer's stored weight that one rank needs."""

from dataclasses import dataclass
from math import lcm

import numpy as np
import torch
from torch import Tensor

from mixedq.config import MixedQConfig
from mixedq.formats.checkpoint import Checkpoint
from mixedq.layers import ColumnParallel, ParallelLinear
from mixedq.layouts import LinearLayout

_CODES = {"weight": False, "weight_packed": False, "qweight": True}  # whether each is stored inputs first


@dataclass(frozen=True)
class Slice:
    """Ranges along one axis of a stored matrix."""

    axis: int
    ranges: list[range]

    def nbytes(self, checkpoint: Checkpoint, name: str) -> int:
        info = checkpoint.infos[name]
        return info.nbytes // info.shape[self.axis] * sum(map(len, self.ranges))

    def read(self, checkpoint: Checkpoint, name: str) -> Tensor:
        """The tensor with zeros outside the ranges, so that its format decodes it as usual."""
        info = checkpoint.infos[name]
        shape = (*info.shape, info.dtype.itemsize)
        stored = np.memmap(checkpoint.folder.fetch(info.file), np.uint8, "r", info.offset, shape)
        data = np.zeros(shape, np.uint8)
        for wanted in self.ranges:
            index = (*[slice(None)] * self.axis, slice(wanted.start, wanted.stop))
            data[index] = stored[index]
        return torch.from_numpy(data).view(info.dtype)[..., 0]


def find_slices(config: MixedQConfig, name: str, layout: LinearLayout, layer: ParallelLinear) -> dict[str, Slice]:
    """By stored tensor. One is left out, and so read whole, if the rank's weights depend on the rest of it."""
    checkpoint, slices, offset = config.checkpoint, {}, 0
    by_rows = isinstance(layer.style, ColumnParallel)
    for source in config.names.shards(name, layout.fused).values():
        if source is None or layout.transposed or (layout.is_head and source == config.tied_embedding):
            return {}
        stored, parts, wanted = checkpoint.stored(source), checkpoint.layers[source], config.wanted(source)
        outputs, inputs = stored.shape
        schemes = [stored.scheme, *filter(None, [wanted])]
        if by_rows:
            ranges = [range(max(r.start - offset, 0), min(r.stop - offset, outputs)) for r in layer.rows]
            block, size = 1, outputs
        else:
            ranges = [*layer.columns(schemes[-1]), *(layer.shares.own if wanted else ())]
            block, size = lcm(*(scheme.alignment for scheme in schemes)), inputs
        offset += outputs
        spec = wanted.weight if wanted else None
        new_scale_spans = spec and (spec.two_level or not (by_rows or spec.group))
        transform_spans = stored.scheme.transform.output_rotation if by_rows else stored.scheme.transform.spans_input
        derives_bias = "quant_bias" in parts and "bias" not in parts
        part = next((part for part in _CODES if part in parts), None)
        if part is None or new_scale_spans or transform_spans or derives_bias:
            continue
        axis, shape = int(by_rows == _CODES[part]), checkpoint.infos[parts[part]].shape
        if len(shape) == 2 and size % shape[axis] == 0:  # neighbouring codes may be packed into one element
            packed = size // shape[axis]
            step = lcm(block, packed)
            edges = ((r.start // step * step, min(size, -(-r.stop // step) * step)) for r in ranges if r)
            slices[parts[part]] = Slice(axis, list({range(a // packed, b // packed) for a, b in edges}))
    return slices
