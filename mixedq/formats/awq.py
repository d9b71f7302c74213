"""AutoAWQ's GEMM layout: GPTQ's numbers, packed along the outputs in a shuffled order."""

from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor

from mixedq.formats.base import Entry, Format, pattern_list, unread
from mixedq.formats.folder import Folder
from mixedq.formats.gptq import assemble, description_of, take_scales, weight_only
from mixedq.formats.parts import unpack_offset
from mixedq.formats.stored import Stored
from mixedq.names import Patterns
from mixedq.schemes import Weight


@dataclass
class Awq(Format):
    name = "awq"

    blanket: Entry
    skipped: Patterns[None]

    @classmethod
    def detect(cls, folder: Folder, config: dict[str, Any]) -> Self | None:
        file, fields = description_of("awq", "quant_config.json", folder, config)
        if not fields:
            return None
        if (version := str(fields.get("version") or fields.get("format") or "gemm").lower()) != "gemm":
            raise unread(file, f"the AWQ version {version!r}", ["gemm"])
        if (bits := fields.get("bits", fields.get("w_bit"))) != 4:
            raise unread(file, f"AWQ with {bits!r} bits", ["4"])
        group = fields.get("group_size", fields.get("q_group_size"))
        scheme = weight_only(4, group, symmetric=not fields.get("zero_point", True))
        return cls(Entry("AWQ", scheme, False), pattern_list(fields, "modules_to_not_convert", floating=True))

    def describe(self, layer: str) -> Entry | None:
        return None if layer in self.skipped else self.blanket

    def rules(self) -> dict[str, Entry | None]:
        return {**dict(self.skipped.entries), "*": self.blanket}

    def decode(self, entry: Entry, stored: Stored) -> Weight:
        codes = _unpack(stored.take("qweight", (torch.int32,), (None, None)))
        scales = take_scales(stored, entry.scheme, codes)
        zeros = _unpack(stored.take("qzeros", (torch.int32,), (scales.shape[1], len(codes) // 8)))
        return assemble(entry.scheme, codes, scales, zeros)


def _unpack(packed: Tensor) -> Tensor:
    """[X, N / 8] words to [N, X]. A word holds its four even outputs, and then its four odd ones."""
    return unpack_offset(packed.T.contiguous(), 4, dim=0).unflatten(0, (-1, 2, 4)).transpose(1, 2).flatten(0, 2)
