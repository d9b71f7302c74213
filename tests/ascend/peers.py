"""Giving an engine's own Ascend kernels and ours the same layer, and recording what each launches."""

from dataclasses import replace
from functools import partial
from types import SimpleNamespace

import torch

from mixedq.backends.samples import as_exported, random_expert, random_inputs, random_weight
from mixedq.engines.serving.linear import copy_bias, multiply
from mixedq.layers import QuantizedExperts, QuantizedLinear
from mixedq.recipe import parse_scheme
from mixedq.schemes import MoEScheme, Rule, linear_scheme
from tests.ascend.emulator import Trace
from tests.ascend.operators import to_fields
from tests.exported import relative_error

INPUTS, OUTPUTS, EXPERTS = 256, 128, 4
STATIC = linear_scheme("W8A8_STATIC").with_activation(zero_point=True)
W4A4 = parse_scheme("W4A4:channel:plain")
FLATQUANT = W4A4.with_activation(rule=Rule.CLIPPED).with_transform(kronecker=True)
UE8M0 = linear_scheme("FP8_BLOCK").with_activation(rule=Rule.POWER_UP)
# By ModelSlim's names, where it has the scheme.
SCHEMES = {
    "W8A8": STATIC,
    "W8A8_DYNAMIC": linear_scheme("W8A8_DYNAMIC"),
    "W4A4_DYNAMIC": W4A4,
    "W4A4_FLATQUANT_DYNAMIC": FLATQUANT,
    "W8A16": linear_scheme("W8A16"),
    "W4A16": linear_scheme("W4A16"),
    "W4A8_DYNAMIC": linear_scheme("W4A8_DYNAMIC"),
    "W4A8_CHANNEL": parse_scheme("W4A8:channel:plain"),
    "W8A8_MXFP8": linear_scheme("MXFP8"),
    "W4A4_MXFP4": linear_scheme("MXFP4"),
    "W4A4_MXFP4_FLATQUANT": linear_scheme("MXFP4").with_transform(kronecker=True),
    "W4A8_MXFP": linear_scheme("W4A8_MXFP"),
    "W4A16_MXFP4": linear_scheme("W4A16_MXFP4"),
    "W8A8FP8_DYNAMIC": linear_scheme("FP8_DYNAMIC"),
    "FP8_BLOCK": linear_scheme("FP8_BLOCK"),
    "FP8_UE8M0": UE8M0,
    "FP4_UE8M0": replace(linear_scheme("W4A8_MXFP"), activation=UE8M0.activation),
    "AWQ": linear_scheme("W4A16").with_weight(zero=torch.int8),
    "GPTQ4": linear_scheme("W4A16"),
    "GPTQ8": linear_scheme("W8A16").with_weight(group=64, scale=torch.bfloat16),
}


def exported(weight):
    """Block scales as DeepSeek's files have them: shared by 128 outputs, and for `ue8m0` powers of two."""
    if weight.scheme.name != "FP8_BLOCK":
        return weight
    weight = as_exported(weight)
    return replace(weight, scales=weight.scales.log2().round().exp2()) if weight.scheme == UE8M0 else weight


def words(codes, order=range(8)):
    """Int4 codes as GPTQ, AWQ and compressed-tensors store them: plus 8, and eight to an int32 in this order."""
    return to_fields((codes + 8).unflatten(-1, (-1, 8))[..., list(order)].flatten(-2).numpy(), 8)


