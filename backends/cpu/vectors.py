"""Generates the steps on a token's hidden state that lie between projections. Its values stay float32."""

from typing import NamedTuple

import torch

from mixedq.backends.cpu import floats
from mixedq.backends.cpu.emit import F32, Code, Value, Variable
from mixedq.backends.cpu.isa import Isa
from mixedq.backends.cpu.layout import LINE
from mixedq.backends.cpu.mixing import exp

LANES = 16  # every size is a multiple of this
ROWS = 16  # of a matrix, in one item: they stay in the cache for the next token
LOWEST = -3e38
_PREFETCH_DISTANCE = 4096


class Vector(NamedTuple):
    """What a function is generated for: the model's float type, a size, and the function's one constant."""

    isa: Isa
    dtype: torch.dtype
    size: int
    constant: float = 1.0

    def load(self, address: Value, index: Value | int, lanes: int = LANES) -> Value:
        return floats.load_as_float(self.isa, address.address() + index * self.dtype.itemsize, self.dtype, lanes)

    def store(self, address: Value, index: Value | int, values: Value) -> None:
        (address.address() + index * self.dtype.itemsize).store(floats.narrow(self.isa, values, self.dtype))

    def row(self, address: Value, index: Value) -> Value:
        return address + index * (self.size * self.dtype.itemsize)

    def fetch_ahead(self, address: Value, index: Value, count: int) -> None:
        for offset in range(0, count * self.dtype.itemsize, LINE):
            (address.address() + index * self.dtype.itemsize + (_PREFETCH_DISTANCE + offset)).prefetch()

    @property
    def wide(self) -> "Vector":
        return self._replace(dtype=torch.float32)


def normalize(code: Code, kind: Vector, row: Value, work: Value, x: Value, weight: Value, out: Value) -> None:
    """The constant is epsilon."""
    rms_norm(code, kind, kind, kind.row(x, row), weight, kind.wide.row(out, row))


def add_to(code: Code, kind: Vector, row: Value, work: Value, residual: Value, update: Value, out: Value) -> None:
    """The constant scales the update."""
    with code.loop(row * kind.size, (row + 1) * kind.size, LANES) as k:
        kind.store(out, k, kind.wide.load(update, k).multiply_add(kind.constant, kind.load(residual, k)))


def route(code: Code, kind: Vector, row: Value, work: Value, x: Value, matrix: Value, count: Value, out: Value) -> None:
    """Each of `count` experts' probability."""
    dots(code, kind, kind.wide.row(x, row), matrix, count, work, kind.wide)
    softmax(code, kind, work, count)
    (out + row * count * 4).address().copy_from(work.address(), count * 4)


def project(
    code: Code, kind: Vector, item: Value, work: Value, x: Value, tokens: Value, matrix: Value, rows: Value, out: Value
) -> None:
    """A float matrix times a few tokens, which are float32."""
    first = item * ROWS
    with code.loop(0, tokens) as token:
        place, count = out + (token * rows + first) * kind.dtype.itemsize, (rows - first).at_most(ROWS)
        dots(code, kind, kind.wide.row(x, token), kind.row(matrix, first), count, place, kind)


def rms_norm(code: Code, kind: Vector, source: Vector, x: Value, weight: Value, out: Value) -> None:
    squares = code.fold(kind.size, LANES, lambda k: source.load(x, k) * source.load(x, k))
    factor = 1 / code.call("sqrt.f32", F32, squares * (1 / kind.size) + kind.constant)
    with code.loop(0, kind.size, LANES) as k:
        kind.wide.store(out, k, source.load(x, k) * factor * kind.load(weight, k))


def dots(code: Code, kind: Vector, x: Value, matrix: Value, rows: Value, out: Value, result: Vector) -> None:
    """A float32 vector times each row of a matrix, times the constant."""
    lanes = min(kind.size & -kind.size, 64)
    with code.loop(0, rows) as row:

        def product(k: Value) -> Value:
            kind.fetch_ahead(matrix, row * kind.size + k, lanes)
            return kind.load(matrix, row * kind.size + k, lanes) * kind.wide.load(x, k, lanes)

        result.store(out, row, code.fold(kind.size, lanes, product) * kind.constant)


def softmax(code: Code, kind: Vector, scores: Value, count: Value) -> None:
    """In place. `scores` has room for LANES more."""
    wide, padded = kind.wide, (count + (LANES - 1)) & -LANES
    wide.store(scores, count, code.constant(LOWEST, F32, LANES))
    top = Variable(wide.load(scores, 0))
    with code.loop(0, padded, LANES) as k:
        top.value = top.value.at_least(wide.load(scores, k))
    peak = top.value.reduce(Value.at_least)

    def weight(k: Value) -> Value:
        wide.store(scores, k, result := weight_of(wide.load(scores, k), peak))
        return result

    factor = 1 / code.fold(padded, LANES, weight)
    with code.loop(0, padded, LANES) as k:
        wide.store(scores, k, wide.load(scores, k) * factor)


def weight_of(score: Value, peak: Value) -> Value:
    """NaN stays NaN."""
    return exp(score - peak).where(score.equals(score), score)
