"""GPTQ: unsigned codes packed along the inputs, which may be grouped in any order."""

import re
from dataclasses import dataclass, replace
from typing import Any, Self

import torch

from mixedq.formats.base import Entry, Format, described, size, unread
from mixedq.formats.folder import Folder
from mixedq.formats.parts import in_group_order, unpack_offset
from mixedq.formats.stored import FLOATS, Stored
from mixedq.names import expression
from mixedq.schemes import LinearScheme, Weight, linear_scheme


@dataclass
class Gptq(Format):
    name = "gptq"
    adds_biases = True  # early exporters gave every layer one

    blanket: Entry
    overrides: list[tuple[re.Pattern[str], Entry | None]]  # the first that matches
    zero_offset: int  # the first version stores each zero point less one

    @classmethod
    def detect(cls, folder: Folder, config: dict[str, Any]) -> Self | None:
        file, fields = description_of("gptq", "quantize_config.json", folder, config)
        if not fields:
            return None
        layout = fields.get("checkpoint_format") or fields.get("format") or "gptq"
        layout = "marlin" if fields.get("is_marlin_format") else layout
        if layout not in ("gptq", "gptq_v2"):
            raise unread(file, f"the checkpoint_format {layout!r}", ["gptq", "gptq_v2"])

        def entry(settings: dict[str, Any]) -> Entry:
            if (bits := settings["bits"]) not in (4, 8):
                raise unread(file, f"GPTQ with {bits!r} bits", ["4", "8"])
            scheme = weight_only(bits, settings.get("group_size", -1), symmetric=settings.get("sym", True))
            ordered = bool(settings.get("desc_act") and not settings.get("static_groups"))
            return Entry(f"{bits}-bit GPTQ", scheme, False, ordered)

        overrides = [
            (expression(re.sub(r"^[+-]:", "", pattern)), None if pattern.startswith("-:") else entry(fields | settings))
            for pattern, settings in (fields.get("dynamic") or {}).items()
        ]
        return cls(entry(fields), overrides, int(layout == "gptq"))

    def describe(self, layer: str) -> Entry | None:
        return next((entry for pattern, entry in self.overrides if pattern.match(layer)), self.blanket)

    def rules(self) -> dict[str, Entry | None]:
        return {f"re:{pattern.pattern}": entry for pattern, entry in self.overrides} | {"*": self.blanket}

    def decode(self, entry: Entry, stored: Stored) -> Weight:
        assert entry.scheme.weight is not None
        bits = entry.scheme.weight.number.bits
        codes = unpack_offset(stored.take("qweight", (torch.int32,), (None, None)).T, bits)
        scales = take_scales(stored, entry.scheme, codes)
        packed = stored.take("qzeros", (torch.int32,), (scales.shape[1], -(-len(codes) * bits // 32)))
        zeros = unpack_offset(packed, bits).T[: len(codes)] + self.zero_offset
        zeros = zeros.where(zeros != 8, -8) if bits == 4 else zeros  # a zero point of 0 was stored as all ones
        return in_group_order(stored, "g_idx", assemble(entry.scheme, codes, scales, zeros), entry.options)


def description_of(method: str, own_file: str, folder: Folder, config: dict[str, Any]) -> tuple[str, dict[str, Any]]:
    """The file and its fields, if they are of this method. Older exporters leave config.json alone."""
    inline, own = described(config), folder.json(own_file)
    found = inline.get("quant_method") or own.get("quant_method", method if own else None)
    return folder.name("config.json" if inline else own_file), own | inline if str(found).lower() == method else {}


def weight_only(bits: int, group: Any, symmetric: bool) -> LinearScheme:
    group = 0 if group == -1 else size(group)
    scale, zero = torch.float16 if group else torch.float32, None if symmetric else torch.int8
    return linear_scheme(f"W{bits}A16").with_weight(group=group, scale=scale, zero=zero)


def take_scales(stored: Stored, scheme: LinearScheme, codes: torch.Tensor) -> torch.Tensor:
    assert scheme.weight is not None
    scales = stored.take("scales", FLOATS, (scheme.weight.groups(codes.shape[1]), len(codes))).T
    return scales if scheme.weight.group and scales.itemsize == 2 else scales.float()


def assemble(scheme: LinearScheme, codes: torch.Tensor, scales: torch.Tensor, zeros: torch.Tensor) -> Weight:
    """The stored zero points count, whatever the description says of symmetry."""
    weight = Weight(scheme.with_weight(scale=scales.dtype), codes.contiguous(), scales.contiguous())
    assert scheme.weight is not None
    return replace(weight, zeros=zeros.contiguous()) if scheme.weight.zero else weight.with_zeros(zeros.contiguous())
