"""Compilation, LoRA, dummy loading, reloading, other sources of weights and the KV cache's scales."""

import json
import shutil
from contextlib import closing

import pytest
import torch
from safetensors.torch import save_file

from tests.engines.harness import Engine, distance
from tests.engines.hub import REPO, TOKEN, gated_hub
from tests.engines.models import tiny
from tests.engines.test_models import EXACT, MOE, SCORES, in_table
from tests.exported import EXPORTED, relative_error

NORM = "model.norm.weight"
full = pytest.mark.full


def test_reloading_changes_the_weights_in_place(engine, tmp_path):
    first, second = (tiny("qwen3_moe", tmp_path / str(seed), seed, **MOE).round("W4A16") for seed in (0, 1))
    steps = ("reload", second.path), SCORES, ("update", first.path / "model.safetensors"), SCORES
    outcome = engine.run(first.path, *steps, recipe="W4A16")
    assert distance(outcome[1], second.logits()) < EXACT
    assert distance(outcome[3], first.logits()) < EXACT


@full
def test_a_stray_file_is_ignored_also_by_a_reload(engine, tmp_path):
    exported = EXPORTED["modelslim/mixed_float_sharded"]
    shutil.copytree(exported.path, tmp_path, dirs_exist_ok=True)
    save_file({"model.norm.weight": torch.zeros(128)}, tmp_path / "stale.safetensors")
    scores = ("scores", exported.expected["input_ids"][0].tolist(), 256)
    outcome = engine.run(tmp_path, scores, ("reload", tmp_path), scores)
    assert distance(outcome[0], exported.expected["logits"]) < exported.logits_limit
    assert outcome[2] == outcome[0]


@full
def test_a_model_takes_its_secondary_weights_from_their_own_folder(engine, tmp_path):
    (other := tmp_path / "other").mkdir()
    model = tiny("qwen3", tmp_path / "model", head_dim=32).export()
    model.edit(lambda tensors: save_file({NORM: tensors.pop(NORM)}, other / "model.safetensors"))
    assert distance(engine.run(model.path, SCORES, secondary=other)[0], model.logits()) < EXACT


@full
def test_vllms_token_and_download_folder_reach_every_rank(tmp_path):
    model, downloads = tiny("qwen3", tmp_path / "model", head_dim=32).export(), tmp_path / "downloads"
    with gated_hub(model.path) as address:
        hub = {"HF_ENDPOINT": address, "HF_HOME": str(tmp_path / "home"), "HF_HUB_OFFLINE": "0"}
        with closing(Engine("vllm", tmp_path, **hub)) as engine:
            outcome = engine.run(REPO, SCORES, ("reload", REPO), SCORES, tp=2, hf_token=TOKEN, download_dir=downloads)
    assert distance(outcome[0], model.logits()) < EXACT and distance(outcome[2], model.logits()) < EXACT
    assert [file.is_relative_to(downloads) for file in tmp_path.glob("**/snapshots/*/*.safetensors")] == [True]
    assert TOKEN not in outcome.log


@full
def test_dummy_loading_needs_only_the_config(engine, tmp_path):
    tiny("qwen3_moe", tmp_path, **MOE)
    (tmp_path / "model.safetensors").unlink()
    outcome = engine.run(tmp_path, SCORES, recipe="W4A8", load_format="dummy")
    assert torch.tensor(outcome[0]).isfinite().all()
    assert in_table(outcome, "experts", "W4A8_DYNAMIC") and in_table(outcome, "qkv_proj", "W4A8_DYNAMIC")


@full
def test_real_weights_can_follow_dummy_ones(engine, tmp_path):
    model = tiny("qwen3_moe", tmp_path, **MOE).round("W4A16")
    outcome = engine.run(
        tmp_path, ("update", tmp_path / "model.safetensors"), SCORES, recipe="W4A16", load_format="dummy"
    )
    assert distance(outcome[1], model.logits()) < EXACT


