"""Tests that two ranks run side by side; test_parallel.py starts them."""

import os
from collections import OrderedDict
from copy import deepcopy
from dataclasses import replace
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import save_file
from torch import nn
from torch.nn.functional import linear

import mixedq
from mixedq import ColumnParallel, MixedQError, RowParallel, StepSchedule
from mixedq.backends.samples import random_weight
from mixedq.layers import ParallelLinear, QuantizedLinear
from mixedq.schemes import linear_scheme
from tests.diffusion.tiny import FLUX_FP8, example, flux_inputs, held_bytes, language_model, load
from tests.exported import DIFFUSION, EXPORTED, relative_error

RANK = int(os.environ["RANK"])
IDS = torch.arange(3, 12)[None]


@pytest.fixture(scope="module", autouse=True)
def _ranks():
    store = f"file://{os.environ['RENDEZVOUS']}"
    dist.init_process_group("gloo", store, timedelta(minutes=4), world_size=2, rank=RANK)
    yield
    dist.destroy_process_group()


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def slow(*values):
    return [pytest.param(value, marks=pytest.mark.full) for value in values]


def saved(model, folder):
    """Transformers writes on the first rank only."""
    model.save_pretrained(folder)
    dist.broadcast_object_list(first := [folder])
    return first[0]


def half(x, blocks=(1,)):
    parts = x.split([x.shape[-1] * block // sum(blocks) for block in blocks], -1)
    return torch.cat([part.tensor_split(2, -1)[RANK] for part in parts], -1)


def split(layer, style):
    return mixedq.parallelize(nn.Sequential(deepcopy(layer)), {"0": style})[0]


def whole_layer(name, outputs=48, inputs=384):
    if name == "FLOAT":
        return nn.Linear(inputs, outputs)
    return QuantizedLinear.of(replace(random_weight(linear_scheme(name), outputs, inputs), bias=torch.randn(outputs)))


@pytest.mark.parametrize("blocks", [(1,), (1, 2)], ids=str)
@pytest.mark.parametrize("scheme", ["FLOAT", "FP8_STATIC", "W4A16", *slow("W8A8_STATIC", "NVFP4", "W4A8_AWQ")])
def test_every_style_gives_one_ranks_result(scheme, blocks):
    layer, x = whole_layer(scheme), torch.randn(2, 3, 384)
    want = layer(x)
    assert torch.equal(split(layer, "replicate")(x), want)
    assert relative_error(split(layer, ColumnParallel(blocks=blocks))(x), half(want, blocks)) < 1e-5
    assert relative_error(split(layer, ColumnParallel(True, blocks))(x), want) < 1e-5
    assert relative_error(split(layer, RowParallel(blocks=blocks))(half(x, blocks)), want) < 1e-5
    assert relative_error(split(layer, RowParallel(split_input=True, blocks=blocks))(x), want) < 1e-5
    unreduced = split(layer, RowParallel(reduce=False, blocks=blocks))
    dist.all_reduce(partial := unreduced(half(x, blocks)))
    assert relative_error(partial + unreduced.bias, want) < 1e-5


@pytest.mark.parametrize("style", ["colwise", "rowwise"])
@pytest.mark.parametrize("scheme", ["FLOAT", "W8A8_DYNAMIC", "W4A16"])
def test_each_rank_holds_about_half(scheme, style):
    layer = whole_layer(scheme, 256, 512)
    assert 0.45 < held_bytes(split(layer, style)) / held_bytes(layer) < 0.55


def test_dynamic_scales_are_each_ranks_own():
    layer, x = whole_layer("W8A8_DYNAMIC"), torch.randn(5, 384)
    halves = x.unflatten(-1, (2, -1))
    scales = halves.abs().amax(-1, keepdim=True) / 127
    want = linear(((halves / scales).round() * scales).flatten(-2), layer.weight, layer.bias)
    row = split(layer, "rowwise")
    assert relative_error(row(half(x)), want) < 1e-5 < relative_error(layer(x), want)
    with StepSchedule().step(0, 10):
        assert relative_error(row(half(x)), linear(x, layer.weight, layer.bias)) < 1e-5


def test_sizes_that_the_ranks_do_not_divide():
    model, x = nn.Sequential(nn.Linear(7, 11), nn.GELU(), nn.Linear(11, 5), nn.Linear(5, 3)), torch.randn(2, 7)
    plan = {"0": "colwise", "2": "rowwise", "3": "colwise_gather_output"}
    assert relative_error(mixedq.parallelize(deepcopy(model), plan)(x), model(x)) < 1e-5


def test_quantized_inputs():
    weight = random_weight(linear_scheme("FP8_STATIC"), 48, 384)
    layer, codes = QuantizedLinear.of(weight), (torch.randn(3, 384) * 50).to(torch.float8_e4m3fn)
    want = linear(codes.float() * weight.input_scale, layer.weight, layer.bias)
    assert relative_error(split(layer, "colwise_gather_output")(codes), want) < 1e-5
    assert relative_error(split(layer, "rowwise_split_input")((codes, weight.input_scale)), want) < 1e-5
    assert relative_error(split(layer, "rowwise")(codes.tensor_split(2, -1)[RANK]), want) < 1e-5


def fused_tree():
    sizes = {
        "qkv_proj": (64, 128),
        "o_proj": (64, 64),
        "gate_up_proj": (64, 256),
        "down_proj": (128, 64),
        "last": (64, 8),
    }
    return nn.ModuleDict({"block": nn.ModuleDict({name: nn.Linear(*size) for name, size in sizes.items()})})


@pytest.mark.parametrize("recipe", [None, "W8A16"])
def test_fused_layers_from_the_meta_device(tmp_path, recipe):
    sizes = {"q_proj": (64, 64), "k_proj": (64, 32), "v_proj": (64, 32), "o_proj": (64, 64), "last": (64, 8)}
    sizes |= {"gate_proj": (64, 128), "up_proj": (64, 128), "down_proj": (128, 64)}
    apart, x = nn.ModuleDict({name: nn.Linear(*size) for name, size in sizes.items()}), torch.randn(3, 64)
    save_file(apart.state_dict(prefix="block."), tmp_path / "model.safetensors")
    if recipe:
        mixedq.quantize(apart, recipe, skip=["last"])
    with torch.device("meta"):
        tree = fused_tree()
    plan = {"*": "colwise", "o_proj": "rowwise", "down_proj": "rowwise"}
    block = mixedq.parallelize(tree, plan, skip=["last"], checkpoint=tmp_path, recipe=recipe, device="cpu").block
    assert relative_error(block.qkv_proj(x), torch.cat([half(apart[f"{n}_proj"](x)) for n in "qkv"], -1)) < 1e-5
    gate, up = block.gate_up_proj(x).chunk(2, -1)
    assert relative_error(block.down_proj(gate * up), apart.down_proj(apart.gate_proj(x) * apart.up_proj(x))) < 1e-5
    assert type(block.last) is nn.Linear and torch.equal(block.last(x), apart.last(x))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"plan": {"o_proj": "diagonal"}}, "unknown style"),
        ({"plan": {"out_proj": "rowwise"}}, "matches no linear layer"),
        ({"plan": {"qkv_proj": "colwise"}}, "proportions of its parts"),
        ({"plan": {"o_proj": "colwise", "last": ColumnParallel(blocks=(1, 2))}}, "cannot be cut"),
        ({"skip": ["first"]}, "skip list"),
    ],
)
def test_faulty_plans_change_nothing(arguments, message):
    tree = fused_tree()
    with pytest.raises(MixedQError, match=message):
        mixedq.parallelize(tree, **arguments)
    assert all(type(layer) is nn.Linear for layer in tree.block.values())


