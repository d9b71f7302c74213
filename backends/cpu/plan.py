"""A layer's sizes and generated functions, as compiled code reads them."""

from mixedq.backends.cpu.emit import I64, Value
from mixedq.backends.cpu.jobs import record

_FIELDS = (
    "inputs", "outputs", "span", "spans", "panels", "panel_bytes", "head_bytes",
    "chunk",  # the spans that all tokens pass over before the next ones, while those are in cache
    "row_bytes",  # of a prepared row
    "token_bytes",  # of a token's prepared rows
    "work_bytes",  # of the memory that each thread needs for itself
    "prepare", "multiply",  # addresses of functions
)  # fmt: skip
PLAN = record(*_FIELDS)


def table_row(table: Value, row: Value | int, columns: int) -> list[Value]:
    """A row of a table of 64-bit integers."""
    return [(table.address() + (row * columns + column) * 8).load(I64) for column in range(columns)]


class Fields:
    """A plan's fields in generated code."""

    def __init__(self, address: Value, group: int) -> None:
        """A scheme with groups fixes the span, which the compiler can then count on."""
        self._values = dict(zip(_FIELDS, table_row(address, 0, len(_FIELDS)), strict=True))
        if group:
            self._values["span"] = address.code.constant(group, I64)

    def __getattr__(self, name: str) -> Value:
        return self._values[name]
