"""Generates the product of prepared tokens and one panel, with scales and bias."""

from collections.abc import Iterator
from functools import partial, reduce
from operator import add

import torch

from mixedq.backends.cpu import floats
from mixedq.backends.cpu.design import NOTE_BYTES, Design, Dot
from mixedq.backends.cpu.emit import F32, I8, I16, I32, Code, Value, Variable, join
from mixedq.backends.cpu.layout import LINE, span_of
from mixedq.backends.cpu.plan import Fields, table_row
from mixedq.backends.cpu.records import Record

BATCH = 576  # the tokens whose float32 sums a thread holds
_PREFETCH_DISTANCE = 4096
_LATENCY = 8  # independent sums that keep the float multipliers busy


def multiply(
    code: Code,
    design: Design,
    item: Value,
    work: Value,
    plan: Value,
    segments: Value,
    prepared: Value,
    out: Value,
    stride: Value,
    dtype: Value,
    bias: Value,
    bias_dtype: Value,
) -> None:
    """An item is one panel of one segment's weight. Rows of `out` are `stride` bytes apart; a `bias` of 0 is none."""
    sizes = Fields(plan, span_of(design.panels.scheme))
    segment = item // sizes.panels
    panel, (weight, first_row, tokens) = item - segment * sizes.panels, table_row(segments, segment, 3)
    product = _Product(code, design, sizes, weight.address() + sizes.head_bytes, panel, work.address())
    shift = product.bias(bias, bias_dtype)
    with code.loop(first_row, first_row + tokens, BATCH) as first:
        rows, count = prepared.address() + first * sizes.token_bytes, (first_row + tokens - first).at_most(BATCH)
        product.accumulate(rows, count)
        floats.for_dtype(dtype, partial(product.finish, rows, count, shift, out.address() + first * stride, stride))


