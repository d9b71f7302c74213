"""The compiled loop of a decoder layer. It reads the layer and the call from two records."""

from typing import Any

import numpy as np

from mixedq.backends.cpu import drivers
from mixedq.backends.cpu.jobs import each, integers, jitable, record, start
from mixedq.backends.cpu.native import call_c, free, view_as
from mixedq.backends.cpu.vectors import LANES

_ROLES = ("q", "k", "v", "o", "gate", "up", "down")
_Q, _K, _V, _O, _GATE, _UP, _DOWN = range(len(_ROLES))
LAYER = record(
    *(f"{role}_{field}" for role in _ROLES for field in ("plan", "weight", "bias", "is_prepared")),
    "pool", "hidden", "width", "heads", "shared_heads", "head_size", "itemsize", "step", "tile", "tile_bytes",
    "first_norm", "second_norm", "query_norm", "key_norm",
    "router", "experts", "choices", "renormalizes", "moe", "gates", "ups", "downs",
    "mix", "normalize", "add_to", "remember", "attend", "activate", "route",
)  # fmt: skip
CALL = record(
    "x", "out", "cos", "sin", "rotary_stride", "ranges", "keys", "values", "batch", "tokens", "length", "room"
)
_layer, _call, _floats, _bytes = map(view_as, (LAYER, CALL, np.dtype(np.float32), np.dtype(np.uint8)))


def run_layer(address: int, threads: int, arguments: int) -> int:
    layer, call = _layer(address), _call(arguments)
    rows, step, hidden_bytes = call.batch * call.tokens, layer.step, 4 * layer.hidden
    work_bytes = max(layer.tile_bytes, 4 * (max(call.length + call.tokens, layer.experts) + LANES))
    token_bytes = 0
    for role in range(_GATE if layer.router else _DOWN + 1):
        plan = drivers.plan_at(integers(address)[4 * role])
        work_bytes, token_bytes = max(work_bytes, plan.work_bytes), max(token_bytes, plan.token_bytes)
    row_bytes = 4 * layer.head_size * (layer.heads + 2 * layer.shared_heads)
    inner_bytes = max(row_bytes, 8 * layer.width, 8 * (layer.experts + 2 * layer.choices))
    scratch_bytes = drivers.scratch_bytes(step, token_bytes)
    job, token = start(layer.pool, threads, work_bytes, step * (hidden_bytes + inner_bytes) + scratch_bytes + 16 * rows)
    if not job:
        return 0
    scratch = token + step * hidden_bytes
    inner = scratch + scratch_bytes
    ranges, status = call.ranges or inner + step * inner_bytes, 1
    for row in range(0 if call.ranges else rows):
        integers(ranges)[2 * row], integers(ranges)[2 * row + 1] = 0, call.length + row % call.tokens + 1
    for first in range(0, rows, step):
        count, offset = min(step, rows - first), first * layer.hidden * layer.itemsize
        x, out, cost, tables = call.x + offset, call.out + offset, count * hidden_bytes, (job, scratch, count)

        each(job, layer.normalize, count, cost, (x, layer.first_norm, token))
        for role in range(_Q, _O):
            heads = 0 if role == _Q else layer.heads + (role - _K) * layer.shared_heads
            _linear(address, role, tables, token, hidden_bytes, inner + 4 * layer.head_size * heads, row_bytes)
        _attend(job, layer, call, first, count, inner, row_bytes, ranges)
        _linear(address, _O, tables, inner, row_bytes, token, hidden_bytes)
        each(job, layer.add_to, count, cost, (x, token, out))

        each(job, layer.normalize, count, cost, (out, layer.second_norm, token))
        if layer.router:
            ids, weights, scores = inner, inner + 8 * count * layer.choices, inner + 12 * count * layer.choices
            each(job, layer.route, count, cost * layer.experts // 4, (token, layer.router, layer.experts, scores))
            _choose(layer, count, _floats(scores), integers(ids), _floats(weights))
            stacks, routing = (layer.moe, layer.gates, layer.ups, layer.downs), (ids, weights, layer.choices)
            status &= call_c(layer.mix, (layer.pool, threads, *stacks, token, 0, count, *routing, token))
        else:
            for role in range(_GATE, _DOWN):
                half = inner + 4 * layer.width * (role - _GATE)
                _linear(address, role, tables, token, hidden_bytes, half, 8 * layer.width)
            each(job, layer.activate, count, 8 * count * layer.width, (inner, layer.width))
            _linear(address, _DOWN, tables, inner, 8 * layer.width, token, hidden_bytes)
        each(job, layer.add_to, count, cost, (out, token, out))
    free(job)
    return status


def read_mask(mask: int, rows: int, tokens: int, keys: int, ranges: int) -> int:
    for row in range(rows):
        seen, start, end = _bytes(mask + row * keys), 0, keys - tokens + row % tokens + 1
        while start < end and not seen[start]:
            start += 1
        stop = start
        while stop < end and seen[stop]:
            stop += 1
        for key in range(stop, keys):
            if seen[key]:
                return 0
        integers(ranges)[2 * row], integers(ranges)[2 * row + 1] = start, stop
    return 1


@jitable
def _attend(job: int, layer: Any, call: Any, first: int, count: int, inner: int, row_bytes: int, ranges: int) -> None:
    entry = layer.head_size * layer.itemsize
    stride = call.room * entry
    for sequence in range(first // call.tokens, (first + count - 1) // call.tokens + 1):
        row = max(first, sequence * call.tokens)
        tokens, token = min(first + count, (sequence + 1) * call.tokens) - row, row % call.tokens
        rows, rotary = inner + (row - first) * row_bytes, (sequence * call.rotary_stride + token) * entry
        offset, end = sequence * layer.shared_heads * stride, (call.length + token) * entry
        keys, values = call.keys + offset, call.values + offset
        sources = (rows, call.cos + rotary, call.sin + rotary, layer.query_norm, layer.key_norm)
        each(job, layer.remember, tokens, tokens * row_bytes, (*sources, keys + end, values + end, stride))
        items, cost = layer.heads * -(-tokens // layer.tile), 4 * layer.heads * tokens * (end + tokens * entry)
        each(job, layer.attend, items, cost, (rows, tokens, ranges + 16 * row, keys, values, stride))


@jitable
def _linear(address: int, role: int, tables: Any, x: int, x_stride: int, out: int, out_stride: int) -> None:
    (job, scratch, rows), own = tables, integers(address + 32 * role)
    drivers.dense(job, own[0], own[1], scratch, rows, (x, x_stride, 0), (out, out_stride, 0, own[2], 0), own[3])


@jitable
def _choose(layer: Any, tokens: int, scores: Any, ids: Any, weights: Any) -> None:
    for token in range(tokens):
        total, own, choices = 0.0, token * layer.experts, range(token * layer.choices, (token + 1) * layer.choices)
        for choice in choices:
            best = own
            for expert in range(own, own + layer.experts):
                if scores[expert] > scores[best]:
                    best = expert
            ids[choice], weights[choice] = best - own, scores[best]
            total += scores[best]
            scores[best] = -1.0
        if layer.renormalizes:
            for choice in choices:
                weights[choice] /= total
