"""Real architectures' quirks, in both engines, against Transformers on the same weights."""

import re

import pytest
import torch
import transformers

from tests.engines.harness import distance
from tests.engines.models import DEEPSEEK, IDS, PROJECTIONS, SIZES, VOCABULARY, saved, tiny
from tests.exported import relative_error

SCORES = ("scores", IDS, VOCABULARY)
EXACT = 1e-4  # float32 throughout, and activations are not rounded
MOE = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 192, "head_dim": 32}
full = pytest.mark.full


def deepseek(path):
    """Its MTP layer is a copy of the last decoder layer."""

    def add_mtp(tensors):
        tensors |= {n.replace("layers.1.", "layers.2."): t.clone() for n, t in tensors.items() if "layers.1." in n}
        tensors |= {f"model.layers.2.{norm}.weight": torch.ones(128) for norm in ("enorm", "hnorm", "shared_head.norm")}
        tensors["model.layers.2.eh_proj.weight"] = torch.randn(128, 256)
        tensors["model.layers.2.shared_head.head.weight"] = tensors["lm_head.weight"].clone()
        tensors["model.layers.2.embed_tokens.weight"] = tensors["model.embed_tokens.weight"].clone()

    return tiny("deepseek_v3", path, num_nextn_predict_layers=1, **DEEPSEEK).edit(add_mtp).export()


def in_table(outcome, layer, scheme):
    return re.search(rf"{re.escape(layer)} +\d+ +{scheme} ", outcome.log)


@pytest.mark.parametrize("tp", [1, 2])
def test_a_recipe_quantizes_a_float_model_and_its_tied_head(engine, tmp_path, tp):
    model = tiny("llama", tmp_path, tie_word_embeddings=True, attention_bias=True)
    floats = model.logits()
    model.round("W4A16").round("W8A16", "lm_head")
    outcome = engine.run(tmp_path, SCORES, recipe="W4A16,lm_head=W8A16", tp=tp)
    assert distance(outcome[0], model.logits()) < EXACT < 0.01 < distance(outcome[0], floats)
    assert in_table(outcome, "qkv_proj", "W4A16") and in_table(outcome, "lm_head", "W8A16")
    assert re.search(r"mixedq saves [\d.]+ \wiB of", outcome.log)


def test_a_recipe_in_the_override_converts_a_quantized_checkpoint(engine, tmp_path):
    model = tiny("qwen3", tmp_path, head_dim=32).export().round("W4A16", "down_proj")
    override = {"quantization_config": {"quant_method": "mixedq", "recipe": "*.down_proj=W4A16"}}
    outcome = engine.run(tmp_path, SCORES, recipe="FP8", override=override)
    assert distance(outcome[0], model.logits()) < EXACT
    assert "converted from W8A16" in outcome.log


@pytest.mark.parametrize("tp", [1, pytest.param(2, marks=full)])
def test_float_layers_keep_their_own_biases_and_gain_modelslims(engine, tmp_path, tp):
    model = tiny("qwen3", tmp_path, head_dim=32, attention_bias=True).export(r"1\.mlp\.\w+_proj")
    added = {}
    for name, layer in model.model.model.layers[0].mlp.named_modules(prefix="model.layers.0.mlp"):
        if name.endswith("_proj"):
            layer.bias = added[f"{name}.bias"] = torch.nn.Parameter(torch.randn(layer.out_features))
    outcome = engine.run(model.edit(lambda tensors: tensors.update(added)).path, SCORES, tp=tp)
    assert distance(outcome[0], model.logits()) < EXACT
    assert in_table(outcome, "gate_up_proj", "FLOAT") and not in_table(outcome, "qkv_proj", "FLOAT")


@pytest.mark.parametrize("parallel", [{}, {"tp": 2}, {"tp": 2, "ep": True}, {"pp": 2}], ids=str)
@full
def test_moe_gives_the_same_on_any_number_of_ranks(engine, tmp_path, parallel):
    model = tiny("qwen3_moe", tmp_path, **MOE).round("W4A16")
    outcome = engine.run(tmp_path, SCORES, recipe="W4A16", **parallel)
    assert distance(outcome[0], model.logits()) < EXACT
    assert in_table(outcome, "experts", "W4A16")


