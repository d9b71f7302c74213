"""The bias that ModelSlim's shifted smoothing gives to norms that have none."""

from typing import Any

import torch
from torch import Tensor

_FUSED = "forward_with_allreduce_fusion"  # SGLang calls it directly, which skips hooks


def add_norm_bias(norm: torch.nn.Module, bias: Tensor) -> None:
    """Add `bias` to the norm's output, or to the first of its outputs. A second call only updates it."""
    if (held := norm._buffers.get("bias")) is not None:
        held.copy_(bias)
        return
    if hasattr(norm, "bias"):
        delattr(norm, "bias")
    norm.register_buffer("bias", bias.to(norm.get_parameter("weight").device, copy=True))
    norm.register_forward_hook(_shift)
    if fused := getattr(norm, _FUSED, None):
        setattr(norm, _FUSED, lambda *inputs, **options: _shift(norm, inputs, fused(*inputs, **options)))


def _shift(norm: Any, inputs: Any, output: Any) -> Any:
    if isinstance(output, tuple):
        return _shift(norm, inputs, output[0]), *output[1:]
    return (output + norm.bias).to(output.dtype)
