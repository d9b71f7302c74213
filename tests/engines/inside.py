"""Run in an engine's worker on a loaded model, for the paths that its CPU stand-in cannot serve.

Each function takes the model and the arguments of the engine's `load_model`.
"""

from copy import copy

import torch


def cache_scales(model, loading):
    layers = [layer for layer in model.modules() if type(layer).__name__ in ("Attention", "RadixAttention")]
    prefix = "_" if "vllm_config" in loading else ""
    return [[getattr(layer, f"{prefix}{role}_scale_float") for role in "kv"] for layer in layers]


def vision_features(model, loading, pixels, grid):
    if not (config := loading.get("vllm_config")):
        return model.visual(torch.tensor(pixels), torch.tensor(grid)).tolist()
    from vllm.model_executor.layers.rotary_embedding import _ROPE_DICT
    from vllm.model_executor.model_loader import get_model

    # The front end, which has no image processor here, was told to leave the tower out.
    config.model_config.multimodal_config.language_model_only = False
    _ROPE_DICT.clear()  # it holds the dropped tower's meta tensors
    config.compilation_config.static_forward_context.clear()
    return get_model(vllm_config=config).visual(torch.tensor(pixels), grid).tolist()


def draft_layer(model, loading, x):
    """Load the MTP draft as the engine does, and run its experts."""
    if config := loading.get("vllm_config"):
        from vllm.config import SpeculativeConfig
        from vllm.model_executor.model_loader import get_model

        target = {"target_model_config": config.model_config, "target_parallel_config": config.parallel_config}
        config.speculative_config = SpeculativeConfig(method="mtp", num_speculative_tokens=1, **target)
        draft = get_model(vllm_config=config, model_config=config.speculative_config.draft_model_config)
    else:
        from sglang.srt.configs.load_config import LoadConfig
        from sglang.srt.configs.model_config import ModelConfig
        from sglang.srt.model_loader.loader import DefaultModelLoader

        path = loading["model_config"].model_path
        options = copy(loading) | {
            "model_config": ModelConfig(path, dtype="float32", quantization="mixedq", is_draft_model=True)
        }
        draft = DefaultModelLoader(LoadConfig()).load_model(**options)
    routing = torch.tensor([[0, 3]], dtype=torch.int32), torch.tensor([[0.5, 0.25]])
    experts = [layer.mixedq for layer in draft.modules() if hasattr(getattr(layer, "mixedq", None), "gating")]
    return [module(torch.tensor(x), *routing).tolist() for module in experts]


def deepep(model, loading, x, ids, weights):
    """The first experts' results in DeepEP's two modes, with this process as the only rank."""
    from sglang.srt.layers.moe.token_dispatcher import DeepEPLLDispatchOutput, DeepEPNormalDispatchOutput

    layer = model.model.layers[0].mlp.experts
    x, ids, weights = map(torch.tensor, (x, ids, weights))
    normal = layer.quant_method.apply(layer, DeepEPNormalDispatchOutput(x, None, ids, weights, []))
    places = [(ids == expert).nonzero(as_tuple=True) for expert in range(layer.num_experts)]
    slots = torch.full((len(places), len(x), x.shape[1]), torch.nan)
    for own, (tokens, _) in zip(slots, places, strict=True):
        own[: len(tokens)] = x[tokens]
    counts = torch.tensor([len(tokens) for tokens, _ in places], dtype=torch.int32)
    low_latency = layer.quant_method.apply(layer, DeepEPLLDispatchOutput(slots, None, ids, weights, counts, 1))
    combined = torch.zeros_like(x)
    for own, (tokens, choices) in zip(low_latency.hidden_states, places, strict=True):
        combined[tokens] += own[: len(tokens)] * weights[tokens, choices, None]
    return normal.hidden_states.tolist(), combined.tolist()
