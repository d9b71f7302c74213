"""Generates the step that turns one token into what the dot takes: transformed and quantized."""

from math import gcd
from operator import add

import torch

from mixedq.backends.cpu import floats
from mixedq.backends.cpu.design import NOTE_BYTES, Design, Dot
from mixedq.backends.cpu.emit import F32, I8, I16, I32, I64, Code, Value, Variable
from mixedq.backends.cpu.layout import LINE, span_of
from mixedq.backends.cpu.plan import Fields, table_row
from mixedq.schemes import E4M3, ActivationSpec, Rule
from mixedq.schemes.activations import SMALLEST_E4M3, SMALLEST_SCALE

BLOCK = 64  # inputs that are loaded and rotated in registers


def prepare(
    code: Code, design: Design, row: Value, work: Value, plan: Value, sources: Value, dtype: Value, prepared: Value
) -> None:
    """A prepared row is the inputs, a note for each span, and the token's scale and zero point."""
    sizes = Fields(plan, span_of(design.panels.scheme))
    x, head = table_row(sources, row, 2)
    token = _Token(code, design, sizes, head.address(), prepared.address() + row * sizes.token_bytes, work.address())
    token.load(x.address(), dtype)
    token.ending.store(code.vector([1.0, 0.0], F32))
    if design.activation:
        token.quantize(design.activation)
    if design.dot.is_integer:
        token.store_integers()
    else:
        token.store_floats()


