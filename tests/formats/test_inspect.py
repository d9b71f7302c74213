"""`mixedq inspect` says what loading would do, without loading."""

import json
import re
import shutil
import subprocess
import sys

import pytest
import torch
from typer.testing import CliRunner

import mixedq
from mixedq.cli import app
from mixedq.formats import checkpoint
from tests.exported import DIFFUSION, EXPORTED, ROOT, edited_copy
from tests.formats.building import write
from tests.formats.test_models import tiny
from tests.formats.test_refusals import DAMAGED_FILES, IN_HEADERS, damaged


def run(folder, *options):
    return CliRunner().invoke(app, ["inspect", str(folder), *options], catch_exceptions=False)


def inspect(folder, *options, target="cpu"):
    result = run(folder, "--json", "--target", target, *options)
    found = json.loads(result.stdout)
    assert result.exit_code == (1 if found["problems"] else 0)
    return found | {"layers": {layer["name"]: layer for layer in found["layers"]}}


def assert_plans_the_load(folder, recipe=None):
    found, model = inspect(folder, *(["--recipe", recipe] if recipe else [])), mixedq.load(folder, recipe, "cpu")
    assert found["problems"] == []
    planned, loaded = found["layers"].values(), [row for row in mixedq.report(model) if row.scheme != "FLOAT"]
    for row in loaded:
        name = row.name.replace("block_sparse_moe", "mlp")
        parts = [
            layer for layer in planned if f"{layer['name']}.".replace("block_sparse_moe", "mlp").startswith(f"{name}.")
        ]
        assert {(layer["scheme"], layer["kernel"]) for layer in parts} == {(row.scheme, row.kernel)}, name
    quantized = sum(layer["bytes"] for layer in planned if layer["scheme"] != "FLOAT")
    return quantized / sum(row.bytes for row in loaded)


@pytest.mark.parametrize("exported", EXPORTED.values(), ids=str)
def test_the_plan_is_what_loading_does(exported, reference_kernel):
    # Headers do not show ModelSlim's zero points, and static scales, biases and transforms are not counted.
    assert 0.9 < assert_plans_the_load(exported.path) <= 1


@pytest.mark.parametrize(("kind", "fields"), [("granitemoe", {}), ("mixtral", {}), ("gpt_oss", {"head_dim": 32})])
def test_the_plan_for_a_recipe(tmp_path, kind, fields, reference_kernel):
    tiny(kind, intermediate_size=96, num_local_experts=4, tie_word_embeddings=True, **fields).save_pretrained(tmp_path)
    assert 0.85 < assert_plans_the_load(tmp_path, "W4A8,lm_head=W8A16") <= 1


def test_the_plan_for_weights_stored_transposed(tmp_path, reference_kernel):
    tiny("gpt2").save_pretrained(tmp_path)
    assert assert_plans_the_load(tmp_path, "W8A8") == 1


def test_a_router_may_hold_more_than_its_matrix(tmp_path, reference_kernel):
    sizes = {"moe_intermediate_size": 32, "n_routed_experts": 4, "first_k_dense_replace": 0, "n_group": 1}
    tiny("glm4_moe", topk_group=1, **sizes).save_pretrained(tmp_path)
    assert assert_plans_the_load(tmp_path, "W8A8") == 1


def test_the_plan_names_the_kernel_that_runs():
    assert_plans_the_load(ROOT / "modelopt/moe_nvfp4")
    assert "reference" not in {layer["kernel"] for layer in inspect(ROOT / "modelopt/moe_nvfp4")["layers"].values()}


@pytest.mark.parametrize("target", ["cpu", "cuda:sm80", "cuda:sm90", "ascend:a2"])
@pytest.mark.parametrize("name", ["modelopt/moe_fp8", "modelopt/nvfp4", "modelslim/moe_w4a8"])
def test_any_checkpoint_has_a_plan_on_any_target_and_no_weight_is_read(name, target, monkeypatch):
    monkeypatch.setattr(checkpoint, "read_tensor", None)
    found = inspect(ROOT / name, target=target)
    assert found["problems"] == []
    assert found["format"] == name.partition("/")[0]
    assert {layer["kernel"] for layer in found["layers"].values() if layer["scheme"] != "FLOAT"} - {"float"}


@pytest.mark.parametrize("case", IN_HEADERS)
def test_what_would_stop_a_load_is_a_problem(tmp_path, case):
    name, damage, named = IN_HEADERS[case]
    problems = "\n".join(inspect(edited_copy(name, tmp_path, damage))["problems"])
    assert all(word in problems for word in named), problems


@pytest.mark.parametrize("message", DAMAGED_FILES)
def test_a_damaged_file_is_a_problem(tmp_path, message):
    assert re.search(message, "\n".join(inspect(damaged(tmp_path / "model", DAMAGED_FILES[message]))["problems"]))