def test_compiled_with_a_schedule():
    model = mixedq.quantize(nn.Sequential(nn.Linear(64, 128), nn.GELU(), nn.Linear(128, 64)), "W8A8")
    mixedq.parallelize(model, {"0": "colwise_gather_output", "2": "rowwise_split_input"})
    compiled, x, results = torch.compile(model, fullgraph=True, backend="aot_eager"), torch.randn(3, 64), []
    for index in (0, 5):
        with StepSchedule().step(index, 10):
            results.append(compiled(x))
            assert torch.equal(results[-1], model(x))
    assert not torch.equal(*results)


@pytest.mark.parametrize("exported", DIFFUSION.values(), ids=str)
def test_flux_by_its_own_plan(exported):
    model, inputs = load(exported.path, parallel=True), flux_inputs(exported)
    assert model.single_transformer_blocks[0].proj_out.style == RowParallel(blocks=(64, 256))
    assert relative_error(model(**inputs).sample, exported.expected["sample"]) < exported.float32_limits[1]
    with StepSchedule().step(0, 10):
        assert relative_error(model(**inputs).sample, exported.expected["sample_a16"]) < exported.float32_limits[2]


def test_flux_split_after_loading():
    model = mixedq.parallelize(load(FLUX_FP8.path))
    assert relative_error(model(**flux_inputs()).sample, FLUX_FP8.expected["sample"]) < FLUX_FP8.float32_limits[1]


