"""What each layer runs on, and why."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import groupby

from torch import nn

from mixedq.backends.kernel import Rounding
from mixedq.backends.packed import Packed
from mixedq.errors import printable
from mixedq.layers import QuantizedEmbedding, QuantizedLinear, QuantizedModule

_INDEX = re.compile(r"(?<![^.])\d{1,9}(?![^.\[])")


@dataclass(frozen=True)
class LayerReport:
    name: str
    scheme: str  # the registry key
    kernel: str
    bytes: int | None  # None where only a description is known
    detail: str = "float"  # the scheme in words
    refused: dict[str, str] = field(default_factory=dict)  # better kernels, with their reasons
    notes: tuple[str, ...] = ()

    @staticmethod
    def of(name: str, packed: Packed, nbytes: int | None, notes: Iterable[str] = ()) -> "LayerReport":
        """The row for a layer whose kernel is chosen; it need not be loaded."""
        kernel, problem = packed.kernel, packed.problem
        notes = [*notes, kernel.note(problem)] if kernel.note(problem) else list(notes)
        schemes = problem.scheme.projections.values() if hasattr(problem, "experts") else [problem.scheme]
        if kernel.rounding(problem) is Rounding.NONE and any(scheme.activation for scheme in schemes):
            notes.append("activations stay float")
        scheme, refused = problem.scheme, dict(packed.choice.refusals)
        return LayerReport(name, scheme.name, kernel.name, nbytes, scheme.detail, refused, tuple(notes))


@dataclass(frozen=True)
class Report:
    """Printing it gives a table in which repeated layers share a row."""

    layers: list[LayerReport]
    notes: list[str] = field(default_factory=list)

    def __iter__(self) -> Iterator[LayerReport]:
        return iter(self.layers)

    def __len__(self) -> int:
        return len(self.layers)

    @property
    def bytes(self) -> int:
        return sum(layer.bytes or 0 for layer in self.layers)

    def __str__(self) -> str:
        groups: dict[tuple[str, ...], list[LayerReport]] = defaultdict(list)
        remarks: dict[str, None] = {}
        for layer in self.layers:
            groups[fold(layer.name), layer.scheme, layer.detail, layer.kernel].append(layer)
            reasons = (f"not {kernel}: {reason}" for kernel, reason in layer.refused.items())
            remarks |= {f"{layer.scheme} on {layer.kernel}: {text}": None for text in (*layer.notes, *reasons)}
        rows = [("layer", "count", "scheme", "numbers", "kernel", "size")]
        variants = Counter(name for name, *_ in groups)
        for (name, scheme, detail, kernel), layers in groups.items():
            name = _with_ranges(layers) if variants[name] > 1 or not layers[1:] else name
            rows.append((name, str(len(layers)), scheme, detail, kernel, _size(layers)))
        rows.append(("total", str(len(self)), "", "", "", _size(self.layers)))
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        table = [
            "  ".join(f"{cell:{side}{width}}" for cell, side, width in zip(row, "<><<<>", widths, strict=True))
            for row in rows
        ]
        return printable("\n".join([*table, *remarks, *dict.fromkeys(map(_fold_sentence, self.notes))]))

    __repr__ = __str__


def report(model: nn.Module) -> Report:
    """For each linear layer and each set of experts: scheme, kernel, bytes, and the kernels refused and why."""
    layers = [row for name, module in model.named_modules() for row in _rows(name, module)]
    return Report(layers, list(getattr(model, "_mixedq_notes", ())))


def remember(model: nn.Module, notes: list[str]) -> None:
    """Keep what was noticed while loading for the model's report."""
    model._mixedq_notes = notes  # type: ignore[assignment]


def fold(name: str) -> str:
    return _INDEX.sub("*", name)


def readable(nbytes: int) -> str:
    unit = min(max(nbytes.bit_length() - 1, 0) // 10, 4)
    return f"{nbytes / 1024**unit:.1f} {' KMGT'[unit]}iB" if unit else f"{nbytes} B"


def _size(layers: list[LayerReport]) -> str:
    sizes = [layer.bytes for layer in layers if layer.bytes is not None]
    return readable(sum(sizes)) if len(sizes) == len(layers) else "?"


def _with_ranges(layers: list[LayerReport]) -> str:
    """`layers.{0-2,5}.mlp`: which of the layers that fold to one name a row stands for."""
    columns = zip(*(_INDEX.findall(layer.name) for layer in layers), strict=False)
    spans = (_spans(sorted(set(map(int, column)))) for column in columns)
    return _INDEX.sub(lambda _: next(spans, "*"), layers[0].name)


def _spans(numbers: list[int]) -> str:
    runs = [[number for _, number in run] for _, run in groupby(enumerate(numbers), lambda pair: pair[1] - pair[0])]
    texts = [f"{run[0]}-{run[-1]}" if run[1:] else str(run[0]) for run in runs]
    texts = [*texts[:3], "...", texts[-1]] if texts[5:] else texts
    return f"{{{','.join(texts)}}}" if numbers[1:] else texts[0]


def _fold_sentence(note: str) -> str:
    subject, space, rest = note.partition(" ")
    return fold(subject) + space + rest


def _rows(name: str, module: nn.Module) -> Iterator[LayerReport]:
    if isinstance(module, QuantizedModule):
        notes = list(module.notes)
        if isinstance(module, QuantizedLinear) and module.margins and module.margins.gathers:
            notes.append("its transform spans the input, which is gathered from all ranks")
        for index, part in enumerate(parts := module.parts):
            yield LayerReport.of(f"{name}[{index}]" if parts[1:] else name, part, part.nbytes, notes)
    elif isinstance(module, QuantizedEmbedding):
        nbytes = sum(tensor.nbytes for tensor in module.buffers())
        yield LayerReport(name, module.scheme.name, "lookup", nbytes, module.scheme.detail)
    elif isinstance(module, nn.Linear) or hasattr(module, "is_concatenated"):
        yield LayerReport(name, "FLOAT", "float", sum(tensor.nbytes for tensor in module.parameters()))
