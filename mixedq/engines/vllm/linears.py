"""`parallelize` inside vLLM or vLLM-Omni, whose own layers take the place of `nn.Linear`."""

import sys
from collections.abc import Mapping
from typing import Any

from torch import nn
from vllm.config import get_current_vllm_config_or_none
from vllm.model_executor.layers import linear

from mixedq.errors import MixedQError
from mixedq.layers.parallel import ColumnParallel, RowParallel, Style


def replace_linears(model: nn.Module, styles: Mapping[str, Style | None], prefix: str) -> None:
    """Layers on the meta device are left for the engine to load. Others keep their weights, as floats."""
    layers = {
        name: _replacement(model.get_submodule(name), style, f"{prefix}.{name}".strip("."))
        for name, style in styles.items()
    }
    for name, layer in layers.items():
        model.set_submodule(name, layer)


def _replacement(old: Any, style: Style | None, name: str) -> nn.Module:
    if not isinstance(old, nn.Linear):
        raise MixedQError(f"Layer {name} is a {type(old).__name__}, which vLLM has no layer for. Skip it.")
    options = {
        "bias": old.bias is not None, "params_dtype": old.weight.dtype, "prefix": name, "return_bias": False,
        "quant_config": _quant_config() if old.weight.is_meta else None,
    }  # fmt: skip
    inputs, outputs = old.in_features, old.out_features
    layer: Any
    if isinstance(style, ColumnParallel) and style.blocks[1:] and not style.gather_output:
        sizes = [outputs * block // sum(style.blocks) for block in style.blocks]
        layer = linear.MergedColumnParallelLinear(inputs, sizes, **options)
    elif isinstance(style, ColumnParallel):
        layer = linear.ColumnParallelLinear(inputs, outputs, gather_output=style.gather_output, **options)
    elif isinstance(style, RowParallel):
        if style.blocks[1:] and not style.split_input:
            raise MixedQError(f"Layer {name} takes its input in blocks, which vLLM's layers cannot. Give a plan.")
        how = {"input_is_parallel": not style.split_input, "reduce_results": style.reduce}
        layer = linear.RowParallelLinear(inputs, outputs, skip_bias_add=not style.reduce, **how, **options)
    else:
        layer = linear.ReplicatedLinear(inputs, outputs, **options)
    for part, tensor in () if old.weight.is_meta else old.named_parameters():
        getattr(layer, part).weight_loader(getattr(layer, part), tensor.detach())
    if not old.weight.is_meta:
        layer.to(old.weight.device).quant_method.process_weights_after_loading(layer)
    return layer


def _quant_config() -> Any:
    omni = sys.modules.get("vllm_omni.diffusion.config")
    if diffusion := omni and omni.get_current_diffusion_config_or_none():
        return diffusion.quantization_config
    return getattr(get_current_vllm_config_or_none(), "quant_config", None)
