"""What the writer of a format must answer."""

from abc import ABC, abstractmethod
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor

from mixedq.schemes import LinearScheme, Transform, Weight

Files = dict[str, dict[str, Any]]  # JSON by file name. That of config.json is its `quantization_config`.


class Form(NamedTuple):
    """A scheme as a format stores it."""

    scheme: LinearScheme  # as it is read back
    scale: torch.dtype | None = None  # what scales are stored as, if that is not the scheme's type
    shared_rows: int = 1  # outputs with one scale; 0 is all


class Inexpressible(Exception):
    """Its text completes a sentence whose subject is the format."""


class Writer(ABC):
    """Layers are encoded one at a time, and described at the end."""

    name: ClassVar[str]
    stem: ClassVar[str] = "model"
    has_index: ClassVar[bool] = True
    always_numbered: ClassVar[bool] = False  # even a single file is shard 1 of 1
    stores_tied_head: ClassVar[bool] = False
    adds_biases: ClassVar[bool] = False

    def __init__(self, dtype: torch.dtype) -> None:
        self.dtype = dtype  # the model's
        self.layers: dict[str, Any] = {}  # how each quantized layer is described
        self.aliases: dict[str, str] = {}  # layers that the model calls otherwise than the file
        self.obstacles: dict[str, None] = {}  # why loaders other than mixedq would get the file wrong

    @abstractmethod
    def form(self, scheme: LinearScheme, shape: tuple[int, int]) -> Form:
        """Raise Inexpressible if there is none."""

    def obstacle(self, scheme: LinearScheme, shape: tuple[int, int]) -> str | None:
        """What other loaders would get wrong about a layer that the format can express."""
        return None

    @abstractmethod
    def encode(self, name: str, weight: Weight) -> dict[str, Tensor]:
        """A quantized layer's tensors, by their full names."""

    @abstractmethod
    def describe(self, tensors: list[str], floats: list[str]) -> Files:
        """The description, given the names of all tensors and of the matrices that stay float."""

    @abstractmethod
    def runs_elsewhere(self) -> str:
        """Sentences on the loaders other than mixedq."""


def words_for(read_as: dict[str, str], unwritten: set[str]) -> dict[str, str]:
    """For each scheme, the first of a format's words that its reader takes for it."""
    return {scheme: word for word, scheme in reversed(read_as.items()) if scheme not in unwritten}


def require(condition: object, problem: str) -> None:
    if not condition:
        raise Inexpressible(problem)


def require_plain(scheme: LinearScheme, shape: tuple[int, int]) -> None:
    assert scheme.weight is not None
    require(scheme.transform == Transform(), f"has no place for the transform ({scheme.transform})")
    require(not scheme.weight.zero, "is written without zero points")
    require(shape[1] % (scheme.weight.group or 1) == 0, f"needs groups that divide the {shape[1]} inputs")


def named(layer: str, parts: dict[str, Tensor | None]) -> dict[str, Tensor]:
    return {f"{layer}.{part}": tensor for part, tensor in parts.items() if tensor is not None}


def shares_scales(weight: Weight, rows: int) -> bool:
    """Whether each block of outputs has the same scales. 0 is all outputs."""
    scales, rows = weight.tensors["scales"].float(), rows or weight.shape[0]
    return torch.equal(scales, scales[::rows].repeat_interleave(rows, 0)[: len(scales)])
