"""Giving an engine's own Ascend kernels and ours the same layer, and recording what each launches."""

from dataclasses import replace

import torch

from mixedq.backends.samples import random_expert, random_inputs, random_weight
from mixedq.layers import QuantizedExperts, QuantizedLinear
from mixedq.recipe import parse_scheme
from mixedq.schemes import MoEScheme, Rule, linear_scheme
from tests.ascend.emulator import Trace
from tests.ascend.operators import to_fields
from tests.exported import relative_error

DTYPE, INPUTS, OUTPUTS, EXPERTS = torch.bfloat16, 256, 128, 4
W4A4 = parse_scheme("W4A4:channel:plain")
SCHEMES = {
    "W8A8": linear_scheme("W8A8_STATIC").with_activation(zero_point=True),
    "W8A8_DYNAMIC": linear_scheme("W8A8_DYNAMIC"),
    "W4A4_DYNAMIC": W4A4,
    "W4A4_FLATQUANT_DYNAMIC": W4A4.with_activation(rule=Rule.CLIPPED).with_transform(kronecker=True),
    "W8A16": linear_scheme("W8A16"),
    "W4A16": linear_scheme("W4A16"),
    "W4A8_DYNAMIC": linear_scheme("W4A8_DYNAMIC"),
    "W4A8_CHANNEL": parse_scheme("W4A8:channel:plain"),
    "W8A8_MXFP8": linear_scheme("MXFP8"),
    "W4A4_MXFP4": linear_scheme("MXFP4"),
    "W4A8_MXFP": linear_scheme("W4A8_MXFP"),
}


def stored(weight):
    """The tensors that both engines' ModelSlim layers hold once they are loaded."""
    scheme, codes, scales = weight.scheme, weight.codes, weight.scales
    if scales.itemsize == 1:
        codes = codes if scheme.weight.number.bits == 8 else to_fields(codes.numpy(), 2)
        return {"weight": codes, "weight_scale": scales.view(torch.uint8)}
    tensors = {"weight": codes, "weight_scale": scales.float(), "weight_offset": scales.float() * 0}
    if scheme.name == "W8A8_STATIC":
        tensors |= {
            "input_scale": weight.input_scale[None].to(DTYPE),
            "input_offset": weight.input_zero[None].to(DTYPE),
        }
        tensors["deq_scale"] = scales[:, 0] * weight.input_scale
        tensors["quant_bias"] = (-weight.input_zero * codes.sum(1)).int()
    if scheme.transform.kronecker:
        tensors |= {"left_trans": weight.left.to(DTYPE), "right_trans": weight.right.to(DTYPE)}
        tensors["clip_ratio"] = weight.input_scale[None]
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


def linear(name):
    """Our layer, the engine's tensors for it, and an input."""
    weight = random_weight(SCHEMES[name], OUTPUTS, INPUTS)
    if name == "W8A8":
        weight = replace(weight, input_scale=weight.input_scale.to(DTYPE).float())
    return QuantizedLinear.of(weight, dtype=DTYPE), stored(weight), random_inputs(5, INPUTS, DTYPE)


def experts(name):
    members = [random_expert(MoEScheme(*[SCHEMES[name]] * 3), INPUTS, OUTPUTS, seed=seed) for seed in range(EXPERTS)]
    tensors = {}
    for prefix, roles in (("w13", ("gate", "up")), ("w2", ("down",))):
        each = [[stored(member.projections[role]) for role in roles] for member in members]
        for key in each[0][0]:
            tensors[f"{prefix}_{key}"] = torch.stack([torch.cat([part[key] for part in parts]) for parts in each])
    return QuantizedExperts.of(*members, dtype=DTYPE), tensors, random_inputs(5, INPUTS, DTYPE)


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
    device.tolerated = set()
    calls = {"ours": our_trace.calls, "theirs": their_trace.calls}
    return calls | {"broken": sorted(device.broken), "distance": relative_error(got, want)}
