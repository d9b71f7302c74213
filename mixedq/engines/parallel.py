"""Tensor parallelism for any module tree."""

import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch
import torch.distributed as dist

from mixedq.backends import best_device
from mixedq.config import MixedQConfig
from mixedq.engines.modules import become, find_layers, float_weight, quantize, require_values
from mixedq.engines.plans import Parallelism, Plan, choose_styles, matching, parallel_linear, with_blocks
from mixedq.engines.sealing import seal
from mixedq.engines.streaming import Model, fill
from mixedq.errors import MixedQError
from mixedq.layers import ParallelLinear, QuantizedLinear
from mixedq.layouts import LinearLayout
from mixedq.loader import pick_rows
from mixedq.schemes import Weight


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
    layouts = {name: layout for name, _, layout in find_layers(module) if isinstance(layout, LinearLayout)}
    skipped = matching([skip] if isinstance(skip, str) else skip, layouts, "the skip list")
    kept = {name: layout for name, layout in layouts.items() if name not in skipped}
    styles = {
        name: with_blocks(name, style, []) if plan else style
        for name, style in choose_styles(module, layouts if plan else kept, plan, ranks).items()
        if name in kept
    }
    if in_engine:
        from mixedq.engines.engine_linears import replace_linears

        replace_linears(module, {name: styles.get(name) for name in kept}, prefix)
        return module
    splits = {}
    for name, style in styles.items() if ranks > 1 else ():
        layer: Any = module.get_submodule(name)
        require_values(name, layer)
        if isinstance(layer, ParallelLinear):
            raise MixedQError(f"Layer {name} is already split over ranks.")
        splits[name] = parallel_linear(
            name, kept[name], style, layer.weight.dtype, device or layer.weight.device, group
        )
    if recipe is not None:
        quantize(module, recipe, skip=skipped.keys())
    for name, split in splits.items():
        split.load(pick_rows(_weights(module.get_submodule(name), kept[name]), split.rows))
        become(module.get_submodule(name), split)
    seal(module)
    return module.to(device) if device else module


@contextmanager
def launched_ranks(device: str | None = None) -> Iterator[tuple[int, bool, str | None]]:
    """Join the ranks that torchrun started, if any. Yield this rank, whether there are others, and its device."""
    if int(os.environ.get("WORLD_SIZE", "1")) == 1 or not dist.is_torchelastic_launched():
        yield 0, False, device
        return
    kind = torch.device(device or best_device()).type
    if kind != "cpu":
        torch.accelerator.set_device_index(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group(dist.get_default_backend_for_device(kind))
    try:
        seed = torch.randint(2**62, ()).to(kind)
        dist.broadcast(seed, 0)
        torch.manual_seed(int(seed))  # all ranks must sample the same tokens
        yield dist.get_rank(), True, kind
    finally:
        dist.destroy_process_group()


def _in_vllm() -> bool:
    state = sys.modules.get("vllm.distributed.parallel_state")
    return getattr(state, "_TP", None) is not None  # vLLM-Omni sets up this group and not all of vLLM's others


def _weights(layer: Any, layout: LinearLayout) -> list[Weight]:
    if not isinstance(layer, QuantizedLinear):
        return [float_weight(layer.weight.T if layout.transposed else layer.weight, layer.bias)]
    weights = list(layer.unpack().values())
    if layer.bias is None:
        return weights
    biases = layer.bias.split([weight.shape[0] for weight in weights])
    return [replace(weight, bias=bias) for weight, bias in zip(weights, biases, strict=True)]
