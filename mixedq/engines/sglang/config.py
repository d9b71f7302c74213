"""The config class. SGLang makes it in each worker, without telling it where the model is."""

from typing import Any

import torch
from sglang.srt.layers.quantization.base_config import QuantizationConfig

from mixedq.engines.serving import NAME
from mixedq.engines.serving.answers import Answers


class SglangConfig(Answers, QuantizationConfig):
    """The rest of mixedq is imported only once this class is in use."""

    def __init__(self, fused: dict[str, list[str]] | None = None) -> None:
        from mixedq.engines.sglang import loading

        super().__init__()
        self.packed_modules_mapping, self.mapper = fused or {}, None
        loading.install()

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "SglangConfig":
        return cls(config.get("packed_modules_mapping"))

    @classmethod
    def override_quantization_method(cls, hf_quant_cfg: Any, user_quant: str | None) -> str | None:
        return NAME if user_quant == NAME else None

    def get_scaled_act_names(self) -> list[str]:
        return []

    def can_fuse_shared_expert(self) -> bool:
        return False  # it keeps its own scheme

    def apply_weight_name_mapper(self, hf_to_sglang_mapper: Any) -> None:
        self.mapper = hf_to_sglang_mapper

    def get_quant_method(self, layer: torch.nn.Module, prefix: str) -> Any:
        from mixedq.engines.sglang.methods import method_for

        return method_for(self, layer, prefix)
