"""Rounding float weights to integers in one compiled pass. torch makes dozens, and takes most of a load's time."""

from functools import cache
from math import lcm
from operator import add

import torch
from torch import Tensor

from mixedq.backends.base import disabled_kernels, logger, plain_torch
from mixedq.backends.cpu import floats
from mixedq.backends.cpu.emit import F32, I8, I32, Code, Value, Variable
from mixedq.backends.cpu.isa import host_isas
from mixedq.backends.cpu.prepare import BLOCK, rotate
from mixedq.backends.cpu.runners import in_parallel
from mixedq.backends.cpu.vectors import LANES, Vector
from mixedq.backends.samples import random_inputs
from mixedq.schemes import INT4, INT8, LinearScheme, Weight, WeightSpec, quantize_weight
from mixedq.schemes.rounding import peak_codes

NAME = "rounding"  # for MIXEDQ_DISABLE_KERNELS
_TOLERANCE = 0.03  # sums in another order move a rare tie, and with it one group


def takes(matrix: Tensor, scheme: LinearScheme) -> bool:
    spec, inputs = scheme.weight, matrix.shape[1]
    if spec is None or spec.number not in (INT8, INT4) or spec.two_level or spec.zero or spec.group % LANES:
        return False
    fits = not inputs % (spec.group or LANES) and scheme.transform.hadamard <= BLOCK and matrix.numel() > 0
    is_plain = matrix.is_cpu and type(matrix.data) is Tensor and {matrix.dtype, spec.scale} <= {*floats.DTYPES}
    return fits and is_plain and NAME not in disabled_kernels() and _is_right(scheme, matrix.dtype)


def round_weight(matrix: Tensor, scheme: LinearScheme) -> Weight:
    """As `quantize_weight`, for a scheme whose rotation fits."""
    spec = scheme.weight
    assert spec is not None
    matrix, (outputs, inputs) = matrix.contiguous(), matrix.shape
    codes = matrix.new_empty(matrix.shape, dtype=spec.number.dtype)
    scales = matrix.new_empty(outputs, spec.groups(inputs), dtype=spec.scale)
    description = Vector(host_isas()[0], matrix.dtype, BLOCK), spec, scheme.transform.hadamard
    operands = matrix.data_ptr(), inputs, codes.data_ptr(), scales.data_ptr()
    in_parallel(_round_row, description, outputs, matrix.nbytes, 4 * (inputs + BLOCK), *operands)
    return Weight(scheme, codes, scales)


@cache
def _is_right(scheme: LinearScheme, dtype: torch.dtype) -> bool:
    """The first-use check."""
    matrix = random_inputs(8, 2 * lcm(scheme.alignment, BLOCK), dtype)
    try:
        with plain_torch():
            got, want = (function(matrix, scheme).dequantize() for function in (round_weight, quantize_weight))
        failure = None if (got - want).norm() <= _TOLERANCE * want.norm() else "it gave other weights"
    except Exception as error:  # compilers raise anything
        failure = repr(error)
    if failure:
        logger.warning("mixedq: for %s, the kernel %s failed its check: %s. torch rounds.", scheme.name, NAME, failure)
    return not failure


def _round_row(
    code: Code, description: tuple[Vector, WeightSpec, int], row: Value, work: Value, matrix: Value, inputs: Value,
    codes: Value, scales: Value,
) -> None:  # fmt: skip
    kind, spec, hadamard = description
    wide, stored, size = kind.wide, kind._replace(dtype=spec.scale), spec.group or inputs
    with code.loop(0, inputs, BLOCK) as k:
        source = matrix.address() + (row * inputs + k) * kind.dtype.itemsize
        wide.store(work, k, rotate(floats.read(kind.isa, source, kind.dtype, BLOCK, inputs - k), hadamard))
    with code.loop(0, inputs, size) as start:
        group, first = work + start * 4, row * inputs + start
        stored.store(scales, first // size, _scale(code, wide, spec, group, size).repeat(1))
        scale = stored.load(scales, first // size, 1).reduce(add)
        with code.loop(0, size, LANES) as k:
            values = wide.load(group, k) / _nonzero(scale)
            (codes.address() + first + k).store(floats.round_to(spec.number, values).to(I8))


def _scale(code: Code, wide: Vector, spec: WeightSpec, group: Value, size: Value | int) -> Value:
    if spec.number == INT8:
        amax = code.fold(size, LANES, lambda k: floats.magnitude_bits(wide.load(group, k)), Value.at_least, I32)
        return amax.bits(F32) / INT8.highest
    sides = Value.at_most, Value.at_least
    low, high = (code.fold(size, LANES, lambda k: wide.load(group, k), side) for side in sides)
    peak = high.where(high > 0 - low, low)
    length, *sums = (Variable(code.constant(0, F32, LANES)) for _ in range(1 + 2 * len(peak_codes(spec))))
    trials = list(zip(peak_codes(spec), sums[::2], sums[1::2], strict=True))
    with code.loop(0, size, LANES) as k:
        unit = wide.load(group, k) / _nonzero(peak)
        length.value += unit * unit
        for peak_code, products, squares in trials:
            codes = floats.round_to(INT4, unit * peak_code)
            products.value += codes * unit
            squares.value += codes * codes
    best, best_fit = code.constant(1, F32), code.constant(0, F32)
    for _, products, squares in trials:
        product = products.value.reduce(add)
        fit = product * product / squares.value.reduce(add).at_least(1)
        best, best_fit = product.where(fit > best_fit, best), best_fit.at_least(fit)
    return peak * length.value.reduce(add) / best


def _nonzero(value: Value) -> Value:
    return value.code.constant(1, F32).where(value.equals(0), value)
