"""What a checkpoint format must answer."""

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Collection, Hashable, Iterator
from dataclasses import dataclass
from typing import Any, ClassVar, Self

import torch
from torch import Tensor

from mixedq.formats.folder import Folder
from mixedq.formats.stored import Stored
from mixedq.schemes import LinearScheme, Weight

Layers = dict[str, dict[str, str]]  # layer: {part: the stored tensor's name}


@dataclass(frozen=True)
class Entry:
    """What a description says of one layer. Its tensors may refine the scheme."""

    label: str  # in the vendor's words, for messages
    scheme: LinearScheme
    explicit: bool = True  # False if a blanket rule covers it, so that plain float tensors make it float
    options: Hashable = None  # whatever else the format's `decode` needs


class Format(ABC):
    """Plain picklable data. Nothing past a format knows who wrote the file."""

    name: ClassVar[str]
    stems: ClassVar[tuple[str, ...]] = ("model", "diffusion_pytorch_model", "model-*-of-*")
    adds_biases: ClassVar[bool] = False  # whether layers and norms may have biases that the model lacks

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


def narrow_zeros(zeros: Tensor) -> Tensor:
    """Zero points as int8 where that loses nothing, and else as float32."""
    whole = zeros.to(torch.int8)
    return whole if zeros.is_meta or torch.equal(whole.float(), zeros.float()) else zeros.float()
