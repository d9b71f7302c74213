"""How a block is wired, learned by running it. No architecture is named here."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from mixedq.quantizer.source import Experts, Projection
from mixedq.quantizer.streams import copied, first, watching


@dataclass(eq=False)
class Stage:
    """Layers that read one input, as q, k and v do; or a set of experts."""

    layers: list[Any]
    norm: nn.Module | None = None  # that makes the input
    others: tuple[nn.Module, ...] = ()  # float readers of the input, such as a router
    stream: nn.Module | None = None  # the norm whose input is the residual stream that the output is added to...
    gain: float = 0.0  # ...times this


def trace(block: nn.Module, call: Callable[..., Any]) -> list[Stage]:
    """The block's stages in the order in which they run."""
    events: list[tuple[Any, Tensor, Tensor]] = []  # the inputs are kept as they are, to be known by their address
    inner = {part for module in block.modules() if isinstance(module, Experts) for part in module.children()}
    inner = {part for expert in inner for part in expert.modules()}
    watched = [m for m in block.modules() if m not in inner and (isinstance(m, Projection | Experts) or _rank(m))]
    with watching(watched, lambda module, args, y: events.append((module, args[0], first(y)))):
        output = first(copied(call(fast=False)))
    stages: dict[object, Stage] = {}
    norms = [(place, *event) for place, event in enumerate(events) if _rank(event[0]) == 1]
    for place, (module, x, y) in enumerate(events):
        if not isinstance(module, Projection | Experts) or any(module in stage.layers for stage in stages.values()):
            continue
        key = module if isinstance(module, Experts) else (x.data_ptr(), x.shape)
        stage = stages.setdefault(key, Stage([]))
        stage.layers.append(module)
        stage.norm = next((norm for _, norm, _, made in norms if _same(made, x)), None)
        stage.others = tuple(m for m, read, _ in events if m is not module and _same(read, x) and _rank(m) != 1)
        points = [(at, norm, read) for at, norm, read, _ in norms if read.shape == output.shape]
        before = [(norm, read) for at, norm, read in points if at < place]
        after = next((read for at, _, read in points if at > place), output)
        stage.stream, stage.gain = None, 0.0
        if before and len(stage.layers) == 1 and y.numel() == output.numel():
            added, own = (after - before[-1][1]).flatten().double(), y.flatten().double()
            gain = float(added @ own / (own @ own))
            if gain > 0 and (added - gain * own).norm() <= 1e-2 * added.norm():
                stage.stream, stage.gain = before[-1][0], gain
    return list(stages.values())


def _same(a: Tensor, b: Tensor) -> bool:
    return a.data_ptr() == b.data_ptr() and a.numel() == b.numel()


def _rank(module: nn.Module) -> int:
    """1 for a norm, 2 for a router, and 0 for a module without a weight of its own."""
    weight = dict(module.named_parameters(recurse=False)).get("weight")
    return weight.dim() if weight is not None and weight.dim() < 3 else 0
