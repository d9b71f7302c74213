"""The docs' `mixedq` commands, in each page's order, on a tiny model. selftest and bench have their own tests."""

import json
import re
import shlex
import shutil
from pathlib import Path

import pytest
from typer.testing import CliRunner

from mixedq.cli import app
from tests.quantizer import tiny

ROOT = Path(__file__).parent.parent


def commands(page):
    """A line with options in brackets is a synopsis."""
    blocks = "".join(re.findall(r"```sh\n(.*?)```", page.read_text(), re.S))
    return re.findall(r"^ *mixedq ((?:run|inspect|quantize|eval) [^\[\n]*?)(?: > \S+)?$", blocks, re.M)


PAGES = [page for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))) if commands(page)]


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("docs")
    tiny.build(folder / "MODEL", num_attention_heads=8, num_key_value_heads=8, num_hidden_layers=1)
    tiny.quantize(folder / "MODEL", folder / "FP8_MODEL", "FP8", calibrate=False)
    text = tiny.TEXT.read_text()[:1500]
    for name in ("text", "other", "valid", "test"):
        (folder / f"{name}.txt").write_text(text)
    (folder / "chats.jsonl").write_text(json.dumps({"text": text}))
    (folder / "rules.txt").write_text("W8A8\ndown_proj=W8A16\n")
    return folder


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_commands_succeed(page, files, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(files, tmp_path / "files"))
    for line in commands(page):
        result = CliRunner().invoke(app, shlex.split(line.replace("$MODEL", "MODEL"), comments=True))
        assert result.exit_code == 0, f"mixedq {line}\n{result.output}\n{result.exception!r}"