class _Token:
    def __init__(self, code: Code, design: Design, plan: Fields, head: Value, row: Value, work: Value) -> None:
        self.code, self.design, self.plan, self.head, self.row, self.work = code, design, plan, head, row, work
        self.isa, self.lanes = design.panels.isa, gcd(span_of(design.panels.scheme), 16)
        self.padded = plan.span * plan.spans
        self.notes = row + self.padded * design.dot.itemsize
        self.ending = self.notes + plan.spans * NOTE_BYTES

    def load(self, x: Value, dtype: Value) -> None:
        code, inputs, transform = self.code, self.plan.inputs, self.design.panels.scheme.transform

        def load_as(kind: torch.dtype) -> None:
            with code.loop(0, inputs, BLOCK) as k:
                values = floats.read(self.isa, x + k * kind.itemsize, kind, BLOCK, inputs - k)
                if transform.smooth:
                    values = values * (self.head + LINE + k * 4).load(F32, BLOCK)
                (self.work + k * 4).store(rotate(values, transform.hadamard))

        floats.for_dtype(dtype, load_as)
        with code.loop((inputs + (BLOCK - 1)) & -BLOCK, self.padded, BLOCK) as k:
            (self.work + k * 4).store(code.constant(0, F32, BLOCK))
        for distance in _powers(BLOCK, transform.hadamard):
            with code.loop(0, inputs, 2 * distance) as start, code.loop(start, start + distance, self.lanes) as k:
                low, high = self.at(k), self.at(k + distance)
                (self.work + k * 4).store(low + high)
                (self.work + (k + distance) * 4).store(low - high)
        if transform.permutation:
            vector_bytes = ((inputs + (LINE - 1)) & -LINE) * 4
            order = self.head + LINE + vector_bytes * int(transform.smooth)
            before = self.work + (self.padded + BLOCK) * 4
            before.copy_from(self.work, inputs * 4)
            with code.loop(0, inputs) as k:
                (self.work + k * 4).store((before + (order + k * 4).load(F32).to(I64) * 4).load(F32))

    def quantize(self, spec: ActivationSpec) -> None:
        """Replace the values by their codes, or by what those stand for."""
        code, design, size = self.code, self.design, spec.group or self.padded
        with code.loop(0, self.padded, size) as start:
            amax = self.amax(start, size)
            scale, zero = self.scale_and_zero(spec, amax, start, size)
            scale = scale.where(amax.equals(amax), amax)  # a NaN input must reach the outputs
            with code.loop(start, start + size, self.lanes) as k:
                codes = floats.round_to(spec.number, self.at(k) / scale + zero, spec.ties_away)
                (self.work + k * 4).store(
                    codes * (1 / design.code_unit) if design.takes_codes else (codes - zero) * scale
                )
            if design.takes_codes and spec.group:
                span = span_of(design.panels.scheme)
                with code.loop(start // span, (start + size) // span) as index:
                    (self.notes + index * NOTE_BYTES + 4).store(scale)
            elif design.takes_codes:
                self.ending.store(scale)
                (self.ending + 4).store(zero)

    def scale_and_zero(self, spec: ActivationSpec, amax: Value, start: Value, size: Value | int) -> tuple[Value, Value]:
        number, calibrated, zero = spec.number, self.head.load(F32), (self.head + 4).load(F32)
        if spec.rule is Rule.STATIC:
            return calibrated, zero
        if spec.rule is Rule.RANGE:
            sides = Value.at_most, Value.at_least
            low, high = (self.code.fold(size, self.lanes, lambda k: self.at(start + k), side) for side in sides)
            scale = ((high - low) / (number.highest - number.lowest)).at_least(SMALLEST_SCALE)
            return scale, floats.round_to(number, number.lowest - low / scale)
        if spec.rule is Rule.TWO_LEVEL:
            block = floats.round_to(E4M3, (amax / (calibrated * spec.divisor)).at_least(SMALLEST_E4M3))
            return block * calibrated, zero
        scale = ((amax * calibrated if spec.rule is Rule.CLIPPED else amax) / spec.divisor).at_least(SMALLEST_SCALE)
        if spec.rule is Rule.POWER_UP:
            return floats.power_below((scale.bits(I32) + 0x7FFFFF).bits(F32)), zero
        return floats.power_below(scale) if spec.rule is Rule.POWER_DOWN else scale, zero

    def store_floats(self) -> None:
        dtype = torch.bfloat16 if self.design.dot is Dot.BFLOAT16 else torch.float32
        with self.code.loop(0, self.padded, self.lanes) as k:
            (self.row + k * dtype.itemsize).store(floats.narrow(self.isa, self.at(k), dtype))

    def store_integers(self) -> None:
        code, design, span = self.code, self.design, self.plan.span
        places = [self.plan.row_bytes * digit for digit in range(design.rows_per_token)]
        with code.loop(0, self.plan.spans) as index:
            start, note = index * span, self.notes + index * NOTE_BYTES
            if design.digits:
                top = 127 * 256 ** (design.digits - 1)
                unit = (self.amax(start, span) / top).at_least(SMALLEST_SCALE)
                inverse = 1 / unit
            sums = [Variable(code.constant(0, I32, self.lanes)) for _ in places]
            with code.loop(start, start + span, self.lanes) as k:
                values = self.at(k)
                if design.digits:
                    values = values * inverse
                    values = code.call(f"rint.v{self.lanes}f32", values.ir.type, values.where(values.equals(values), 0))
                rest = values.to(I32)
                for place, total in zip(places, sums, strict=True):  # the lowest digit first
                    digit = rest.to(I8).to(I32) if design.digits else rest
                    (self.row + place + k * design.dot.itemsize).store(self.ordered(digit))
                    total.value, rest = total.value + digit, (rest - digit).signed_shift(8)
            for digit_index, (place, total) in enumerate(zip(places, sums, strict=True)):
                whole = total.value.reduce(add)
                (note + place).store(whole * -design.panels.offset)
                (note + place + 8).store(whole.to(F32))
                if design.digits:
                    (note + place + 4).store(unit * 256**digit_index)

    def ordered(self, codes: Value) -> Value:
        """The word dot meets the even bytes of four weights first, and then the odd ones."""
        if self.design.dot is not Dot.WORDS:
            return codes.to(I8)
        return codes.to(I16).pick([lane + (0, 1, -1, 0)[lane % 4] for lane in range(codes.lanes)])

    def at(self, k: Value) -> Value:
        return (self.work + k * 4).load(F32, self.lanes)

    def amax(self, start: Value, size: Value | int) -> Value:
        bits = self.code.fold(
            size, self.lanes, lambda k: floats.magnitude_bits(self.at(start + k)), Value.at_least, I32
        )
        return bits.bits(F32)


def rotate(values: Value, block: int) -> Value:
    """The butterflies of a Hadamard transform that fall within one vector, and its normalisation."""
    for distance in _powers(1, min(block, values.lanes)):
        signs = values.code.vector([-1.0 if lane & distance else 1.0 for lane in range(values.lanes)], F32)
        values = values.multiply_add(signs, values.pick([lane ^ distance for lane in range(values.lanes)]))
    return values * block**-0.5 if block else values


def _powers(start: int, stop: int) -> list[int]:
    return [start << shift for shift in range(max(stop // start, 1).bit_length() - 1)]
