"""Rounding a layer's inputs, by each exporter's rule."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from mixedq.schemes.numbers import E4M3, power_above, power_below
from mixedq.schemes.scheme import ActivationSpec, Rule

SMALLEST_SCALE = 2.0**-126  # keeps an all-zero token from dividing by zero
SMALLEST_E4M3 = 2.0**-9


def in_groups(values: Tensor, group: int) -> Tensor:
    """[..., K] as [..., groups, group], the last group filled up with zeros. Group 0 is all of K."""
    size = group or values.shape[-1]
    short = -values.shape[-1] % size
    return (pad(values, (0, short)) if short else values).unflatten(-1, (-1, size))


def quantize_activations(
    x: Tensor, spec: ActivationSpec, input_scale: Tensor | None = None, input_zero: Tensor | None = None
) -> tuple[Tensor, Tensor, Tensor]:
    """Return codes [..., groups, group], scales and zero points [..., groups, 1], all as float32."""
    x, number = in_groups(x.float(), spec.group), spec.number
    if spec.rule is Rule.RANGE:
        low, high = x.amin(-1, keepdim=True).clamp_max(0), x.amax(-1, keepdim=True).clamp_min(0)
        scale = ((high - low) / (number.highest - number.lowest)).clamp_min(SMALLEST_SCALE)
        zero = number.round(number.lowest - low / scale)
    else:
        scale = _scale(x.abs().amax(-1, keepdim=True), spec, input_scale)
        zero = torch.zeros_like(scale) if input_zero is None else input_zero.expand_as(scale)
    return number.round(x / scale + zero, spec.ties_away), scale, zero


def round_activations(
    x: Tensor, spec: ActivationSpec, input_scale: Tensor | None = None, input_zero: Tensor | None = None
) -> Tensor:
    """The float32 values that the quantized inputs stand for."""
    codes, scale, zero = quantize_activations(x, spec, input_scale, input_zero)
    return ((codes - zero) * scale).flatten(-2)[..., : x.shape[-1]]


def _scale(amax: Tensor, spec: ActivationSpec, input_scale: Tensor | None) -> Tensor:
    if spec.calibrated:
        assert input_scale is not None
        if spec.rule is Rule.STATIC:
            return input_scale.expand_as(amax)
        if spec.rule is Rule.TWO_LEVEL:
            return E4M3.round((amax / (spec.divisor * input_scale)).clamp_min(SMALLEST_E4M3)) * input_scale
        amax = amax * input_scale
    scale = (amax / spec.divisor).clamp_min(SMALLEST_SCALE)
    if spec.rule is Rule.POWER_UP:
        return power_above(scale)
    return power_below(scale) if spec.rule is Rule.POWER_DOWN else scale
