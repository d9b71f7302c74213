"""The SGLang plugin: `--quantization mixedq`."""

from collections.abc import Callable
from functools import cache
from typing import Any

from mixedq.engines.serving import NAME, hook, take_over


@cache
def register() -> None:
    """The entry point, which runs in each of SGLang's processes."""
    from sglang.srt.arg_groups.choices import add_quantization_method_choices
    from sglang.srt.configs.model_config import ModelConfig
    from sglang.srt.layers.quantization import CPU_QUANTIZATION_METHODS, QUANTIZATION_METHODS

    from mixedq.engines.sglang.config import SglangConfig

    hook(ModelConfig, "_verify_quantization", _verify_quantization)
    others = dict(QUANTIZATION_METHODS)
    QUANTIZATION_METHODS.clear()  # the first class that answers for a checkpoint gets it
    QUANTIZATION_METHODS.update({NAME: SglangConfig, **others})
    CPU_QUANTIZATION_METHODS[NAME] = SglangConfig
    add_quantization_method_choices([NAME])


def _verify_quantization(original: Callable[..., Any], model_config: Any) -> Any:
    take_over(model_config.quantization, model_config.hf_config)
    return original(model_config)
