"""What only a real GPU shows: sizes that fill it, graphs and streams."""

import pytest
import torch

from mixedq.backends import backend_for
from mixedq.backends.diagnostics.checks import checks, every_scheme
from mixedq.backends.samples import as_exported, random_expert, random_inputs, random_weight
from mixedq.schemes import moe_scheme
from tests.cuda.conftest import HAS_GPU
from tests.cuda.layers import LIMITS, SCHEMES, experts, experts_error, linear, linear_error

pytestmark = pytest.mark.skipif(not HAS_GPU, reason="needs a GPU")
BF16 = torch.bfloat16
HEADLINE = ["FP8_STATIC", "FP8_DYNAMIC", "FP8_BLOCK", "W8A8_DYNAMIC", "W4A16", "w4a8-channel", "w4a8-g128", "W4A8_AWQ"]
HEADLINE += ["W4A8_DYNAMIC", "NVFP4"]


@pytest.mark.parametrize("name", HEADLINE)
def test_a_real_size_gives_the_same_result_every_time(name):
    weight = as_exported(random_weight(SCHEMES[name], 4096, 4096, bias=True))
    layer = linear(backend_for("cuda"), weight)
    for tokens in (1, 16, 63, 256, 1027):
        assert linear_error(layer, weight, tokens) < LIMITS[BF16]
        x = random_inputs(tokens, 4096, BF16, device="cuda")
        first = layer(x)
        assert all(torch.equal(first, result) for result in [layer(x) for _ in range(20)])


@pytest.mark.parametrize("name", ["FP8_STATIC", "FP8_BLOCK", "W4A16"])
def test_many_experts(name):
    group = [random_expert(moe_scheme(name), 512, 256, seed=seed) for seed in range(64)]
    layer = experts(backend_for("cuda"), group)
    for tokens in (1, 2, 16, 300, 1500):
        error, rounding = experts_error(layer, group, tokens, top=8)
        assert error < 2 * LIMITS[BF16] + rounding / 2


@pytest.mark.parametrize(
    "scheme",
    [s if s in map(SCHEMES.get, HEADLINE) else pytest.param(s, marks=pytest.mark.full) for s in every_scheme()],
    ids=lambda s: s.name,
)
def test_graphs_replay_on_new_inputs(scheme):
    for check in checks(backend_for("cuda"), [scheme], BF16):
        assert check.in_graph
        check.run()
