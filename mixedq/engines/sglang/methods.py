"""SGLang's layers in mixedq's terms."""

from dataclasses import replace
from typing import Any

from sglang.srt.layers.linear import LinearBase, RowParallelLinear
from sglang.srt.layers.moe.fused_moe_triton import FusedMoE
from sglang.srt.layers.quantization.base_config import LinearMethodBase
from sglang.srt.layers.quantization.unquant import UnquantizedLinearMethod
from sglang.srt.layers.vocab_parallel_embedding import ParallelLMHead
from torch import Tensor

from mixedq.engines.serving.linear import LinearMethod, head_layout
from mixedq.engines.serving.session import current
from mixedq.engines.sglang.experts import experts_method
from mixedq.layers import Split
from mixedq.layouts import LinearLayout


def method_for(config: Any, layer: Any, prefix: str) -> Any:
    if isinstance(layer, FusedMoE):
        return experts_method(session, layer, prefix) if (session := current()) else None
    if isinstance(layer, ParallelLMHead):
        layout, default = head_layout(layer), None
    elif isinstance(layer, LinearBase):
        # A layer tells of its bias only later. Until then, a stored one may be ModelSlim's and need our module.
        layout = LinearLayout(layer.output_size, layer.input_size, False, fused=config.packed_modules_mapping)
        default = UnquantizedLinearMethod()
    else:
        return None
    # MLA's loader cuts kv_b_proj into the float matrices that attention runs on.
    if (session := current()) and not prefix.endswith("kv_b_proj") and session.quantizes(prefix, layout):
        return MixedQLinearMethod(session, prefix, layout)
    return default


class MixedQLinearMethod(LinearMethod, LinearMethodBase):
    def create_weights(
        self, layer: Any, input_size_per_partition: int, output_partition_sizes: list[int], *sizes: Any, **extra: Any
    ) -> None:
        layout, place = replace(self.layout, bias=getattr(layer, "with_bias", None)), extra["weight_loader"]
        if not self.session.quantizes(self.name, layout):  # a float layer, and the stored bias is its own
            layer.quant_method = UnquantizedLinearMethod()
            layer.quant_method.create_weights(layer, input_size_per_partition, output_partition_sizes, *sizes, **extra)
            return
        if isinstance(layer, RowParallelLinear):
            place = None
            if group := layer.tp_group:
                layout = replace(layout, split=Split(group.rank_in_group, group.world_size, group.all_gather))
        self.session.linear(layer, self.name, layout, output_partition_sizes, place)

    def apply_into(self, layer: Any, x: Tensor, output: Tensor, bias: Tensor | None = None) -> Tensor:
        return output.copy_(self.apply(layer, x, bias))
