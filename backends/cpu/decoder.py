"""A whole Llama-like decoder layer in one compiled call.

A token's weights stream through every cache, so each of the 60 small torch calls that a layer makes otherwise
starts cold. Together they take longer than the weights do. On prompts, torch's attention is the slow part.
"""

from collections.abc import Callable
from ctypes import CFUNCTYPE, c_char_p, c_int64
from dataclasses import dataclass
from functools import lru_cache
from struct import Struct
from typing import Any

import numpy as np
import torch
from torch import Tensor

from mixedq.backends.cpu import attention, drivers, vectors
from mixedq.backends.cpu.floats import DTYPES
from mixedq.backends.cpu.isa import host_isas
from mixedq.backends.cpu.jobs import each, integers, jitable, record, start
from mixedq.backends.cpu.layout import head_fields
from mixedq.backends.cpu.mixing import activate
from mixedq.backends.cpu.multiply import BATCH
from mixedq.backends.cpu.native import call_c, free, generated, view_as
from mixedq.backends.cpu.runners import (
    address_of,
    driver,
    experts_plans,
    in_parallel,
    linear_plans,
    stack_addresses,
    thread_pool,
)
from mixedq.backends.cpu.vectors import LANES, ROWS, Vector
from mixedq.backends.packed import PackedExperts, PackedLinear
from mixedq.schemes import Gating

Projection = tuple[PackedLinear, Tensor | None]  # with its float32 bias
_ROLES = ("q", "k", "v", "o", "gate", "up", "down")
_Q, _K, _V, _O, _GATE, _UP, _DOWN = range(len(_ROLES))
_SIBLINGS = {"k": "q", "v": "k", "up": "gate"}  # the role before, which has the same input
_LAYER = record(
    *(f"{role}_{field}" for role in _ROLES for field in ("plan", "weight", "bias", "is_prepared")),
    "pool", "hidden", "width", "heads", "shared_heads", "head_size", "itemsize", "step", "tile", "tile_bytes",
    "first_norm", "second_norm", "query_norm", "key_norm",
    "router", "experts", "choices", "renormalizes", "moe", "gates", "ups", "downs",
    "mix", "normalize", "add_to", "remember", "attend", "activate", "route",
)  # fmt: skip
_CALL = record("x", "out", "cos", "sin", "rotary_stride", "mask", "keys", "values", "batch", "tokens", "length", "room")
_layer, _call, _floats, _bytes = map(view_as, (_LAYER, _CALL, np.dtype(np.float32), np.dtype(np.uint8)))
_pack_call = Struct("q" * len(_CALL.names or ())).pack
_RUN = CFUNCTYPE(c_int64, c_char_p, c_int64, c_char_p)  # takes its two records as bytes
_DONE, _DECLINED = 1, 2  # and 0 is for no memory


@dataclass(frozen=True)
class Routing:
    """A softmax over all experts, of which the largest `choices` are used."""

    router: Tensor
    experts: PackedExperts
    choices: int
    renormalizes: bool


