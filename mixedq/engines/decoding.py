"""Whole decoder layers of Transformers models in one compiled call on a CPU. Any other call runs the model's code."""

from collections.abc import Callable, Iterator
from copy import copy
from functools import partial
from itertools import chain
from operator import is_not
from typing import Any
from weakref import ref

import torch
from torch import Tensor, nn
from torch.nn.modules import module as torch_modules

from mixedq.backends.base import disabled_kernels, logger
from mixedq.backends.cpu.kernels import VectorExperts, VectorLinear
from mixedq.layers import QuantizedExperts, QuantizedLinear, QuantizedModule
from mixedq.layers.step import set_float_step

NAME = "decoder"  # for MIXEDQ_DISABLE_KERNELS
_FAMILIES = ("Llama", "Mistral", "Mixtral", "Qwen2", "Qwen3", "Qwen3Moe", "Granite", "GraniteMoe")
_LAYERS = {f"{family}DecoderLayer" for family in _FAMILIES}
_DTYPES = (torch.float32, torch.bfloat16, torch.float16)
_TOLERANCE = 0.05  # of a layer's change to its input; the model's own code rounds to 16 bits a dozen times
_FEW_TOKENS = 4  # beyond these, torch's float product is as fast
_OWN_OPTIONS = ("is_causal", "position_bias", "softcap")  # that change what Transformers' attention computes


def speed_up_decoding(model: nn.Module) -> None:
    """Give known decoder layers, and a float output head, a compiled path."""
    packed = (part for module in model.modules() if isinstance(module, QuantizedModule) for part in module.parts)
    if NAME in disabled_kernels() or not any(isinstance(part.kernel, VectorLinear | VectorExperts) for part in packed):
        return
    proven: set[object] = set()
    for module in model.modules():
        kind = type(module)
        if kind.__name__ in _LAYERS and kind.__module__.startswith("transformers.models."):
            vars(module).setdefault("forward", _LayerForward(module, proven))
    head = model.get_output_embeddings() if hasattr(model, "get_output_embeddings") else None  # type: ignore[operator]
    if type(head) is nn.Linear:
        vars(head).setdefault("forward", _HeadForward(head, proven))


def _is_plain_input(x: Any) -> bool:
    watched = torch.compiler.is_compiling() or torch.is_grad_enabled() or torch.jit.is_tracing()
    if watched or type(x) is not Tensor or torch.is_autocast_enabled("cpu"):
        return False
    return x.is_cpu and x.dtype in _DTYPES and x.numel() > 0


class _Forward:
    """Stands in for one module's `forward`. A strong reference back would keep a deleted model's memory."""

    def __init__(self, module: nn.Module, proven: set[object]) -> None:
        self.module: Callable[[], Any] = ref(module)
        # A pass speaks for the model's other layers. A failure does not: it may be a near tie between experts.
        self.proven, self.failed = proven, set[object]()

    def __reduce__(self) -> tuple[type, tuple[Any, ...]]:
        return type(self), (self.module(), set())

    def passes(self, kind: object, error: Callable[[], float | None]) -> bool:
        """The first-use check. `error` compares the compiled result with the model's own, if it can."""
        if kind not in self.proven and kind not in self.failed:
            try:
                if (found := error()) is None:
                    return False
                failure = None if found <= _TOLERANCE else "it gave another result"
            except Exception as raised:  # compilers raise anything
                failure = repr(raised)
            if failure:
                logger.info("mixedq: a %s runs its own code: %s.", type(self.module()).__name__, failure)
            (self.failed if failure else self.proven).add(kind)
        return kind in self.proven and kind not in self.failed


