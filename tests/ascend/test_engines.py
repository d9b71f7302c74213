"""SGLang and vllm-ascend, from their wheels, on the emulator: with our config, and beside their own kernels."""

import json
import subprocess
from itertools import count
from pathlib import Path

import pytest
import torch

from tests.engines.harness import VENVS, distance, environment
from tests.engines.models import IDS, tiny
from tests.exported import EXPORTED


def serving(name, **options):
    exported = EXPORTED[name]
    return {"task": "serve", "model": str(exported.path), "ids": exported.expected["input_ids"][0].tolist(), **options}


def cases(quick, long):
    return [
        pytest.param(*case, id=label, marks=[pytest.mark.full] * (label in long))
        for label, case in (quick | long).items()
    ]


# The checkpoint, and the options of the engine.
MODELS = {"w8a8 experts": ("modelslim/moe_w8a8", {}), "norm bias": ("modelslim/anti_outlier_norm_bias", {})}
MORE_MODELS = {
    "w4a8 experts on two ranks": ("modelslim/moe_w4a8", {"ranks": 2}),
    "w4a4 experts": ("modelslim/moe_w4a4", {}),
    "fp8 experts": ("fp8/moe", {}),
    "fp8 as w8a8": ("fp8/moe", {"recipe": "W8A8"}),
    "rotations on two ranks": ("modelslim/quarot_online", {"ranks": 2}),
}
VLLM_MODELS = {
    "expert parallel": ("modelslim/moe_w8a8", {"ranks": 2, "enable_expert_parallel": True}),
    "float experts": ("modelslim/moe_w8a8", {"recipe": "*.experts=FLOAT"}),
}
# Every scheme that an engine runs on Ascend and mixedq reads. Those of SGLang come with its kernel's class.
SGLANG_LINEAR = {
    "W8A8": "NPUW8A8Int8LinearMethod",
    "W8A8_DYNAMIC": "NPUW8A8Int8DynamicLinearMethod",
    "W4A4_DYNAMIC": "NPU_W4A4DynamicLinearMethod",
    "AWQ": "AWQAscendLinearKernel",
    "GPTQ4": "GPTQLinearAscendKernel",
    "GPTQ8": "GPTQLinearAscendKernel",
    "W8A8_MXFP8": "NPUMXFP8LinearMethod",
    "W4A4_MXFP4": "NPUSingleLevelMXFP4OfflineLinearMethod",
    "W4A8_MXFP": "NPUMXFP4W4A8OfflineLinearMethod",
    "FP8_BLOCK": None,
    "FP8_UE8M0": None,
}
SGLANG_EXPERTS = {
    "W8A8_DYNAMIC": "NPUW8A8Int8MoEMethod",
    "W4A8_CHANNEL": "NPUW4A8Int8MoEMethod",
    "W4A8_DYNAMIC": "NPUW4A8Int8MoEMethod",
    "W4A4_DYNAMIC": "NPUW4A4Int4MoEMethod",
    "W4A16": "NPUWNA16Int4MoEMethod",
    "W8A8_MXFP8": "NPUMXFP8MoEMethod",
    "W4A4_MXFP4": "NPUW4A4MXFP4MoEMethod",
    "W4A8_MXFP": "NPUW4A8MXFP4MoEMethod",
    "FP4_UE8M0": "NPUW4A8MXFP4MoEMethod",
    "FP8_BLOCK": "_NPUBlockFp8MoEKernel",
}
VLLM_LINEAR = (
    "W8A8", "W8A8_DYNAMIC", "W4A4_DYNAMIC", "W4A4_FLATQUANT_DYNAMIC", "W8A16", "W4A8_DYNAMIC", "W8A8_MXFP8",
    "W4A4_MXFP4", "W4A4_MXFP4_FLATQUANT", "W4A8_MXFP", "W8A8FP8_DYNAMIC", "FP8_UE8M0", "W8A8 310p", "W8A8_DYNAMIC 310p",
)  # fmt: skip
VLLM_EXPERTS = (
    "W8A8_DYNAMIC", "W4A8_CHANNEL", "W4A8_DYNAMIC", "W4A16", "W8A8_MXFP8", "W4A4_MXFP4", "W4A8_MXFP", "W4A16_MXFP4",
    "W8A8FP8_DYNAMIC", "FP4_UE8M0", "W8A8_DYNAMIC 310p",
)  # fmt: skip


