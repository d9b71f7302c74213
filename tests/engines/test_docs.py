"""The commands in docs/serving.md, through a shell and the engines' own parsers, on tiny models."""

import re
import subprocess
from pathlib import Path

import pytest

from tests.engines.harness import distance, environment
from tests.engines.models import tiny
from tests.engines.test_models import SCORES, in_table

PAGE = (Path(__file__).parents[2] / "docs/serving.md").read_text()


def commands(engine, quantized, floats):
    """The recipe in the environment and the words after `serve`, for each of one engine's commands."""
    script = "\n".join(re.findall(r"^```sh\n(.*?)^```", PAGE.partition("## The start-up table")[0], re.M | re.S))
    script = script.replace("HuggingFaceTB/SmolLM2-135M-Instruct", str(floats)).replace("MODEL", str(quantized))
    stubs = f'vllm() {{ :; }}; sglang() {{ :; }}; {engine}() {{ printf "%s\\0" "$MIXEDQ_RECIPE" "${{@:2}}"; echo; }}\n'
    lines = subprocess.check_output(["bash", "-ec", stubs + script], env=environment(), text=True).splitlines()
    return [line.split("\0")[:-1] for line in lines]


@pytest.mark.parametrize(
    ("index", "attention", "down"),
    [
        pytest.param(0, "W8A16", "W8A16", marks=pytest.mark.full),
        pytest.param(1, "W8A8_DYNAMIC", "W8A8_DYNAMIC", marks=pytest.mark.full),
        (2, "W4A8_DYNAMIC", "W8A8_DYNAMIC"),
    ],
)
def test_a_command_serves_what_the_page_says(engine, tmp_path, index, attention, down):
    quantized, floats = (tiny("qwen3", tmp_path / name, head_dim=32) for name in ("quantized", "float"))
    found = commands(engine.name, quantized.export().path, floats.path)
    assert len(found) == 3
    recipe, *words = found[index]
    outcome = engine.run(None, SCORES, recipe=recipe, words=words)
    assert distance(outcome[0], floats.logits()) < (0.3 if "W4" in attention else 0.05)
    assert in_table(outcome, "qkv_proj", attention) and in_table(outcome, "down_proj", down)
