"""Choosing one layer's codes so that its outputs, rather than its weights, stay close."""

from dataclasses import replace

import torch
from torch import Tensor
from torch.nn.functional import pad

from mixedq.errors import MixedQError
from mixedq.quantizer.grid import round_weight
from mixedq.schemes import E4M3, Weight, WeightSpec
from mixedq.schemes.activations import SMALLEST_E4M3, SMALLEST_SCALE
from mixedq.schemes.numbers import power_above

FEWEST_TOKENS = 64  # with fewer, as a rarely chosen expert has, the layer is only rounded
_SPAN = 64  # inputs that are rounded between two updates of the rest, where no group says
_CHUNK = 512  # tokens in one product. Sums are float32, so the products' own rounding averages out.
# The codes that a group's largest weight may be scaled to.
_INTEGER_PEAKS = (-7.0, -7.4, -7.8, -8.2, -8.6, -9.1, -9.7, 7.2)
_FLOAT_PEAKS = (4.0, 4.4, 5.0, 5.5, 6.0, 6.5, 7.1)


class Moments:
    """Sums over tokens, of a layer's inputs with themselves and with the error that it should undo."""

    def __init__(self, inputs: int, dtype: torch.dtype, device: torch.device) -> None:
        self.dtype, self.tokens, self.chunks = dtype, 0, 0
        self.hessian = torch.zeros(inputs, inputs, device=device)
        self.halves: list[Tensor] = []  # [K, errors], over every other chunk

    def add(self, x: Tensor, error: Tensor | None = None, importance: Tensor | None = None) -> None:
        if importance is not None:
            x, error = x * importance, None if error is None else error * importance
        step = max(1, min(_CHUNK, -(-len(x) // 2)))
        for start in range(0, len(x), step):
            chunk = x[start : start + step].to(self.dtype)
            self.hessian += chunk.T @ chunk
            if error is not None:
                self.halves = self.halves or list(self.hessian.new_zeros(2, x.shape[1], error.shape[1]))
                self.halves[self.chunks % 2] += chunk.T @ error[start : start + step].to(self.dtype)
            self.chunks += 1
        self.tokens += len(x)

    def factor(self, group: int) -> tuple[Tensor, Tensor]:
        """The order of rounding, and an upper triangle U with `U @ U.T` the damped Hessian in that order.

        The most active inputs come first, while most others can still make up for them. Groups stay together.
        """
        inputs, activity = len(self.hessian), self.hessian.diagonal()
        if not activity.isfinite().all():
            raise MixedQError("The model gives NaN or infinite values on the calibration text. Check its weights.")
        size = group or inputs
        ranked = pad(activity, (0, -inputs % size), value=-1).view(-1, size).sort(descending=True, stable=True)
        peaks = ranked.values[:, 0].where(ranked.values[:, -1] >= 0, -1)  # a short group comes last
        order = ranked.indices + size * torch.arange(len(peaks), device=peaks.device)[:, None]
        order = order[peaks.argsort(descending=True, stable=True)].flatten()[:inputs]
        backwards = self.hessian[order.flip(0)][:, order.flip(0)]
        # Damping follows the typical input, not the outliers. Correlations from few tokens are trusted less.
        typical = activity.clamp_max(100 * activity.median()).mean().clamp_min(1e-6 * activity.max()) + 1e-20
        damping = (0.01 + 0.2 * inputs / self.tokens) * (activity[order.flip(0)] + typical) / 2
        while True:
            backwards.diagonal().add_(damping)
            lower, failed = torch.linalg.cholesky_ex(backwards)
            if not failed:
                return order, lower.flip(0, 1)
            damping = 4 * damping


def fit(matrix: Tensor, blank: Weight, moments: Moments, shared_rows: int = 1) -> Weight:
    """Fill in `blank` for a matrix that multiplies the transformed input."""
    spec = blank.scheme.weight
    assert spec is not None
    if moments.tokens < FEWEST_TOKENS:
        return round_weight(matrix, blank, shared_rows)
    order, upper = moments.factor(spec.group)
    target = matrix.T[order]
    if moments.halves:
        target = target + _correction(upper, *(half[order] for half in moments.halves))
    searched = spec.number.bits == 4 and spec.group and not spec.reround
    rounded = None
    if spec.two_level or not searched:
        rounded = round_weight(target[order.argsort()].T, blank, shared_rows)
        target = target if rounded.row_scales is None else target / rounded.row_scales
    feedback, costs = upper / upper.diagonal(), upper.diagonal().square()
    values, adjusted = torch.empty_like(target), target.clone()
    scales = target.new_empty(spec.groups(len(order)), len(matrix))
    for start in range(0, len(order), step := spec.group or _SPAN):
        span, group = slice(start, start + step), int(order[start]) // (spec.group or len(order))
        choices = _choices(adjusted[span], spec) if searched else rounded.scales[:, group].float()[None]  # type: ignore[union-attr,index]
        values[span], scales[group] = _round_span(
            target[span], adjusted[span], feedback[span, span], costs[span], choices, spec
        )
        errors = target[span] - values[span] * scales[group]
        adjusted[start + step :].addmm_(feedback[span, start + step :].T, errors)
    codes = spec.number.encode(values[order.argsort()].T.contiguous())
    return replace(rounded or blank, codes=codes, scales=scales.T.contiguous().to(spec.scale))


def _correction(upper: Tensor, first: Tensor, second: Tensor) -> Tensor:
    """The least-squares change of the weights that undoes earlier errors, as far as both halves of the data agree."""
    signal, noise = (
        torch.linalg.solve_triangular(upper, part, upper=True) for part in (first + second, first - second)
    )
    trust = (1 - noise.square().sum(1) / signal.square().sum(1).clamp_min(1e-30)).clamp_min(0)
    return torch.linalg.solve_triangular(upper.T, signal * trust[:, None], upper=False)


def _choices(group: Tensor, spec: WeightSpec) -> Tensor:
    """Scales to try, [choices, N], already rounded to their stored type."""
    low, high = group.amin(0), group.amax(0)
    peak = torch.where(high > -low, high, low) if spec.number.is_integer else torch.maximum(high, -low)
    if spec.scale == torch.float8_e8m0fnu:
        return power_above((peak / peak.new_tensor([[6.0], [12.0]])).clamp_min(SMALLEST_SCALE))
    scales = peak / peak.new_tensor(_INTEGER_PEAKS if spec.number.is_integer else _FLOAT_PEAKS)[:, None]
    if spec.scale == torch.float8_e4m3fn:
        scales = scales.clamp(SMALLEST_E4M3, E4M3.highest)
    return scales.to(spec.scale).float()


def _round_span(
    target: Tensor, adjusted: Tensor, feedback: Tensor, costs: Tensor, choices: Tensor, spec: WeightSpec
) -> tuple[Tensor, Tensor]:
    """Round input by input, each making up for those before. Each output keeps the scale under which that went best."""
    count, scales = len(choices), choices.flatten()
    divisors = scales.where(scales != 0, 1)
    wanted, errors = adjusted.repeat(1, count).div_(divisors), target.repeat(1, count).div_(divisors)
    values, weights = torch.empty_like(wanted), feedback.T.contiguous()
    for index, (want, value, error) in enumerate(zip(wanted, values, errors, strict=True)):
        want.addmv_(errors[:index].T, weights[index, :index])
        error.sub_(value.copy_(spec.number.round(want)))
    losses = (costs @ wanted.sub_(values).square_()) * divisors.square()
    best = losses.view(count, -1).argmin(0, keepdim=True)
    chosen = values.view(len(values), count, -1).gather(1, best.expand(len(values), 1, -1))[:, 0]
    return chosen, choices.gather(0, best)[0]
