"""NVIDIA's ModelOpt: one algorithm with exclusions, or a table of layers."""

from dataclasses import dataclass, replace
from functools import cache
from typing import Any, Self

import torch

from mixedq.errors import CheckpointError
from mixedq.formats.base import Entry, Format, described, pattern_list, size, unread
from mixedq.formats.folder import Folder
from mixedq.formats.fp8 import Fp8
from mixedq.formats.parts import take_codes, with_scales
from mixedq.formats.stored import Stored
from mixedq.names import Patterns, normal
from mixedq.schemes import INT4, Weight, linear_scheme, unpack_bits

FILE = "hf_quant_config.json"
MIXED = "MIXED_PRECISION"
BLOCK = 128
SCHEMES = {
    "FP8": "FP8_STATIC",
    "FP8_PER_CHANNEL_PER_TOKEN": "FP8_DYNAMIC",
    "FP8_PB_WO": "W8A16_FP8",
    "W8A16_FP8": "W8A16_FP8",
    "W8A8_SQ_PER_CHANNEL": "W8A8_STATIC",
    "W8A16": "W8A16",
    "INT8_PB_WO": "W8A16",
    "W4A16_AWQ": "W4A16",
    "W4A8_AWQ": "W4A8_AWQ",
    "NVFP4": "NVFP4",
    "NVFP4_AWQ": "NVFP4",
    "W4A16_NVFP4": "W4A16_NVFP4",
    "W4A8_NVFP4_FP8": "W4A8_NVFP4_FP8",
    "MXFP8": "MXFP8",
    "MXFP4": "MXFP4",
    "W4A16_MXFP4": "W4A16_MXFP4",
    "W4A8_MXFP4_FP8": "W4A8_MXFP4_FP8",
}


@dataclass
class ModelOpt(Format):
    name = "modelopt"

    blanket: Entry | None
    listed: Patterns[Entry]
    excluded: Patterns[None]
    beneath: Fp8 | None  # an FP8 model of which only the listed layers were quantized again
    cache: str | None = None

    @classmethod
    def detect(cls, folder: Folder, config: dict[str, Any]) -> Self | None:
        inline, own = described(config), folder.json(FILE)
        own = own.get("quantization", own)
        if not (own or "quant_algo" in inline or str(inline.get("quant_method")).startswith("modelopt")):
            return None
        file, fields = folder.name(FILE if own else "config.json"), inline | {k: v for k, v in own.items() if v}
        if "quant_algo" not in own and "quant_algo" not in inline:
            raise CheckpointError(f"{file} names no quant_algo. Export the model with export_hf_checkpoint.")
        algorithm = (fields.get("quant_algo") or "").upper()
        if (other := inline.get("quant_algo")) and other.upper() != algorithm:
            raise CheckpointError(f"{file} says {algorithm}, but config.json says {other}. Correct the stale one.")
        if fields.get("has_zero_point"):
            raise unread(file, "has_zero_point", ["symmetric weights"])
        table = (fields.get("quantized_layers") or {}) if algorithm == MIXED else {}
        if algorithm == MIXED and not table:
            raise CheckpointError(f"{file} says {MIXED}, but has no quantized_layers. Export the model again.")

        def entry(settings: dict[str, Any], subject: str) -> Entry:
            if (name := settings["quant_algo"].upper()) not in SCHEMES:
                raise unread(file, f"the quant_algo {name} for {subject}", SCHEMES)
            return _entry(name, settings.get("group_size") or (fields.get("group_size") if not table else None))

        cache = fields.get("kv_cache_quant_algo") or (fields.get("kv_cache_scheme") and "FP8")
        return cls(
            None if table or not algorithm else entry(fields, "its layers"),
            Patterns((layer, entry(settings, f"layer {layer}")) for layer, settings in table.items()),
            pattern_list(fields, "exclude_modules", "ignore"),
            Fp8.detect(folder, config) if table else None,
            str(cache) if cache else None,
        )

    def describe(self, layer: str) -> Entry | None:
        if listed := self.listed.nearest(layer):
            name, entry = listed
            return replace(entry, explicit=True) if normal(name) == normal(layer) else entry
        if self.beneath:
            return self.beneath.describe(layer)
        return None if self.blanket is None or layer in self.excluded else self.blanket

    @property
    def lists_layers(self) -> bool:
        return bool(self.listed.entries)

    def rules(self) -> dict[str, Entry | None]:
        rest = self.beneath.rules() if self.beneath else {**dict(self.excluded.entries), "*": self.blanket}
        return {**rest, **dict(self.listed.entries)}

    def decode(self, entry: Entry, stored: Stored) -> Weight:
        if self.beneath and entry.label not in SCHEMES:
            return self.beneath.decode(entry, stored)
        scheme, spec = entry.scheme, entry.scheme.weight
        assert spec is not None
        if spec.number == INT4:
            codes = unpack_bits(stored.take("weight", (torch.uint8,), (None, None)), 4, dim=0, signed=True)
        else:
            codes = take_codes(stored, "weight", spec.number)
        weight = with_scales(stored, stored.spelling("weight_scale", "weight_scale_inv"), scheme, codes, entry.options)
        if spec.two_level:
            level = stored.positive("weight_scale_2")
            weight = replace(weight, row_scales=level.repeat(len(codes)))
            if spec.reround and weight.scales is not None:  # the stored scale includes the second level
                weight = replace(weight, scheme=scheme, scales=weight.scales.float() / level)
        if scheme.activation and scheme.activation.calibrated:
            weight = replace(weight, input_scale=stored.positive("input_scale"))
        stored.drop("input_scale")  # calibration can leave one on a layer that has no use for it
        if (smooth := stored.optional("pre_quant_scale", (codes.shape[1],))) is not None:
            weight = replace(weight, scheme=weight.scheme.with_transform(smooth=True), smooth=smooth)
        return weight


@cache
def _entry(algorithm: str, group: int | None) -> Entry:
    """Its options are the rows that share a scale."""
    scheme = linear_scheme(SCHEMES[algorithm])
    spec = scheme.weight
    assert spec is not None
    if algorithm.endswith("_PB_WO"):
        return Entry(algorithm, scheme.with_weight(group=BLOCK), False, BLOCK)
    if spec.number == INT4:
        scheme = scheme.with_weight(group=size(group or BLOCK), scale=torch.float32)
    elif group and spec.group:
        scheme = scheme.with_weight(group=size(group))
        if scheme.activation and scheme.activation.group:
            scheme = scheme.with_activation(group=group)
    return Entry(algorithm, scheme, False, 1)
