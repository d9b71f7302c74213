"""Number formats: which values a code can take, and how to round to them."""

from dataclasses import dataclass

import torch
from torch import Tensor

E2M1_VALUES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)


def power_below(values: Tensor) -> Tensor:
    """The largest power of two that does not exceed each float32 magnitude."""
    return (values.view(torch.int32) & 0x7F800000).view(torch.float32)


def power_above(values: Tensor) -> Tensor:
    """The smallest power of two that is not below each positive float32."""
    return ((values.view(torch.int32) + 0x007FFFFF) & 0x7F800000).view(torch.float32)


@dataclass(frozen=True, repr=False)
class Number:
    """A format for codes. In a tensor each code has an element of `dtype` to itself."""

    name: str
    bits: int
    dtype: torch.dtype
    lowest: float
    highest: float
    mantissa_bits: int = 0
    smallest_normal: float = 0.0

    def __repr__(self) -> str:
        return self.name

    @property
    def is_integer(self) -> bool:
        return not self.mantissa_bits

    def round(self, values: Tensor, ties_away: bool = False) -> Tensor:
        """The nearest representable float32 values, saturating. Ties go to even unless told."""
        values = values.clamp(self.lowest, self.highest)
        if self.is_integer:
            return _to_whole(values, ties_away)
        step = power_below(values).clamp_min(self.smallest_normal) / 2**self.mantissa_bits
        return _to_whole(values / step, ties_away) * step

    def encode(self, values: Tensor) -> Tensor:
        """The codes nearest to float32 values."""
        if self == E4M3:
            return values.clamp(self.lowest, self.highest).to(self.dtype)
        if self.is_integer:
            return self.round(values).to(self.dtype)
        size = values.abs()  # E2M1's codes step by 0.5 up to 2, then by 1, and from 4 by 2
        index = torch.minimum((size * 2).round_(), size.round().add_(2))
        index = torch.minimum(index, size.mul_(0.5).round_().add_(4)).clamp_max_(7)
        return index.sub_(index.copysign(values).clamp_(-1, 0), alpha=8).to(self.dtype)

    def decode(self, codes: Tensor) -> Tensor:
        """The float32 values of codes."""
        if self != E2M1:
            return codes.float()
        index = (codes & 7).float()
        magnitude = torch.maximum(torch.maximum(index / 2, index - 2), 2 * index - 8)
        return magnitude.copysign_((codes << 4).view(torch.int8).float())


def _to_whole(values: Tensor, ties_away: bool) -> Tensor:
    if not ties_away:
        return values.round()
    whole = values.trunc()
    return whole + (2 * (values - whole)).trunc()


INT8 = Number("int8", 8, torch.int8, -128, 127)
INT4 = Number("int4", 4, torch.int8, -8, 7)
E4M3 = Number("e4m3", 8, torch.float8_e4m3fn, -448, 448, mantissa_bits=3, smallest_normal=2**-6)
E2M1 = Number("e2m1", 4, torch.uint8, -6, 6, mantissa_bits=1, smallest_normal=1.0)
