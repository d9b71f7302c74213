"""One token through a whole Llama-like decoder layer in one compiled call.

A token's weights stream through every cache, so each of the 60 small torch calls that a layer makes otherwise
starts cold. Together they take longer than the weights do.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from mixedq.backends.cpu import attention, drivers
from mixedq.backends.cpu.attention import LANES, ROWS, Vector
from mixedq.backends.cpu.isa import host_isas
from mixedq.backends.cpu.jobs import each, integers, jitable, record, start
from mixedq.backends.cpu.mixing import activate
from mixedq.backends.cpu.native import call, call_c, free, generated, view_as
from mixedq.backends.cpu.runners import address_of, driver, experts_plans, linear_plans, stack_addresses, thread_pool
from mixedq.backends.packed import PackedExperts, PackedLinear
from mixedq.schemes import Gating

Projection = tuple[PackedLinear, Tensor | None]  # with its float32 bias
_ROLES = ("q", "k", "v", "o", "gate", "up", "down")
_Q, _K, _V, _O, _GATE, _UP, _DOWN = range(len(_ROLES))
_LAYER = record(
    *(f"{role}_{field}" for role in _ROLES for field in ("plan", "weight", "bias")),
    "pool", "hidden", "width", "heads", "shared_heads", "head_size", "itemsize",
    "first_norm", "second_norm", "query_norm", "key_norm",
    "router", "experts", "choices", "renormalizes", "moe", "gates", "ups", "downs",
    "linear", "mix", "normalize", "normalize_head", "add_to", "rotate", "keep", "attend", "activate", "route",
)  # fmt: skip
_layer, _floats = view_as(_LAYER), view_as(np.dtype(np.float32))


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

    def bind(self, float_activations: bool) -> Callable[..., Tensor]:
        """A function of the token, cos, sin, key and value buffers [1, heads, room, size], and the tokens in those."""
        fields = self._sizes() | self._weights(float_activations) | self._functions()
        table = np.array([fields.get(name, 0) for name in _LAYER.names or ()], np.int64)
        run, address = driver(_step).ctypes, table.ctypes.data

        def step(x: Tensor, cos: Tensor, sin: Tensor, keys: Tensor, values: Tensor, length: int) -> Tensor:
            out = torch.empty_like(x)
            cache = keys.data_ptr(), values.data_ptr(), keys.shape[2], length
            inputs = x.data_ptr(), cos.data_ptr(), sin.data_ptr()
            if not run(address, torch.get_num_threads(), *inputs, *cache, out.data_ptr()):
                raise MemoryError("No memory is left to decode a token.")
            return out

        step.owns = table, self  # type: ignore[attr-defined]
        return step

    def _sizes(self) -> dict[str, int]:
        outputs = {role: packed.problem.outputs for role, (packed, _) in self.projections.items()}
        sizes = {"hidden": outputs["o"], "width": outputs.get("up", 0), "head_size": self.head_size}
        sizes |= {"heads": outputs["q"] // self.head_size, "shared_heads": outputs["k"] // self.head_size}
        return sizes | {"itemsize": self.norms["first"].itemsize}

    def _weights(self, float_activations: bool) -> dict[str, int]:
        fields = {f"{name}_norm": weight.data_ptr() for name, weight in self.norms.items()}
        for role, (packed, bias) in self.projections.items():
            fields[f"{role}_plan"] = linear_plans(packed.kernel.layout(packed.problem))(0, float_activations, 1)
            fields[f"{role}_weight"] = address_of(packed.tensors["panels"])
            fields[f"{role}_bias"] = 0 if bias is None else bias.data_ptr()
        if routing := self.routing:
            bank = routing.experts
            plans = experts_plans(bank.problem, bank.kernel.layouts(bank.problem))
            fields |= dict(zip(("gates", "ups", "downs"), stack_addresses(bank.tensors), strict=True))
            fields |= {"moe": plans(0, float_activations, routing.choices), "router": routing.router.data_ptr()}
            fields |= {"experts": len(routing.router), "choices": routing.choices, "renormalizes": routing.renormalizes}
        return fields

    def _functions(self) -> dict[str, int]:
        isa, weight = self.projections["q"][0].kernel.isa, self.norms["first"]
        token, head = Vector(isa, weight.dtype, len(weight)), Vector(isa, weight.dtype, self.head_size)
        functions = {
            "pool": thread_pool(),
            "linear": driver(drivers.linear).address,
            "normalize": generated(attention.normalize, (token, token._replace(constant=self.epsilon))),
            "add_to": generated(attention.add_to, token._replace(constant=self.residual_scale)),
            "rotate": generated(attention.rotate, head),
            "keep": generated(attention.keep, head),
            "attend": generated(attention.attend, head._replace(constant=self.attention_scale)),
        }
        if "query" in self.norms:
            kinds = head.wide, head._replace(constant=self.epsilon)
            functions["normalize_head"] = generated(attention.normalize, kinds)
        if self.routing:
            return functions | {"mix": driver(drivers.experts).address, "route": generated(attention.route, token)}
        return functions | {"activate": generated(activate, (isa, Gating(), True))}


def float_projection(x: Tensor, matrix: Tensor) -> Tensor:
    """One token times a contiguous float matrix of its type. torch's own reads at a third of memory's speed."""
    (rows, size), out = matrix.shape, x.new_empty((*x.shape[:-1], len(matrix)))
    function = generated(attention.project, Vector(host_isas()[0], x.dtype, size))
    tensors = x.data_ptr(), matrix.data_ptr(), out.data_ptr()
    if not driver(_project).ctypes(thread_pool(), torch.get_num_threads(), function, rows, size, *tensors):
        raise MemoryError("No memory is left to decode a token.")
    return out


def _project(pool: int, threads: int, function: int, rows: int, size: int, x: int, matrix: int, out: int) -> int:
    job, _ = start(pool, threads, 4 * size, 0)
    if job:
        each(job, function, -(-rows // ROWS), 2 * rows * size, (x, matrix, rows, out))
        free(job)
    return 1 if job else 0


def _step(
    address: int, threads: int, x: int, cos: int, sin: int, keys: int, values: int, room: int, length: int, out: int
) -> int:
    layer = _layer(address)
    heads, shared, head_bytes = layer.heads, layer.shared_heads, 4 * layer.head_size
    inner_bytes = max(
        (heads + 2 * shared) * head_bytes, 8 * layer.width, 4 * (layer.experts + LANES) + 12 * layer.choices
    )
    job, token = start(layer.pool, threads, 4 * (length + 1 + LANES), 4 * layer.hidden * 2 + inner_bytes)
    if not job:
        return 0
    update, inner = token + 4 * layer.hidden, token + 8 * layer.hidden
    key, value = inner + heads * head_bytes, inner + (heads + shared) * head_bytes

    call(layer.normalize, (x, layer.first_norm, token))
    done = _linear(address, threads, _Q, token, inner)
    done &= _linear(address, threads, _K, token, key) & _linear(address, threads, _V, token, value)
    for head in range(heads + shared):
        place = inner + head * head_bytes
        if layer.query_norm:
            call(layer.normalize_head, (place, layer.query_norm if head < heads else layer.key_norm, place))
        call(layer.rotate, (place, cos, sin))
    entry = layer.head_size * layer.itemsize
    for head in range(shared):
        call(layer.keep, (key + head * head_bytes, keys + (head * room + length) * entry))
        call(layer.keep, (value + head * head_bytes, values + (head * room + length) * entry))
    each(
        job,
        layer.attend,
        heads,
        4 * heads * length * entry,
        (inner, keys, values, room * entry, heads // shared, length + 1),
    )
    done &= _linear(address, threads, _O, inner, update)
    call(layer.add_to, (x, update, out))

    call(layer.normalize, (out, layer.second_norm, token))
    if layer.router:
        ids, weights, scores = inner, inner + 8 * layer.choices, inner + 12 * layer.choices
        call(layer.route, (token, layer.router, layer.experts, scores))
        _choose(layer, _floats(scores), integers(ids), _floats(weights))
        stacks = (layer.moe, layer.gates, layer.ups, layer.downs)
        done &= call_c(layer.mix, (layer.pool, threads, *stacks, token, 0, 1, ids, weights, layer.choices, update))
    else:
        done &= _linear(address, threads, _GATE, token, inner)
        done &= _linear(address, threads, _UP, token, inner + 4 * layer.width)
        each(job, layer.activate, 1, 0, (inner, layer.width))
        done &= _linear(address, threads, _DOWN, inner, update)
    call(layer.add_to, (out, update, out))
    free(job)
    return done


@jitable
def _linear(address: int, threads: int, role: int, x: int, out: int) -> int:
    layer, own = _layer(address), integers(address + 24 * role)
    return call_c(layer.linear, (layer.pool, threads, own[0], own[1], x, 0, 1, own[2], 0, out))


@jitable
def _choose(layer: Any, scores: Any, ids: Any, weights: Any) -> None:
    total = 0.0
    for choice in range(layer.choices):
        best = 0
        for expert in range(layer.experts):
            if scores[expert] > scores[best]:
                best = expert
        ids[choice], weights[choice] = best, scores[best]
        total += scores[best]
        scores[best] = -1.0
    for choice in range(layer.choices if layer.renormalizes else 0):
        weights[choice] /= total
