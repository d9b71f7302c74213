"""Several codes in one integer, the first in the lowest bits."""

import torch
from torch import Tensor


def unpack_bits(packed: Tensor, bits: int, dim: int = -1, signed: bool = False) -> Tensor:
    """Give each 4- or 8-bit field along `dim` a byte: uint8, or int8 if two's complement."""
    fields = packed.movedim(dim, -1).contiguous().flatten().view(torch.uint8)
    if bits == 4:
        fields = torch.stack([fields & 15, fields >> 4], -1)
    fields = fields.view(*packed.movedim(dim, -1).shape[:-1], -1).movedim(-1, dim)
    if not signed:
        return fields
    fields = fields.view(torch.int8)
    return (fields ^ 8) - 8 if bits == 4 else fields


def pack_nibbles(codes: Tensor) -> Tensor:
    """Two 4-bit codes to a uint8 along the last dimension. An odd width is padded with zero."""
    nibbles = torch.nn.functional.pad(codes.view(torch.uint8) & 15, (0, codes.shape[-1] % 2))
    return nibbles[..., 0::2] | (nibbles[..., 1::2] << 4)
