"""ModelSlim, Huawei's exporter: a description file that gives each tensor a type."""

import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace
from functools import cache
from typing import Any, Self

import torch
from torch import Tensor

from mixedq.errors import CheckpointError
from mixedq.formats.base import Entry, Format, Layers, narrow_zeros, pattern_list, unread
from mixedq.formats.folder import Folder
from mixedq.formats.stored import FLOATS, Stored
from mixedq.names import FUSED, Fused, Patterns, tower_of
from mixedq.schemes import E2M1, E4M3, INT4, Rule, Weight, linear_scheme, unpack_bits

SCHEMES = {
    "W8A8": "W8A8_STATIC",
    "W8A8_DYNAMIC": "W8A8_DYNAMIC",
    "W8A8_MIX": "W8A8_DYNAMIC",  # its static half only saves time in decoding, at a cost in accuracy
    "W8A16": "W8A16",
    "W4A16": "W4A16",
    "W4A8_DYNAMIC": "W4A8_DYNAMIC",
    "W4A4_DYNAMIC": "W4A4_DYNAMIC",
    "WFP8AFP8_DYNAMIC": "FP8_DYNAMIC",
    "W8A8FP8_DYNAMIC": "FP8_DYNAMIC",
    "W8A8_MXFP8": "MXFP8",
    "W4A8_MXFP": "W4A8_MXFP",
    "W4A4_MXFP4": "MXFP4",
    "W4A16_MXFP4": "W4A16_MXFP4",
}
# The exporter's exponents are floor(log2(amax)) - 8 and floor(log2(amax / 0.875)) - 2.
MX_DIVISORS = {E4M3: 256.0, E2M1: 3.5}
_ROTATIONS = {
    "heads_rotation": ("heads_rotation", None),
    "kronecker_rotation": ("kronecker_rotation_m", "kronecker_rotation_n"),
}


