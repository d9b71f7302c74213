"""Writing ModelSlim, for Ascend."""

from collections import Counter
from dataclasses import replace

import torch
from torch import Tensor

from mixedq.formats.modelslim import MX_DIVISORS, SCHEMES
from mixedq.names import normal
from mixedq.quantizer.writers.base import Files, Form, Writer, named, require, require_plain, words_for
from mixedq.schemes import INT4, LinearScheme, Rule, Transform, Weight, pack_nibbles

_TYPES = words_for(SCHEMES, unwritten={"W4A16_MXFP4"})
_ROW_PARALLEL_SLICES = 16  # of `scale_bias`


class ModelSlimWriter(Writer):
    name = "modelslim"
    stem = "quant_model_weights"
    always_numbered = stores_tied_head = adds_biases = True

    def __init__(self, dtype: torch.dtype) -> None:
        super().__init__(dtype)
        self.group = 0

    def form(self, scheme: LinearScheme, shape: tuple[int, int]) -> Form:
        spec, inputs = scheme.weight, scheme.activation
        assert spec is not None
        require(scheme.name in _TYPES, f"has no {scheme.name}")
        # Four-bit inputs are useless unrotated, and FlatQuant's two matrices can hold a rotation.
        rotates = scheme.name == "W4A4_DYNAMIC" and (scheme.transform.hadamard or scheme.transform.kronecker)
        require_plain(scheme.with_transform(hadamard=0, kronecker=False) if rotates else scheme, shape)
        require(spec.number != INT4 or shape[0] % 2 == shape[1] % 2 == 0, "packs only layers of even sizes")
        if inputs and spec.scale == torch.float8_e8m0fnu:
            divisor = MX_DIVISORS[inputs.number]
            return Form(scheme.with_activation(rule=Rule.POWER_DOWN, divisor=divisor, ties_away=True))
        scheme = scheme.with_weight(scale=torch.float32)
        if inputs is None:
            return Form(scheme.with_weight(group=0) if spec.group == shape[1] else scheme)
        require(not spec.group and not inputs.group, f"has {_TYPES[scheme.name]} only per channel")
        require(inputs.rule is not Rule.RANGE, "has no asymmetric dynamic inputs")
        if rotates:
            scheme = replace(scheme, transform=Transform(kronecker=True)).with_activation(rule=Rule.CLIPPED)
        return Form(scheme.with_activation(divisor=0, zero_point=inputs.rule is Rule.STATIC))

    def encode(self, name: str, weight: Weight) -> dict[str, Tensor]:
        scheme, spec, scales = weight.scheme, weight.scheme.weight, weight.tensors["scales"]
        assert spec is not None
        kind, self.group = _TYPES[scheme.name], spec.group or self.group
        parts = {"weight": weight.codes, "bias": weight.bias}
        if kind == "W8A8":
            parts |= self._static(weight)
        elif spec.scale == torch.float8_e8m0fnu:
            parts |= {"weight": weight.compress()["codes"], "weight_scale": scales.view(torch.uint8)}
        else:
            parts |= {"weight_scale": scales.float(), "weight_offset": torch.zeros_like(scales, dtype=torch.float32)}
        if kind in ("W4A16", "W4A8_DYNAMIC"):
            along_inputs = kind == "W4A16" and scales.shape[1] == 1
            parts["weight"] = (pack_nibbles(weight.codes) if along_inputs else pack_nibbles(weight.codes.T).T).view(
                torch.int8
            )
        if kind == "W4A8_DYNAMIC":
            slices = _ROW_PARALLEL_SLICES if normal(name).endswith(("down_proj", "o_proj")) else 1
            parts["scale_bias"] = 8 * torch.stack(
                [part.sum(1) for part in weight.dequantize().tensor_split(slices, 1)], 1
            )
        if scheme.transform.kronecker:
            kind = "W4A4_FLATQUANT_DYNAMIC"
            ratio = weight.tensors.get("input_scale", torch.ones(())).reshape(1)
            parts |= {"left_trans": weight.left, "right_trans": weight.right, "clip_ratio": ratio}
        self.layers[name] = kind
        return named(name, parts)

    def describe(self, tensors: list[str], floats: list[str]) -> Files:
        places = {name: name.rpartition(".") for name in tensors}
        types = {
            name: "FLOAT" if part == "bias" else self.layers.get(layer, "FLOAT")
            for name, (layer, _, part) in places.items()
        }
        summary = Counter(self.layers.values()).most_common(1)[0][0].replace("_FLATQUANT", "")
        fields = {
            "version": "1.0.0",
            "model_quant_type": summary,
            "metadata": {},
            "group_size": self.group,
            "optional": {},
        }
        return {"quant_model_description.json": types | fields}

    def runs_elsewhere(self) -> str:
        return "It is also meant for vllm-ascend and SGLang on Ascend. Stock Transformers finds no weights in it."

    def _static(self, weight: Weight) -> dict[str, Tensor]:
        scale, zero = weight.tensors["input_scale"], weight.tensors.get("input_zero", torch.zeros(()))
        product = weight.tensors["scales"][:, 0].float() * scale
        product = product.where(product != 0, scale)  # an output without weights may still have a bias
        steps = (0 if weight.bias is None else weight.bias.double() / product) - zero.item() * weight.codes.sum(
            1
        ).double()
        require(steps.abs().max() < 2**31, "cannot hold this bias in 32 bits")
        return {
            "input_scale": scale.reshape(1),
            "input_offset": zero.reshape(1),
            "deq_scale": product if self.dtype == torch.bfloat16 else product.view(torch.int32).long(),
            "quant_bias": steps.round().int(),
        }
