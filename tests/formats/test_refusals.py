"""Nothing that is wrong with a checkpoint gets past `mixedq.load`, and the message names it."""

import json
import os
import shutil

import pytest
import torch

import mixedq
from mixedq import CheckpointError, MixedQConfig
from mixedq.formats.folder import LARGEST_JSON
from tests.exported import EXPORTED, ROOT, edited_copy, relative_error

pytestmark = pytest.mark.usefixtures("reference_kernel")

UP, EXPERT = "model.layers.0.mlp.up_proj", "model.layers.0.mlp.experts.2.up_proj"
SHARDED = "modelslim/mixed_float_sharded"
INDEX = "quant_model_weights.safetensors.index.json"


def without(name):
    return lambda tensors: tensors.pop(name)


def changed(name, change):
    return lambda tensors: tensors.update({name: change(tensors.get(name))})


def poisoned(value):
    def poison(tensor):
        values = tensor.float()
        values.view(-1)[-1] = value
        return values.to(tensor.dtype)

    return poison


def as_float(tensors):
    tensors[f"{UP}.weight"] = tensors[f"{UP}.weight"].bfloat16()


def drop_layer(layer):
    return lambda tensors: [tensors.pop(name) for name in list(tensors) if name.startswith(f"{layer}.")]


NAN = float("nan")
# What is wrong: the checkpoint, the damage, and what the message must name
IN_HEADERS = {
    "missing scale": ("modelslim/w8a16", without(f"{UP}.weight_scale"), (UP, "weight_scale")),
    "missing block scale": ("fp8/dense_ragged", without(f"{UP}.weight_scale_inv"), (UP, "weight_scale_inv")),
    "missing global scale": ("modelopt/moe_nvfp4", without(f"{EXPERT}.weight_scale_2"), (EXPERT, "weight_scale_2")),
    "missing input scale": ("compressed-tensors/fp8_static", without(f"{UP}.input_scale"), (UP, "input_scale")),
    "missing zero points": ("gptq-awq/awq_int4", without(f"{UP}.qzeros"), (UP, "qzeros")),
    "missing layer": ("modelopt/fp8", drop_layer(UP), (UP,)),
    "missing expert": ("fp8/moe", drop_layer(EXPERT), (EXPERT,)),
    "missing norm": ("modelopt/fp8", without("model.norm.weight"), ("model.norm.weight",)),
    "missing bias": ("modelopt/fp8", without("model.layers.0.self_attn.q_proj.bias"), ("q_proj", "bias")),
    "missing rotation": (
        "modelslim/quarot_online",
        without("model.layers.0.self_attn.o_proj.heads_rotation"),
        ("o_proj", "heads_rotation"),
    ),
    "surplus scale": (
        "modelopt/fp8",
        changed(f"{UP}.weight_scale_3", lambda _: torch.ones(())),
        (UP, "weight_scale_3"),
    ),
    "surplus bias": ("modelopt/fp8", changed(f"{UP}.bias", lambda _: torch.ones(256)), (UP, "bias")),
    "surplus layer": (
        "modelopt/fp8",
        changed("model.extra.weight", lambda _: torch.ones(4, 4)),
        ("model.extra.weight",),
    ),
    "float for fp8": ("modelopt/fp8", as_float, (UP, "FP8", "bfloat16")),
    "float for int8": ("modelslim/w8a16", as_float, (UP, "W8A16", "bfloat16")),
    "fp8 for float": (
        "modelopt/fp8",
        changed("lm_head.weight", lambda t: t.to(torch.float8_e4m3fn)),
        ("lm_head", "float8_e4m3fn"),
    ),
    "short scale": (
        "modelopt/nvfp4",
        changed(f"{UP}.weight_scale", lambda t: t[1:].clone()),
        (UP, "weight_scale", "255"),
    ),
    "short norm": ("modelopt/fp8", changed("model.norm.weight", lambda t: t[1:].clone()), ("model.norm.weight", "127")),
}
IN_VALUES = {
    "zero global scale": (
        "modelopt/moe_nvfp4",
        changed(f"{EXPERT}.weight_scale_2", torch.zeros_like),
        (EXPERT, "weight_scale_2"),
    ),
    "NaN global scale": (
        "modelopt/moe_nvfp4",
        changed(f"{EXPERT}.weight_scale_2", poisoned(NAN)),
        (EXPERT, "weight_scale_2"),
    ),
    "zero input scale": (
        "modelslim/w8a8_static_bf16",
        changed(f"{UP}.input_scale", torch.zeros_like),
        (UP, "input_scale"),
    ),
    "infinite scale": ("gptq-awq/gptq_int8", changed(f"{UP}.scales", poisoned(float("inf"))), (UP, "scales")),
    "NaN code": ("modelopt/fp8", changed(f"{UP}.weight", poisoned(NAN)), (UP, "NaN")),
    "NaN exponent": ("modelopt/mxfp4", changed(f"{UP}.weight_scale", poisoned(255)), (UP, "weight_scale")),
    "NaN norm": ("modelopt/fp8", changed("model.norm.weight", poisoned(NAN)), ("model.norm.weight", "NaN")),
    "NaN cache scale": (
        "modelopt/fp8_kv",
        changed("model.layers.0.self_attn.k_proj.k_scale", poisoned(NAN)),
        ("k_scale",),
    ),
    "code out of range": ("modelslim/w4a4_dynamic", changed(f"{UP}.weight", poisoned(8)), (UP, "4-bit")),
}


