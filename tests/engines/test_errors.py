"""Bad input stops an engine with the cause and the remedy."""

import pytest
import torch

from tests.engines.harness import distance
from tests.engines.models import IDS, VOCABULARY, tiny
from tests.exported import EXPORTED, edited_copy

LAYER = "model.layers.1"
full = pytest.mark.full


def without(name):
    return lambda tensors: tensors.pop(name)


def adding(name, tensor):
    return lambda tensors: tensors.update({name: tensor})


def spoiling(name):
    return lambda tensors: tensors[name].view(-1)[3:4].fill_(torch.nan)


def fault(edit, *words, marks=full):
    return pytest.param(edit, words, id=" ".join(words), marks=marks)


@pytest.mark.parametrize(
    ("edit", "words"),
    [
        fault(without(f"{LAYER}.input_layernorm.weight"), "1.input_layernorm.weight", "missing", marks=()),
        fault(adding(f"{LAYER}.mlp.bias", torch.ones(4)), "1.mlp.bias", "surplus", marks=()),
        fault(spoiling(f"{LAYER}.mlp.up_proj.weight_scale"), "1.mlp.up_proj", "NaN", marks=()),
        fault(without(f"{LAYER}.mlp.up_proj.weight_scale"), "1.mlp.up_proj", "no tensor weight_scale"),
        fault(without("model.layers.0.self_attn.k_proj.weight"), "0.self_attn.k_proj", "no tensor weight"),
        fault(without("lm_head.weight"), "lm_head.weight", "missing"),
        fault(adding("model.extra.weight", torch.ones(4)), "model.extra.weight", "surplus"),
        fault(adding("model.layers.2.input_layernorm.weight", torch.ones(128)), "layers.2", "surplus"),
        fault(adding("model.norm.weight", torch.ones(64)), "model.norm.weight", "does not fit"),
        fault(adding(f"{LAYER}.mlp.up_proj.weight", torch.ones(192, 128)), "1.mlp.up_proj", "float32 where int8"),
        fault(spoiling("model.norm.weight"), "model.norm.weight", "NaN"),
    ],
)
def test_a_damaged_checkpoint_stops_the_engine(engine, tmp_path, edit, words):
    tiny("qwen3", tmp_path, head_dim=32).export(r"mlp\.\w+_proj").edit(edit)
    error = engine.run(tmp_path).error()
    assert all(word in error for word in (*words, str(tmp_path), "again")), error


@pytest.mark.parametrize(
    ("recipe", "words"),
    [(None, "no recipe is given. Set MIXEDQ_RECIPE"), ("W8A9", "Did you mean W8A8"), ("*.dwn_proj=W8A8", "down_proj?")],
)
def test_a_missing_or_mistyped_recipe_stops_the_engine(engine, tmp_path, recipe, words):
    tiny("qwen3", tmp_path, head_dim=32)
    assert words in engine.run(tmp_path, recipe=recipe).error()


@full
def test_an_unknown_scheme_stops_the_engine(engine, tmp_path):
    change = {f"{LAYER}.mlp.up_proj.weight": "W3A3"}
    edited_copy("modelslim/w8a16", tmp_path, quant_model_description=lambda types: types.update(change))
    error = engine.run(tmp_path).error()
    assert all(word in error for word in (f"{LAYER}.mlp.up_proj", "W3A3", "W8A8_DYNAMIC"))


@full
def test_a_tensor_can_be_excused_from_the_checks(engine, tmp_path):
    model = tiny("qwen3", tmp_path, head_dim=32).export().edit(adding(f"{LAYER}.mlp.bias", torch.ones(4)))
    override = {"quantization_config": {"quant_method": "mixedq", "unchecked": ["*.mlp.bias"]}}
    assert distance(engine.run(tmp_path, ("scores", IDS, VOCABULARY), override=override)[0], model.logits()) < 1e-4


def test_without_the_flag_the_engine_is_as_it_was(engine, tmp_path):
    model = tiny("qwen3", tmp_path, head_dim=32)
    outcome = engine.run(tmp_path, ("scores", IDS, VOCABULARY), recipe="W4A4", quantization=None)
    assert distance(outcome[0], model.logits()) < 1e-4
    assert "mixedq saves" not in outcome.log


@full
def test_without_the_flag_other_methods_keep_their_checkpoints(engine):
    log = engine.run(EXPORTED["modelopt/fp8"].path, quantization=None).log
    assert "modelopt" in log.replace("checkpoints/modelopt", "").lower()
    assert "mixedq saves" not in log and "mixedq.errors" not in log


@full
def test_an_option_that_the_experts_lack_is_refused(engine):
    option = {"vllm": {"moe_backend": "triton"}, "sglang": {"moe_runner_backend": "triton"}}[engine.name]
    assert (
        "backend triton. Start the engine without it"
        in engine.run(EXPORTED["modelslim/moe_w8a8"].path, **option).error()
    )
