"""The chips, and the types and memory layouts that their operators take."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from mixedq.backends.kernel import LinearProblem, MoEProblem, Tensors
from mixedq.schemes import INT4, LinearScheme, Weight, pack_nibbles, unpack_bits
from mixedq.schemes.weight import as_bytes

npu = torch.ops.npu  # empty until torch_npu is imported, which an NPU tensor implies

CHIPS = {"a2": range(220, 226), "a3": range(250, 256), "a5": range(260, 270), "310p": range(200, 206)}  # SoC versions
LONGEST_AXIS = 65535
ND, NZ = 2, 29  # the plain format, and the tiled one that the matrix unit reads fastest
FP8 = torch.float8_e4m3fn
E8M0, FP4 = 293, 296  # torch_npu's numbers for types that torch's schemas lack
MX_BLOCK, MX_PAIR, FP8_BLOCK = 32, 64, 128  # MX scales are stored in pairs


def half(problem: LinearProblem | MoEProblem) -> torch.dtype:
    """The 16-bit type in which the operators run."""
    return torch.float16 if problem.dtype == torch.float16 or problem.target.arch == "310p" else torch.bfloat16


def group_size(problem: LinearProblem) -> int:
    """The weight's group, or 0 if one scale covers a row."""
    spec = problem.scheme.weight
    return spec.group if spec and spec.group < problem.inputs else 0


def not_per_channel(problem: LinearProblem) -> str | None:
    weight, activation = problem.scheme.weight, problem.scheme.activation
    assert weight and activation
    if group_size(problem) or 0 < activation.group < problem.inputs or weight.scale.itemsize == 1:
        return "takes no groups"
    return "takes no zero points for weights" if weight.zero else None


def padded(tensor: Tensor, multiple: int, dim: int = -1) -> Tensor:
    short = -tensor.shape[dim] % multiple
    return pad(tensor, (0, 0) * (-1 - dim) + (0, short)) if short else tensor


def pack_int4(codes: Tensor) -> Tensor:
    """Eight codes to an int32 along the last dimension."""
    return pack_nibbles(padded(codes, 8).contiguous()).view(torch.int32)


def transposed_codes(weight: Weight) -> Tensor:
    """Integer codes as contiguous [K, N], or int32 [K, N / 8]."""
    assert weight.scheme.weight is not None
    return pack_int4(weight.codes.T) if weight.scheme.weight.number == INT4 else weight.codes.T.contiguous()


def unpacked(codes: Tensor) -> Tensor:
    return unpack_bits(codes, 4, signed=True) if codes.dtype == torch.int32 else codes


def fills_tiles(rows: int, row_bytes: int) -> bool:
    return rows % 16 == 0 and row_bytes % 32 == 0


def to_nz(codes: Tensor) -> Tensor:
    """Tile bytes, if they fill whole tiles."""
    return npu.npu_format_cast(codes, NZ) if fills_tiles(*codes.shape[-2:]) else codes


def to_nd(codes: Tensor) -> Tensor:
    return npu.npu_format_cast(codes, ND)


def to_19_bits(scales: Tensor) -> Tensor:
    """Of a scale passed in 64 bits the chip reads 19, and it truncates. Rounding first halves the error."""
    return ((scales.float().contiguous().view(torch.int32) + 0x1000) & -0x2000).view(torch.float32)


def from_64_bits(scales: Tensor) -> Tensor:
    """Float32 scales as they are, or out of the low halves of 64-bit ones."""
    return scales.view(torch.float32)[..., ::2] if scales.dtype == torch.int64 else scales


def full_scales(weight: Weight) -> Tensor:
    """Float32 [groups, N], both levels in one."""
    assert weight.scales is not None
    scales = weight.scales.float().T
    return (scales if weight.row_scales is None else scales * weight.row_scales).contiguous()


def kept_tensors(weight: Weight) -> Tensors:
    """What `unpack` gives back as it came: all but the codes and the scales and zero points of groups."""
    grouped = weight.scales is not None and weight.scales.shape[1] > 1
    large = ("codes", "scales", "zeros") if grouped else ("codes",)
    return {name: as_bytes(tensor).contiguous() for name, tensor in weight.tensors.items() if name not in large}


def group_tensors(scheme: LinearScheme, scales: Tensor, offsets: Tensor | None, row_scales: Tensor | None) -> Tensors:
    """Canonical scales and zero points, from an operator's [groups, N] scales and added offsets."""
    assert scheme.weight is not None
    scales = scales if row_scales is None else scales.float() / row_scales
    tensors = {"scales": scales.T.to(scheme.weight.scale)}
    if scheme.weight.zero and offsets is not None:
        tensors["zeros"] = (-offsets.T).to(scheme.weight.zero)
    return tensors
