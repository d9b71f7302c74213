"""`mixedq run`, as a user types it."""

import re
import subprocess
import sys
import tomllib

import pytest

from tests.exported import ROOT

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def mixedq(*arguments, **options):
    return subprocess.run(
        [sys.executable, "-m", "mixedq", *map(str, arguments)], capture_output=True, text=True, **options
    )


def test_a_real_model_answers_on_the_fast_kernels():
    done = mixedq("run", MODEL, "-", "--recipe", "W8A8", "--report", input="\ufeffWhat is the capital of France?")
    assert done.returncode == 0, done.stderr
    assert done.stdout.startswith("The capital of France is Paris")
    assert "W8A8_DYNAMIC" in done.stderr and "reference" not in done.stderr
    assert "prompt 37 tokens" in done.stderr  # the byte-order mark is none of them
    assert re.search(r"tokens/s; weights [\d.]+ MiB.*\n$", done.stderr)


@pytest.mark.full
@pytest.mark.parametrize("model", [MODEL, "ibm-granite/granite-3.1-1b-a400m-instruct"])
def test_four_bit_models_answer(model):
    assert "Paris" in mixedq("run", model, "What is the capital of France?", "--recipe", "W4A8").stdout


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((MODEL, "Hi", "--recipe", "W8A9"), "Did you mean W8A8?"),
        (("./no/such/folder", "Hi"), "There is no folder ./no/such/folder"),
        ((ROOT / "modelslim/w8a16", "Hi"), "tokenizer"),
        ((MODEL, " "), "The prompt is empty"),
        ((MODEL, "Hi", "--max-tokens", "0"), "--max-tokens"),
    ],
)
def test_bad_input_exits_with_a_message(arguments, message):
    done = mixedq("run", *arguments)
    assert (done.returncode, done.stdout) == (2, "")
    assert message in done.stderr and "Traceback" not in done.stderr


def test_the_version_is_the_projects():
    project = tomllib.loads((ROOT.parent.parent / "pyproject.toml").read_text())["project"]
    assert mixedq("--version").stdout == f"mixedq {project['version']}\n"
