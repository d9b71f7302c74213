"""Filling the claimed layers from a stream of stored tensors."""

from collections import defaultdict
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from functools import partial
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from mixedq.backends import backend_for
from mixedq.backends.base import plain_torch
from mixedq.config import MixedQConfig
from mixedq.errors import CheckpointError
from mixedq.formats.stored import is_finite
from mixedq.layers import QuantizedExperts, QuantizedLinear, QuantizedModule
from mixedq.layouts import ExpertsLayout, LinearLayout
from mixedq.loader.matching import Matcher, Source, misfit
from mixedq.schemes import Expert, LinearScheme, Weight


class Loader(Matcher):
    """Checks each tensor, quantizes float weights as they arrive and slices them for this rank.

    Feeding a whole checkpoint again reloads the layers in place.
    """

    def __init__(self, config: MixedQConfig, dtype: torch.dtype, device: torch.device | str) -> None:
        super().__init__(config)
        self.dtype, self.device = dtype, device
        self.notes: list[str] = []  # for the report
        self.cache_scales: dict[str, Tensor] = {}  # for the KV cache, by their stored names
        self.rows: dict[QuantizedLinear, Sequence[range] | Tensor | None] = {}  # may change until the weights come
        self._takers: dict[str, list[tuple[QuantizedModule, Callable[[dict[str, Tensor]], None]]]] = defaultdict(list)
        self._owned: set[str] = set()  # stored layers that the model no longer needs as floats
        self._pending: dict[str, dict[str, Tensor]] = defaultdict(dict)
        self._waiting: dict[str, dict[Any, Any]] = defaultdict(dict)  # for the rest of a fused layer or a stack
        self._done: set[str] = set()
        self._uses: dict[str, list[tuple[str, str]]] = defaultdict(list)
        for layer, parts in self.checkpoint.layers.items():
            for part, name in parts.items():
                self._uses[name].append((layer, part))

    def linear(self, name: str, layout: LinearLayout, module: QuantizedLinear | None = None) -> QuantizedLinear | None:
        """An empty layer that `feed` will fill, or None if all of it stays float. A given one is always filled."""
        if module is None and not self.quantizes(name, layout):
            return None
        sources, inputs = self.linear_sources(name, layout), len(layout.split.share(layout.inputs))
        outputs = layout.outputs if layout.rows is None else sum(map(len, layout.rows))
        filled = module or QuantizedLinear(inputs, outputs, self.dtype, self.device, layout.split)
        self.rows[filled] = layout.rows
        self._gather(filled, sources, lambda weights: filled.load(pick_rows(weights, self.rows[filled])))
        if not (layout.is_head and sources[0].layer == self.config.tied_embedding):
            self._owned.update(source.layer for source in sources)
        return filled

    def experts(self, name: str, layout: ExpertsLayout) -> QuantizedExperts | None:
        """Empty experts that `feed` will fill, or None if all of them stay float."""
        if not (experts := self.quantized_experts(name, layout)):
            return None
        held = range(layout.experts) if layout.held is None else layout.held
        module = QuantizedExperts(len(held), layout.gating, self.dtype, self.device, layout.split)

        def add(slot: int, weights: list[Weight]) -> None:
            module.add(slot, Expert(weights[0] if layout.gated else None, *weights[-2:]))
            self._waiting[name][slot] = None
            if len(self._waiting[name]) == len(held):
                del self._waiting[name]
                module.finish()

        for slot, index in enumerate(held):
            self._gather(module, experts[index], partial(add, slot))
        self._owned.update(source.layer for sources in experts for source in sources)
        return module

    def reserve(self, name: str, source: Source | None, shape: tuple[int, int], bias: bool | None) -> Source:
        """Check a stored layer and keep it from the model's floats, for a caller that reads it itself."""
        self.check(name, source, shape, bias)
        assert source is not None
        self._owned.add(source.layer)
        return source

    def keep(self, modules: Container[QuantizedModule]) -> None:
        """Load only these. An engine may build a part of its model and then drop it, such as an unused tower."""
        for layer, takers in list(self._takers.items()):
            takers[:] = [taker for taker in takers if taker[0] in modules]
            if not takers:
                del self._takers[layer]

    def claimed(self, layer: str) -> bool:
        """Whether a module took this stored layer, so that the model gets no float copy of it."""
        return layer in self._owned

    def left_float(self) -> Iterator[str]:
        """The stored matrices that the recipe would quantize, and that no module took."""
        for layer in self.checkpoint.layers if self.config.recipe else ():
            scheme = None if self.claimed(layer) else self.config.wanted(layer)
            if scheme and not scheme.is_float and self.checkpoint.is_matrix(layer):
                yield layer

    def needed(self, claimed: bool | None = None) -> list[str]:
        """The stored tensors to read: all, or by whether their layer is `claimed`. Never other ranks' experts."""
        unused = self._owned - self._takers.keys()
        wanted = [
            name
            for name, uses in self._uses.items()
            if any(layer not in unused for layer, _ in uses)
            if claimed is None or claimed == any(self.claimed(layer) for layer, _ in uses)
        ]
        return wanted if claimed else [*wanted, *self.checkpoint.cache_tensors]

    def feed(self, stream: Iterable[tuple[str, Tensor]]) -> Iterator[tuple[str, Tensor]]:
        """Take tensors by their stored names, and pass on the model's float ones.

        A quantized layer that nobody claimed is passed on dequantized.
        """
        for name, tensor in stream:
            if name not in self.checkpoint.infos:
                raise misfit(self.checkpoint, f"{name} is not a tensor of this checkpoint")
            if name in self.checkpoint.cache_tensors:
                self.cache_scales[name] = self._finite(name, tensor)
            for layer, part in self._uses.get(name, ()):
                passed_on = layer not in self._owned
                is_float = not self.checkpoint.entry(layer)
                if passed_on and is_float:
                    yield name, tensor if "mask" in part else self._finite(name, tensor)
                if layer in self._takers or (passed_on and not is_float):
                    self._pending[layer][part] = tensor
                    if len(self._pending[layer]) == len(self.checkpoint.layers[layer]):
                        yield from self._deliver(layer, self._pending.pop(layer), passed_on and not is_float)

    def feed_claimed(self) -> None:
        """Read the claimed layers and finish, for a caller that has fed the other tensors."""
        late = list(self.feed(self.checkpoint.read(self.needed(claimed=True))))
        assert not late, "no tensor serves both a claimed layer and a float one"
        self.finish()

    def finish(self) -> None:
        """Raise unless every claimed layer got all its tensors."""
        for layer in sorted((self._takers.keys() - self._done) | self._pending.keys())[:1]:
            missing = self.checkpoint.layers[layer].keys() - self._pending[layer].keys()
            raise CheckpointError(
                f"{self.checkpoint.folder.location}: layer {layer} was never given its {', '.join(sorted(missing))}. "
                "Load all of the checkpoint's safetensors files."
            )
        self._done.clear()

    def require_whole(self) -> None:
        """An update may leave layers out, but none half done."""
        for layer in sorted([*self._pending, *self._waiting])[:1]:
            raise CheckpointError(
                f"The update gave only a part of {layer}. Send all tensors of a fused layer or of a set of experts."
            )

    def restart(self) -> None:
        """Forget what a failed or partial load left behind."""
        for state in (self._pending, self._waiting, self._done):
            state.clear()

    def _deliver(self, layer: str, tensors: dict[str, Tensor], dequantize: bool) -> Iterator[tuple[str, Tensor]]:
        with plain_torch():
            for _, take in self._takers.get(layer, ()):
                take(tensors)
        self._done.add(layer)
        if not dequantize:
            return
        stored = self.checkpoint.stored(layer)
        _note(self.notes, f"{layer} is stored as {stored.scheme.name}, and dequantized for a float parameter")
        experts = range(stored.experts) if stored.experts else [None]
        floats = [self.checkpoint.decode(layer, tensors, expert, stored.transposed).to_float() for expert in experts]
        floats = [(matrix.T if stored.transposed else matrix, bias) for matrix, bias in floats]
        for part, values in zip(("weight", "bias"), zip(*floats, strict=True), strict=True):
            if values[0] is not None:
                name = self.checkpoint.layers[layer].get(part) if stored.experts else None
                yield (name or f"{layer}.{part}", (torch.stack(values) if stored.experts else values[0]).to(self.dtype))

    def _gather(self, module: QuantizedModule, sources: list[Source], use: Callable[[list[Weight]], None]) -> None:
        """Call `use` whenever all the sources have arrived."""
        label = f"{sources[0].layer} (part {len(self._takers[sources[0].layer]) + 1})"

        def take(index: int, tensors: dict[str, Tensor]) -> None:
            weights = self._waiting[label]
            weights[index] = self._weight(sources[index], tensors, module.notes)
            if len(weights) == len(sources):
                del self._waiting[label]
                use([weights.pop(position) for position in range(len(sources))])

        for index, source in enumerate(sources):
            self._takers[source.layer].append((module, partial(take, index)))

    def _weight(self, source: Source, tensors: dict[str, Tensor], notes: list[str]) -> Weight:
        weight = source.decode(self.checkpoint, tensors)
        if source.wanted is None:
            return weight
        if self.checkpoint.entry(source.layer):
            _note(notes, f"converted from {weight.scheme.name}")
        return converted(weight.to(self._device_for(weight.scheme, source.wanted)), source.wanted)

    def _device_for(self, *schemes: LinearScheme) -> torch.device:
        """Where to convert between schemes. Most Ascend chips can store 8-bit floats, but not convert them."""
        device, specs = torch.device(self.device), [scheme.weight for scheme in schemes if scheme.weight]
        has_narrow_floats = any(not spec.number.is_integer or spec.reround for spec in specs)
        return torch.device("cpu") if device.type == "npu" and has_narrow_floats else device

    def _finite(self, name: str, tensor: Tensor) -> Tensor:
        if not is_finite(tensor):
            file = self.checkpoint.folder.name(self.checkpoint.infos[name].file)
            raise CheckpointError(f"{file}: {name} has NaN or infinite values. Download or export it again.")
        return tensor


