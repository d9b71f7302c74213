"""Generates attention over one sequence's cache.

A token's row holds its queries, keys and values as float32, and attention's results replace the queries. A head's
cached tokens follow one another, and heads are `stride` bytes apart. `ranges` has each row's first key and its end.
"""

from collections.abc import Callable
from typing import NamedTuple

from mixedq.backends.cpu.emit import F32, I32, Code, Value, Variable, join
from mixedq.backends.cpu.plan import table_row
from mixedq.backends.cpu.vectors import LANES, LOWEST, Vector, dots, rms_norm, softmax, weight_of

_KEYS = 64  # that a tile of queries meets at a time
_HEIGHT = 4  # vectors that are summed in registers


class Heads(NamedTuple):
    kind: Vector  # of one head; the constant scales the scores
    queries: int
    shared: int  # heads of keys, and of values
    epsilon: float | None  # of the norms of queries and keys, if there are any

    @property
    def row_bytes(self) -> int:
        return 4 * self.kind.size * (self.queries + 2 * self.shared)

    @property
    def tile_bytes(self) -> int:
        """The memory that `attend_tile` works in."""
        size, width = self.kind.size, self.kind.isa.panel
        return 4 * (width * (2 * size + _KEYS + 2) + _KEYS * size)

    def at(self, rows: Value, row: Value, head: Value) -> Value:
        return self.kind.wide.row(rows + row * self.row_bytes, head)


def remember(
    code: Code, heads: Heads, row: Value, work: Value, rows: Value, cos: Value, sin: Value, query_norm: Value,
    key_norm: Value, keys: Value, values: Value, stride: Value,
) -> None:  # fmt: skip
    """Normalize and rotate a row's queries and keys, and add its keys and values to the cache."""
    kind, wide, size = heads.kind, heads.kind.wide, heads.kind.size
    with code.loop(0, heads.queries + heads.shared) as head:
        place = heads.at(rows, row, head)
        if heads.epsilon is not None:
            weight = query_norm.where(head < heads.queries, key_norm)
            rms_norm(code, kind._replace(constant=heads.epsilon), wide, place, weight, place)
        whole = wide.load(place, 0, size)
        low, high = whole.split(2)
        turned = join([0 - high, low]) * kind.load(sin, row * size, size)
        wide.store(place, 0, whole.multiply_add(kind.load(cos, row * size, size), turned))
    with code.loop(0, heads.shared) as head:
        for cache, first in ((keys, heads.queries), (values, heads.queries + heads.shared)):
            kind.store(cache + head * stride, row * size, wide.load(heads.at(rows, row, head + first), 0, size))


