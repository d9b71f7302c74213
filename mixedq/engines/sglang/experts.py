"""SGLang's routed experts in mixedq's terms."""

from typing import Any

import torch
from sglang.srt.layers.moe.token_dispatcher import DeepEPLLCombineInput, DeepEPNormalCombineInput, StandardCombineInput
from sglang.srt.layers.moe.utils import get_moe_a2a_backend, get_moe_runner_backend, is_sbo_enabled
from sglang.srt.layers.quantization.base_config import FusedMoEMethodBase
from sglang.srt.runtime_context import get_exec
from sglang.srt.utils import is_npu

from mixedq.engines.serving.moe import refuse, route
from mixedq.engines.serving.session import Session
from mixedq.layers import QuantizedExperts, Split
from mixedq.layouts import ExpertsLayout
from mixedq.schemes import Gating
from mixedq.schemes.experts import FUNCTIONS


class MixedQMoEMethod(FusedMoEMethodBase):
    """SGLang routes, dispatches, runs the shared experts and reduces."""

    dispatchers: tuple[str, ...] = ("none", "deepep")
    runners: tuple[str, ...] = ("auto",)

    def __init__(self, session: Session, name: str, layout: ExpertsLayout, module: QuantizedExperts) -> None:
        self.session, self.claim = session, (name, layout, module)

    def create_weights(self, layer: Any, **_: Any) -> None:
        refuse(self.claim[0], {"KTransformers or paged experts": layer.quant_method is not self})
        self.session.adopt_experts(layer, *self.claim)

    def create_moe_runner(self, layer: Any, moe_runner_config: Any) -> None:
        """Without a runner, SGLang gives plain top-k results with local expert ids."""

    def process_weights_after_loading(self, layer: Any) -> None:
        self.session.finish(layer)
        if get_moe_a2a_backend().is_deepep() and not is_npu():
            layer.dispatcher.set_quant_config({"dispatcher_output_dtype": "bf16"})  # each scheme rounds in its own way
            layer.deprecate_flag = True  # which makes DeepEPMoE call `apply`

    def apply(self, layer: Any, dispatch_output: Any) -> Any:
        if dispatch_output.format.is_deepep_ll():
            return _by_expert(layer.mixedq, dispatch_output)
        if dispatch_output.format.is_deepep_normal():
            routing = dispatch_output.topk_ids, dispatch_output.topk_weights
            return DeepEPNormalCombineInput(layer.mixedq(dispatch_output.hidden_states, *routing), *routing)
        x, top, options = dispatch_output.hidden_states, dispatch_output.topk_output, layer.moe_runner_config
        y = route(layer.mixedq, x, top.topk_ids, top.topk_weights, options.apply_router_weight_on_input)
        if x.is_cuda and options.routed_scaling_factor:  # on other devices the model multiplies
            y = y * options.routed_scaling_factor
        return StandardCombineInput(hidden_states=y)


def _by_expert(experts: QuantizedExperts, batch: Any) -> Any:
    """DeepEP's low-latency mode gives [experts, slots, hidden], partly filled, and weighs the results itself."""
    x = batch.hidden_states
    is_filled = torch.arange(x.shape[1], device=x.device) < batch.masked_m[:, None]
    ids = torch.arange(len(x), dtype=torch.int32, device=x.device)[:, None].where(is_filled, -1).view(-1, 1)
    y = experts(x.flatten(0, 1), ids, torch.ones_like(ids, dtype=torch.float32))
    return DeepEPLLCombineInput(y.view(x.shape), batch.topk_ids, batch.topk_weights)


def experts_method(session: Session, layer: Any, name: str) -> MixedQMoEMethod | None:
    options, placement = layer.moe_runner_config, get_exec().moe
    gating, is_gpt_oss = _gating(options), options.gemm1_alpha is not None and options.gate_up_interleaved
    experts = layer._num_global_routed - placement.ep_num_redundant_experts
    local = {slot: index for index in range(experts) for slot in layer._weight_loader_expert_ids(None, index)}
    layout = ExpertsLayout(
        experts,
        layer.hidden_size,
        layer.intermediate_size_per_partition * layer.moe_tp_size,
        gating or Gating(),
        gated=options.is_gated,
        bias=layer.with_bias,
        held=[local[slot] for slot in sorted(local)],
        split=Split(layer.moe_tp_rank, layer.moe_tp_size),
        interleaved=is_gpt_oss,
        transposed=is_gpt_oss,
    )
    if (module := session.experts(name, layout)) is None:
        return None
    kind, dispatcher, runner = MixedQMoEMethod, get_moe_a2a_backend(), get_moe_runner_backend()
    if is_npu():
        from mixedq.engines.ascend.sglang import AscendMoEMethod

        kind = AscendMoEMethod
    rounds_tokens = placement.deepep_dispatcher_output_dtype not in ("auto", "bf16")
    unsupported = {
        f"the activation {options.activation} with these limits": gating is None,
        f"--moe-a2a-backend {dispatcher.value}": dispatcher.value not in kind.dispatchers,
        f"--moe-runner-backend {runner.value}": runner.value not in kind.runners,
        "--deepep-dispatcher-output-dtype other than bf16": dispatcher.is_deepep() and rounds_tokens,
        "--enable-single-batch-overlap": is_sbo_enabled(),
        "--enable-eplb": placement.enable_eplb,
        "fused shared experts": layer.num_fused_shared_experts,
        "outputs that are not combined": options.no_combine or options.no_combine_rows,
        "presharded weights": layer.use_presharded_weights,
        "router weights on the input with top-k above 1 or DeepEP": options.apply_router_weight_on_input
        and (layer.top_k > 1 or dispatcher.is_deepep()),
    }
    refuse(name, unsupported)
    return kind(session, name, layout, module)


def _gating(options: Any) -> Gating | None:
    if options.activation in ("silu", "npu_swiglu_oai") and options.is_gated:
        if options.gemm1_alpha is not None:
            beta = 1.0 if options.gemm1_beta is None else options.gemm1_beta
            return Gating("silu", options.gemm1_alpha, beta, options.gemm1_clamp_limit)
        return Gating(limit=options.swiglu_limit) if options.gemm1_clamp_limit is None else None
    is_plain = (options.gemm1_alpha, options.gemm1_clamp_limit, options.swiglu_limit) == (None, None, None)
    return Gating(options.activation) if is_plain and options.activation in FUNCTIONS else None
