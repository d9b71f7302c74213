"""Inputs that an earlier operator has already quantized."""

import torch
from torch import Tensor

from mixedq.errors import MixedQError
from mixedq.schemes import E2M1, Rule, Weight, unpack_bits

Input = Tensor | tuple[Tensor, Tensor]


class Calibration:
    """The input scale that a layer was calibrated with, which such inputs leave out."""

    def __init__(self, shards: list[Weight]) -> None:
        self.rule, self.dtype, self.scale, self.zero = None, None, 1.0, 0.0
        self.transforms = any(str(shard.scheme.transform) for shard in shards)
        found = {self._of(shard) for shard in shards}
        if len(found) == 1 and not self.transforms and (only := found.pop()):
            self.rule, self.dtype, self.scale, self.zero = only

    @staticmethod
    def _of(shard: Weight) -> tuple[Rule, torch.dtype, float, float] | None:
        spec = shard.scheme.activation
        if spec is None or shard.input_scale is None or shard.input_scale.is_meta:
            return None
        return spec.rule, spec.number.dtype, float(shard.input_scale), float(shard.input_zero or 0)

    def expand(self, input: Input) -> Tensor:
        """The float32 values. Those rounded by the layer's own rule get the same codes again in its kernel."""
        if isinstance(input, Tensor):
            if (self.rule, self.dtype) != (Rule.STATIC, input.dtype):
                raise MixedQError(f"This layer has no static scale for {input.dtype} inputs. Pass (codes, scales).")
            return (input.float() - self.zero) * self.scale
        codes, scales = input
        values = E2M1.decode(unpack_bits(codes, 4)) if codes.dtype == torch.uint8 else codes.float()
        if scales.dtype == torch.float8_e4m3fn:
            if self.rule is not Rule.TWO_LEVEL:
                raise MixedQError("This layer has no second-level input scale. Multiply yours in, and pass floats.")
            scales = scales.float() * self.scale
        if scales.numel() == 1:
            return values * scales.float().reshape(())
        if scales.shape[:-1] != values.shape[:-1] or values.shape[-1] % scales.shape[-1]:
            raise MixedQError(
                f"Scales of shape {list(scales.shape)} do not fit an input of {list(values.shape)}. "
                "Give one scale, or for each token one or as many as it has groups."
            )
        return (values.unflatten(-1, (scales.shape[-1], -1)) * scales.float()[..., None]).flatten(-2)
