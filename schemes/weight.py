"""The canonical weight: what every format decodes to and every kernel packs from."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import torch
from torch import Tensor

from mixedq.schemes.activations import in_groups, round_activations
from mixedq.schemes.packing import pack_nibbles, unpack_bits
from mixedq.schemes.scheme import LinearScheme
from mixedq.schemes.transforms import hadamard, kronecker

PER_OUTPUT = ("codes", "scales", "zeros", "row_scales", "bias")


@dataclass(frozen=True, eq=False)
class Weight:
    """A layer with N outputs and K inputs. The scheme says which optional tensors are present."""

    scheme: LinearScheme
    codes: Tensor  # [N, K], one code an element; for FLOAT, the weight itself
    scales: Tensor | None = None  # [N, groups], in the scheme's scale type; may be negative
    zeros: Tensor | None = None  # [N, groups], in the scheme's zero-point type; subtracted
    row_scales: Tensor | None = None  # [N] float32, the second level
    bias: Tensor | None = None  # [N] float32
    input_scale: Tensor | None = None  # [] float32
    input_zero: Tensor | None = None  # [] float32, a whole number
    smooth: Tensor | None = None  # [K] float32
    left: Tensor | None = None  # [a, a] float32
    right: Tensor | None = None  # [b, b] float32
    permutation: Tensor | None = None  # [K] int64
    output_rotation: Tensor | None = None  # [c, c] float32; the bias is added after it

    @property
    def shape(self) -> tuple[int, int]:
        return self.codes.shape[0], self.codes.shape[1]

    @property
    def tensors(self) -> dict[str, Tensor]:
        return {name: value for name, value in vars(self).items() if isinstance(value, Tensor)}

    def to(self, device: torch.device) -> Self:
        return self._with({name: tensor.to(device) for name, tensor in self.tensors.items()})

    def compress(self) -> dict[str, Tensor]:
        """The tensors, contiguous and with 4-bit codes two to a byte along K."""
        tensors = {name: tensor.contiguous() for name, tensor in self.tensors.items()}
        if (spec := self.scheme.weight) and spec.number.bits == 4:
            tensors["codes"] = pack_nibbles(self.codes)
        return tensors

    @staticmethod
    def expand(scheme: LinearScheme, inputs: int, tensors: dict[str, Tensor]) -> "Weight":
        """The inverse of `compress`."""
        if (spec := scheme.weight) and spec.number.bits == 4:
            codes = unpack_bits(tensors["codes"], 4, signed=spec.number.is_integer)[:, :inputs]
            tensors = {**tensors, "codes": codes}
        return Weight(scheme, **tensors)

    def with_zeros(self, zeros: Tensor) -> Self:
        """Add zero points, unless all are 0 or their values are not known."""
        if zeros.is_meta or not zeros.any():
            return self
        return replace(self, scheme=self.scheme.with_weight(zero=zeros.dtype), zeros=zeros)

    def rows(self, index: slice | Tensor) -> Self:
        """Some of the outputs."""
        own = {name: tensor for name, tensor in self.tensors.items() if name in PER_OUTPUT}
        return self._with({name: as_bytes(tensor)[index].view(tensor.dtype) for name, tensor in own.items()})

    def columns(self, start: int, stop: int) -> Self:
        """Some of the inputs. `start` is a multiple of the scheme's alignment."""
        assert start % self.scheme.alignment == 0 and not self.scheme.transform.spans_input
        cut = {"codes": slice(start, stop), "smooth": slice(start, stop)}
        if (spec := self.scheme.weight) and spec.group:
            cut["scales"] = cut["zeros"] = slice(start // spec.group, spec.groups(stop))
        return self._with({name: self.tensors[name][..., cut[name]] for name in cut.keys() & self.tensors})

    def joins(self, other: "Weight") -> bool:
        """Whether the two treat their input alike, and so can be stacked into one GEMM."""
        mine, theirs = self.tensors, other.tensors
        return (
            self.scheme == other.scheme
            and self.output_rotation is None
            and mine.keys() == theirs.keys()
            and all(torch.equal(mine[name], theirs[name]) for name in mine if name not in PER_OUTPUT)
        )

    @staticmethod
    def stack(weights: Sequence["Weight"]) -> "Weight":
        """One weight with the outputs of several that join."""
        first = weights[0]
        if len(weights) == 1:
            return first
        own = {name: tensor.dtype for name, tensor in first.tensors.items() if name in PER_OUTPUT}
        parts = {name: [as_bytes(weight.tensors[name]) for weight in weights] for name in own}
        return first._with({name: torch.cat(parts[name]).view(dtype) for name, dtype in own.items()})

    def dequantize(self, float_activations: bool = False) -> Tensor:
        """The float32 [N, K] matrix that multiplies the transformed input."""
        if (spec := self.scheme.weight) is None:
            return self.codes.float()
        assert self.scales is not None
        values = in_groups(spec.number.decode(self.codes), spec.group)
        if self.zeros is not None:
            values -= self.zeros.float()[..., None]
        values = values.mul_(self.scales.float()[..., None]).flatten(1)[:, : self.shape[1]]
        if spec.reround and not float_activations:
            values = spec.reround.round(values)
        return values if self.row_scales is None else values * self.row_scales[:, None]

    def transform(self, x: Tensor) -> Tensor:
        """The layer's input transform, in float32."""
        x = x.float() if self.smooth is None else x.float() * self.smooth
        if block := self.scheme.transform.hadamard:
            x = hadamard(x, block)
        x = kronecker(x, self.left, self.right)
        return x if self.permutation is None else x[..., self.permutation]

    def linear(self, x: Tensor, float_activations: bool = False) -> Tensor:
        """The layer's float32 output. This defines what every kernel must compute."""
        x = self.transform(x)
        if self.scheme.activation and not float_activations:
            x = round_activations(x, self.scheme.activation, self.input_scale, self.input_zero)
        y = kronecker(x @ self.dequantize(float_activations).T, None, self.output_rotation)
        return y if self.bias is None else y + self.bias

    def to_float(self) -> tuple[Tensor, Tensor | None]:
        """The weight and bias of the float layer that this one equals on float activations."""
        matrix = self.dequantize(float_activations=True)
        if self.permutation is not None:
            matrix = matrix[:, self.permutation.argsort()]
        matrix = kronecker(matrix, *(None if side is None else side.T for side in (self.left, self.right)))
        if block := self.scheme.transform.hadamard:
            matrix = hadamard(matrix, block)
        if self.smooth is not None:
            matrix = matrix * self.smooth
        return kronecker(matrix.T, None, self.output_rotation).T, self.bias

    def _with(self, tensors: dict[str, Any]) -> Self:
        return replace(self, **tensors)


def as_bytes(tensor: Tensor) -> Tensor:
    """8-bit floats as their bits. Not every device can index, join or pad them, and pickle cannot read them."""
    return tensor.view(torch.uint8) if tensor.is_floating_point() and tensor.itemsize == 1 else tensor


def restored(scheme: LinearScheme, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """Undo `as_bytes` on a weight's codes and scales."""
    types = {"codes": spec.number.dtype, "scales": spec.scale} if (spec := scheme.weight) else {}
    floats = (name for name in types.keys() & tensors if types[name].is_floating_point and types[name].itemsize == 1)
    return tensors | {name: tensors[name].view(types[name]) for name in floats}
