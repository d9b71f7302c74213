"""The vLLM-Omni plugin: `mixedq` as a diffusion model's quantization method."""

from collections.abc import Callable
from contextvars import ContextVar
from functools import cache
from typing import Any

from mixedq.engines.serving import NAME, hook

_CHOSEN = ContextVar("mixedq_chosen", default=False)


@cache
def register() -> None:
    """The entry point. Once the user chose mixedq, the engine must not act on the checkpoint's own description."""
    from vllm_omni.diffusion import data
    from vllm_omni.quantization import factory

    factory.register_quantization_override(NAME, _build)
    hook(factory, "resolve_quant_config_from_disk", _reconcile)
    hook(data.OmniDiffusionConfig, "enrich_config", _enrich)
    hook(data, "build_quant_config", lambda original, spec: None if _CHOSEN.get() else original(spec))


def is_ours(quant_config: Any) -> bool:
    parts = [quant_config, getattr(quant_config, "default_config", None)]
    parts += getattr(quant_config, "component_configs", {}).values()
    return any(part is not None and part.get_name() == NAME for part in parts)


def _build(**settings: Any) -> Any:
    from mixedq.engines.omni.config import OmniConfig

    return OmniConfig(**settings)


def _reconcile(original: Callable[..., Any], quant_config: Any, disk_qc: Any) -> Any:
    return quant_config if is_ours(quant_config) else original(quant_config, disk_qc)


def _enrich(original: Callable[..., None], od_config: Any) -> None:
    token = _CHOSEN.set(is_ours(od_config.quantization_config))
    try:
        original(od_config)
    finally:
        _CHOSEN.reset(token)
