"""Generates what one token needs between a decoder layer's projections. Its values stay float32."""

from collections.abc import Callable
from operator import add
from typing import NamedTuple

import torch

from mixedq.backends.cpu import floats
from mixedq.backends.cpu.emit import F32, Code, Value, Variable, join
from mixedq.backends.cpu.isa import Isa
from mixedq.backends.cpu.layout import LINE
from mixedq.backends.cpu.mixing import exp

LANES = 16  # every size is a multiple of this
ROWS = 64  # of a matrix, in one item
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

    @property
    def wide(self) -> "Vector":
        return self._replace(dtype=torch.float32)


def normalize(code: Code, kinds: tuple[Vector, Vector], x: Value, weight: Value, out: Value) -> None:
    """RMS norm. `kinds` are the input's, and the weight's with epsilon."""
    source, kind = kinds
    squares = _sum(code, kind.size, lambda k: source.load(x, k) * source.load(x, k))
    mean = squares * (1 / kind.size) + kind.constant
    factor = 1 / code.call("sqrt.f32", F32, mean)
    with code.loop(0, kind.size, LANES) as k:
        kind.wide.store(out, k, source.load(x, k) * factor * kind.load(weight, k))


def add_to(code: Code, kind: Vector, residual: Value, update: Value, out: Value) -> None:
    with code.loop(0, kind.size, LANES) as k:
        kind.store(out, k, kind.wide.load(update, k).multiply_add(kind.constant, kind.load(residual, k)))


def rotate(code: Code, kind: Vector, head: Value, cos: Value, sin: Value) -> None:
    """The rotary embedding of one head, in place, with its halves as the pairs."""
    values = kind.wide.load(head, 0, kind.size)
    low, high = values.split(2)
    turned = join([0 - high, low]) * kind.load(sin, 0, kind.size)
    kind.wide.store(head, 0, values.multiply_add(kind.load(cos, 0, kind.size), turned))


def keep(code: Code, kind: Vector, head: Value, out: Value) -> None:
    kind.store(out, 0, kind.wide.load(head, 0, kind.size))


def attend(
    code: Code,
    kind: Vector,
    head: Value,
    work: Value,
    queries: Value,
    keys: Value,
    values: Value,
    stride: Value,
    group: Value,
    length: Value,
) -> None:
    """Replace a query by its attention's result. `group` queries share keys and values, `stride` bytes apart."""
    query, offset = queries + head * (4 * kind.size), head // group * stride
    _dots(code, kind, query, keys + offset, length, work, kind.wide)
    _softmax(code, kind, work, length)
    total = Variable(code.constant(0, F32, kind.size))
    with code.loop(0, length) as row:
        _fetch_ahead(values + offset, row * kind.size, kind.size, kind)
        weight = (work.address() + row * 4).load(F32)
        total.value = kind.load(values + offset, row * kind.size, kind.size).multiply_add(weight, total.value)
    kind.wide.store(query, 0, total.value)


def route(code: Code, kind: Vector, x: Value, matrix: Value, experts: Value, out: Value) -> None:
    """Each expert's probability. `out` has room for LANES more."""
    _dots(code, kind, x, matrix, experts, out, kind.wide)
    _softmax(code, kind, out, experts)


def project(
    code: Code, kind: Vector, item: Value, work: Value, x: Value, matrix: Value, rows: Value, out: Value
) -> None:
    """A float matrix times a vector."""
    first, itemsize = item * ROWS, kind.dtype.itemsize
    with code.loop(0, kind.size, LANES) as k:
        kind.wide.store(work, k, kind.load(x, k))
    part = matrix + first * (kind.size * itemsize)
    _dots(code, kind, work, part, (rows - first).at_most(ROWS), out + first * itemsize, kind)


def _dots(code: Code, kind: Vector, x: Value, matrix: Value, rows: Value, out: Value, result: Vector) -> None:
    lanes = min(kind.size & -kind.size, 64)
    with code.loop(0, rows) as row:

        def product(k: Value) -> Value:
            _fetch_ahead(matrix, row * kind.size + k, lanes, kind)
            return kind.load(matrix, row * kind.size + k, lanes) * kind.wide.load(x, k, lanes)

        result.store(out, row, _sum(code, kind.size, product, lanes) * kind.constant)


def _softmax(code: Code, kind: Vector, scores: Value, count: Value) -> None:
    wide, padded = kind.wide, (count + (LANES - 1)) & -LANES
    wide.store(scores, count, code.constant(-3e38, F32, LANES))
    top = Variable(wide.load(scores, 0))
    with code.loop(0, padded, LANES) as k:
        top.value = top.value.at_least(wide.load(scores, k))
    peak = top.value.reduce(Value.at_least)

    def weight(k: Value) -> Value:
        score = wide.load(scores, k)
        wide.store(scores, k, result := exp(score - peak).where(score.equals(score), score))
        return result

    factor = 1 / _sum(code, padded, weight)
    with code.loop(0, padded, LANES) as k:
        wide.store(scores, k, wide.load(scores, k) * factor)


def _sum(code: Code, size: Value | int, term: Callable[[Value], Value], lanes: int = LANES) -> Value:
    total = Variable(code.constant(0, F32, lanes))
    with code.loop(0, size, lanes) as k:
        total.value += term(k)
    return total.value.reduce(add)


def _fetch_ahead(address: Value, index: Value, count: int, kind: Vector) -> None:
    for offset in range(0, count * kind.dtype.itemsize, LINE):
        (address.address() + index * kind.dtype.itemsize + (_PREFETCH_DISTANCE + offset)).prefetch()
