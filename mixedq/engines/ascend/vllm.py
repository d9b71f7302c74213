"""The config class under vllm-ascend, which runs on an older vLLM and replaces its layers."""

from collections.abc import Callable
from functools import cache
from inspect import signature
from typing import Any

import torch

from mixedq.engines.serving import hook
from mixedq.engines.vllm.config import VllmConfig


class AscendConfig(VllmConfig):
    # vllm-ascend reads these from any config. They switch on code that needs its own schemes' tensors.
    enable_fa_quant = enable_c8_quant = False

    @property
    def quant_description(self) -> dict[str, str]:
        return {}

    @staticmethod
    def install() -> None:
        _install()
        VllmConfig.install()  # second, so that its session is open around the hook above

    def get_quant_method(self, layer: torch.nn.Module, prefix: str, tid2eid: Any = None) -> Any:
        from mixedq.engines.ascend.vllm_methods import method_for

        return method_for(self, layer, prefix, tid2eid)


@cache
def _install() -> None:
    from vllm.model_executor.model_loader import base_loader

    hook(base_loader, "initialize_model", _with_norm_biases)


@cache
def _watch_biases() -> None:
    """vllm-ascend's linear layers lack vLLM's `has_bias`, and make their bias only after they ask for a method."""
    from vllm_ascend.ops import linear

    for kind in (linear.AscendColumnParallelLinear, linear.AscendRowParallelLinear, linear.AscendReplicatedLinear):
        hook(kind, "__init__", _with_has_bias)


def _with_has_bias(original: Callable[..., Any], layer: Any, *arguments: Any, **options: Any) -> None:
    layer.has_bias = signature(original).bind(layer, *arguments, **options).arguments.get("bias", True)
    original(layer, *arguments, **options)


def _with_norm_biases(original: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
    """vllm-ascend's norm loads a bias itself, and adds it inside its fused operator, if it has the parameter."""
    from mixedq.engines.serving.session import current

    _watch_biases()
    model, session = original(*arguments, **options), current()
    norms: dict[str, Any] = session.audit.biased_norms(model) if session else {}
    for norm in norms.values():
        if hasattr(norm, "_bias_weight_loader"):
            norm.bias = torch.nn.Parameter(torch.zeros_like(norm.weight), requires_grad=False)
            vars(norm.bias).update(weight_loader=norm._bias_weight_loader)
    return model
