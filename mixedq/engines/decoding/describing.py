"""Reading a Transformers decoder layer into the CPU backend's description of one."""

from typing import Any

import torch
from torch import nn

from mixedq.backends.cpu.decoder import DecoderLayer, Routing
from mixedq.backends.cpu.kernels import VectorExperts, VectorLinear
from mixedq.layers import QuantizedExperts, QuantizedLinear

_OWN_PACKAGES = ("torch", "transformers", "kernels", "mixedq")  # Transformers wraps some methods in `kernels`


def describe(layer: Any) -> DecoderLayer | None:
    """The layer as the CPU backend takes it, or None if any of it is not as the family's code builds it."""
    if any("forward" in vars(module) for module in list(layer.modules())[1:]) or any(map(_is_patched, layer.modules())):
        return None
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
    if len({norm.variance_epsilon for norm in norms.values()}) > 1:
        return None
    routing = None
    if experts and router:
        routing = Routing(router.weight.data, experts.parts[0], router.top_k, getattr(router, "norm_topk_prob", True))
    description = DecoderLayer(
        {role: (linear.parts[0], linear.bias) for role, linear in linears.items()},
        {name: norm.weight.data for name, norm in norms.items()},
        norms["first"].variance_epsilon,
        attention.head_dim,
        attention.scaling,
        getattr(layer, "residual_multiplier", 1.0),
        routing,
    )
    return description if description.is_consistent() else None


def _is_patched(module: nn.Module) -> bool:
    home = getattr(type(module).forward, "__globals__", {}).get("__name__", "")
    return home.partition(".")[0] not in _OWN_PACKAGES


def _is_plain(module: Any, kind: type, kernel: type) -> bool:
    """Whole, and in one part on a vector kernel."""
    if type(module) is not kind or module.split.ranks > 1:  # type: ignore[attr-defined]
        return False
    return [type(part.kernel) for part in module.parts] == [kernel]  # type: ignore[attr-defined]
