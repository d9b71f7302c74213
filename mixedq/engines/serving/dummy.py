"""Random weights, for the engines' dummy load format. With a recipe, a folder needs only its config.json."""

from collections.abc import Sequence

from mixedq.backends.samples import random_expert, random_weight
from mixedq.layers import QuantizedExperts, QuantizedLinear
from mixedq.layouts import ExpertsLayout, LinearLayout
from mixedq.loader import Loader
from mixedq.names import stays_float
from mixedq.schemes import FLOAT, LinearScheme, MoEScheme


def schemes(loader: Loader, name: str, layout: LinearLayout) -> list[LinearScheme]:
    """One for each shard."""
    return [_scheme(loader, shard, layout.is_head) for shard in loader.config.names.shards(name, layout.fused)]


def fill_linear(loader: Loader, name: str, layout: LinearLayout, sizes: Sequence[int], module: QuantizedLinear) -> None:
    kinds = schemes(loader, name, layout)
    if len(kinds) != len(sizes) or len(kinds) == 1:
        kinds, sizes = kinds[:1], [module.out_features]
    shards = zip(kinds, sizes, strict=True)
    bias = bool(layout.bias)
    module.load([random_weight(kind, size, layout.inputs, bias, device=module.device) for kind, size in shards])


def experts(loader: Loader, name: str, layout: ExpertsLayout) -> QuantizedExperts | None:
    if all(scheme.is_float for scheme in _moe_scheme(loader, name, layout, 0).projections.values()):
        return None
    held = len(layout.held or range(layout.experts))
    return QuantizedExperts(held, layout.gating, loader.dtype, loader.device, layout.split)


def fill_experts(loader: Loader, name: str, layout: ExpertsLayout, module: QuantizedExperts) -> None:
    for slot, index in enumerate(layout.held or range(layout.experts)):
        scheme = _moe_scheme(loader, name, layout, index)
        module.add(slot, random_expert(scheme, layout.hidden, layout.width, layout.bias, index, module.device))
    module.finish()


def _moe_scheme(loader: Loader, name: str, layout: ExpertsLayout, index: int) -> MoEScheme:
    kinds = {role: _scheme(loader, f"{name}.{index}.{role}_proj") for role in layout.shapes}
    return MoEScheme(kinds.get("gate"), kinds["up"], kinds["down"])


def _scheme(loader: Loader, name: str, is_head: bool = False) -> LinearScheme:
    config, layer = loader.config, loader.config.names.find(name)
    if wanted := config.wanted(layer or name, is_head):
        return wanted
    if layer:
        return config.checkpoint.stored(layer).scheme
    entry = config.checkpoint.format.describe(name)
    return entry.scheme if entry and (entry.explicit or not stays_float(name)) else FLOAT
