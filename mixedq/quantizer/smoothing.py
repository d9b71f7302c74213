"""Evening out a layer's input channels, by factors that fold into the norm or layer that makes the input."""

from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from mixedq.names import normal
from mixedq.quantizer.gptq import FEWEST_TOKENS
from mixedq.quantizer.source import Experts, Projection
from mixedq.quantizer.streams import first, watching
from mixedq.quantizer.structure import Stage

_LARGEST_FACTOR = 16.0
_SAMPLED_TOKENS = 4096
_MAKERS = {"down_proj": "up_proj", "o_proj": "v_proj", "out_proj": "v_proj"}


@dataclass(eq=False)
class Fold:
    """Dividing the maker's outputs and multiplying the readers' inputs by the same factors changes nothing."""

    maker: Any
    readers: list[Any]
    probe: nn.Module  # a module that is given the input
    channels: Tensor  # for each of the readers' inputs, the maker's output: attention heads share values
    offset: float = 0.0  # some norms multiply by `1 + weight`

    def apply(self, factors: Tensor, dtype: torch.dtype) -> None:
        if isinstance(self.maker, Projection):
            self.maker.matrix.div_(factors[:, None])
        else:  # the factors bend to what the norm's stored type can hold
            old = self.maker.weight + self.offset
            self.maker.weight.copy_((old / factors - self.offset).to(dtype))
            new = self.maker.weight + self.offset
            factors = (old / new).where(new != 0, factors)
        if getattr(self.maker, "bias", None) is not None:
            self.maker.bias.div_(factors)
        for reader in self.readers:
            reader.weight.mul_(factors[self.channels])


def smooth(
    stages: list[Stage], probe: Callable[..., Any], calls: list[Callable[..., Any]], head: int, dtype: torch.dtype
) -> set[nn.Module]:
    """Apply each fold that leaves the result of `probe` as it is, and return the modules that changed."""
    expected, folds = first(probe(fast=False)), dict[nn.Module, Fold]()
    for fold in _candidates(stages, head):
        if fold.probe not in folds and _is_wanted(fold) and _holds(fold, probe, expected):
            folds[fold.probe] = fold
    folds |= {fold.probe: fold for fold in _within_experts(stages) if _is_wanted(fold)}
    energies, tokens = dict[nn.Module, Tensor](), Counter[nn.Module]()

    def add(module: nn.Module, args: tuple[Any, ...], _: Any) -> None:
        squares = args[0].flatten(0, -2).float().square()
        norms = squares.mean(1, keepdim=True)  # a few tokens are thousands of times the rest, and must not decide alone
        weights = (4 * norms.median() / norms).nan_to_num().clamp_max(1)
        energies[module] = energies.get(module, 0) + (squares * weights).sum(0)
        tokens[module] += len(squares)

    seen = 0
    with watching(folds, add):
        for call in calls:
            if seen < _SAMPLED_TOKENS:
                seen += first(call())[..., 0].numel()
    for module, fold in reversed(folds.items()):
        if tokens[module] >= FEWEST_TOKENS:  # a rare expert's loud channels are chance
            fold.apply(_factors(fold, energies[module]), dtype)
    return {module for fold in folds.values() for module in (fold.maker, *fold.readers)}


def _factors(fold: Fold, energy: Tensor) -> Tensor:
    """The error of rounded inputs is the product of the inputs' and the weights' energy. These factors minimise it.

    Rotated weights on float inputs gain less from quiet inputs, since GPTQ already trades between them.
    """
    readers = [reader for reader in fold.readers if isinstance(reader, Projection) and reader.is_pending]
    columns = sum(reader.matrix.square().sum(0) for reader in readers)
    scheme = readers[0].scheme
    assert scheme is not None and scheme.weight is not None
    narrow_inputs = scheme.activation and scheme.activation.number.bits <= scheme.weight.number.bits
    share = 0.5 if narrow_inputs or not scheme.transform.hadamard else 0.25
    logs = []
    for values in (energy, columns):
        pooled = energy.new_zeros(int(fold.channels.max()) + 1).index_add_(0, fold.channels, values)  # type: ignore[arg-type]
        logs.append((pooled + 0.01 * pooled.median() + 1e-30).log() / 2)
    factors = share * logs[0] - (1 - share) * logs[1]
    return (factors - factors.median()).exp().clamp(1 / _LARGEST_FACTOR, _LARGEST_FACTOR)


def _candidates(stages: list[Stage], head: int) -> Iterator[Fold]:
    dense = [layer for stage in stages for layer in stage.layers if isinstance(layer, Projection)]
    by_name = {normal(layer.name): layer for layer in dense}
    for stage in stages:
        readers = [part for module in dict.fromkeys((*stage.layers, *stage.others)) for part in _readers(module)]
        channels = torch.arange(readers[0].shape[1], device=readers[0].weight.device)
        parent, _, leaf = normal(readers[0].name).rpartition(".")
        if stage.norm and stage.norm.weight.shape == channels.shape:
            yield from (Fold(stage.norm, readers, stage.layers[0], channels, offset) for offset in (0.0, 1.0))
        elif maker := by_name.get(f"{parent}.{_MAKERS.get(leaf)}"):
            repeats, rest = divmod(len(channels), maker.shape[0])
            if not rest and (repeats == 1 or maker.shape[0] % head == 0):
                yield Fold(maker, readers, stage.layers[0], channels // (head * repeats) * head + channels % head)


def _within_experts(stages: list[Stage]) -> Iterator[Fold]:
    expert: Any
    for expert in (expert for stage in stages if isinstance(stage.layers[0], Experts) for expert in stage.layers[0]):
        if "gate" in expert and expert.gating.limit is None and not expert.gating.beta:
            down = expert["down"]
            yield Fold(expert["up"], [down], down, torch.arange(down.shape[1], device=down.matrix.device))


def _readers(module: nn.Module) -> list[Any]:
    if not isinstance(module, Experts):
        return [module]
    return [part for expert in module for role, part in expert.named_children() if role != "down"]


def _is_wanted(fold: Fold) -> bool:
    """Layers that keep their stored codes cannot be rescaled, nor can float experts that stay in their stack."""
    layers = [layer for layer in (fold.maker, *fold.readers) if isinstance(layer, Projection)]
    is_fixed = any(layer.result or not (layer.is_pending or layer.name == layer.layer) for layer in layers)
    return not is_fixed and any(layer.is_pending for layer in layers if layer is not fold.maker)


def _holds(fold: Fold, probe: Callable[..., Any], expected: Tensor) -> bool:
    """Try the fold with powers of two, which can be undone exactly."""
    count = int(fold.channels.max()) + 1
    factors = 2.0 ** torch.randint(-3, 4, (count,), generator=torch.Generator().manual_seed(0)).to(expected)
    before = None if isinstance(fold.maker, Projection) else fold.maker.weight.clone()
    fold.apply(factors, torch.float32)
    got = first(probe(fast=False))
    fold.apply(1 / factors, torch.float32)
    if before is not None:
        fold.maker.weight.copy_(before)
    return bool(((got - expected).norm(dim=-1) <= 1e-5 * expected.norm(dim=-1)).all())
