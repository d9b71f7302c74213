"""The config class. vLLM makes it in the front end, and pickles it to the workers."""

from typing import Any

import torch
from vllm.model_executor.layers.quantization import QuantizationConfig

from mixedq.engines.serving.answers import Answers

HOW = "Set MIXEDQ_RECIPE, for example to W8A8, or give a 'recipe' under quantization_config in --hf-overrides."


class VllmConfig(Answers, QuantizationConfig):
    """The rest of mixedq is imported only once this class is in use."""

    def __init__(self) -> None:
        super().__init__()
        self.mixedq: Any = None  # the MixedQConfig
        self.location = ""

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        self.install()

    @staticmethod
    def install() -> None:
        from mixedq.engines.vllm import loading

        loading.install()

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "VllmConfig":
        return cls()  # the settings stay in the model's config

    def open(self, model_config: Any, load_config: Any) -> None:
        """Check the checkpoint and the recipe before any worker starts."""
        from mixedq.engines.vllm.loading import open_model

        self.mixedq = open_model(model_config, token=model_config.hf_token, cache_dir=load_config.download_dir)
        self.location = model_config.model
        self.mixedq.require_work(HOW)
        self.install()

    def apply_vllm_mapper(self, hf_to_vllm_mapper: Any) -> None:
        from mixedq.engines.serving.session import current
        from mixedq.loader import learn_names

        if session := current():
            learn_names(session.config, hf_to_vllm_mapper._map_name)

    def get_quant_method(self, layer: torch.nn.Module, prefix: str) -> Any:
        from mixedq.engines.vllm.methods import method_for

        return method_for(self, layer, prefix)
