"""Writing NVIDIA's ModelOpt."""

from typing import Any

import torch
from torch import Tensor

from mixedq.formats.modelopt import BLOCK, FILE, MIXED, SCHEMES
from mixedq.quantizer.writers.base import Files, Form, Writer, named, require, require_plain, shares_scales, words_for
from mixedq.schemes import INT4, LinearScheme, Rule, Weight, pack_nibbles

_ALGORITHMS = words_for(SCHEMES, unwritten={"W4A8_NVFP4_FP8", "W4A8_MXFP4_FP8"})
_SHARED_ROWS = {"FP8": 0, "FP8_PB_WO": BLOCK}
# Readers know the format by this name. That release's layout is followed.
_PRODUCER = {"name": "modelopt", "version": "0.49.0"}


class ModelOptWriter(Writer):
    name = "modelopt"
    # Transformers ignores ModelOpt's scales and answers wrongly. It finds no shards without an index; engines do.
    always_numbered, has_index = True, False

    def form(self, scheme: LinearScheme, shape: tuple[int, int]) -> Form:
        spec, inputs = scheme.weight, scheme.activation
        assert spec is not None
        require(algorithm := _ALGORITHMS.get(scheme.name), f"has no {scheme.name}")
        require_plain(scheme, shape)
        if inputs:
            require(not inputs.zero_point, "has no zero points for inputs")
            require(algorithm != "NVFP4" or inputs.rule is Rule.TWO_LEVEL, "needs a calibrated scale for NVFP4 inputs")
        if spec.scale.itemsize == 1:
            return Form(
                scheme.with_activation(rule=Rule.POWER_UP, divisor=0, ties_away=False)
                if inputs and not inputs.calibrated
                else scheme
            )
        if spec.number == INT4:
            require(spec.group and shape[0] % 2 == 0, "has INT4 only in groups, and for an even number of outputs")
        elif algorithm == "FP8_PB_WO":
            require(
                spec.group == BLOCK and shape[0] % BLOCK == 0, f"has this only in whole blocks of {BLOCK} x {BLOCK}"
            )
        else:
            require(not spec.group, f"has {algorithm} only without groups")
        return Form(scheme.with_weight(scale=torch.float32), None, _SHARED_ROWS.get(str(algorithm), 1))

    def encode(self, name: str, weight: Weight) -> dict[str, Tensor]:
        spec, scales, algorithm = weight.scheme.weight, weight.tensors["scales"], _ALGORITHMS[weight.scheme.name]
        assert spec is not None
        self.layers[name] = {"quant_algo": algorithm} | ({"group_size": spec.group} if spec.group else {})
        require(shares_scales(weight, _SHARED_ROWS.get(algorithm, 1)), f"has coarser scales for {algorithm}")
        level = None if weight.row_scales is None else weight.row_scales[0]
        if spec.scale.itemsize == 1:
            scales = scales.view(torch.uint8) if spec.scale == torch.float8_e8m0fnu else scales
        elif algorithm == "FP8_PB_WO":
            scales = scales[::BLOCK, None, :, None].float()
        elif not spec.group:
            scales = (scales[0, 0] if algorithm == "FP8" else scales[:, 0]).float()
        else:
            scales = scales.float() * (1 if level is None else level)
        parts = {
            "weight": pack_nibbles(weight.codes.T).T if spec.number == INT4 else weight.compress()["codes"],
            "weight_scale": scales,
            "weight_scale_2": level,
            "input_scale": weight.input_scale,
            "bias": None if weight.bias is None else weight.bias.to(self.dtype),
        }
        return named(name, parts)

    def describe(self, tensors: list[str], floats: list[str]) -> Files:
        fields: dict[str, Any] = next(iter(self.layers.values()))
        if any(other != fields for other in self.layers.values()):
            fields = {"quant_algo": MIXED, "quantized_layers": _by_expert_sets(self.layers)}
        awq = {"has_zero_point": False, "pre_quant_scale": False} if fields["quant_algo"].endswith("AWQ") else {}
        own = {**fields, "kv_cache_quant_algo": None, **awq, "exclude_modules": floats}
        return {
            FILE: {"producer": _PRODUCER, "quantization": own},
            "config.json": {**fields, "ignore": floats, "producer": _PRODUCER, "quant_method": self.name},
        }

    def runs_elsewhere(self) -> str:
        return "It is also meant for engines that read ModelOpt. Stock Transformers finds no weights in it."


def _by_expert_sets(layers: dict[str, Any]) -> dict[str, Any]:
    """Engines look for a layer's experts under one name, which they can have if all are alike."""
    sets: dict[str, dict[str, Any]] = {}
    for name, fields in layers.items():
        before, experts, _ = name.partition(".experts.")
        sets.setdefault(before + experts.rstrip("."), {})[name] = fields
    table: dict[str, Any] = {}
    for name, members in sets.items():
        first = next(iter(members.values()))
        table |= {name: first} if all(fields == first for fields in members.values()) else members
    return table
