"""Writing compressed-tensors, the one format with a place for online Hadamard rotations."""

from collections import defaultdict
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from mixedq.formats.compressed_tensors import GUARD, MX_DIVISORS, SCHEMES
from mixedq.quantizer.writers.base import Files, Form, Writer, named, require, shares_scales
from mixedq.schemes import E2M1, E4M3, ActivationSpec, LinearScheme, Rule, Transform, Weight, WeightSpec, pack_nibbles
from mixedq.schemes.transforms import sylvester

_BLOCK = 128
_SCHEMES = {"FP8_BLOCK", *(name for by_inputs in SCHEMES.values() for name in by_inputs.values())}


class CompressedTensorsWriter(Writer):
    name = "compressed-tensors"

    def __init__(self, dtype: torch.dtype) -> None:
        super().__init__(dtype)
        self.rotated: dict[int, list[str]] = defaultdict(list)

    def form(self, scheme: LinearScheme, shape: tuple[int, int]) -> Form:
        spec, inputs = scheme.weight, scheme.activation
        assert spec is not None
        require(scheme.name in _SCHEMES, f"has no {scheme.name}")
        others = replace(scheme.transform, hadamard=0)
        require(others == Transform(), f"has no place for the transform ({others})")
        require(not spec.zero or (spec.zero == torch.int8 and spec.number.is_integer), "has only whole zero points")
        require(spec.number != E2M1 or shape[1] % 2 == 0, "needs an even number of inputs")
        if inputs:
            require(inputs.rule is not Rule.CLIPPED, "has no place for a clipping ratio")
            require(inputs.number != E2M1 or inputs.rule is not Rule.AMAX, "needs a calibrated scale for NVFP4 inputs")
            scheme = replace(scheme, activation=_as_read(inputs))
        if spec.scale.itemsize == 1:
            return Form(scheme)
        # Other loaders cast scales to the model's type.
        narrow = torch.float16 if self.dtype == torch.float16 else torch.bfloat16
        if spec.number.is_integer and spec.group:
            return Form(scheme.with_weight(scale=narrow))
        return Form(scheme.with_weight(scale=torch.float32), self.dtype, _BLOCK if _is_block(scheme) else 1)

    def obstacle(self, scheme: LinearScheme, shape: tuple[int, int]) -> str | None:
        if scheme.transform.hadamard:
            return "it rotates inputs as it runs"
        if shape[1] % scheme.alignment or (_is_block(scheme) and shape[0] % _BLOCK):
            return "some of its groups are short"
        return None

    def encode(self, name: str, weight: Weight) -> dict[str, Tensor]:
        scheme, spec, scales = weight.scheme, weight.scheme.weight, weight.tensors["scales"]
        assert spec is not None
        is_block = _is_block(scheme) and shares_scales(weight, _BLOCK)
        layout = _layout(scheme)
        self.layers[name] = layout, spec, scheme.activation, is_block
        parts: dict[str, Tensor | None] = {
            "weight_scale": scales.view(torch.uint8) if spec.scale == torch.float8_e8m0fnu else scales,
            "bias": None if weight.bias is None else weight.bias.to(self.dtype),
        }
        if is_block:
            parts["weight_scale"] = scales[::_BLOCK]
        if layout == "pack-quantized":
            parts |= {"weight_packed": _pack(weight.codes, spec), "weight_shape": torch.tensor(weight.shape)}
            if weight.zeros is not None:
                parts["weight_zero_point"] = _pack(weight.zeros.T, spec).T
        elif spec.number == E2M1:
            parts["weight_packed"] = pack_nibbles(weight.codes)
        else:
            parts |= {"weight": weight.codes, "weight_zero_point": weight.zeros}
        if weight.row_scales is not None:
            require((weight.row_scales == weight.row_scales[0]).all(), "has one global scale for a layer")
            parts["weight_global_scale"] = weight.row_scales[:1].reciprocal()
        if weight.input_scale is not None and scheme.activation and scheme.activation.rule is Rule.TWO_LEVEL:
            parts["input_global_scale"] = weight.input_scale.reciprocal().reshape(1)
        elif weight.input_scale is not None:
            parts["input_scale"] = weight.input_scale.reshape(1)
        if weight.input_zero is not None:
            parts["input_zero_point"] = weight.input_zero.to(torch.int8).reshape(1)
        if block := scheme.transform.hadamard:
            if not self.rotated[block]:
                parts[f"hadamard{block}_input.weight"] = sylvester(block, torch.device("cpu"))
            self.rotated[block].append(name)
        return named(name, parts)

    def describe(self, tensors: list[str], floats: list[str]) -> Files:
        members: dict[Any, list[str]] = defaultdict(list)
        for layer, kind in self.layers.items():
            members[kind].append(layer)
        # Other loaders must refuse a file that they would get wrong. Transformers checks the format's name, and
        # the engines only the fields of `weights`.
        suffix, guard = (GUARD, {"needs_mixedq": True}) if self.obstacles else ("", {})
        groups = {}
        # The first group covers all that no other names. Transformers takes it for the experts'.
        ranks = {kind: (any(".experts." in layer for layer in layers), len(layers)) for kind, layers in members.items()}
        for index, kind in enumerate(sorted(members, key=ranks.__getitem__, reverse=True)):
            layout, spec, inputs, is_block = kind
            groups[f"group_{index}"] = {
                "format": layout + suffix,
                "targets": self._spelled(members[kind]) if index else ["Linear"],
                "weights": _weights(spec, is_block) | guard,
                "input_activations": inputs and _inputs(inputs),
                "output_activations": None,
            }
        layouts = {kind[0] for kind in members}
        transforms = {f"hadamard{block}": _rotation(block, layers) for block, layers in self.rotated.items()}
        description = {
            "quant_method": self.name,
            "format": (layouts.pop() if len(layouts) == 1 else "mixed-precision") + suffix,
            "quantization_status": "compressed",
            "config_groups": groups,
            "ignore": self._spelled(floats),
            "kv_cache_scheme": None,
            "sparsity_config": {},
            "transform_config": {"config_groups": transforms} if transforms else {},
        }
        return {"config.json": description}

    def runs_elsewhere(self) -> str:
        if self.obstacles:
            return f"Other loaders would get it wrong, because {' and '.join(self.obstacles)}, so it makes them stop."
        return "It also runs in stock Transformers, and in engines that have kernels for its schemes."

    def _spelled(self, layers: list[str]) -> list[str]:
        return list(dict.fromkeys([*layers, *(self.aliases.get(layer, layer) for layer in layers)]))


