"""compressed-tensors, which llm-compressor writes: groups of layers, each with its own numbers."""

import math
from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from mixedq.formats.base import Entry, Format, Layers, described, size, unread
from mixedq.formats.compressed_rotations import Rotation, Rotations, Targets, rotate
from mixedq.formats.folder import Folder
from mixedq.formats.parts import in_group_order, take_codes, unpack_offset, with_scales
from mixedq.formats.stored import FLOATS, Stored
from mixedq.names import is_embedding, is_router
from mixedq.schemes import E2M1, E4M3, FLOAT, INT4, INT8, ActivationSpec, LinearScheme, Number, Rule, Weight, WeightSpec

_NUMBERS = {("int", 8): INT8, ("int", 4): INT4, ("float", 8): E4M3, ("float", 4): E2M1}
_LAYOUTS = (
    "int-quantized", "float-quantized", "naive-quantized", "pack-quantized", "nvfp4-pack-quantized",
    "mxfp4-pack-quantized", "mxfp8-quantized", "mixed-precision",
)  # fmt: skip
GUARD = "+mixedq"  # after the format of our own files, where readers that drop rotations must refuse them
SCHEMES = {  # by the weights' numbers, and then the inputs'
    "int8": {"float": "W8A16", "static int8": "W8A8_STATIC", "int8": "W8A8_DYNAMIC"},
    "int4": {"float": "W4A16", "int8": "W4A8_DYNAMIC", "int4": "W4A4_DYNAMIC"},
    "e4m3": {"float": "W8A16_FP8", "static e4m3": "FP8_STATIC", "e4m3": "FP8_DYNAMIC"},
    "mx e4m3": {"float": "W8A16_FP8", "mx e4m3": "MXFP8"},
    "nv e2m1": {"float": "W4A16_NVFP4", "nv e2m1": "NVFP4", "static e4m3": "W4A8_NVFP4_FP8"},
    "mx e2m1": {"float": "W4A16_MXFP4", "mx e2m1": "MXFP4", "mx e4m3": "W4A8_MXFP", "static e4m3": "W4A8_MXFP4_FP8"},
}
# The library's exponent is floor(log2(amax / 0.875)), less 2 or 8.
MX_DIVISORS = {E2M1: 3.5, E4M3: 224.0}


class _Options(NamedTuple):
    block_rows: int = 1
    ordered: bool = False
    rotations: tuple[Rotation, ...] = ()


@dataclass
class CompressedTensors(Format):
    name = "compressed-tensors"
    shape_parts = ("weight_shape",)

    targets: Targets[Entry]
    rotations: Rotations
    cache: str | None = None

    @classmethod
    def detect(cls, folder: Folder, config: dict[str, Any]) -> Self | None:
        fields, file = described(config), folder.name("config.json")
        if fields.get("quant_method") not in ("compressed-tensors", "compressed_tensors"):
            return None
        if (sparsity := (fields.get("sparsity_config") or {}).get("format", "dense")) != "dense":
            raise unread(file, f"the sparse format {sparsity!r}", ["dense"])
        entries = []
        for name, group in (fields.get("config_groups") or {}).items():
            if not isinstance(group, dict):
                raise unread(file, f"the preset {name}", ["groups that spell out their weights"])
            if group.get("weights"):  # the others describe attention, which is the engine's
                entry = _entry(file, name, group, group.get("format") or fields.get("format"))
                entries += [(target, entry) for target in group["targets"]]
        cache = fields.get("kv_cache_scheme")
        return cls(
            Targets(entries, fields.get("ignore") or ()),
            Rotations(file, fields.get("transform_config") or {}),
            f"{'FP' if cache.get('type') == 'float' else 'INT'}{cache.get('num_bits', 8)}" if cache else None,
        )

    def group(self, tensors: Collection[str]) -> Layers:
        return self.rotations.share(super().group(tensors))

    def describe(self, layer: str) -> Entry | None:
        entry = self.targets.find(layer, "Embedding" if is_embedding(layer) else "Linear")
        return entry and self._rotated(entry, layer, is_linear=True)

    def describe_float(self, layer: str) -> Entry | None:
        # The exporter lists every Linear that it left float, so a router that it does not list was none.
        is_linear = not is_router(layer) or layer in self.targets.ignored
        entry = self._rotated(Entry("float", FLOAT, options=_Options()), layer, is_linear)
        return entry if entry.options.rotations else None

    def rules(self) -> dict[str, Entry | None]:
        classes = {"*" if name == "Linear" else name: entry for name, entry in self.targets.classes.items()}
        rules = {**dict(self.targets.ignored.entries), **dict(self.targets.names.entries), **classes}
        return rules | {"*": rules.get("*")}

    def decode(self, entry: Entry, stored: Stored) -> Weight:
        if entry.scheme.is_float:
            weight = Weight(FLOAT, stored.take("weight", FLOATS, (None, None)))
        else:
            weight = _with_input_scale(_weight(entry, stored), stored)
            weight = in_group_order(stored, "weight_g_idx", weight, entry.options.ordered)
        return rotate(weight, entry.options.rotations, stored)

    def _rotated(self, entry: Entry, layer: str, is_linear: bool) -> Entry:
        rotations = self.rotations.of(layer, is_linear)
        return replace(entry, options=entry.options._replace(rotations=rotations)) if rotations else entry


