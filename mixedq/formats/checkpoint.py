"""A checkpoint as a set of layers, whoever wrote it."""

import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from mixedq.errors import CheckpointError
from mixedq.formats import detect_format
from mixedq.formats.base import LENT, Entry
from mixedq.formats.folder import Folder
from mixedq.formats.shards import peek_tensor, read_headers, read_tensor
from mixedq.formats.stored import FLOATS, Stored
from mixedq.schemes import FLOAT, LinearScheme, Weight

_CACHE_TENSOR = re.compile(
    r"\.((q|k|v|kv|prob)_(scale|zero_point)|kv_cache_(scale|offset)|[kv]_proj\.[kv]_bias|fa_[qkv]\.(scale|offset))$"
)
_FLOAT_ENTRY = Entry("float", FLOAT)
_QUANTIZED_PARTS = re.compile(r"q(weight|zeros)|(weight|input)_(\w*scale|packed|offset|zero)\w*|deq_scale|blocks")


@dataclass(frozen=True)
class StoredLayer:
    """What the headers say of a linear layer, or of each layer in a stack of `experts`."""

    scheme: LinearScheme
    shape: tuple[int, int]
    has_bias: bool
    experts: int = 0
    transposed: bool = False  # a stack that only decodes as [E, K, N]; its shape is then K, N


