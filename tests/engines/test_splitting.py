"""Tensor parallelism layer by layer: the ranks' results together equal the whole layer's."""

from dataclasses import replace

import pytest
import torch

from mixedq.backends.samples import random_expert, random_inputs, random_routing, random_weight
from mixedq.layers import QuantizedExperts, QuantizedLinear, Split
from mixedq.loader import pick_rows
from mixedq.recipe import parse_scheme
from mixedq.schemes import Gating, MoEScheme, Rule, linear_scheme, mix, registry
from tests.exported import relative_error

STATIC = linear_scheme("W8A8_STATIC").with_activation(zero_point=True)
BLOCKS = linear_scheme("FP8_DYNAMIC").with_weight(group=128).with_activation(group=128)
SCHEMES = registry() | {
    "static with offset": STATIC,
    "blocks": BLOCKS,
    "rotated": parse_scheme("W4A8"),
    "zero points": parse_scheme("W4A16:g128:plain").with_weight(zero=torch.int8),
    "smoothed": STATIC.with_transform(smooth=True),
    "kronecker": linear_scheme("W8A8_DYNAMIC").with_transform(kronecker=True),
    "permuted": linear_scheme("W4A16").with_transform(permutation=True),
    "rotated output": linear_scheme("W4A16").with_transform(output_rotation=True),
}
EXACT = 2e-5


@pytest.fixture(autouse=True)
def reference_kernel(monkeypatch):
    """Slicing is the subject here. Each kernel has its own tests, and would be compiled for every scheme."""
    from mixedq.backends.cpu.isa import ISAS

    monkeypatch.setenv("MIXEDQ_DISABLE_KERNELS", ",".join([*ISAS, "loop"]))


def ranks_of(weight, ranks, x):
    """Each rank's layer, and its slice of the input."""
    layers = [QuantizedLinear.of(weight, split=Split(rank, ranks, lambda _: x)) for rank in range(ranks)]
    return list(zip(layers, x.chunk(ranks, -1), strict=True))


@pytest.mark.parametrize("name", SCHEMES)
@pytest.mark.parametrize(("outputs", "inputs", "ranks"), [(1, 256, 2), (32, 7392, 4), (32, 7392, 8), (96, 2880, 8)])
def test_splitting_the_inputs_changes_no_weight(name, outputs, inputs, ranks):
    weight, x = random_weight(SCHEMES[name], outputs, inputs, bias=True), random_inputs(3, inputs, torch.float32)
    parts = ranks_of(weight, ranks, x)
    total = sum(layer.multiply(own, None if layer.split.rank else layer.bias, True) for layer, own in parts)
    assert relative_error(total, weight.linear(x, True)) < EXACT

    total, spec = sum(layer(own) for layer, own in parts), weight.scheme.activation
    is_cut = inputs // ranks % weight.scheme.alignment
    if not spec or weight.scheme.transform.spans_input or (not is_cut and (spec.group or spec.rule is Rule.STATIC)):
        want = weight.linear(x)
    else:  # each rank rounds what it sees: the whole input, with the other ranks' columns zero
        masks = torch.eye(ranks).repeat_interleave(inputs // ranks, 1)
        want = sum(replace(weight, bias=None).linear(x * mask) for mask in masks) + weight.bias
    assert relative_error(total, want) < EXACT


@pytest.mark.parametrize("name", ["blocks", "NVFP4", "rotated", "static with offset", "zero points"])
@pytest.mark.parametrize("ranks", [4, 8])
def test_a_rank_takes_its_rows_of_each_shard(name, ranks):
    """Two KV heads, replicated, and three sets of scales."""
    shards = [random_weight(SCHEMES[name], rows, 2880, True, seed) for seed, rows in enumerate((2880, 80, 80))]
    x = random_inputs(3, 2880, torch.float32)
    whole, each = torch.cat([shard.linear(x) for shard in shards], -1), 2880 // ranks
    for rank in range(ranks):
        head = rank * 2 // ranks * 40
        rows = [range(rank * each, (rank + 1) * each), range(2880 + head, 2920 + head), range(2960 + head, 3000 + head)]
        got = QuantizedLinear.of(*pick_rows(shards, rows))(x)
        assert relative_error(got, whole[:, [row for span in rows for row in span]]) < EXACT


@pytest.mark.parametrize("name", ["blocks", "rotated", "static with offset", "kronecker", "MXFP4"])
@pytest.mark.parametrize("width", [320, 768, 1536])
@pytest.mark.parametrize("ranks", [2, 4, 8])
def test_split_experts_sum_to_the_whole(name, width, ranks):
    scheme, gating = SCHEMES[name], Gating("gelu")
    experts = [random_expert(MoEScheme(scheme, scheme, scheme), 128, width, True, seed) for seed in range(3)]
    x, (ids, weights) = random_inputs(4, 128, torch.float32), random_routing(4, 3, 2)
    ids[0, 1] = -1
    layers = [QuantizedExperts.of(*experts, gating=gating, split=Split(rank, ranks)) for rank in range(ranks)]
    per_rank_scales = scheme.activation.rule is not Rule.STATIC and not scheme.activation.group and name != "kronecker"
    for layer in layers:
        layer.float_activations = per_rank_scales
    want = mix(x, ids, weights, lambda index, tokens: experts[index].forward(tokens, gating, per_rank_scales))
    assert relative_error(sum(layer(x, ids, weights) for layer in layers), want) < EXACT
