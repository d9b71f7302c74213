"""Experts in SGLang's Ascend runner, which sorts or dispatches the tokens and combines the results."""

from typing import Any

from sglang.srt.hardware_backend.npu.moe.standard_dispatch import set_dispatch_dtype
from sglang.srt.layers.moe.moe_runner.ascend import AscendRunnerOutput
from sglang.srt.layers.moe.moe_runner.base import MoeRunnerCore
from sglang.srt.layers.moe.moe_runner.runner import MoeRunner
from sglang.srt.layers.moe.utils import MoeRunnerBackend, get_moe_a2a_backend, get_moe_ascend_ops_config

from mixedq.backends.ascend.inputs import Codes
from mixedq.engines.ascend import dispatched_codes, run_dispatched
from mixedq.engines.serving.moe import refuse
from mixedq.engines.sglang.experts import MixedQMoEMethod

_DISPATCH_TYPES = {None: "bf16", Codes.INT8: "int8", Codes.MXFP8: "mxfp8"}  # "bf16" means as they are


class AscendMoEMethod(MixedQMoEMethod):
    dispatchers = ("none", "deepep", "ascend_ops")
    runners = ("auto", "ascend")

    def create_moe_runner(self, layer: Any, moe_runner_config: Any) -> None:
        if get_moe_a2a_backend().is_ascend_ops():
            unsupported = {
                "the fused_op mode of ascend_ops": get_moe_ascend_ops_config().uses_fused_op,
                "router weights on the input with ascend_ops": moe_runner_config.apply_router_weight_on_input,
            }
            refuse(self.claim[0], unsupported)
        moe_runner_config.layer = layer
        layer.w13_kernel = layer.w2_kernel = None  # the stock core reads them while it is built
        self.runner = MoeRunner(MoeRunnerBackend.ASCEND, moe_runner_config)
        self.runner.runner_core = _Core(moe_runner_config)

    def process_weights_after_loading(self, layer: Any) -> None:
        super().process_weights_after_loading(layer)
        dtype = _DISPATCH_TYPES[dispatched_codes(layer.mixedq)]
        set_dispatch_dtype(layer, dtype)
        # As under SGLang's own methods, DeepEP sends MXFP8 only in its low-latency mode.
        normal = {"normal_dispatcher_output_dtype": "bf16"} if dtype == "mxfp8" else {}
        layer.dispatcher.set_quant_config({"dispatcher_output_dtype": dtype, **normal})

    def apply(self, layer: Any, dispatch_output: Any) -> Any:
        if layer.moe_runner_config.apply_router_weight_on_input:  # the runner always weighs the output
            return super().apply(layer, dispatch_output)
        return self.runner.run(dispatch_output, None)


class _Core(MoeRunnerCore):
    runner_backend = MoeRunnerBackend.ASCEND

    def run(self, runner_input: Any, quant_info: Any, running_state: Any, hooks: Any = None) -> Any:
        rows, scales, sizes = runner_input.hidden_states, runner_input.hidden_states_scale, runner_input.expert_tokens
        y = run_dispatched(self.config.layer.mixedq, rows, scales, sizes, runner_input.group_list_type == 0)
        return AscendRunnerOutput(y)