def _is_block(scheme: LinearScheme) -> bool:
    return scheme.weight is not None and scheme.weight.number == E4M3 and scheme.weight.group == _BLOCK


def _as_read(spec: ActivationSpec) -> ActivationSpec:
    """The format has its own rules for dynamic scales."""
    if spec.rule in (Rule.POWER_UP, Rule.POWER_DOWN):
        return replace(spec, rule=Rule.POWER_DOWN, divisor=MX_DIVISORS[spec.number], ties_away=False)
    return spec if spec.calibrated else replace(spec, divisor=(spec.number.highest - spec.number.lowest) / 2)


def _layout(scheme: LinearScheme) -> str:
    assert scheme.weight is not None
    number, is_mx = scheme.weight.number, scheme.weight.scale == torch.float8_e8m0fnu
    if number.is_integer:
        return "int-quantized" if number.bits == 8 and scheme.activation else "pack-quantized"
    if number == E2M1:
        return "mxfp4-pack-quantized" if is_mx else "nvfp4-pack-quantized"
    return "mxfp8-quantized" if is_mx else "float-quantized"


def _pack(codes: Tensor, spec: WeightSpec) -> Tensor:
    """Unsigned fields in int32, along the last dimension."""
    fields = pad(
        codes.contiguous().view(torch.uint8) + 2 ** (spec.number.bits - 1),
        (0, -codes.shape[1] % (32 // spec.number.bits)),
    )
    return (pack_nibbles(fields) if spec.number.bits == 4 else fields).contiguous().view(torch.int32)


def _numbers(spec: WeightSpec | ActivationSpec, whole: str, block_scale: torch.dtype | None) -> dict[str, Any]:
    fields = {
        "num_bits": spec.number.bits,
        "type": "int" if spec.number.is_integer else "float",
        "strategy": "group" if spec.group else whole,
        "group_size": spec.group or None,
    }
    if block_scale == torch.float8_e4m3fn:
        return fields | {"strategy": "tensor_group", "scale_dtype": str(block_scale)}
    return fields | {"scale_dtype": "torch.uint8"} if block_scale == torch.float8_e8m0fnu else fields


def _weights(spec: WeightSpec, is_block: bool) -> dict[str, Any]:
    block = {"strategy": "block", "block_structure": [_BLOCK, _BLOCK], "group_size": None} if is_block else {}
    return _numbers(spec, "channel", spec.scale) | block | {"symmetric": not spec.zero, "dynamic": False}


def _inputs(spec: ActivationSpec) -> dict[str, Any]:
    scale = {Rule.TWO_LEVEL: torch.float8_e4m3fn, Rule.POWER_DOWN: torch.float8_e8m0fnu}.get(_as_read(spec).rule)
    fields = _numbers(spec, "tensor" if spec.rule is Rule.STATIC else "token", scale) | {
        "symmetric": not spec.zero_point and spec.rule is not Rule.RANGE,
        "dynamic": "local" if spec.rule is Rule.TWO_LEVEL else spec.rule is not Rule.STATIC,
    }
    if spec != _as_read(spec):  # a model that was quantized in memory keeps its rule when mixedq loads it again
        fields["observer_kwargs"] = {"rule": spec.rule.name, "divisor": spec.divisor, "ties_away": spec.ties_away}
    return fields


def _rotation(block: int, layers: list[str]) -> dict[str, Any]:
    steps = [
        {"targets": layers, "location": location, "inverse": location == "weight_input", "ignore": []}
        for location in ("input", "weight_input")
    ]
    return {
        "type": "hadamard", "head_dim": block, "apply": steps, "precision": "torch.float32", "randomize": False,
        "requires_grad": False,
    }  # fmt: skip
