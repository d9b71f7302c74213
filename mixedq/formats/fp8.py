"""`quant_method: fp8`: DeepSeek's blocks, and the older form with one scale for a layer."""

from dataclasses import dataclass, replace
from typing import Any, Self

from mixedq.formats.base import Entry, Format, described, pattern_list, size, unread
from mixedq.formats.folder import Folder
from mixedq.formats.parts import take_codes, with_scales
from mixedq.formats.stored import Stored
from mixedq.names import Patterns, is_expert
from mixedq.schemes import Rule, Weight, linear_scheme


@dataclass
class Fp8(Format):
    name = "fp8"

    dense: Entry  # its options are the rows in a block
    experts: Entry
    skipped: Patterns[None]

    @classmethod
    def detect(cls, folder: Folder, config: dict[str, Any]) -> Self | None:
        fields, file = described(config), folder.name("config.json")
        if fields.get("quant_method") != "fp8":
            return None
        activations, block = fields.get("activation_scheme", "dynamic"), fields.get("weight_block_size")
        expert_type = fields.get("expert_dtype") or config.get("expert_dtype") or "fp8"
        for key, value, known in (
            ("fmt", fields.get("fmt") or "e4m3", ("e4m3", "float8_e4m3fn")),
            ("activation_scheme", activations, ("dynamic", "static")),
            ("scale_fmt", fields.get("scale_fmt") or "float", ("float", "ue8m0")),
            ("expert_dtype", expert_type, ("fp8", "fp4")),
        ):
            if value not in known:
                raise unread(file, f"the {key} {value!r}", known)
        rows, columns = map(size, block) if block else (1, 0)
        if activations == "static":
            scheme = linear_scheme("FP8_STATIC").with_weight(group=columns)
        elif block:
            rule = Rule.POWER_UP if fields.get("scale_fmt") == "ue8m0" else Rule.AMAX
            scheme = linear_scheme("FP8_BLOCK").with_weight(group=columns).with_activation(group=columns, rule=rule)
        else:
            scheme = linear_scheme("FP8_DYNAMIC")
        dense = experts = Entry(f"fp8 in blocks of {rows} x {columns}" if block else "fp8", scheme, False, rows)
        if expert_type == "fp4":
            experts = Entry("fp4", replace(linear_scheme("W4A8_MXFP"), activation=scheme.activation), False, 1)
        return cls(dense, experts, pattern_list(fields, "modules_to_not_convert", "ignored_layers", floating=True))

    def describe(self, layer: str) -> Entry | None:
        if layer in self.skipped:
            return None
        return self.experts if is_expert(layer) else self.dense

    def rules(self) -> dict[str, Entry | None]:
        experts = {} if self.experts == self.dense else {"*.experts": self.experts}
        return {**dict(self.skipped.entries), **experts, "*": self.dense}

    def decode(self, entry: Entry, stored: Stored) -> Weight:
        assert entry.scheme.weight and entry.scheme.activation
        codes = take_codes(stored, "weight", entry.scheme.weight.number)
        part = stored.spelling("weight_scale_inv", "weight_scale", "scale")  # all three multiply
        weight = with_scales(stored, part, entry.scheme, codes, entry.options)
        if not entry.scheme.activation.calibrated:
            return weight
        return replace(weight, input_scale=stored.positive(stored.spelling("input_scale", "activation_scale")))
