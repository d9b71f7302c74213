"""vLLM's layers in mixedq's terms."""

from dataclasses import replace
from typing import Any

from vllm.distributed import tensor_model_parallel_all_gather
from vllm.model_executor.layers.attention import Attention, MLAAttention
from vllm.model_executor.layers.linear import LinearBase, LinearMethodBase, RowParallelLinear, UnquantizedLinearMethod
from vllm.model_executor.layers.quantization.kv_cache import BaseKVCacheMethod
from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead

from mixedq.engines.serving.linear import LinearMethod, head_layout
from mixedq.engines.serving.session import current
from mixedq.engines.vllm.experts import experts_method
from mixedq.layers import Split
from mixedq.layouts import LinearLayout


def method_for(config: Any, layer: Any, prefix: str) -> Any:
    if isinstance(layer, Attention | MLAAttention):
        return _cache_method(config, layer, prefix)
    if hasattr(layer, "moe_config"):
        return experts_method(session, layer, prefix) if (session := current()) else None
    if isinstance(layer, ParallelLMHead):
        layout, default = head_layout(layer), None
    elif isinstance(layer, LinearBase):
        fused = config.packed_modules_mapping
        layout = LinearLayout(layer.output_size, layer.input_size, layer.has_bias, fused=fused)
        default = UnquantizedLinearMethod()
    else:
        return None
    session = current()
    return MixedQLinearMethod(session, prefix, layout) if session and session.quantizes(prefix, layout) else default


class MixedQLinearMethod(LinearMethod, LinearMethodBase):
    def create_weights(
        self, layer: Any, input_size_per_partition: int, output_partition_sizes: list[int], *_: Any, **extra: Any
    ) -> None:
        layout, place = on_this_rank(layer, self.layout, extra["weight_loader"])
        self.session.linear(layer, self.name, layout, output_partition_sizes, place)

    def tie_weights(self, layer: Any, embed_tokens: Any) -> Any:
        return layer  # the loader gives a tied head its own, quantized copy


def on_this_rank(layer: Any, layout: LinearLayout, place: Any) -> tuple[LinearLayout, Any]:
    """mixedq cuts a row-parallel layer's inputs itself. Any other layer's loader, `place`, picks its rows."""
    if isinstance(layer, RowParallelLinear):
        return replace(layout, split=Split(layer.tp_rank, layer.tp_size, tensor_model_parallel_all_gather)), None
    return layout, place


def _cache_method(config: Any, layer: Any, prefix: str) -> Any:
    """vLLM asks again once the model is built, so the answer is kept on the layer."""
    if not hasattr(layer, "mixedq_has_scales"):
        session = current()
        layer.mixedq_has_scales = bool(session and session.setting.has_fp8_cache)
        if session and layer.mixedq_has_scales:
            session.caches[prefix] = layer
    return BaseKVCacheMethod(config) if layer.mixedq_has_scales else None
