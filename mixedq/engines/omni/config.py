"""vLLM-Omni's config class and linear methods."""

import os
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from vllm.model_executor.layers.linear import LinearBase, LinearMethodBase, UnquantizedLinearMethod

from mixedq.engines.diffusion.schedule import StepSchedule
from mixedq.engines.serving.linear import multiply
from mixedq.engines.vllm.config import VllmConfig
from mixedq.errors import MixedQError
from mixedq.recipe import Recipe

BYPASSED = "This way of loading bypasses mixedq's loader. Use vLLM-Omni's default load format."


class OmniConfig(VllmConfig):
    """A layer's prefix does not say which component it is in, so layers are claimed only when their weights come."""

    def __init__(
        self,
        recipe: str | None = None,
        step_schedule: Mapping[str, int] | None = None,
        float_parts: Sequence[str] | None = None,
        **unknown: Any,
    ) -> None:
        if unknown:
            raise MixedQError(f"mixedq has no setting {min(unknown)!r}. Use recipe, step_schedule or float_parts.")
        super().__init__()
        recipe = recipe or os.environ.get("MIXEDQ_RECIPE")
        self.recipe = Recipe(recipe) if recipe else None
        self.schedule = None if step_schedule is None else StepSchedule.from_dict(step_schedule)
        self.float_parts = float_parts
        self.install()

    @staticmethod
    def install() -> None:
        from mixedq.engines.omni import loading

        loading.install()

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "OmniConfig":
        return cls(**{key: value for key, value in config.items() if key not in ("method", "quant_method")})

    def get_quant_method(self, layer: torch.nn.Module, prefix: str) -> Any:
        return Offered() if isinstance(layer, LinearBase) else None


class Offered(UnquantizedLinearMethod):
    """A layer that the model allows to be quantized. Its float weight waits, unwritten, in host memory."""

    def create_weights(self, layer: Any, *arguments: Any, **options: Any) -> None:
        with torch.device("cpu"):
            super().create_weights(layer, *arguments, **options)

    def process_weights_after_loading(self, layer: Any) -> None:
        raise MixedQError(BYPASSED)


class Claimed(LinearMethodBase):
    def create_weights(self, *arguments: Any, **options: Any) -> None:
        raise AssertionError("layers are claimed after they are built")

    def apply(self, layer: Any, x: Tensor, bias: Tensor | None = None) -> Tensor:
        return multiply(layer, x, bias, layer.mixedq.uses_float_activations())
