"""Codes, scales and input order, in the layouts that several formats share."""

from dataclasses import replace

import torch
from torch import Tensor

from mixedq.formats.stored import FLOATS, Stored
from mixedq.schemes import E2M1, E4M3, INT4, LinearScheme, Number, Weight, unpack_bits

_FP8 = (torch.float8_e4m3fn, torch.float8_e5m2, torch.float8_e4m3fnuz, torch.float8_e5m2fnuz)


def take_codes(stored: Stored, part: str, number: Number) -> Tensor:
    """[N, K] codes, stored one to a byte or, for FP4, two to a byte along K."""
    if number == E2M1:
        return unpack_bits(stored.take(part, (torch.uint8, torch.int8), (None, None)), 4)
    codes = stored.take(part, _FP8 if number == E4M3 else (number.dtype,), (None, None))
    if number == INT4 and not codes.is_meta and (codes.min() < INT4.lowest or codes.max() > INT4.highest):
        raise stored.error(f"has a {part} outside the 4-bit range")
    return codes


def with_scales(stored: Stored, part: str, scheme: LinearScheme, codes: Tensor, block_rows: int = 1) -> Weight:
    """Codes with their scales, which are repeated where a block of rows or the whole layer shares them."""
    scheme, block_rows = _as_stored(scheme, block_rows, stored.shape(part) or (), *codes.shape)
    spec, outputs = scheme.weight, len(codes)
    assert spec is not None
    grid = -(-outputs // block_rows), spec.groups(codes.shape[1])
    shapes = [grid, (grid[0], 1, grid[1], 1)] if spec.group else [grid, (outputs,), (), (1,), (1, 1)]
    if spec.scale == torch.float8_e4m3fn:
        scales = stored.take(part, (spec.scale,), *shapes)
    elif spec.scale == torch.float8_e8m0fnu or stored.dtype(part) in (torch.uint8, torch.float8_e8m0fnu):
        scales = stored.exponents(part, *shapes).to(spec.scale)
    elif not spec.group and stored.shape(part) in ((), (1,), (1, 1)):
        scales = stored.positive(part)
    else:
        scales = stored.take(part, FLOATS, *shapes)
        scales = scales if spec.group and spec.number.is_integer and scales.itemsize == 2 else scales.float()
    scales = scales.reshape(-1, grid[1])
    if len(scales) != outputs:
        scales = scales.repeat_interleave(block_rows if spec.group else outputs, 0)[:outputs]
    return Weight(scheme.with_weight(scale=scales.dtype), codes, scales)


def _as_stored(scheme: LinearScheme, rows: int, shape: tuple[int, ...], n: int, k: int) -> tuple[LinearScheme, int]:
    """FP8 scales of another extent than described count where their shape is unambiguous; a 2-D grid's is not."""
    spec = scheme.weight
    assert spec is not None
    grid = -(-n // rows), spec.groups(k)
    if spec.number != E4M3 or spec.scale != torch.float32 or shape in (grid, (grid[0], 1, grid[1], 1)):
        return scheme, rows
    if shape in ((), (1,), (n,), (n, 1), (n, k)):
        return scheme.with_weight(group=int(shape == (n, k))), 1
    if len(shape) == 4 and all(shape) and n % shape[0] == k % shape[2] == 0:
        return scheme.with_weight(group=k // shape[2]), n // shape[0]
    return scheme, rows


def unpack_offset(packed: Tensor, bits: int, dim: int = -1) -> Tensor:
    """Unsigned fields, less half their range: the signed codes that they stand for."""
    fields = unpack_bits(packed, bits, dim)
    return (fields.sub_(8) if bits == 4 else fields - 128).view(torch.int8)  # 8-bit fields may be the stored bytes


def in_group_order(stored: Stored, part: str, weight: Weight, expected: bool) -> Weight:
    """Sort the inputs by the group that `part` gives each. Headers can only say that this is `expected`."""
    spec, inputs = weight.scheme.weight, weight.shape[1]
    assert spec is not None
    if part not in stored and not (expected and spec.group):
        return weight
    index = stored.take(part, (torch.int32, torch.int64), (inputs,)).long()
    permuted = weight.scheme.with_transform(permutation=True)
    if index.is_meta:
        return replace(weight, scheme=permuted, permutation=index) if expected and spec.group else weight
    plain = torch.arange(inputs, device=index.device) // (spec.group or inputs)
    if torch.equal(index, plain):
        return weight
    groups, order = index.sort(stable=True)
    if not torch.equal(groups, plain):
        raise stored.error(f"has a {part} that does not put {spec.group or inputs} inputs in each group")
    return replace(weight, scheme=permuted, codes=weight.codes[:, order], permutation=order)
