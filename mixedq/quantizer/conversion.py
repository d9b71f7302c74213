"""Block after block from the source to the output, once each layer has its scheme."""

import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace

from torch import Tensor

from mixedq.config import HEAD
from mixedq.engines.streaming import Progress
from mixedq.errors import MixedQError
from mixedq.layouts import ExpertsLayout
from mixedq.loader import Loader
from mixedq.quantizer import budget
from mixedq.quantizer.calibration import Calibration, alike, round_layers
from mixedq.quantizer.export import Export, untied
from mixedq.quantizer.source import Hollow, Projection, projections
from mixedq.schemes import Weight


def convert(hollow: Hollow, calibration: Calibration | None, export: Export, progress: Progress) -> None:
    """Without a calibration, and outside the blocks, layers are only rounded."""
    groups = [projections(block) for block in hollow.blocks]
    inside = {layer for group in groups for layer in group}
    last = max((index for index, group in enumerate(groups) if any(layer.is_pending for layer in group)), default=-1)
    groups += [[layer] for layer in hollow.projections if layer not in inside and _is_rewritten(layer)]
    written = set[str]()
    done, total = 0, sum(math.prod(layer.shape) for group in groups for layer in group)
    for index, group in enumerate(groups):
        with hollow.opened(group) as results:
            if calibration and index <= last:
                calibration.fit_block(index)
            for layers in _siblings(group):
                round_layers(layers)
        # A stack of experts is one stored tensor: if any of it changes, all of it is written anew.
        stored = {layer.layer for layer in group if _is_rewritten(layer) or layer in hollow.changed}
        for layer in (layer for layer in group if layer.layer in stored):
            export.add_layer(layer.name, _as_stored(results.pop(layer), layer, hollow))
            written.add(HEAD if layer.name == HEAD else layer.layer)  # a tied head's source is the embedding
        progress(done := done + sum(math.prod(layer.shape) for layer in group), total)
    _export_rest(hollow, written, export)


def _is_rewritten(layer: Projection) -> bool:
    return not (layer.stored.scheme.is_float and (layer.scheme is None or layer.scheme.is_float))


def _siblings(layers: list[Projection]) -> Iterator[list[Projection]]:
    """What is still pending, in the sets that engines fuse."""
    units = defaultdict(list)
    for layer in layers:
        units[budget.fused_name(layer.name)].append(layer)
    return (each for unit in units.values() for each in alike(unit))


def _as_stored(weight: Weight, layer: Projection, hollow: Hollow) -> Weight:
    """A float layer gets back its type, which for a router may be wider than the model's, and its orientation."""
    if not weight.scheme.is_float:
        return weight
    checkpoint, matrix = hollow.config.checkpoint, weight.codes
    is_float = not checkpoint.entry(layer.layer)
    dtype = checkpoint.infos[checkpoint.layers[layer.layer]["weight"]].dtype if is_float else hollow.dtype
    is_transposed = layer.layout.transposed and not isinstance(layer.layout, ExpertsLayout)
    return replace(weight, codes=(matrix.T if is_transposed else matrix).to(dtype))


def _export_rest(hollow: Hollow, written: set[str], export: Export) -> None:
    """All other tensors go across as they are, but for the norms and routers that took up a rescaling."""
    config, checkpoint = hollow.config, hollow.config.checkpoint
    changed: dict[str, Tensor] = {}
    for module in (module for module in hollow.changed if not isinstance(module, Projection)):
        if not (layer := config.names.find(hollow.names[module])):
            raise MixedQError(
                f"{hollow.names[module]} has no stored tensor of its own. Quantize without --calibration."
            )
        own = {part: tensor for part in ("weight", "bias") if (tensor := getattr(module, part, None)) is not None}
        changed |= {checkpoint.layers[layer][part]: tensor for part, tensor in own.items()}
    names = {name for layer, parts in checkpoint.layers.items() if layer not in written for name in parts.values()}
    loader, tied = Loader(config, hollow.dtype, "cpu"), None if HEAD in written else config.tied_embedding
    for name, tensor in loader.feed(checkpoint.read(names)):
        export.add_float(name, changed[name].to(tensor.dtype) if name in changed else tensor)
        if tied and name == f"{tied}.weight" and export.writer.stores_tied_head:
            export.add_float(f"{HEAD}.weight", tensor)
    export.floats += [HEAD] if tied else []
    export.finish(untied(checkpoint.config) if HEAD in export.writer.layers else checkpoint.config)
