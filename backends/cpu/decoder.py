"""A whole Llama-like decoder layer in one compiled call.

A token's weights stream through every cache, so each of the 60 small torch calls that a layer makes otherwise
starts cold. Together they take longer than the weights do. On prompts, torch's attention is the slow part.
"""

from collections.abc import Callable
from ctypes import CFUNCTYPE, c_char_p, c_int64
from dataclasses import dataclass
from functools import lru_cache
from struct import Struct

import numpy as np
import torch
from torch import Tensor

from mixedq.backends.cpu import attention, drivers, vectors
from mixedq.backends.cpu.decoder_loop import CALL, LAYER, read_mask, run_layer
from mixedq.backends.cpu.floats import DTYPES
from mixedq.backends.cpu.isa import host_isas
from mixedq.backends.cpu.layout import head_fields
from mixedq.backends.cpu.mixing import activate
from mixedq.backends.cpu.multiply import BATCH
from mixedq.backends.cpu.native import generated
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
_SIBLINGS = {"k": "q", "v": "k", "up": "gate"}  # the role before, which has the same input
_pack_call = Struct("q" * len(CALL.names or ())).pack
_RUN = CFUNCTYPE(c_int64, c_char_p, c_int64, c_char_p)  # takes its two records as bytes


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

    def is_consistent(self) -> bool:
        """Whether all sizes agree. Compiled code trusts them."""
        shapes = {
            role: (packed.problem.outputs, packed.problem.inputs) for role, (packed, _) in self.projections.items()
        }
        (queries, hidden), shared, size = shapes["q"], shapes["k"][0], self.head_size
        wanted = {"q": (queries, hidden), "k": (shared, hidden), "v": (shared, hidden), "o": (hidden, queries)}
        pairs: list[tuple[object, object]] = []
        pairs += [(norm.shape, (size if name in ("query", "key") else hidden,)) for name, norm in self.norms.items()]
        pairs += [(bias.shape, shapes[role][:1]) for role, (_, bias) in self.projections.items() if bias is not None]
        if routing := self.routing:
            bank = routing.experts.problem
            pairs += [(routing.router.shape, (bank.experts, hidden)), (routing.router.shape[1:], (bank.hidden,))]
        else:
            width = shapes["up"][0]
            wanted |= {"gate": (width, hidden), "up": (width, hidden), "down": (hidden, width)}
        divides = not (size % LANES or hidden % LANES or shared % size or queries % shared)
        can_choose = not routing or 0 < routing.choices <= len(routing.router)
        return divides and can_choose and shapes == wanted and all(got == want for got, want in pairs)

    def tiles(self, tokens: int) -> bool:
        """Whether attention takes this many tokens of a sequence together, and not one by one."""
        return 5 * tokens > host_isas()[0].panel

    def bind(self, float_activations: bool) -> Callable[..., Tensor]:
        """A function of contiguous tensors.

        They are the tokens [B, T, H]; cos and sin [B or 1, T, size]; `key_ranges`, or None for plain causal attention;
        and key and value buffers [B, heads, room, size], which hold `length` tokens and get the new ones.
        """
        run, fixed = _RUN(driver(run_layer).address), self._sizes() | self._weights() | self._functions()

        @lru_cache(8)
        def table(batch: int, tokens: int) -> bytes:
            fields = fixed | self._plans(float_activations, batch, tokens)
            return np.array([fields.get(name, 0) for name in LAYER.names or ()], np.int64).tobytes()

        def step(
            x: Tensor, cos: Tensor, sin: Tensor, ranges: Tensor | None, keys: Tensor, values: Tensor, length: int
        ) -> Tensor:
            (batch, tokens, _), out = x.shape, torch.empty_like(x)
            rotary = cos.data_ptr(), sin.data_ptr(), tokens * (cos.shape[0] > 1)
            cache = 0 if ranges is None else ranges.data_ptr(), keys.data_ptr(), values.data_ptr()
            call = _pack_call(x.data_ptr(), out.data_ptr(), *rotary, *cache, batch, tokens, length, keys.shape[2])
            if not run(table(batch, tokens), torch.get_num_threads(), call):
                raise MemoryError(f"No memory is left to run {batch * tokens} tokens.")
            return out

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


def key_ranges(mask: Tensor) -> Tensor | None:
    """Each token's first key and its last one's end, by a boolean mask [B, 1, T, keys] whose last keys are the tokens'.

    None if the mask has holes, or looks ahead.
    """
    (batch, _, tokens, keys), mask = mask.shape, mask.contiguous()
    ranges = mask.new_empty(batch * tokens, 2, dtype=torch.int64)
    return ranges if driver(read_mask).ctypes(mask.data_ptr(), len(ranges), tokens, keys, ranges.data_ptr()) else None


def float_projection(x: Tensor, matrix: Tensor) -> Tensor:
    """A few tokens times a contiguous float matrix of their type. torch's own reads at a third of memory's speed."""
    (rows, size), out, wide = matrix.shape, x.new_empty((*x.shape[:-1], len(matrix))), x.float().contiguous()
    kind, operands = Vector(host_isas()[0], x.dtype, size), (wide.data_ptr(), x.numel() // size, matrix.data_ptr())
    in_parallel(vectors.project, kind, -(-rows // ROWS), matrix.nbytes, 0, *operands, rows, out.data_ptr())
    return out
