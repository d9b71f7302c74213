"""`mixedq quantize` as users meet it: budgets, bad input, and output that is whole or absent."""

import errno
import itertools
import json
import os
import random
import re
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from safetensors.torch import load_file, save_file
from typer.testing import CliRunner

import mixedq
from mixedq.cli import app
from mixedq.errors import MixedQError
from mixedq.quantizer import budget, export
from mixedq.quantizer.calibration import Calibration
from mixedq.quantizer.source import Hollow
from mixedq.quantizer.text import Text
from tests.exported import ROOT, relative_error
from tests.quantizer import tiny


def in_blocks(folder):
    """The stored codes and scales of the blocks' linear layers."""
    tensors = (pair for file in folder.glob("*.safetensors") for pair in load_file(file).items())
    return [t for name, t in tensors if ".layers." in name and t.dim() > 1 and not re.search("router|hadamard", name)]


def contents(folder):
    return {file.name: file.read_bytes() for file in folder.iterdir()}


@pytest.mark.usefixtures("no_kernels")
@pytest.mark.parametrize(
    ("kind", "bits", "format"), [("llama", 5, "compressed-tensors"), ("granitemoe", 6.5, "modelopt")]
)
def test_a_budget_is_kept_and_its_recipe_can_be_reused(source, tmp_path, kind, bits, format):
    (tmp_path / "recipe").write_text(tiny.quantize(source(kind), tmp_path / "a", bits=bits, format=format, tokens=256))
    spent = 8 * sum(t.nbytes for t in in_blocks(tmp_path / "a")) / sum(t.numel() for t in in_blocks(source(kind)))
    assert bits - 1 < spent <= bits
    tiny.quantize(source(kind), tmp_path / "b", str(tmp_path / "recipe"), format=format, tokens=256)
    assert contents(tmp_path / "a") == contents(tmp_path / "b")


@pytest.mark.usefixtures("no_kernels")
@pytest.mark.parametrize("calibrate", [True, False])
@pytest.mark.parametrize("block", [0, 1])
def test_bits_go_to_the_layer_that_matters(tmp_path, block, calibrate):
    model = tiny.build(tmp_path / "model")
    tensors = load_file(model / "model.safetensors")
    tensors[f"model.layers.{1 - block}.mlp.down_proj.weight"] *= 0.01
    tensors[f"model.layers.{block}.mlp.down_proj.weight"] *= 10
    save_file(tensors, model / "model.safetensors", {"format": "pt"})
    tiny.quantize(model, tmp_path / "out", None, calibrate, bits=6.5, choices="W4A16,W8A16")
    schemes = {layer.name: layer.scheme for layer in mixedq.report(mixedq.load(tmp_path / "out"))}
    assert [schemes[f"model.layers.{index}.mlp.down_proj"] for index in (block, 1 - block)] == ["W8A16", "W4A16"]


def test_the_choice_is_within_one_upgrade_of_the_best():
    generator = random.Random(0)
    for _ in range(30):
        sizes = [generator.randint(1, 4) for _ in range(6)]
        points = [[(size * bits, generator.uniform(1, 3) * 2**-bits) for bits in (4, 5, 8)] for size in sizes]
        allowed = generator.randint(4 * sum(sizes), 8 * sum(sizes))
        totals = [tuple(map(sum, zip(*choice, strict=True))) for choice in itertools.product(*points)]
        nbytes, loss = map(
            sum, zip(*(own[i] for own, i in zip(points, budget.choose(points, allowed), strict=True)), strict=True)
        )
        assert nbytes <= allowed
        assert all(loss <= other + 1e-12 for size, other in totals if size <= allowed - 4 * max(sizes))


@pytest.mark.parametrize("target", ["cpu", "cuda:sm90", "ascend:a2"])
def test_a_target_gets_only_fast_kernels(source, tmp_path, target):
    tiny.quantize(source(), tmp_path / "out", bits=6, target=target, tokens=256)
    result = CliRunner().invoke(app, ["inspect", str(tmp_path / "out"), "--target", target, "--json"])
    layers = json.loads(result.stdout)["layers"]
    assert len(layers) >= 8
    assert "reference" not in {layer["kernel"] for layer in layers}


def test_a_family_takes_the_member_that_fits(source, tmp_path):
    said = tiny.quantize(source(), tmp_path / "out", "W4A8,*.down_proj=W8A8", False, format="modelslim")
    assert said.splitlines()[1:3] == ["W4A8_DYNAMIC:channel:plain", "model.layers.*.mlp.down_proj=W8A8_DYNAMIC:plain"]


