"""What a quantized model loses against its float model, and in which layers."""

import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from mixedq.engines.modules import find_layers
from mixedq.engines.streaming import Progress
from mixedq.errors import MixedQError
from mixedq.layers import QuantizedModule
from mixedq.layouts import Layout, LinearLayout
from mixedq.schemes import Weight

ATTRIBUTED_WINDOWS = 2
_ROWS = 128  # of logits at a time: a vocabulary is wide
_LEAST_LIKENESS = 0.7  # the cosine below which two matrices are not one matrix, rounded


@dataclass
class LayerLoss:
    name: str
    scheme: str
    bits: float  # for each weight, scales counted
    kl: float = 0.0  # an estimate of the KL divergence if this layer alone were quantized
    error: float = 0.0  # of its output, relative to the float layer's on the same input


@dataclass
class Evaluation:
    tokens: int
    perplexity: float
    float_perplexity: float | None = None
    kl: float | None = None  # in nats for each token
    kl_standard_error: float | None = None  # over the windows
    top1_agreement: float | None = None
    layers: list[LayerLoss] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


@torch.no_grad()
def evaluate(model: Any, windows: Tensor, reference: Any = None, progress: Progress | None = None) -> Evaluation:
    """Score each window's predictions of its own next tokens."""
    scores = []
    for done, window in enumerate(windows, 1):
        logits = [_logits(each, window)[:-1] for each in (model, reference) if each]
        if logits[0].shape != logits[-1].shape:
            raise MixedQError("The two models have different vocabularies. Give the float model that this one is of.")
        parts = zip(*(tensor.split(_ROWS) for tensor in (window[1:], *logits)), strict=True)
        scores.append(torch.cat([_scores(*part) for part in parts], 1).mean(1))
        if progress:
            progress(done, len(windows))
    table = torch.stack(scores).cpu()
    if not table.isfinite().all():
        raise MixedQError("The logits have NaN or infinite values. Try a wider type: --dtype bfloat16 or float32.")
    means = table.mean(0).tolist()
    result = Evaluation(windows.numel(), math.exp(min(means[0], 700)))
    if reference:
        result.float_perplexity, result.kl, result.top1_agreement = math.exp(min(means[1], 700)), *means[2:]
        result.kl_standard_error = float(table[:, 2].std()) / len(table) ** 0.5 if len(table) > 1 else None
    return result


def layer_losses(
    model: Any, reference: Any, windows: Tensor, rescaled: bool = False, progress: Progress | None = None
) -> list[LayerLoss]:
    """Run each quantized layer on the float model's inputs, and weigh its errors by what they do to the logits.

    To second order, the KL divergence is half the mean square of error times gradient, for the likelihood of
    tokens that the float model draws itself. A model from another checkpoint may have `rescaled` channels.
    The list is empty if the two models' layers cannot be matched.
    """
    floats = {name: (layer, layout) for name, layer, layout in find_layers(reference)}
    windows, losses = windows[:ATTRIBUTED_WINDOWS], []
    squares: dict[str, Tensor] = {}

    def compare(loss: LayerLoss, run: Callable[..., Tensor], _: nn.Module, args: Any, kwargs: Any, y: Tensor) -> None:
        def weigh(gradient: Tensor) -> None:
            loss.kl += float((gradient * error).sum(-1).square().sum()) / 2 / windows.numel()

        with torch.no_grad():
            error = run(*args, *kwargs.values()).float() - y.float()
            squares[loss.name] = squares.get(loss.name, 0) + torch.stack([error.norm(), y.float().norm()]) ** 2
        if y.requires_grad:
            y.register_hook(weigh)

    with ExitStack() as hooks:
        for name, layer in model.named_modules():
            if isinstance(layer, QuantizedModule):
                weights = list(layer.unpack().values())
                if name not in floats:
                    return []
                if not (run := _in_float_units(layer, weights[0], *floats[name]) if rescaled else layer):
                    return []
                nbytes = sum(weight.scheme.nbytes(*weight.shape, layer.dtype) for weight in weights)
                scheme = "+".join(dict.fromkeys(weight.scheme.name for weight in weights))
                losses.append(LayerLoss(name, scheme, 8 * nbytes / sum(weight.codes.numel() for weight in weights)))
                hook = partial(compare, losses[-1], run)
                hooks.enter_context(floats[name][0].register_forward_hook(hook, with_kwargs=True))
        generator = torch.Generator().manual_seed(0)
        for done, window in enumerate(windows if losses else (), 1):
            with _differentiable(reference):
                sampled_surprise(_logits(reference, window), generator).backward()
            if progress:
                progress(done, len(windows))
    ratios = {name: float(error / size.clamp_min(1e-30)) ** 0.5 for name, (error, size) in squares.items()}
    return [replace(loss, error=ratios[loss.name]) for loss in losses if loss.name in ratios]