class _HeadForward(_Forward):
    def __call__(self, input: Tensor) -> Tensor:
        weight, bias, own = self.module().weight, self.module().bias, nn.functional.linear
        if _is_plain_input(input) and bias is None and type(weight) is nn.Parameter and weight.is_contiguous():
            from mixedq.backends.cpu.decoder import LANES, float_projection

            fits = weight.is_cpu and (weight.dtype, weight.shape[1]) == (input.dtype, input.shape[-1])
            if fits and input.numel() <= _FEW_TOKENS * input.shape[-1] and not input.shape[-1] % LANES:
                compiled = partial(float_projection, input, weight)
                if self.passes(input.dtype, lambda: float(_errors(compiled(), own(input, weight)).max())):
                    return compiled()
        return own(input.contiguous(), weight, bias)  # on a batch's last tokens, torch would copy the weight for each


class _LayerForward(_Forward):
    bound: "_Bound | None" = None

    def __call__(self, hidden_states: Tensor, *arguments: Any, **options: Any) -> Tensor:
        x, layer = hidden_states, self.module()
        if _is_plain_input(x) and not arguments:
            if (bound := self.bound) is None or bound.is_stale(layer):
                self.bound = bound = _Bound(layer)
            if (held := bound.cache_layer(x, options)) is not None:
                kind = x.dtype, bound.description.routing is None, bound.description.tiles(x.shape[1])
                is_proven = self.passes(kind, partial(_compare, layer, bound, x, options, held))
                if is_proven and (out := bound.run(x, options, held)) is not None:
                    return out
        elif self.bound and not x.is_cpu:
            self.bound = None  # the model has moved, and its CPU weights can go
        return type(layer).forward(layer, x, *arguments, **options)


def _compare(layer: Any, bound: "_Bound", x: Tensor, options: dict[str, Any], held: Any) -> float | None:
    """The error in what the step adds to the tokens, on float activations and on copies of the cache."""
    if (cache := copy(options.get(_cache_name(options)))) is not None:
        cache.layers = [copy(other) for other in cache.layers]
    before = set_float_step(True)
    try:
        if (got := bound.run(x, options, copy(held))) is None:
            return None
        want = type(layer).forward(layer, x, **options | {_cache_name(options): cache})
    finally:
        set_float_step(before)
    errors = _errors(got.float() - x, want.float() - x)
    return float(errors.median() if bound.description.routing else errors.max())  # a few tokens meet near ties


def _errors(got: Tensor, want: Tensor) -> Tensor:
    """Each token's relative error."""
    return (got.float() - want).norm(dim=-1) / want.float().norm(dim=-1).clamp_min(1e-30)


def _is_idle(hook: Any) -> bool:
    """Transformers leaves its recorders of outputs on a model for good. Hidden states are taken outside a layer."""
    if getattr(hook, "__module__", None) != "transformers.utils.output_capturing":
        return False
    return all("hidden_states" in key for key in hook.__globals__["_active_collector"].get() or ())


