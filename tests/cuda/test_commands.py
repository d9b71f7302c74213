"""`mixedq selftest` and `mixedq bench`, on the CPU's kernels and on the CUDA ones."""

import json
import threading

import pytest
import torch
from typer.testing import CliRunner

from mixedq import MixedQError
from mixedq.backends import backend_for, timing
from mixedq.backends.cuda.linear import TritonLinear
from mixedq.backends.diagnostics import checks, contest, peers
from mixedq.cli import app
from mixedq.schemes import registry
from tests.cuda.vendors import on_fake_cuda

CPU = torch.device("cpu")


def run(line):
    return CliRunner().invoke(app, [*line.split(), "--device", "cpu"], catch_exceptions=False)


@pytest.fixture(autouse=True)
def small(monkeypatch):
    monkeypatch.setattr(timing, "_MOST_COPIES", 2)
    for name, size in {"OUTPUTS": 32, "INPUTS": 128, "HIDDEN": 64, "WIDTH": 64, "EXPERTS": 2}.items():
        monkeypatch.setattr(checks, name, size)


def test_selftest_checks_each_kernel_of_the_cpu():
    result, backend = run("selftest --scheme W8A8 --json"), backend_for("cpu")
    rows = json.loads(result.stdout)["checks"]
    assert result.exit_code == 0 and {row["status"] for row in rows} == {"done"}
    assert [row["kernel"] for row in rows] == [k.name for k in (*backend.linear_kernels(), *backend.moe_kernels())]


def test_selftest_covers_every_scheme_and_fails_when_time_runs_out():
    result = run("selftest --seconds 0 --json")
    rows = json.loads(result.stdout)["checks"]
    assert result.exit_code == 1 and {row["status"] for row in rows} == {"skipped"}
    assert {(row["scheme"], row["layer"]) for row in rows} == {
        (name, layer) for name in registry().keys() - {"FLOAT"} for layer in ("linear", "experts")
    }


def test_selftest_names_a_wrong_kernel_and_goes_on(emulate, monkeypatch):
    emulate("sm90")
    product = TritonLinear.product
    monkeypatch.setattr(TritonLinear, "product", lambda *arguments: product(*arguments) * 1.1)
    result = run("selftest --scheme W8A16:plain")
    assert result.exit_code == 1
    assert "linear: triton FAILED; experts: triton_moe\n" in result.stdout and "1 of 2 checks passed" in result.stdout
    assert "triton on W8A16 (linear): it is off by 0.1 on 1 tokens" in result.stdout


@pytest.mark.parametrize(
    "line",
    ["selftest --scheme W8A8", "bench --scheme W8A8 --shape 64x128 --shape 128x128 --shape 64x64x4x2 --tokens 1"],
)
def test_rehearsals_run_each_kernel_once_without_a_graph_or_a_clock(monkeypatch, line):
    rehearsals = []
    monkeypatch.setattr(timing, "compile_ahead", lambda calls, *_: rehearsals.extend(calls))
    monkeypatch.setattr(checks, "has_graphs", lambda device: True)
    monkeypatch.setattr(contest, "peers", lambda device: [])
    result = json.loads(run(f"{line} --seconds 0 --json").stdout)
    monkeypatch.setattr(checks, "capture", None)
    monkeypatch.setattr(contest, "seconds_per_call", None)
    for rehearse in rehearsals:
        rehearse()
    assert len(rehearsals) == sum(
        "128 outputs" not in row.get("shape", "") for row in result.get("checks") or result["timings"]
    )


def test_compiling_ahead_is_parallel_and_gives_no_verdict(monkeypatch):
    monkeypatch.setattr(timing.os, "cpu_count", lambda: 3)
    barrier, seen = threading.Barrier(3, timeout=30), []

    def call():
        seen.append(barrier.wait())
        raise checks.Disagreement

    timing.compile_ahead([call] * 3, torch.device("cuda"), 60)
    assert sorted(seen) == [0, 1, 2]


def test_the_graph_check_notices_a_value_read_on_the_host(monkeypatch):
    def capture(call, device):
        result = call()
        return lambda: None, result

    monkeypatch.setattr(checks, "capture", capture)
    with pytest.raises(checks.Disagreement, match="in a graph"):
        checks._same_in_graph(torch.neg, [torch.ones(3)], [torch.full((3,), 2.0)])


def test_bench_times_the_cpu_beside_its_peers():
    result = run("bench --shape 64x128 --shape 64x64x4x2 --scheme W8A8 --tokens 3 --dtype bfloat16 --json")
    rows = json.loads(result.stdout)["timings"]
    assert result.exit_code == 0 and {row["status"] for row in rows} == {"done"}
    dense = {row["name"]: row for row in rows if row["shape"] == "64 outputs x 128 inputs"}
    assert {"FLOAT", "W8A8", "torch float32", "torch int8pack", "torch int4pack"} <= dense.keys()
    for row in dense.values():
        assert row["speedup"] == pytest.approx([dense["FLOAT"]["microseconds"][0] / row["microseconds"][0]], 0.02, 1e-3)
    assert [row["name"] for row in rows if "experts" in row["shape"]] == ["FLOAT", "W8A8"]


def test_bench_prints_a_table_for_cuda_kernels(emulate, monkeypatch):
    emulate("sm90")
    monkeypatch.setattr("mixedq.backends.diagnostics.contest.peers", lambda device: [])
    lines = run("bench --shape 16x128 --scheme FP8 --tokens 1").stdout.splitlines()
    assert lines[0].startswith("cuda:sm90")
    assert [line.split()[:2] for line in lines[-3:]] == [["FLOAT", "float"], ["FP8", "scaled_mm"], ["FP8", "triton"]]


def test_a_peer_that_cannot_run_is_no_failure():
    result = run("bench --shape 3x5 --scheme FLOAT --tokens 1")
    assert result.exit_code == 0 and "it needs a multiple of 16 outputs and 128 inputs" in result.stdout


@pytest.mark.parametrize("build", [peers._scaled_mm, peers._int4pack])
def test_torch_s_cuda_peers_obey_its_layout_rules(monkeypatch, build):
    monkeypatch.setattr(peers, "_noise", lambda n, k, dtype, device, *_: torch.empty(n, k, dtype=dtype, device=device))
    x = torch.empty(3, 256, dtype=torch.float8_e4m3fn if build is peers._scaled_mm else torch.bfloat16)
    assert on_fake_cuda(lambda x: build(64, 256, x.device)(x), x).shape == (3, 64)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("bench --shape 0x8", "is not a shape"),
        ("bench --shape 8x8x2x3", "more experts than there are"),
        ("bench --shape 9999999x9999999", "Time a smaller one"),
        ("bench --tune", "no launch settings"),
        ("bench --tune --scheme FP8", "only --device and --seconds"),
        ("selftest --scheme W9A9", "is not a scheme"),
        ("selftest --scheme FLOAT", "has no kernel"),
        ("selftest --dtype int8", "is not a float type"),
    ],
)
def test_bad_usage(line, message):
    with pytest.raises(MixedQError, match=message):
        run(line)


def test_the_timer_takes_turns_and_gives_the_median(monkeypatch):
    now, costs, order = [0.0], iter([50.0, 50.0, 1.0, 9.0, 2.0]), []

    def call(name):
        order.append(name)
        now[0] += next(costs)

    monkeypatch.setattr(timing, "perf_counter", lambda: now[0])
    assert timing.seconds_per_call([lambda: call("a"), lambda: call("b")], CPU) == 2.0
    assert "".join(order) == "ababa"
