"""What is saved, held against the exporters' own files and stock Transformers."""

import json

import pytest
import torch
from safetensors.torch import load_file

import mixedq
from mixedq.errors import MixedQError
from mixedq.quantizer import export
from mixedq.quantizer.source import Projection
from tests.exported import ROOT, relative_error
from tests.quantizer import tiny

pytestmark = pytest.mark.usefixtures("no_kernels")
MIX = "W4A16,*.down_proj=W8A8,*.1.self_attn=FLOAT,lm_head=W8A16"


def tensors(folder):
    return {name: tensor for file in folder.glob("*.safetensors") for name, tensor in load_file(file).items()}


def layout(folder):
    return {name: (tensor.dtype, tensor.shape) for name, tensor in tensors(folder).items()}


def float_twin(exported, folder):
    """A float model of the exported one's config, with experts stored one by one as the exporter had them."""
    import transformers

    config = transformers.AutoConfig.from_pretrained(exported)
    vars(config).pop("quantization_config", None)
    torch.manual_seed(0)
    transformers.AutoModelForCausalLM.from_config(config, dtype=config.dtype).save_pretrained(folder)
    tiny.tokenizer().save_pretrained(folder)
    return folder


@pytest.mark.parametrize(
    ("name", "recipe"),
    [("modelslim/w8a8_static_bf16", "W8A8_STATIC"), ("modelslim/w8a8_static_fp16_bias", "W8A8_STATIC"),
     ("modelslim/w8a8_dynamic_bias", "W8A8"), ("modelslim/w8a16", "W8A16"), ("modelslim/mxfp8", "MXFP8"),
     ("modelslim/w4a4_dynamic", "W4A4:plain"), ("modelslim/mxfp4", "MXFP4,layers.1=W4A8_MXFP"),
     ("modelslim/moe_w4a8", "W8A8,*.experts=W4A8"),
     ("modelopt/fp8", "FP8_STATIC,*.1.mlp.down_proj=FLOAT"),
     ("modelopt/fp8_pc_pt", "FP8"), ("modelopt/fp8_block", "W8A16_FP8:g128"),
     ("modelopt/nvfp4", "NVFP4"), ("modelopt/mxfp8", "MXFP8"), ("modelopt/mxfp4", "MXFP4"),
     ("modelopt/int8_sq", "W8A8"), ("modelopt/int4_awq", "W4A16:g128"), ("modelopt/w4a8_awq", "W4A8"),
     ("modelopt/moe_fp8", "FP8_STATIC"), ("modelopt/moe_nvfp4", "NVFP4"),
     ("modelopt/mixed", "NVFP4,*.self_attn=FP8_STATIC,*.1.self_attn.o_proj=FLOAT,*.1.mlp.down_proj=W4A16_NVFP4"),
     ("compressed-tensors/w4a16", "W4A16:g128:plain"), ("compressed-tensors/w8a8_int", "W8A8:plain"),
     ("compressed-tensors/fp8_block", "FP8_BLOCK"), ("compressed-tensors/nvfp4", "NVFP4")],
)  # fmt: skip
def test_names_types_and_shapes_are_the_exporters(tmp_path, name, recipe):
    model, out = float_twin(ROOT / name, tmp_path / "model"), tmp_path / "out"
    tiny.quantize(model, out, recipe, format=name.partition("/")[0], tokens=256)
    # Our smoothing is all folded, so there is no pre_quant_scale.
    assert layout(out) == {key: value for key, value in layout(ROOT / name).items() if "pre_quant_scale" not in key}
    if name.startswith("modelslim"):
        ours, theirs = (json.loads((each / "quant_model_description.json").read_text()) for each in (out, ROOT / name))
        assert ours | {"model_quant_type": ""} == theirs | {"model_quant_type": ""}
    elif name.startswith("modelopt"):
        ours, theirs = (json.loads((each / "hf_quant_config.json").read_text()) for each in (out, ROOT / name))
        for fields in (ours["quantization"], theirs["quantization"]):
            fields["exclude_modules"].sort()
            fields.pop("pre_quant_scale", None)
        assert ours == theirs


