"""vllm-ascend's layers in mixedq's terms."""

from copy import copy
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from vllm.forward_context import get_forward_context
from vllm.model_executor.layers.fused_moe import FusedMoE
from vllm.model_executor.layers.linear import LinearBase, RowParallelLinear
from vllm.model_executor.layers.vocab_parallel_embedding import VocabParallelEmbedding
from vllm_ascend.ascend_config import get_ascend_config
from vllm_ascend.ascend_forward_context import _EXTRA_CTX
from vllm_ascend.ops.fused_moe.experts_selector import select_experts
from vllm_ascend.ops.fused_moe.fused_moe import AscendUnquantizedFusedMoEMethod
from vllm_ascend.ops.fused_moe.moe_runtime_args import build_fused_experts_input
from vllm_ascend.ops.linear import AscendUnquantizedLinearMethod
from vllm_ascend.ops.linear_op import MatmulAllreduceRowParallelOp
from vllm_ascend.quantization.quant_type import QuantType
from vllm_ascend.utils import is_310p

from mixedq.backends.ascend.inputs import Codes
from mixedq.engines.ascend import dispatched_codes, run_dispatched
from mixedq.engines.serving.moe import refuse
from mixedq.engines.serving.session import Session, current
from mixedq.engines.vllm import methods
from mixedq.engines.vllm.experts import MixedQMoEMethod, gating_of
from mixedq.errors import MixedQError
from mixedq.layers import QuantizedExperts, Split
from mixedq.layouts import ExpertsLayout, LinearLayout
from mixedq.schemes import Gating

_ROUTING = (
    "top_k", "use_grouped_topk", "renormalize", "topk_group", "num_expert_group", "custom_routing_function",
    "scoring_func", "routed_scaling_factor", "e_score_correction_bias",
)  # fmt: skip
# The dispatcher rounds by this type. With QuantType.MXFP8, MC2 would round the results too.
_QUANT_TYPES = {None: QuantType.NONE, Codes.INT8: QuantType.W8A8, Codes.MXFP8: QuantType.W4A8MXFP}


def method_for(config: Any, layer: Any, prefix: str, tid2eid: Any) -> Any:
    if isinstance(layer, FusedMoE):
        if not hasattr(layer, "mixedq_method"):  # vLLM's constructor asks, and then vllm-ascend's asks again
            layer.mixedq_method = _experts_method(session, layer, prefix) if (session := current()) else None
        return layer.mixedq_method or _float_experts_method(layer, tid2eid)
    if not isinstance(layer, LinearBase):
        return methods.method_for(config, layer, prefix) or _float_embedding_method(layer)
    layout = LinearLayout(layer.output_size, layer.input_size, layer.has_bias, fused=config.packed_modules_mapping)
    # MLA cuts kv_b_proj into the float matrices that attention runs on.
    if (session := current()) and not prefix.endswith("kv_b_proj") and session.quantizes(prefix, layout):
        return AscendLinearMethod(session, prefix, layout)
    return AscendUnquantizedLinearMethod()


class AscendLinearMethod(methods.MixedQLinearMethod):
    quant_method = None  # where vllm-ascend looks for its own schemes

    def create_weights(self, layer: Any, *sizes: Any, **extra: Any) -> None:
        super().create_weights(layer, *sizes, **extra)
        parallel = getattr(layer, "custom_op", None)
        if isinstance(parallel, MatmulAllreduceRowParallelOp):
            raise MixedQError(f"The quantized layer {self.name} does not support enable_matmul_allreduce. Unset it.")
        if parallel and isinstance(layer, RowParallelLinear) and layer.tp_size > 1:  # perhaps over another group
            layer.mixedq.split = replace(layer.mixedq.split, gather=parallel.comm_group.all_gather)


