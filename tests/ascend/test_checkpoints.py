"""Every exporter's language models on the emulator, against the exporter's own outputs."""

import json
import re
import subprocess
import sys
from dataclasses import replace
from functools import partial

import pytest
import torch

import mixedq
from mixedq.backends.kernel import Rounding
from mixedq.backends.samples import random_inputs, random_routing
from mixedq.layers import QuantizedExperts, QuantizedLinear, QuantizedModule, Split
from mixedq.layers.split import split_expert
from mixedq.schemes import Expert, Weight, mix
from tests.ascend.test_linear import as_the_chip_rounds
from tests.exported import DIFFUSION, EXPORTED, relative_error

RUNS = [("a2", dtype, name) for name in EXPORTED for dtype in (torch.bfloat16, torch.float16)]
RUNS += [
    ("a5", torch.bfloat16, name)
    for name in EXPORTED
    if re.search("mxfp|fp8_dynamic|fp8_pc_pt|fp8_block|^fp8/|moe_w", name)
]
RUNS += [
    ("310p", torch.float16, name)
    for name in EXPORTED
    if re.search("w8a8_static|w8a8_dynamic|w8a16|moe_w8a8|awq_int4", name)
]


def limits(exported, dtype):
    """A float16 model's limits are beyond bfloat16's precision. There, ModelSlim's for bfloat16 models hold."""
    own = exported.layer_limit, exported.logits_limit, exported.logits_a16_limit
    return (
        tuple(map(max, own, (0.006, 0.03, 0.015)))
        if (exported.dtype, dtype) == (torch.float16, torch.bfloat16)
        else own
    )


def layer_limit(exported, layer, limit):
    """The allowances that the checkpoints' READMEs give to operators that round as Ascend's do."""
    kernel = layer.parts[0].kernel.name
    half_reciprocal = kernel == "static" and layer.parts[0].tensors["factors"].dtype != torch.float32
    return 0.02 if half_reciprocal or str(exported) == "compressed-tensors/w8a8_int" else limit


def stays_float(part):
    return part.kernel.rounding(part.problem) is Rounding.NONE


def recorded_weight(model, name):
    if expert := re.fullmatch(r"(.*\.experts)\.(\d+\.\w+)_proj", name):
        return model.get_submodule(expert[1]).unpack()[expert[2]]
    layer = model.get_submodule(name)
    if not isinstance(layer, QuantizedLinear):
        return None
    return replace(Weight.stack(list(layer.unpack().values())), bias=layer.bias)


def over_two_ranks(weight, x, dtype):
    halves = x.chunk(2, -1)
    ranks = [QuantizedLinear.of(weight, dtype=dtype, split=Split(rank, 2, lambda _: x)) for rank in range(2)]
    return ranks, sum(layer(own.contiguous()).float() for layer, own in zip(ranks, halves, strict=True))


def by_slices(weight, x):
    """Dynamic scales are per rank, so each half is rounded with the other half zeroed."""
    first = torch.arange(x.shape[1]) < x.shape[1] // 2
    return weight.linear(x * first) + replace(weight, bias=None).linear(x * ~first)


def check_experts_over_two_ranks(layer, dtype):
    weights, count = layer.unpack(), layer.num_experts
    experts = [Expert(*(weights[f"{index}.{role}"] for role in ("gate", "up", "down"))) for index in range(count)]
    x, routing = random_inputs(8, experts[0].up.shape[1], dtype), random_routing(8, count, 2)
    splits = [Split(rank, 2) for rank in range(2)]
    got = sum(QuantizedExperts.of(*experts, dtype=dtype, split=split)(x, *routing).float() for split in splits)

    def sliced(index, rows, as_float):
        shares = filter(None, (split_expert(experts[index], index, split) for split in splits))
        return sum(share.forward(rows, layer.gating, as_float) for share in shares)

    native, floating = (mix(x, *routing, partial(sliced, as_float=mode)) for mode in (False, True))
    want = floating if stays_float(layer.parts[0]) else native
    assert relative_error(got, want) < 0.012 + 0.8 * relative_error(want, floating)  # as in test_experts.py


