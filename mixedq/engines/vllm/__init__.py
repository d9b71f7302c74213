"""The vLLM plugin: `--quantization mixedq`."""

from collections.abc import Callable
from functools import cache
from typing import Any

from mixedq.engines.serving import NAME, hook, take_over


@cache
def register() -> None:
    """The entry point, which runs in each of vLLM's processes."""
    import vllm.config
    from vllm.model_executor.layers.quantization import register_quantization_config
    from vllm.platforms import current_platform

    from mixedq.engines.vllm.config import VllmConfig

    config = VllmConfig
    if current_platform.device_name == "npu":
        from mixedq.engines.ascend.vllm import AscendConfig

        config = AscendConfig
    hook(vllm.config.ModelConfig, "get_model_arch_config", _describe_model)
    hook(vllm.config.VllmConfig, "_get_quantization_config", _open_model)
    register_quantization_config(NAME)(config)


def _describe_model(original: Callable[..., Any], model_config: Any) -> Any:
    take_over(model_config.quantization, model_config.hf_config)
    return original(model_config)


def _open_model(original: Callable[..., Any], model_config: Any, load_config: Any) -> Any:
    """vLLM's own call to a config, `maybe_update_config`, tells neither the hub's token nor the download folder."""
    config = original(model_config, load_config)
    if model_config.quantization == NAME:
        config.open(model_config, load_config)
    return config
