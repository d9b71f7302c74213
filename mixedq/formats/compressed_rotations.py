"""compressed-tensors' way to name layers, and the rotations in its `transform_config` that must run."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor

from mixedq.formats.base import LENT, Layers, size, unread
from mixedq.formats.stored import FLOATS, Stored
from mixedq.names import Patterns, is_embedding
from mixedq.schemes import Weight
from mixedq.schemes.transforms import kronecker, sylvester

Value = TypeVar("Value")

_TYPES = ("hadamard", "random-hadamard", "random-matrix")
_ONLINE = ("input", "output")
_FOLDED = ("weight_input", "weight_output")


class Targets(Generic[Value]):
    """A name beats a pattern, and a pattern beats a class. `ignored` covers a module and not what is inside it."""

    def __init__(self, entries: list[tuple[str, Value]], ignored: Iterable[str]) -> None:
        self.classes = {name: value for name, value in entries if name.isidentifier() and name[0].isupper()}
        self.names = Patterns(sorted((e for e in entries if e[0] not in self.classes), key=lambda entry: entry[0]))
        self.ignored = Patterns(((name, None) for name in ignored), nested=False)

    def __repr__(self) -> str:
        return repr(vars(self))

    def find(self, layer: str, kind: str | None) -> Value | None:
        if layer in self.ignored:
            return None
        named = self.names.nearest(layer)
        return named[1] if named else self.classes.get(kind or "")


@dataclass(frozen=True)
class Rotation:
    group: str
    kind: str
    location: str
    block: int | None  # None is the whole width
    inverse: bool
    shuffled: bool
    trained: bool

    @property
    def is_sylvester(self) -> bool:
        """Whether the matrix is known without reading it, so that kernels can fuse it."""
        return self.kind == "hadamard" and not self.shuffled and not self.trained


class Rotations:
    def __init__(self, file: str, config: dict[str, Any]) -> None:
        self.file = file
        self.online: list[Targets[Rotation]] = []
        self._modules: dict[str, str] = {}  # the name of a stored transform: its group
        for name, group in (config.get("config_groups") or {}).items():
            for step in group["apply"]:
                if step["location"] not in _FOLDED:
                    self._add(name, group, step)

    def __repr__(self) -> str:
        return repr(self.online)

    def of(self, layer: str, is_linear: bool) -> tuple[Rotation, ...]:
        if not self.online:
            return ()
        kind = "Embedding" if is_embedding(layer) else "Linear" if is_linear else None
        found = tuple(filter(None, (targets.find(layer, kind) for targets in self.online)))
        if found and (kind == "Embedding" or len({rotation.location for rotation in found}) < len(found)):
            raise unread(self.file, f"online rotations on {layer}", ["one before and one after a linear layer"])
        return found

    def share(self, layers: Layers) -> Layers:
        """A matrix is stored under the first layer that uses it. Give it to all that might."""
        matrices: dict[str, dict[str, str]] = {}
        for name in [name for name in layers if name.rpartition(".")[2] in self._modules]:
            group, parts = self._modules[name.rpartition(".")[2]], layers.pop(name)
            matrices.setdefault(group, {}).update({f"{LENT}{group} {part} {name}": parts[part] for part in parts})
        for layer, parts in layers.items() if matrices else ():
            if "weight_packed" in parts or "weight" in parts:
                self._lend(layer, parts, matrices)
        return layers

    def _lend(self, layer: str, parts: dict[str, str], matrices: dict[str, dict[str, str]]) -> None:
        for rotation in self.of(layer, is_linear=True):
            if not rotation.is_sylvester:
                parts.update(matrices.get(rotation.group, {}))

    def _add(self, name: str, group: dict[str, Any], step: dict[str, Any]) -> None:
        kind, location, inverse = group["type"], step["location"], bool(step.get("inverse"))
        if kind not in _TYPES or (kind == "random-matrix" and inverse):
            raise unread(self.file, f"an online {'inverse ' * inverse}transform of the type {kind!r}", _TYPES)
        if location not in _ONLINE:
            raise unread(self.file, f"a transform at {location!r}", (*_ONLINE, *_FOLDED))
        block = group.get("head_dim") and size(group["head_dim"])
        shuffled, trained = bool(group.get("randomize")), bool(group.get("requires_grad"))
        rotation = Rotation(name, kind, location, block, inverse, shuffled and kind != "random-matrix", trained)
        targets, ignored = (
            [value] if isinstance(value, str) else value for value in (step["targets"], step.get("ignore") or [])
        )
        self.online.append(Targets([(target, rotation) for target in targets], ignored))
        self._modules[f"{name}_{location}"] = name


def rotate(weight: Weight, rotations: Iterable[Rotation], stored: Stored) -> Weight:
    for rotation in rotations:
        width = weight.shape[rotation.location == "input"]
        block = rotation.block or width
        if width % block or (rotation.kind == "hadamard" and block & (block - 1)):
            raise stored.error(f"has {width} {rotation.location}s, which no {rotation.kind} of {block} fits")
        if rotation.location == "output":
            matrix, bias = _matrix(rotation, block, stored, weight.codes.device), stored.optional("bias", (width,))
            bias = None if bias is None else kronecker(bias, None, matrix)  # it is stored unrotated
            scheme = weight.scheme.with_transform(output_rotation=True)
            weight = replace(weight, scheme=scheme, output_rotation=matrix, bias=bias)
        elif rotation.is_sylvester:
            weight = replace(weight, scheme=weight.scheme.with_transform(hadamard=block))
        else:
            matrix = _matrix(rotation, block, stored, weight.codes.device)
            weight = replace(weight, scheme=weight.scheme.with_transform(kronecker=True), right=matrix)
    stored.drop(*(part for part in list(stored.unused) if part.startswith(LENT)))  # the matrices of other sizes
    return weight


def _matrix(rotation: Rotation, block: int, stored: Stored, device: torch.device) -> Tensor:
    def take(part: str, dtypes: tuple[torch.dtype, ...], shape: tuple[int, ...]) -> Tensor:
        prefix = f"{LENT}{rotation.group} {part} "
        names = [name for name in stored.unused if name.startswith(prefix) and stored.shape(name) == shape]
        own = [name for name in names if name.endswith(f" {stored.layer}.{rotation.group}_{rotation.location}")]
        name = next(iter(own or names), f"{rotation.group}_{rotation.location}.{part}")
        stored.unused[name] = tensor = stored.take(name, dtypes)  # both ends of a layer may use it
        return tensor

    if rotation.is_sylvester:
        return sylvester(block, device) * block**-0.5
    matrix = take("weight", FLOATS, (block, block)).float()
    if rotation.shuffled:
        order = take("perm", (torch.int64,), (block,))
        if not order.is_meta and order.sort().values.tolist() != list(range(block)):
            raise stored.error(f"has a {rotation.group}_{rotation.location}.perm that is no permutation")
        matrix = matrix[order][:, order]
    if rotation.kind == "random-matrix":
        return matrix
    return (matrix.T if rotation.inverse else matrix).contiguous() * block**-0.5
