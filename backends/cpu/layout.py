"""How a weight lies in memory: one buffer, which a kernel reads from start to end.

The buffer is a head (input scale, input zero, smoothing factors) and then a panel for every few outputs.
A panel is a record for every `span` inputs (codes, scales, zero points) and then a tail of float32 rows.
"""

import ctypes
import mmap
from dataclasses import dataclass
from functools import cached_property
from math import gcd

import torch
from torch import Tensor
from torch.nn.functional import pad

from mixedq.backends.cpu.isa import Isa
from mixedq.backends.kernel import round_up
from mixedq.schemes import E2M1, E4M3, INT4, INT8, LinearScheme, Rule, Weight, WeightSpec

LINE = 64  # bytes in a cache line
SMOOTH_OFFSET = LINE
_LONGEST_SPAN = 1024
_HUGE_PAGE = 2**21
_BITS = {1: torch.uint8, 2: torch.int16, 4: torch.int32}  # torch copies and indexes every type as these


def span_of(scheme: LinearScheme) -> int:
    """The most inputs that share a weight scale and an activation scale, or 0 if all do."""
    return gcd(*(spec.group for spec in (scheme.weight, scheme.activation) if spec))


@dataclass(frozen=True)
class Panels:
    """The part of a layout that generated code depends on."""

    isa: Isa
    scheme: LinearScheme
    bias: bool = False  # whether the tail holds one

    @property
    def spec(self) -> WeightSpec:
        assert self.scheme.weight is not None
        return self.scheme.weight

    @property
    def depth(self) -> int:
        """How many consecutive codes of one output lie together: what a dot instruction sums."""
        return 1 if self.spec.number == E4M3 else 4

    @property
    def offset(self) -> int:
        """What is added to the values of codes, to make them unsigned. E2M1 values are doubled first."""
        return {INT8: 0 if self.isa.signed_dot else 128, INT4: 8, E2M1: 12, E4M3: 0}[self.spec.number]

    @property
    def unit(self) -> float:
        """The worth of 1 in a decoded code. E4M3 is decoded as if it were float16."""
        return {E2M1: 0.5, E4M3: 256.0}.get(self.spec.number, 1.0)

    @property
    def bytes_per_input(self) -> int:
        return self.isa.panel * self.spec.number.bits // 8

    @property
    def record_fields(self) -> dict[str, torch.dtype]:
        """What follows a span's codes. A scale for a whole row is in the tail instead."""
        fields = {"scales": self.spec.scale if self.spec.group or self.spec.two_level else None}
        return {name: dtype for name, dtype in (fields | {"zeros": self.spec.zero}).items() if dtype}

    @property
    def record_extra(self) -> int:
        return self.isa.panel * sum(dtype.itemsize for dtype in self.record_fields.values())

    @property
    def tail_fields(self) -> list[str]:
        inputs = self.scheme.activation
        shifted = inputs is not None and (inputs.zero_point or inputs.rule is Rule.RANGE)
        return ["factor", *["sum"] * shifted, *["bias"] * self.bias]


