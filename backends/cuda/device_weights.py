# mypy: ignore-errors
"""Triton: a tile of packed weights as an operand of the tensor cores."""

import triton
import triton.language as tl

from mixedq.backends.cuda.device_numbers import (
    await_inputs,
    fma_pairs,
    from_e2m1,
    from_e4m3,
    halves,
    mask_and_flip,
    nearest_e4m3,
    sixteenfold,
    swizzled,
    to_e4m3,
    twice,
)


@triton.jit
def group_table(table, expert, rows, groups, height, depth, F: tl.constexpr):
    """Scales or zero points, as stored, for rows and groups that broadcast against each other."""
    count = tl.cdiv(depth, F.group) if F.group > 0 else 1
    places = swizzled(rows, groups, count) if F.swizzled else groups * height + rows
    return tl.load(table + expert * count * height + places, rows < height)


@triton.jit
def step_groups(table, start, F: tl.constexpr, TILE_K: tl.constexpr):
    """[1, columns]: the groups of equal spans of one step.

    A group is listed several times if a row would otherwise have less than 8 bytes. Triton prefetches only loads that
    give every thread 4 bytes, and any other would stall each step.
    """
    LONGEST: tl.constexpr = TILE_K * table.dtype.element_ty.primitive_bitwidth // 64
    SPAN: tl.constexpr = min(F.group & -F.group, LONGEST)
    return ((start + tl.arange(0, TILE_K // SPAN) * SPAN) // F.group)[None, :]


@triton.jit
def scale_values(stored, F: tl.constexpr):
    if F.scale == "e4m3":
        values = from_e4m3(stored, F.has_fp8)
    elif F.scale == "e8m0":
        values = (stored.to(tl.int32) << 23).to(tl.float32, bitcast=True)
    else:
        values = stored
    return values.to(tl.float32)


@triton.jit
def row_factors(w, expert, rows, height, depth, F: tl.constexpr):
    """What multiplies each output's complete sum."""
    factors = tl.full(rows.shape, 1 / 16 if F.dot == "int8" and F.bits == 4 else 1.0, tl.float32)  # see sixteenfold
    if F.group == 0 and w.scales is not None:
        factors *= scale_values(group_table(w.scales, expert, rows, 0, height, depth, F), F)
    if w.row_scales is not None:
        factors *= tl.load(w.row_scales + expert * height + rows, rows < height)
    return factors


@triton.jit
def spread(values, WIDTH: tl.constexpr):
    """Repeat each column until there are WIDTH."""
    ROWS: tl.constexpr = values.shape[0]
    COLUMNS: tl.constexpr = values.shape[1]
    return tl.reshape(tl.broadcast_to(values[:, :, None], (ROWS, COLUMNS, WIDTH // COLUMNS)), (ROWS, WIDTH))


@triton.jit
def _shifts(words, COUNT: tl.constexpr, BITS: tl.constexpr):
    """Each word shifted down 0 to COUNT - 1 times, along new last axes.

    With a range in place of the joins, Triton decodes in the layout of the load, and then moves every float through
    shared memory. This way it loads the codes straight into the threads that multiply them.
    """
    if COUNT > 4:
        words = tl.join(words, words >> 4 * BITS)
    if COUNT > 2:
        words = tl.join(words, words >> 2 * BITS)
    if COUNT > 1:
        words = tl.join(words, words >> BITS)
    return words


@triton.jit
def _runs(words, F: tl.constexpr):
    """[rows, words] to [rows, runs] in the order of K, each run shifted down to the lowest bits. See layout.py."""
    ROWS: tl.constexpr = words.shape[0]
    WORDS: tl.constexpr = words.shape[1]
    RUNS: tl.constexpr = 32 // F.bits // F.run
    words = tl.permute(tl.reshape(words, (ROWS, WORDS // 16, 4, 4)), (0, 1, 3, 2))
    runs = tl.reshape(_shifts(words, RUNS, F.bits), (ROWS, WORDS // 4, 4, RUNS // F.hold, F.hold))
    return tl.reshape(tl.permute(runs, (0, 1, 3, 2, 4)), (ROWS, WORDS * RUNS))


@triton.jit
def _constant(BITS: tl.constexpr):
    """A 16-bit pattern in both halves of a word."""
    return tl.full((1, 1), BITS * 0x10001 - (BITS >> 15 << 32), tl.int32)


@triton.jit
def _pairs(words, scales, zeros, TYPE: tl.constexpr, F: tl.constexpr):
    """Codes to scaled 16-bit floats, two with each instruction."""
    BF16: tl.constexpr = TYPE.is_bf16()
    pairs = _runs(words, F)
    WIDTH: tl.constexpr = pairs.shape[1]
    SIGN: tl.constexpr = 1 << (F.bits - 1)
    one, nothing = _constant(0x3F80 if BF16 else 0x3C00), _constant(0x8000)
    if F.number == "int4" or F.number == "int8":
        # In the lowest bits of 128 or 1024, a code counts in ones. Its sign bit is worth as much again, negated.
        BASE: tl.constexpr = 0x4300 if BF16 else 0x6400
        if F.bits == 8 and BF16:
            offset = mask_and_flip(pairs, _constant(SIGN), _constant(0x8000 + BASE))
            pairs = fma_pairs(mask_and_flip(pairs, _constant(SIGN - 1), _constant(BASE)), one, offset, TYPE)
        else:
            pairs = mask_and_flip(pairs, _constant(2 * SIGN - 1), _constant(BASE + SIGN))
            pairs = fma_pairs(pairs, one, _constant(0x8000 + BASE + SIGN), TYPE)
    else:
        # In the lowest bits of the exponent, a code is its value over a power of two.
        MANTISSA: tl.constexpr = 7 if BF16 else 10
        BIAS: tl.constexpr = 127 if BF16 else 15
        magnitudes = (pairs & _constant(SIGN - 1)) << (MANTISSA - (1 if F.bits == 4 else 3))
        pairs = magnitudes | ((pairs << (16 - F.bits)) & _constant(0x8000))
        pairs = fma_pairs(pairs, _constant((2 * BIAS - (1 if F.bits == 4 else 7)) << MANTISSA), nothing, TYPE)
    if scales is not None:
        shift = nothing
        if zeros is not None:
            COLUMNS: tl.constexpr = max(zeros.shape[1], scales.shape[1])
            shift = spread(twice(-spread(zeros, COLUMNS) * spread(scales, COLUMNS), TYPE), WIDTH)
        pairs = fma_pairs(pairs, spread(twice(scales, TYPE), WIDTH), shift, TYPE)
    return tl.reshape(halves(pairs), (pairs.shape[0], 2 * WIDTH)).to(TYPE, bitcast=True)


@triton.jit
def _values(codes, F: tl.constexpr):
    """Codes of any kind to floats, one at a time."""
    if F.in_words:
        PER: tl.constexpr = 32 // F.bits
        fields = _shifts(codes, PER, F.bits) if F.run == 0 else _shifts(_runs(codes, F), F.run, 32 // F.run)
        codes = tl.reshape(fields, (codes.shape[0], codes.shape[1] * PER))
    if F.number == "int4":
        values = ((codes & 15) ^ 0x4B000008).to(tl.float32, bitcast=True) - 8388616.0
    elif F.number == "int8":
        values = codes.to(tl.int8)
    elif F.number == "e2m1":
        values = from_e2m1(codes)
    elif F.number == "e4m3":
        values = from_e4m3(codes.to(tl.uint8), F.has_fp8)
    else:
        values = codes
    return values


@triton.jit
def _load(codes, expert, rows, start, height, depth, PER: tl.constexpr, TILE_K: tl.constexpr):
    places = (expert * height + rows[:, None]) * (depth // PER) + (start // PER + tl.arange(0, TILE_K // PER))[None, :]
    return tl.load(codes + tl.multiple_of(places, (1, 16)), rows[:, None] < height)


@triton.jit
def weight_tile(w, expert, rows, start, height, depth, TYPE: tl.constexpr, F: tl.constexpr, TILE_K: tl.constexpr):
    """[rows, TILE_K] from input `start` on. Wide operands come with their group's scale."""
    if F.dot == "int8" and F.bits == 4:
        octets = _load(w.codes.to(tl.pointer_type(tl.int8)), expert, rows, start, height, depth, 2, TILE_K)
        tile = tl.reshape(sixteenfold(octets), (rows.shape[0], TILE_K // 128, 4, 4, 4, 2 // F.hold, F.hold))
        tile = tl.reshape(tl.permute(tile, (0, 1, 3, 5, 2, 6, 4)), (rows.shape[0], TILE_K))
    elif F.dot != "wide" and not F.reround:  # a cast of the tile, not the pointer, would send it through registers
        tile = _load(w.codes.to(tl.pointer_type(TYPE)), expert, rows, start, height, depth, 1, TILE_K)
    else:
        codes = _load(w.codes, expert, rows, start, height, depth, 32 // F.bits if F.in_words else 1, TILE_K)
        tile = _scaled(w, codes, expert, rows, start, height, depth, TYPE, F, TILE_K)
    return tile


@triton.jit
def _scaled(w, codes, expert, rows, start, height, depth, TYPE: tl.constexpr, F: tl.constexpr, TILE_K: tl.constexpr):
    IN_PAIRS: tl.constexpr = F.in_pairs and TYPE.primitive_bitwidth == 16
    if F.group == 0:
        tile = _pairs(codes, None, None, TYPE, F) if IN_PAIRS else _values(codes, F).to(TYPE)
    else:
        groups = step_groups(w.scales, start, F, TILE_K)
        scales = scale_values(group_table(w.scales, expert, rows[:, None], groups, height, depth, F), F)
        if w.zeros is not None:
            groups_of_zeros = step_groups(w.zeros, start, F, TILE_K)
            zeros = group_table(w.zeros, expert, rows[:, None], groups_of_zeros, height, depth, F).to(tl.float32)
        if IN_PAIRS:
            tile = _pairs(codes, scales, None if w.zeros is None else zeros, TYPE, F)
        else:
            values = _values(codes, F).to(tl.float32)
            if w.zeros is not None:
                values -= spread(zeros, TILE_K)
            values *= spread(scales, TILE_K)
            if F.reround and F.dot == "wide":
                values = nearest_e4m3(values)
            tile = to_e4m3(values) if F.dot == "e4m3" else values.to(TYPE)
    return tile


@triton.jit
def expand(w, out, first, count, height, depth, F: tl.constexpr, TILE_N: tl.constexpr, OVERLAP: tl.constexpr):
    """Write `count` rows as a plain matrix, for a library's GEMM. Wide rows come with all their scales."""
    await_inputs(OVERLAP)
    TYPE: tl.constexpr = out.dtype.element_ty
    local = tl.program_id(1) * TILE_N + tl.arange(0, TILE_N)
    start, expert = tl.program_id(0) * 128, tl.zeros((), tl.int64)
    tile = weight_tile(w, expert, first + local, start, height, depth, TYPE, F, 128)
    if F.dot == "wide":
        tile = (tile.to(tl.float32) * row_factors(w, expert, first + local, height, depth, F)[:, None]).to(TYPE)
    places = local.to(tl.int64)[:, None] * depth + (start + tl.arange(0, 128))[None, :]
    tl.store(out + places, tile, local[:, None] < count)