@pytest.mark.parametrize(
    ("format", "recipe"),
    [*(("compressed-tensors", recipe) for recipe in
       ("W4A4", "W4A8:g48", "W8A16", "W8A8_STATIC", "FP8_BLOCK", "NVFP4", "MXFP4", "MXFP8", "W4A8_NVFP4_FP8", MIX)),
     *(("modelslim", recipe) for recipe in
       ("W8A8_STATIC", "W4A16", "W4A16:channel", "W4A8", "W4A4", "W4A4:plain", "FP8", "MXFP4", "W4A8_MXFP", MIX)),
     *(("modelopt", recipe) for recipe in ("FP8_STATIC", "W8A8", "W4A16", "W4A8", "NVFP4", "MXFP4", "MXFP8", MIX))],
)  # fmt: skip
def test_every_layer_is_read_back_as_it_was_fitted(source, tmp_path, monkeypatch, format, recipe):
    fitted, settle = {}, Projection.settle
    monkeypatch.setattr(
        Projection, "settle", lambda self, w: (settle(self, w), fitted.update({self.name: self.result}))
    )
    tiny.quantize(source("qwen2", num_hidden_layers=2), tmp_path / "out", recipe, format=format, tokens=256)
    model, generator = mixedq.load(tmp_path / "out", device="cpu", dtype="float32"), torch.Generator().manual_seed(0)
    assert len(fitted) >= 11
    for name, weight in fitted.items():
        x = torch.randn(8, weight.shape[1], generator=generator)
        assert relative_error(model.get_submodule(name)(x), weight.linear(x)) < 2e-4, name  # a bias is rounded


def test_the_npu_terms_follow_their_formulas(source, tmp_path):
    tiny.quantize(source("qwen2"), tmp_path / "out", "W8A8_STATIC,*.mlp=W4A8", format="modelslim", tokens=256)
    stored, model = tensors(tmp_path / "out"), mixedq.load(tmp_path / "out", device="cpu", dtype="float32")
    q = {name.rpartition(".")[2]: tensor for name, tensor in stored.items() if "0.self_attn.q_proj" in name}
    x = torch.randn(8, 128, generator=torch.Generator().manual_seed(0))
    codes = (x / q["input_scale"] + q["input_offset"]).round().clamp(-128, 127)
    expected = (codes @ q["weight"].float().T + q["quant_bias"]) * q["deq_scale"]
    assert relative_error(model.model.layers[0].self_attn.q_proj(x), expected) < 1e-3
    sums = model.model.layers[0].mlp.down_proj.weight.clone().view(128, 16, -1).sum(-1)
    assert relative_error(stored["model.layers.0.mlp.down_proj.scale_bias"], 8 * sums) < 1e-5


@pytest.mark.parametrize(
    ("kind", "recipe"),
    [*(("qwen2", recipe) for recipe in
       ("W4A16", "W8A16", "W8A8", "W4A8", "W4A4", "W8A8_STATIC", "FP8", "FP8_STATIC", MIX)),
     ("llama", "W4A16"), ("gemma2", "W4A16"), ("phi3", "W4A16"), ("granitemoe", "W4A16,*.experts=FLOAT"),
     ("granitemoeshared", "W4A16,*.experts=FLOAT")],
)  # fmt: skip
def test_portable_output_has_the_same_logits_in_stock_transformers(source, tmp_path, kind, recipe):
    said = tiny.quantize(source(kind), tmp_path / "out", recipe, portable=True, tokens=256)
    assert "also runs in stock Transformers" in said
    assert relative_error(tiny.logits(tiny.stock(tmp_path / "out")), tiny.logits(tmp_path / "out")) < 1e-5


@pytest.mark.parametrize(
    ("kind", "recipe", "bits"),
    [("mixtral", "W4A16", None), ("qwen2_moe", "W8A16,*.experts=W4A16", None), ("mixtral", "W8A16_FP8", None),
     ("qwen2_moe", None, 6)],
)  # fmt: skip
def test_portable_experts(tmp_path, kind, recipe, bits):
    model = tiny.build(tmp_path / "model", kind, num_experts_per_tok=4)  # no expert can drop out by a rounding
    tiny.quantize(model, tmp_path / "out", recipe, bits=bits, portable=True, tokens=256)
    # Transformers expands experts in bfloat16.
    assert relative_error(tiny.logits(tiny.stock(tmp_path / "out")), tiny.logits(tmp_path / "out")) < 6e-3