class _Bound:
    """A layer's compiled step. It holds addresses, so it watches everything that could replace a tensor."""

    def __init__(self, layer: Any) -> None:
        from transformers.cache_utils import DynamicCache, DynamicLayer

        inner = list(layer.modules())[1:]
        hooks = [torch_modules._global_forward_hooks, torch_modules._global_forward_pre_hooks]
        hooks += [table for module in inner for table in (module._forward_hooks, module._forward_pre_hooks)]
        tables = [
            table
            for module in (layer, *inner)
            for table in (module._modules, module._parameters, module._buffers)
            if table
        ]
        self.hooks, self.contents = hooks, [table.values() for table in tables]
        self.inner, self.tensors = inner, [*layer.parameters(), *layer.buffers()]
        self.held, self.state = list(self._watched()), self._state(layer)
        self.quantized = [module for module in inner if isinstance(module, QuantizedModule)]
        self.index, self.cache_types = getattr(layer.self_attn, "layer_idx", 0), (DynamicCache, DynamicLayer)
        self.steps: dict[bool, Callable[..., Tensor | None]] = {}
        self.description: Any = None if any("forward" in vars(module) for module in inner) else _describe(layer)
        if self.description:
            self.shared_heads = self.description.heads.shared
            self.masks_itself = layer.self_attn.is_causal and layer.self_attn.config._attn_implementation == "sdpa"

    def is_stale(self, layer: Any) -> bool:
        return self._state(layer) != self.state or any(map(is_not, self._watched(), self.held))

    def cache_layer(self, x: Tensor, options: dict[str, Any]) -> Any:
        """This layer's part of the cache, if the call is one that the step can take."""
        if self.description is None or not all(
            _is_idle(hook) for table in self.hooks if table for hook in table.values()
        ):
            return None
        if (cache := options.get(_cache_name(options))) is None:
            held = self.cache_types[1]()
        elif type(cache) is self.cache_types[0] and not cache.offloading and self.index < len(cache.layers):
            held = cache.layers[self.index]
        else:
            return None
        same_mode = len({module.float_activations for module in self.quantized}) == 1
        return held if same_mode and type(held) is self.cache_types[1] and self._fits(x, options, held) else None

    def run(self, x: Tensor, options: dict[str, Any], held: Any) -> Tensor | None:
        if (mode := self.quantized[0].uses_float_activations()) not in self.steps:
            self.steps[mode] = self.description.bind(mode)
        (batch, tokens, _), length, mask = x.shape, held.get_seq_length(), options.get("attention_mask")
        reserve = vars(held).get("_mixedq_reserve")
        if reserve is None or not reserve.continues(held, length + tokens):
            reserve = _Reserve(held, x.new_empty(batch, self.shared_heads, 0, self.description.head_size), tokens)
        mask = None if mask is None else mask.expand(batch, -1, -1, -1).contiguous()
        out = self.steps[mode](x.contiguous(), *options["position_embeddings"], mask, *reserve.buffers, length)
        if out is not None:
            held.keys, held.values = reserve.views = [
                buffer.narrow(2, 0, length + tokens) for buffer in reserve.buffers
            ]
            held._mixedq_reserve = reserve
        return out

    def _fits(self, x: Tensor, options: dict[str, Any], held: Any) -> bool:
        norm, size = self.description.norms["first"], self.description.head_size
        if x.dim() != 3 or (x.dtype, x.shape[2]) != (norm.dtype, norm.shape[0]):
            return False
        (batch, tokens, _), length = x.shape, held.get_seq_length()

        def has(tensor: Any, dtype: torch.dtype, batches: tuple[int, ...], *shape: int) -> bool:
            is_plain = type(tensor) is Tensor and tensor.is_cpu and tensor.dtype == dtype
            return is_plain and tensor.shape[1:] == shape and tensor.shape[0] in batches

        if (mask := options.get("attention_mask")) is None:
            is_causal = tokens == 1 or (self.masks_itself and not length)
        else:
            is_causal = self.masks_itself and has(mask, torch.bool, (1, batch), 1, tokens, length + tokens)
        rotary, cached = options.get("position_embeddings") or (), (held.keys, held.values) if length else ()
        return (
            is_causal
            and all(options.get(name) is None for name in _OWN_OPTIONS)
            and len(rotary) == 2
            and all(has(t, x.dtype, (1, batch), tokens, size) and t.is_contiguous() for t in rotary)
            and rotary[0].shape == rotary[1].shape
            and all(has(t, x.dtype, (batch,), self.shared_heads, length, size) for t in cached)
        )

    def _watched(self) -> Iterator[object]:
        """Attributes are read anew, because quantizing a layer again replaces its whole dictionary."""
        return chain(*self.contents, *(vars(m).values() for m in self.inner), [self.inner])  # the last marks the end

    def _state(self, layer: Any) -> list[object]:
        config = getattr(layer.self_attn, "config", None)
        settings = layer.training, vars(layer).get("residual_multiplier"), getattr(config, "_attn_implementation", None)
        return [settings, *map(Tensor.data_ptr, self.tensors)]