def _entry(file: str, name: str, group: dict[str, Any], layout: str | None) -> Entry:
    if str(layout).removesuffix(GUARD) not in _LAYOUTS:
        raise unread(file, f"the format {layout!r}", _LAYOUTS)
    if group.get("output_activations"):
        raise unread(file, f"output_activations in {name}", ["weights", "input_activations"])
    weights, inputs = group["weights"], group.get("input_activations") or {}
    number, family, columns = _numbers(file, weights)
    rows, columns = map(size, weights["block_structure"]) if weights.get("strategy") == "block" else (1, columns)
    scale = {"mx ": torch.float8_e8m0fnu, "nv ": torch.float8_e4m3fn}.get(family, torch.float32)
    scale = torch.bfloat16 if number.is_integer and columns else scale  # the tensors have the last word
    spec = WeightSpec(number, columns, scale, None if weights.get("symmetric", True) else torch.int8)
    kind, activation = _activation(file, inputs) if inputs else ("float", None)
    activation = activation and _with_own_rule(activation, inputs.get("observer_kwargs") or {})
    key = SCHEMES.get(f"{family}{number}", {}).get(kind)
    if key is None or (spec.zero and not number.is_integer):
        known = (f"{weight} x {' or '.join(kinds)}" for weight, kinds in SCHEMES.items())
        raise unread(file, f"{name} with {family}{spec} weights and {kind} inputs", known)
    key = "FP8_BLOCK" if key == "FP8_DYNAMIC" and columns else key
    options = _Options(rows, weights.get("actorder") in ("group", "dynamic", True))
    return Entry(f"{key} ({name})", LinearScheme(key, spec, activation), False, options)


def _numbers(file: str, fields: dict[str, Any]) -> tuple[Number, str, int]:
    """The codes' format, the family of block scales if any, and the group."""
    kind, bits, strategy = fields.get("type", "int"), fields.get("num_bits", 8), fields.get("strategy")
    if (number := _NUMBERS.get((kind, bits))) is None:
        raise unread(file, f"the type {kind} with {bits} bits", (f"{kind}{bits}" for kind, bits in _NUMBERS))
    if strategy not in (known := (None, "tensor", "channel", "token", "group", "tensor_group", "block")):
        raise unread(file, f"the strategy {strategy!r}", known[1:])
    group = fields.get("group_size")
    group = size(group) if strategy in ("group", "tensor_group") or (not strategy and group not in (None, -1)) else 0
    if strategy == "tensor_group":
        return number, "nv ", group
    is_mx = not number.is_integer and group == 32 and (number == E2M1 or fields.get("scale_dtype") == "torch.uint8")
    return number, "mx " if is_mx else "", group


