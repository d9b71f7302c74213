"""The exporters' checkpoints in both engines, against the exporters' own logits."""

import pytest

from tests.engines.harness import distance
from tests.exported import EXPORTED

QUICK = {
    "modelslim/w8a8_static_bf16",
    "modelslim/w4a4_dynamic",
    "modelslim/mixed_float_sharded",
    "modelslim/fused_shards_differ",
    "modelslim/anti_outlier_norm_bias",
    "modelslim/moe_w4a8",
}


def case(*values, quick=False):
    return pytest.param(*values, marks=() if quick else pytest.mark.full)


def served(engine, name, **options):
    """How far the engine's log-probabilities are from the exporter's."""
    expected = EXPORTED[name].expected
    outcome = engine.run(EXPORTED[name].path, ("scores", expected["input_ids"][0].tolist(), 256), **options)
    return distance(outcome[0], expected["logits"])


@pytest.mark.parametrize("name", [case(name, quick=name in QUICK) for name in EXPORTED])
def test_log_probabilities_match_the_exporter(engine, name):
    assert served(engine, name) <= EXPORTED[name].logits_limit


@pytest.mark.parametrize(
    ("name", "ep"),
    [
        case("modelslim/w8a8_static_fp16_bias", False),
        case("modelslim/fused_shards_differ", False),
        case("modelslim/anti_outlier_norm_bias", False),
        case("modelslim/quarot_online", False),
        case("modelslim/legacy_w4a16_group", False),
        case("modelslim/moe_w8a8", False),
        case("modelslim/moe_w4a8", True),
        case("modelopt/int4_awq", False),
        case("modelopt/moe_nvfp4", False),
        case("modelopt/moe_fp8", True),
        case("compressed-tensors/w4a16_hadamard", False),
        case("fp8/moe", True),
        case("gptq-awq/gptq_int4", False),
    ],
)
def test_two_ranks_match_the_exporter(engine, name, ep):
    assert served(engine, name, tp=2, ep=ep) <= EXPORTED[name].logits_limit


@pytest.mark.parametrize("name", ["modelslim/w8a8_static_fp16_bias", "modelslim/moe_w4a8", "modelopt/nvfp4"])
@pytest.mark.full
def test_the_models_own_float_type_serves_too(engine, name):
    assert served(engine, name, dtype="auto") <= EXPORTED[name].logits_limit
