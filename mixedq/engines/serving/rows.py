"""Asking a model which stored rows each of its layers holds.

A model's `load_weights` renames, joins, permutes and slices matrices in ways that only its code knows. So it is
given stand-ins whose values are their row numbers, and the numbers that reach a layer are that layer's rows.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from mixedq.errors import CheckpointError
from mixedq.layers import QuantizedLinear
from mixedq.layouts import LinearLayout
from mixedq.loader import Loader


class Rows:
    """One layer's stored matrices, and where the engine puts their rows. Row numbers start at `first`."""

    def __init__(self, shapes: dict[str, tuple[int, int]], first: int, held: int) -> None:
        self.shapes, self.first = shapes, first
        self.stop = first + sum(outputs for outputs, _ in shapes.values())
        self.found = torch.zeros(held, dtype=torch.int32, device="cpu")  # 0 is padding
        self.is_altered = False

    def stand_ins(self) -> Iterator[tuple[str, Tensor]]:
        start = self.first
        for name, (outputs, inputs) in self.shapes.items():
            numbers = torch.arange(start, start + outputs, dtype=torch.int32, device="cpu")
            yield f"{name}.weight", numbers[:, None].expand(outputs, inputs)
            start += outputs

    def recorder(self, place: Callable[..., None] | None) -> Callable[..., None]:
        """A loader that takes what the model made of a stand-in. `place` is the layer's own, if it splits rows."""
        inputs = next(iter(self.shapes.values()))[1]

        def record(parameter: Tensor, tensor: Tensor, *shard: Any, **options: Any) -> None:
            if tensor.shape[1:] != (inputs,) or tensor.is_floating_point() or not tensor[:, 0].equal(tensor[:, -1]):
                self.is_altered = True
            elif place is None:
                self.found = tensor[:, 0].clone()
            else:
                scratch: Any = torch.nn.Parameter(self.found, requires_grad=False)
                scratch.output_dim = 0  # which makes it a bias to the loader
                place(scratch, tensor[:, 0].contiguous(), *shard, **options)

        return record

    def result(self) -> Tensor:
        """Positions among the stored rows. Any padding comes after them."""
        rows = self.found[: int(self.found.count_nonzero())].long()
        if self.is_altered or not len(rows) or rows.min() < self.first or rows.max() >= self.stop:
            raise cannot_follow(", ".join(self.shapes))
        return rows - self.first


class Probe:
    """Asks about all of a loader's layers at once: the model gets `stand_ins`, and `settle` tells the loader."""

    def __init__(self, loader: Loader) -> None:
        self.loader = loader
        self.open: dict[QuantizedLinear, Rows] = {}  # the layers whose rows are not known yet

    def claim(self, name: str, layout: LinearLayout, module: QuantizedLinear) -> Rows:
        layout = replace(layout, padded=True)
        self.loader.linear(name, layout, module)
        stored = (source.layer for source in self.loader.linear_sources(name, layout))
        shapes = {layer: self.loader.checkpoint.stored(layer).shape for layer in stored}
        first = next((rows.stop for rows in reversed(self.open.values())), 1)
        self.open[module] = Rows(shapes, first, module.out_features)
        return self.open[module]

    def stand_ins(self) -> Iterator[tuple[str, Tensor]]:
        for rows in self.open.values():
            yield from rows.stand_ins()

    def settle(self) -> None:
        for module, rows in self.open.items():
            self.loader.rows[module] = found = rows.result()
            module.out_features = len(found)
        self.open = {}


def cannot_follow(layers: str) -> CheckpointError:
    return CheckpointError(
        f"The engine's model changes {layers} as it loads, in a way that a quantized layer cannot follow. "
        f"Keep it float with the recipe rule '*.{layers.rpartition('.')[2]}=FLOAT'."
    )