def sampled_surprise(logits: Tensor, generator: torch.Generator) -> Tensor:
    """The summed negative log-likelihood of tokens drawn from the logits. Its gradients give the Fisher information."""
    logits = logits.flatten(0, -2).float()
    with torch.no_grad():
        chances = torch.rand(len(logits), 1, generator=generator).to(logits.device)
        drawn = torch.searchsorted(logits.softmax(-1).cumsum(-1), chances).clamp_max(logits.shape[-1] - 1)
    return cross_entropy(logits, drawn[:, 0], reduction="sum")


def _logits(model: Any, window: Tensor) -> Tensor:
    return model(input_ids=window[None].to(model.device), use_cache=False).logits[0]


def _scores(targets: Tensor, logits: Tensor, expected: Tensor | None = None) -> Tensor:
    """For each token: the surprise, and with the float model's logits also its surprise, the KL and the agreement."""
    targets, got = targets.to(logits.device)[:, None], logits.float().log_softmax(-1)
    rows = [-got.gather(1, targets)[:, 0]]
    if expected is not None:
        want = expected.float().log_softmax(-1)
        kl = (want.exp() * (want - got)).where(want > -math.inf, 0).sum(-1)
        rows += [-want.gather(1, targets)[:, 0], kl, (want.argmax(-1) == got.argmax(-1)).float()]
    return torch.stack(rows)


@contextmanager
def _differentiable(model: Any) -> Iterator[None]:
    """Gradients reach every activation, and no parameter."""
    table = model.get_input_embeddings()
    with torch.enable_grad(), table.register_forward_hook(lambda _, args, y: y.detach().requires_grad_().clone()):
        yield


def _in_float_units(layer: Any, first: Weight, original: Any, layout: Layout) -> Callable[..., Tensor] | None:
    """The layer as a stand-in for the float one, whose inputs and outputs calibration may have rescaled."""
    if isinstance(layout, LinearLayout):
        matrix, wanted = layer.weight.float().clone(), original.weight.T if layout.transposed else original.weight
    else:  # an expert's own rescaling cancels within it
        stack = (original.gate_up_proj if layout.gated else original.up_proj)[0]
        matrix, wanted = first.to_float()[0], (stack.T if layout.transposed else stack)[layout.rows_of("gate")]
    if matrix.shape != wanted.shape or not (factors := _rescaling(matrix, wanted.float())):
        return None
    rows, columns = factors
    if not isinstance(layout, LinearLayout):
        return lambda x, *routing: layer((x / columns).to(layer.dtype), *routing)
    own_bias, float_bias = (0 if each.bias is None else each.bias for each in (layer, original))
    return lambda x: (layer((x / columns).to(layer.dtype)) - own_bias) / rows + float_bias


def _rescaling(matrix: Tensor, original: Tensor) -> tuple[Tensor, Tensor] | None:
    """Factors such that `matrix` is near `rows[:, None] * original * columns`, if there are any."""
    products, squares = matrix * original, original.square()
    rows = matrix.new_ones(len(matrix))
    for _ in range(4):
        columns = ((rows @ products) / (rows.square() @ squares)).nan_to_num(1, 1, 1)
        rows = ((products @ columns) / (squares @ columns.square())).nan_to_num(1, 1, 1)
    if rows @ products @ columns < _LEAST_LIKENESS**2 * matrix.square().sum():
        return None
    rows, columns = rows / rows.median(), columns * rows.median()
    return rows.where(rows != 0, 1), columns.where(columns != 0, 1)
