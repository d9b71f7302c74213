"""How much each layer would lose in each scheme."""

import math
from collections import defaultdict
from pathlib import Path
from tempfile import TemporaryFile
from typing import Any

import torch
from torch import Tensor

from mixedq.engines.streaming import Progress
from mixedq.errors import MixedQError
from mixedq.quantizer.budget import Option, Unit
from mixedq.quantizer.evaluation import sampled_surprise
from mixedq.quantizer.gptq import FEWEST_TOKENS, Moments
from mixedq.quantizer.grid import as_multiplied, blank_weight, needs_range, round_weight, with_range
from mixedq.quantizer.source import Hollow, Projection, projections
from mixedq.quantizer.streams import Runner, first, watching
from mixedq.quantizer.writers.base import Form

TOKENS = 4096


def sensitivities(
    hollow: Hollow,
    windows: Tensor,
    choices: dict[Unit, list[Option]],
    compensated: bool,
    scratch: Path,
    progress: Progress,
) -> dict[tuple[Projection, Form], float]:
    """The KL divergence that each layer would cause in each form, to second order.

    One pass forwards and one backwards, both a block at a time. Between them, the blocks' inputs wait in `scratch`.
    """
    runner, blocks = Runner(hollow, windows), hollow.blocks
    forms: dict[Projection, dict[Form, None]] = defaultdict(dict)
    for layer, form in (pair for each in choices.values() for option in each for pair in option.items()):
        forms[layer][form] = None
    losses: dict[tuple[Projection, Form], float] = defaultdict(float)
    hidden: list[Any] = [None] * len(runner.batches)
    inputs = []
    for index, block in enumerate(blocks):
        inputs.append(TemporaryFile(dir=scratch))  # noqa: SIM115
        torch.save(hidden, inputs[-1])
        with hollow.opened(projections(block)):
            hidden = [runner.enter(index, ids, before)() for ids, before in zip(runner.batches, hidden, strict=True)]
        progress(index + 1, 8 * len(blocks))
    generator = torch.Generator().manual_seed(0)
    with torch.enable_grad():
        for ids, last in zip(runner.batches, hidden, strict=True):
            first(last).requires_grad_()
            sampled_surprise(runner.logits(ids, last), generator).backward()
    gradients = [first(last).grad for last in hidden]
    for index, block in reversed(list(enumerate(blocks))):
        with inputs.pop() as file:
            file.seek(0)
            hidden = torch.load(file, weights_only=True)
        with hollow.opened(layers := projections(block)):
            seen, gradients = _backwards(runner, index, layers, hidden, gradients)
            for layer, pairs in seen.items():
                x, gradient = (torch.cat(each) for each in zip(*pairs, strict=True))
                found = _losses(layer, x, gradient, list(forms[layer]), runner.dtype, compensated)
                losses.update({(layer, form): loss / windows.numel() for form, loss in found.items()})
        progress(8 * len(blocks) - 7 * index, 8 * len(blocks))
    if not all(map(math.isfinite, losses.values())):
        raise MixedQError("The float model gives NaN or infinite values, so its layers cannot be compared.")
    return losses


def _backwards(
    runner: Runner, index: int, layers: list[Projection], hidden: list[Any], gradients: list[Any]
) -> tuple[dict[Projection, list[tuple[Tensor, Tensor]]], list[Any]]:
    """Each layer's inputs with the gradients of its outputs, and the gradients of the block's inputs."""
    seen: dict[Projection, list[tuple[Tensor, Tensor]]] = defaultdict(list)
    leaves: list[Tensor] = []

    def see(layer: Projection, args: tuple[Any, ...], y: Tensor) -> None:
        x = args[0].detach().flatten(0, -2).to(runner.dtype)
        y.register_hook(lambda gradient: seen[layer].append((x, gradient.flatten(0, -2))))

    def track(_: Any, args: tuple[Any, ...]) -> tuple[Any, ...]:
        leaves.append(args[0].detach().requires_grad_())
        return leaves[-1].clone(), *args[1:]

    with watching(layers, see), torch.enable_grad():
        for ids, before, gradient in zip(runner.batches, hidden, gradients, strict=True):
            call = runner.enter(index, ids, before)
            with runner.blocks[index].register_forward_pre_hook(track):
                first(call()).backward(gradient)
    return seen, [leaf.grad for leaf in leaves]


def _losses(
    layer: Projection, x: Tensor, gradient: Tensor, forms: list[Form], dtype: torch.dtype, compensated: bool
) -> dict[Form, float]:
    """Rounding errors are taken as independent, so each counts by its square times its gradient's."""
    squares, losses = gradient.float().square(), dict[Form, float]()
    transformed: dict[object, tuple[Tensor, Tensor, float]] = {}
    for form in (form for form in forms if not form.scheme.is_float):
        blank = blank_weight(form.scheme, layer.shape[1], x.device)
        if (transform := form.scheme.transform) not in transformed:
            inputs = blank.transform(x)
            remainder = _remainder(inputs, squares.sum(1, keepdim=True).sqrt(), dtype) if compensated else 1.0
            transformed[transform] = inputs.to(dtype), blank.transform(layer.matrix), remainder
        inputs, matrix, remainder = transformed[transform]
        blank = with_range(blank, *inputs.aminmax()) if needs_range(form.scheme) else blank
        error = round_weight(matrix, blank, form.shared_rows).dequantize() - matrix
        loss = remainder * torch.vdot(squares.flatten(), (inputs @ error.T.to(dtype)).float().square_().flatten())
        if form.scheme.activation:
            noise = (as_multiplied(blank, x) - blank.transform(x)).to(dtype)
            loss += (squares * (noise @ matrix.T.to(dtype)).float().square()).sum()
        losses[form] = float(loss) / 2
    return losses


def _remainder(x: Tensor, importance: Tensor, dtype: torch.dtype) -> float:
    """The share of plain rounding's error that GPTQ leaves."""
    if len(x) < FEWEST_TOKENS or not importance.any():
        return 1.0
    moments = Moments(x.shape[1], dtype, x.device)
    moments.add(x, importance=importance / importance.max())
    return min(1.0, float(moments.factor(0)[1].diagonal().square().sum() / moments.hessian.trace()))
