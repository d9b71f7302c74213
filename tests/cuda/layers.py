"""Building layers on a backend and comparing them with the schemes' arithmetic."""

import torch

from mixedq.backends.samples import random_inputs, random_routing
from mixedq.schemes import Gating, Rule, linear_scheme, mix, registry
from tests.exported import relative_error

# A rounding to bfloat16 costs 0.0017, and input, scale, weight and output each take at most one.
# Hopper's tensor cores also keep only 14 bits of a sum of FP8 products.
LIMITS = {torch.bfloat16: 0.005, torch.float16: 0.003 if torch.cuda.is_available() else 0.0007, torch.float32: 1e-5}

ROWS = {name: scheme for name, scheme in registry().items() if not scheme.is_float}
W8A8, W4A8, W4A4, W4A16 = map(linear_scheme, ("W8A8_DYNAMIC", "W4A8_DYNAMIC", "W4A4_DYNAMIC", "W4A16"))
PER_CHANNEL = {"group": 0, "scale": torch.float32}
VARIANTS = {
    "static-zero": ROWS["W8A8_STATIC"].with_activation(zero_point=True).with_transform(smooth=True),
    "range": W8A8.with_activation(rule=Rule.RANGE),
    "rotated": W8A8.with_activation(divisor=127.5).with_transform(hadamard=64),
    "w4a8-channel": W4A8.with_weight(**PER_CHANNEL),
    "w4a8-g128": W4A8.with_weight(group=128),
    "w8a8-g256": ROWS["W8A8_STATIC"].with_weight(group=256),
    "w4a8-range": W4A8.with_weight(**PER_CHANNEL).with_activation(rule=Rule.RANGE),
    "w4a4-clipped": W4A4.with_weight(**PER_CHANNEL).with_activation(group=0, rule=Rule.CLIPPED),
    "w4a4-g48-rotated": W4A4.with_weight(group=48).with_activation(group=48).with_transform(hadamard=8),
    "awq": W4A16.with_weight(group=128, zero=torch.int8, scale=torch.float16).with_transform(smooth=True),
    "act-order": W4A16.with_weight(group=32, zero=torch.float32).with_transform(permutation=True, smooth=True),
    "g20": W4A16.with_weight(group=20, zero=torch.int8),
    "w8-groups": ROWS["W8A16"].with_weight(group=64, scale=torch.bfloat16),
    "w8-zero": W8A8.with_weight(zero=torch.int8),
    "mx-down": ROWS["MXFP4"].with_activation(rule=Rule.POWER_DOWN, divisor=4.0, ties_away=True),
    "mx8-down": ROWS["MXFP8"].with_activation(rule=Rule.POWER_DOWN, divisor=256.0, ties_away=True),
    "nvfp4-dynamic": ROWS["NVFP4"].with_activation(rule=Rule.AMAX),
}
SCHEMES = ROWS | VARIANTS


def linear(backend, weight, dtype=torch.bfloat16):
    layer = backend.create_weights(weight.scheme, *weight.shape, dtype)
    backend.process(layer, weight)
    assert not [reason for reason in layer.choice.refusals.values() if reason.startswith("failed")]
    assert layer.kernel.name != "reference"
    return layer


def linear_error(layer, weight, tokens, as_float=False):
    x = random_inputs(tokens, weight.shape[1], layer.problem.dtype, tokens)
    bias = None if weight.bias is None else weight.bias.to(layer.device)
    got = layer(x.to(layer.device), bias, as_float)
    assert got.dtype == x.dtype and got.is_contiguous()
    return relative_error(got.cpu(), weight.linear(x, as_float))


def experts(backend, members, dtype=torch.bfloat16, gating=Gating()):
    first = members[0]
    layer = backend.create_moe_weights(
        first.scheme, len(members), *first.down.shape, dtype, gating, first.up.bias is not None
    )
    for index, expert in enumerate(members):
        backend.process_expert(layer, index, expert)
    backend.finish_experts(layer, range(len(members)))
    assert layer.kernel.name == "triton_moe"
    return layer


def experts_error(layer, members, tokens, top=2, as_float=False, ids=None):
    """Beside the error, the size of the scheme's own rounding of activations."""
    x = random_inputs(tokens, layer.problem.hidden, layer.problem.dtype, tokens)
    routed, weights = random_routing(tokens, len(members), top, tokens)
    ids = routed if ids is None else ids
    got = layer(*(tensor.to(layer.device) for tensor in (x, ids, weights)), as_float).cpu()
    want, floating = (
        mix(
            x,
            ids.where(ids < len(members), -1),
            weights,
            lambda e, rows, m=mode: members[e].forward(rows, layer.problem.gating, m),
        )
        for mode in (as_float, True)
    )
    return relative_error(got, want), relative_error(want, floating)


def assert_same_weight(got, want):
    assert got.scheme == want.scheme and got.tensors.keys() == want.tensors.keys()
    for name, tensor in want.tensors.items():
        assert got.tensors[name].dtype == tensor.dtype and torch.equal(
            got.tensors[name].cpu().float(), tensor.float()
        ), name
