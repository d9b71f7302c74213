"""Every exporter's language models, through `mixedq.load`, against the exporter's own outputs."""

import pytest
import torch

import mixedq
from mixedq.layers import QuantizedModule
from tests.exported import EXPORTED, relative_error

MODELS = [exported for name, exported in EXPORTED.items() if name.startswith("modelslim")]


def set_float_activations(model, value):
    for module in model.modules():
        if isinstance(module, QuantizedModule):
            module.float_activations = value


@pytest.mark.parametrize("exported", MODELS, ids=str)
def test_outputs_meet_the_limits(exported):
    model, expected = mixedq.load(exported.path, device="cpu", dtype=torch.float32), exported.expected
    for suffix, limit in (("", exported.logits_limit), ("_a16", exported.logits_a16_limit)):
        set_float_activations(model, bool(suffix))
        if suffix or not exported.quantizes_cache:
            assert relative_error(model(expected["input_ids"]).logits, expected[f"logits{suffix}"]) < limit
        for layer in exported.layers:
            if ".experts." not in layer:
                got = model.get_submodule(layer)(expected[f"{layer}.input"].float())
                assert relative_error(got, expected[f"{layer}.output{suffix}"]) < exported.layer_limit
