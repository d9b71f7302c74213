"""What both plugins share, without an engine."""

import logging
import pickle
from types import SimpleNamespace

import pytest
import torch

from mixedq import CheckpointError, MixedQConfig, MixedQError, RecipeError
from mixedq.engines.serving import hook, take_over
from mixedq.engines.serving.checks import Setting
from mixedq.engines.serving.rows import Rows
from mixedq.engines.serving.session import Session, current
from mixedq.layers import QuantizedLinear
from mixedq.layouts import LinearLayout
from mixedq.loader import Loader, pick_rows
from tests.exported import EXPORTED, relative_error


def session(name, **fields):
    fields = {"version": "0.36.1"} | fields
    setting = Setting("vLLM", tested=("0.36",), logger=logging.getLogger("engine"), dtype=torch.float32, **fields)
    return Session(pickle.loads(pickle.dumps(MixedQConfig.from_pretrained(EXPORTED[name].path))), setting)


def test_a_release_outside_the_tested_range_is_named(caplog):
    session("modelslim/w8a16")
    assert not caplog.text
    session("modelslim/w8a16", version="0.41.0")
    assert "tested with vLLM 0.36, not 0.41.0" in caplog.text


def test_a_hook_that_no_longer_fits_is_an_error():
    with pytest.raises(MixedQError, match="pickle has no initialize_model"):
        hook(pickle, "initialize_model", print)
    with pytest.raises(MixedQError, match="where mixedq cannot load it"):
        current()


def test_a_rotated_checkpoint_refuses_a_draft_that_reads_its_hidden_states():
    session("modelslim/w8a16", feeds_draft=True)
    with pytest.raises(MixedQError, match="rotated by QuaRot"):
        session("modelslim/quarot_online", feeds_draft=True)


def test_a_recipe_file_travels_as_its_rules(tmp_path, monkeypatch):
    (tmp_path / "recipe.txt").write_bytes(b"\xef\xbb\xbfW4A8\r\n*.down_proj=W8A8\r\n")
    monkeypatch.setenv("MIXEDQ_RECIPE", str(tmp_path / "recipe.txt"))
    config = SimpleNamespace(quantization_config={"quant_method": "fp8"})
    take_over(None, config)
    assert config.quantization_config == {"quant_method": "fp8"}
    take_over("mixedq", config)
    assert config.quantization_config == {"quant_method": "mixedq", "recipe": "W4A8,*.down_proj=W8A8"}


@pytest.mark.parametrize("settings", [{"recipie": "W8A8"}, {"recipe": 8}, {"unchecked": "*.bias"}])
def test_a_mistyped_override_is_refused(settings):
    with pytest.raises(RecipeError):
        take_over(None, SimpleNamespace(quantization_config={"quant_method": "mixedq", **settings}))


def test_rows_follow_a_model_that_permutes_them():
    """As GPT-NeoX's loader turns [head, qkv, size] into [qkv, head, size]."""

    def regroup(tensor):
        return tensor.unflatten(0, (2, 4, -1)).transpose(0, 1).flatten(0, 2)

    exported, name = EXPORTED["modelslim/w8a16"], "model.layers.0.self_attn.q_proj"
    checkpoint = MixedQConfig.from_pretrained(exported.path).checkpoint
    weight = checkpoint.decode(
        name, {part: t for part, n in checkpoint.layers[name].items() for _, t in checkpoint.read([n])}
    )
    rows = Rows({name: (128, 128)}, first=1000, held=128)
    rows.recorder(None)(None, regroup(next(rows.stand_ins())[1]))
    got = QuantizedLinear.of(*pick_rows([weight], rows.result())).weight
    assert relative_error(got, regroup(weight.to_float()[0])) < 1e-6


@pytest.mark.parametrize("change", [torch.t, lambda t: t * 0.5, lambda t: t[:, :4], lambda t: t * 2])
def test_any_other_change_that_a_model_makes_is_refused(change):
    rows = Rows({"h.0.c_proj": (8, 8)}, first=1, held=8)
    rows.recorder(None)(None, change(next(rows.stand_ins())[1]))
    with pytest.raises(CheckpointError, match=r"\*\.c_proj=FLOAT"):
        rows.result()


def test_an_update_cannot_stop_within_a_fused_layer():
    config = MixedQConfig.from_pretrained(EXPORTED["modelslim/w8a16"].path)
    loader = Loader(config, torch.float32, "cpu")
    loader.linear("model.layers.0.self_attn.qkv_proj", LinearLayout(256, 128))
    list(loader.feed(config.checkpoint.read(config.checkpoint.layers["model.layers.0.self_attn.q_proj"].values())))
    with pytest.raises(CheckpointError, match=r"only a part of model\.layers\.0\.self_attn\.q_proj"):
        loader.require_whole()
    loader.restart()
    loader.require_whole()
