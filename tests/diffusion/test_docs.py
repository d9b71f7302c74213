"""The Python examples in the docs, on tiny models in place of the hub's."""

import json

import diffusers
import pytest
import transformers

import mixedq
from tests.diffusion.tiny import example, flux_with_policy, language_model, load, quantized_names


def run(page, **replacements):
    code = example(page, "python")
    for old, new in replacements.items():
        code = code.replace(old, str(new))
    exec(code, names := {})
    return names


@pytest.fixture(autouse=True)
def _unregistered_afterwards(monkeypatch):
    for base in (transformers.PreTrainedModel, diffusers.ModelMixin):
        monkeypatch.setattr(base, "from_pretrained", vars(base)["from_pretrained"])


def test_python(tmp_path):
    language_model(num_hidden_layers=2, tie_word_embeddings=True).save_pretrained(tmp_path)
    names = run("python.md", **{"HuggingFaceTB/SmolLM2-135M-Instruct": tmp_path})
    assert {layer.scheme for layer in mixedq.report(names["model"])} == {"FP8_DYNAMIC", "FLOAT"}
    assert {name.split(".")[2] for name in quantized_names(names["empty"])} == {"1"}


def test_diffusion(pipeline_folder):
    names = run("diffusion.md", **{"black-forest-labs/FLUX.1-schnell": pipeline_folder, "=512": "=8"})
    assert names["image"].size == (8, 8) and names["schedule"] == mixedq.StepSchedule()


def test_the_policy(tmp_path):
    policy = json.loads(example("diffusion.md", "json"))["runtime"]["diffusion_step_policy"]
    assert mixedq.StepSchedule.of(load(flux_with_policy(tmp_path, policy))) == mixedq.StepSchedule(3, 3)
