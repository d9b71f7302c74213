"""Linear maps on a layer's inputs and outputs, along the last dimension."""

from functools import cache

import torch
from torch import Tensor

_LARGEST_MATRIX = 128


@cache
def sylvester(size: int, device: torch.device) -> Tensor:
    """The Hadamard matrix of +1 and -1 for a power of two."""
    with torch.inference_mode(False):
        matrix = torch.ones(1, 1, dtype=torch.float32, device=device)
        while len(matrix) < size:
            matrix = torch.cat([torch.cat([matrix, matrix], 1), torch.cat([matrix, -matrix], 1)])
    return matrix


def hadamard(x: Tensor, block: int) -> Tensor:
    """Rotate each block of float32 values. The rotation is its own inverse."""
    right = sylvester(min(block, _LARGEST_MATRIX), x.device)
    left = sylvester(block // _LARGEST_MATRIX, x.device) if block > _LARGEST_MATRIX else None
    return kronecker(x, left, right) * block**-0.5


def kronecker(x: Tensor, left: Tensor | None, right: Tensor | None) -> Tensor:
    """`left.T @ X @ right`. A missing matrix is the identity of whatever size is left."""
    y = x if right is None else x.reshape(-1, len(right)) @ right
    if left is not None:
        width = x.shape[-1] // len(left) if right is None else len(right)
        y = left.T @ y.reshape(-1, len(left), width)
    return y.reshape(x.shape)
