"""The exporters' checkpoints on the CUDA kernels, against the exporters' own outputs."""

import json

import pytest
from typer.testing import CliRunner

import mixedq
from mixedq.cli import app
from mixedq.layers import QuantizedModule
from tests.exported import DIFFUSION, EXPORTED, relative_error
from tests.test_checkpoints import run_layer

SPREAD = {
    "modelslim/w8a8_static_fp16_bias": "sm90", "modelslim/flatquant_w4a4": "sm80", "modelslim/moe_w4a8": "sm90",
    "modelopt/fp8": "sm80", "modelopt/nvfp4": "sm90", "modelopt/w4a8_awq": "sm90", "modelopt/mxfp4": "sm100",
    "compressed-tensors/fp8_block": "sm90", "gptq-awq/awq_int4": "sm90",
}  # fmt: skip
WHOLE = [
    "modelslim/moe_w8a8",
    "modelslim/legacy_moe_w4a8_group",
    "modelopt/moe_fp8",
    "modelopt/moe_nvfp4",
    "fp8/moe",
    "modelslim/fused_shards_differ",
]


def load(backend, exported):
    model = mixedq.load(exported.path, device=backend.device, dtype=exported.dtype)
    for row in mixedq.report(model):
        assert row.kernel != "reference" and not any(why.startswith("failed") for why in row.refused.values()), row
    return model


def set_float_activations(model, value):
    for module in model.modules():
        if isinstance(module, QuantizedModule):
            module.float_activations = value


def check_layers(model, exported, suffixes):
    for suffix in suffixes:
        set_float_activations(model, bool(suffix))
        for name in exported.layers:
            x = exported.expected[f"{name}.input"].to(model.device, exported.dtype)
            got, _ = run_layer(model, name, x, bool(suffix))
            assert relative_error(got.cpu(), exported.expected[f"{name}.output{suffix}"]) < exported.layer_limit, name


@pytest.mark.parametrize("name", SPREAD)
def test_recorded_layers(gpu, name):
    check_layers(load(gpu(SPREAD[name]), EXPORTED[name]), EXPORTED[name], [""])


@pytest.mark.full
@pytest.mark.parametrize("name", EXPORTED)
def test_every_checkpoint_s_layers_in_both_modes(gpu, name):
    check_layers(load(gpu("sm90"), EXPORTED[name]), EXPORTED[name], ["", "_a16"])


@pytest.mark.full
@pytest.mark.parametrize("name", WHOLE)
def test_whole_models(gpu, name):
    model, expected = load(gpu("sm90"), EXPORTED[name]), EXPORTED[name].expected
    logits = model(expected["input_ids"].to(model.device)).logits
    assert relative_error(logits.cpu(), expected["logits"]) < EXPORTED[name].logits_limit


@pytest.mark.parametrize("arch", ["sm80", "sm89", "sm90", "sm100"])
def test_inspect_leaves_no_layer_on_the_reference(arch):
    for exported in (*EXPORTED.values(), *DIFFUSION.values()):
        result = CliRunner().invoke(app, ["inspect", str(exported.path), "--target", f"cuda:{arch}", "--json"])
        assert result.exit_code == 0, (exported, result.output)
        kernels = {layer["kernel"] for layer in json.loads(result.stdout)["layers"] if layer["scheme"] != "FLOAT"}
        assert kernels and not kernels & {"reference", "loop"}, exported
