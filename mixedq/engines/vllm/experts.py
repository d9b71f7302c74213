"""vLLM's routed experts in mixedq's terms."""

from typing import Any

from torch import Tensor
from vllm.model_executor.layers.fused_moe import FusedMoEMethodBase

from mixedq.engines.serving.moe import refuse, route
from mixedq.engines.serving.session import Session
from mixedq.layers import QuantizedExperts, Split
from mixedq.layouts import ExpertsLayout
from mixedq.schemes import Gating
from mixedq.schemes.experts import FUNCTIONS

_GATHERING = ("naive", "allgather_reducescatter")  # the dispatchers that bring each rank all tokens


class MixedQMoEMethod(FusedMoEMethodBase):
    """vLLM routes, scales, dispatches, runs the shared experts and reduces."""

    def __init__(self, moe: Any, session: Session, name: str, layout: ExpertsLayout, module: QuantizedExperts) -> None:
        super().__init__(moe)
        self.session, self.claim = session, (name, layout, module)

    def maybe_roundup_sizes(self, hidden_size: int, intermediate_size_per_partition: int, *_: Any) -> tuple[int, int]:
        return hidden_size, intermediate_size_per_partition

    def create_weights(self, layer: Any, **_: Any) -> None:
        self.session.adopt_experts(layer, *self.claim)

    def get_fused_moe_quant_config(self, layer: Any) -> None:
        return None

    def process_weights_after_loading(self, layer: Any) -> None:
        self.session.finish(layer)

    def apply(self, layer: Any, x: Tensor, topk_weights: Tensor, topk_ids: Tensor, *_: Any, **shared: Any) -> Tensor:
        if layer.expert_map is not None:
            topk_ids = layer.expert_map[topk_ids].masked_fill(topk_ids < 0, -1)  # padding tokens have no expert
        return route(layer.mixedq, x, topk_ids, topk_weights, layer.apply_router_weight_on_input)


def experts_method(session: Session, layer: Any, name: str) -> MixedQMoEMethod | None:
    moe, parallel, activation = layer.moe_config, layer.moe_config.moe_parallel_config, layer.activation.value
    gating = gating_of(layer, activation)
    local = {layer.expert_map_manager.map_global_to_local(index): index for index in range(moe.num_logical_experts)}
    layout = ExpertsLayout(
        moe.num_logical_experts,
        moe.hidden_dim,
        moe.intermediate_size,
        gating or Gating(),
        gated=moe.is_act_and_mul,
        bias=moe.has_bias,
        held=[local[slot] for slot in sorted(local) if slot >= 0],
        split=Split(parallel.tp_rank, parallel.tp_size),
        interleaved=activation == "swigluoai",
        transposed=layer.is_fused_checkpoint_transposed or activation == "swigluoai",
    )
    if (module := session.experts(name, layout)) is None:
        return None
    dispatcher = parallel.all2all_backend
    unsupported = {
        f"the activation {activation}": gating is None,
        f"--all2all-backend {dispatcher}": parallel.use_all2all_kernels and dispatcher not in _GATHERING,
        f"--moe-backend {moe.moe_backend}": moe.moe_backend != "auto",
        "--enable-eplb": parallel.enable_eplb,
        "LoRA (name the linear layers in --lora-target-modules)": moe.is_lora_enabled,
        "fused shared experts": layer.expert_map_manager.num_fused_shared_experts,
        "expert substitution": moe.num_experts != moe.num_logical_experts,
        "router weights on the input of several experts": layer.apply_router_weight_on_input and layer.top_k > 1,
    }
    refuse(name, unsupported)
    return MixedQMoEMethod(moe, session, name, layout, module)


def gating_of(layer: Any, activation: str) -> Gating | None:
    if activation == "swigluoai":
        return Gating("silu", alpha=1.702, beta=1.0, limit=7.0)
    if activation == "swigluoai_uninterleave":
        return Gating("silu", layer.swiglu_alpha or 1.0, layer.swiglu_beta or 0.0, layer.swiglu_limit)
    if activation == "silu":
        return Gating(limit=layer.swiglu_limit)
    function = activation.removesuffix("_no_mul")
    return Gating(function) if function in FUNCTIONS else None