class _Reserve:
    """Room after a cache layer's keys and values, so that a token is appended without copying the rest."""

    def __init__(self, held: Any, empty: Tensor, tokens: int) -> None:
        if not (length := held.get_seq_length()):
            held.lazy_initialization(empty, empty)
        batch, heads, _, size = empty.shape
        room = length + tokens + max((length + tokens) // 4, 128)
        self.buffers, self.views = [empty.new_empty(batch, heads, room, size) for _ in range(2)], list[Tensor]()
        if length:
            self.buffers[0][:, :, :length], self.buffers[1][:, :, :length] = held.keys, held.values

    def continues(self, held: Any, length: int) -> bool:
        """False once the cache was cropped or reordered, or a copy of it has moved on."""
        is_ours = held.keys is self.views[0] and held.values is self.views[1]
        return is_ours and length <= self.buffers[0].shape[2]


def _cache_name(options: dict[str, Any]) -> str:
    return "cache" if "cache" in options else "past_key_values"


def _describe(layer: Any) -> Any:
    """The layer as the CPU backend takes it, or None if any of it is not as the family's code builds it."""
    from mixedq.backends.cpu.decoder import LANES, DecoderLayer, Routing

    if any(type(child).__module__ != type(layer).__module__ for child in layer.children()):
        return None
    attention, mlp = layer.self_attn, getattr(layer, "mlp", None) or layer.block_sparse_moe
    experts = getattr(mlp, "experts", None)
    linears = {role: getattr(attention, f"{role}_proj") for role in "qkvo"}
    linears |= {} if experts else {role: getattr(mlp, f"{role}_proj") for role in ("gate", "up", "down")}
    norms = {"first": layer.input_layernorm, "second": layer.post_attention_layernorm}
    norms |= {"query": attention.q_norm, "key": attention.k_norm} if hasattr(attention, "q_norm") else {}
    router = getattr(mlp, "gate", None) or mlp.router if experts else None
    own_code = all(
        type(part).__module__ == type(layer).__module__ for part in (attention, mlp, router or mlp, *norms.values())
    )
    if layer.training or not own_code or attention.config._attn_implementation not in ("sdpa", "eager"):
        return None
    if not experts and type(mlp.act_fn).__name__ not in ("SiLU", "SiLUActivation"):
        return None
    if not all(_is_plain(linear, QuantizedLinear, VectorLinear) for linear in linears.values()):
        return None
    if experts and not (_is_plain(experts, QuantizedExperts, VectorExperts) and experts.slots is None):
        return None
    floats = list(layer.parameters())
    if not all(
        type(p) is nn.Parameter and p.is_cpu and p.is_contiguous() and p.dtype == floats[0].dtype for p in floats
    ):
        return None
    biases = [linear.bias for linear in linears.values() if linear.bias is not None]
    if not all(bias.dtype == torch.float32 and bias.is_cpu and bias.is_contiguous() for bias in biases):
        return None
    if attention.head_dim % LANES or len(norms["first"].weight) % LANES:
        return None
    routing = None
    if experts and router:
        routing = Routing(router.weight.data, experts.parts[0], router.top_k, getattr(router, "norm_topk_prob", True))
    return DecoderLayer(
        {role: (linear.parts[0], linear.bias) for role, linear in linears.items()},
        {name: norm.weight.data for name, norm in norms.items()},
        norms["first"].variance_epsilon,
        attention.head_dim,
        attention.scaling,
        getattr(layer, "residual_multiplier", 1.0),
        routing,
    )


def _is_plain(module: Any, kind: type, kernel: type) -> bool:
    """Whole, and in one part on a vector kernel."""
    if type(module) is not kind or module.split.ranks > 1:  # type: ignore[attr-defined]
        return False
    return [type(part.kernel) for part in module.parts] == [kernel]  # type: ignore[attr-defined]
