"""The compiled loops of a linear layer and of experts.

Both multiply rows by weights. For each row, `sources` has the addresses of its input and its weight; for each
weight in use, `segments` has its address, its first row and the number of its rows.
"""

from typing import Any

from mixedq.backends.cpu.jobs import each, integers, jitable, record, start
from mixedq.backends.cpu.layout import LINE
from mixedq.backends.cpu.native import free, view_as
from mixedq.backends.cpu.plan import PLAN

PASS = 1152  # the most tokens that are prepared at once
EXPERTS = record("gate", "up", "down", "experts", "hidden", "width", "activate", "combine")
plan_at, _layer = view_as(PLAN), view_as(EXPERTS)


def linear(
    pool: int,
    threads: int,
    plan: int,
    weight: int,
    x: int,
    dtype: int,
    tokens: int,
    bias: int,
    bias_dtype: int,
    out: int,
) -> int:
    sizes, itemsize = plan_at(plan), 2 if dtype else 4
    step = -(-tokens // -(-tokens // PASS))
    job, scratch = start(pool, threads, sizes.work_bytes, scratch_bytes(step, sizes.token_bytes))
    if not job:
        return 0
    x_stride, stride = sizes.inputs * itemsize, sizes.outputs * itemsize
    for first in range(0, tokens, step):
        target = (out + first * stride, stride, dtype, bias, bias_dtype)
        dense(job, plan, weight, scratch, min(step, tokens - first), (x + first * x_stride, x_stride, dtype), target, 0)
    free(job)
    return 1


@jitable
def scratch_bytes(rows: int, token_bytes: int) -> int:
    """The memory that `dense` needs, in whole lines."""
    return rows * token_bytes + _table_bytes(rows)


@jitable
def dense(
    job: int, plan: int, weight: int, scratch: int, rows: int, source: Any, target: Any, is_prepared: int
) -> None:
    """`source` is the inputs' address, stride and type. A sibling's call may have prepared them already."""
    segments, prepared = scratch + 16 * rows, scratch + _table_bytes(rows)
    for row in range(rows):
        integers(scratch)[2 * row] = source[0] + row * source[1]
    _segment(scratch, segments, weight, 0, rows)
    _project(job, plan, (scratch, segments, prepared), 1, rows, source[2], target, is_prepared)


def most_routed(experts: int) -> int:
    """The tokens to route at once. This bounds the memory, and leaves each expert many."""
    return max(PASS // 2, 8 * experts)


def experts(
    pool: int,
    threads: int,
    layer: int,
    gates: int,
    ups: int,
    downs: int,
    x: int,
    dtype: int,
    tokens: int,
    ids: int,
    weights: int,
    choices: int,
    out: int,
) -> int:
    """`gates` is 0 if there is no gate, or if `ups` holds both. Ids are int64 and weights float32. `out` may be `x`."""
    moe = _layer(layer)
    gate, up, down = plan_at(moe.gate), plan_at(moe.up), plan_at(moe.down)
    most, token_bytes = tokens * choices, max(gate.token_bytes, up.token_bytes, down.token_bytes)
    inner_bytes, outer_bytes = 8 * moe.width, 4 * moe.hidden
    needed = most * (token_bytes + inner_bytes + outer_bytes + 56) + 8 * moe.experts
    job, prepared = start(pool, threads, max(gate.work_bytes, up.work_bytes, down.work_bytes), needed)
    if not job:
        return 0
    outer = prepared + most * token_bytes
    inner = outer + most * outer_bytes
    sources = inner + most * inner_bytes
    tables, places = (sources, sources + most * 16, prepared), sources + most * 40
    pairs, ends = integers(places + most * 8), integers(places + most * 16)
    rows = _sort(integers(ids), most, moe.experts, integers(places), pairs, ends)

    for row in range(rows):
        integers(sources)[2 * row] = x + pairs[row] // choices * moe.hidden * (2 if dtype else 4)
    if gates:
        used = _assign(tables, gate, gates, ends, moe.experts)
        _project(job, moe.gate, tables, used, rows, dtype, (inner, inner_bytes, 0, 0, 0), 0)
    used = _assign(tables, up, ups, ends, moe.experts)
    _project(job, moe.up, tables, used, rows, dtype, (inner + (4 * moe.width if gates else 0), inner_bytes, 0, 0, 0), 0)
    each(job, moe.activate, rows, rows * inner_bytes * 4, (inner, moe.width))
    for row in range(rows):
        integers(sources)[2 * row] = inner + row * inner_bytes
    _assign(tables, down, downs, ends, moe.experts)
    _project(job, moe.down, tables, used, rows, 0, (outer, outer_bytes, 0, 0, 0), 0)
    each(job, moe.combine, tokens, rows * outer_bytes, (outer, places, weights, choices, moe.hidden, out, dtype))
    free(job)
    return 1


@jitable
def _table_bytes(rows: int) -> int:
    return (16 * rows // LINE + 2) * LINE


@jitable
def _sort(chosen: Any, count: int, experts: int, places: Any, pairs: Any, ends: Any) -> int:
    """Give each valid (token, choice) pair a row, in the order of the experts. Return how many there are."""
    for expert in range(experts):
        ends[expert] = 0
    for pair in range(count):
        if 0 <= chosen[pair] < experts:
            ends[chosen[pair]] += 1
    rows = 0
    for expert in range(experts):
        ends[expert], rows = rows, rows + ends[expert]
    for pair in range(count):
        expert, places[pair] = chosen[pair], -1
        if 0 <= expert < experts:
            places[pair], pairs[ends[expert]] = ends[expert], pair
            ends[expert] += 1
    return rows


@jitable
def _assign(tables: Any, plan: Any, stack: int, ends: Any, experts: int) -> int:
    """Point the sorted rows at their experts' weights in a stack. Return how many experts are in use."""
    used = first = 0
    for expert in range(experts):
        if ends[expert] > first:
            weight = stack + expert * (plan.head_bytes + plan.panels * plan.panel_bytes)
            _segment(tables[0], tables[1] + 24 * used, weight, first, ends[expert])
            used, first = used + 1, ends[expert]
    return used


@jitable
def _segment(sources: int, address: int, weight: int, first: int, stop: int) -> None:
    segment = integers(address)
    segment[0], segment[1], segment[2] = weight, first, stop - first
    for row in range(first, stop):
        integers(sources)[2 * row + 1] = weight


@jitable
def _project(job: int, plan: int, tables: Any, used: int, rows: int, dtype: int, target: Any, is_prepared: int) -> None:
    """`target` is the outputs' address, stride and type, and the bias's address and type."""
    (sources, segments, prepared), sizes = tables, plan_at(plan)
    if not is_prepared:
        each(job, sizes.prepare, rows, rows * sizes.inputs * 8, (plan, sources, dtype, prepared))
    cost = (used + rows // 4) * sizes.panels * sizes.panel_bytes
    each(job, sizes.multiply, used * sizes.panels, cost, (plan, segments, prepared, *target))