def refusal(folder):
    with pytest.raises(CheckpointError) as caught:
        mixedq.load(folder, device="cpu")
    return str(caught.value)


@pytest.mark.parametrize("case", IN_HEADERS | IN_VALUES)
def test_a_bad_tensor_stops_the_load(tmp_path, case):
    name, damage, named = (IN_HEADERS | IN_VALUES)[case]
    message = refusal(edited_copy(name, tmp_path, damage))
    assert all(word in message for word in (*named, str(tmp_path))), message
    assert any(remedy in message.lower() for remedy in ("export", "restore")), message


@pytest.mark.parametrize("kind", ["W3A7", "W8A8_SVD_DYNAMIC", "W4A4_MXFP4_DUALSCALE", "W8A8SC"])
def test_an_unknown_scheme_is_named_with_its_layer(tmp_path, kind):
    edit = {"quant_model_description": lambda types: types.update({f"{UP}.weight": kind})}
    message = refusal(edited_copy("modelslim/w8a16", tmp_path, **edit))
    assert kind in message and UP in message and "W8A8_DYNAMIC" in message


@pytest.mark.parametrize(
    ("name", "file"), [("modelslim/w8a16", "quant_model_description"), ("gptq-awq/gptq_int4", "config")]
)
def test_quantized_tensors_without_their_description(tmp_path, name, file):
    edit = (lambda config: config.pop("quantization_config")) if file == "config" else dict.clear
    assert "Restore the checkpoint's quantization description" in refusal(edited_copy(name, tmp_path, **{file: edit}))


def test_a_recipe_does_not_hide_a_surplus_tensor(tmp_path):
    edited_copy("modelopt/fp8", tmp_path, changed("lm_head.twist", lambda _: torch.ones(4)))
    with pytest.raises(CheckpointError, match=r"lm_head.*surplus tensor twist"):
        mixedq.load(tmp_path, "lm_head=W8A16")


def test_a_rotation_that_the_description_lost_is_not_dropped(tmp_path):
    edit = {"config": lambda config: config["quantization_config"].pop("transform_config")}
    assert "v_input" in refusal(edited_copy("compressed-tensors/w4a16_hadamard", tmp_path / "a", **edit))
    edit = {"quant_model_description": lambda description: description.pop("metadata")}
    assert "rotation" in refusal(edited_copy("modelslim/quarot_online", tmp_path / "b", **edit))


def rename_shard(folder, shard, new):
    (folder / INDEX).write_text((folder / INDEX).read_text().replace(shard.name, new))


def list_more(folder, shard):
    index = json.loads((folder / INDEX).read_text())
    index["weight_map"][f"{UP}.weight_scale_inv"] = shard.name
    (folder / INDEX).write_text(json.dumps(index))


