"""vLLM-Omni's real wheel on the CPU. One process, or one for each rank, runs all the cases."""

import json
import re
import shutil
from ast import literal_eval

import pytest
import torch
from safetensors.torch import save_file
from torch import nn

import mixedq
from tests.diffusion.ranks import ROOT, run_ranks
from tests.diffusion.tiny import FLUX_FP8, example, flux_inputs, flux_pipeline, flux_with_policy
from tests.exported import DIFFUSION, relative_error

PYTHON, OVERLAY = ROOT / ".venvs/vllm/bin/python", ROOT / ".venvs/omni"


def tree():
    torch.manual_seed(0)
    return nn.Sequential(*(nn.Linear(64, 64) for _ in range(6)))


@pytest.fixture(scope="module", params=[1, pytest.param(2, marks=pytest.mark.full)], ids="{} ranks".format)
def results(request, pipeline_folder, tmp_path_factory):
    folder = tmp_path_factory.mktemp("omni")

    def case(name, quantization, fill=None, exported=FLUX_FP8, **more):
        shutil.copytree(pipeline_folder, folder / name)
        if fill:
            shutil.rmtree(folder / name / "transformer")
            fill(folder / name / "transformer")
        save_file(flux_inputs(exported), inputs := folder / f"{name}.safetensors")
        return "serve", {"model": str(folder / name), "quantization": quantization, "inputs": str(inputs), **more}

    scheduled = {"method": "mixedq", "step_schedule": {"first_steps": 1, "last_steps": 2}}
    cases = {
        name: case(e.path.name, scheduled, lambda to, e=e: shutil.copytree(e.path, to), e, steps=5)
        for name, e in DIFFUSION.items()
    }
    quantized = mixedq.quantize(flux_pipeline().transformer, "W8A16:plain")
    cases |= {
        "policy": case("policy", "mixedq", flux_with_policy, steps=4),
        "recipe": case("recipe", {"method": "mixedq", "recipe": "W8A16"}),
        "docs": case("docs", literal_eval(re.search("settings = (.*)", example("diffusion.md", "py"))[1]), steps=7),
        "saved": case("saved", {"default": {"method": "mixedq"}, "vae": None}, quantized.save_pretrained),
        "no recipe": case("plain", "mixedq"),
        "unknown key": case("unknown", {"method": "mixedq", "recipes": "FP8"}),
        "nothing to switch": case("nothing", scheduled | {"recipe": "W8A16"}),
        "split": ("split", {"model": str(folder / "recipe"), "recipe": "W8A16"}),
    }
    (folder / "recipe/tree").mkdir()
    save_file(tree().state_dict(), folder / "recipe/tree/model.safetensors")
    (folder / "cases.json").write_text(json.dumps(cases))
    command = [PYTHON, ROOT / "tests/diffusion/omni_driver.py", folder]
    run_ranks(lambda rank: command, request.param, folder, PYTHONPATH=str(OVERLAY), VLLM_NO_USAGE_STATS="1")
    return torch.load(folder / "results0.pt")


def sound(result):
    assert "error" not in result, result["trace"]
    return result


@pytest.mark.parametrize("name", DIFFUSION)
def test_flux_gives_the_exporters_samples_by_the_step(results, name):
    result, exported = sound(results[name]), DIFFUSION[name]
    assert relative_error(result["middle"], exported.expected["sample"]) < exported.float32_limits[1]
    assert relative_error(result["first"], exported.expected["sample_a16"]) < exported.float32_limits[2]


def test_the_pipelines_own_loop_drives_the_schedule(results):
    for name, steps in (("modelopt/flux_fp8", "FnnFF"), ("policy", "FFnF"), ("docs", "FFFnFFF")):
        guided = [step == "F" for step in steps for _ in range(2)]
        assert sound(results[name])["modes"] == [*guided, False]


def test_a_recipe_reaches_the_layers_that_the_model_offers(results):
    result = sound(results["recipe"])
    quantized = {name.removesuffix(".mixedq") for name, scheme in result["schemes"].items() if scheme == "W8A16"}
    assert quantized == {f"single_transformer_blocks.0.{name}" for name in ("attn.to_qkv", "proj_mlp", "proj_out")}
    assert 0 < relative_error(result["middle"], flux_pipeline().transformer(**flux_inputs()).sample) < 0.01


def test_a_format_that_the_engine_cannot_read(results):
    want = mixedq.quantize(flux_pipeline().transformer, "W8A16:plain")(**flux_inputs()).sample
    assert relative_error(sound(results["saved"])["middle"], want) < 1e-5


def test_a_module_tree_gets_the_engines_layers(results):
    result, (column, row) = sound(results["split"]), ("ColumnParallelLinear", "RowParallelLinear")
    assert result["classes"] == [column, row, column, row, "ReplicatedLinear", row]
    want = mixedq.quantize(tree(), "W8A16")(torch.linspace(-1, 1, 128).view(2, 64))
    assert relative_error(result["output"], want) < 1e-5 and relative_error(*result["held"]) < 1e-5


@pytest.mark.parametrize(
    ("name", "message"),
    [("no recipe", "Set MIXEDQ_RECIPE"), ("unknown key", "no setting 'recipes'"), ("nothing to switch",) * 2],
)
def test_mistakes(results, name, message):
    assert message in results[name]["error"]
