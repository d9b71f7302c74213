# mypy: ignore-errors
"""Triton: a layer's input transform and the rounding of its activations, in one pass."""

import triton
import triton.language as tl

from mixedq.backends.cuda.device_numbers import (
    at_least,
    await_inputs,
    nearest,
    nearest_e4m3,
    power_above,
    power_below,
    swizzled,
    to_e2m1,
    to_e4m3,
)


@triton.jit
def _butterfly(x, STRIDE: tl.constexpr):
    pairs = tl.reshape(x, (x.numel // (2 * STRIDE), 2, STRIDE))
    bits = pairs.to(tl.int32, bitcast=True)
    partner = (tl.sum(bits, 1, keep_dims=True) - bits).to(tl.float32, bitcast=True)  # a shuffle, with no relayout
    return tl.reshape(partner + pairs * (1 - 2 * tl.arange(0, 2)).to(tl.float32)[None, :, None], x.shape)


@triton.jit
def _transformed(x, smooth, permutation, columns, inside, HADAMARD_STEPS: tl.constexpr):
    if permutation is not None:
        columns = tl.load(permutation + columns, inside, 0)
    values = tl.load(x + columns, inside, 0.0).to(tl.float32)
    if smooth is not None:
        values *= tl.load(smooth + columns, inside, 0.0)
    if HADAMARD_STEPS > 0:
        for step in tl.static_range(HADAMARD_STEPS):
            values = _butterfly(values, 1 << step)
        values *= 0.5 ** (HADAMARD_STEPS / 2)
    return values


@triton.jit
def _extremes(values, R: tl.constexpr):
    """Each group's largest magnitude as bits, among which a NaN wins; for a range, that of each sign."""
    bits = values.to(tl.int32, bitcast=True)
    if R.rule == "RANGE":
        high, low = tl.max(bits, 1, keep_dims=True), tl.max(bits ^ -0x80000000, 1, keep_dims=True)
    else:
        high = tl.max(bits & 0x7FFFFFFF, 1, keep_dims=True)
        low = high
    return tl.maximum(high, 0), tl.maximum(low, 0)


@triton.jit
def _scale(high, low, given, R: tl.constexpr):
    """The scale and the zero point by the scheme's rule, and the scale's own code."""
    high, low = high.to(tl.float32, bitcast=True), low.to(tl.float32, bitcast=True)
    zero, code = tl.zeros_like(high), high
    if R.rule == "STATIC":
        scale = zero + given
    elif R.rule == "TWO_LEVEL":
        code = nearest_e4m3(at_least(tl.div_rn(high, R.divisor * given), 2.0**-9))
        scale = code * given
    elif R.rule == "RANGE":
        scale = at_least(tl.div_rn(high + low, R.highest - R.lowest), 2.0**-126)
        zero = nearest(R.lowest + tl.div_rn(low, scale), R.lowest, R.highest, R.mantissa, R.normal, False)
    else:
        scale = at_least(tl.div_rn(high * given, R.divisor), 2.0**-126)
        if R.rule == "POWER_UP":
            scale = power_above(scale)
        elif R.rule == "POWER_DOWN":
            scale = power_below(scale)
    return scale, zero, code


@triton.jit
def _store(out, values, scale, zero, columns, inside, start, width, R: tl.constexpr):
    if R.rule != "NONE":
        values = tl.div_rn(values, scale) + zero
        if R.emits != "e4m3" or R.ties_away:  # the conversion to E4M3 rounds and saturates by itself
            values = nearest(values, R.lowest, R.highest, R.mantissa, R.normal, R.ties_away)
        if R.emits == "wide":
            values = (values - zero) * scale
    if R.emits == "e2m1":
        low, high = tl.split(tl.reshape(to_e2m1(values), (values.numel // 2, 2)))
        places = start // 2 + tl.arange(0, values.numel // 2)
        tl.store(out + places, (low | (high << 4)).to(tl.uint8), places < width)
    else:
        stored = to_e4m3(values) if R.emits == "e4m3" else values.to(out.dtype.element_ty)
        tl.store(out + columns, stored, inside & (columns < width))


@triton.jit(do_not_specialize=["row_stride", "group_stride", "tokens", "experts", "repeats"])
def quantize(
    x, out, scales, zeros, input_scale, input_zero, smooth, permutation, ids,
    tokens, experts, repeats, inputs, width, groups, row_stride, group_stride,
    R: tl.constexpr, GROUPS: tl.constexpr, SIZE: tl.constexpr, CHUNKS: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    """A program takes GROUPS groups of one row, or CHUNKS times SIZE values that share a scale.

    With `ids`, row r is token `r // repeats` as expert `ids[r]` sees it. Rows past the last token become zeros.
    """
    await_inputs(OVERLAP)
    row = tl.program_id(0).to(tl.int64)
    expert = 0
    if ids is not None:
        expert = tl.load(ids + row).to(tl.int64)
        if (expert < 0) | (expert >= experts):
            return
    x += row // repeats * inputs
    out += row * width
    if smooth is not None:
        smooth += expert * inputs
    if permutation is not None:
        permutation += expert * inputs
    given = 1.0 if input_scale is None else tl.load(input_scale + expert)

    STEP: tl.constexpr = R.group if R.group > 0 else SIZE * CHUNKS
    group = tl.program_id(1) * GROUPS + tl.arange(0, GROUPS)[:, None]
    columns = group * STEP + tl.arange(0, SIZE)[None, :]
    inside = tl.arange(0, SIZE)[None, :] < STEP
    real = inside & (row // repeats < tokens)
    values = _transformed(x, smooth, permutation, columns, real & (columns < inputs), R.hadamard_steps)
    high, low = _extremes(values, R)
    for chunk in range(1, CHUNKS):
        later = columns + chunk * SIZE
        more = _extremes(_transformed(x, smooth, permutation, later, real & (later < inputs), R.hadamard_steps), R)
        high, low = tl.maximum(high, more[0]), tl.maximum(low, more[1])
    scale, zero, code = _scale(high, low, given, R)
    if input_zero is not None:
        zero += tl.load(input_zero + expert)

    start = tl.program_id(1) * GROUPS * STEP
    _store(out, values, scale, zero, columns, inside, start, width, R)
    for chunk in range(1, CHUNKS):
        later = columns + chunk * SIZE
        again = _transformed(x, smooth, permutation, later, real & (later < inputs), R.hadamard_steps)
        _store(out, again, scale, zero, later, inside, start + chunk * SIZE, width, R)

    if R.swizzled:
        if R.rule == "TWO_LEVEL":
            byte = to_e4m3(code).to(tl.uint8, bitcast=True)
        else:
            byte = (scale.to(tl.int32, bitcast=True) >> 23).to(tl.uint8)
        tl.store(scales + swizzled(row, group, groups), byte, group < groups)
    elif scales is not None:
        tl.store(scales + row * row_stride + group * group_stride, scale, group < groups)
        if zeros is not None:
            tl.store(zeros + row + group, zero, group < groups)