QUICK = ("modelopt/moe_fp8", "gptq-awq/gptq_int4")


@pytest.mark.parametrize(
    "exported",
    [pytest.param(e, marks=() if name in QUICK else pytest.mark.full) for name, e in EXPORTED.items()],
    ids=str,
)
def test_every_exported_checkpoint(exported):
    """Each format's codes are cut on disk, and must come out as the same weights."""
    model = load(exported.path, parallel=True)
    assert any(isinstance(module, ParallelLinear) for module in model.modules())
    with StepSchedule().step(0, 10):
        logits = model(exported.expected["input_ids"]).logits
    assert relative_error(logits, exported.expected["logits_a16"]) < exported.float32_limits[2]


@pytest.mark.parametrize("recipe", [None, "W4A16", *slow("W8A16", "W4A16_NVFP4")])
@pytest.mark.parametrize(
    "fields",
    [{}, {"num_attention_heads": 3, "num_key_value_heads": 1, "hidden_size": 96, "tie_word_embeddings": True}],
    ids=["even", "odd heads and a tied head"],
)
def test_a_float_checkpoint(tmp_path, recipe, fields):
    path = saved(language_model(**fields), tmp_path)
    whole, model = load(path, recipe), load(path, recipe, parallel=True)
    assert relative_error(model(IDS).logits, whole(IDS).logits) < 1e-5
    assert held_bytes(model.model.layers) < 0.7 * held_bytes(whole.model.layers)


@pytest.mark.full
@pytest.mark.parametrize(
    ("kind", "fields"),
    [
        ("phi3", {}),
        ("gpt2", {}),
        ("olmo2", {}),
        ("qwen2_moe", {"num_experts": 4, "moe_intermediate_size": 128, "shared_expert_intermediate_size": 128}),
        ("gpt_oss", {"num_local_experts": 4}),
    ],
)
def test_other_plans(tmp_path, kind, fields):
    path = saved(language_model(kind, **fields), tmp_path)
    assert relative_error(load(path, "W4A16", parallel=True)(IDS).logits, load(path, "W4A16")(IDS).logits) < 1e-5


@pytest.mark.parametrize("recipe", [None, "W4A16"])
def test_each_rank_reads_about_half(tmp_path, recipe):
    path, totals = saved(language_model(vocab_size=16), tmp_path), []
    for parallel in (False, True):
        load(path, recipe, parallel=parallel, progress=lambda done, total: totals.append(total))
    assert 0.5 < totals[-1] / totals[0] < 0.52


def test_no_rank_saves_its_part(tmp_path):
    with pytest.raises(MixedQError, match="split over ranks"):
        load(FLUX_FP8.path, parallel=True).save_pretrained(tmp_path)


def test_the_example_in_the_docs(tmp_path):
    def tree():
        names = "vision", "up_proj", "down_proj", "head"
        return nn.Sequential(OrderedDict((name, nn.Linear(128, 128)) for name in names))

    module, x = tree(), torch.randn(3, 128)
    whole = deepcopy(module)
    save_file(module.state_dict(), tmp_path / "model.safetensors")
    with torch.device("meta"):
        empty = tree()
    code = example("python.md", "py").replace('"cuda"', '"cpu"')
    exec(code, {"mixedq": mixedq, "module": module, "empty": empty, "path": tmp_path})
    assert [type(layer) for layer in module] == [nn.Linear, *[ParallelLinear] * 3]
    assert relative_error(module(x), whole(x)) < 1e-5
    assert relative_error(empty(x), mixedq.quantize(whole, "W8A16")(x)) < 1e-5