@full
def test_lora_adds_to_quantized_layers_and_outlasts_a_reload(engine, tmp_path):
    model, adapter = tiny("qwen3", tmp_path / "model", head_dim=32).export(), tmp_path / "adapter"
    base, targets, tensors = model.logits(), ["q_proj", "k_proj", "v_proj", "down_proj"], {}
    for name, layer in model.model.named_modules():
        if name.endswith(tuple(targets)):
            a, b = torch.randn(8, layer.in_features) / 10, torch.randn(layer.out_features, 8) / 10
            tensors |= {f"base_model.model.{name}.lora_A.weight": a, f"base_model.model.{name}.lora_B.weight": b}
            layer.weight.data += b @ a
    adapter.mkdir()
    save_file(tensors, adapter / "adapter_model.safetensors")
    settings = {"peft_type": "LORA", "r": 8, "lora_alpha": 8, "target_modules": targets}
    (adapter / "adapter_config.json").write_text(json.dumps(settings))
    steps = SCORES, (*SCORES, True), ("reload", model.path), SCORES
    outcome = engine.run(model.path, *steps, lora=adapter, dtype="float16")
    assert distance(outcome[1], model.logits()) < 0.01 < 0.1 < distance(outcome[1], base)
    assert distance(outcome[0], base) < 0.01 and distance(outcome[3], base) < 0.01


@full
def test_vllm_compiles_each_recipe_on_its_own(engines, tmp_path):
    """The second start finds the first one's graph in the cache, and must not take it."""
    for scheme in ("W4A16", "W8A16"):
        model = tiny("qwen3_moe", tmp_path, num_hidden_layers=1, **MOE).round(scheme)
        outcome = engines("vllm").run(tmp_path, SCORES, recipe=scheme, enforce_eager=False)
        assert distance(outcome[0], model.logits()) < EXACT
        assert "saved AOT compiled function" in outcome.log


@pytest.mark.parametrize("spelling", ["{0}_proj.{0}_scale", "qkv_proj.{0}_scale", "kv_scale"])
@full
def test_fp8_cache_scales_arrive_however_they_are_spelled(engine, tmp_path, spelling):
    want = [[0.25, 0.5], [2.0, 4.0]] if "{" in spelling else [[0.25, 0.25], [2.0, 2.0]]
    scales = {
        f"model.layers.{layer}.self_attn.{spelling.format(role)}": torch.tensor(scale)
        for layer, pair in enumerate(want)
        for role, scale in zip("kv", pair, strict=True)
    }
    tiny("qwen3", tmp_path, head_dim=32).export().edit(lambda tensors: tensors.update(scales))
    assert engine.run(tmp_path, inside=["cache_scales"], kv_cache_dtype="fp8_e4m3", dtype="bfloat16")[0] == want


@full
def test_an_fp8_cache_never_defaults_a_scale_that_other_layers_have(engine, tmp_path):
    scales = {"model.layers.0.self_attn.kv_scale": torch.tensor(0.5)}
    tiny("qwen3", tmp_path, head_dim=32).export().edit(lambda tensors: tensors.update(scales))
    error = engine.run(tmp_path, kv_cache_dtype="fp8_e4m3", dtype="bfloat16").error()
    assert "layers.1.self_attn.attn has no single, positive k_scale" in error


@full
def test_sglang_experts_take_both_of_deepeps_formats(engines, tmp_path):
    model = tiny("qwen3_moe", tmp_path, **MOE).round("W4A16")
    x, ids, weights = torch.randn(3, 128), torch.tensor([[0, 3], [-1, 3], [2, -1]]), torch.rand(3, 2)
    want = model.model.model.layers[0].mlp.experts(x, ids.clamp_min(0), weights * (ids >= 0))
    outcome = engines("sglang").run(
        tmp_path, recipe="W4A16", inside=("deepep", *(t.tolist() for t in (x, ids, weights)))
    )
    assert all(relative_error(torch.tensor(got), want) < EXACT for got in outcome[0])
