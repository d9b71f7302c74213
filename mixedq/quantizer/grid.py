"""A layer before it has codes: what its scheme does to inputs, and the scales that a file can hold."""

import math
from dataclasses import replace

import torch
from torch import Tensor

from mixedq.backends import backend_for
from mixedq.schemes import LinearScheme, Rule, Transform, Weight, round_activations
from mixedq.schemes.activations import SMALLEST_SCALE, in_groups
from mixedq.schemes.numbers import E4M3


def blank_weight(scheme: LinearScheme, inputs: int, device: torch.device) -> Weight:
    """A weight without outputs, which can already transform inputs."""
    blank = Weight(scheme, torch.empty(0, inputs, device=device))
    if not scheme.transform.kronecker:
        return blank
    side = next(size for size in range(math.isqrt(inputs), 0, -1) if inputs % size == 0)
    generator = torch.Generator().manual_seed(0)
    left, right = (
        torch.linalg.qr(torch.randn(n, n, generator=generator)).Q.contiguous() for n in (side, inputs // side)
    )
    return replace(blank, left=left, right=right, input_scale=torch.tensor(1.0)).to(device)


def needs_range(scheme: LinearScheme) -> bool:
    return scheme.activation is not None and scheme.activation.rule in (Rule.STATIC, Rule.TWO_LEVEL)


def with_range(blank: Weight, low: Tensor, high: Tensor) -> Weight:
    """Set the static input scale for transformed inputs between `low` and `high`."""
    spec = blank.scheme.activation
    assert spec is not None
    low, high, number = low.float().clamp_max(0), high.float().clamp_min(0), spec.number
    if spec.zero_point:
        scale = (high - low) / (number.highest - number.lowest)
    else:
        scale = torch.maximum(high, -low) / number.highest / (E4M3.highest if spec.rule is Rule.TWO_LEVEL else 1)
    scale = scale.clamp_min(2.0**-24)
    if spec.rule is Rule.STATIC:  # readers cast it to the model's type
        scale = scale.bfloat16().float()
    zero = number.round(number.lowest - low / scale) if spec.zero_point else None
    return replace(blank, input_scale=scale, input_zero=zero)


def as_multiplied(weight: Weight, x: Tensor) -> Tensor:
    """The input as the layer's codes meet it: transformed and rounded."""
    x, spec = weight.transform(x), weight.scheme.activation
    return round_activations(x, spec, weight.input_scale, weight.input_zero) if spec else x


def round_weight(matrix: Tensor, blank: Weight, shared_rows: int = 1) -> Weight:
    """Fill in `blank` by plain rounding of a matrix that multiplies the transformed input.

    Some formats have one scale for `shared_rows` outputs, or with 0 for all.
    """
    spec = blank.scheme.weight
    assert spec is not None
    if shared_rows == 1:
        return _as_loaded(matrix, blank, Transform())
    groups, rows = in_groups(matrix, spec.group), shared_rows or len(matrix)
    peaks = in_groups(groups.abs().amax(-1).T, rows).amax(-1).T.repeat_interleave(rows, 0)[: len(matrix)]
    scales = (peaks / spec.number.highest).clamp_min(max(SMALLEST_SCALE, torch.finfo(spec.scale).tiny)).to(spec.scale)
    codes = spec.number.encode(groups / scales.float()[..., None]).flatten(1)[:, : matrix.shape[1]]
    return replace(blank, codes=codes, scales=scales)


def round_float(matrix: Tensor, blank: Weight, shared_rows: int) -> Weight:
    """The same for a float layer's own matrix. The backend rotates it, so that the codes are those of `mixedq.load`."""
    if shared_rows == 1 and not blank.scheme.transform.kronecker:
        return _as_loaded(matrix, blank, blank.scheme.transform)
    return round_weight(blank.transform(matrix), blank, shared_rows)


def _as_loaded(matrix: Tensor, blank: Weight, transform: Transform) -> Weight:
    rounded = backend_for(matrix.device).quantize(matrix, replace(blank.scheme, transform=transform))
    return replace(blank, codes=rounded.codes, scales=rounded.scales, row_scales=rounded.row_scales)
