"""The official SGLang wheel on its CPU stand-in, with the emulator behind its Ascend MoE runner and kernels.

Stand-ins: the thin wrappers of `sgl_kernel_npu`, which needs the vendor's toolkit, call the emulator directly.
"""

import os
import sys
from functools import cache, partial
from types import SimpleNamespace

import torch

from mixedq.backends.samples import random_routing
from tests.ascend import peers
from tests.ascend.emulator import emulate
from tests.ascend.operators import E8M0, FP4
from tests.engines.driver import Sglang

FORKS_RANKS = False


def start():
    Sglang.preload()
    from mixedq.engines.sglang import experts as plugin

    plugin.is_npu = lambda: True


def serve(stack, device, rank, path, model, ids, ranks=1, recipe=None):
    os.environ.update({"MIXEDQ_RECIPE": recipe} if recipe else {})
    engine = Sglang(stack, model, tp=ranks, quantization="mixedq", dtype="bfloat16")
    stack.callback(engine.engine.shutdown)
    return engine.scores(ids, 256)


@cache
def _own_kernels():
    from sglang.srt.hardware_backend.npu import utils
    from sglang.srt.hardware_backend.npu.moe import activation, quant
    from sglang.srt.hardware_backend.npu.quantization import linear_method_npu, linear_utils, moe_methods, moe_utils

    def cast(tensor, form=29, **types):  # SGLang's own returns CPU tensors as they are
        return npu.npu_format_cast(tensor, int(form), **types) if types or utils._is_nz_aligned(tensor) else tensor

    npu, to = torch.ops.npu, torch.Tensor.to
    wrappers = SimpleNamespace(
        quant_matmul=npu.npu_quant_matmul,
        dynamic_quant=npu.npu_dynamic_quant,
        dynamic_mx_quant=npu.npu_dynamic_mx_quant,
        dynamic_block_quant=npu.npu_dynamic_block_quant,
        weight_quant_batchmatmul=npu.npu_weight_quant_batchmatmul,
    )
    operators = SimpleNamespace(matmul=wrappers, quant=wrappers)
    sys.modules.update({"sgl_kernel_npu": SimpleNamespace(operators=operators), "sgl_kernel_npu.operators": operators})
    from sglang.srt.hardware_backend.npu.quantization import awq_kernels, gptq_kernels

    for module in (quant, linear_method_npu, linear_utils, moe_methods, moe_utils, awq_kernels, gptq_kernels):
        vars(module).update(npu_quant_ops=wrappers, npu_matmul_ops=wrappers, npu_format_cast=cast)
    activation.npu_activation_ops = SimpleNamespace(swiglu=npu.npu_swiglu)
    for module in (linear_method_npu, moe_methods, moe_utils):
        module._get_float8_e8m0fnu_dtype = module._require_e8m0_dtype = lambda: E8M0
        module._get_float4_e2m1fn_x2_dtype = lambda: FP4
    torch.Tensor.npu, torch.Tensor.is_npu = lambda tensor: tensor, True
    torch.Tensor.to = lambda tensor, *args, **kwargs: (
        tensor if kwargs == {"device": "npu"} else to(tensor, *args, **kwargs)
    )
    return linear_method_npu, moe_methods


def _linear_kernel(scheme, method, layer):
    """SGLang's own kernel, as a function of the input and the bias."""
    methods, _ = _own_kernels()
    from sglang.kernels.ops.gemm.npu_block_fp8 import npu_w8a8_block_fp8_linear
    from sglang.srt.hardware_backend.npu.quantization import awq_kernels, gptq_kernels, linear_utils

    if scheme == "FP8_BLOCK":
        return lambda x, bias: npu_w8a8_block_fp8_linear(x, layer.weight, layer.weight_scale, bias)
    if scheme == "FP8_UE8M0":
        layer.weight_scale_inv = layer.weight_scale
        linear_utils.process_npu_arch35_mxfp8_linear_weights(layer, [128, 128], "ue8m0")
        return lambda x, bias: methods.npu_w8a8_mxfp8_linear(x, layer.weight, None, layer.weight_scale_inv, None, bias)
    bits = 8 if scheme == "GPTQ8" else 4
    config = SimpleNamespace(pack_factor=8, weight_bits=bits, group_size=64, checkpoint_format="gptq_v2")
    kernel = (vars(methods) | vars(awq_kernels) | vars(gptq_kernels))[method](config)
    kernel.process_weights_after_loading(layer)
    return partial(kernel.apply, layer)