@pytest.fixture(scope="module")
def outcome(tmp_path_factory):
    """Runs a job in an engine's driver, which stays up for all tests, and gives the first rank's result."""
    folder, drivers, numbers = tmp_path_factory.mktemp("engines"), {}, count()
    env = environment(
        OMP_NUM_THREADS="1", HF_HUB_OFFLINE="1", MIXEDQ_CACHE_DIR=str(folder), VLLM_CACHE_ROOT=str(folder),
        VLLM_PLUGINS="", VLLM_HOST_IP="127.0.0.1", GLOO_SOCKET_IFNAME="lo",
    )  # fmt: skip

    def run(engine, key="value", **job):
        log, path = folder / f"{engine}.log", folder / str(next(numbers))
        if engine not in drivers:
            command = [VENVS / engine.removesuffix("_ascend") / "bin/python", "-m", "tests.ascend.driver", engine]
            with log.open("w") as file:
                pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": file}
                drivers[engine] = subprocess.Popen(command, cwd=Path(__file__).parents[2], env=env, text=True, **pipes)
        print(json.dumps([str(path), job]), file=drivers[engine].stdin, flush=True)
        assert drivers[engine].stdout.readline(), log.read_text()[-6000:]
        assert "failed its check" not in log.read_text()
        result = json.loads(path.with_suffix(".0.json").read_text())
        assert key in result, result.get("error", "the job ran")
        return result[key]

    yield run
    for driver in drivers.values():
        driver.communicate()


def check_logits(logits, name):
    exported = EXPORTED[name]
    assert distance(logits, exported.expected["logits"]) < exported.logits_limit


def vendor_calls(calls):
    return [call for call in calls if call[0].startswith("npu_")]


def skeleton(calls):
    """Routing, products and combining. SwiGLU and the rounding after it may be fused either way."""
    named = ((name.removesuffix("_swiglu_quant_v2"), operands) for name, operands in without_scales(calls))
    return [(name, operands) for name, operands in named if "moe" in name or "matmul" in name]


def without_scales(calls):
    """Each call's name, and the type, shape and layout of its input and weight."""
    return [(name, operands[: 2 if "matmul" in name else 1]) for name, operands in vendor_calls(calls)]


@pytest.mark.parametrize(("name", "options"), cases(MODELS, MORE_MODELS))
def test_sglang_serves(outcome, name, options):
    check_logits(outcome("sglang", **serving(name, **options)), name)


@pytest.mark.parametrize(("name", "options"), cases(MODELS, MORE_MODELS | VLLM_MODELS))
def test_vllm_ascend_serves(outcome, name, options):
    result = outcome("vllm_ascend", **serving(name, **options))
    check_logits(result["logits"], name)
    layers = {"AscendQKVParallelLinear", "AscendRowParallelLinear", "AscendRMSNorm", "QuantizedLinear"}
    assert layers | ({"AscendFusedMoE"} if "moe" in name else set()) <= set(result["classes"])


@pytest.mark.parametrize("options", cases({"w8a8": [{}]}, {"two ranks": [{"ranks": 2}], "fp8": [{"name": "fp8/moe"}]}))
def test_vllm_ascend_serves_experts_on_a_310p(outcome, options):
    options = {"name": "modelslim/moe_w8a8"} | options
    result = outcome("vllm_ascend", **serving(chip="310p", **options))
    check_logits(result["logits"], options["name"])
    assert {"AscendFusedMoE310", "QuantizedExperts", "AscendUnquantizedEmbeddingMethod310"} <= set(result["classes"])


