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
from tests.ascend.emulator import WHEELS, Trace, emulate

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
    torch.npu = mock.MagicMock(Event=mock.MagicMock, Stream=mock.MagicMock, **vars(torch_npu.npu))
    torch.Tensor.npu = lambda tensor: tensor
    vars(torch.ops._C_ascend).update(
        grouped_matmul_swiglu_quant_weight_nz=fused_swiglu,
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


def _enter(stack, rank, path, model, ranks=1, quantization="mixedq", **options):
    """What vllm-ascend's front end and worker do before a model is loaded."""
    from vllm.config import set_current_vllm_config
    from vllm.distributed import ensure_model_parallel_initialized, init_distributed_environment
    from vllm.engine.arg_utils import EngineArgs
    from vllm.model_executor.layers.attention import Attention
    from vllm_ascend import utils
    from vllm_ascend.ascend_config import init_ascend_config
    from vllm_ascend.distributed.parallel_state import init_ascend_model_parallel

    config = EngineArgs(
        model, dtype="bfloat16", quantization=quantization, skip_tokenizer_init=True, enforce_eager=True,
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
    """The logits, the classes of the first block's layers, and what its experts launch."""
    from vllm.model_executor.model_loader import get_model
    from vllm_ascend.ascend_forward_context import set_ascend_forward_context

    os.environ.update({"MIXEDQ_RECIPE": recipe} if recipe else {})
    config = _enter(stack, rank, path, **options)
    device.config.allow_internal_format = True
    if options.get("enable_expert_parallel"):  # the dispatcher leaves the rows of other ranks' experts unfilled
        device.tolerated.add("groups: cover all rows")
    model = get_model(vllm_config=config)
    block = model.model.layers[0]
    with torch.inference_mode():
        with set_ascend_forward_context(None, config, len(ids)):
            hidden = model(torch.tensor(ids), torch.arange(len(ids)))
            logits = model.compute_logits(hidden)
        with set_ascend_forward_context(None, config, len(ids)), Trace() as trace:
            if hasattr(block.mlp, "experts"):  # the layer's own call is one opaque operator
                block.mlp.experts.forward_impl(hidden, block.mlp.gate(hidden)[0])
    classes = sorted({type(module).__name__ for module in block.modules()})
    return {"logits": logits.tolist(), "classes": classes, "calls": trace.calls}


def linear(stack, device, rank, path, model, scheme, chip="a2"):
    from vllm_ascend.quantization.methods import get_scheme_class

    device, config = stack.enter_context(emulate(chip)), _enter(stack, rank, path, model)
    config.quant_config = SimpleNamespace(
        quant_description={"version": "1.0.0", "group_size": 32 if "MX" in scheme else 64}
    )
    ours, tensors, x = peers.linear(scheme)
    kernel, layer = get_scheme_class(scheme, "linear")(), peers.holding(tensors, params_dtype=peers.DTYPE, bias=None)
    if scheme == "W8A16":  # its loader holds these in the model's type
        layer.weight_scale.data, layer.weight_offset.data = layer.weight_scale.to(x), layer.weight_offset.to(x)
    kernel.process_weights_after_loading(layer)
    return peers.compare(device, partial(ours, x), partial(kernel.apply, layer, x))
