"""Inputs that are already quantized."""

import pytest
import torch

from mixedq import MixedQError
from mixedq.backends.samples import random_weight
from mixedq.layers import QuantizedLinear
from mixedq.schemes import linear_scheme, pack_nibbles, quantize_activations
from tests.exported import relative_error

X = torch.randn(2, 3, 128, generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize("name", ["FP8_STATIC", "W8A8_STATIC", "W8A8_DYNAMIC", "FP8_BLOCK", "NVFP4"])
def test_they_give_the_result_of_the_float_input(name):
    weight = random_weight(linear_scheme(name), 32, 128)
    layer, spec = QuantizedLinear.of(weight), weight.scheme.activation
    codes, scales, _ = quantize_activations(X, spec, weight.input_scale)
    codes, scales = spec.number.encode(codes.flatten(-2)), scales[..., 0]
    if name == "NVFP4":
        codes, scales = pack_nibbles(codes), (scales / weight.input_scale).to(torch.float8_e4m3fn)
    assert relative_error(layer((codes, scales)), weight.linear(X)) < 1e-5
    if name.endswith("STATIC"):
        assert relative_error(layer(codes), weight.linear(X)) < 1e-5
        assert layer.bfloat16()(codes).dtype == torch.bfloat16


def test_scales_that_are_missing_or_do_not_fit():
    layer, codes = QuantizedLinear.of(random_weight(linear_scheme("FP8_DYNAMIC"), 32, 128)), X.to(torch.float8_e4m3fn)
    with pytest.raises(MixedQError, match="no static scale"):
        layer(codes)
    with pytest.raises(MixedQError, match="do not fit"):
        layer((codes, torch.ones(3, 1)))
