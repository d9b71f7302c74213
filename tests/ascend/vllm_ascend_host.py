"""Lets the official vllm-ascend and vLLM wheels build and run a model on a CPU, with the emulator as their NPU.

Real: the platform's configuration, the loader, the models, and vllm-ascend's linear, norm and MoE layers with their
dispatcher. Stand-ins: streams and events, attention, the rotary embedding, and the operators below, which
vllm-ascend compiles itself or which do no quantized arithmetic.
"""

import importlib.abc
import os
import pickle
import sys
from functools import partial
from importlib.machinery import ModuleSpec
from types import SimpleNamespace
from unittest import mock

import torch

from tests.ascend import peers
from tests.ascend.emulator import WHEELS

FORKS_RANKS = True


class _Absent(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    """Packages that need the vendor's toolkit can be imported, and do nothing."""

    def find_spec(self, name, path, target=None):
        if name.startswith(("torch_npu.", "torchair", "gguf", "vllm._C")):
            return ModuleSpec(name, self, is_package=True)
        return None

    def create_module(self, spec):
        return mock.MagicMock(__name__=spec.name, __spec__=spec, __path__=[])

    def exec_module(self, module):
        pass


def rms_norm(x, weight, epsilon):
    return torch.nn.functional.rms_norm(x.float(), x.shape[-1:], weight.float(), epsilon).to(x.dtype), None


def add_rms_norm(x, residual, weight, epsilon):
    return rms_norm(x + residual, weight, epsilon)[0], None, x + residual


def gating_top_k(x, *, k, renorm, **options):
    assert (options["norm_type"], options["group_count"], options["bias_opt"]) == (0, 1, None)
    weights, ids = x.float().softmax(-1).topk(k)
    return (weights / weights.sum(-1, keepdim=True) if renorm else weights).to(x.dtype), ids, None


def fused_swiglu(x, weight, weight_scale, x_scale, group_list, bias=None, swiglu_limit=0):
    fused = torch.ops.npu.npu_grouped_matmul_swiglu_quant_v2
    return *fused(x, [weight], [weight_scale], x_scale, group_list, weight_assist_matrix=bias), None


def gating_top_k_on_an_a5(x, *, bias, **options):
    return gating_top_k(x, bias_opt=bias, **options)


def gating_top_k_softmax(x, k):
    weights, ids = x.float().softmax(-1).topk(k)
    return weights.to(x.dtype), ids.int(), None


def routing_on_a_310p(*arguments, **options):
    """That chip returns its totals unasked, which the meta function does not know."""
    return torch.ops.npu.npu_moe_init_routing_v2(*arguments, **options, expert_tokens_num_flag=True)


def fused_swiglu_v2(swiglu_limit, **options):
    return torch.ops.npu.npu_grouped_matmul_swiglu_quant_v2(**options)


def swiglu_group_quant(x, dst_type, **_):
    return *torch.ops.npu.npu_dynamic_mx_quant(torch.ops.npu.npu_swiglu(x), dst_type=dst_type), None


def attend(layer, *qkv):
    q, k, v = (tensor.view(len(tensor), -1, layer.head_size).transpose(0, 1).float() for tensor in qkv)
    out = torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
    return out.transpose(0, 1).flatten(1).to(qkv[0].dtype)


def start():
    """Call inside `emulate`, before anything imports vLLM."""
    sys.path[:0] = [str(WHEELS / "vllm-0.23.0"), str(WHEELS / "vllm_ascend-0.23.0")]
    sys.meta_path.insert(0, _Absent())
    torch_npu = sys.modules["torch_npu"]
    vars(torch_npu).update(__path__=[], _C=mock.MagicMock(), npu_rms_norm=rms_norm, npu_add_rms_norm=add_rms_norm)
    vars(torch_npu).update(
        npu_moe_gating_top_k=gating_top_k_on_an_a5, npu_moe_gating_top_k_softmax=gating_top_k_softmax
    )
    torch.npu = mock.MagicMock(Event=mock.MagicMock, Stream=mock.MagicMock, **vars(torch_npu.npu))
    torch.Tensor.npu = lambda tensor: tensor
    vars(torch.ops._C_ascend).update(
        grouped_matmul_swiglu_quant_weight_nz=fused_swiglu,
        grouped_matmul_swiglu_quant_v2=fused_swiglu_v2,
        npu_swiglu_group_quant=swiglu_group_quant,
        moe_gating_top_k=gating_top_k,
        npu_moe_init_routing_custom=torch.ops.npu.npu_moe_init_routing_v2,
    )

    import vllm.platforms
    from vllm_ascend.platform import NPUPlatform

    class Platform(NPUPlatform):
        device_type, dispatch_key = "cpu", "CPU"

        @classmethod
        def get_device_communicator_cls(cls):
            return "vllm.distributed.device_communicators.base_device_communicator.DeviceCommunicatorBase"

    vllm.platforms._current_platform = Platform()

    from vllm.utils import torch_utils

    define = torch_utils.direct_register_custom_op
    torch_utils.direct_register_custom_op = lambda *args, **kwargs: define(*args, **kwargs | {"dispatch_key": "CPU"})

    from vllm.model_executor.models import registry
    from vllm_ascend.ops import register_custom_ops
    from vllm_ascend.ops.fused_moe import moe_comm_method
    from vllm_ascend.quantization.methods import w4a8, w8a8_dynamic

    from mixedq.engines.vllm import register

    # Of the dispatchers, only the one that gathers runs without the vendor's collectives.
    vars(moe_comm_method).update(dict.fromkeys(("AlltoAllCommImpl", "MC2CommImpl", "FusedMC2CommImpl"), mock.Mock()))
    w4a8.get_mc2_group = w8a8_dynamic.get_mc2_group = lambda: None
    torch.ops.vllm.quantize = register_custom_ops._quantize_impl  # so that a trace sees what it calls
    registry._run_in_subprocess = lambda function: function()
    register()
    Platform.device_name = "cpu"  # from here on it names torch devices


def _switch(device, chip):
    """vllm-ascend is built for one chip, and was imported as for an A2."""
    from vllm_ascend import utils
    from vllm_ascend.device import device_op

    device.chip, device.config.allow_internal_format = chip, True
    utils._ascend_device_type = utils.AscendDeviceType[{"310p": "_310P"}.get(chip, chip.upper())]
    for name, module in list(sys.modules.items()):
        if name.startswith("vllm_ascend.") and "DeviceOperator" in vars(module):
            module.DeviceOperator = device_op.get_device_adaptor()
    if chip == "310p":
        sys.modules["torch_npu"].npu_moe_init_routing_v2 = routing_on_a_310p


def _enter(stack, device, rank, path, model, chip="a2", ranks=1, quantization="mixedq", **options):
    """What vllm-ascend's front end and worker do before a model is loaded."""
    from vllm.config import set_current_vllm_config
    from vllm.distributed import ensure_model_parallel_initialized, init_distributed_environment
    from vllm.engine.arg_utils import EngineArgs
    from vllm.model_executor.layers.attention import Attention
    from vllm_ascend import utils
    from vllm_ascend.ascend_config import init_ascend_config
    from vllm_ascend.distributed.parallel_state import init_ascend_model_parallel

    _switch(device, chip)
    config = EngineArgs(
        model, dtype=peers.dtype_on(device), quantization=quantization, skip_tokenizer_init=True, enforce_eager=True,
        max_model_len=64, tensor_parallel_size=ranks, distributed_executor_backend="mp", **options,
    ).create_engine_config()  # fmt: skip
    config.quant_config = pickle.loads(pickle.dumps(config.quant_config))
    stack.enter_context(set_current_vllm_config(config))
    utils.register_ascend_customop(config)
    utils.set_weight_prefetch_method(init_ascend_config(config).weight_prefetch_config)
    init_distributed_environment(ranks, rank, f"file://{path}.rendezvous", rank, "gloo")
    ensure_model_parallel_initialized(ranks, 1)
    init_ascend_model_parallel(config.parallel_config)
    Attention.forward = attend
    rotary = utils.REGISTERED_ASCEND_OPS["RotaryEmbedding"]
    rotary.forward = rotary.forward_native
    return config


def serve(stack, device, rank, path, ids, recipe=None, **options):
    """The logits, the classes of the first block's layers and of the head's method, and which layers are ours."""
    from vllm.model_executor.model_loader import get_model
    from vllm_ascend.ascend_forward_context import set_ascend_forward_context

    os.environ.update({"MIXEDQ_RECIPE": recipe} if recipe else {})
    config = _enter(stack, device, rank, path, **options)
    if options.get("enable_expert_parallel"):  # the dispatcher leaves the rows of other ranks' experts unfilled
        device.tolerated.add("groups: cover all rows")
    model = get_model(vllm_config=config)
    block = model.model.layers[0]
    with torch.inference_mode(), set_ascend_forward_context(None, config, len(ids)):
        logits = model.compute_logits(model(torch.tensor(ids), torch.arange(len(ids))))
    classes = sorted({type(module).__name__ for module in (*block.modules(), model.lm_head.quant_method)})
    claimed = [name for name, module in block.named_modules() if hasattr(module, "mixedq")]
    return {"logits": logits.tolist(), "classes": classes, "claimed": claimed}


def _own_scheme(config, chip, scheme, kind):
    from vllm_ascend._310p.quantization.methods.registry import get_scheme_class as on_a_310p
    from vllm_ascend.quantization.methods import get_scheme_class

    group = 0 if scheme == "W4A8_CHANNEL" else 64 if scheme in ("W4A8_DYNAMIC", "W4A16") else 32
    config.quant_config = SimpleNamespace(quant_description={"version": "1.0.0", "group_size": group})
    if scheme.endswith("UE8M0"):  # only DeepSeek-V4 gets these
        vars(config.model_config.hf_config).update(o_groups=1, o_lora_rank=1)
        return get_scheme_class("FP8", "ds_linear" if kind == "linear" else "w4a8_moe")({})
    return (on_a_310p if chip == "310p" else get_scheme_class)(scheme.replace("CHANNEL", "DYNAMIC"), kind)()


def linear(stack, device, rank, path, model, scheme, chip):
    """Without a bias, and with one."""
    config, results = _enter(stack, device, rank, path, model, chip), []
    for has_bias in (False, True):
        (ours, layer, x, bias), kernel = (
            peers.linear(device, scheme, has_bias),
            _own_scheme(config, chip, scheme, "linear"),
        )
        kernel.process_weights_after_loading(layer)
        results.append(peers.compare(device, ours, partial(kernel.apply, layer, x, bias)))
    return results


def experts(stack, device, rank, path, model, scheme, chip):
    """Both methods, through the engine's own selection, dispatcher and combining."""
    from vllm_ascend.ascend_forward_context import MoECommType, set_ascend_forward_context
    from vllm_ascend.ops.fused_moe import moe_comm_method, moe_mlp

    from mixedq.engines.ascend.vllm_methods import AscendMoEMethod

    config, count = _enter(stack, device, rank, path, model, chip), peers.EXPERTS
    moe = SimpleNamespace(experts_per_token=2, num_experts=count, num_local_experts=count)
    communicator = moe_comm_method.AllGatherCommImpl
    if chip == "310p":
        from vllm_ascend._310p.fused_moe.moe_comm_method import AllGatherCommImpl310 as communicator
    moe_comm_method._MoECommMethods[MoECommType.ALLGATHER] = communicator(moe)
    moe_mlp.enable_custom_op, moe_mlp.HAS_TRITON = lambda: True, False

    module, tensors, x = peers.experts(device, scheme)
    tensors |= {f"{name}_packed": tensors[name] for name in ("w13_weight", "w2_weight") if scheme == "W4A16"}
    layer = peers.holding(tensors, mixedq=module, swiglu_limit=0, tid2eid=None, apply_router_weight_on_input=False)
    methods = AscendMoEMethod(moe, SimpleNamespace(finish=lambda layer: None), "experts", None, module)
    methods = methods, _own_scheme(config, chip, scheme, "moe")
    for method in methods:
        method.process_weights_after_loading(layer)
    options = {"top_k": 2, "renormalize": True, "use_grouped_topk": False, "num_experts": count}
    options |= {"router_logits": x[:, :count].contiguous(), "enable_force_load_balance": False}
    with set_ascend_forward_context(None, config, len(x)):
        return peers.compare(device, *(lambda m=m: m.apply(layer, x.clone(), **options).routed_out for m in methods))
