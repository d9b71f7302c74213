"""diffusers models and pipelines through `mixedq.load` and `mixedq.quantize`."""

import json
import shutil

import diffusers
import pytest
import torch
from safetensors.torch import load_file, save_file

import mixedq
from tests.diffusion.tiny import FLUX_FP8, draw, flux_inputs, flux_pipeline, load, quantized_names
from tests.exported import DIFFUSION, edited_copy, relative_error


@pytest.mark.parametrize("exported", DIFFUSION.values(), ids=str)
def test_flux_gives_the_exporters_samples(exported):
    model, inputs, expected = load(exported.path), flux_inputs(exported), exported.expected
    _, native_limit, float_limit = exported.float32_limits
    assert isinstance(model, diffusers.FluxTransformer2DModel) and not model.training
    for index, name, limit in ((0, "sample_a16", float_limit), (4, "sample", native_limit)):
        with mixedq.StepSchedule().step(index, 10):
            assert relative_error(model(**inputs).sample, expected[name]) < limit
    assert relative_error(model(**inputs).sample, expected["sample"]) < native_limit


@pytest.mark.parametrize("exported", DIFFUSION.values(), ids=str)
def test_flux_in_bfloat16(exported):
    model = mixedq.load(exported.path, device="cpu", dtype="bfloat16")
    inputs = {name: tensor.bfloat16() for name, tensor in flux_inputs(exported).items()}
    assert model.dtype == torch.bfloat16
    assert relative_error(model(**inputs).sample, exported.expected["sample"]) < exported.logits_limit


def test_a_recipe_covers_denoiser_and_text_encoders(pipeline_folder):
    pipeline = load(pipeline_folder, "W8A8,text_encoder_2=W8A16")
    schemes = {
        name: {layer.scheme for layer in mixedq.report(getattr(pipeline, name))} - {"FLOAT"}
        for name in ("transformer", "text_encoder", "text_encoder_2", "vae")
    }
    assert schemes == {
        "transformer": {"W8A8_DYNAMIC"}, "text_encoder": {"W8A8_DYNAMIC"}, "text_encoder_2": {"W8A16"}, "vae": set(),
    }  # fmt: skip
    assert 0 < relative_error(draw(pipeline, 2, output_type="pt"), draw(flux_pipeline(), 2, output_type="pt")) < 0.02


def test_a_recipe_leaves_the_layers_float_that_the_exporter_does(pipeline_folder):
    assert quantized_names(load(pipeline_folder, "FP8", subfolder="transformer")) == quantized_names(
        load(FLUX_FP8.path)
    )
    named = load(pipeline_folder, "FLOAT,time_text_embed=FP8,x_embedder=FP8", subfolder="transformer")
    assert {name.partition(".")[0] for name in quantized_names(named)} == {"time_text_embed", "x_embedder"}


def test_quantizing_a_pipeline_equals_loading_it_by_the_recipe(pipeline_folder):
    recipe = "W4A8,vae=W8A16"
    loaded, quantized = load(pipeline_folder, recipe), mixedq.quantize(flux_pipeline(), recipe)
    assert quantized_names(loaded.vae) == quantized_names(quantized.vae) != set()
    assert torch.equal(draw(loaded, 2, output_type="pt"), draw(quantized, 2, output_type="pt"))


def test_saving_a_pipeline(pipeline_folder, tmp_path):
    pipeline = load(pipeline_folder, "W8A8")
    pipeline.save_pretrained(tmp_path)
    assert torch.equal(draw(load(tmp_path), 2), draw(pipeline, 2))


def test_a_float_pipeline_is_diffusers_own(pipeline_folder):
    assert torch.equal(draw(load(pipeline_folder), 2), draw(diffusers.FluxPipeline.from_pretrained(pipeline_folder), 2))


def test_a_mistyped_component_is_refused(pipeline_folder):
    with pytest.raises(mixedq.RecipeError, match="text_encoder_3"):
        load(pipeline_folder, "W8A8,text_encoder_3=FLOAT")


def test_pickled_components_are_not_opened(pipeline_folder, tmp_path):
    shutil.copytree(pipeline_folder, tmp_path, dirs_exist_ok=True)
    file = tmp_path / "vae" / "diffusion_pytorch_model.safetensors"
    torch.save(load_file(file), file.with_suffix(".bin"))
    file.unlink()
    with pytest.raises(mixedq.CheckpointError, match="safetensors"):
        load(tmp_path, "W8A8")


def test_a_vae_with_old_attention_names(pipeline_folder, tmp_path):
    shutil.copytree(pipeline_folder / "vae", tmp_path, dirs_exist_ok=True)
    file = tmp_path / "diffusion_pytorch_model.safetensors"
    old = {
        name.replace("to_q", "query").replace("to_out.0", "proj_attn"): t.clone() for name, t in load_file(file).items()
    }
    save_file(old, file)
    image, model = torch.randn(1, 3, 8, 8), load(tmp_path, "W8A16")
    assert "decoder.mid_block.attentions.0.to_q" in quantized_names(model)
    assert relative_error(model(image).sample, diffusers.AutoencoderKL.from_pretrained(tmp_path)(image).sample) < 0.01


def test_modules_that_a_model_keeps_in_float32(tmp_path):
    torch.manual_seed(0)
    shape = {"num_attention_heads": 2, "attention_head_dim": 32, "text_dim": 32, "freq_dim": 32, "ffn_dim": 64}
    diffusers.WanTransformer3DModel(**shape, in_channels=4, out_channels=4, num_layers=1).save_pretrained(tmp_path)
    plain = diffusers.WanTransformer3DModel.from_pretrained(tmp_path, dtype=torch.bfloat16)
    model = mixedq.load(tmp_path, "W8A16", "cpu", "bfloat16")
    assert all(tensor.dtype == plain.get_parameter(name).dtype for name, tensor in model.named_parameters())
    inputs = torch.randn(1, 4, 1, 4, 4).bfloat16(), torch.tensor([500]), torch.randn(1, 3, 32).bfloat16()
    assert relative_error(model(*inputs).sample, plain(*inputs).sample) < 0.02


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        ({"tensors": lambda stored: stored.pop("x_embedder.bias")}, "x_embedder.bias is missing"),
        ({"tensors": lambda stored: stored.update({"extra.weight": torch.ones(3)})}, "extra.weight is surplus"),
        ({"config": lambda config: config.update(in_channels=8)}, "where the model has"),
        ({"config": lambda config: config.update(_class_name="FluxPipeline")}, "no model class 'FluxPipeline'"),
    ],
)
def test_a_checkpoint_that_does_not_fit(tmp_path, edit, message):
    with pytest.raises(mixedq.CheckpointError, match=message):
        load(edited_copy("modelopt/flux_fp8", tmp_path, **edit))


def test_a_pipelines_own_code_does_not_run_unasked(pipeline_folder, tmp_path):
    shutil.copytree(pipeline_folder, tmp_path, dirs_exist_ok=True)
    index = json.loads((tmp_path / "model_index.json").read_text())
    (tmp_path / "model_index.json").write_text(json.dumps(index | {"_class_name": ["own", "Own"]}))
    (tmp_path / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    with pytest.raises(mixedq.CheckpointError, match="trust_remote_code"):
        load(tmp_path)
    assert not (tmp_path / "ran").exists()
