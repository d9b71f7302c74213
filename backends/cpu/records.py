"""Generated code for reading a panel's records."""

from collections.abc import Iterator

import torch

from mixedq.backends.cpu import floats
from mixedq.backends.cpu.design import Design, Dot
from mixedq.backends.cpu.emit import F32, I8, I16, I32, Value, join
from mixedq.schemes import E2M1, E4M3
from mixedq.schemes.numbers import E2M1_VALUES


class Record:
    """The weights of one span for a panel's outputs."""

    def __init__(self, design: Design, address: Value, span: Value) -> None:
        self.design, self.panels, self.isa = design, design.panels, design.panels.isa
        self.address, self.span = address, span

    def field(self, name: str) -> Value | None:
        """The scales or the zero points, if the record has them."""
        address = self.address + self.span * self.panels.bytes_per_input
        for field, dtype in self.panels.record_fields.items():
            if field == name:
                values = floats.load_as_float(self.isa, address, dtype, self.isa.panel)
                factor = (256 if dtype == torch.float8_e4m3fn else 1) / (self.panels.unit if name == "zeros" else 1)
                return values * factor
            address += self.isa.panel * dtype.itemsize
        return None

    def integers(self, k: Value, count: int) -> Iterator[Value]:
        """For each step of an integer dot, every output's operand."""
        for step in range(0, count, 4):
            codes = self._bytes(k, step)
            if self.design.dot is Dot.WORDS:
                yield codes.bits(I16) & 255
                yield codes.bits(I16) >> 8
            else:
                yield codes

    def floats(self, k: Value, count: int, zeros: Value | None, scales: Value | None) -> Iterator[Value]:
        """For each input, every output's weight in units of `Panels.unit`."""
        for values in self._values(k, count):
            values = values if zeros is None else values - zeros
            values = values if scales is None else values * scales
            yield floats.round_to(self.design.reround, values) if self.design.reround else values

    def _values(self, k: Value, count: int) -> Iterator[Value]:
        for step in range(0, count, self.panels.depth):
            if self.panels.spec.number == E4M3:
                yield floats.load_as_float(self.isa, self._at(k, step), E4M3.dtype, self.isa.panel)
                continue
            lanes = (self._bytes(k, step) - _signed_byte(self.panels.offset)).bits(I32)
            yield from ((lanes << shift).signed_shift(24).to(F32) for shift in (24, 16, 8, 0))

    def _at(self, k: Value, step: int) -> Value:
        return self.address + k * self.panels.bytes_per_input + step * self.panels.bytes_per_input

    def _bytes(self, k: Value, step: int) -> Value:
        """Four codes of each output, as their values plus the offset."""
        stored = self._at(k, step).load(I8, 4 * self.panels.bytes_per_input)
        if self.panels.spec.number.bits == 8:
            return stored
        nibbles = join([stored & 15, (stored.bits(I16) >> 4).bits(I8) & 15])
        return self._doubled(nibbles) if self.panels.spec.number == E2M1 else nibbles

    def _doubled(self, codes: Value) -> Value:
        code, offset = codes.code, self.panels.offset
        if not self.isa.lookup:
            index = codes & 7
            size = index.at_least(index * 2 - 4).at_least(index * 4 - 16)
            return (offset + size).where(codes < 8, offset - size)
        entries = [offset + int(2 * sign * value) for sign in (1, -1) for value in E2M1_VALUES]
        table = code.vector(entries * (self.isa.lanes // 4), I8)
        return join([code.call(self.isa.lookup, part.ir.type, table, part) for part in codes.split(self.isa.vectors)])


def _signed_byte(value: int) -> int:
    return (value ^ 128) - 128
