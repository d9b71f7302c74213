"""SGLang's layers in mixedq's terms."""

from dataclasses import replace
from typing import Any

from sglang.srt.layers.linear import LinearBase, RowParallelLinear
from sglang.srt.layers.moe.fused_moe_triton import FusedMoE
from sglang.srt.layers.moe.token_dispatcher import StandardCombineInput
from sglang.srt.layers.moe.utils import get_moe_a2a_backend, get_moe_runner_backend
from sglang.srt.layers.quantization.base_config import FusedMoEMethodBase, LinearMethodBase
from sglang.srt.layers.quantization.unquant import UnquantizedLinearMethod
from sglang.srt.layers.vocab_parallel_embedding import ParallelLMHead
from sglang.srt.runtime_context import get_exec
from torch import Tensor

from mixedq.engines.serving.moe import refuse, route
from mixedq.engines.serving.session import Session, current, head_layout, multiply
from mixedq.layers import QuantizedExperts, Split
from mixedq.layouts import ExpertsLayout, LinearLayout
from mixedq.schemes import Gating
from mixedq.schemes.experts import FUNCTIONS


def method_for(config: Any, layer: Any, prefix: str) -> Any:
    if isinstance(layer, FusedMoE):
        return _experts_method(session, layer, prefix) if (session := current()) else None
    if isinstance(layer, ParallelLMHead):
        layout, default = head_layout(layer), None
    elif isinstance(layer, LinearBase):
        # A layer tells of its bias only later.
        layout = LinearLayout(layer.output_size, layer.input_size, None, fused=config.packed_modules_mapping)
        default = UnquantizedLinearMethod()
    else:
        return None
    # MLA's loader cuts kv_b_proj into the float matrices that attention runs on.
    if (session := current()) and not prefix.endswith("kv_b_proj") and session.quantizes(prefix, layout):
        return MixedQLinearMethod(session, prefix, layout)
    return default


class MixedQLinearMethod(LinearMethodBase):
    def __init__(self, session: Session, name: str, layout: LinearLayout) -> None:
        self.session, self.name, self.layout = session, name, layout

    def create_weights(
        self, layer: Any, input_size_per_partition: int, output_partition_sizes: list[int], *_: Any, **extra: Any
    ) -> None:
        layout, place = replace(self.layout, bias=getattr(layer, "with_bias", None)), extra["weight_loader"]
        if isinstance(layer, RowParallelLinear):
            place = None
            if group := layer.tp_group:
                layout = replace(layout, split=Split(group.rank_in_group, group.world_size, group.all_gather))
        self.session.linear(layer, self.name, layout, output_partition_sizes, place)

    def process_weights_after_loading(self, layer: Any) -> None:
        self.session.finish(layer)

    def apply(self, layer: Any, x: Tensor, bias: Tensor | None = None) -> Tensor:
        return multiply(layer, x, bias)

    def apply_into(self, layer: Any, x: Tensor, output: Tensor, bias: Tensor | None = None) -> Tensor:
        return output.copy_(multiply(layer, x, bias))


class MixedQMoEMethod(FusedMoEMethodBase):
    """SGLang routes, dispatches, runs the shared experts and reduces."""

    def __init__(self, session: Session, name: str, layout: ExpertsLayout, module: QuantizedExperts) -> None:
        self.session, self.claim = session, (name, layout, module)

    def create_weights(self, layer: Any, **_: Any) -> None:
        refuse(self.claim[0], {"KTransformers or paged experts": layer.quant_method is not self})
        self.session.adopt_experts(layer, *self.claim)

    def create_moe_runner(self, layer: Any, moe_runner_config: Any) -> None:
        """Without a runner, SGLang gives plain top-k results with local expert ids."""

    def process_weights_after_loading(self, layer: Any) -> None:
        self.session.finish(layer)

    def apply(self, layer: Any, dispatch_output: Any) -> Any:
        x, top, options = dispatch_output.hidden_states, dispatch_output.topk_output, layer.moe_runner_config
        y = route(layer.mixedq, x, top.topk_ids, top.topk_weights, options.apply_router_weight_on_input)
        if x.is_cuda and options.routed_scaling_factor:  # on other devices the model multiplies
            y = y * options.routed_scaling_factor
        return StandardCombineInput(hidden_states=y)


def _experts_method(session: Session, layer: Any, name: str) -> MixedQMoEMethod | None:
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
    dispatcher, runner = get_moe_a2a_backend(), get_moe_runner_backend()
    unsupported = {
        f"the activation {options.activation} with these limits": gating is None,
        f"--moe-a2a-backend {dispatcher.value}": not dispatcher.is_none(),
        f"--moe-runner-backend {runner.value}": not runner.is_auto(),
        "--enable-eplb": placement.enable_eplb,
        "fused shared experts": layer.num_fused_shared_experts,
        "outputs that are not combined": options.no_combine or options.no_combine_rows,
        "presharded weights": layer.use_presharded_weights,
        "router weights on the input of several experts": options.apply_router_weight_on_input and layer.top_k > 1,
    }
    refuse(name, unsupported)
    return MixedQMoEMethod(session, name, layout, module)


def _gating(options: Any) -> Gating | None:
    if options.activation == "silu" and options.is_gated:
        if options.gemm1_alpha is not None:
            beta = 1.0 if options.gemm1_beta is None else options.gemm1_beta
            return Gating("silu", options.gemm1_alpha, beta, options.gemm1_clamp_limit)
        return Gating(limit=options.swiglu_limit) if options.gemm1_clamp_limit is None else None
    is_plain = (options.gemm1_alpha, options.gemm1_clamp_limit, options.swiglu_limit) == (None, None, None)
    return Gating(options.activation) if is_plain and options.activation in FUNCTIONS else None
