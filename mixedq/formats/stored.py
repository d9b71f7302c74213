"""One layer's stored tensors, checked as a format takes them."""

from collections.abc import Sequence

import torch
from torch import Tensor

from mixedq.errors import CheckpointError

FLOATS = (torch.float32, torch.bfloat16, torch.float16, torch.float64)


class Stored:
    """The tensors are on the meta device when only headers are checked; values then pass unseen."""

    def __init__(self, layer: str, tensors: dict[str, Tensor], file: str, label: str) -> None:
        self.layer, self.file, self.label = layer, file, label
        self.unused = dict(tensors)

    def __contains__(self, part: str) -> bool:
        return part in self.unused

    def dtype(self, part: str) -> torch.dtype | None:
        return self.unused[part].dtype if part in self else None

    def shape(self, part: str) -> tuple[int, ...] | None:
        return tuple(self.unused[part].shape) if part in self else None

    def spelling(self, *names: str) -> str:
        """Whichever of a tensor's names is stored, or else the first."""
        return next(filter(self.__contains__, names), names[0])

    def error(self, problem: str, remedy: str = "Download or export the checkpoint again.") -> CheckpointError:
        return CheckpointError(f"{self.file}: layer {self.layer}, described as {self.label}, {problem}. {remedy}")

    def take(self, part: str, dtypes: Sequence[torch.dtype] = FLOATS, *shapes: Sequence[int | None]) -> Tensor:
        """A finite tensor of one of the types and, if any is given, one of the shapes. None is any size."""
        if (tensor := self.unused.pop(part, None)) is None:
            raise self.error(f"has no tensor {part}")
        if tensor.dtype not in dtypes:
            wanted = "a float type" if dtypes is FLOATS else " or ".join(map(_short, dtypes))
            raise self.error(f"has a {part} of {_short(tensor.dtype)} where {wanted} belongs")
        if shapes and not any(_fits(tensor.shape, shape) for shape in shapes):
            wanted = " or ".join(str(list(shape)).replace("None", "any") for shape in shapes)
            raise self.error(f"has a {part} of shape {list(tensor.shape)} where {wanted} belongs")
        if not is_finite(tensor):
            raise self.error(f"has NaN or infinite values in {part}")
        return tensor

    def optional(self, part: str, *shapes: Sequence[int | None]) -> Tensor | None:
        """A float tensor that may be absent, as float32."""
        return self.take(part, FLOATS, *shapes).float() if part in self else None

    def positive(self, part: str) -> Tensor:
        """A scale for the whole layer, as a 0-d float32."""
        scale = self.take(part, FLOATS, (), (1,), (1, 1)).float().reshape(())
        if not scale.is_meta and scale <= 0:
            raise self.error(f"has a {part} of {float(scale):g}, which must be above zero")
        return scale

    def exponents(self, part: str, *shapes: Sequence[int | None]) -> Tensor:
        """Power-of-two scales, stored as E8M0 or as its bytes."""
        if self.dtype(part) == torch.uint8:
            self.unused[part] = self.unused[part].view(torch.float8_e8m0fnu)
        return self.take(part, (torch.float8_e8m0fnu,), *shapes)

    def drop(self, *parts: str) -> None:
        """Tensors that say nothing that the others do not."""
        for part in parts:
            self.unused.pop(part, None)

    def finish(self) -> None:
        if self.unused:
            raise self.error(
                f"has a surplus tensor {', '.join(sorted(self.unused))}",
                "Ignoring it could give wrong answers: export the checkpoint without it, or correct the description.",
            )


def is_finite(tensor: Tensor) -> bool:
    if tensor.is_meta or not tensor.is_floating_point() or not tensor.numel():
        return True
    if tensor.dtype == torch.float8_e4m3fn:  # the two NaN codes are the largest signed and unsigned bytes
        return bool(tensor.view(torch.int8).max() < 127 and tensor.view(torch.uint8).max() < 255)
    return all(bound.isfinite() for bound in (tensor.float() if tensor.itemsize == 1 else tensor).aminmax())


def _fits(actual: Sequence[int], wanted: Sequence[int | None]) -> bool:
    return len(actual) == len(wanted) and all(
        w == a or (w is None and a > 0) for a, w in zip(actual, wanted, strict=True)
    )


def _short(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")
