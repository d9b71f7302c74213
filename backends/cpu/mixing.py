"""Generates the two steps that experts have besides their projections."""

from math import factorial, log, pi, sqrt

import torch

from mixedq.backends.cpu import floats
from mixedq.backends.cpu.emit import F32, I32, I64, Code, Value, Variable
from mixedq.backends.cpu.isa import Isa
from mixedq.schemes import Gating

_LANES = 32
_ERFC = (1.061405429, -1.453152027, 1.421413741, -0.284496736, 0.254829592, 0.0)  # Abramowitz and Stegun, 7.1.26


def activate(code: Code, kind: tuple[Isa, Gating, bool], row: Value, work: Value, rows: Value, width: Value) -> None:
    """Replace the first half of a float32 row, which is gate and then up, or up and then nothing."""
    isa, gating, gated = kind
    with code.loop(0, width, _LANES) as k:
        place = rows.address() + row * width * 8 + k * 4
        first = floats.read(isa, place, torch.float32, _LANES, width - k)
        if gated:
            up = floats.read(isa, place + width * 4, torch.float32, _LANES, width - k)
            if gating.limit is not None:
                first, up = first.at_most(gating.limit), up.at_least(-gating.limit).at_most(gating.limit)
            result = _function(gating.function, first * gating.alpha) * (1 / gating.alpha) * (up + gating.beta)
        else:
            result = _function(gating.function, first)
        floats.write(isa, place, torch.float32, result, width - k)


def combine(
    code: Code,
    isa: Isa,
    token: Value,
    work: Value,
    rows: Value,
    places: Value,
    weights: Value,
    choices: Value,
    hidden: Value,
    out: Value,
    dtype: Value,
) -> None:
    """One token's weighted sum of float32 rows. A negative place is no row."""

    def combine_as(kind: torch.dtype) -> None:
        with code.loop(0, hidden, _LANES) as k:
            total = Variable(code.constant(0, F32, _LANES))
            with code.loop(token * choices, (token + 1) * choices) as choice:
                place = (places.address() + choice * 8).load(I64)
                with code.when(place > -1):
                    row = floats.read(isa, rows.address() + (place * hidden + k) * 4, torch.float32, _LANES, hidden - k)
                    total.value = row.multiply_add((weights.address() + choice * 4).load(F32), total.value)
            floats.write(isa, out.address() + (token * hidden + k) * kind.itemsize, kind, total.value, hidden - k)

    floats.for_dtype(dtype, combine_as)


def _function(name: str, x: Value) -> Value:
    if name == "silu":
        return x / (1 + exp(0 - x))
    if name == "gelu_tanh":
        return x / (1 + exp(x * (x * x).multiply_add(0.044715, 1) * -sqrt(8 / pi)))
    if name == "gelu":
        size = floats.magnitude_bits(x).bits(F32) * sqrt(0.5)
        tail = _polynomial(_ERFC, 1 / size.multiply_add(0.3275911, 1)) * exp(0 - size * size) * 0.5
        return x * tail.where(x < 0, 1 - tail)
    positive = x.at_least(0)
    return {"relu": positive, "relu2": positive * positive}[name]


def exp(x: Value) -> Value:
    exponent = (x.where(x > -80, -80).at_most(80)) * (1 / log(2))
    whole = floats.round_whole(exponent)
    taylor = tuple(log(2) ** power / factorial(power) for power in range(6, -1, -1))
    return _polynomial(taylor, exponent - whole) * ((whole.to(I32) + 127) << 23).bits(F32)


def _polynomial(coefficients: tuple[float, ...], x: Value) -> Value:
    result = x.code.constant(coefficients[0], F32, x.lanes)
    for coefficient in coefficients[1:]:
        result = result.multiply_add(x, coefficient)
    return result
