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