@dataclass
class ModelSlim(Format):
    name = "modelslim"
    stems = ("quant_model_weight*", "model")
    adds_biases = True

    file: str
    types: dict[str, str]  # by tensor
    packed: bool  # unversioned files give each 4-bit weight a byte
    rotations: dict[str, str]  # QuaRot's online rotations, by layer
    ignored: Patterns[None]
    towers: dict[str, Fused]
    cache: str | None = None

    @classmethod
    def detect(cls, folder: Folder, config: dict[str, Any]) -> Self | None:
        files = sorted(file for file in folder.files if re.fullmatch(r"quant_model_description(_\w+)?\.json", file))
        if not files:
            return None
        if len(files) > 1 and files[0] != "quant_model_description.json":
            raise CheckpointError(f"{folder.location} has {' and '.join(files)}. Keep one, with its weights.")
        description = folder.json(files[0])
        types = {name: kind for name, kind in description.items() if "." in name and isinstance(kind, str)}
        quarot = (description.get("metadata") or {}).get("quarot") or {}
        rotations = {layer: kind for kind in _ROTATIONS for layer in quarot.get(kind, {}).get("layers", ())}
        towers = _towers(description.get("packed_modules_mapping") or {})
        ignored = [part for name, _ in pattern_list(description, "ignore").entries for part in _parts(name, towers)]
        kv = description.get("kv_cache_type") or description.get("kv_quant_type") or description.get("fa_quant_type")
        ignored_layers = Patterns(dict.fromkeys(ignored).items())
        return cls(folder.name(files[0]), types, "version" in description, rotations, ignored_layers, towers, kv)

    @property
    def lists_layers(self) -> bool:
        return True

    def fused(self) -> dict[str, Fused]:
        return self.towers

    def rules(self) -> dict[str, Entry | None]:
        names = (re.sub(r"(\.linear)?\.weight$", "", name) for name in self.types if name.endswith(".weight"))
        return {name: self.describe(name) for name in names if not re.search(r"norm(\.module)?$", name)}

    def group(self, tensors: Collection[str]) -> Layers:
        layers = super().group(tensors)
        for layer in list(layers):
            parent, _, leaf = layer.rpartition(".")
            if leaf == "module" and "weight" in layers.get(parent, ()):  # a smoothed norm, stored twice
                del layers[layer]
            elif leaf == "div" and "mul_scale" in layers[layer]:
                layers[parent] = layers.get(parent, {}) | layers.pop(layer) | layers.pop(f"{parent}.linear", {})
        return layers

    def problems(self, tensors: Collection[str]) -> Iterator[str]:
        for name, kind in self.types.items():
            if kind != "FLOAT" and name not in tensors and not name.endswith(".quant_type"):
                layer, _, part = name.rpartition(".")
                derived = kind == "W8A8" and part in ("weight_scale", "weight_offset")
                if not derived and layer not in self.ignored:
                    yield (
                        f"{self.file}: layer {layer}, described as {kind}, has no tensor {part}. "
                        "Download or export the checkpoint again."
                    )

    def describe(self, layer: str) -> Entry | None:
        kind = self.types.get(f"{layer}.weight") or self.types.get(f"{layer}.linear.weight", "FLOAT")
        kind = "FLOAT" if layer in self.ignored else kind
        if kind != "FLOAT" and kind.replace("_FLATQUANT", "") not in SCHEMES:
            raise unread(self.file, f"the type {kind} for layer {layer}", SCHEMES)
        return None if kind == "FLOAT" and layer not in self.rotations else _entry(kind, self.rotations.get(layer))

    def decode(self, entry: Entry, stored: Stored) -> Weight:
        spec = entry.scheme.weight
        if spec is None:
            weight = Weight(entry.scheme, stored.take("weight", FLOATS, (None, None)))
        elif entry.scheme.name == "W8A8_STATIC":
            weight = _static(entry, stored)
        elif spec.scale == torch.float8_e8m0fnu:
            weight = _microscaled(entry, stored)
        else:
            weight = self._scaled(entry, stored)
        return _with_transforms(weight, entry, stored)

    def _scaled(self, entry: Entry, stored: Stored) -> Weight:
        assert entry.scheme.weight is not None
        scales = stored.take("weight_scale", FLOATS, (None,), (None, None)).float()
        scales = scales.reshape(len(scales), -1)
        zeros = stored.optional("weight_offset", scales.shape, (scales.numel(),))
        zeros = torch.zeros_like(scales) if zeros is None else zeros.reshape(scales.shape)
        outputs = len(scales)
        if entry.scheme.weight.number == INT4:
            along_inputs = self.packed and entry.scheme.activation is None and scales.shape[1] == 1
            codes = _int4(stored, outputs, along_inputs)
        else:
            codes = stored.take("weight", (entry.scheme.weight.number.dtype,), (outputs, None))
        if "weight_scale_second" in stored:
            second = stored.take("weight_scale_second", FLOATS, (outputs, None)).float()
            offsets = stored.take("weight_offset_second", (torch.int64, *FLOATS), second.shape)
            scales, zeros = scales * second, offsets + zeros / second.where(second != 0, 1)
        stored.drop("scale_bias")  # it corrects an NPU operator's arithmetic, and is no bias of the layer
        if entry.label == "W8A8_MIX":
            stored.drop("input_scale", "input_offset", "deq_scale", "quant_bias")
        group, rest = divmod(codes.shape[1], scales.shape[1])
        if rest:
            raise stored.error(f"has {scales.shape[1]} scales in a row, which do not divide {codes.shape[1]} inputs")
        scheme = entry.scheme.with_weight(group=group if scales.shape[1] > 1 else 0)
        return Weight(scheme, codes, scales).with_zeros(narrow_zeros(zeros))


@cache
def _entry(kind: str, rotation: str | None) -> Entry:
    scheme = linear_scheme(SCHEMES.get(kind.replace("_FLATQUANT", ""), "FLOAT"))
    if scheme.weight and scheme.weight.number == INT4:
        scheme = scheme.with_weight(group=0, scale=torch.float32)
    if scheme.activation and scheme.activation.rule is Rule.POWER_UP:
        divisor = MX_DIVISORS[scheme.activation.number]
        scheme = scheme.with_activation(rule=Rule.POWER_DOWN, divisor=divisor, ties_away=True)
    elif scheme.activation:
        scheme = scheme.with_activation(group=0, zero_point=scheme.activation.rule is Rule.STATIC)
    return Entry(kind, scheme, options=rotation)