def stored(name, weight, dtype):
    """The tensors that the engines' layers hold once they are loaded."""
    scheme, codes, scales = weight.scheme, weight.codes, weight.scales
    if name == "AWQ":
        awq = partial(words, order=(0, 2, 4, 6, 1, 3, 5, 7))
        return {"qweight": awq(codes.T), "qzeros": awq(weight.zeros.T), "scales": scales.T.contiguous()}
    if name.startswith("GPTQ"):
        pack = words if name == "GPTQ4" else lambda codes: (codes.contiguous() ^ -128).view(torch.int32)
        zeros = pack(torch.zeros(scales.T.shape, dtype=torch.int8))
        return {"qweight": pack(codes).T, "qzeros": zeros, "scales": scales.T.contiguous()}
    if scheme.name == "FP8_BLOCK":
        return {"weight": codes, "weight_scale": scales[::128].contiguous()}
    if name == "W4A16":
        return {"weight": words(codes), "weight_scale": scales, "weight_offset": scales * 0}
    tensors = {"weight": codes, "weight_scale": scales.float(), "weight_offset": scales.float() * 0}
    if scales.itemsize == 1:
        codes = codes if scheme.weight.number.bits == 8 else to_fields(codes.numpy(), 2)
        tensors = {"weight": codes, "weight_scale": scales.view(torch.uint8)}
    if name in ("W8A16", "W8A8_DYNAMIC") and dtype == torch.bfloat16:  # a 310P holds float32
        tensors |= {key: tensors[key].to(dtype) for key in ("weight_scale", "weight_offset")}
    if name == "W8A8":
        step = scales[:, 0] * weight.input_scale
        steps = 0 if weight.bias is None else weight.bias / step
        tensors["quant_bias"] = (steps - weight.input_zero * codes.sum(1)).round().int()
        tensors["deq_scale"] = step if dtype == torch.bfloat16 else step.view(torch.int32).long()
        tensors |= {
            "input_scale": weight.input_scale[None].to(dtype),
            "input_offset": weight.input_zero[None].to(dtype),
        }
    if scheme.transform.kronecker:
        tensors |= {"left_trans": weight.left.to(dtype), "right_trans": weight.right.to(dtype)}
        tensors["clip_ratio"] = torch.ones(1) if weight.input_scale is None else weight.input_scale[None]
    if scheme.name == "W4A8_DYNAMIC":
        tensors["weight"] = to_fields(codes.T.numpy(), 2).view(torch.int8).T.contiguous()
        tensors["scale_bias"] = 8 * weight.dequantize().sum(1, keepdim=True)
        if scheme.weight.group:
            tensors |= {"weight_scale_second": scales.float(), "weight_offset_second": scales.float() * 0}
            tensors |= {"weight_scale": torch.ones(len(codes), 1), "weight_offset": torch.zeros(len(codes), 1)}
    return tensors


def holding(tensors, **attributes):
    layer = torch.nn.Module()
    for name, tensor in tensors.items():
        layer.register_parameter(name, torch.nn.Parameter(tensor.clone(), requires_grad=False))
    vars(layer).update(attributes)
    return layer


def dtype_on(device):
    return torch.float16 if device.chip == "310p" else torch.bfloat16


def linear(device, name, has_bias):
    """Our layer's call as both engines make it, the engine's own layer, an input, and the layer's bias."""
    weight, dtype = exported(random_weight(SCHEMES[name], OUTPUTS, INPUTS, has_bias)), dtype_on(device)
    if name == "W8A8":
        weight = replace(weight, input_scale=weight.input_scale.to(dtype).float())
    x, bias = random_inputs(5, INPUTS, dtype), weight.bias.to(dtype) if has_bias else None
    layer = SimpleNamespace(mixedq=QuantizedLinear.of(weight, dtype=dtype), mixedq_outputs=OUTPUTS, bias=bias)
    copy_bias(layer)
    theirs = holding(stored(name, weight, dtype), params_dtype=dtype, bias=bias, prefix="layer")
    return partial(multiply, layer, x, bias, False), theirs, x, bias


def experts(device, name):
    """Our module, the engine's tensors for it, and an input."""
    scheme, dtype, tensors = MoEScheme(*[SCHEMES[name]] * 3), dtype_on(device), {}
    members = [random_expert(scheme, INPUTS, OUTPUTS, seed=seed).map(exported) for seed in range(EXPERTS)]
    for prefix, roles in (("w13", ("gate", "up")), ("w2", ("down",))):
        each = [[stored(name, member.projections[role], dtype) for role in roles] for member in members]
        for key in each[0][0]:
            tensors[f"{prefix}_{key}"] = torch.stack([torch.cat([part[key] for part in parts]) for parts in each])
    return QuantizedExperts.of(*members, dtype=dtype), tensors, random_inputs(5, INPUTS, dtype)


class _Everything(set):
    def __contains__(self, rule):
        return True


def compare(device, ours, theirs):
    """Ours must keep every rule. The rules that theirs breaks are part of the result."""
    with Trace() as our_trace:
        got = ours()
    device.tolerated, device.broken = _Everything(), set()
    with Trace() as their_trace:
        want = theirs()
    broken, device.tolerated, device.broken = sorted(device.broken), set(), set()
    return {
        "ours": our_trace.calls,
        "theirs": their_trace.calls,
        "broken": broken,
        "distance": relative_error(got, want),
    }