@pytest.mark.full
def test_vllm_ascend_takes_the_swiglu_limit_from_the_model(outcome):
    job = serving("modelslim/moe_w8a8", hf_overrides={"swiglu_limit": 0.05})
    ours, floats = (outcome("vllm_ascend", **job, recipe=recipe)["logits"] for recipe in (None, "*.experts=FLOAT"))
    exported = EXPORTED["modelslim/moe_w8a8"]
    assert (
        distance(ours, torch.tensor(floats)) < exported.logits_limit < distance(ours, exported.expected["logits"]) / 2
    )


def test_float_layers_keep_their_own_biases_in_vllm_ascend_and_gain_modelslims(outcome, tmp_path):
    model = tiny("qwen3", tmp_path, head_dim=32, attention_bias=True).export(r"1\.mlp\.\w+_proj")
    added = {}
    for name, layer in model.model.model.layers[0].mlp.named_modules(prefix="model.layers.0.mlp"):
        if name.endswith("_proj"):
            layer.bias = added[f"{name}.bias"] = torch.nn.Parameter(torch.randn(layer.out_features))
    model.edit(lambda tensors: tensors.update(added))
    result = outcome("vllm_ascend", task="serve", model=str(model.path), ids=IDS)
    assert distance(result["logits"], model.logits()) < 0.015  # ModelSlim's limit for bfloat16 with float activations
    assert result["claimed"] == ["self_attn.o_proj", "mlp.gate_up_proj", "mlp.down_proj"]  # only QKV has its own


def test_vllm_ascend_refuses_an_option_that_would_go_wrong(outcome):
    job = serving("modelslim/moe_w8a8", additional_config={"multistream_overlap_gate": True})
    assert "do not support multistream_overlap_gate" in outcome("vllm_ascend", "error", **job)


@pytest.mark.parametrize(("scheme", "asked"), [("W8A8_DYNAMIC", "int8"), ("W4A16", "bf16")])
def test_sglang_runs_what_deepep_dispatched(outcome, scheme, asked):
    assert outcome("sglang", task="dispatched", scheme=scheme) == [asked, [True, True]]


def compared(outcome, engine, task, case):
    scheme, _, chip = case.partition(" ")
    methods, chip = SGLANG_LINEAR if task == "linear" else SGLANG_EXPERTS, chip or ("a5" if "FP" in scheme else "a2")
    how = {"method": methods[scheme]} if engine == "sglang" else {"model": serving("modelslim/moe_w8a8")["model"]}
    return outcome(engine, task=task, scheme=scheme, chip=chip, **how)


def each(sglang, vllm):
    """A job of vllm-ascend's takes seconds to start, so only its first two run by default."""
    slow = (pytest.param("vllm_ascend", case, marks=[pytest.mark.full] * (i > 1)) for i, case in enumerate(vllm))
    return [*(("sglang", case) for case in sglang), *slow]


def check_calls(result, key, summary):
    """The summaries must be alike but for the listed layouts, and ours must launch no more than theirs."""
    ours, theirs = summary(result["ours"]), summary(result["theirs"])
    assert [name for name, _ in ours] == [name for name, _ in theirs]
    for (name, our), (_, their) in zip(ours, theirs, strict=True):
        if "matmul" in name and key in OTHER_LAYOUTS:
            (our_type, _, our_layout), (their_type, _, their_layout) = our.pop(), their.pop()
            assert (our_type, our_layout, their_layout) == (their_type, *OTHER_LAYOUTS[key])
        assert our == their
    assert len(vendor_calls(result["ours"])) <= len(vendor_calls(result["theirs"]))
    assert len(result["ours"]) <= len(result["theirs"]) + (key in ONE_MORE_FOR_A_BIAS and bool(result["broken"]))