class _Product:
    def __init__(self, code: Code, design: Design, plan: Fields, panels: Value, index: Value, work: Value) -> None:
        self.code, self.design, self.plan = code, design, plan
        self.panel, self.column = panels + index * plan.panel_bytes, index * design.panels.isa.panel
        self.panels, self.isa, self.dot = design.panels, design.panels.isa, design.dot
        self.record_bytes = plan.span * self.panels.bytes_per_input + self.panels.record_extra
        self.notes_offset = plan.span * plan.spans * self.dot.itemsize
        self.sum_bytes = 4 * self.isa.panel
        self.sums, self.expanded = work, work + BATCH * self.sum_bytes

    def accumulate(self, rows: Value, tokens: Value) -> None:
        code, plan, height = self.code, self.plan, self.isa.rows // self.design.rows_per_token
        with code.loop(0, tokens) as token:
            (self.sums + token * self.sum_bytes).store(code.constant(0, F32, self.isa.panel))
        tiles = (tokens + (height - 1)) // height
        # One tile reads just ahead of itself. Several share the fetching of the next chunk, to hide it.
        fetches = plan.span // self.design.unroll
        pace = (self.record_bytes + (fetches * tiles - 1)) // (fetches * tiles)
        with code.loop(0, plan.spans, plan.chunk) as first:
            spans, records = (plan.spans - first).at_most(plan.chunk), self.panel + first * self.record_bytes
            self.ahead = Variable(records + (spans * self.record_bytes).where(tiles > 1, _PREFETCH_DISTANCE))
            if self.design.expands:
                self.expand(records, spans)
            with code.loop(0, tokens, height) as token:
                for count in range(1, height + 1):
                    with code.when((tokens - token).at_most(height).equals(count)):
                        tile = _Tile(self, rows + token * plan.token_bytes, self.sums + token * self.sum_bytes, count)
                        tile.run(first, spans, pace)

    def expand(self, records: Value, spans: Value) -> None:
        code, plan, row_bytes = self.code, self.plan, self.isa.panel * self.dot.itemsize
        with code.loop(0, spans) as index:
            record = Record(self.design, records + index * self.record_bytes, plan.span)
            zeros, scales = record.field("zeros"), record.field("scales")
            with code.loop(0, plan.span, 4) as k:
                weights = list(record.floats(k, 4, zeros, scales))
                if self.dot is Dot.BFLOAT16:
                    halves = [weight.bits(I32) + 0x8000 for weight in weights]
                    weights = [(low >> 16) | (high & -0x10000) for low, high in (halves[:2], halves[2:])]
                (self.expanded + (index * plan.span + k) * row_bytes).store(join(weights))

    def tail(self, name: str) -> Value:
        start = self.panel + self.plan.spans * self.record_bytes
        return (start + self.panels.tail_fields.index(name) * self.sum_bytes).load(F32, self.isa.panel)

    def bias(self, address: Value, dtype: Value) -> Value:
        if self.panels.bias:
            return self.tail("bias")
        bias = Variable(self.code.constant(0, F32, self.isa.panel))

        def read(kind: torch.dtype) -> None:
            start = address.address() + self.column * kind.itemsize
            bias.value = floats.read(self.isa, start, kind, self.isa.panel, self.plan.outputs - self.column)

        with self.code.when(address > 0):
            floats.for_dtype(dtype, read)
        return bias.value

    def finish(self, rows: Value, tokens: Value, bias: Value, out: Value, stride: Value, dtype: torch.dtype) -> None:
        endings = rows + self.notes_offset + self.plan.spans * NOTE_BYTES
        with self.code.loop(0, tokens) as token:
            ending = endings + token * self.plan.token_bytes
            sums = (self.sums + token * self.sum_bytes).load(F32, self.isa.panel)
            sums = sums * (self.panels.unit * self.design.code_unit)
            if "sum" in self.panels.tail_fields:
                sums = self.tail("sum").multiply_add(0 - (ending + 4).load(F32), sums)
            values = (sums * self.tail("factor")).multiply_add(ending.load(F32), bias)
            place = out + token * stride + self.column * dtype.itemsize
            floats.write(self.isa, place, dtype, values, self.plan.outputs - self.column)


