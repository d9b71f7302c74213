# mypy: ignore-errors
"""Triton: number formats, and the few instructions that the language has no word for."""

import triton
import triton.language as tl


@triton.jit
def await_inputs(OVERLAP: tl.constexpr):
    """From Hopper on, a kernel is launched while the one before it still runs, and waits here."""
    if OVERLAP:
        tl.extra.cuda.gdc_wait()
        tl.extra.cuda.gdc_launch_dependents()


@triton.jit
def fma_pairs(a, b, c, TYPE: tl.constexpr):
    """`a * b + c` on words that each hold two 16-bit floats."""
    CODE: tl.constexpr = "fma.rn.bf16x2 $0, $1, $2, $3;" if TYPE.is_bf16() else "fma.rn.f16x2 $0, $1, $2, $3;"
    return tl.inline_asm_elementwise(CODE, "=r,r,r,r", [a, b, c], tl.int32, True, 1)


@triton.jit
def mask_and_flip(words, mask, flip):
    """`(words & mask) ^ flip`, for which the compiler takes two instructions when both are constants."""
    return tl.inline_asm_elementwise(
        "lop3.b32 $0, $1, $2, $3, 0x6A;", "=r,r,r,r", [words, mask, flip], tl.int32, True, 1
    )


@triton.jit
def twice(values, TYPE: tl.constexpr):
    """Words that hold each float32 value twice, as 16-bit floats."""
    CODE: tl.constexpr = "cvt.rn.bf16x2.f32 $0, $1, $1;" if TYPE.is_bf16() else "cvt.rn.f16x2.f32 $0, $1, $1;"
    return tl.inline_asm_elementwise(CODE, "=r,r", [values], tl.int32, True, 1)


@triton.jit
def halves(words):
    """Each word as its two int16, along a new last axis. Shifts would make the compiler take the words apart."""
    low = tl.inline_asm_elementwise("mov.b32 {$0, _}, $1;", "=h,r", [words], tl.int16, True, 1)
    return tl.join(low, tl.inline_asm_elementwise("mov.b32 {_, $0}, $1;", "=h,r", [words], tl.int16, True, 1))


@triton.jit
def sixteenfold(octets):
    """The two INT4 codes of each byte as the upper halves of two bytes, along a new last axis."""
    low = tl.inline_asm_elementwise(
        "shl.b32 $0, $1, 4; and.b32 $0, $0, 0xF0F0F0F0;", "=r,r", [octets], tl.int8, True, 4
    )
    return tl.join(low, tl.inline_asm_elementwise("and.b32 $0, $1, 0xF0F0F0F0;", "=r,r", [octets], tl.int8, True, 4))


@triton.jit
def from_e4m3(codes, HAS_FP8: tl.constexpr):
    """Bytes to float16."""
    if HAS_FP8:
        values = codes.to(tl.float8e4nv, bitcast=True).to(tl.float16)
    else:
        bits = (codes.to(tl.int8, bitcast=True).to(tl.int16) << 7) & -0x4080
        values = bits.to(tl.float16, bitcast=True) * 256
    return values


@triton.jit
def to_e4m3(values):
    """Round float32 to the nearest, saturating. On sm89 a cast goes by way of float16, and so rounds twice."""
    return tl.inline_asm_elementwise(
        "{.reg .b16 a, b; cvt.rn.satfinite.e4m3x2.f32 a, $2, $1; cvt.rn.satfinite.e4m3x2.f32 b, $4, $3;"
        " mov.b32 $0, {a, b};}",
        "=r,r,r,r,r", [values], tl.float8e4nv, True, 4,
    )  # fmt: skip


@triton.jit
def from_e2m1(codes):
    """Nibbles in int32 to float32."""
    return (((codes & 7) << 22) | ((codes & 8) << 28)).to(tl.float32, bitcast=True) * 2.0**126


@triton.jit
def to_e2m1(values):
    """Representable float32 values to nibbles."""
    bits = (values * 2.0**-126).to(tl.int32, bitcast=True)
    return ((bits >> 22) & 7) | ((bits >> 28) & 8)


@triton.jit
def power_below(values):
    return (values.to(tl.int32, bitcast=True) & 0x7F800000).to(tl.float32, bitcast=True)


@triton.jit
def power_above(values):
    return ((values.to(tl.int32, bitcast=True) + 0x007FFFFF) & 0x7F800000).to(tl.float32, bitcast=True)


@triton.jit
def at_least(values, LOWEST: tl.constexpr):
    return tl.where(values < LOWEST, LOWEST, values)  # keeps a NaN


@triton.jit
def nearest(
    values, LOWEST: tl.constexpr, HIGHEST: tl.constexpr, MANTISSA: tl.constexpr, NORMAL: tl.constexpr,
    TIES_AWAY: tl.constexpr,
):  # fmt: skip
    """`Number.round`: the nearest representable float32 values, saturating."""
    values = tl.clamp(values, LOWEST, HIGHEST, propagate_nan=tl.PropagateNan.ALL)
    step = tl.maximum(power_below(values), NORMAL) * 0.5**MANTISSA if MANTISSA > 0 else 1.0
    if TIES_AWAY:  # one more bit of magnitude breaks a tie, and changes nothing else
        values = (values.to(tl.int32, bitcast=True) | 1).to(tl.float32, bitcast=True)
    shift = step * 12582912.0  # a sum of this size has no bits below the step
    return (values + shift) - shift


@triton.jit
def nearest_e4m3(values):
    return nearest(values, -448.0, 448.0, 3, 2.0**-6, False)


@triton.jit
def swizzled(rows, columns, width):
    """Where a scale lies in the layout of `layout.swizzle`."""
    return (rows // 128 * (width // 4) + columns // 4) * 512 + rows % 32 * 16 + rows % 128 // 32 * 4 + columns % 4
