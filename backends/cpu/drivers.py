"""The compiled loops that share a layer's work among threads. All addresses are integers.

A call is a few phases, each a list of equal items. Every thread starts on its own run of items, which keeps
its reads sequential, and then helps with the others' runs.
"""

from typing import Any

import numpy as np
from numba.extending import register_jitable

from mixedq.backends.cpu.layout import LINE
from mixedq.backends.cpu.native import call, call_c, free, malloc, take_ticket, view_as
from mixedq.backends.cpu.plan import PLAN

PASS = 1152  # the most tokens that are prepared at once
PREPARE, MULTIPLY, ACTIVATE, COMBINE = range(4)
_WORTH_THREADS = 2**17  # bytes of work; waking the threads costs about as much

POOL = np.dtype([(name, np.int64) for name in ("parallel", "worker")])
EXPERTS = np.dtype(
    [(name, np.int64) for name in ("gate", "up", "down", "experts", "hidden", "width", "activate", "combine")]
)
_JOB = np.dtype(
    [
        (name, np.int64)
        for name in (
            "pool", "threads", "running", "joined", "counters", "work", "work_bytes", "phase", "items",
            "plan", "prepared", "bias", "bias_dtype",
            "segments",  # for each weight in use: its address, its first row, and its rows
            "sources",  # for each row: the address of its input and of its weight
            "dtype", "out", "stride", "out_dtype",
            "function", "rows", "places", "weights", "choices", "size",
        )
    ]
)  # fmt: skip
_JOB_BYTES = _JOB.itemsize
_job, _plan, _pool, _layer, _integers = map(view_as, (_JOB, PLAN, POOL, EXPERTS, np.dtype(np.int64)))
_jit = register_jitable(_nrt=False, error_model="numpy")


