"""One resolver for all names, and what descriptions say by them."""

import pickle

import pytest
import torch

from mixedq import CheckpointError, MixedQConfig
from mixedq.errors import ForeignFormatError
from mixedq.formats import detect_format
from mixedq.formats.folder import Folder
from mixedq.names import Patterns, Resolver
from tests.exported import EXPORTED
from tests.formats.building import fp8, integers, read, scales, under, write

ATTENTION = "model.layers.1.self_attn"


@pytest.mark.parametrize(
    ("pattern", "name", "matches"),
    [
        ("model.layers.1.mlp.gate", "model.layers.1.mlp.gate", True),
        ("model.layers.1.mlp.gate", "model.layers.1.mlp.gate_proj", False),
        ("model.layers.1", "model.layers.1.mlp.up_proj", True),
        ("model.layers.1", "model.layers.10.mlp.up_proj", False),
        ("model.layers.1.*", "model.layers.10.mlp.up_proj", False),
        ("model.layers.61*", "model.layers.61.eh_proj", True),
        ("model.layers.*.self_attn", "model.layers.3.self_attn.q_proj", True),
        ("*.mlp.shared_expert.*", "model.layers.3.mlp.shared_expert.up_proj", True),
        ("*.mlp.shared_expert.*", "model.layers.3.mlp.shared_expert_gate", False),
        ("proj_out", "single_transformer_blocks.0.proj_out", False),
        ("model.language_model.layers.0.mlp", "language_model.model.layers.0.mlp.up_proj", True),
        ("language_model.model.layers.0.self_attn*", "model.language_model.layers.0.self_attn.q_proj", True),
        ("model.*", "lm_head", False),
        ("re:.*self_attn.*", f"{ATTENTION}.q_proj", True),
        ("re:self_attn", f"{ATTENTION}.q_proj", False),
    ],
)
def test_patterns(pattern, name, matches):
    assert (name in Patterns([(pattern, None)])) is matches


def test_a_layer_is_compared_only_with_the_entries_filed_under_its_name():
    patterns = Patterns(
        (f"model.layers.{n}.experts.{e}{tail}", n) for n in range(60) for e in range(9) for tail in ("", ".w*")
    )
    compared = []

    class Counting:
        def match(self, name):
            compared.append(name)

    for entries in patterns._anchored.values():
        entries[:] = [(glob and Counting(), index) for glob, index in entries]
    assert patterns.nearest("model.layers.7.experts.3.x") == ("model.layers.7.experts.3", 7)
    assert 0 < len(compared) <= 4


def test_fused_names_resolve_to_their_parts():
    names = Resolver(
        f"model.language_model.layers.0.{leaf}" for leaf in ("q_proj", "k_proj", "v_proj", "mlp.gate_up_proj")
    )
    shards = names.shards("language_model.model.layers.0.qkv_proj")
    assert list(shards.values()) == [f"model.language_model.layers.0.{letter}_proj" for letter in "qkv"]
    assert list(names.shards("layers.0.mlp.gate_up_proj").values()) == [
        "model.language_model.layers.0.mlp.gate_up_proj"
    ]
    assert names.shards("lm_head") == {"lm_head": None}
    assert not any(names.shards("model.layers.1.qkv_proj").values())  # nothing comes from a sibling


def test_an_ambiguous_name_is_only_found_exactly():
    names = Resolver(["model.proj", "language_model.proj"])
    assert (names.find("model.proj"), names.find("proj")) == ("model.proj", None)


def test_modelslim_fused_names_by_tower(tmp_path):
    stored = ["visual.attn.packed", "vision_model.attn.out", "model.attn.a", "model.attn.b", "visual.attn.a"]
    mapping = {"model": {"qkv_proj": ["a", "b"]}, "visual": {"qkv_proj": ["packed"]}, "vision_model": {"proj": ["out"]}}
    tensors = {f"{layer}.weight": torch.ones(2, 2) for layer in stored}
    write(tmp_path, tensors, quant_model_description={"packed_modules_mapping": mapping})
    names = MixedQConfig.from_pretrained(tmp_path).names
    asked = ["model.visual.attn.qkv_proj", "vision_model.attn.proj", "model.attn.qkv_proj"]
    assert [layer for name in asked for layer in names.shards(name).values()] == stored[:4]


