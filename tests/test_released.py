"""What released versions saved still opens. Each folder of tests/released was written by that version, outputs too."""

from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import mixedq
from tests.exported import relative_error

IDS = torch.arange(12)[None]
releases = pytest.mark.parametrize(
    "folder", sorted(Path(__file__).with_name("released").iterdir()), ids=lambda p: p.name
)


@releases
def test_a_saved_model_and_its_state_dict(folder):
    model, want = mixedq.load(folder / "model", dtype=torch.float32), load_file(folder / "outputs.safetensors")
    assert relative_error(model(IDS).logits, want["logits"]) < 1e-5
    for parameter in model.parameters():
        parameter.data.zero_()
    model.load_state_dict(torch.load(folder / "pickled.pt", weights_only=False)["state"])
    assert relative_error(model(IDS).logits, want["logits"]) < 1e-5


@releases
def test_pickled_layers(folder):
    saved, want = torch.load(folder / "pickled.pt", weights_only=False), load_file(folder / "outputs.safetensors")
    assert relative_error(saved["layers"](IDS), want["layers"]) < 1e-5
    assert relative_error(saved["experts"](want["layers"][0], IDS.T % 2, torch.ones(12, 1)), want["experts"]) < 1e-5


@releases
@torch.no_grad()
def test_a_pickled_cache_goes_on(folder):
    """The file holds the attributes of a cache's layer after eleven tokens."""
    model, want = mixedq.load(folder / "model", dtype=torch.float32), load_file(folder / "outputs.safetensors")
    cache = model(IDS[:, :1]).cache
    vars(cache.layers[0]).update(torch.load(folder / "cache_layer.pt", weights_only=False))
    assert relative_error(model(IDS[:, 11:], cache=cache).logits, want["logits"][:, 11:]) < 1e-5