POINTER = "version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 1\n"
DAMAGED_FILES = {
    r"00002-of-00003\S* is cut short: it has": lambda folder, shard: os.truncate(shard, shard.stat().st_size - 1),
    r"00002-of-00003\S* is cut short: it ends": lambda folder, shard: os.truncate(shard, 100),
    r"00002-of-00003\S* is cut short": lambda folder, shard: os.truncate(shard, 0),
    r"00002-of-00003\S* is a Git LFS pointer": lambda folder, shard: shard.write_text(POINTER),
    r"00002-of-00003\S* is not a safetensors": lambda folder, shard: shard.write_text("<html>Not found</html>"),
    r"00002-of-00003\S*, which is missing": lambda folder, shard: shard.unlink(),
    r"\.\./a, which is outside": lambda folder, shard: rename_shard(folder, shard, "../a"),
    r"/a, which is outside": lambda folder, shard: rename_shard(folder, shard, f"{folder.parent}/a"),
    r"lists \S*weight_scale_inv, but \S* lacks it": list_more,
    r"index.json has no weight_map": lambda folder, shard: (folder / INDEX).write_text("{}"),
    r"index.json is a Git LFS pointer": lambda folder, shard: (folder / INDEX).write_text(POINTER),
    r"config.json is not valid JSON": lambda folder, shard: (folder / "config.json").write_text('{"a": 1,}'),
    r"config.json must hold a JSON object": lambda folder, shard: (folder / "config.json").write_text("[]"),
    r"description.json is not valid JSON": lambda folder, shard: os.truncate(
        folder / "quant_model_description.json", 99
    ),
    r"description.json is past the limit of 256 MiB": (
        lambda folder, shard: os.truncate(folder / "quant_model_description.json", LARGEST_JSON + 1)
    ),
}


def damaged(folder, damage):
    damage(edited_copy(SHARDED, folder), next(folder.glob("*00002-of*")))
    return folder


@pytest.mark.parametrize("message", DAMAGED_FILES)
def test_a_damaged_file_is_named(tmp_path, message):
    with pytest.raises(CheckpointError, match=message):
        mixedq.load(damaged(tmp_path / "model", DAMAGED_FILES[message]))


def test_pickled_weights_are_never_opened(tmp_path):
    shutil.copy(ROOT / "modelopt/fp8/config.json", tmp_path)
    (tmp_path / "pytorch_model.bin").write_bytes(b"not a pickle")
    assert "never opens" in refusal(tmp_path)


def assert_loads_as(folder, name):
    exported, model = EXPORTED[name], mixedq.load(folder, device="cpu", dtype=torch.float32)
    logits = model(exported.expected["input_ids"]).logits
    assert relative_error(logits, exported.expected["logits"]) < exported.float32_limits[1]


def test_the_hub_caches_symlinks_are_fine(tmp_path):
    blobs, snapshot = edited_copy(SHARDED, tmp_path / "blobs"), tmp_path / "snapshots" / "abc"
    snapshot.mkdir(parents=True)
    for number, file in enumerate(list(blobs.iterdir())):
        (snapshot / file.name).symlink_to(f"../../blobs/{number}")
        file.rename(blobs / str(number))
    assert_loads_as(snapshot, SHARDED)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
@pytest.mark.parametrize("name", [SHARDED, "modelopt/mixed"])
def test_json_saved_on_windows(tmp_path, name, encoding):
    for file in edited_copy(name, tmp_path).glob("*.json"):
        file.write_text(json.dumps(json.loads(file.read_text()), indent=2), encoding=encoding, newline="\r\n")
    assert_loads_as(tmp_path, name)


def test_text_from_a_file_cannot_drive_the_terminal(tmp_path):
    edit = {"config": lambda config: config["quantization_config"].update(quant_method="\x1b[2J")}
    with pytest.raises(CheckpointError) as caught:
        MixedQConfig.from_pretrained(edited_copy("fp8/moe", tmp_path, **edit))
    assert "\x1b" not in str(caught.value)