def test_modelslim_ignore_list(tmp_path):
    quantized = under("mlp.gate_proj", weight=integers(-8, 7, 4, 4).char(), weight_scale=scales(4, 1))
    tensors = quantized | {f"{layer}.weight": torch.ones(4, 4) for layer in ("attn.k_proj", "mlp.gate")}
    types = dict.fromkeys([*tensors, "attn.k_proj.weight_scale"], "W8A16")
    write(tmp_path, tensors, quant_model_description={**types, "ignore": ["attn.qkv_proj", "mlp.gate"]})
    schemes = [read(tmp_path, layer).scheme.name for layer in ("attn.k_proj", "mlp.gate", "mlp.gate_proj")]
    assert schemes == ["FLOAT", "FLOAT", "W8A16"]


def test_a_float_router_need_not_be_excluded(tmp_path):
    tensors = under("mlp.gate_proj", weight=fp8(4, 4), weight_scale=scales(4)) | {
        "mlp.gate.weight": torch.ones(4, 4).bfloat16()
    }
    write(tmp_path, tensors, hf_quant_config={"quantization": {"quant_algo": "FP8_PER_CHANNEL_PER_TOKEN"}})
    assert [read(tmp_path, layer).scheme.name for layer in ("mlp.gate", "mlp.gate_proj")] == ["FLOAT", "FP8_DYNAMIC"]


BLOCK_FP8 = {"quant_method": "fp8", "weight_block_size": [128, 128]}
INT4 = {"num_bits": 4, "type": "int", "strategy": "group", "group_size": 32}
EXPERT = "model.layers.1.mlp.experts.0.up_proj"


def inline(**fields):
    return {"config": {"quantization_config": fields}}


def own(**fields):
    return {"hf_quant_config": {"producer": {"name": "modelopt"}, "quantization": fields}}


def groups(*pairs, **fields):
    named = {f"g{n}": {"targets": targets, "weights": weights} for n, (targets, weights) in enumerate(pairs)}
    return {"quant_method": "compressed-tensors", "format": "pack-quantized", "config_groups": named, **fields}


def described(folder, files):
    folder = Folder.open(write(folder, **files))
    return detect_format(folder, folder.json("config.json"))


DESCRIPTIONS = {
    "config.json says nothing": (
        own(quant_algo="FP8", exclude_modules=["lm_head"]),
        {EXPERT: "FP8_STATIC", "lm_head": None},
    ),
    "no quant_method, and a string for the cache": (
        inline(quant_algo="FP8", kv_cache_scheme="FP8"),
        {EXPERT: "FP8_STATIC"},
    ),
    "another spelling of the method": (inline(quant_method="modelopt_fp4", quant_algo="nvfp4"), {EXPERT: "NVFP4"}),
    "only the cache is quantized": (own(quant_algo=None, kv_cache_quant_algo="FP8"), {EXPERT: None}),
    "the table outranks config_groups": (
        inline(
            quant_algo="MIXED_PRECISION",
            config_groups={"g": {"targets": ["lm_head"], "input_activations": {"num_bits": 4}}},
            quantized_layers={
                "lm_head": {"quant_algo": "W4A16_NVFP4"},
                "model.layers.1.mlp.experts": {"quant_algo": "FP8"},
            },
        ),
        {"lm_head": "W4A16_NVFP4", EXPERT: "FP8_STATIC", "model.layers.10.mlp.experts.0.up_proj": None},
    ),
    "NVFP4 experts over block FP8": (
        inline(
            **BLOCK_FP8,
            quant_algo="MIXED_PRECISION",
            ignore=["*.attn.*"],
            quantized_layers={"layers.0.ffn.experts": {"quant_algo": "NVFP4", "group_size": 16}},
        ),
        {"layers.0.ffn.experts.1.w1": "NVFP4", "layers.0.attn.wq_a": "FP8_BLOCK"},
    ),
    "bare leaf names": (
        inline(**BLOCK_FP8, fmt="float8_e4m3fn", modules_to_not_convert=["gate"]),
        {"model.layers.0.mlp.gate": None, "model.layers.0.mlp.gate_proj": "FP8_BLOCK"},
    ),
    "inside text_config": (
        {"config": {"text_config": {"quantization_config": groups((["Linear"], INT4), ignore=["re:.*self_attn.*"])}}},
        {f"language_model.{ATTENTION}.q_proj": None, f"language_model.{EXPERT}": "W4A16"},
    ),
    "a name beats a pattern, which beats a class": (
        inline(
            **groups(
                (["Linear"], INT4),
                (["re:.*_attn"], {}),
                (["re:.*q_proj"], {"type": "float"}),
                ([f"{ATTENTION}.q_proj"], {"type": "int"}),
            )
        ),
        {f"{ATTENTION}.q_proj": "W8A16", "x.q_proj": "W8A16_FP8", EXPERT: "W4A16", "model.embed_tokens": None},
    ),
    "an ignored module's children are not ignored": (
        inline(**groups((["Linear"], INT4), ignore=[ATTENTION])),
        {f"{ATTENTION}.q_proj": "W4A16"},
    ),
    "gpt-oss": (
        inline(quant_method="mxfp4", modules_to_not_convert=["model.layers.*.self_attn"]),
        {"model.layers.0.mlp.experts.down_proj": "W4A16_MXFP4", f"{ATTENTION}.q_proj": None, "lm_head": None},
    ),
}