@pytest.mark.parametrize(
    ("kind", "recipe", "format"),
    [("llama", "W4A16", None), ("llama", "W8A8", None), ("llama", "FP8,*.0.mlp.down_proj=W8A8", None),
     ("mixtral", "*.experts=W4A16", None), ("granitemoe", "W4A16:plain", None), ("gpt2", "W8A16:plain", None),
     ("mixtral", "W4A16:plain,*.1.*.experts=W4A16:g32:plain", None), ("mixtral", "MXFP4", None),
     ("llama", "FP8", "modelopt"), ("llama", "W8A8", "modelslim")],
)  # fmt: skip
def test_what_transformers_would_get_wrong_does_not_load_there(source, tmp_path, kind, recipe, format):
    said = tiny.quantize(source(kind), tmp_path / "out", recipe, False, format=format or "compressed-tensors")
    assert "also runs in stock Transformers" not in said
    with pytest.raises((ValueError, OSError), match=r"mixedq|no file named"):
        tiny.stock(tmp_path / "out")


@pytest.mark.parametrize(
    ("kind", "recipe"),
    [("llama", "W8A8"), ("qwen2", "W4A4"), ("llama", MIX), ("llama", "MXFP4"), ("llama", "FP8_BLOCK"),
     ("gpt2", "W4A16"), ("granitemoe", "W4A8"), ("mixtral", "W4A16,*.experts.1=FLOAT"), ("gpt_oss", "W8A16"),
     ("mixtral", "*.q_proj=W8A8")],
)  # fmt: skip
def test_save_pretrained_keeps_the_logits(source, tmp_path, kind, recipe):
    model = mixedq.quantize(tiny.stock(source(kind)), recipe)
    tiny.tokenizer().save_pretrained(tmp_path)
    (tmp_path / "quantization_results.json").write_text("{}")
    model.save_pretrained(tmp_path)
    assert relative_error(tiny.logits(tmp_path), tiny.logits(model)) < 1e-6
    assert {"tokenizer.json", "quantization_results.json"} < {file.name for file in tmp_path.iterdir()}
    with pytest.raises(MixedQError, match="already holds a model"):
        model.save_pretrained(tmp_path)


@pytest.mark.parametrize("name", ["modelopt/nvfp4", "modelslim/w8a8_static_fp16_bias", "gptq-awq/awq_int4", "fp8/moe"])
def test_save_pretrained_converts_a_vendors_checkpoint(tmp_path, name):
    model = mixedq.load(ROOT / name, device="cpu", dtype="float32")
    model.save_pretrained(tmp_path / "out")
    x = torch.randn(8, model.config.hidden_size, generator=torch.Generator().manual_seed(0))
    before, after = (
        each.model.layers[0].self_attn.q_proj for each in (model, mixedq.load(tmp_path / "out", dtype="float32"))
    )
    assert relative_error(after(x), before(x)) < 1e-6


def test_save_pretrained_into_a_folder_needs_nothing_beside_it(source, tmp_path):
    """The folder may be a mounted volume, or its parent another user's."""
    (out := tmp_path / "out").mkdir()
    before = tmp_path.stat().st_mtime_ns
    mixedq.load(source(), "W8A16").save_pretrained(out)
    assert tmp_path.stat().st_mtime_ns == before
    assert {file.name for file in out.iterdir()} == {"config.json", "generation_config.json", "model.safetensors"}


def test_save_pretrained_refuses_what_it_would_lose(tmp_path):
    for name in ("modelopt/int8_sq", "modelslim/anti_outlier_norm_bias"):
        with pytest.raises(MixedQError, match="cannot be saved"):
            mixedq.load(ROOT / name).save_pretrained(tmp_path / "out")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("format", ["compressed-tensors", "modelslim", "modelopt"])
def test_shards(source, tmp_path, monkeypatch, format):
    tiny.quantize(source(), tmp_path / "whole", "W8A16:plain", False, format=format)
    monkeypatch.setattr(export, "SHARD_BYTES", 100_000)
    tiny.quantize(source(), tmp_path / "shards", "W8A16:plain", False, format=format)
    assert len(list((tmp_path / "shards").glob("*.safetensors"))) > 2
    assert torch.equal(tiny.logits(tmp_path / "shards"), tiny.logits(tmp_path / "whole"))
