"""The one weight loader. A model claims layers, and then a stream of stored tensors fills them."""

from collections import defaultdict
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from mixedq.config import HEAD, MixedQConfig, stacked_name
from mixedq.errors import CheckpointError
from mixedq.formats.stored import is_finite
from mixedq.layers import QuantizedExperts, QuantizedLinear, QuantizedModule
from mixedq.layouts import ExpertsLayout, LinearLayout
from mixedq.schemes import Expert, LinearScheme, Weight, quantize_weight

WRONG_MODEL = "Check that config.json belongs to these weights, and download or export them again."


@dataclass(frozen=True)
class Source:
    """Where one of a module's weights is stored, and what becomes of it."""

    layer: str
    wanted: LinearScheme | None  # by the recipe
    expert: int | None = None  # in a stack
    rows: slice | None = None  # in a stored `gate_up_proj`
    transposed: bool = False


class Loader:
    """Checks each tensor, quantizes float weights as they arrive and slices them for this rank.

    Feeding a whole checkpoint again reloads the layers in place.
    """

    def __init__(self, config: MixedQConfig, dtype: torch.dtype, device: torch.device | str) -> None:
        self.config, self.checkpoint, self.dtype, self.device = config, config.checkpoint, dtype, device
        self.notes: list[str] = []  # for the report
        self.cache_scales: dict[str, Tensor] = {}  # for the KV cache, by their stored names
        self.sources: dict[QuantizedLinear, list[Source]] = {}
        self.rows: dict[QuantizedLinear, Sequence[range] | Tensor] = {}  # may be corrected until the weights come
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
        if not (sources := self._linear_sources(name, layout, always=module is not None)):
            return None
        rows = [range(layout.outputs)] if layout.rows is None else layout.rows
        inputs = len(layout.split.share(layout.inputs))
        filled = module or QuantizedLinear(inputs, sum(map(len, rows)), self.dtype, self.device, layout.split)
        self.rows[filled], self.sources[filled] = rows, sources
        self._gather(filled, sources, lambda weights: filled.load(pick_rows(weights, self.rows[filled])))
        if not (layout.is_head and sources[0].layer == self.config.tied_embedding):
            self._owned.update(source.layer for source in sources)
        return filled

    def quantizes(self, name: str, layout: LinearLayout) -> bool:
        """Whether `linear` would claim the layer. This claims nothing, and needs no sizes."""
        return any(self._needs_module(source, layout) for source in self._shards(name, layout).values() if source)

    def check_floats(self, name: str, layout: LinearLayout) -> None:
        """Engines do not notice when one shard of a fused float layer is missing."""
        if any((shards := self._shards(name, layout)).values()):
            self._require_all(shards)

    def experts(self, name: str, layout: ExpertsLayout) -> QuantizedExperts | None:
        """Empty experts that `feed` will fill, or None if all of them stay float."""
        sources = [self._expert_sources(name, index, layout) for index in range(layout.experts)]
        found = [source for expert in sources for source in expert.values() if source]
        if found:
            self._require_all(
                {f"{name}.{i}.{role}_proj": s for i, own in enumerate(sources) for role, s in own.items()}
            )
        if not any(map(self._is_quantized, found)):
            return None
        for index, expert in enumerate(sources):
            for role, source in expert.items():
                self._check(f"{name}.{index}.{role}_proj", source, layout.shapes[role], layout.bias)
        held = range(layout.experts) if layout.held is None else layout.held
        module = QuantizedExperts(len(held), layout.gating, self.dtype, self.device, layout.split)

        def add(slot: int, weights: list[Weight]) -> None:
            module.add(slot, Expert(weights[0] if layout.gated else None, *weights[-2:]))
            self._waiting[name][slot] = None
            if len(self._waiting[name]) == len(held):
                del self._waiting[name]
                module.finish()

        for slot, index in enumerate(held):
            self._gather(module, [source for source in sources[index].values() if source], partial(add, slot))
        self._owned.update(source.layer for source in found)
        return module

    def keep(self, modules: Container[QuantizedModule]) -> None:
        """Load only these. An engine may build a part of its model and then drop it, such as an unused tower."""
        for layer, takers in list(self._takers.items()):
            takers[:] = [taker for taker in takers if taker[0] in modules]
            if not takers:
                del self._takers[layer]

    def claimed(self, layer: str) -> bool:
        """Whether a module took this stored layer, so that the model gets no float copy of it."""
        return layer in self._owned

    def needed(self) -> list[str]:
        """The stored tensors that are worth reading: not those of other ranks' experts."""
        unused = self._owned - self._takers.keys()
        wanted = (name for name, uses in self._uses.items() if any(layer not in unused for layer, _ in uses))
        return [*wanted, *self.checkpoint.cache_tensors]

    def feed(self, stream: Iterable[tuple[str, Tensor]]) -> Iterator[tuple[str, Tensor]]:
        """Take tensors by their stored names, and pass on the model's float ones.

        A quantized layer that nobody claimed is passed on dequantized.
        """
        for name, tensor in stream:
            if name not in self.checkpoint.infos:
                raise CheckpointError(f"{name} is not a tensor of {self.checkpoint.folder.location}. {WRONG_MODEL}")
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
        weight = self.checkpoint.decode(source.layer, tensors, source.expert, source.transposed)
        if source.rows:
            weight = weight.rows(source.rows)
        if source.wanted is None:
            return weight
        weight = weight.to(self._device_for(weight.scheme, source.wanted))
        if not self.checkpoint.entry(source.layer):
            return quantize_weight(weight.codes, source.wanted, weight.bias)
        _note(notes, f"converted from {weight.scheme.name}")
        matrix, bias = weight.to_float()
        return quantize_weight(matrix, source.wanted, bias)

    def _device_for(self, *schemes: LinearScheme) -> torch.device:
        """Where to convert between schemes. Most Ascend chips can store 8-bit floats, but not convert them."""
        device, specs = torch.device(self.device), [scheme.weight for scheme in schemes if scheme.weight]
        has_narrow_floats = any(not spec.number.is_integer or spec.reround for spec in specs)
        return torch.device("cpu") if device.type == "npu" and has_narrow_floats else device

    def _shards(self, name: str, layout: LinearLayout) -> dict[str, Source | None]:
        shards = self.config.names.shards(name, layout.fused)
        wanted = {shard: self.config.wanted(layer or shard, layout.is_head) for shard, layer in shards.items()}
        if layout.is_head and not any(shards.values()):
            shards = {name: self.config.names.find(HEAD) or self.config.tied_embedding}
            wanted = {name: self.config.wanted(HEAD)}
        return {
            shard: Source(layer, wanted[shard], transposed=layout.transposed and not self.checkpoint.entry(layer))
            if layer
            else None
            for shard, layer in shards.items()
        }

    def _linear_sources(self, name: str, layout: LinearLayout, always: bool = False) -> list[Source]:
        if not (always or self.quantizes(name, layout)):
            return []
        shards = self._shards(name, layout)
        outputs = sum(self._check(*shard, (None, layout.inputs), layout.bias) for shard in shards.items())
        if outputs > layout.outputs or (outputs < layout.outputs and not layout.padded):
            raise self._mismatch(name, f"has {outputs} outputs where the model has {layout.outputs}")
        return [source for source in shards.values() if source]

    def _needs_module(self, source: Source, layout: LinearLayout) -> bool:
        if not self.checkpoint.is_matrix(source.layer):  # engines hold Mamba's convolution in a linear layer
            return False
        gains_bias = self.checkpoint.format.adds_biases and layout.bias is False
        return self._is_quantized(source) or (gains_bias and "bias" in self.checkpoint.layers[source.layer])

    def _require_all(self, sources: dict[str, Source | None]) -> None:
        for name, source in sources.items():
            if source is None or self.checkpoint.layers[source.layer].keys() == {"bias"}:
                raise self._mismatch(name, "has no tensor weight")

    def _expert_sources(self, name: str, index: int, layout: ExpertsLayout) -> dict[str, Source | None]:
        find, sources = self.config.names.find, dict[str, Source | None]()
        for role in layout.shapes:
            own, stack = find(f"{name}.{index}.{role}_proj"), find(f"{name}.{role}_proj")
            rows = None
            if not (own or stack) and role != "down":
                own, stack = find(f"{name}.{index}.gate_up_proj"), find(f"{name}.gate_up_proj")
                rows = layout.rows_of(role)
            if own:
                sources[role] = Source(own, self.config.wanted(own), rows=rows)
            elif stack:
                wanted = self.config.wanted(stacked_name(stack, index, role))
                sources[role] = Source(stack, wanted, index, rows, self._is_transposed(name, layout))
            else:
                sources[role] = None
        return sources

    def _is_transposed(self, name: str, layout: ExpertsLayout) -> bool:
        for stack, outputs in (("down", layout.hidden), ("gate_up", 2 * layout.width)):
            if layer := self.config.names.find(f"{name}.{stack}_proj"):
                rows, columns = self.checkpoint.stored(layer).shape
                if rows != columns:
                    return rows != outputs
        return layout.transposed

    def _check(self, name: str, source: Source | None, shape: tuple[int | None, int], bias: bool | None) -> int:
        """Compare a stored layer with the model's, and return its outputs."""
        if source is None:
            raise self._mismatch(name, "has no tensor weight")
        stored = self.checkpoint.stored(source.layer)
        outputs, inputs = reversed(stored.shape) if source.transposed else stored.shape
        outputs //= 2 if source.rows else 1
        if (outputs, inputs) != (shape[0] or outputs, shape[1]):
            wanted = f"{shape[0] or outputs} x {shape[1]}"
            raise self._mismatch(source.layer, f"is {outputs} x {inputs} where the model has {wanted}")
        if source.expert is not None and source.expert >= stored.experts:
            raise self._mismatch(source.layer, f"has only {stored.experts} experts")
        if bias and not stored.has_bias:
            raise self._mismatch(source.layer, "has no tensor bias")
        if stored.has_bias and bias is False and not self.checkpoint.format.adds_biases:
            raise self._mismatch(source.layer, "has a surplus tensor bias")
        return outputs

    def _is_quantized(self, source: Source) -> bool:
        return bool(self.checkpoint.entry(source.layer)) or (source.wanted is not None and not source.wanted.is_float)

    def _mismatch(self, layer: str, problem: str) -> CheckpointError:
        return CheckpointError(f"{self.checkpoint.folder.location}: layer {layer} {problem}. {WRONG_MODEL}")

    def _finite(self, name: str, tensor: Tensor) -> Tensor:
        if not is_finite(tensor):
            file = self.checkpoint.folder.name(self.checkpoint.infos[name].file)
            raise CheckpointError(f"{file}: {name} has NaN or infinite values. Download or export it again.")
        return tensor


@contextmanager
def plain_torch() -> Iterator[None]:
    """Engines load with the model's type as torch's default, which scales must not inherit."""
    default = torch.get_default_dtype()
    torch.set_default_dtype(torch.float32)
    try:
        with torch.no_grad():
            yield
    finally:
        torch.set_default_dtype(default)


def pick_rows(weights: list[Weight], rows: Sequence[range] | Tensor) -> list[Weight]:
    """Some of the outputs of weights that stand side by side."""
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
