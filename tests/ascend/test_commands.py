"""`selftest` and `bench` as a user with an NPU runs them. The emulator's times mean nothing, and none is checked."""

import json

import pytest
import torch

from mixedq.cli import main

ON_AN_A5 = ("grouped_fp8", "grouped_block", "grouped_mx", "grouped_fp4")


@pytest.fixture
def command(monkeypatch, capsys):
    def run(*arguments):
        monkeypatch.setattr("sys.argv", ["mixedq", *arguments, "--device", "cpu", "--json"])
        with pytest.raises(SystemExit) as stop:
            main()
        result = json.loads(capsys.readouterr().out)
        rows = result.get("checks") or result["timings"]
        assert [row for row in rows if row["status"] != "done"] == []
        assert not stop.value.code
        return result["target"], {row["kernel"] for row in rows}

    return run


@pytest.mark.parametrize(
    ("arch", "kernels"),
    [
        ("a2", {"grouped_weight_only"}),
        pytest.param("a5", {"block", "mx", "grouped_weight_only", *ON_AN_A5}, marks=pytest.mark.full),
        pytest.param("310p", set(), marks=pytest.mark.full),
    ],
)
def test_selftest_passes_on_every_kernel(chip, command, arch, kernels):
    chip(arch)
    assert command("selftest") == (
        f"ascend:{arch}",
        kernels | {"static", "dynamic", "weight_only", "grouped", "expand"},
    )


def test_bench_times_the_kernels_beside_float(chip, command, monkeypatch):
    device, clone = chip("a2"), torch.Tensor.clone

    def clone_in_its_format(tensor, **options):  # as torch_npu does
        return device.tile(clone(tensor)) if device.tiled_as(tensor) and not options else clone(tensor, **options)

    monkeypatch.setattr(torch.Tensor, "clone", clone_in_its_format)
    monkeypatch.setattr("mixedq.backends.diagnostics.layers.copies_for", lambda nbytes: 2)
    monkeypatch.setattr("mixedq.backends.diagnostics.contest.peers", lambda device: [])
    schemes = ("--scheme", "W8A8", "--scheme", "W4A8:channel:plain", "--scheme", "FP8")
    _, kernels = command("bench", *schemes, "--shape", "128x128", "--shape", "64x128x4x2", "--tokens", "2")
    assert kernels >= {"float", "dynamic", "weight_only", "expand", "grouped"}
    assert "loop" not in kernels
