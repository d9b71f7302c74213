"""Quantizing a float weight without calibration data."""

import torch
from torch import Tensor

from mixedq.schemes.activations import SMALLEST_E4M3, SMALLEST_SCALE, in_groups
from mixedq.schemes.numbers import E4M3, INT4, Number, power_above
from mixedq.schemes.scheme import LinearScheme, WeightSpec
from mixedq.schemes.transforms import hadamard
from mixedq.schemes.weight import Weight

# Rows are rounded a few at a time, so that the float32 temporaries stay in the processor's cache.
_CPU_CHUNK = 2**18
_DEVICE_CHUNK = 2**24


def quantize_weight(matrix: Tensor, scheme: LinearScheme, bias: Tensor | None = None) -> Weight:
    """Round a float [N, K] matrix. The Hadamard block shrinks until it divides K."""
    bias = None if bias is None else bias.float()
    if (spec := scheme.weight) is None:
        return Weight(scheme, matrix, bias=bias)
    outputs, inputs = matrix.shape
    scheme = fit_rotation(scheme, inputs)
    block = scheme.transform.hadamard
    step = max(1, (_CPU_CHUNK if matrix.is_cpu else _DEVICE_CHUNK) // inputs)
    chunks = [slice(start, start + step) for start in range(0, outputs, step)]

    def rotated(rows: slice) -> Tensor:
        return hadamard(matrix[rows].float(), block) if block else matrix[rows].float()

    level = None
    if spec.two_level:
        top = E4M3.highest * (1 if spec.reround else spec.number.highest)
        level = torch.stack([rotated(rows).abs().max() for rows in chunks]).max() / top
        level = level.clamp_min(SMALLEST_SCALE)
    codes = matrix.new_empty(matrix.shape, dtype=spec.number.dtype)
    scales = matrix.new_empty(outputs, spec.groups(inputs), dtype=spec.scale)
    for rows in chunks:
        groups = in_groups(rotated(rows) if level is None else rotated(rows) / level, spec.group)
        scales[rows] = _scales(groups, spec).to(spec.scale)  # codes are chosen for the stored scale
        stored = scales[rows].float()[..., None]
        codes[rows] = spec.number.encode(groups / stored.where(stored != 0, 1)).flatten(1)[:, :inputs]
    zeros = torch.zeros_like(scales, dtype=spec.zero) if spec.zero else None
    return Weight(scheme, codes, scales, zeros, None if level is None else level.repeat(outputs), bias)


def fit_rotation(scheme: LinearScheme, inputs: int) -> LinearScheme:
    """The scheme with the largest Hadamard block, up to its own, that divides `inputs`."""
    block = min(scheme.transform.hadamard, inputs & -inputs)
    return scheme.with_transform(hadamard=block if block > 1 else 0)


def peak_codes(spec: WeightSpec) -> tuple[float, ...]:
    """The 4-bit codes that a group's largest value may be scaled to. Beyond -8, that value is clipped."""
    return (-7.5, -8.0, -8.5, -9.0) if spec.group else (-8.0, -9.0, -10.0, -11.0, -12.5, -14.0, -16.0, -19.0)


def _scales(groups: Tensor, spec: WeightSpec) -> Tensor:
    if spec.number == INT4 and not spec.two_level and spec.scale.itemsize > 1:
        return _search(groups, spec.number, peak_codes(spec))
    scales = groups.abs().amax(-1) / spec.number.highest
    if spec.scale == torch.float8_e8m0fnu:
        return power_above(scales.clamp_min(SMALLEST_SCALE))
    return scales.clamp(SMALLEST_E4M3, E4M3.highest) if spec.scale == torch.float8_e4m3fn else scales


def _search(groups: Tensor, number: Number, peak_codes: tuple[float, ...]) -> Tensor:
    """Try each clipping and keep the one with the least error.

    Its scale is fitted to keep the group's length: least squares would shrink each layer more, and that compounds.
    Scales take the sign that gives the largest value the longer, negative half of the codes.
    """
    low, high = groups.amin(-1), groups.amax(-1)
    peak = torch.where(high > -low, high, low)
    unit = groups / peak.where(peak != 0, 1)[..., None]
    codes = torch.empty_like(unit)
    products, squares = unit.new_empty(2, len(peak_codes), *peak.shape)
    for index, peak_code in enumerate(peak_codes):
        torch.mul(unit, peak_code, out=codes).round_().clamp_(number.lowest, number.highest)
        torch.linalg.vector_norm(codes, dim=-1, out=squares[index])
        torch.sum(codes.mul_(unit), -1, out=products[index])
    best = (products.square() / squares.square_().clamp_min_(1)).max(0, keepdim=True).indices
    return peak * unit.square().sum(-1) / products.gather(0, best)[0].where(peak != 0, 1)