class _Tile:
    """A few tokens by a panel's outputs, summed in registers."""

    def __init__(self, product: _Product, rows: Value, sums: Value, tokens: int) -> None:
        self.product, self.code, self.design, self.plan = product, product.code, product.design, product.plan
        self.isa, self.dot, self.sums = product.isa, product.dot, sums
        self.rows = [rows + self.plan.row_bytes * row for row in range(tokens * self.design.rows_per_token)]
        self.is_full = len(self.rows) == self.isa.rows
        chains = -(-_LATENCY // (len(self.rows) * self.isa.vectors))
        self.chains = 1 if self.dot.is_integer else min(chains, self.design.unroll // 2)

    def run(self, first: Value, spans: Value, pace: Value) -> None:
        product, plan = self.product, self.plan
        if self.design.expands:
            self.flush(self.sum_span(None, first * plan.span, spans * plan.span, [], pace), None, [])
            return
        with self.code.loop(first, first + spans) as index:
            record = Record(self.design, product.panel + index * product.record_bytes, plan.span)
            notes = [row + product.notes_offset + index * NOTE_BYTES for row in self.rows]
            self.flush(self.sum_span(record, index * plan.span, plan.span, notes, pace), record, notes)

    def sum_span(
        self, record: Record | None, start: Value, size: Value, notes: list[Value], pace: Value
    ) -> list[Value]:
        """Each row's dot product with each output's weights."""
        code, isa, design, ahead = self.code, self.isa, self.design, self.product.ahead
        starts = [note.load(I32) for note in notes] if self.dot.is_integer else [code.constant(0, F32)] * len(self.rows)
        totals = [
            [[Variable(begin.repeat(isa.lanes)) for _ in range(isa.vectors)] for begin in starts]
            for _ in range(self.chains)
        ]
        zeros = record.field("zeros") if record and not self.dot.is_integer else None
        scales = record.field("scales") if record and design.reround else None
        with code.loop(0, size, design.unroll) as k:
            lines = -(-design.unroll * design.panels.bytes_per_input // LINE)
            lines += bool(design.panels.record_extra)
            for line in range(-(-lines // 2) if self.is_full else lines):  # a full tile seldom fetches alone
                (ahead.value + line * LINE).prefetch()
            ahead.value += pace
            if record is None:
                operands = self.expanded(k)
            elif self.dot.is_integer:
                operands = record.integers(k, design.unroll)
            else:
                operands = record.floats(k, design.unroll, zeros, scales)
            self.burst(operands, [row + (start + k) * self.dot.itemsize for row in self.rows], totals)
        return [
            reduce(add, (join([total.value for total in chain[row]]) for chain in totals)) for row in range(len(starts))
        ]

    def expanded(self, k: Value) -> Iterator[Value]:
        address = self.product.expanded + k * (self.isa.panel * self.dot.itemsize)
        for step in range(self.design.unroll * self.dot.itemsize // 4):
            yield (address + step * 4 * self.isa.panel).load(I32, self.isa.panel)

    def burst(self, operands: Iterator[Value], inputs: list[Value], totals: list[list[list[Variable]]]) -> None:
        code, lanes = self.code, self.isa.lanes
        targets = totals
        if self.dot is Dot.BYTE_PAIRS:  # sum in 16 bits, and widen once
            targets = [[[Variable(code.constant(0, I16, 2 * lanes)) for _ in row] for row in totals[0]]]
        for step, operand in enumerate(operands):
            weights = operand.split(self.isa.vectors)
            for address, row in zip(inputs, targets[step % self.chains], strict=True):
                token = (address + 4 * step).load(I32).repeat(lanes)
                for weight, target in zip(weights, row, strict=True):
                    target.value = self.multiply_add(target.value, weight, token)
        if targets is not totals:
            for pairs, row in zip(targets[0], totals[0], strict=True):
                for pair, total in zip(pairs, row, strict=True):
                    ones = code.constant(1, I16, 2 * lanes)
                    total.value += code.call("x86.avx2.pmadd.wd", total.value.ir.type, pair.value, ones)

    def multiply_add(self, total: Value, weights: Value, token: Value) -> Value:
        code, isa, kind = self.code, self.isa, total.ir.type
        if self.dot is Dot.FLOAT32:
            return weights.bits(F32).multiply_add(token.bits(F32), total)
        if self.dot is Dot.WORDS:
            return code.keep(total + code.call("x86.avx2.pmadd.wd", kind, weights, token.bits(I16)))
        if self.dot is Dot.BYTE_PAIRS:
            return code.keep(total + code.call("x86.avx2.pmadd.ub.sw", kind, weights, token.bits(I8)))
        element = I8 if isa.signed_dot else I32
        intrinsic = isa.byte_dot if self.dot is Dot.BYTES else isa.bfloat16_dot
        return code.call(str(intrinsic), kind, total, weights.bits(element), token.bits(element))

    def flush(self, totals: list[Value], record: Record | None, notes: list[Value]) -> None:
        """Scale a span's sums, and add them to the tokens' float32 sums."""
        design = self.design
        self.code.forget_memory()
        zeros = record.field("zeros") if record and self.dot.is_integer else None
        scales = record.field("scales") if record and not design.reround else None
        for row, total in enumerate(totals):
            total = total.to(F32)
            if zeros is not None:
                total = zeros.multiply_add(0 - (notes[row] + 8).load(F32), total)
            if design.scales_spans:
                total = total * (notes[row] + 4).load(F32)
            place = self.sums + row // design.rows_per_token * self.product.sum_bytes
            before = place.load(F32, self.isa.panel)
            place.store(before + total if scales is None else total.multiply_add(scales, before))
