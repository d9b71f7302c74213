# mypy: ignore-errors
"""Triton: one GEMM for all schemes, dense or grouped by expert, and the sum that ends a split or routed one.

The weights are the left operand. Only that one can reach Hopper's tensor cores from registers, where it is decoded,
and the tokens then lie along the dimension that may be as short as 16.
"""

import triton
import triton.language as tl

from mixedq.backends.cuda.device_numbers import await_inputs
from mixedq.backends.cuda.device_weights import group_table, row_factors, scale_values, spread, step_groups, weight_tile


@triton.jit
def _slots(order, ids, tile, slot_count, T: tl.constexpr):
    """A tile's slots, and which of them exist. They are read anew for each use, to free registers in between."""
    slots = tile * T.m + tl.arange(0, T.m)
    if ids is None:
        live = slots < slot_count
    else:
        slots = tl.where(tl.arange(0, T.m) == 0, tile, -1) if order is None else tl.load(order + slots, volatile=True)
        live = slots >= 0
    return slots, live


@triton.jit
def _spans(tile, SPAN: tl.constexpr):
    """A tile whole, or as its two halves along K."""
    if tile.shape[1] == SPAN:
        spans = (tile,)
    else:
        spans = tl.split(tl.permute(tl.reshape(tile, (tile.shape[0], 2, SPAN)), (0, 2, 1)))
    return spans