def _activation(file: str, fields: dict[str, Any]) -> tuple[str, ActivationSpec]:
    number, family, group = _numbers(file, fields)
    symmetric, dynamic = fields.get("symmetric", True), fields.get("dynamic", False)
    if not symmetric and (group or not number.is_integer):
        raise unread(file, f"asymmetric {number} inputs in groups or as floats", ["integers per token or tensor"])
    if family == "nv ":
        return f"nv {number}", ActivationSpec(number, Rule.TWO_LEVEL, group)
    if not dynamic:
        if group or fields.get("strategy") not in (None, "tensor"):
            raise unread(file, f"static inputs by {fields.get('strategy')}", ["static inputs by tensor"])
        return f"static {number}", ActivationSpec(number, Rule.STATIC, zero_point=not symmetric)
    if family:
        return f"mx {number}", ActivationSpec(number, Rule.POWER_DOWN, group, MX_DIVISORS[number])
    rule = Rule.AMAX if symmetric else Rule.RANGE
    return str(number), ActivationSpec(number, rule, group, (number.highest - number.lowest) / 2)


def _with_own_rule(spec: ActivationSpec, notes: dict[str, Any]) -> ActivationSpec:
    """Our own files note a rounding rule that the library has no words for."""
    if not notes.keys() >= {"rule", "divisor", "ties_away"}:
        return spec
    if not 0 < (divisor := float(notes["divisor"])) < math.inf:
        raise ValueError(f"{divisor} is not a divisor")
    return replace(spec, rule=Rule[notes["rule"]], divisor=divisor, ties_away=bool(notes["ties_away"]))


def _weight(entry: Entry, stored: Stored) -> Weight:
    spec = entry.scheme.weight
    assert spec is not None
    is_packed = spec.number.is_integer and "weight" not in stored
    if is_packed:
        codes = _unpadded(stored, stored.take("weight_packed", (torch.int32,), (None, None)), spec.number.bits)
    else:
        codes = take_codes(stored, "weight_packed" if spec.number == E2M1 else "weight", spec.number)
    stored.drop("weight_shape")
    weight = with_scales(stored, "weight_scale", entry.scheme, codes, entry.options.block_rows)
    if spec.two_level:
        weight = replace(weight, row_scales=stored.positive("weight_global_scale").reciprocal().repeat(len(codes)))
    if not spec.zero:
        stored.drop("weight_zero_point")  # early versions stored the zeros
        return weight
    outputs, groups = len(codes), spec.groups(codes.shape[1])
    if stored.dtype("weight_zero_point") == torch.int32:
        packed = stored.take("weight_zero_point", (torch.int32,), (-(-outputs * spec.number.bits // 32), groups))
        zeros = unpack_offset(packed, spec.number.bits, dim=0)[:outputs]
    else:
        zeros = stored.take("weight_zero_point", (torch.int8,), (outputs, groups), (1,), ()).expand(outputs, groups)
    return replace(weight, zeros=zeros.contiguous())


def _unpadded(stored: Stored, packed: Tensor, bits: int) -> Tensor:
    codes = unpack_offset(packed, bits)
    if "weight_shape" not in stored:
        return codes
    shape = stored.take("weight_shape", (torch.int64, torch.int32), (2,)).tolist()
    if [shape[0], -(-shape[1] * bits // 32)] != list(packed.shape):
        raise stored.error(f"has a weight_shape of {shape}, which its weight_packed does not fit")
    return codes[:, : shape[1]]


def _with_input_scale(weight: Weight, stored: Stored) -> Weight:
    spec = weight.scheme.activation
    if spec and spec.rule is Rule.TWO_LEVEL:
        weight = replace(weight, input_scale=stored.positive("input_global_scale").reciprocal())
    elif spec and spec.calibrated:
        weight = replace(weight, input_scale=stored.positive("input_scale"))
    if spec and spec.zero_point:
        zero = stored.take("input_zero_point", (torch.int8, torch.int32), (), (1,))
        weight = replace(weight, input_zero=zero.float().reshape(()))
    stored.drop("input_zero_point")
    return weight