@dataclass(frozen=True)
class Layout:
    panels: Panels
    outputs: int
    inputs: int

    @cached_property
    def span(self) -> int:
        if grouped := span_of(self.panels.scheme):
            return grouped
        shortest = min(round_up(self.inputs, 32), _LONGEST_SPAN // 4)
        return min(range(_LONGEST_SPAN, shortest - 1, -32), key=lambda span: round_up(self.inputs, span))

    @cached_property
    def spans(self) -> int:
        group = self.panels.scheme.activation.group if self.panels.scheme.activation else 0
        return round_up(self.inputs, group or self.span) // self.span

    @property
    def count(self) -> int:
        return -(-self.outputs // self.panels.isa.panel)

    @property
    def record_bytes(self) -> int:
        return self.span * self.panels.bytes_per_input + self.panels.record_extra

    @property
    def panel_bytes(self) -> int:
        return self.spans * self.record_bytes + 4 * self.panels.isa.panel * len(self.panels.tail_fields)

    @property
    def head_bytes(self) -> int:
        return SMOOTH_OFFSET + 4 * round_up(self.inputs, LINE) * self.panels.scheme.transform.smooth

    def pack(self, weight: Weight) -> Tensor:
        panels, width = self.panels, self.panels.isa.panel
        buffer = torch.empty(self.head_bytes + self.count * self.panel_bytes, dtype=torch.uint8, device="cpu")
        _ask_for_huge_pages(buffer)
        head, codes, fields, tail = self._views(buffer)
        head.zero_()
        for place, values in self._head_fields().items():
            head[values] = weight.tensors[place]
        stored = self._padded(weight.codes.view(torch.uint8), self.spans * self.span)
        per_span = {name: self._per_span(weight.tensors[name]) for name in fields}
        for name, field in fields.items():
            field.copy_(per_span[name].view(self.count, width, self.spans).mT)
        rows = {"factor": weight.row_scales if "scales" in fields else weight.scales, "bias": weight.bias}
        if "sum" in tail:
            rows["sum"] = self._row_sums(stored, per_span)
        for name, field in tail.items():
            row = rows[name]
            field.copy_(torch.ones(()) if row is None else self._padded(row.float().view(-1, 1), 1).view(field.shape))
        if panels.spec.number.is_integer:
            stored = stored + panels.offset
        stored = stored.contiguous().view(self.count, width, -1)
        if panels.spec.number.bits == 4:
            stored = (stored[:, width // 2 :] << 4).bitwise_or_(stored[:, : width // 2])
        codes.copy_(stored.view(codes.dtype).unflatten(2, (self.spans, -1)).permute(0, 2, 3, 1))
        return buffer

    def unpack(self, buffer: Tensor) -> Weight:
        panels, spec = self.panels, self.panels.spec
        head, codes, fields, tail = self._views(buffer)
        stored = codes.permute(0, 3, 1, 2).flatten(2).contiguous().view(torch.uint8)
        if spec.number.bits == 4:
            stored = torch.cat([stored & 15, stored >> 4], 1)
        stored = stored.flatten(0, 1)[: self.outputs, : self.inputs] - panels.offset * spec.number.is_integer
        tensors = {name: head[place].clone() for name, place in self._head_fields().items()}
        first_spans = torch.arange(spec.groups(self.inputs), device="cpu") * (spec.group // self.span)
        for name, field in fields.items():
            tensors[name] = field.mT.flatten(0, 1)[: self.outputs, first_spans].view(panels.record_fields[name])
        rows = {name: field.flatten()[: self.outputs].clone() for name, field in tail.items()}
        if "scales" not in fields:
            tensors["scales"] = rows["factor"][:, None].to(spec.scale)
        elif spec.two_level:
            tensors["row_scales"] = rows["factor"]
        return Weight(panels.scheme, stored.view(spec.number.dtype), bias=rows.get("bias"), **tensors)

    def _head_fields(self) -> dict[str, int | slice]:
        scheme, start = self.panels.scheme, SMOOTH_OFFSET // 4
        present = {
            "input_scale": scheme.activation and scheme.activation.calibrated,
            "input_zero": scheme.activation and scheme.activation.zero_point,
            "smooth": scheme.transform.smooth,
        }
        places: list[int | slice] = [0, 1, slice(start, start + self.inputs)]
        return {name: place for name, place in zip(present, places, strict=True) if present[name]}

    def _views(self, buffer: Tensor) -> tuple[Tensor, Tensor, dict[str, Tensor], dict[str, Tensor]]:
        """The head; codes [panels, spans, steps, outputs]; fields [panels, spans, outputs]; tail [panels, outputs]."""
        panels, width = self.panels, self.panels.isa.panel
        body = buffer[self.head_bytes :].view(self.count, -1)
        records = body[:, : self.spans * self.record_bytes].unflatten(1, (self.spans, -1))
        sizes = [width * dtype.itemsize for dtype in panels.record_fields.values()]
        codes, *fields = records.split([self.span * panels.bytes_per_input, *sizes], -1)
        codes = codes.view(_BITS[panels.depth]).unflatten(2, (self.span // panels.depth, -1))
        tail = body[:, self.spans * self.record_bytes :].view(torch.float32).split(width, -1)
        return (
            buffer[: self.head_bytes].view(torch.float32),
            codes,
            {
                name: field.view(_BITS[field.shape[-1] // width])
                for name, field in zip(panels.record_fields, fields, strict=True)
            },
            dict(zip(panels.tail_fields, tail, strict=True)),
        )

    def _padded(self, matrix: Tensor, columns: int) -> Tensor:
        margins = (0, columns - matrix.shape[1], 0, self.count * self.panels.isa.panel - self.outputs)
        return pad(matrix, margins) if any(margins) else matrix

    def _per_span(self, values: Tensor) -> Tensor:
        starts = torch.arange(self.spans, device="cpu") * self.span
        groups = (starts // (self.panels.spec.group or self.inputs)).clamp_max(values.shape[1] - 1)
        return self._padded(values.view(_BITS[values.itemsize])[:, groups], self.spans).contiguous()

    def _row_sums(self, codes: Tensor, per_span: dict[str, Tensor]) -> Tensor:
        """What an activation zero point multiplies: each row's sum, with its padding and before the tail's factor."""
        number, types = self.panels.spec.number, self.panels.record_fields
        chunks = codes.view(number.dtype).unflatten(1, (self.spans, -1)).split(256)
        sums = torch.cat([number.decode(chunk).sum(-1) for chunk in chunks]).double()
        if "zeros" in per_span:
            sums -= self.span * per_span["zeros"].view(types["zeros"]).double()
        if "scales" in per_span:
            sums *= per_span["scales"].view(types["scales"]).double()
        return sums.sum(1)[: self.outputs]


def _ask_for_huge_pages(buffer: Tensor) -> None:
    """They make streaming a weight from memory about a tenth faster."""
    start, stop = round_up(buffer.data_ptr(), _HUGE_PAGE), (buffer.data_ptr() + buffer.nbytes) & -_HUGE_PAGE
    if stop > start and hasattr(mmap, "MADV_HUGEPAGE"):
        ctypes.CDLL(None).madvise(ctypes.c_void_p(start), ctypes.c_size_t(stop - start), mmap.MADV_HUGEPAGE)