@pytest.mark.parametrize("parallel", [{}, pytest.param({"tp": 2, "ep": True}, marks=full)], ids=str)
def test_deepseek_v3_with_mla_shared_experts_and_an_mtp_layer(engine, tmp_path, parallel):
    model = deepseek(tmp_path)
    outcome = engine.run(tmp_path, SCORES, ("decoded", IDS, VOCABULARY), **parallel)
    assert distance(outcome[0], model.logits()) < EXACT
    token, scores = outcome[1]  # decoding takes MLA's other path
    assert distance(scores, model.logits([*IDS, token])[-1]) < EXACT
    assert in_table(outcome, "mlp.experts", "W8A16") and in_table(outcome, "shared_experts.down_proj", "W8A16")


@pytest.mark.parametrize("tp", [1, 2])
@full
def test_phi3_is_stored_fused(engine, tmp_path, tp):
    model = tiny("phi3", tmp_path, num_key_value_heads=2).export(f"{PROJECTIONS}|lm_head")
    outcome = engine.run(tmp_path, SCORES, tp=tp)
    assert distance(outcome[0], model.logits()) < EXACT
    assert in_table(outcome, "qkv_proj", "W8A16") and in_table(outcome, "lm_head", "W8A16")


@pytest.mark.parametrize(
    ("kind", "fields"),
    [
        ("granitemoe", {"num_local_experts": 4, "num_experts_per_tok": 2, "tie_word_embeddings": True}),
        ("mixtral", {"num_local_experts": 4, "num_experts_per_tok": 2, "head_dim": 32}),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
@full
def test_other_ways_to_store_experts(engine, tmp_path, kind, fields):
    model = tiny(kind, tmp_path, **fields).round("W4A16")
    outcome = engine.run(tmp_path, SCORES, recipe="W4A16")
    assert distance(outcome[0], model.logits()) < EXACT
    assert in_table(outcome, "experts", "W4A16")


@full
def test_the_mtp_draft_is_loaded_quantized(engine, tmp_path):
    model, x = deepseek(tmp_path), torch.randn(1, 128)
    (got,) = engine.run(tmp_path, inside=("draft_layer", x.tolist()))[0]
    want = model.model.model.layers[1].mlp.experts(x, torch.tensor([[0, 3]]), torch.tensor([[0.5, 0.25]]))
    assert relative_error(torch.tensor(got), want) < EXACT


@pytest.fixture
def vision_language(tmp_path):
    rope = {"rope_type": "default", "rope_theta": 10000.0, "mrope_section": [4, 6, 6]}
    vision = {"depth": 2, "hidden_size": 128, "intermediate_size": 192, "num_heads": 4, "out_hidden_size": 128}
    vision |= {"patch_size": 2, "window_size": 8, "fullatt_block_indexes": [1], "initializer_range": 0.08}
    tokens = {f"{name}_token_id": 245 + n for n, name in enumerate(("image", "video", "vision_start", "vision_end"))}
    config = transformers.Qwen2_5_VLConfig(
        text_config=SIZES | {"rope_parameters": rope}, vision_config=vision, **tokens
    )
    return saved(transformers.AutoModelForImageTextToText, config, tmp_path).export()


@full
def test_a_vision_tower_is_quantized_under_the_engines_names(engine, vision_language):
    pixels, grid = torch.randn(16, 24), [[1, 4, 4]]
    option = {"language_model_only": True} if engine.name == "vllm" else {}
    outcome = engine.run(vision_language.path, inside=("vision_features", pixels.tolist(), grid), **option)
    want = vision_language.model.model.visual(pixels, torch.tensor(grid)).pooler_output
    assert relative_error(torch.tensor(outcome[0]), want) < EXACT
    assert re.search(r"blocks\.\*\.attn\.qkv(_proj)? +2 +W8A16", outcome.log) and "dequantized" not in outcome.log


@full
def test_a_vision_language_model_answers_text(engine, vision_language):
    option = {"vllm": {"language_model_only": True}, "sglang": {"enable_multimodal": False}}[engine.name]
    outcome = engine.run(vision_language.path, SCORES, **option)
    assert distance(outcome[0], vision_language.logits()) < EXACT
    assert in_table(outcome, "self_attn.qkv_proj", "W8A16")