def attend_one(
    code: Code, heads: Heads, item: Value, work: Value, rows: Value, count: Value, ranges: Value, keys: Value,
    values: Value, stride: Value,
) -> None:  # fmt: skip
    """An item is one head of one of `count` rows. `work` holds a score for each key."""
    kind, head = heads.kind, item // count
    row = item - head * count
    query, (start, stop) = heads.at(rows, row, head), table_row(ranges, row, 2)
    offset = kind.row(head // (heads.queries // heads.shared) * stride, start)
    dots(code, kind, query, keys + offset, stop - start, work, kind.wide)
    softmax(code, kind, work, stop - start)
    total = Variable(code.constant(0, F32, kind.size))
    with code.loop(0, stop - start) as key:
        kind.fetch_ahead(values + offset, key * kind.size, kind.size)
        value = kind.load(values + offset, key * kind.size, kind.size)
        total.value = value.multiply_add(kind.wide.load(work, key, 0), total.value)
    kind.wide.store(query, 0, total.value)


def attend_tile(
    code: Code, heads: Heads, item: Value, work: Value, rows: Value, count: Value, ranges: Value, keys: Value,
    values: Value, stride: Value,
) -> None:  # fmt: skip
    """An item is one head of a panel of rows. Each row has a lane, so the softmax never sums across a vector."""
    width = heads.kind.isa.panel
    tiles = (count + (width - 1)) // width
    head = item // tiles
    first = (item - head * tiles) * width
    offset = head // (heads.queries // heads.shared) * stride
    tile = _Tile(code, heads, work, heads.at(rows, first, head), (count - first).at_most(width))
    start, stop = tile.begin(ranges + first * 16)
    with code.loop(start, stop, _KEYS) as key:
        block = (stop - key).at_most(_KEYS)
        tile.score(heads.kind.row(keys + offset, key), block)
        tile.add(heads.kind.row(values + offset, key), block, tile.weigh(key, block))
    tile.finish()


class _Tile:
    """The softmax is taken block by block: when a row's peak rises, what was summed so far shrinks."""

    def __init__(self, code: Code, heads: Heads, work: Value, rows: Value, count: Value) -> None:
        self.code, self.heads, self.rows, self.count = code, heads, rows, count
        self.kind, self.wide, self.width = heads.kind, heads.kind.wide, heads.kind.isa.panel
        self.queries, self.sums, self.scores, self.bounds, self.block = (
            work + 4 * self.width * (parts * self.kind.size + more)
            for parts, more in ((0, 0), (1, 0), (2, 0), (2, _KEYS), (2, _KEYS + 2))
        )
        self.peak, self.total = (Variable(code.constant(value, F32, self.width)) for value in (LOWEST, 0))

    def begin(self, ranges: Value) -> tuple[Value, Value]:
        """Turn the queries into lanes, of which spare ones repeat the last row. Return the keys that any row sees."""
        start, stop = map(Variable, table_row(ranges, 0, 2))
        with self.code.loop(0, self.width) as lane:
            row = lane.at_most(self.count - 1)
            own = table_row(ranges, row, 2)
            start.value, stop.value = start.value.at_most(own[0]), stop.value.at_least(own[1])
            for side, bound in enumerate(own):
                (self.bounds.address() + (lane + side * self.width) * 4).store(bound.to(I32))
            with self.code.loop(0, self.kind.size) as k:
                value = self.wide.load(self.rows + row * self.heads.row_bytes, k, 0)
                self.wide.store(self.queries, k * self.width + lane, value * self.kind.constant)
        with self.code.loop(0, self.kind.size) as k:
            self.put(self.sums, k, self.code.constant(0, F32, self.width))
        return start.value, stop.value

    def score(self, keys: Value, count: Value) -> None:
        size, zero = self.kind.size, self.code.constant(0, F32, self.width)
        self.widen(keys, count)
        self.multiply(self.scores, count, self.queries, size, (size, 1), lambda key: zero)

    def weigh(self, first: Value, count: Value) -> Value:
        """Turn scores into weights, and return the factor by which earlier ones shrink."""
        start, stop = ((self.bounds.address() + 4 * self.width * side).load(I32, self.width) for side in (0, 1))
        before = self.peak.value
        with self.code.loop(0, count) as key:
            position = (first + key).to(I32)
            score = self.get(self.scores, key).where((start < position + 1) & (stop > position), LOWEST)
            self.put(self.scores, key, score)
            self.peak.value = self.peak.value.at_least(score)
        shrink = weight_of(before, self.peak.value)
        self.total.value *= shrink
        with self.code.loop(0, count) as key:
            score = self.get(self.scores, key)
            weight = self.code.constant(0, F32).where(score.equals(LOWEST), weight_of(score, self.peak.value))
            self.put(self.scores, key, weight)
            self.total.value += weight
        return shrink

    def add(self, values: Value, count: Value, shrink: Value) -> None:
        size = self.kind.size
        self.widen(values, count)
        self.multiply(self.sums, size, self.scores, count, (1, size), lambda k: self.get(self.sums, k) * shrink)

    def finish(self) -> None:
        """A row that sees no key gets zeros, as in torch."""
        factor = 1 / self.total.value.at_least(1)
        with self.code.loop(0, self.kind.size) as k:
            self.put(self.sums, k, self.get(self.sums, k) * factor)
        with self.code.loop(0, self.count) as lane, self.code.loop(0, self.kind.size) as k:
            value = self.wide.load(self.sums, k * self.width + lane, 0)
            self.wide.store(self.rows + lane * self.heads.row_bytes, k, value)

    def widen(self, cached: Value, count: Value) -> None:
        with self.code.loop(0, count * self.kind.size, LANES) as k:
            self.wide.store(self.block, k, self.kind.load(cached, k))

    def multiply(
        self, out: Value, height: Value | int, vectors: Value, depth: Value | int, strides: tuple[int, int],
        initial: Callable[[Value], Value],
    ) -> None:  # fmt: skip
        """`out[i]` is `initial(i)` plus the sum of `block[i, j] * vectors[j]`. A few rows past `height` are written."""
        with self.code.loop(0, height, _HEIGHT) as top:
            sums = [Variable(initial(top + i)) for i in range(_HEIGHT)]
            with self.code.loop(0, depth) as j:
                vector = self.get(vectors, j)
                for i, total in enumerate(sums):
                    factor = self.wide.load(self.block, (top + i) * strides[0] + j * strides[1], 0)
                    total.value = vector.multiply_add(factor, total.value)
            for i, total in enumerate(sums):
                self.put(out, top + i, total.value)

    def get(self, vectors: Value, index: Value) -> Value:
        return self.wide.load(vectors, index * self.width, self.width)

    def put(self, vectors: Value, index: Value, values: Value) -> None:
        self.wide.store(vectors, index * self.width, values)
