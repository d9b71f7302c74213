"""Runs vLLM-Omni's own config factory, loader, Flux pipeline and layers on the CPU. test_omni.py starts it."""

import json
import os
import pickle
import sys
import traceback
from contextlib import contextmanager
from pathlib import Path

import torch
from safetensors.torch import load_file
from torch import nn
from vllm.config import DeviceConfig, LoadConfig, VllmConfig
from vllm.model_executor.models.utils import AutoWeightsLoader
from vllm_omni.diffusion.attention.backends.sdpa import SDPAImpl
from vllm_omni.diffusion.config import set_current_diffusion_config
from vllm_omni.diffusion.data import DiffusionParallelConfig, OmniDiffusionConfig
from vllm_omni.diffusion.distributed import parallel_state
from vllm_omni.diffusion.forward_context import get_forward_context, set_forward_context
from vllm_omni.diffusion.model_loader.diffusers_loader import DiffusersPipelineLoader
from vllm_omni.platforms import current_omni_platform
from vllm_omni.plugins import load_omni_general_plugins

import mixedq
from mixedq.layers.step import STEP

RANK, RANKS = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
CPU = torch.device("cpu")


def set_up(folder):
    """vLLM-Omni has no CPU platform, so the test names its attention backend and joins the ranks."""
    attention = "vllm_omni.diffusion.attention.backends.sdpa.SDPABackend"
    type(current_omni_platform).get_diffusion_attn_backend_cls = classmethod(lambda *_, **__: attention)
    type(current_omni_platform).get_device_count = classmethod(lambda _: RANKS)
    SDPAImpl.forward = SDPAImpl.forward_cuda  # plain torch
    load_omni_general_plugins()
    torch.distributed.init_process_group("gloo", f"file://{folder}/rendezvous", world_size=RANKS, rank=RANK)
    with set_forward_context(VllmConfig(device_config=DeviceConfig(CPU))):
        parallel_state.init_distributed_environment(RANKS, RANK, backend="gloo")
        parallel_state.initialize_model_parallel(tensor_parallel_size=RANKS, backend="gloo")


@contextmanager
def engine(model, quantization):
    parallel = DiffusionParallelConfig(tensor_parallel_size=RANKS)
    config = OmniDiffusionConfig(
        model=model, dtype=torch.float32, quantization_config=quantization, parallel_config=parallel
    )
    config.enrich_config()
    config = pickle.loads(pickle.dumps(config))  # as it reaches a worker
    with set_forward_context(VllmConfig(device_config=DeviceConfig(CPU)), config), torch.no_grad():
        yield config


def serve(model, quantization, inputs, steps=0):
    inputs = load_file(inputs)
    with engine(model, quantization) as config:
        pipeline = DiffusersPipelineLoader(LoadConfig(), config).load_model("cpu", device=CPU)
        result = {"schemes": {layer.name: layer.scheme for layer in mixedq.report(pipeline.transformer)}}
        context = get_forward_context()
        for name, index in (("first", 0), ("middle", 5)):
            context.denoise_step_idx, context.total_denoise_steps = index, 10
            result[name] = pipeline.transformer(**inputs).sample
        context.denoise_step_idx = context.total_denoise_steps = None
        if steps:
            result["modes"] = modes = []
            pipeline.transformer.proj_out.register_forward_hook(lambda *_: modes.append(STEP.floating is True))
            pipeline.scheduler.set_timesteps(steps)
            pipeline._interrupt, pipeline._joint_attention_kwargs = False, None
            text, pooled, ids = inputs["encoder_hidden_states"], inputs["pooled_projections"], inputs["txt_ids"]
            latents, timesteps = inputs["hidden_states"], pipeline.scheduler.timesteps
            pipeline.diffuse(
                text, pooled, -text, -pooled, latents, inputs["img_ids"], ids, ids, timesteps, True, None, 2
            )
            modes.append(STEP.floating is True)
    return result


def split(model, recipe):
    """A module tree of the user's, in a pipeline that the engine loads."""

    class Pipeline(nn.Module):
        def __init__(self):
            super().__init__()
            self.weights_sources = [DiffusersPipelineLoader.ComponentSource(model, "tree", None, "transformer.")]
            with torch.device("meta"):
                tree = nn.Sequential(*(nn.Linear(64, 64) for _ in range(6)))
            plan = {"0": "colwise", "1": "rowwise", "2": "colwise_gather_output", "3": "rowwise_split_input"}
            self.transformer = mixedq.parallelize(tree, plan | {"5": mixedq.RowParallel(True, reduce=False)})

        def load_weights(self, weights):
            return AutoWeightsLoader(self).load_weights(weights)

    with engine(model, {"method": "mixedq", "recipe": recipe}) as config, set_current_diffusion_config(config):
        DiffusersPipelineLoader(LoadConfig(), config).load_weights(pipeline := Pipeline())
        tree = pipeline.transformer
        torch.distributed.all_reduce(output := tree(torch.linspace(-1, 1, 128).view(2, 64)))
        held = nn.Sequential(nn.Linear(8, 12), nn.Linear(12, 8))
        for index, parameter in enumerate(held.parameters()):
            parameter.copy_(torch.arange(parameter.numel()).add(index).sin().view(parameter.shape))
        whole = held(torch.ones(1, 8))
        parted = mixedq.parallelize(held, {"0": "colwise", "1": "rowwise"})(torch.ones(1, 8))
        return {
            "held": (parted, whole),
            "classes": [type(layer).__name__ for layer in tree],
            "output": output + tree[5].bias.data,
        }


if __name__ == "__main__":
    folder, results = Path(sys.argv[1]), {}
    set_up(folder)
    for name, (function, arguments) in json.loads((folder / "cases.json").read_text()).items():
        try:
            results[name] = globals()[function](**arguments)
        except Exception as error:
            results[name] = {"error": f"{type(error).__name__}: {error}", "trace": traceback.format_exc()}
    torch.save(results, folder / f"results{RANK}.pt")
