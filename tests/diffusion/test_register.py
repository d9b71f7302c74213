"""The libraries' own `from_pretrained`, after `mixedq.register()`."""

import shutil

import diffusers
import pytest
import torch
import transformers
from transformers import AutoModel, AutoModelForCausalLM

import mixedq
from tests.diffusion.tiny import FLUX_FP8, draw, flux_inputs, flux_with_policy, language_model, quantized_names, watch
from tests.exported import DIFFUSION, EXPORTED, edited_copy, relative_error

FP8 = EXPORTED["modelopt/fp8"]


@pytest.fixture(autouse=True)
def _registered(monkeypatch):
    for base in (transformers.PreTrainedModel, diffusers.ModelMixin):
        monkeypatch.setattr(base, "from_pretrained", vars(base)["from_pretrained"])  # to be put back
    mixedq.register()
    mixedq.register()


@pytest.mark.parametrize(
    "name",
    ["modelopt/fp8", "modelopt/moe_fp8", "modelslim/w8a16", "compressed-tensors/fp8_static", "gptq-awq/awq_int4"],
)
def test_transformers(name):
    exported = EXPORTED[name]
    model = AutoModelForCausalLM.from_pretrained(exported.path, dtype=torch.float32)
    logits = model(exported.expected["input_ids"]).logits
    assert quantized_names(model) and relative_error(logits, exported.expected["logits"]) < exported.float32_limits[1]


def test_the_callers_class_and_options():
    options = {"attn_implementation": "eager", "output_hidden_states": True, "local_files_only": True}
    for model in (
        AutoModel.from_pretrained(FP8.path, device_map="auto", **options),
        transformers.Qwen2Model.from_pretrained(FP8.path, device_map={"": "cpu"}, **options),
    ):
        assert type(model) is transformers.Qwen2Model and model.dtype == torch.bfloat16 and quantized_names(model)
        assert model.config._attn_implementation == "eager" and model(FP8.expected["input_ids"]).hidden_states


@pytest.mark.parametrize("exported", DIFFUSION.values(), ids=str)
def test_diffusers(exported):
    for kind in (diffusers.FluxTransformer2DModel, diffusers.AutoModel):
        model = kind.from_pretrained(str(exported.path.parent), subfolder=exported.path.name)
        sample = model(**flux_inputs(exported)).sample
        assert relative_error(sample, exported.expected["sample"]) < exported.float32_limits[1]


def test_a_pipeline_follows_its_stored_policy(pipeline_folder, tmp_path):
    shutil.copytree(pipeline_folder, tmp_path, dirs_exist_ok=True)
    flux_with_policy(tmp_path / "transformer")
    pipeline = diffusers.DiffusionPipeline.from_pretrained(tmp_path)
    modes = watch(pipeline.transformer.transformer_blocks[0].attn.to_q)
    draw(pipeline, 4)
    assert modes == [True, True, False, True]


def test_float_models_are_quantized_only_by_a_recipe(pipeline_folder, tmp_path):
    language_model().save_pretrained(tmp_path)
    for kind, path in ((AutoModelForCausalLM, tmp_path), (diffusers.AutoModel, f"{pipeline_folder}/transformer")):
        plain = kind.from_pretrained(path)
        assert not quantized_names(plain) and all(parameter.requires_grad for parameter in plain.parameters())
        model = kind.from_pretrained(path, quantization_config={"quant_method": "mixedq", "recipe": "W8A8"})
        assert quantized_names(model) == quantized_names(mixedq.quantize(plain, "W8A8"))


def test_other_methods_stay_with_the_library(tmp_path):
    edited_copy("modelopt/flux_fp8", tmp_path, config=lambda c: c.update(quantization_config={"quant_method": "other"}))
    with pytest.raises(ValueError, match="Unknown quantization type"):
        diffusers.FluxTransformer2DModel.from_pretrained(tmp_path)


@pytest.mark.parametrize(
    ("options", "message"), [({"device_map": {"a": 0, "b": 1}}, "one device"), ({"variant": "fp16"}, "variant")]
)
def test_what_cannot_be_honoured(options, message):
    with pytest.raises(mixedq.MixedQError, match=message):
        diffusers.FluxTransformer2DModel.from_pretrained(FLUX_FP8.path, **options)