@pytest.mark.parametrize(("files", "expected"), DESCRIPTIONS.values(), ids=DESCRIPTIONS)
def test_descriptions_as_publishers_write_them(tmp_path, files, expected):
    found = described(tmp_path, files)
    assert {name: (entry := found.describe(name)) and entry.scheme.name for name in expected} == expected


def rotation(location="input", **fields):
    return {
        "config_groups": {"r": {"type": "hadamard", "apply": [{"targets": ["Linear"], "location": location}], **fields}}
    }


REFUSED = {
    "NVFP4_SVD": own(quant_algo="NVFP4_SVD"),
    "Q8_0 for layer a.b": own(quant_algo="MIXED_PRECISION", quantized_layers={"a.b": {"quant_algo": "Q8_0"}}),
    "no quantized_layers": own(quant_algo="MIXED_PRECISION"),
    "says NVFP4, but config.json says FP8": own(quant_algo="NVFP4") | inline(quant_algo="FP8"),
    "no quant_algo": inline(quant_method="modelopt"),
    "has_zero_point": own(quant_algo="W4A16_AWQ", has_zero_point=True),
    "e5m2": inline(**BLOCK_FP8, fmt="e5m2"),
    "3 bits": inline(quant_method="gptq", bits=3),
    "marlin": inline(quant_method="gptq", bits=4, checkpoint_format="marlin"),
    "gemv": inline(quant_method="awq", bits=4, version="gemv"),
    "marlin-24": inline(**groups((["Linear"], INT4), format="marlin-24")),
    "sparse-bitmask": inline(**groups(sparsity_config={"format": "sparse-bitmask"})),
    "int with 2 bits": inline(**groups((["Linear"], INT4 | {"num_bits": 2}))),
    "k_cache": inline(**groups(transform_config=rotation("k_cache"))),
    "givens": inline(**groups(transform_config=rotation(type="givens"))),
    "malformed fp8": inline(quant_method="fp8", weight_block_size=[0, 128]),
    "malformed modelopt": own(quant_algo="FP8", exclude_modules="lm_head"),
    "not a regular expression": inline(**groups((["re:("], INT4))),
    "malformed modelslim": {"quant_model_description": {"packed_modules_mapping": {"model": {"qkv_proj": 3}}}},
    "malformed": {"config": {"quantization_config": "fp8"}},
}


@pytest.mark.parametrize(("name", "files"), REFUSED.items(), ids=REFUSED)
def test_anything_else_is_refused_by_name(tmp_path, name, files):
    with pytest.raises(CheckpointError, match=name) as caught:
        described(tmp_path, files)
    assert str(tmp_path) in str(caught.value)


@pytest.mark.parametrize("fields", [{"quant_method": "bitsandbytes"}, {"bits": 4, "group_size": 64}])
def test_another_method_is_refused_as_foreign(tmp_path, fields):
    with pytest.raises(ForeignFormatError, match=r"bitsandbytes|bits, group_size"):
        described(tmp_path, inline(**fields))


@pytest.mark.parametrize("exported", EXPORTED.values(), ids=str)
def test_a_config_is_plain_data(exported):
    config = MixedQConfig.from_pretrained(exported.path)
    assert pickle.loads(pickle.dumps(config)).digest() == config.digest()
    assert " at 0x" not in repr(config.checkpoint.format)