def converted(weight: Weight, scheme: LinearScheme | None) -> Weight:
    """The weight rounded to another scheme, if there is one."""
    if scheme is None:
        return weight
    matrix = weight.codes if weight.scheme.is_float else weight.to_float()[0]
    return backend_for(matrix.device).quantize(matrix, scheme, weight.bias)


def pick_rows(weights: list[Weight], rows: Sequence[range] | Tensor | None) -> list[Weight]:
    """Some of the outputs of weights that stand side by side. None is all of them."""
    if rows is None:
        return weights
    if not isinstance(rows, Tensor):
        rows = torch.tensor([row for span in rows for row in span], dtype=torch.int64, device="cpu")
    starts = [0, *accumulate(weight.shape[0] for weight in weights)]
    owners = torch.bucketize(rows, rows.new_tensor(starts[1:]), right=True)
    owners, counts = owners.unique_consecutive(return_counts=True)
    picked = []
    for owner, run in zip(owners.tolist(), rows.split(counts.tolist()), strict=False):
        weight, start = weights[owner], int(run[0]) - starts[owner]
        in_order = bool((run.diff() == 1).all())
        block = 1 if weight.output_rotation is None else len(weight.output_rotation)
        if block > 1 and (start % block or len(run) % block or not in_order):
            raise CheckpointError(f"This split cuts an output rotation of {block}. Use fewer ranks.")
        picked.append(weight.rows(slice(start, start + len(run)) if in_order else run - starts[owner]))
    return picked


def _note(notes: list[str], note: str) -> None:
    if note not in notes:
        notes.append(note)
