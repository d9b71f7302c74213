"""Several codes in one integer, the first in the lowest bits."""

import torch
from torch import Tensor

_CPU_CHUNK = 2**19  # a larger temporary costs more in page faults than the work does


def unpack_bits(packed: Tensor, bits: int, dim: int = -1, signed: bool = False) -> Tensor:
    """Give each 4- or 8-bit field along the first or the last dimension a byte: uint8, or int8 if two's complement."""
    if dim == 0:  # transposing bytes there and back would take ten times as long
        shifts = range(0, 8 * packed.itemsize, bits)
        fields = torch.stack([(packed >> shift).to(torch.uint8) for shift in shifts], 1).flatten(0, 1)
        fields &= 2**bits - 1
    else:
        fields = packed.contiguous().flatten().view(torch.uint8)
        if bits == 4:
            words = fields.to(torch.int16)
            for chunk in words.split(_CPU_CHUNK) if words.is_cpu else [words]:
                chunk.bitwise_or_(chunk << 4).bitwise_and_(0x0F0F)
            fields = words.view(torch.uint8)
        fields = fields.view(*packed.shape[:-1], -1)
    if not signed:
        return fields
    fields = fields.view(torch.int8)
    return fields.bitwise_xor_(8).sub_(8) if bits == 4 else fields


def pack_nibbles(codes: Tensor) -> Tensor:
    """Two 4-bit codes to a uint8 along the last dimension. An odd width is padded with zero."""
    nibbles = torch.nn.functional.pad(codes.view(torch.uint8) & 15, (0, codes.shape[-1] % 2))
    return nibbles[..., 0::2] | (nibbles[..., 1::2] << 4)