@pytest.mark.parametrize(("arch", "dtype", "name"), RUNS, ids=str)
def test_outputs_meet_the_limits(chip, arch, dtype, name):
    chip(arch)
    exported = EXPORTED[name]
    model, expected = mixedq.load(exported.path, device="cpu", dtype=dtype), exported.expected
    for_layers, for_logits, for_float_logits = limits(exported, dtype)
    assert not {"reference", "loop"} & {row.kernel for row in mixedq.report(model)}

    modules = [module for module in model.modules() if isinstance(module, QuantizedModule)]
    parts = [part for module in modules for part in module.parts if part.kernel.name != "float"]
    logits = model(expected["input_ids"]).logits
    if all(map(stays_float, parts)):
        assert relative_error(logits, expected["logits_a16"]) < for_float_logits
    else:
        assert relative_error(logits, expected["logits_a16" if exported.quantizes_cache else "logits"]) < for_logits

    for layer_name in exported.layers:
        if (weight := recorded_weight(model, layer_name)) is None:
            continue
        x, layer = expected[f"{layer_name}.input"].to(dtype), QuantizedLinear.of(weight, dtype=dtype)
        (part,) = layer.parts
        want, limit = expected[f"{layer_name}.output_a16"], for_layers
        if part.kernel.name == "mx":  # the exporters' exponents are not the operator's
            want = as_the_chip_rounds(weight, part).linear(x)
        elif not stays_float(part):
            want, limit = expected[f"{layer_name}.output"], layer_limit(exported, layer, limit)
        if exported.dtype == torch.float16 != dtype:  # the cast moves the input, and with it some roundings
            want = want + (rounded := as_the_chip_rounds(weight, part) or weight).linear(x, stays_float(part))
            want = want - rounded.linear(expected[f"{layer_name}.input"], stays_float(part))
        assert relative_error(layer(x), want) < limit, layer_name

        _, total = over_two_ranks(weight, x, dtype)
        if part.kernel.name in ("dynamic", "block") and not weight.scheme.transform.spans_input:
            want = by_slices(weight, x)
        assert relative_error(total, want) < limit, f"{layer_name} over two ranks"

    for experts in (module for module in modules if isinstance(module, QuantizedExperts)):
        check_experts_over_two_ranks(experts, dtype)

    for module in modules:
        module.float_activations = True
    assert relative_error(model(expected["input_ids"]).logits, expected["logits_a16"]) < for_float_logits


def test_the_report_gives_the_recipe_that_makes_fp8_native(chip):
    chip("a2")
    exported = EXPORTED["fp8/moe"]
    rows = [row for row in mixedq.report(mixedq.load(exported.path, device="cpu")) if row.scheme != "FLOAT"]
    assert {row.kernel for row in rows} == {"expand"}
    (recipe,) = {re.match(r"slower than bfloat16.* The recipe (\w+) converts", row.notes[0])[1] for row in rows}
    model = mixedq.load(exported.path, recipe, device="cpu")
    assert {row.kernel for row in mixedq.report(model) if row.scheme != "FLOAT"} == {"dynamic", "grouped"}
    logits = model(exported.expected["input_ids"]).logits
    assert relative_error(logits, exported.expected["logits_a16"]) < exported.logits_limit


PLAN = """
import sys
from mixedq.cli import main
for path in sys.argv[1:]:
    sys.argv = ["mixedq", "inspect", path, "--target", "ascend:a2", "--json"]
    try:
        main()
    except SystemExit as exit:
        assert not exit.code, path
    print("\\0")
assert "torch_npu" not in sys.modules
"""


def test_inspect_plans_every_checkpoint_without_torch_npu():
    paths = [str(exported.path) for exported in (*EXPORTED.values(), *DIFFUSION.values())]
    result = subprocess.run([sys.executable, "-c", PLAN, *paths], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    for path, text in zip(paths, result.stdout.split("\0")[:-1], strict=True):
        kernels = {layer["kernel"] for layer in json.loads(text)["layers"] if layer["scheme"] != "FLOAT"}
        assert kernels and not kernels & {"reference", "loop"}, path
