"""What happens to a layer's input on the device: its transform, and its rounding."""

from enum import Enum, auto
from functools import cache
from typing import Any

import torch
from torch import Tensor

from mixedq.backends.ascend.layouts import FP4, FP8, FP8_BLOCK, MX_PAIR, half, npu, padded
from mixedq.backends.kernel import LinearProblem, Tensors
from mixedq.errors import MixedQError
from mixedq.schemes import Weight
from mixedq.schemes.transforms import hadamard

_LARGEST_ROTATION = 256  # beyond this, two small float32 products are less work than one large one
_KRONECKER_TOKENS, _KRONECKER_SIDE = 2**15, 256


class Codes(Enum):
    """What an input is rounded to. The first three have one scale for each token."""

    INT8, INT4, FP8, FP8_BLOCKS, MXFP8, MXFP4 = auto(), auto(), auto(), auto(), auto(), auto()

    def quantize(self, x: Tensor, **options: Any) -> tuple[Tensor, Tensor]:
        """The codes of [M, K], padded as the weights are, and their scales."""
        if self in (Codes.MXFP8, Codes.MXFP4):
            return npu.npu_dynamic_mx_quant(padded(x, MX_PAIR), dst_type=FP8 if self is Codes.MXFP8 else FP4, **options)
        if self is Codes.FP8_BLOCKS:
            return npu.npu_dynamic_block_quant(x, dst_type=FP8, col_block_size=FP8_BLOCK)
        if self is Codes.INT4:
            return npu.npu_dynamic_quant(padded(x, 8), dst_type=torch.quint4x2)
        return npu.npu_dynamic_quant(x, dst_type=FP8 if self is Codes.FP8 else torch.int8)


def transform(x: Tensor, smooth: Tensor | None, block: int, dtype: torch.dtype) -> Tensor:
    """Smooth and rotate [M, K]. The rotation is one matmul."""
    x = x if smooth is None else x * smooth
    if block > _LARGEST_ROTATION:
        return hadamard(x.float(), block).to(dtype)
    x = x.to(dtype)
    return (x.reshape(-1, block) @ _rotation(block, dtype, x.device)).view(x.shape) if block else x


def unfused_transform(problem: LinearProblem) -> str | None:
    """A kernel that declines for this reason is run between transforms in torch."""
    steps = problem.scheme.transform
    return f"does not fuse the transform ({steps})" if steps.spans_input or steps.output_rotation else None


def is_flatquant(problem: LinearProblem) -> bool:
    steps = problem.scheme.transform
    return steps.kronecker and not (steps.permutation or steps.output_rotation)


def flatquant_tensors(problem: LinearProblem, weight: Weight) -> Tensors:
    left, right, device = weight.left, weight.right, weight.codes.device
    if left is None:
        assert right is not None
        left = torch.eye(problem.inputs // len(right), device=device)
    right = torch.eye(problem.inputs // len(left), device=device) if right is None else right
    ratio = torch.ones((), device="cpu") if weight.input_scale is None else weight.input_scale.cpu().clone()
    if len(right) % 8 or max(len(left), len(right)) > _KRONECKER_SIDE or ratio > 1:
        raise MixedQError(
            f"FlatQuant's operator takes matrices of up to {_KRONECKER_SIDE} rows, the right one in multiples of 8, "
            "and a ratio of at most 1"
        )
    # The ratio stays on the host: the operator takes it as a number.
    return {"left": left.T.to(half(problem)).contiguous(), "right": right.to(half(problem)), "ratio": ratio}


def flatquant(x: Tensor, tensors: Tensors, dtype: torch.dtype | int) -> tuple[Tensor, Tensor]:
    """Transform and round to four bits in one operator."""
    left, right, ratio = tensors["left"], tensors["right"], tensors["ratio"].tolist()
    batches = x.view(-1, len(left), len(right)).split(_KRONECKER_TOKENS)
    parts = [npu.npu_kronecker_quant(batch, left, right, ratio, dtype) for batch in batches]
    codes, scales = parts[0] if len(parts) == 1 else map(torch.cat, zip(*parts, strict=True))
    return codes.flatten(1), scales


@cache
def _rotation(block: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    with torch.inference_mode(False):
        return hadamard(torch.eye(block, dtype=torch.float32, device="cpu"), block).to(device, dtype)