class AscendMoEMethod(MixedQMoEMethod):
    """Here the method routes. The communicator of the step dispatches the tokens and combines the results."""

    def create_weights(self, layer: Any, **_: Any) -> None:
        if not hasattr(layer, "mixedq"):
            super().create_weights(layer)

    def maybe_make_prepare_finalize(self, routing_tables: Any = None) -> None:
        return None

    def process_weights_after_loading(self, layer: Any) -> None:
        super().process_weights_after_loading(layer)
        codes = None if layer.apply_router_weight_on_input else dispatched_codes(layer.mixedq)
        layer.quant_type = _QUANT_TYPES[codes]

    def apply(self, layer: Any, x: Tensor, router_logits: Tensor, **options: Any) -> Any:  # type: ignore[override]
        """A 310P's layer passes fewer options."""
        weights, ids = _select_experts(layer, x, router_logits, options)
        weights = weights.to(layer.mixedq.dtype)
        if options.get("enable_force_load_balance"):  # the profiling run's tokens are all alike
            ids = torch.rand(len(ids), options["num_experts"], device=ids.device).topk(ids.shape[1]).indices.to(ids)
        if layer.apply_router_weight_on_input:
            x, weights = x * weights, torch.ones_like(weights)
        communicator = copy(_EXTRA_CTX.moe_comm_method)  # other layers share it
        communicator._apply_mlp = partial(_apply_mlp, layer.mixedq)
        dispatch = {name: options.get(name) for name in ("expert_map", "mc2_mask", "pertoken_scale")}
        request = build_fused_experts_input(
            hidden_states=x, topk_weights=weights, topk_ids=ids, w1=[], w2=[], quant_type=layer.quant_type,
            dynamic_eplb=False, mxfp_act_quant_type=torch.float8_e4m3fn, **dispatch,
        )  # fmt: skip
        return communicator.fused_experts(request)


def _select_experts(layer: Any, x: Tensor, logits: Tensor, options: dict[str, Any]) -> tuple[Tensor, Tensor]:
    routing = {name: options[name] for name in _ROUTING if name in options}
    if is_310p():
        from vllm_ascend._310p.fused_moe import experts_selector

        return experts_selector.select_experts(x, logits, **routing)
    hashing = {"tid2eid": layer.tid2eid, "input_ids": getattr(get_forward_context(), "input_ids", None)}
    return select_experts(x, logits, **routing, **hashing, num_experts=options["num_experts"])


def _apply_mlp(experts: QuantizedExperts, work: Any) -> tuple[Tensor, None]:
    cumulative = work.group_list_type == 0
    return run_dispatched(experts, work.hidden_states, work.dynamic_scale, work.group_list, cumulative), None


def _experts_method(session: Session, layer: Any, name: str) -> AscendMoEMethod | None:
    moe, ascend, activation = layer.moe_config, get_ascend_config(), layer.activation.value
    gating, model = gating_of(layer, activation), layer.vllm_config.model_config
    if activation == "silu" and (limit := getattr(model.hf_config, "swiglu_limit", None)):
        gating = Gating(limit=limit)  # its DeepSeek-V4 passes none to the layer, which reads this only later
    layout = ExpertsLayout(
        layer.logical_num_experts,
        moe.hidden_dim,
        moe.intermediate_size_per_partition * layer.tp_size,
        gating or Gating(),
        bias=moe.has_bias,
        held=Split(layer.ep_rank, layer.ep_size).share(layer.logical_num_experts),
        split=Split(layer.tp_rank, layer.tp_size),
        interleaved=activation == "swigluoai",
        transposed=activation == "swigluoai",
    )
    if (module := session.experts(name, layout)) is None:
        return None
    unsupported = {
        f"the activation {activation}": gating is None,
        "expert load balancing": ascend.eplb_config.dynamic_eplb or ascend.eplb_config.expert_map_path,
        "a number of ranks that does not divide them": layer.logical_num_experts % layer.ep_size,
        "enable_fused_mc2": ascend.enable_fused_mc2 and layer.ep_size > 1,
        "mix_placement": getattr(ascend, "mix_placement", False),
        "multistream_overlap_gate": ascend.multistream_overlap_gate,
        "--enable-return-routed-experts": model.enable_return_routed_experts,
        "LoRA (name the linear layers in --lora-target-modules)": moe.is_lora_enabled,
        "experts that compute nothing": getattr(model.hf_config, "zero_expert_num", 0),
        "router weights on the input of several experts": layer.apply_router_weight_on_input and layer.top_k > 1,
    }
    refuse(name, unsupported)
    return AscendMoEMethod(moe, session, name, layout, module)


def _float_embedding_method(layer: Any) -> Any:
    """A 310P multiplies by a tiled copy of the head."""
    if not (is_310p() and isinstance(layer, VocabParallelEmbedding)):
        return None
    from vllm_ascend._310p.ops.vocab_parallel_embedding import AscendUnquantizedEmbeddingMethod310

    return AscendUnquantizedEmbeddingMethod310()


def _float_experts_method(layer: Any, tid2eid: Any) -> Any:
    if not is_310p():
        return AscendUnquantizedFusedMoEMethod(layer.moe_config, tid2eid)
    from vllm_ascend._310p.fused_moe.fused_moe import AscendUnquantizedFusedMoEMethod310

    return AscendUnquantizedFusedMoEMethod310(layer.moe_config)
