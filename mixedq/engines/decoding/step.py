"""A compiled decoder layer, called with Transformers' arguments and cache."""

from collections.abc import Callable
from copy import copy
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from transformers.cache_utils import DynamicCache, DynamicLayer

from mixedq.backends.cpu.decoder import DecoderLayer, key_ranges
from mixedq.backends.proof import row_errors
from mixedq.engines.decoding.describing import describe
from mixedq.layers import QuantizedModule
from mixedq.layers.step import set_float_step

_OWN_OPTIONS = ("is_causal", "position_bias", "softcap")  # that change what Transformers' attention computes
_RESERVES = WeakKeyDictionary[Any, "_Reserve"]()  # not on the cache, which users copy and save


def _cache_name(options: dict[str, Any]) -> str:
    return "cache" if "cache" in options else "past_key_values"


class Step:
    def __init__(self, layer: Any, description: DecoderLayer, quantized: QuantizedModule) -> None:
        attention, norm = layer.self_attn, description.norms["first"]
        self.description, self.quantized, self.index = description, quantized, attention.layer_idx
        self.dtype, self.hidden = norm.dtype, len(norm)
        self.heads, self.size = description.heads.shared, description.head_size
        self.is_causal = attention.is_causal and attention.config._attn_implementation == "sdpa"  # without a mask
        self.bound: dict[bool, Callable[..., Tensor]] = {}

    @staticmethod
    def of(layer: Any) -> "Step | None":
        quantized = [module for module in layer.modules() if isinstance(module, QuantizedModule)]
        description = describe(layer) if len({module.float_activations for module in quantized}) == 1 else None
        return Step(layer, description, quantized[0]) if description else None

    def cache_layer(self, x: Tensor, options: dict[str, Any]) -> Any:
        """This layer's part of the cache, if the call is one that the step can take."""
        if (cache := options.get(_cache_name(options))) is None:
            held = DynamicLayer()
        elif type(cache) is DynamicCache and not cache.offloading and self.index < len(cache.layers):
            held = cache.layers[self.index]
        else:
            return None
        is_plain = type(held) is DynamicLayer and x.dim() == 3 and (x.dtype, x.shape[2]) == (self.dtype, self.hidden)
        return held if is_plain and self._fits(x, options, held) else None

    def run(self, x: Tensor, options: dict[str, Any], held: Any) -> Tensor | None:
        """None if the mask is not one that the step can take."""
        if (mode := self.quantized.uses_float_activations()) not in self.bound:
            self.bound[mode] = self.description.bind(mode)
        (batch, tokens, _), length, mask = x.shape, held.get_seq_length(), options.get("attention_mask")
        ranges = None
        if mask is not None and (ranges := key_ranges(mask.expand(batch, -1, -1, -1))) is None:
            return None
        reserve = _RESERVES.get(held)
        if reserve is None or tokens > 1 or not reserve.continues(held, length + tokens):
            reserve = _Reserve(held, x.new_empty(batch, self.heads, 0, self.size), tokens)
        out = self.bound[mode](x.contiguous(), *options["position_embeddings"], ranges, *reserve.buffers, length)
        reserve.hand_over(held, length + tokens)
        return out

    def error(self, layer: Any, x: Tensor, options: dict[str, Any], held: Any) -> float | None:
        """Of what the step adds to the tokens, by the layer's own code, on float activations and a copied cache."""
        if (cache := copy(options.get(_cache_name(options)))) is not None:
            cache.layers = [copy(other) for other in cache.layers]
        before = set_float_step(True)
        try:
            if (got := self.run(x, options, copy(held))) is None:
                return None
            want = type(layer).forward(layer, x, **options | {_cache_name(options): cache})
        finally:
            set_float_step(before)
        errors = row_errors(got.float() - x, want.float() - x)
        return float(errors.median() if self.description.routing else errors.max())  # a few tokens meet near ties

    def _fits(self, x: Tensor, options: dict[str, Any], held: Any) -> bool:
        (batch, tokens, _), length = x.shape, held.get_seq_length()
        if (mask := options.get("attention_mask")) is None:
            is_causal = tokens == 1 or (self.is_causal and not length)
        else:
            is_causal = self.is_causal and _has(mask, torch.bool, (1, batch), (1, tokens, length + tokens))
        if not is_causal or not options.keys().isdisjoint(_OWN_OPTIONS):
            return False
        rotary: Any = options.get("position_embeddings") or (None, None)
        cos, sin = rotary
        cached = (batch,), (self.heads, length, self.size)
        return (
            _has(cos, self.dtype, (1, batch), (tokens, self.size))
            and _has(sin, self.dtype, cos.shape[:1], (tokens, self.size))
            and cos.is_contiguous()
            and sin.is_contiguous()
            and (not length or (_has(held.keys, self.dtype, *cached) and _has(held.values, self.dtype, *cached)))
        )


def _has(tensor: Any, dtype: torch.dtype, batches: tuple[int, ...], rest: tuple[int, ...]) -> bool:
    if type(tensor) is not Tensor or not tensor.is_cpu or tensor.dtype != dtype:
        return False
    shape = tuple(tensor.shape)
    return shape[1:] == rest and shape[0] in batches


class _Reserve:
    """Room after a cache layer's keys and values, so that a token is appended without copying the rest."""

    def __init__(self, held: Any, empty: Tensor, tokens: int) -> None:
        if not (length := held.get_seq_length()):
            held.lazy_initialization(empty, empty)
        batch, heads, _, size = empty.shape
        room = length + (tokens if tokens > 1 else max(length // 4, 128))  # a prompt leaves its cache contiguous
        self.buffers, self.views = [empty.new_empty(batch, heads, room, size) for _ in range(2)], list[Tensor]()
        for buffer in self.buffers:  # saving a view writes its whole buffer, which must hold no stale memory
            buffer[:, :, length + tokens :] = 0
        if length:
            self.buffers[0][:, :, :length], self.buffers[1][:, :, :length] = held.keys, held.values

    def continues(self, held: Any, length: int) -> bool:
        """False once the cache was cropped, reordered or added to by other code."""
        is_ours = held.keys is self.views[0] and held.values is self.views[1]
        return is_ours and length <= self.buffers[0].shape[2]

    def hand_over(self, held: Any, length: int) -> None:
        held.keys, held.values = self.views = [buffer.narrow(2, 0, length) for buffer in self.buffers]
        _RESERVES[held] = self