# Where the weight's layout is not the engine's: ours, and theirs. Ours is the other engine's, or else the page's.
OTHER_LAYOUTS = {
    ("sglang", "linear", "W4A4_DYNAMIC"): ("ND transposed", "ND"),
    ("vllm_ascend", "linear", "W8A16"): ("ND transposed", "NZ"),
    ("vllm_ascend", "linear", "W4A8_DYNAMIC"): ("ND", "NZ"),
    ("vllm_ascend", "linear", "W8A8_MXFP8"): ("ND transposed", "ND"),
    ("sglang", "experts", "W4A4_MXFP4"): ("ND transposed", "NZ transposed"),
    ("vllm_ascend", "experts", "W8A8_MXFP8"): ("NZ transposed", "ND transposed"),
}
# These engines' calls pass a float bias where the page has none, and we add it afterwards.
ONE_MORE_FOR_A_BIAS = {("sglang", "linear", "W4A4_DYNAMIC"), ("vllm_ascend", "linear", "W8A8_DYNAMIC 310p")}
# The rules that the engines' own calls break: always, and with a bias.
NZ, TABLE = "weight_quant: NZ only in graph mode", "matmul: the types are a row of the chip's table"
FP8_NAMED = "grouped mx: x_dtype names only FP4"
TORCHS_E8M0 = "grouped mx: exponents are named, and the output has 16 bits"
BROKEN = {
    **dict.fromkeys(ONE_MORE_FOR_A_BIAS, ((), (TABLE,))),
    ("vllm_ascend", "linear", "W8A16"): ((NZ,), ("weight_quant: the bias is float16, or float32 for bfloat16",)),
    ("vllm_ascend", "linear", "W4A8_DYNAMIC"): ((NZ,), ()),
    ("vllm_ascend", "linear", "W4A4_MXFP4_FLATQUANT"): ((), ("mx matmul: the bias",)),
    ("vllm_ascend", "linear", "W4A8_MXFP"): ((), ("mx matmul: the bias",)),
    ("vllm_ascend", "linear", "W8A8 310p"): (("matmul: 64-bit scales come from trans_quant_param",), ()),
    **{("sglang", "experts", case): ((FP8_NAMED,), ()) for case in ("W4A8_MXFP", "FP4_UE8M0")},
    **{("vllm_ascend", "experts", case): ((FP8_NAMED, TORCHS_E8M0), ()) for case in ("W4A8_MXFP", "FP4_UE8M0")},
}


@pytest.mark.parametrize(("engine", "case"), each(SGLANG_LINEAR, VLLM_LINEAR))
def test_linear_calls_match_the_engines(outcome, engine, case):
    key, (plain, biased) = (engine, "linear", case), compared(outcome, engine, "linear", case)
    always, with_bias = BROKEN.get(key, ((), ()))
    for result, broken in ((plain, always), (biased, always + with_bias)):
        check_calls(result, key, without_scales)
        assert result["broken"] == sorted(broken)
    drops_bias = key == ("vllm_ascend", "linear", "W4A8_DYNAMIC")
    assert (plain["distance"] < 0.006, biased["distance"] < 0.006) == (True, not drops_bias)


@pytest.mark.parametrize(("engine", "case"), each(SGLANG_EXPERTS, VLLM_EXPERTS))
def test_expert_calls_match_the_engines(outcome, engine, case):
    key, result = (engine, "experts", case), compared(outcome, engine, "experts", case)
    check_calls(result, key, skeleton)
    assert len(skeleton(result["ours"])) == 4
    assert (result["broken"], result["distance"] < 0.02) == (sorted(BROKEN.get(key, [()])[0]), True)


@pytest.mark.parametrize("kind", ["w8a8", pytest.param("w4a8", marks=pytest.mark.full)])
def test_the_built_in_method_of_vllm_ascend_is_right_on_the_emulator(outcome, kind):
    name = f"modelslim/moe_{kind}"
    check_logits(outcome("vllm_ascend", **serving(name, quantization="ascend"))["logits"], name)