@pytest.mark.parametrize(
    ("options", "message"),
    [({}, "either --recipe"), ({"recipe": "W8A8", "bits": 5}, "either --recipe"),
     ({"bits": 3}, "3 bits is impossible.*from 4.13"), ({"bits": 17}, "impossible"),
     ({"bits": float("nan")}, "impossible"),
     ({"bits": 5, "choices": "W8A8"}, "impossible"), ({"bits": 5, "choices": "W4A17"}, "not a scheme"),
     ({"recipe": "FLOAT"}, "stay float"), ({"recipe": "W8A8,*.nope=W4A16"}, "matches no layer"),
     ({"recipe": "W8A8,embed_tokens=W8A16"}, "embed_tokens is no linear layer"),
     ({"recipe": "W8A8", "format": "gguf"}, "does not write"),
     ({"recipe": "NVFP4", "format": "modelslim"}, "modelslim has no NVFP4"),
     ({"recipe": "W4A4:g64", "format": "modelslim"}, "only per channel"),
     ({"recipe": "W4A4", "format": "modelopt"}, "modelopt has no W4A4"),
     ({"recipe": "W8A8_DYNAMIC", "format": "modelopt"}, "modelopt has no W8A8_DYNAMIC"),
     ({"recipe": "FP8", "format": "modelopt", "portable": True}, "cannot read modelopt"),
     ({"recipe": "W4A16:g48", "portable": True}, "groups are short"),
     ({"recipe": "FP8_STATIC", "calibrate": False}, "Give --calibration"),
     ({"recipe": "W8A8", "target": "cuda:sm12"}, "no known chip"), ({"recipe": "W8A8", "tokens": 5}, "too few"),
     ({"recipe": "W8A8", "calibration": Path("absent.txt")}, "cannot be read")],
)  # fmt: skip
def test_refusals_come_before_any_work(source, tmp_path, monkeypatch, options, message):
    monkeypatch.setattr(Hollow, "opened", lambda *_: pytest.fail("a block was read"))
    with pytest.raises(MixedQError, match=message):
        tiny.quantize(source(), tmp_path / "out", **options)
    assert not list(tmp_path.iterdir())


def test_what_the_source_has_and_the_output_cannot_hold_is_refused(source, tmp_path):
    with pytest.raises(MixedQError, match="bias from shifted smoothing"):
        tiny.quantize(ROOT / "modelslim/anti_outlier_norm_bias", tmp_path / "out", "W8A8", False)
    with pytest.raises(MixedQError, match=r"leaves .* as W8A8_STATIC"):
        tiny.quantize(ROOT / "modelopt/int8_sq", tmp_path / "out", "*.down_proj=FP8", False)
    with pytest.raises(MixedQError, match="Leave out --portable"):
        tiny.quantize(source("granitemoe"), tmp_path / "out", "W4A16", portable=True)


@pytest.mark.parametrize(
    ("name", "data", "message"),
    [("a.txt", b"", "is empty"), ("a.txt", b" \r\n\n", "is empty"), ("a.txt", b"Too little.", "too short: it has 11"),
     ("a.txt", b"caf\xe9 " * 400, "not UTF-8"), ("a.jsonl", b'{"text": ""}\n', "is empty"),
     ("a.jsonl", b'{"text": "a"}\n\n{"text": \n', "line 3, is not JSON"),
     ("a.json", json.dumps([{"text": "a"}] * 99, indent=2).encode(), "line 1, is not JSON on its own"),
     ("a", b'{"body": "a"}\n', "line 1, has neither"),
     ("a.jsonl", b'{"messages": ["a"]}', "neither text nor messages")],
)  # fmt: skip
def test_bad_calibration_data(source, tmp_path, name, data, message):
    (tmp_path / name).write_bytes(data)
    with pytest.raises(MixedQError, match=message):
        tiny.quantize(source(), tmp_path / "out", "W4A16", calibration=tmp_path / name)


def decoded(path, tokenizer):
    return tokenizer.decode(Text(path, tokenizer, 10**6).ids)


@pytest.mark.parametrize(("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n")])
def test_text_records_and_chats(tmp_path, encoding, newline):
    tokenizer = tiny.tokenizer()
    tokenizer.chat_template = "{% for m in messages %}<{{ m.role }}>{{ m.content }}{% endfor %}"
    chat = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Ho"}]
    records = "".join(json.dumps(each) + "\n" for each in ({"text": "Één"}, {"text": ""}, {"messages": chat}, chat))
    long_text = "\nA line of words.\n" * 9000
    for name, text, expected in (("a", records, "Één\n\n" + "<user>Hi<assistant>Ho" * 2), ("b", long_text, long_text)):
        (tmp_path / name).write_text(text, encoding=encoding, newline=newline)
        assert decoded(tmp_path / name, tokenizer) == expected


def test_calibration_data_may_come_through_a_pipe(source, tmp_path):
    with tiny.piped_text() as pipe:
        tiny.quantize(source(), tmp_path / "piped", "W8A16", calibration=pipe, tokens=256)
    tiny.quantize(source(), tmp_path / "stored", "W8A16", tokens=256)
    assert contents(tmp_path / "piped") == contents(tmp_path / "stored")


def test_no_more_of_a_file_is_read_than_is_needed(tmp_path):
    (tmp_path / "a").write_bytes(b"word " * 100_000 + b"\xff")
    assert Text(tmp_path / "a", tiny.tokenizer(), 16 * 1024).windows(1024, 64).shape == (16, 64)


