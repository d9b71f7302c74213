"""How a weight lies in memory: one buffer, which a kernel reads from start to end.

The buffer is a head (input scale, input zero, smoothing factors, permutation) and then a panel for every few outputs.
A panel is a record for every `span` inputs (codes, scales, zero points) and then a tail of float32 rows.
"""

from dataclasses import dataclass
from functools import cached_property
from math import gcd

import torch
from torch import Tensor
from torch.nn.functional import pad

from mixedq.backends.cpu.isa import Isa
from mixedq.backends.kernel import round_up
from mixedq.backends.memory import allocate
from mixedq.schemes import E2M1, E4M3, INT4, INT8, LinearScheme, Rule, Weight, WeightSpec

LINE = 64  # bytes in a cache line
_LONGEST_SPAN = 1024
_CHUNK_BYTES = 2**19  # packed at a time, so that temporaries stay in the cache
_BITS = {1: torch.uint8, 2: torch.int16, 4: torch.int32}  # torch copies and indexes every type as these


def span_of(scheme: LinearScheme) -> int:
    """The most inputs that share a weight scale and an activation scale, or 0 if all do."""
    return gcd(*(spec.group for spec in (scheme.weight, scheme.activation) if spec))


def head_fields(scheme: LinearScheme) -> list[str]:
    """The layer's own tensors that shape its input. Layers without any prepare an input alike."""
    present = {
        "input_scale": scheme.activation and scheme.activation.calibrated,
        "input_zero": scheme.activation and scheme.activation.zero_point,
        "smooth": scheme.transform.smooth,
        "permutation": scheme.transform.permutation,
    }
    return [name for name in present if present[name]]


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
        """A line for the two scalars, and then the vectors. All are float32."""
        transform = self.panels.scheme.transform
        return LINE + 4 * round_up(self.inputs, LINE) * (transform.smooth + transform.permutation)

    def pack(self, weight: Weight) -> Tensor:
        panels, width = self.panels, self.panels.isa.panel
        buffer = allocate((self.head_bytes + self.count * self.panel_bytes,), torch.uint8)
        head, codes, fields, tail = self._views(buffer)
        head.zero_()
        if (order := weight.permutation) is not None and not 0 <= order.min() <= order.max() < self.inputs:
            raise ValueError("the permutation names inputs that the layer does not have")
        for place, values in self._head_fields().items():
            head[values] = weight.tensors[place]
        stored = self._padded(weight.codes.view(torch.uint8), self.spans * self.span)
        per_span = {name: self._per_span(weight.tensors[name]) for name in fields}
        for name, field in fields.items():
            field.copy_(per_span[name].view(self.count, width, self.spans).mT)
        per_row = {"factor": weight.row_scales if "scales" in fields else weight.scales, "bias": weight.bias}
        if "sum" in tail:
            per_row["sum"] = self._row_sums(stored, per_span)
        for name, field in tail.items():
            row = per_row[name]
            field.copy_(torch.ones(()) if row is None else self._padded(row.float().view(-1, 1), 1).view(field.shape))
        step = -(-_CHUNK_BYTES // self.panel_bytes)
        for target, rows in zip(codes.split(step), stored.split(step * width), strict=True):
            if panels.spec.number.is_integer:
                rows = rows + panels.offset
            rows = rows.contiguous().unflatten(0, (-1, width))
            if panels.spec.number.bits == 4:
                rows = rows[:, : width // 2].add(rows[:, width // 2 :], alpha=16)
            target.copy_(rows.view(codes.dtype).unflatten(2, (self.spans, -1)).permute(0, 2, 3, 1))
        return buffer

    def unpack(self, buffer: Tensor) -> Weight:
        panels, spec = self.panels, self.panels.spec
        head, codes, fields, tail = self._views(buffer)
        stored = codes.permute(0, 3, 1, 2).flatten(2).contiguous().view(torch.uint8)
        if spec.number.bits == 4:
            stored = torch.cat([stored & 15, stored >> 4], 1)
        stored = stored.flatten(0, 1)[: self.outputs, : self.inputs] - panels.offset * spec.number.is_integer
        tensors = {name: head[place].clone() for name, place in self._head_fields().items()}
        if "permutation" in tensors:
            tensors["permutation"] = tensors["permutation"].long()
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
        scheme, first = self.panels.scheme, LINE // 4
        second = first + round_up(self.inputs, LINE) * scheme.transform.smooth
        places: dict[str, int | slice] = {"input_scale": 0, "input_zero": 1}
        places |= {"smooth": slice(first, first + self.inputs), "permutation": slice(second, second + self.inputs)}
        return {name: places[name] for name in head_fields(scheme)}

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
        return self._padded(values.view(_BITS[values.itemsize]).index_select(1, groups), self.spans).contiguous()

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