def worker(address: int) -> int:
    job = _job(address)
    thread = take_ticket(address + 24)  # `joined`
    work = job.work + thread * job.work_bytes
    for turn in range(job.running):
        run = (thread + turn) % job.running
        start, stop = run * job.items // job.running, (run + 1) * job.items // job.running
        for _ in range(start, stop):
            item = start + take_ticket(job.counters + run * LINE)
            if item >= stop:
                break
            _do(job, item, work)
    return 1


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
    sizes = _plan(plan)
    step = -(-tokens // -(-tokens // PASS))
    memory, rest = _start(pool, threads, sizes.work_bytes, step * (sizes.token_bytes + 16) + 24)
    if not memory:
        return 0
    job, itemsize = _job(memory), _itemsize(dtype)
    job.prepared, job.bias, job.bias_dtype = rest, bias, bias_dtype
    job.sources = rest + step * sizes.token_bytes
    job.segments = job.sources + step * 16
    sources, segment = _integers(job.sources), _integers(job.segments)
    for first in range(0, tokens, step):
        rows = min(step, tokens - first)
        for row in range(rows):
            sources[2 * row], sources[2 * row + 1] = x + (first + row) * sizes.inputs * itemsize, weight
        segment[0], segment[1], segment[2] = weight, 0, rows
        stride = sizes.outputs * itemsize
        _project(memory, plan, 1, rows, dtype, out + first * stride, stride, dtype)
    free(memory)
    return 1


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
    """`gates` is 0 if there is no gate, or if `ups` holds both. Ids are int64 and weights float32."""
    moe = _layer(layer)
    gate, up, down = _plan(moe.gate), _plan(moe.up), _plan(moe.down)
    most, token_bytes = tokens * choices, max(gate.token_bytes, up.token_bytes, down.token_bytes)
    inner_bytes, outer_bytes = 8 * moe.width, 4 * moe.hidden
    needed = most * (token_bytes + inner_bytes + outer_bytes + 56) + 8 * moe.experts
    memory, rest = _start(pool, threads, max(gate.work_bytes, up.work_bytes, down.work_bytes), needed)
    if not memory:
        return 0
    job = _job(memory)
    job.prepared, job.bias, job.bias_dtype = rest, 0, 0
    outer = rest + most * token_bytes
    inner = outer + most * outer_bytes
    job.sources = inner + most * inner_bytes
    job.segments, job.places = job.sources + most * 16, job.sources + most * 40
    chosen, places = _integers(ids), _integers(job.places)
    pairs, ends = _integers(job.places + most * 8), _integers(job.places + most * 16)
    rows = _sort(chosen, most, moe.experts, places, pairs, ends)

    sources, stride = _integers(job.sources), moe.hidden * _itemsize(dtype)
    for row in range(rows):
        sources[2 * row] = x + pairs[row] // choices * stride
    if gates:
        _project(memory, moe.gate, _assign(job, gate, gates, ends, moe.experts), rows, dtype, inner, inner_bytes, 0)
    half = inner + (4 * moe.width if gates else 0)
    _project(memory, moe.up, _assign(job, up, ups, ends, moe.experts), rows, dtype, half, inner_bytes, 0)
    job.function, job.rows, job.stride, job.size = moe.activate, inner, inner_bytes, moe.width
    _run(memory, ACTIVATE, rows, rows * inner_bytes * 4)
    for row in range(rows):
        sources[2 * row] = inner + row * inner_bytes
    _project(memory, moe.down, _assign(job, down, downs, ends, moe.experts), rows, 0, outer, outer_bytes, 0)
    job.function, job.rows, job.size, job.weights, job.choices = moe.combine, outer, moe.hidden, weights, choices
    job.out, job.stride, job.out_dtype = out, stride, dtype
    _run(memory, COMBINE, tokens, rows * outer_bytes)
    free(memory)
    return 1


@_jit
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


@_jit
def _assign(job: Any, plan: Any, stack: int, ends: Any, experts: int) -> int:
    """Point the sorted rows at their experts' weights in a stack. Return how many experts are in use."""
    sources, segments = _integers(job.sources), _integers(job.segments)
    used = start = 0
    for expert in range(experts):
        stop = ends[expert]
        if stop > start:
            weight = stack + expert * (plan.head_bytes + plan.panels * plan.panel_bytes)
            segments[3 * used], segments[3 * used + 1], segments[3 * used + 2] = weight, start, stop - start
            for row in range(start, stop):
                sources[2 * row + 1] = weight
            used, start = used + 1, stop
    return used


@_jit
def _project(
    memory: int, plan: int, segments: int, rows: int, dtype: int, out: int, stride: int, out_dtype: int
) -> None:
    job, sizes = _job(memory), _plan(plan)
    job.plan, job.dtype, job.out, job.stride, job.out_dtype = plan, dtype, out, stride, out_dtype
    _run(memory, PREPARE, rows, rows * sizes.inputs * 8)
    _run(memory, MULTIPLY, segments * sizes.panels, (segments + rows // 4) * sizes.panels * sizes.panel_bytes)


@_jit
def _do(job: Any, item: int, work: int) -> None:
    plan = _plan(job.plan)
    if job.phase == PREPARE:
        source = _integers(job.sources + 16 * item)
        call(plan.prepare, (job.plan, source[1], source[0], job.dtype, job.prepared + item * plan.token_bytes, work))
    elif job.phase == MULTIPLY:
        segment, panel = _integers(job.segments + 24 * (item // plan.panels)), item % plan.panels
        column, rows = panel * plan.panel_width, job.prepared + segment[1] * plan.token_bytes
        weights = segment[0] + plan.head_bytes + panel * plan.panel_bytes
        out = job.out + segment[1] * job.stride + column * _itemsize(job.out_dtype)
        bias = job.bias + column * _itemsize(job.bias_dtype) if job.bias else 0
        target = (out, job.stride, job.out_dtype, plan.outputs - column)
        call(plan.multiply, (job.plan, weights, rows, segment[2], *target, bias, job.bias_dtype, work))
    elif job.phase == ACTIVATE:
        call(job.function, (job.rows + item * job.stride, job.size))
    else:
        routing = (job.places + 8 * item * job.choices, job.weights + 4 * item * job.choices, job.choices)
        call(job.function, (job.rows, *routing, job.size, job.out + item * job.stride, job.out_dtype))


@_jit
def _start(pool: int, threads: int, work_bytes: int, more: int) -> tuple[int, int]:
    """Allocate a job, its threads' counters and memory, and `more` bytes. Return the job, or 0, and those."""
    memory = malloc(_JOB_BYTES + LINE + threads * (LINE + work_bytes) + more)
    if not memory:
        return 0, 0
    job = _job(memory)
    job.pool, job.threads, job.work_bytes = pool, threads, work_bytes
    job.counters = (memory + _JOB_BYTES + LINE) // LINE * LINE
    job.work = job.counters + threads * LINE
    return memory, job.work + threads * work_bytes


@_jit
def _run(memory: int, phase: int, items: int, cost: int) -> None:
    job = _job(memory)
    pool = _pool(job.pool)
    job.phase, job.items, job.joined = phase, items, 0
    job.running = job.threads if pool.parallel and items > 1 and cost >= _WORTH_THREADS else 1
    for run in range(job.running):
        _integers(job.counters + run * LINE)[0] = 0
    if job.running > 1:
        call_c(pool.parallel, (pool.worker, memory, job.running, 0))
    else:
        call_c(pool.worker, (memory,))


@_jit
def _itemsize(dtype: int) -> int:
    return 2 if dtype else 4