class Checkpoint:
    """Reads descriptions and headers at once, and tensors when asked."""

    def __init__(self, folder: Folder, with_headers: bool = True) -> None:
        self.folder = folder
        self.config: dict[str, Any] = folder.json("config.json")
        self.format = detect_format(folder, self.config)
        self.infos = read_headers(folder, self.format.stems) if with_headers else {}
        self.cache_tensors = {name for name in self.infos if _CACHE_TENSOR.search(name)}
        self.layers = self.format.group([name for name in self.infos if name not in self.cache_tensors])
        self._shapes: dict[object, StoredLayer] = {}
        self._entries: dict[str, Entry | None] = {}
        for layer, parts in self.layers.items():
            if (lent := [part for part in parts if part.startswith(LENT)]) and not self.entry(layer):
                self.layers[layer] = {part: parts[part] for part in parts.keys() - lent}

    def entry(self, layer: str) -> Entry | None:
        """The description's entry. Blanket rules also cover norms, routers and the like, which are float."""
        if layer not in self._entries:
            entry = self.format.describe(layer)
            if (entry is None or not entry.explicit) and self._is_plain(layer):
                entry = self.format.describe_float(layer) if self._is_float_matrix(layer) else None
            self._entries[layer] = entry
        return self._entries[layer]

    def is_matrix(self, layer: str) -> bool:
        """Whether the layer is, or could be, a linear layer or a stack of them."""
        return self._is_float_matrix(layer) or bool(self.entry(layer))

    def stored(self, layer: str) -> StoredLayer:
        """Check a layer by its headers."""
        infos = {part: self.infos[name] for part, name in self.layers[layer].items()}
        if not self.entry(layer):  # a float module may hold more than a matrix, as some routers do
            infos = {part: info for part, info in infos.items() if part in ("weight", "bias")}
        experts = self._stack_size(layer)
        key = (self.entry(layer), experts, *((part, info.dtype, info.shape) for part, info in infos.items()))
        if key not in self._shapes:
            meta = {part: torch.empty(info.shape, dtype=info.dtype, device="meta") for part, info in infos.items()}
            meta |= {part: peek_tensor(self.folder, infos[part]) for part in self.format.shape_parts if part in infos}
            self._shapes[key] = self._measure(layer, meta, experts)
        return self._shapes[key]

    def decode(
        self, layer: str, tensors: dict[str, Tensor], expert: int | None = None, transposed: bool = False
    ) -> Weight:
        """The canonical weight of a layer, or of one expert in a stack. `transposed` is for a stored [K, N]."""
        if expert is not None:
            count = self._stack_size(layer)
            tensors = {part: t[expert] if t.shape[:1] == (count,) else t for part, t in tensors.items()}
        if transposed:
            tensors = {part: tensor.T if tensor.dim() == 2 else tensor for part, tensor in tensors.items()}
        entry = self.entry(layer)
        stored = self._stored(layer, tensors, entry or _FLOAT_ENTRY)
        if entry:
            weight = self.format.decode(entry, stored)
        else:
            weight = Weight(FLOAT, stored.take("weight", FLOATS, (None, None)))
        if "bias" in stored:
            # Only the model knows whether a float matrix is stored transposed.
            lengths = weight.shape if weight.codes.is_meta and not entry else weight.shape[:1]
            weight = replace(weight, bias=stored.optional("bias", *((length,) for length in lengths)))
        stored.finish()
        if _only_exact_as_float(weight):
            matrix, bias = weight.to_float()
            return Weight(FLOAT, matrix.contiguous(), bias=bias)
        return weight

    def problems(self) -> Iterator[str]:
        """Everything wrong that shows without reading a weight."""
        if not self.infos:
            yield (
                f"{self.folder.location} has no safetensors weights. Download them; if the model has only "
                "pickled ones (.bin, .pt), which mixedq never opens, convert them to safetensors."
            )
            return
        yield from self.format.problems(self.infos)
        for layer in self.layers:
            try:
                if self.entry(layer):
                    self.stored(layer)
                elif not self._is_plain(layer):
                    raise self._stored(layer, {}, _FLOAT_ENTRY).error(
                        f"has the quantized tensors {self._summary(layer)}",
                        "Restore the checkpoint's quantization description, or correct it for this layer.",
                    )
            except CheckpointError as error:
                yield str(error)

    def read(self, names: Iterable[str] | None = None) -> Iterator[tuple[str, Tensor]]:
        """Tensors one at a time, those of a layer or an expert together."""
        for name in sorted(self.infos if names is None else names):
            yield name, read_tensor(self.folder, self.infos[name])

    def _measure(self, layer: str, meta: dict[str, Tensor], experts: int) -> StoredLayer:
        try:
            weight = self.decode(layer, meta, 0 if experts else None)
        except CheckpointError:
            with suppress(CheckpointError):
                if experts:
                    weight = self.decode(layer, meta, 0, transposed=True)
                    return StoredLayer(weight.scheme, weight.shape[::-1], weight.bias is not None, experts, True)
            raise
        return StoredLayer(weight.scheme, weight.shape, weight.bias is not None, experts)

    def _is_float_matrix(self, layer: str) -> bool:
        weight = self.layers[layer].get("weight")
        dimensions = len(self.infos[weight].shape) if weight else 0
        return dimensions == 2 or (dimensions == 3 and self._stack_size(layer) > 0)

    def _is_plain(self, layer: str) -> bool:
        parts = self.layers[layer]
        narrow = "weight" in parts and self.infos[parts["weight"]].dtype not in FLOATS
        return not narrow and not any(map(_QUANTIZED_PARTS.fullmatch, parts))

    def _stack_size(self, layer: str) -> int:
        if not re.search(r"experts\.\w+_proj$|(input|output)_linear$", layer):
            return 0
        return next(
            (i.shape[0] for i in map(self.infos.__getitem__, self.layers[layer].values()) if len(i.shape) > 2), 0
        )

    def _stored(self, layer: str, tensors: dict[str, Tensor], entry: Entry) -> Stored:
        file = self.infos[next(iter(self.layers[layer].values()))].file
        return Stored(layer, tensors, self.folder.name(file), entry.label)

    def _summary(self, layer: str) -> str:
        types = {part: str(self.infos[name].dtype) for part, name in self.layers[layer].items()}
        return ", ".join(f"{part} ({dtype.removeprefix('torch.')})" for part, dtype in types.items())


def _only_exact_as_float(weight: Weight) -> bool:
    """Float kernels run no transforms, and no scheme has the rarer FP8 types or a scale for each weight."""
    if (spec := weight.scheme.weight) is None:
        return weight.scheme != FLOAT
    return weight.codes.dtype != spec.number.dtype or spec.group == 1