def linear(stack, device, rank, path, scheme, method, chip):
    """Without a bias, and with one."""
    device, results = stack.enter_context(emulate(chip)), []
    for has_bias in (False, True):
        ours, layer, x, bias = peers.linear(device, scheme, has_bias)
        results.append(peers.compare(device, ours, partial(_linear_kernel(scheme, method, layer), x, bias)))
    return results


def _experts_kernel(scheme, method, prefix):
    _, methods = _own_kernels()
    from sglang.kernels.ops.gemm.npu_block_fp8 import npu_w8a8_block_fp8_grouped_matmul
    from sglang.srt.hardware_backend.npu.quantization import block_fp8_moe

    if scheme == "FP8_BLOCK":
        block_fp8_moe.npu_w8a8_block_fp8_grouped_matmul = npu_w8a8_block_fp8_grouped_matmul
        kernel = getattr(block_fp8_moe, method)()
        kernel.process_weights_after_loading = lambda layer, prefix: None
        return kernel
    options = {"weight_prefix": prefix} if "MX" in method else {}
    kernel = getattr(methods, method)(**options)
    if scheme == "W4A8_CHANNEL":
        kernel.is_per_channel_weight = True
    if scheme == "W4A8_DYNAMIC":  # it takes N from the weight's last axis before it transposes, and so loads no groups
        process = kernel._process_scale
        kernel._process_scale = lambda weight, *scales: process(weight.mT, *scales)
    return kernel


def experts(stack, device, rank, path, scheme, method, chip):
    from sglang.srt.layers.moe.moe_runner.base import MoeRunnerConfig
    from sglang.srt.layers.moe.token_dispatcher import StandardDispatchOutput
    from sglang.srt.layers.moe.topk import StandardTopKOutput
    from sglang.srt.layers.quantization.modelslim.modelslim import ModelSlimFusedMoEMethod

    device = stack.enter_context(emulate(chip))
    module, tensors, x = peers.experts(device, scheme)
    config = partial(MoeRunnerConfig, num_experts=peers.EXPERTS, num_local_experts=peers.EXPERTS, top_k=2)
    ids, weights = random_routing(len(x), peers.EXPERTS, 2)
    tokens = StandardDispatchOutput(x, None, StandardTopKOutput(weights, ids, None))

    kernels = {f"{prefix}_kernel": _experts_kernel(scheme, method, prefix) for prefix in ("w13", "w2")}
    their_layer, theirs = peers.holding(tensors, moe_tp_size=1, moe_tp_rank=0, **kernels), ModelSlimFusedMoEMethod(None)
    theirs.create_moe_runner(their_layer, config())
    for prefix in ("w13", "w2"):
        kernels[f"{prefix}_kernel"].process_weights_after_loading(their_layer, prefix)
    our_layer, ours = _our_method(module, config())
    runs = (
        lambda m=m, layer=layer: m.apply(layer, tokens).hidden_states
        for m, layer in ((ours, our_layer), (theirs, their_layer))
    )
    return peers.compare(device, *runs)


def dispatched(stack, device, rank, path, scheme):
    """DeepEP's two kinds of output, as its dispatcher would give them for the type that we ask of it."""
    from sglang.srt.layers.moe.moe_runner.base import MoeRunnerConfig
    from sglang.srt.layers.moe.token_dispatcher import DeepEPLLDispatchOutput, DeepEPNormalDispatchOutput

    module, _, x = peers.experts(device, scheme)
    layer, method = _our_method(module, MoeRunnerConfig(num_experts=8, num_local_experts=peers.EXPERTS, top_k=2))
    counts, asked = torch.tensor([2, 0, 2, 1], dtype=torch.int32), layer.dispatcher.config["dispatcher_output_dtype"]
    want = module(x, torch.arange(peers.EXPERTS).repeat_interleave(counts)[:, None], torch.ones(len(x), 1))
    rows, (ids, weights) = torch.ops.npu.npu_dynamic_quant(x) if asked == "int8" else (x, None), random_routing(5, 8, 2)
    outputs = (
        DeepEPNormalDispatchOutput(*rows, ids, weights, counts.tolist()),
        DeepEPLLDispatchOutput(*rows, ids, weights, counts, 2),
    )
    return asked, [torch.equal(method.apply(layer, output).hidden_states, want) for output in outputs]


def _our_method(module, config):
    from mixedq.engines.ascend.sglang import AscendMoEMethod

    dispatcher = SimpleNamespace(set_quant_config=lambda config: vars(dispatcher).update(config=config))
    layer = SimpleNamespace(mixedq=module, moe_runner_config=config, dispatcher=dispatcher)
    method = AscendMoEMethod(SimpleNamespace(finish=lambda layer: None), "experts", None, module)
    method.create_moe_runner(layer, config)
    method.process_weights_after_loading(layer)
    return layer, method
