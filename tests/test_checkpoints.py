"""Every exporter's language models, through `mixedq.load`, against the exporter's own outputs."""

import re

import pytest
import torch

import mixedq
from mixedq.backends.kernel import Rounding
from mixedq.layers import QuantizedModule
from tests.exported import EXPORTED, ROOT, fast_kernels, relative_error

# Each float type compiles the fast kernels anew, which is what takes the time.
RUNS = [
    ("reference", "float32"),
    ("reference", "own"),
    ("default", "float32"),
    pytest.param("default", "own", marks=pytest.mark.full),
]


def quantized_modules(model):
    return [module for module in model.modules() if isinstance(module, QuantizedModule)]


def keeps_float(module):
    """Whether a kernel skips the rounding that its scheme asks for."""
    return any(part.kernel.rounding(part.problem) is Rounding.NONE for part in getattr(module, "parts", ()))


def run_layer(model, name, x, float_activations):
    """An expert's projection runs alone on the weights that its stack gives back, with a linear kernel."""
    if expert := re.fullmatch(r"(.*\.experts)\.(\d+\.\w+)_proj", name):
        weight = model.get_submodule(expert[1]).unpack()[expert[2]]
        layer = mixedq.layers.QuantizedLinear.of(weight, dtype=x.dtype)
        layer.float_activations = float_activations
    else:
        layer = model.get_submodule(name)
    return layer(x), keeps_float(layer)


def test_every_checkpoint_has_limits():
    folders = {f"{path.parent.parent.name}/{path.parent.name}" for path in ROOT.glob("*/*/config.json")}
    assert set(EXPORTED) == {name for name in folders if "flux" not in name}


@pytest.mark.parametrize(("kernels", "precision"), RUNS)
@pytest.mark.parametrize("exported", EXPORTED.values(), ids=str)
def test_outputs_meet_the_limits(exported, kernels, precision, monkeypatch):
    if kernels == "reference":
        monkeypatch.setenv("MIXEDQ_DISABLE_KERNELS", fast_kernels())
    dtype, limits = torch.float32, exported.float32_limits
    if precision == "own":
        dtype, limits = exported.dtype, (exported.layer_limit, exported.logits_limit, exported.logits_a16_limit)
    model, expected = mixedq.load(exported.path, device="cpu", dtype=dtype), exported.expected
    used = {row.kernel for row in mixedq.report(model) if row.scheme != "FLOAT"}
    assert used == {"reference"} if kernels == "reference" else used and "reference" not in used

    for suffix, logits_limit in (("", limits[1]), ("_a16", limits[2])):
        for module in quantized_modules(model):
            module.float_activations = bool(suffix)
        if suffix or not (exported.quantizes_cache or any(map(keeps_float, quantized_modules(model)))):
            assert relative_error(model(expected["input_ids"]).logits, expected[f"logits{suffix}"]) < logits_limit
        for layer in exported.layers:
            got, stayed_float = run_layer(model, layer, expected[f"{layer}.input"].to(dtype), bool(suffix))
            want, limit = expected[f"{layer}.output{suffix}"], limits[0]
            if stayed_float and not suffix:
                want = expected[f"{layer}.output_a16"]
                limit = max(limit, relative_error(want, expected[f"{layer}.output"]) / 4)
            assert relative_error(got, want) < limit, layer
