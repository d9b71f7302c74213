"""Quantized layers as PyTorch modules."""

import copy
import io
import pickle

import pytest
import torch
from torch import nn

import mixedq
from mixedq.backends.samples import random_expert, random_inputs, random_routing, random_weight
from mixedq.layers import QuantizedExperts, QuantizedLinear
from mixedq.recipe import parse_scheme
from mixedq.schemes import FLOAT, Gating, MoEScheme, mix
from tests.exported import relative_error

W8A8, W4A8 = parse_scheme("W8A8"), parse_scheme("W4A8")


def small_model(seed=0):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(128, 192), nn.GELU(), nn.Linear(192, 10, bias=False))


@pytest.mark.parametrize(("recipe", "limit"), [("W8A8", 0.02), ("W8A16", 0.015), ("W4A8", 0.15), ("W4A4", 0.25)])
def test_a_recipe_stays_near_the_float_model(recipe, limit):
    model, x = small_model(), torch.randn(3, 5, 128)
    want = model(x)
    assert mixedq.quantize(model, recipe) is model
    assert limit / 10 < relative_error(model(x), want) < limit


@pytest.mark.parametrize("shape", [(0, 128), (2, 0, 128), (128,), (2, 3, 4, 128)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16, torch.float64])
def test_any_batch_shape_and_float_type(shape, dtype):
    y = mixedq.quantize(small_model(), "W8A8")(torch.zeros(shape, dtype=dtype))
    assert (y.shape, y.dtype) == ((*shape[:-1], 10), dtype)
    assert y.isfinite().all()


def test_strided_inputs_are_read_by_value():
    layer, x = QuantizedLinear.of(random_weight(W8A8, 30, 64)), torch.randn(128, 9).T[:, ::2]
    assert torch.equal(layer(x), layer(x.contiguous()))


@pytest.mark.parametrize("x", [torch.zeros(2, 127), torch.zeros(2, 128).long(), torch.zeros(2, 128, device="meta")])
def test_inputs_that_do_not_fit_are_refused(x):
    with pytest.raises(ValueError, match="128"):
        mixedq.quantize(small_model(), "W8A8")(x)


def test_offloaded_weights_are_an_error_and_no_crash():
    layer = QuantizedLinear.of(random_weight(W8A8, 30, 64))
    layer.part0.panels = layer.part0.panels.to("meta")
    with pytest.raises(mixedq.MixedQError, match="moved to meta"):
        layer(torch.zeros(1, 64))


def test_a_cast_leaves_codes_and_scales_alone():
    model, x = mixedq.quantize(small_model(), "W4A8"), torch.randn(4, 128)
    want = model(x)
    assert torch.equal(model.half().bfloat16().float()(x), want)


def test_copies_and_state_dicts_are_whole_and_independent():
    model, other = (mixedq.quantize(small_model(seed), "W4A8,2=W8A8") for seed in (0, 1))
    x, file = torch.randn(4, 128), io.BytesIO()
    want, twin = model(x), copy.deepcopy(model)
    torch.save(model.state_dict(), file)
    model.load_state_dict(other.state_dict())
    assert torch.equal(model(x), other(x)) and torch.equal(twin(x), want)
    other.load_state_dict(torch.load(io.BytesIO(file.getvalue())))
    assert torch.equal(other(x), want)
    with pytest.raises(RuntimeError, match="codes"):
        other.load_state_dict(small_model().state_dict())


def test_backward_is_refused_and_not_silently_cut():
    y = mixedq.quantize(small_model(), "W8A8")(torch.randn(2, 128, requires_grad=True))
    with pytest.raises(RuntimeError, match="autograd"):
        y.sum().backward()


def test_shards_merge_where_they_can_and_equal_their_parts():
    shards = [
        random_weight(scheme, 24, 128, bias=seed == 1, seed=seed)
        for seed, scheme in enumerate([W8A8, W8A8, FLOAT, W4A8])
    ]
    layer, x = QuantizedLinear.of(*shards), random_inputs(5, 128, torch.float32)
    assert [part.problem.outputs for part in layer.parts] == [48, 24, 24]
    assert relative_error(layer(x), torch.cat([shard.linear(x) for shard in shards], 1)) < 1e-5


def test_experts_may_each_have_their_own_scheme():
    schemes = [MoEScheme(W8A8, W8A8, W4A8), MoEScheme(FLOAT, FLOAT, FLOAT), MoEScheme(W8A8, W8A8, W4A8)]
    experts = [random_expert(scheme, 128, 64, seed=seed) for seed, scheme in enumerate(schemes)]
    layer, x, (ids, weights) = (
        QuantizedExperts.of(*experts),
        random_inputs(9, 128, torch.float32),
        random_routing(9, 3, 2),
    )
    want = mix(x, ids, weights, lambda index, rows: experts[index].forward(rows, Gating()))
    assert relative_error(copy.deepcopy(layer)(x, ids, weights), want) < 1e-3
    assert layer(x[:0], ids[:0], weights[:0]).shape == (0, 128)


@pytest.mark.parametrize("recipe", ["FP8", "NVFP4", "MXFP8"])
def test_eight_bit_floats_survive_pickle(recipe):
    model, x = mixedq.quantize(small_model(), recipe), torch.randn(3, 128)
    assert torch.equal(pickle.loads(pickle.dumps(model))(x), model(x))


def test_a_large_layer_holds_only_its_own_bytes_and_reloads_in_place():
    first, second = (random_weight(W8A8, 2100, 1024, seed=seed) for seed in (0, 1))
    layer, x = QuantizedLinear.of(first), random_inputs(2, 1024, torch.float32)
    (buffer,) = layer.buffers()
    assert buffer.untyped_storage().nbytes() < 1.05 * 2100 * 1024
    layer.load([second])
    assert next(layer.buffers()) is buffer and relative_error(layer(x), second.linear(x)) < 1e-5
