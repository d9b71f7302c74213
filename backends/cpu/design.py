"""The description that a kernel is generated from, and the choice of one for a call."""

from dataclasses import dataclass
from enum import Enum
from math import gcd, inf

import torch

from mixedq.backends.cpu.layout import Layout, Panels
from mixedq.schemes import E2M1, E4M3, ActivationSpec, Number

NOTE_BYTES = 16  # each span of a prepared row has a note: a start for its sums, its scale, and its own sum
_EXPANSION_COST = 5  # of turning a weight into a float, in float32 multiply-adds
_FLUSH_COST = 12  # of scaling a span's integer sums, in inputs


class Dot(Enum):
    """An instruction that takes four bytes of a token: its bytes for each input, and its speed over float32."""

    BYTES = 1, 4.0  # VNNI, or Arm's dot product
    BYTE_PAIRS = 1, 2.7  # AVX2 with 4-bit weights, whose sums fit 16 bits for a while
    WORDS = 2, 1.8  # AVX2 with 8-bit weights, where pairs of byte products could saturate
    BFLOAT16 = 2, 2.0
    FLOAT32 = 4, 1.0

    def __init__(self, itemsize: int, speed: float) -> None:
        self.itemsize, self.speed = itemsize, speed

    @property
    def is_integer(self) -> bool:
        return self not in (Dot.BFLOAT16, Dot.FLOAT32)


@dataclass(frozen=True)
class Design:
    """One way to multiply a layout."""

    panels: Panels
    dot: Dot
    activation: ActivationSpec | None  # None if they stay float
    unroll: int  # inputs in one turn of the innermost loop
    digits: int = 0  # float activations meet an integer dot as this many rows of base-256 digits
    expands: bool = False  # weights become floats a chunk at a time, which many tokens then share

    @property
    def rows_per_token(self) -> int:
        return self.digits or 1

    @property
    def takes_codes(self) -> bool:
        """Whether the dot gets the activations' codes, and not the values that they stand for."""
        return self.dot.is_integer and not self.digits

    @property
    def scales_spans(self) -> bool:
        """Whether each span of a prepared row has a scale, and not only each token."""
        return bool(self.digits or (self.takes_codes and self.activation and self.activation.group))

    @property
    def reround(self) -> Number | None:
        return self.panels.spec.reround if self.activation else None

    @property
    def code_unit(self) -> float:
        """The worth of 1 in an activation's code: E2M1 values are doubled into integers."""
        return 0.5 if self.takes_codes and self.activation and self.activation.number == E2M1 else 1.0


def choose(layout: Layout, dtype: torch.dtype, float_activations: bool) -> tuple[Design, Design, float]:
    """A design for few tokens, one for many, and the most tokens that count as few."""
    panels, isa = layout.panels, layout.panels.isa
    activation = None if float_activations else panels.scheme.activation

    def design(dot: Dot, digits: int = 0, expands: bool = False) -> Design:
        unroll = 16 if dot is Dot.BYTES else 8
        if dot is Dot.BYTE_PAIRS:  # as many inputs as 16 bits can sum: 16 x 15 x 128, or 8 x 24 x 128
            narrow = not digits and activation is not None and activation.number.bits == 4
            unroll = 64 if narrow else 16 if panels.spec.number == E2M1 else 32
        return Design(panels, dot, activation, gcd(layout.span, unroll), digits, expands)

    many = design(Dot.BFLOAT16 if isa.bfloat16_dot and dtype == torch.bfloat16 else Dot.FLOAT32, expands=True)
    if isa.is_portable or panels.spec.number == E4M3 or many.reround:
        return design(Dot.FLOAT32), many, isa.rows * (1 if many.reround else 2)
    dot = Dot.BYTES if isa.byte_dot else Dot.BYTE_PAIRS if panels.spec.number.bits == 4 else Dot.WORDS
    if activation and activation.number != E4M3:
        return design(dot), design(dot), inf
    # 16 bits below the largest of a few values hold all that a 16-bit input has to give.
    digits = 2 if dtype.itemsize == 2 and layout.span <= 128 else 3
    extra = digits / dot.speed * (1 + _FLUSH_COST / layout.span) - 1 / many.dot.speed
    return design(dot, digits), many, _EXPANSION_COST / extra if extra > 0 else inf
