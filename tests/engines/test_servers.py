"""Real models behind both HTTP servers."""

import json
import subprocess
from pathlib import Path

import pytest

from tests.engines.harness import VENVS
from tests.engines.servers import server

pytestmark = [pytest.mark.full, pytest.mark.parametrize("name", ["vllm", "sglang"])]


def ask(name, running, model, requests, tokens):
    command = [
        VENVS / name / "bin/python",
        Path(__file__).with_name("client.py"),
        running.port,
        model,
        requests,
        tokens,
    ]
    answers = json.loads(subprocess.check_output(list(map(str, command))))
    assert len(answers) == requests and all(answer["end"] in ("stop", "length") for answer in answers)
    return answers


def test_a_dense_model_answers(name, tmp_path):
    model = "HuggingFaceTB/SmolLM2-135M-Instruct"
    with server(name, model, tmp_path / "log", "W8A8") as running:
        assert "Paris" in ask(name, running, model, 1, 16)[0]["text"]
    assert "W8A8_DYNAMIC" in (tmp_path / "log").read_text()


def test_an_moe_model_answers_32_streams_and_its_memory_stays_flat(name, tmp_path):
    model = "ibm-granite/granite-3.1-1b-a400m-instruct"
    with server(name, model, tmp_path / "log", "W8A8") as running:
        assert all(answer["capital"] in answer["text"] for answer in ask(name, running, model, 32, 16))
        ask(name, running, model, 64, 2)
        before = running.memory()
        ask(name, running, model, 500, 2)
        print(f"{name}: {before >> 20} MiB before the 500 requests, {running.memory() >> 20} MiB after")
        assert running.memory() < 1.02 * before
    assert "experts" in (tmp_path / "log").read_text()
