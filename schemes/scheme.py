"""Schemes: frozen records of what a layer's numbers mean."""

import math
from dataclasses import dataclass, replace
from enum import Enum
from typing import Any, Self

import torch

from mixedq.schemes.numbers import Number


class Rule(Enum):
    """How activations get their scale. `amax` is the largest magnitude in a token or group."""

    STATIC = "static"  # input_scale
    AMAX = "dynamic"  # amax / divisor
    CLIPPED = "clipped"  # input_scale * amax / divisor
    RANGE = "asymmetric"  # (max - min) / (highest - lowest), with a zero point per token
    TWO_LEVEL = "two-level"  # e4m3(amax / (divisor * input_scale)) * input_scale
    POWER_UP = "power of two, up"  # 2 ** ceil(log2(amax / divisor))
    POWER_DOWN = "power of two, down"  # 2 ** floor(log2(amax / divisor))


@dataclass(frozen=True)
class WeightSpec:
    """A weight is `(code - zero) * scale`, with one scale for `group` inputs of one output.

    Group 0 is the whole row, and the last group may be short. Coarser scales (per tensor, per
    block of rows) are repeated for each row, which makes fusing and splitting layers exact.
    """

    number: Number
    group: int = 0
    scale: torch.dtype = torch.float32
    zero: torch.dtype | None = None
    reround: Number | None = None  # scaled codes are rounded to this when activations are quantized

    @property
    def two_level(self) -> bool:
        """Whether a float32 factor for each output multiplies the scales."""
        return self.scale == torch.float8_e4m3fn or self.reround is not None

    def groups(self, inputs: int) -> int:
        return -(-inputs // self.group) if self.group else 1

    def __str__(self) -> str:
        zero = " with zero points" if self.zero else ""
        return f"{self.number} {f'g{self.group}' if self.group else 'per channel'}{zero}"


@dataclass(frozen=True)
class ActivationSpec:
    """How inputs are rounded on the fly. Group 0 is the whole token."""

    number: Number
    rule: Rule = Rule.AMAX
    group: int = 0
    divisor: float = 0.0  # 0 stands for the number's highest value
    zero_point: bool = False  # a static one, `input_zero`
    ties_away: bool = False

    def __post_init__(self) -> None:
        if not self.divisor:
            object.__setattr__(self, "divisor", self.number.highest)
        if self.group and self.rule in (Rule.STATIC, Rule.RANGE):
            raise ValueError(f"{self.rule.value} activations cannot be grouped")

    @property
    def calibrated(self) -> bool:
        """Whether the layer has an `input_scale`."""
        return self.rule in (Rule.STATIC, Rule.CLIPPED, Rule.TWO_LEVEL)

    def __str__(self) -> str:
        extent = f"g{self.group}" if self.group else "per token"
        return f"{self.number} {'static' if self.rule is Rule.STATIC else extent}"


@dataclass(frozen=True)
class Transform:
    """What happens to a layer's input before it is rounded, in the order of the fields."""

    smooth: bool = False  # times `smooth`
    hadamard: int = 0  # each block of this many inputs times Sylvester's orthonormal matrix
    kronecker: bool = False  # `left.T @ X @ right`, with the token as a matrix X
    permutation: bool = False  # `x[permutation]`
    output_rotation: bool = False  # afterwards, each block of the output times `output_rotation`

    def __post_init__(self) -> None:
        if self.hadamard & (self.hadamard - 1):
            raise ValueError(f"a Hadamard block of {self.hadamard} is not a power of two")

    @property
    def spans_input(self) -> bool:
        """Whether one transformed value can depend on any input."""
        return self.kronecker or self.permutation

    def __str__(self) -> str:
        names = (name for name, value in vars(self).items() if value)
        return ", ".join(f"hadamard {self.hadamard}" if name == "hadamard" else name for name in names)


@dataclass(frozen=True)
class LinearScheme:
    """One linear layer's numbers. `name` is the registry row that it is, or is a variant of."""

    name: str
    weight: WeightSpec | None = None
    activation: ActivationSpec | None = None
    transform: Transform = Transform()

    @property
    def is_float(self) -> bool:
        return self.weight is None

    @property
    def alignment(self) -> int:
        """The inputs can be cut at multiples of this without cutting a group or a block."""
        groups = (spec.group for spec in (self.weight, self.activation) if spec)
        return math.lcm(*(size or 1 for size in (*groups, self.transform.hadamard)))

    @property
    def detail(self) -> str:
        """The scheme in words, for reports."""
        if self.weight is None:
            return "float"
        return f"{self.weight} x {self.activation or 'float'}, {self.transform}".removesuffix(", ")

    def with_weight(self, **fields: Any) -> Self:
        assert self.weight is not None
        return replace(self, weight=replace(self.weight, **fields))

    def with_activation(self, **fields: Any) -> Self:
        assert self.activation is not None
        return replace(self, activation=replace(self.activation, **fields))

    def with_transform(self, **fields: Any) -> Self:
        return replace(self, transform=replace(self.transform, **fields))

    def nbytes(self, outputs: int, inputs: int, dtype: torch.dtype) -> int:
        """The size of the codes, scales and zero points, without any kernel's padding."""
        if (spec := self.weight) is None:
            return outputs * inputs * dtype.itemsize
        per_group = spec.scale.itemsize + (spec.zero.itemsize if spec.zero else 0)
        row = -(-inputs * spec.number.bits // 8) + spec.groups(inputs) * per_group + 4 * spec.two_level
        return outputs * row


@dataclass(frozen=True)
class MoEScheme:
    """An expert's three projections. Experts that are not gated have no `gate`."""

    gate: LinearScheme | None
    up: LinearScheme
    down: LinearScheme

    @property
    def projections(self) -> dict[str, LinearScheme]:
        return {role: scheme for role, scheme in vars(self).items() if scheme}

    @property
    def name(self) -> str:
        return self._summary("name")

    @property
    def detail(self) -> str:
        return self._summary("detail")

    def _summary(self, field: str) -> str:
        values = {role: getattr(scheme, field) for role, scheme in self.projections.items()}
        if len(set(values.values())) == 1:
            return values["up"]
        return "; ".join(f"{role} {value}" for role, value in values.items())
