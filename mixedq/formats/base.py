"""What a checkpoint format must answer."""

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, ClassVar, Self

import torch
from torch import Tensor

from mixedq.errors import CheckpointError
from mixedq.formats.folder import Folder
from mixedq.formats.stored import Stored
from mixedq.names import Fused, Patterns
from mixedq.schemes import LinearScheme, Weight

Layers = dict[str, dict[str, str]]  # layer: {part: the stored tensor's name}
LENT = "lent "  # starts the parts that belong to another layer. A layer without an entry has no use for them


@dataclass(frozen=True)
class Entry:
    """What a description says of one layer. Its tensors may refine the scheme."""

    label: str  # in the vendor's words, for messages
    scheme: LinearScheme
    explicit: bool = True  # False if a blanket rule covers it, so that plain float tensors make it float
    options: Any = None  # whatever else the format's `decode` needs; hashable


class Format(ABC):
    """Plain picklable data. Nothing past a format knows who wrote the file."""

    name: ClassVar[str]
    stems: ClassVar[tuple[str, ...]] = ("model", "diffusion_pytorch_model", "model-*-of-*")
    adds_biases: ClassVar[bool] = False  # whether layers and norms may have biases that the model lacks
    shape_parts: ClassVar[tuple[str, ...]] = ()  # tiny tensors whose values count as part of the headers
    cache: str | None = None  # the KV cache's numbers, in the vendor's words

    @classmethod
    @abstractmethod
    def detect(cls, folder: Folder, config: dict[str, Any]) -> Self | None:
        """Read the description, if the folder and its config.json are of this format."""

    @abstractmethod
    def describe(self, layer: str) -> Entry | None:
        """The entry for a stored layer, or None if it is float."""

    @abstractmethod
    def decode(self, entry: Entry, stored: Stored) -> Weight:
        """Take the layer's tensors, without loss. A plain `bias` may be left to the caller.

        This also runs on meta tensors, once for all layers with equal entries, types and shapes.
        """

    def describe_float(self, layer: str) -> Entry | None:
        """The entry for a float matrix that has transforms around it."""
        return None

    def rules(self) -> dict[str, Entry | None]:
        """The layers and patterns that the description names. `*` is all the rest."""
        return {"*": None}

    @property
    def lists_layers(self) -> bool:
        """Whether `rules` names the quantized layers themselves."""
        return False

    def fused(self) -> dict[str, Fused]:
        """The description's own fused names, by tower."""
        return {}

    def group(self, tensors: Collection[str]) -> Layers:
        """Sort tensors into layers. One that is left out is knowingly dropped; one may serve several."""
        layers: Layers = defaultdict(dict)
        for name in tensors:
            layer, _, part = name.rpartition(".")
            if layer.endswith("experts") and part.endswith("_proj"):  # a stack of experts
                layer, part = name, "weight"
            elif layer.endswith("experts") and "_proj_" in part:
                projection, _, part = part.partition("_proj_")
                layer = f"{layer}.{projection}_proj"
            layers[layer][part] = name
        return dict(layers)

    def problems(self, tensors: Collection[str]) -> Iterator[str]:
        """Where the description and the list of stored tensors disagree."""
        return iter(())


@dataclass
class Unquantized(Format):
    name = "float"

    @classmethod
    def detect(cls, folder: Folder, config: dict[str, Any]) -> Self:
        return cls()

    def describe(self, layer: str) -> None:
        return None

    def decode(self, entry: Entry, stored: Stored) -> Weight:
        raise AssertionError("no layer has an entry")


def described(config: dict[str, Any]) -> dict[str, Any]:
    """config.json's section on quantization, which some multimodal models keep with their language model."""
    sections = config, config.get("text_config") or {}
    keys = "quantization_config", "compression_config"
    return next((section[key] for key in keys for section in sections if section.get(key)), {})


def pattern_list(fields: dict[str, Any], *keys: str, floating: bool = False) -> Patterns[None]:
    """The names and patterns under any of the keys."""
    lists = [fields.get(key) or [] for key in keys]
    if not all(isinstance(names, list) for names in lists):
        raise TypeError(f"{' and '.join(keys)} must list names")
    return Patterns(dict.fromkeys(name for names in lists for name in names).items(), floating)


def size(value: Any) -> int:
    """A group's or a block's size."""
    if type(value) is not int or not 0 < value < 2**31:
        raise ValueError(f"{value!r} is not the size of a group or a block")
    return value


def unread(file: str, what: str, known: Iterable[str | None]) -> CheckpointError:
    return CheckpointError(
        f"{file} has {what}, which mixedq does not read. Export the model with one of: {', '.join(map(str, known))}; "
        "or start from the float model, with a recipe."
    )


def narrow_zeros(zeros: Tensor) -> Tensor:
    """Zero points as int8 where that loses nothing, and else as float32."""
    whole = zeros.to(torch.int8)
    return whole if zeros.is_meta or torch.equal(whole.float(), zeros.float()) else zeros.float()