@triton.jit
def _product(x, w, expert, rows, place, height, depth, steps, F: tl.constexpr, T: tl.constexpr):
    """float32 [rows, slots]: this program's share of the inputs, scaled. The first share has the constant terms."""
    TYPE: tl.constexpr = x.data.dtype.element_ty
    slots, live = _slots(*place, T)
    tokens = (slots // x.repeats).to(tl.int64)
    first = tl.program_id(1) * steps
    SPAN: tl.constexpr = F.span if F.span > 0 else T.k
    columns = tl.arange(0, SPAN)
    inputs = x.data + tokens[:, None] * x.width + columns[None, :]
    if F.token_groups:  # repeated, like a step's groups, until every thread has one to prefetch
        copies = tl.zeros((1, max(2 * rows.shape[0] // slots.shape[0], 1)), tl.int32)
        token_scales = x.scales + tokens[:, None] * (depth // SPAN) + copies
    sums = tl.zeros((rows.shape[0], slots.shape[0]), tl.int32 if F.dot == "int8" and F.span == 0 else tl.float32)
    leading = (rows < height) & (tl.program_id(1) == 0)
    if x.zeros is not None:  # taken off first, while registers are free
        zeros = tl.load(x.zeros + tokens, live).to(tl.int32) * (16 if F.bits == 4 else 1)
        sums -= tl.load(w.sums + expert * height + rows, leading, 0)[:, None] * zeros[None, :]
    last = tl.minimum(first + steps, depth // T.k)
    tl.assume(last > first)
    for step in tl.range(first, last, num_stages=T.stages):  # said here, it also prefetches the scales of sums
        spans = _spans(weight_tile(w, expert, rows, step * T.k, height, depth, TYPE, F, T.k), SPAN)
        for index in tl.static_range(T.k // SPAN):
            left, start = spans[index], step * T.k + index * SPAN
            right = tl.trans(tl.load(inputs + start, live[:, None] & (columns < x.width - start)[None, :], 0.0))
            if F.span > 0:
                groups = step_groups(w.scales, start, F, SPAN)
                of_rows = scale_values(group_table(w.scales, expert, rows[:, None], groups, height, depth, F), F)
                scaled = tl.dot(left, right).to(tl.float32) * spread(of_rows, slots.shape[0])
                if F.token_groups:
                    of_tokens = tl.load(token_scales + step * (T.k // SPAN) + index, live[:, None])
                    scaled *= tl.trans(spread(of_tokens, rows.shape[0]))
                sums += scaled
            elif TYPE.is_fp32():
                sums = tl.dot(left, right, sums, input_precision="tf32x3")
            else:
                sums = tl.dot(left, right, sums, out_dtype=sums.dtype)
    slots, live = _slots(*place, T)
    tokens = slots // x.repeats
    y = sums.to(tl.float32) * row_factors(w, expert, rows, height, depth, F)[:, None]
    if x.scales is not None and not F.token_groups:
        y *= tl.load(x.scales + tokens * x.stride, live)[None, :]
    return y + tl.load(w.bias + expert * height + rows, leading & (rows < w.biases), 0.0).to(tl.float32)[:, None]


@triton.jit
def _activation(x, GATING: tl.constexpr):
    if GATING.function == "silu":
        y = x * tl.sigmoid(x)
    elif GATING.function == "gelu":
        y = 0.5 * x * (1 + tl.erf(x * 0.7071067811865476))
    elif GATING.function == "gelu_tanh":
        y = x * tl.sigmoid(1.5957691216057308 * (x + 0.044715 * x * x * x))
    else:
        y = tl.where(x < 0, 0.0, x)
        if GATING.function == "relu2":
            y *= y
    return y


@triton.jit(do_not_specialize=["slot_count", "slot_tiles", "experts", "steps"])
def gemm(
    x, w, gate_x, gate_w, out, order, ids, mixing, slot_count, slot_tiles, experts, height, depth, steps,
    F: tl.constexpr, GATE_F: tl.constexpr, GATING: tl.constexpr,
    T: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    """Fill out[slot, split, :height]. A slot is a token, or with `ids` one choice of one token.

    `order` lists the slots in tiles of one expert each. Without it, each routed slot is a tile of its own.
    """
    await_inputs(OVERLAP)
    # Programs that run together cover a band of 8 tiles of slots, and so share their operands in L2.
    per_band = 8 * tl.cdiv(height, T.n)
    band, within = tl.program_id(0) // per_band * 8, tl.program_id(0) % per_band
    breadth = tl.minimum(slot_tiles - band, 8)
    tile = band + within % breadth
    rows = within // breadth * T.n + tl.arange(0, T.n)
    place, expert = (order, ids, tile, slot_count), tl.zeros((), tl.int64)
    if ids is not None:
        leader = tile if order is None else tl.load(order + tile * T.m)
        expert = tl.load(ids + leader, leader >= 0, -1).to(tl.int64)
        if (expert < 0) | (expert >= experts):
            return

    if GATE_F is not None:
        gate = _product(gate_x, gate_w, expert, rows, place, height, depth, steps, GATE_F, T)
        if GATING.limit is not None:
            gate = tl.minimum(gate, GATING.limit)
        gate = (_activation(gate * GATING.alpha, GATING) * (1 / GATING.alpha)).to(out.dtype.element_ty)
    y = _product(x, w, expert, rows, place, height, depth, steps, F, T)
    if GATE_F is not None:
        if GATING.limit is not None:
            y = tl.clamp(y, -GATING.limit, GATING.limit)
        y = gate.to(tl.float32) * (y + GATING.beta)
    elif GATING is not None:
        y = _activation(y, GATING)
    slots, live = _slots(*place, T)
    if mixing is not None:
        y *= tl.load(mixing + slots, live).to(tl.float32)[None, :]
    places = (slots.to(tl.int64) * tl.num_programs(1) + tl.program_id(1))[None, :] * height + rows[:, None]
    tl.store(out + places, y.to(out.dtype.element_ty), live[None, :] & (rows < height)[:, None])


@triton.jit(do_not_specialize=["experts"])
def total(parts, out, ids, experts, outputs, PARTS: tl.constexpr, SIZE: tl.constexpr, OVERLAP: tl.constexpr):
    """Sum [tokens, PARTS, outputs] over the middle, in a fixed order. Choices of no expert were never written."""
    await_inputs(OVERLAP)
    token = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * SIZE + tl.arange(0, SIZE)
    sums = tl.zeros((SIZE,), tl.float32)
    for part in tl.static_range(PARTS):
        slot, wanted = token * PARTS + part, columns < outputs
        if ids is not None:
            expert = tl.load(ids + slot)
            wanted &= (expert >= 0) & (expert < experts)
        sums += tl.load(parts + slot * outputs + columns, wanted, 0.0).to(tl.float32)
    tl.store(out + token * outputs + columns, sums.to(out.dtype.element_ty), columns < outputs)


@triton.jit(do_not_specialize=["slot_count", "length"])
def route(ids, order, slot_count, length, TILE_M: tl.constexpr, SIZE: tl.constexpr, OVERLAP: tl.constexpr):
    """Program e lists expert e's slots in `order`, and fills up with -1.

    It starts at tile `e + earlier slots // TILE_M`, which leaves room for all before it without asking them.
    """
    await_inputs(OVERLAP)
    expert, lanes = tl.program_id(0), tl.arange(0, SIZE)
    counts = tl.zeros((SIZE,), tl.int32)
    for start in range(0, slot_count, SIZE):
        chosen = tl.load(ids + start + lanes, start + lanes < slot_count, -1)
        counts += ((chosen >= 0) & (chosen < expert)).to(tl.int32)
    earlier = tl.sum(counts)
    first, own = (expert + earlier // TILE_M) * TILE_M, 0
    for start in range(0, slot_count, SIZE):
        mine = tl.load(ids + start + lanes, start + lanes < slot_count, -1) == expert
        tl.store(order + first + own + tl.cumsum(mine.to(tl.int32), 0) - 1, start + lanes, mine)
        own += tl.sum(mine.to(tl.int32))
    end = tl.where(expert == tl.num_programs(0) - 1, length, (expert + 1 + (earlier + own) // TILE_M) * TILE_M)
    for start in range(first + own, end, SIZE):
        tl.store(order + start + lanes, -1, start + lanes < end)
