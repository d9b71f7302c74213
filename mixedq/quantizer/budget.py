"""Choosing each layer's scheme within a budget of bits."""

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch

from mixedq.errors import MixedQError
from mixedq.names import FUSED, normal
from mixedq.quantizer.plan import Planner
from mixedq.quantizer.source import Projection
from mixedq.quantizer.writers.base import Form

Unit = tuple[Projection, ...]  # layers that engines run as one, and that so get one scheme
Option = dict[Projection, Form]
# Each rung takes its first scheme that fits. Float inputs lose least.
LADDER = (
    *(tuple(f"{family}:{group}" for family in ("W4A16", "W4A8")) for group in ("channel", "g128", "g64", "g32")),
    ("W8A16", "W8A8", "FP8"),
    ("FLOAT",),
)


def fused_name(layer: str) -> str:
    """The layer that engines make of this one and its siblings."""
    parent, _, leaf = normal(layer).rpartition(".")
    return f"{parent}.{next((name for name, parts in FUSED.items() if leaf in parts), leaf)}"


def options(layers: list[Projection], planner: Planner, ladder: Sequence[Sequence[str]]) -> dict[Unit, list[Option]]:
    """For each unit, the forms that its layers can take together."""
    units: dict[str, list[Projection]] = defaultdict(list)
    for layer in layers:
        before, experts, _ = layer.name.partition(".experts.")
        # Stock Transformers takes the experts of all blocks to have one scheme.
        units[("" if planner.portable else before) + experts if experts else fused_name(layer.name)].append(layer)
    found: dict[Unit, list[Option]] = {}
    for unit in map(tuple, units.values()):
        found[unit], reasons = [], []
        for rung in ladder:
            for text in rung:
                forms: dict[Projection, Any] = {layer: planner.form(text, layer) for layer in unit}
                refusals = [f"{text}: {form}" for form in forms.values() if isinstance(form, str)]
                if not refusals:
                    found[unit].append(forms)
                    break
                reasons.append(refusals[0])
        if not found[unit]:
            raise MixedQError(f"No scheme fits layer {unit[0].name}. {reasons[0]}.")
    return found


def size(option: Option, dtype: torch.dtype) -> int:
    return sum(form.scheme.nbytes(*layer.shape, dtype) for layer, form in option.items())


def allowance(bits: float, choices: dict[Unit, list[Option]], dtype: torch.dtype) -> int:
    """The budget in bytes, if it can be met."""
    weights = sum(math.prod(layer.shape) for unit in choices for layer in unit)
    least = sum(min(size(option, dtype) for option in each) for each in choices.values())
    if not least <= bits * weights / 8 or bits > 8 * dtype.itemsize:
        raise MixedQError(
            f"A budget of {bits:g} bits is impossible. With these schemes and their scales, this model takes from "
            f"{math.ceil(800 * least / weights) / 100:.2f} to {8 * dtype.itemsize} bits a weight."
        )
    return int(bits * weights / 8)


def choose(points: Sequence[Sequence[tuple[int, float]]], budget: int) -> list[int]:
    """For each unit, which of its (bytes, loss) to take. From the smallest, buy what saves most loss for each byte."""
    chosen = [own.index(min(own)) for own in points]
    left = budget - sum(own[index][0] for own, index in zip(points, chosen, strict=True))
    while True:
        upgrades = [
            ((own[now][1] - loss) / (nbytes - own[now][0]), unit, index, nbytes - own[now][0])
            for unit, (own, now) in enumerate(zip(points, chosen, strict=True))
            for index, (nbytes, loss) in enumerate(own)
            if 0 < nbytes - own[now][0] <= left and loss < own[now][1]
        ]
        if not upgrades:
            return chosen
        _, unit, index, cost = max(upgrades)
        chosen[unit], left = index, left - cost
