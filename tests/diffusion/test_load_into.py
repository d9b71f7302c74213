"""Streaming a checkpoint into a model that differs from it."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import nn
from torch.nn.functional import linear

import mixedq
from mixedq.layers import QuantizedLinear
from tests.diffusion.tiny import FLUX_FP8
from tests.exported import relative_error

FP8_TYPES = [torch.float8_e4m3fn, torch.float8_e5m2, torch.float8_e4m3fnuz, torch.float8_e5m2fnuz]
X = torch.randn(3, 64, generator=torch.Generator().manual_seed(1))


def tree(layers):
    """Linear layers of 64 inputs on the meta device, from their dotted names and their outputs."""
    root = nn.Module()
    for name, outputs in layers.items():
        parent, (*path, leaf) = root, name.split(".")
        for part in path:
            parent = parent._modules.setdefault(part, nn.Module())
        parent.add_module(leaf, nn.Linear(64, outputs, device="meta"))
    return root


def checkpoint(folder, names, dtype=torch.float8_e4m3fn, scale_shape=()):
    """Write FP8 layers of 32 x 64 as ModelOpt does, and return their float weights and biases."""
    torch.manual_seed(0)
    stored, floats = {}, {}
    for name in names:
        codes, scale, bias = (torch.randn(32, 64) * 20).to(dtype), torch.rand(scale_shape) / 50 + 0.01, torch.randn(32)
        stored |= {f"{name}.weight": codes, f"{name}.weight_scale": scale, f"{name}.bias": bias}
        stored[f"{name}.input_scale"] = torch.tensor(0.01)
        if scale.dim() == 4:
            weight = (codes.float().view(2, 16, 2, 32) * scale).view(32, 64)
        else:
            weight = codes.float() * (scale[:, None] if scale.dim() == 1 else scale)
        floats[name] = weight, bias
    description = json.loads((FLUX_FP8.path / "config.json").read_text())["quantization_config"] | {"ignore": []}
    (folder / "config.json").write_text(json.dumps({"quantization_config": description}))
    save_file(stored, folder / "model.safetensors")
    return floats


FUSED = {
    "attn.to_qkv": ["attn.to_q", "attn.to_k", "attn.to_v"],
    "attn.add_kv_proj": ["attn.add_q_proj", "attn.add_k_proj", "attn.add_v_proj"],
    "attn.to_out": ["attn.to_out.0"],
    "ff.w13": ["ff.w1", "ff.w3"],
    "ff.both": ["ff.left", "ff.right"],
    "renamed": ["original"],
}


@pytest.mark.parametrize("skip", [[], ["*"]], ids=["quantized", "float targets"])
def test_fused_and_renamed_layers(tmp_path, skip):
    floats = checkpoint(tmp_path, [name for parts in FUSED.values() for name in parts])
    model = tree({name: 32 * len(parts) for name, parts in FUSED.items()})
    model.packed_modules_mapping = {"both": ["left", "right"]}
    model.remap_checkpoint_key = lambda key: key.replace("original", "renamed")
    assert mixedq.load_into(model, tmp_path, device="cpu", skip=skip) is model
    x = X if skip else (X / 0.01).to(torch.float8_e4m3fn).float() * 0.01
    for name, parts in FUSED.items():
        layer = model.get_submodule(name)
        assert type(layer) is (nn.Linear if skip else QuantizedLinear)
        assert relative_error(layer(X), torch.cat([linear(x, *floats[part]) for part in parts], -1)) < 1e-5


@pytest.mark.parametrize("scale_first", [False, True])
@pytest.mark.parametrize("shape", [(), (1,), (32,), (32, 1), (2, 1, 2, 1), (32, 64)], ids=str)
@pytest.mark.parametrize("dtype", FP8_TYPES, ids=str)
def test_a_float_parameter_gets_the_dequantized_weight(tmp_path, dtype, shape, scale_first):
    weight, bias = checkpoint(tmp_path, ["own"], dtype, shape)["own"]
    model = nn.ModuleDict({"own": nn.ParameterDict({"weight": weight.to("meta"), "bias": bias.to("meta")})})
    tensors = sorted(load_file(tmp_path / "model.safetensors").items(), reverse=scale_first)
    mixedq.load_into(model, tmp_path, device="cpu", weights=iter(tensors))
    assert torch.equal(model.own.weight, weight) and torch.equal(model.own.bias, bias)
    assert "dequantized" in mixedq.report(model).notes[0]


@pytest.mark.parametrize("skip", [[], ["own"]], ids=["quantized", "float target"])
def test_a_scale_that_never_comes(tmp_path, skip):
    checkpoint(tmp_path, ["own"])
    tensors, model = load_file(tmp_path / "model.safetensors"), tree({"own": 32})
    del tensors["own.weight_scale"]
    with pytest.raises(mixedq.CheckpointError, match=r"own.*weight_scale"):
        mixedq.load_into(model, tmp_path, device="cpu", skip=skip, weights=tensors.items())
    save_file({name: tensor.clone() for name, tensor in tensors.items()}, tmp_path / "model.safetensors")
    with pytest.raises(mixedq.CheckpointError, match=r"own.*weight_scale"):
        mixedq.load_into(model, tmp_path, device="cpu", skip=skip)
    assert type(model.own) is nn.Linear and model.own.weight.is_meta


def test_a_missing_shard_of_a_float_layer(tmp_path):
    checkpoint(tmp_path, ["to_q", "to_k"])
    with pytest.raises(mixedq.CheckpointError, match=r"to_qkv\.weight is missing"):
        mixedq.load_into(tree({"to_qkv": 96}), tmp_path, device="cpu", skip=["to_qkv"])


def test_tied_weights_and_buffers(tmp_path):
    def build():
        model = nn.Sequential(nn.Embedding(9, 64), nn.Linear(64, 64), nn.BatchNorm1d(64), nn.Linear(64, 9, bias=False))
        model[3].weight = model[0].weight
        return model.eval()

    torch.manual_seed(0)
    source, ids = build(), torch.arange(9)
    source[2].running_var.fill_(4)
    save_file({name: t for name, t in source.state_dict().items() if name != "3.weight"}, tmp_path / "w.safetensors")
    with torch.device("meta"):
        model = build()
    mixedq.load_into(model, tmp_path, "1=W8A16", "cpu")
    assert model[3].weight is model[0].weight and 0 < relative_error(model(ids), source(ids)) < 0.01


def test_a_buffer_that_nothing_can_fill(tmp_path):
    checkpoint(tmp_path, ["own"])
    model = tree({"own": 32})
    model.register_buffer("table", torch.empty(3, device="meta"), persistent=False)
    with pytest.raises(mixedq.MixedQError, match="buffer table"):
        mixedq.load_into(model, tmp_path, device="cpu")