def test_a_folder_is_replaced_only_on_request(source, tmp_path):
    out, notes = tmp_path / "out", tmp_path / "notes"
    out.mkdir()
    tiny.quantize(source(), out, "W8A16", False)
    before = contents(out)
    assert {"config.json", "tokenizer.json", "generation_config.json", "model.safetensors"} < before.keys()
    assert len({file.stat().st_mode for file in out.iterdir()}) == 1
    with pytest.raises(MixedQError, match="--overwrite"):
        tiny.quantize(source(), out, "W4A16", False)
    with pytest.raises(MixedQError, match="being read"):
        tiny.quantize(out, out, "W4A16", False, overwrite=True)
    notes.mkdir()
    (notes / "thesis.txt").write_text("mine")
    with pytest.raises(MixedQError, match="not a model's folder"):
        tiny.quantize(source(), notes, "W4A16", False, overwrite=True)
    notes.rename(out / "notes")
    with pytest.raises(MixedQError, match="would also delete notes"):
        tiny.quantize(source(), out, "W4A16", False, overwrite=True)
    (out / "notes").rename(notes)
    assert contents(out) == before
    tiny.quantize(source(), out, "W4A16", False, overwrite=True)
    assert contents(out) != before
    assert sorted(tmp_path.iterdir()) == [notes, out]


@pytest.mark.parametrize("format", ["modelslim", "modelopt"])
def test_each_formats_own_output_can_be_replaced(source, tmp_path, format):
    tiny.quantize(source(), tmp_path / "out", "W8A16", False, format=format)
    tiny.quantize(source(), tmp_path / "out", "W8A16", False, overwrite=True)
    assert not list((tmp_path / "out").glob("*quant*"))


def test_a_mount_point_is_refused_before_any_work(source, tmp_path, monkeypatch):
    monkeypatch.setattr(os.path, "ismount", lambda path: path == tmp_path)
    with pytest.raises(MixedQError, match="Name a new folder inside it"):
        tiny.quantize(source(), tmp_path, "W8A16", False)


@pytest.mark.parametrize(
    ("owner", "name", "failure", "raised"),
    [(export, "save_file", OSError(errno.ENOSPC, "No space left on device"), MixedQError),
     (os, "fsync", OSError(errno.ENOSPC, "No space left on device"), MixedQError),
     (Calibration, "fit_block", KeyboardInterrupt(), KeyboardInterrupt)],
)  # fmt: skip
def test_a_failure_leaves_the_old_model(source, tmp_path, monkeypatch, owner, name, failure, raised):
    def fail(*_):
        raise failure

    tiny.quantize(source(), tmp_path / "out", "W8A16", False)
    before = contents(tmp_path / "out")
    monkeypatch.setattr(owner, name, fail)
    with pytest.raises(raised):
        tiny.quantize(source(), tmp_path / "out", "W4A16", overwrite=True, tokens=256)
    assert list(tmp_path.iterdir()) == [tmp_path / "out"]
    assert contents(tmp_path / "out") == before


def run(*arguments, **options):
    command = [sys.executable, "-m", "mixedq", "quantize", *map(str, arguments)]
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, **options)


@pytest.mark.parametrize("number", [signal.SIGINT, pytest.param(signal.SIGTERM, marks=pytest.mark.full)])
def test_a_signal_leaves_nothing(source, tmp_path, number):
    default = lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)  # noqa: E731  (background jobs ignore it)
    model = source(num_hidden_layers=8)
    with run(model, tmp_path / "out", "--recipe", "W4A4", "--calibration", tiny.TEXT, preexec_fn=default) as process:
        assert "bits a weight" in process.stdout.readline()
        process.send_signal(number)
        assert "Traceback" not in process.communicate()[1]
    assert process.returncode
    assert not list(tmp_path.iterdir())


def test_a_disk_that_takes_no_more_leaves_nothing(source, tmp_path):
    import resource

    limit = lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))  # noqa: E731
    with run(source(), tmp_path / "out", "--recipe", "W8A8", preexec_fn=limit) as process:
        assert "could not be written" in process.communicate()[1]
    assert process.returncode == 2
    assert not list(tmp_path.iterdir())


def test_the_output_runs_on_the_kernels(source, tmp_path):
    said = tiny.quantize(source(), tmp_path / "out", "W8A8")
    assert "--quantization mixedq" in said.splitlines()[-2]
    assert "reference" not in {layer.kernel for layer in mixedq.report(mixedq.load(tmp_path / "out"))}
    assert relative_error(tiny.logits(tmp_path / "out"), tiny.logits(tiny.stock(source()))) < 0.03


@pytest.mark.usefixtures("no_kernels")
def test_every_chat_template_is_kept(tmp_path):
    model, name = tiny.build(tmp_path / "model"), "additional_chat_templates/tool_use.jinja"
    (model / name).parent.mkdir()
    (model / name).write_text("{{ tools }}")
    for overwrite in (False, True):
        tiny.quantize(model, tmp_path / "out", "W8A8", False, overwrite=overwrite)
    assert (tmp_path / "out" / name).read_text() == "{{ tools }}"
