"""`mixedq.parallelize`."""

import os
import sys
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist

from mixedq.backends import best_device
from mixedq.config import MixedQConfig
from mixedq.engines.modules import become, find_layers, require_values, weights_of
from mixedq.engines.parallel import Parallelism, Plan
from mixedq.engines.parallel.plans import choose_styles, parallel_linear, skipped_layers, with_blocks
from mixedq.engines.quantizing import quantize
from mixedq.engines.sealing import seal
from mixedq.engines.streaming import Model, fill
from mixedq.errors import MixedQError
from mixedq.layers import ParallelLinear
from mixedq.layouts import LinearLayout
from mixedq.loader import pick_rows


def parallelize(
    module: Model,
    plan: Plan | None = None,
    *,
    skip: Sequence[str] = (),
    checkpoint: str | os.PathLike[str] | None = None,
    recipe: str | os.PathLike[str] | None = None,
    device: torch.device | str | None = None,
    group: dist.ProcessGroup | None = None,
    prefix: str = "",
) -> Model:
    """Split a module's linear layers over the ranks in place, by `plan` or else by the model's own. Return it.

    A module on the meta device is filled from `checkpoint`. Inside vLLM or vLLM-Omni the layers become the engine's,
    which loads and quantizes them; `prefix` is then the module's name in the engine's model.
    """
    in_engine = _in_vllm()
    if in_engine and (checkpoint or recipe or group or device):
        raise MixedQError("Inside vLLM, the engine chooses the checkpoint, recipe, ranks and device. Leave them out.")
    if checkpoint is not None:
        parallelism, config = Parallelism(group, plan), MixedQConfig.from_pretrained(checkpoint, recipe)
        return fill(module, config, device or best_device(), skip=skip, parallelism=parallelism)
    ranks = sys.modules["vllm.distributed"].get_tp_group().world_size if in_engine else Parallelism(group).ranks
    layouts = {name: layout for name, _, layout in find_layers(module)}
    skipped = skipped_layers(skip, layouts)
    kept = {name: own for name, own in layouts.items() if isinstance(own, LinearLayout) and name not in skipped}
    styles = choose_styles(module, layouts, skipped, plan, ranks)
    styles = {name: with_blocks(name, style, []) if plan else style for name, style in styles.items()}
    if in_engine:
        from mixedq.engines.vllm.linears import replace_linears

        replace_linears(module, {name: styles.get(name) for name in kept}, prefix)
        return module
    splits = {}
    for name, style in styles.items() if ranks > 1 else ():
        layer: Any = module.get_submodule(name)
        require_values(name, layer)
        if isinstance(layer, ParallelLinear):
            raise MixedQError(f"Layer {name} is already split over ranks.")
        weight = layer.weight
        splits[name] = parallel_linear(name, kept[name], style, weight.dtype, device or weight.device, group)
    if recipe is not None:
        quantize(module, recipe, skip=skipped)
    for name, split in splits.items():
        split.load(pick_rows(weights_of(module.get_submodule(name), kept[name]), split.rows))
        become(module.get_submodule(name), split)
    seal(module)
    return module.to(device) if device else module


def _in_vllm() -> bool:
    state = sys.modules.get("vllm.distributed.parallel_state")
    return getattr(state, "_TP", None) is not None  # vLLM-Omni sets up this group and not all of vLLM's others