def _towers(mapping: dict[str, Any]) -> dict[str, Fused]:
    """Fused names stand in a table for each tower, or directly for all of them."""
    flat = {name: parts for name, parts in mapping.items() if not isinstance(parts, dict)}
    towers = {"model": flat} | {name: flat | table for name, table in mapping.items() if name not in flat}
    for parts in (parts for table in towers.values() for parts in table.values()):
        if not isinstance(parts, list) or not all(isinstance(part, str) for part in parts):
            raise TypeError("packed_modules_mapping must give lists of names")
    return dict(towers)


def _parts(name: str, towers: dict[str, Fused]) -> list[str]:
    """A layer and, if its name is a fused one, its parts."""
    parent, dot, leaf = name.rpartition(".")
    tables = towers[tower_of(name, towers)], FUSED
    return [name, *(parent + dot + part for part in next((table[leaf] for table in tables if leaf in table), ()))]


def _int4(stored: Stored, outputs: int, along_inputs: bool) -> Tensor:
    codes = stored.take("weight", (torch.int8,), (outputs, None), (outputs // 2, None))
    if len(codes) != outputs or along_inputs:
        return unpack_bits(codes, 4, dim=0 if len(codes) != outputs else 1, signed=True)
    if not codes.is_meta and (codes.min() < INT4.lowest or codes.max() > INT4.highest):
        raise stored.error(
            "has weights outside the 4-bit range", "Check the description's `version`, or export it again."
        )
    return codes


def _static(entry: Entry, stored: Stored) -> Weight:
    codes = stored.take("weight", (torch.int8,), (None, None))
    outputs = len(codes)
    input_scale = stored.positive("input_scale")
    input_zero = stored.take("input_offset", (*FLOATS, torch.int8), (), (1,)).float().reshape(())
    if "deq_scale" in stored and stored.unused["deq_scale"].dtype == torch.int64:  # float32 bits, for float16 models
        stored.unused["deq_scale"] = stored.unused["deq_scale"].to(torch.int32).view(torch.float32)
    product = stored.take("deq_scale", FLOATS, (outputs,)).float()
    folded = stored.take("quant_bias", (torch.int32,), (outputs,))
    scales = stored.optional("weight_scale", (outputs, 1), (outputs,))
    stored.drop("weight_offset")  # the integer GEMM has no term for it
    bias = stored.optional("bias", (outputs,))
    if bias is None:
        steps = folded + input_zero.double() * codes.sum(1)
        bias = (steps * product).float() if steps.is_meta or steps.abs().max() > 1 else None
    scales = product / input_scale if scales is None else scales
    return Weight(entry.scheme, codes, scales.reshape(-1, 1), bias=bias, input_scale=input_scale, input_zero=input_zero)


def _microscaled(entry: Entry, stored: Stored) -> Weight:
    spec = entry.scheme.weight
    assert spec is not None
    codes = stored.take("weight", (spec.number.dtype,), (None, None))
    codes = unpack_bits(codes, 4) if spec.number == E2M1 else codes
    return Weight(entry.scheme, codes, stored.exponents("weight_scale", (len(codes), spec.groups(codes.shape[1]))))


def _with_transforms(weight: Weight, entry: Entry, stored: Stored) -> Weight:
    scheme, inputs = weight.scheme, weight.shape[1]
    if (smooth := stored.optional("mul_scale", (inputs,))) is not None:
        weight = replace(weight, scheme=(scheme := scheme.with_transform(smooth=True)), smooth=smooth)
    if "_FLATQUANT" in entry.label:
        sides = "left_trans", "right_trans" if "right_trans" in stored else None
        if scheme.activation and scheme.activation.rule is Rule.AMAX:
            scheme = scheme.with_activation(rule=Rule.CLIPPED)
            weight = replace(weight, input_scale=stored.positive("clip_ratio"))
        elif scheme.activation is None or scheme.activation.rule is Rule.POWER_DOWN:
            stored.drop("clip_ratio")
    elif entry.options:
        sides = _ROTATIONS[str(entry.options)]
    else:
        return weight
    left, right = (stored.take(side, FLOATS, (None, None)).float() if side else None for side in sides)
    assert left is not None
    size = len(left) * (inputs // len(left) if right is None else len(right))
    if size != inputs or any(side is not None and side.shape[0] != side.shape[1] for side in (left, right)):
        raise stored.error(f"has transforms that do not fit its {inputs} inputs")
    return replace(weight, scheme=scheme.with_transform(kronecker=True), left=left, right=right)
