"""Compiled rounding against the schemes' own."""

import pytest
import torch

from mixedq.backends import backend_for
from mixedq.backends.cpu.rounding import takes
from mixedq.recipe import parse_scheme
from mixedq.schemes import fit_rotation, quantize_weight
from tests.exported import relative_error


@pytest.mark.parametrize(
    ("name", "inputs", "dtype", "compiled"),
    [
        ("W8A8", 576, torch.bfloat16, True),
        ("W8A8", 1040, torch.float32, True),
        ("W4A8", 576, torch.bfloat16, True),
        ("W4A16:g48:plain", 240, torch.float16, True),
        ("W4A4:channel", 576, torch.bfloat16, True),
        ("W4A8", 200, torch.bfloat16, False),
        ("W8A8", 576, torch.float64, False),
    ],
)
def test_it_gives_the_same_weights_but_for_rare_ties(name, inputs, dtype, compiled):
    matrix = torch.randn(inputs, 500, generator=torch.Generator().manual_seed(0)).pow(3).to(dtype).T
    matrix[0], matrix[1, :192] = 0, 0
    scheme, bias = parse_scheme(name), matrix[:, 0]
    assert takes(matrix, fit_rotation(scheme, inputs)) == compiled
    got, want = backend_for("cpu").quantize(matrix, scheme, bias), quantize_weight(matrix, scheme, bias)
    assert got.scheme == want.scheme and torch.equal(got.bias, want.bias) and got.scales.dtype == want.scales.dtype
    assert (got.codes != want.codes).float().mean() < 1e-4
    assert relative_error(got.scales, want.scales) < 1e-3
    assert not got.dequantize()[0].any()


@pytest.mark.parametrize("name", ["W8A8", "W4A8"])
def test_nan_stays_in_its_row(name):
    matrix = torch.ones(2, 128, dtype=torch.bfloat16)
    matrix[1, 70] = torch.nan
    rows = backend_for("cpu").quantize(matrix, parse_scheme(name)).dequantize().sum(1)
    assert rows.isnan().tolist() == [False, True]
