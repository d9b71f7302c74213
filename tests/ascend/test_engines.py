"""SGLang and vllm-ascend, from their wheels, on the emulator: with our config, and beside their own kernels."""

import json
import subprocess
from itertools import count
from pathlib import Path

import pytest

from tests.engines.harness import VENVS, distance, environment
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
SGLANG_LINEAR = {
    "W8A8": "NPUW8A8Int8LinearMethod",
    "W8A8_DYNAMIC": "NPUW8A8Int8DynamicLinearMethod",
    "W4A4_DYNAMIC": "NPU_W4A4DynamicLinearMethod",
    "W8A8_MXFP8": "NPUMXFP8LinearMethod",
    "W4A4_MXFP4": "NPUSingleLevelMXFP4OfflineLinearMethod",
    "W4A8_MXFP": "NPUMXFP4W4A8OfflineLinearMethod",
}
SGLANG_EXPERTS = {
    "W8A8_DYNAMIC": {"method": "NPUW8A8Int8MoEMethod"},
    "W4A8_CHANNEL": {"method": "NPUW4A8Int8MoEMethod", "is_per_channel_weight": True},
    "W4A4_DYNAMIC": {"method": "NPUW4A4Int4MoEMethod"},
}
VLLM_LINEAR = ("W8A8", "W8A8_DYNAMIC", "W4A4_DYNAMIC", "W4A4_FLATQUANT_DYNAMIC", "W8A16", "W4A8_DYNAMIC")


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


def test_vllm_ascend_refuses_an_option_that_would_go_wrong(outcome):
    job = serving("modelslim/moe_w8a8", additional_config={"multistream_overlap_gate": True})
    assert "do not support multistream_overlap_gate" in outcome("vllm_ascend", "error", **job)


@pytest.mark.parametrize(("scheme", "asked"), [("W8A8_DYNAMIC", "int8"), ("W4A16", "bf16")])
def test_sglang_runs_what_deepep_dispatched(outcome, scheme, asked):
    assert outcome("sglang", task="dispatched", scheme=scheme) == [asked, [True, True]]


# Where the weight's layout is not the engine's: ours, theirs, and the rules of the pages that theirs breaks.
DEPARTURES = {
    ("sglang", "W4A4_DYNAMIC"): ("ND transposed", "ND", []),  # ours is vllm-ascend's
    ("vllm_ascend", "W8A16"): ("ND transposed", "NZ", ["weight_quant: NZ only in graph mode"]),
    ("vllm_ascend", "W4A8_DYNAMIC"): ("ND", "NZ", ["weight_quant: NZ only in graph mode"]),
}


@pytest.mark.parametrize(
    ("engine", "scheme"), [*(("sglang", s) for s in SGLANG_LINEAR), *(("vllm_ascend", s) for s in VLLM_LINEAR)]
)
def test_linear_calls_match_the_engines(outcome, engine, scheme):
    how = {"method": SGLANG_LINEAR[scheme]} if engine == "sglang" else {"model": serving("modelslim/moe_w8a8")["model"]}
    result = outcome(engine, task="linear", scheme=scheme, chip="a5" if "MX" in scheme else "a2", **how)
    ours, theirs = without_scales(result["ours"]), without_scales(result["theirs"])
    assert result["distance"] < 0.006
    assert len(result["ours"]) <= len(result["theirs"])
    our_weight, their_weight = ours[-1][1].pop(), theirs[-1][1].pop()
    assert ours == theirs
    if departure := DEPARTURES.get((engine, scheme)):
        assert (our_weight[0], our_weight[2], their_weight[2], result["broken"]) == (their_weight[0], *departure)
    else:
        assert (our_weight, result["broken"]) == (their_weight, [])


def check_experts(ours, theirs):
    """Routing, products and combining must be alike. SwiGLU and the rounding after it may be fused either way."""

    def skeleton(calls):
        named = ((name.removesuffix("_swiglu_quant_v2"), operands) for name, operands in without_scales(calls))
        return [(name, operands) for name, operands in named if "moe" in name or "matmul" in name]

    assert len(vendor_calls(ours)) <= len(vendor_calls(theirs))
    assert len(ours) <= len(theirs)
    assert skeleton(ours) == skeleton(theirs)
    assert len(skeleton(ours)) == 4


@pytest.mark.parametrize("scheme", SGLANG_EXPERTS)
def test_expert_calls_match_sglang(outcome, scheme):
    result = outcome("sglang", task="experts", scheme=scheme, **SGLANG_EXPERTS[scheme])
    check_experts(result["ours"], result["theirs"])
    assert (result["broken"], result["distance"] < 0.02) == ([], True)


@pytest.mark.parametrize("kind", ["w8a8", pytest.param("w4a8", marks=pytest.mark.full)])
def test_expert_calls_match_vllm_ascend(outcome, kind):
    ours, theirs = (
        outcome("vllm_ascend", **serving(f"modelslim/moe_{kind}", quantization=name)) for name in ("mixedq", "ascend")
    )
    check_experts(ours["calls"], theirs["calls"])
    check_logits(theirs["logits"], f"modelslim/moe_{kind}")  # the emulator is right for their code too
