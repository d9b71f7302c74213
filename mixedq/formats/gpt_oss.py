"""`quant_method: mxfp4`, as in gpt-oss: stacked experts in blocks of 32, and all else float."""

from dataclasses import dataclass
from typing import Any, Self

import torch

from mixedq.formats.base import Entry, Format, described, pattern_list
from mixedq.formats.folder import Folder
from mixedq.formats.parts import with_scales
from mixedq.formats.stored import Stored
from mixedq.names import Patterns, is_expert
from mixedq.schemes import Weight, linear_scheme, unpack_bits


@dataclass
class GptOss(Format):
    name = "mxfp4"

    experts: Entry
    skipped: Patterns[None]

    @classmethod
    def detect(cls, folder: Folder, config: dict[str, Any]) -> Self | None:
        if (fields := described(config)).get("quant_method") != "mxfp4":
            return None
        return cls(Entry("mxfp4", linear_scheme("W4A16_MXFP4"), False), pattern_list(fields, "modules_to_not_convert"))

    def describe(self, layer: str) -> Entry | None:
        return self.experts if is_expert(layer) and layer not in self.skipped else None

    def rules(self) -> dict[str, Entry | None]:
        return {**dict(self.skipped.entries), "*.experts": self.experts, "*": None}

    def decode(self, entry: Entry, stored: Stored) -> Weight:
        blocks = stored.take("blocks", (torch.uint8,), (None, None, 16))
        return with_scales(stored, "scales", entry.scheme, unpack_bits(blocks.flatten(1), 4))