@dataclass(frozen=True)
class DecoderLayer:
    """Norm, attention with rotary embeddings, norm, and a SiLU-gated MLP or experts. Floats share one type."""

    projections: dict[str, Projection]  # q, k, v and o; and gate, up and down unless there is routing
    norms: dict[str, Tensor]  # first and second; and query and key, for each head, if the model has them
    epsilon: float
    head_size: int
    attention_scale: float
    residual_scale: float
    routing: Routing | None

    @property
    def heads(self) -> attention.Heads:
        queries, shared = (self.projections[role][0].problem.outputs // self.head_size for role in "qk")
        kind = Vector(host_isas()[0], self.norms["first"].dtype, self.head_size, self.attention_scale)
        return attention.Heads(kind, queries, shared, self.epsilon if "query" in self.norms else None)

    def tiles(self, tokens: int) -> bool:
        """Whether attention takes this many tokens of a sequence together, and not one by one."""
        return 5 * tokens > host_isas()[0].panel

    def bind(self, float_activations: bool) -> Callable[..., Tensor | None]:
        """A function of contiguous tensors, which gives None for a mask that it cannot take.

        They are the tokens [B, T, H]; cos and sin [B or 1, T, size]; a boolean mask [B, 1, T, length + T] or None;
        and key and value buffers [B, heads, room, size], which hold `length` tokens and get the new ones.
        """
        run, fixed = _RUN(driver(_run).address), self._sizes() | self._weights() | self._functions()

        @lru_cache(8)
        def table(batch: int, tokens: int) -> bytes:
            fields = fixed | self._plans(float_activations, batch, tokens)
            return np.array([fields.get(name, 0) for name in _LAYER.names or ()], np.int64).tobytes()

        def step(
            x: Tensor, cos: Tensor, sin: Tensor, mask: Tensor | None, keys: Tensor, values: Tensor, length: int
        ) -> Tensor | None:
            (batch, tokens, _), out = x.shape, torch.empty_like(x)
            rotary = cos.data_ptr(), sin.data_ptr(), tokens * (cos.shape[0] > 1)
            cache = 0 if mask is None else mask.data_ptr(), keys.data_ptr(), values.data_ptr()
            call = _pack_call(x.data_ptr(), out.data_ptr(), *rotary, *cache, batch, tokens, length, keys.shape[2])
            if not (status := run(table(batch, tokens), torch.get_num_threads(), call)):
                raise MemoryError(f"No memory is left to run {batch * tokens} tokens.")
            return out if status == _DONE else None

        return step

    def _sizes(self) -> dict[str, int]:
        outputs = {role: packed.problem.outputs for role, (packed, _) in self.projections.items()}
        sizes = {"hidden": outputs["o"], "width": outputs.get("up", 0), "head_size": self.head_size}
        sizes |= {"heads": self.heads.queries, "shared_heads": self.heads.shared}
        return sizes | {"itemsize": self.norms["first"].itemsize, "tile_bytes": self.heads.tile_bytes}

    def _weights(self) -> dict[str, int]:
        fields = {f"{name}_norm": weight.data_ptr() for name, weight in self.norms.items()}
        schemes = {role: (packed.problem.scheme, packed.kernel.isa) for role, (packed, _) in self.projections.items()}
        for role, (packed, bias) in self.projections.items():
            fields[f"{role}_weight"] = address_of(packed.tensors["panels"])
            fields[f"{role}_bias"] = 0 if bias is None else bias.data_ptr()
            is_alike = role in _SIBLINGS and schemes[role] == schemes[_SIBLINGS[role]]
            fields[f"{role}_is_prepared"] = is_alike and not head_fields(packed.problem.scheme)
        if routing := self.routing:
            fields |= dict(zip(("gates", "ups", "downs"), stack_addresses(routing.experts.tensors), strict=True))
            fields |= {"router": routing.router.data_ptr(), "experts": len(routing.router)}
            fields |= {"choices": routing.choices, "renormalizes": routing.renormalizes}
        return fields

    def _functions(self) -> dict[str, int]:
        isa, weight = host_isas()[0], self.norms["first"]
        token = Vector(isa, weight.dtype, len(weight))
        functions = {
            "pool": thread_pool(),
            "normalize": generated(vectors.normalize, token._replace(constant=self.epsilon)),
            "add_to": generated(vectors.add_to, token._replace(constant=self.residual_scale)),
            "remember": generated(attention.remember, self.heads),
        }
        if self.routing:
            return functions | {"mix": driver(drivers.experts).address, "route": generated(vectors.route, token)}
        return functions | {"activate": generated(activate, (isa, Gating(), True))}

    def _plans(self, float_activations: bool, batch: int, tokens: int) -> dict[str, int]:
        """What depends on the number of tokens. They pass through the layer `step` at a time."""
        dtype, rows = DTYPES.index(self.norms["first"].dtype), batch * tokens
        step = -(-rows // -(-rows // (drivers.most_routed(len(self.routing.router)) if self.routing else BATCH)))
        attend, tile = (
            (attention.attend_tile, host_isas()[0].panel) if self.tiles(tokens) else (attention.attend_one, 1)
        )
        fields = {"step": step, "tile": tile, "attend": generated(attend, self.heads)}
        for role, (packed, _) in self.projections.items():
            fields[f"{role}_plan"] = linear_plans(packed.kernel.layout(packed.problem))(dtype, float_activations, step)
        if routing := self.routing:
            plans = experts_plans(routing.experts.problem, routing.experts.kernel.layouts(routing.experts.problem))
            fields["moe"] = plans(dtype, float_activations, step * routing.choices)
        return fields


def float_projection(x: Tensor, matrix: Tensor) -> Tensor:
    """A few tokens times a contiguous float matrix of their type. torch's own reads at a third of memory's speed."""
    (rows, size), out, wide = matrix.shape, x.new_empty((*x.shape[:-1], len(matrix))), x.float().contiguous()
    kind, operands = Vector(host_isas()[0], x.dtype, size), (wide.data_ptr(), x.numel() // size, matrix.data_ptr())
    in_parallel(vectors.project, kind, -(-rows // ROWS), matrix.nbytes, 0, *operands, rows, out.data_ptr())
    return out


def _run(address: int, threads: int, arguments: int) -> int:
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
    ranges = inner + step * inner_bytes
    status = _DONE if _read_mask(call, integers(ranges)) else _DECLINED
    for first in range(0, rows if status == _DONE else 0, step):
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


@jitable
def _read_mask(call: Any, ranges: Any) -> bool:
    """Note each token's first key and its last one's end. False if a mask has holes, or looks ahead."""
    keys = call.length + call.tokens
    for row in range(call.batch * call.tokens):
        start = 0
        stop = end = call.length + row % call.tokens + 1
        if call.mask:
            seen = _bytes(call.mask + row * keys)
            while start < end and not seen[start]:
                start += 1
            stop = start
            while stop < end and seen[stop]:
                stop += 1
            for key in range(stop, keys):
                if seen[key]:
                    return False
        ranges[2 * row], ranges[2 * row + 1] = start, stop
    return True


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