def test_every_problem_is_listed_and_like_ones_fold(tmp_path):
    names = [f"model.layers.{n}.mlp.up_proj.input_scale" for n in (0, 1)] + [
        "model.layers.0.self_attn.q_proj.weight_scale"
    ]
    edited_copy("modelopt/nvfp4", tmp_path, lambda tensors: [tensors.pop(name) for name in names])
    assert len(inspect(tmp_path)["problems"]) == 3
    lines = [line for line in run(tmp_path).stdout.splitlines() if line.startswith("problem:")]
    assert len(lines) == 2 and lines[0].endswith("(and 1 like it)")


def test_bytes_are_those_of_one_rank():
    whole, half = (inspect(ROOT / "modelopt/moe_nvfp4", "--tp", ranks)["layers"] for ranks in "12")
    layer = "model.layers.0.mlp.experts.0"
    assert whole[f"{layer}.up_proj"]["bytes"] == 2 * half[f"{layer}.up_proj"]["bytes"] == 128 * (64 + 8 + 4)
    assert half[f"{layer}.down_proj"]["bytes"] == 128 * (32 + 4 + 4)
    assert whole["model.layers.0.mlp.gate"] == half["model.layers.0.mlp.gate"]
    assert "3 ranks" in inspect(ROOT / "modelopt/moe_nvfp4", "--tp", "3")["problems"][0]


def test_a_gathering_layer_is_noted():
    layers = inspect(ROOT / "modelslim/quarot_online", "--tp", "2")["layers"]
    assert any("gathered" in note for note in layers["model.layers.0.self_attn.o_proj"]["notes"])


@pytest.mark.parametrize(
    "name", ["modelopt/moe_nvfp4", "modelopt/mixed", "fp8/moe", "compressed-tensors/fp8_dynamic", "modelslim/moe_w4a8"]
)
def test_json_files_alone_give_the_same_schemes(tmp_path, name):
    shutil.copytree(ROOT / name, tmp_path, dirs_exist_ok=True, ignore=shutil.ignore_patterns("*.safetensors"))
    alone, whole = inspect(tmp_path), inspect(ROOT / name)
    assert alone["problems"] == [] and "no weights were checked" in " ".join(alone["notes"])
    quantized = [
        {n: row["scheme"] for n, row in found["layers"].items() if row["scheme"] != "FLOAT"} for found in (alone, whole)
    ]
    assert quantized[0] == quantized[1]


def test_exclusions_match_although_transformers_would_save_other_names(tmp_path):
    text = {"model_type": "deepseek_v3", "num_hidden_layers": 2, "first_k_dense_replace": 1, "n_routed_experts": 8}
    description = {"quant_algo": "NVFP4", "ignore": ["language_model.model.layers.1.self_attn*", "vision_tower*"]}
    write(tmp_path, config={"model_type": "kimi_k25", "text_config": text, "quantization_config": description})
    layers = inspect(tmp_path)["layers"]
    assert [row["scheme"] for name, row in layers.items() if name.endswith("o_proj") and "language" in name] == [
        "NVFP4",
        "FLOAT",
    ]


def test_an_unknown_model_gets_its_descriptions_rules(tmp_path):
    description = {"quant_method": "fp8", "weight_block_size": [128, 128], "modules_to_not_convert": ["gate"]}
    layers = inspect(write(tmp_path, config={"model_type": "novel", "quantization_config": description}))["layers"]
    assert {name: (row["scheme"], row["bytes"]) for name, row in layers.items()} == {
        "*": ("FP8_BLOCK", None),
        "gate": ("FLOAT", None),
    }


def test_a_table_of_22000_layers_fits_a_screen(tmp_path):
    table = {
        f"model.layers.{n}.block_sparse_moe.experts.{e}.w{w}": {"quant_algo": "NVFP4" if n > 2 else "MXFP8"}
        for n in range(60) for e in range(128) for w in (1, 2, 3)
    }  # fmt: skip
    write(tmp_path, hf_quant_config={"quantization": {"quant_algo": "MIXED_PRECISION", "quantized_layers": table}})
    text = run(tmp_path, "--target", "cpu").stdout
    assert len(text.splitlines()) < 24
    assert re.search(r"model\.layers\.\{3-59\}\.block_sparse_moe\.experts\.\{0-127\}\.w2 +7296 +NVFP4", text)


def test_a_pipeline_shows_its_denoiser(tmp_path):
    shutil.copytree(
        DIFFUSION["modelopt/flux_fp8"].path, write(tmp_path, model_index={"transformer": []}) / "transformer"
    )
    layers = inspect(tmp_path)["layers"]
    assert [layers[name]["scheme"] for name in ("proj_out", "single_transformer_blocks.0.proj_out")] == [
        "FLOAT",
        "FP8_STATIC",
    ]


def test_names_from_a_file_stay_text(tmp_path):
    text = run(write(tmp_path, {"[red]\x1b[2J.weight": torch.ones(2, 2)}, config={})).stdout
    assert "[red]\\x1b[2J" in text


def test_bad_usage_exits_with_2_and_no_traceback(tmp_path):
    result = subprocess.run([sys.executable, "-m", "mixedq", "inspect", tmp_path], capture_output=True, text=True)
    assert result.returncode == 2
    assert result.stderr == f"mixedq: {tmp_path} holds no model: it has neither config.json nor weights.\n"
