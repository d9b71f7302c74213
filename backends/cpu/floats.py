"""Generated code for reading, writing and rounding floats."""

from collections.abc import Callable

import torch

from mixedq.backends.cpu.emit import F16, F32, I8, I16, I32, Value, Variable
from mixedq.backends.cpu.isa import Isa
from mixedq.schemes import Number

DTYPES = (torch.float32, torch.bfloat16, torch.float16)  # generated code is told a tensor's type by its index here
_EXPONENT, _MAGNITUDE = 0x7F800000, 0x7FFFFFFF
_ROUNDER = 1.5 * 2**23  # adding this to a small float32 leaves no bits for a fraction


def load_as_float(isa: Isa, address: Value, dtype: torch.dtype, lanes: int) -> Value:
    """E4M3 comes out divided by 256."""
    if dtype == torch.float32:
        return address.load(F32, lanes)
    if dtype == torch.bfloat16:
        return (address.load(I16, lanes).to(I32, signed=False) << 16).bits(F32)
    if dtype == torch.float16:
        return _from_half(isa, address.load(I16, lanes))
    raw = address.load(I8, lanes)
    if dtype == torch.float8_e4m3fn:
        return _from_half(isa, (raw.to(I16) << 7) & -0x4001)
    if dtype == torch.float8_e8m0fnu:
        return (raw.to(I32, signed=False) << 23).at_least(1 << 22).bits(F32)
    return raw.to(I32, signed=dtype.is_signed).to(F32)


def narrow(isa: Isa, values: Value, dtype: torch.dtype) -> Value:
    """The nearest values of a type in DTYPES, ready to be stored."""
    if dtype == torch.float32:
        return values
    if dtype == torch.float16:
        return _to_half(values) if isa.is_portable else values.to(F16)
    bits = values.bits(I32)
    return ((bits + 0x7FFF + ((bits >> 16) & 1)) >> 16).where(values.equals(values), 0x7FC0).to(I16)


def for_dtype(index: Value, body: Callable[[torch.dtype], None]) -> None:
    """Generate `body` for each type, and choose at run time."""
    for position, dtype in enumerate(DTYPES):
        with index.code.when(index.equals(position)):
            body(dtype)


def read(isa: Isa, address: Value, dtype: torch.dtype, lanes: int, available: Value) -> Value:
    """Up to `lanes` values, and zeros after them. Nothing past the available ones is touched."""
    code, source = address.code, Variable(address)
    with code.when(available < lanes):
        source.value = spare = code.buffer(4 * lanes)
        spare.store(code.constant(0, I32, lanes))
        spare.copy_from(address, available * dtype.itemsize)
    return load_as_float(isa, source.value, dtype, lanes)


def write(isa: Isa, address: Value, dtype: torch.dtype, values: Value, available: Value) -> None:
    is_short, spare = available < values.lanes, address.code.buffer(4 * values.lanes)
    spare.where(is_short, address).store(narrow(isa, values, dtype))
    with address.code.when(is_short):
        address.copy_from(spare, available * dtype.itemsize)


def magnitude_bits(values: Value) -> Value:
    """These integers are ordered as the magnitudes are, with NaN above all."""
    return values.bits(I32) & _MAGNITUDE


def power_below(values: Value) -> Value:
    return (values.bits(I32) & _EXPONENT).bits(F32)


def round_whole(values: Value) -> Value:
    return (values + _ROUNDER) - _ROUNDER


def round_to(number: Number, values: Value, ties_away: bool = False) -> Value:
    """As `Number.round`, except that NaN becomes the lowest value."""
    values = values.where(values > number.lowest, number.lowest).at_most(number.highest)
    if ties_away:
        values = (values.bits(I32) | 1).bits(F32)  # only a tie is moved across one
    if number.is_integer:
        return round_whole(values)
    rounder = power_below(values).at_least(number.smallest_normal) * (_ROUNDER / 2**number.mantissa_bits)
    return (values + rounder) - rounder


def _from_half(isa: Isa, bits: Value) -> Value:
    if not isa.is_portable:
        return bits.bits(F16).to(F32)
    wide = bits.to(I32)
    size = wide & 0x7FFF
    normal = (size << 13) + ((127 - 15) << 23)
    result = (size.to(F32) * 2.0**-24).bits(I32).where(size < 0x400, normal.where(size < 0x7C00, normal | _EXPONENT))
    return (result | (wide & ~_MAGNITUDE)).bits(F32)


def _to_half(values: Value) -> Value:
    size = magnitude_bits(values)
    subnormal = (size.bits(F32) + 0.5).bits(I32) - 0x3F000000
    normal = ((size - ((127 - 15) << 23) + 0xFFF + ((size >> 13) & 1)) >> 13).at_most(0x7C00)
    result = subnormal.where(size < 0x38800000, normal).where(values.equals(values), 0x7E00)
    return (result | ((values.bits(I32) >> 16) & 0x8000)).to(I16)
