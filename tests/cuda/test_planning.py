"""Choosing kernels and launch settings, which needs neither Triton nor a device."""

import json
import subprocess
import sys

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from mixedq import MixedQError
from mixedq.backends import backend_for_target
from mixedq.backends.cuda import CudaBackend, libraries, table, tuning
from mixedq.backends.kernel import Target
from mixedq.schemes import MoEScheme, fit_rotation
from tests.cuda.layers import ROWS, SCHEMES

SM90 = Target("cuda", "sm90")


@pytest.mark.parametrize(
    ("name", "kernels"),
    [
        ("FP8_STATIC", "triton scaled_mm scaled_mm scaled_mm scaled_mm"),
        ("FP8_BLOCK", "triton triton scaled_mm_blocks triton triton"),
        ("NVFP4", "triton triton triton scaled_mm_mx scaled_mm_mx"),
        ("MXFP4", "triton triton triton scaled_mm_mx triton"),
        ("W8A8_DYNAMIC", "triton triton triton triton triton"),
    ],
)
def test_each_generation_s_choice(monkeypatch, name, kernels):
    monkeypatch.setattr(libraries, "missing", lambda package: f"{package} is not installed")
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    targets = (backend_for_target(f"cuda:sm{level}") for level in (80, 89, 90, 100, 120))
    assert [t.create_weights(ROWS[name], 4096, 4096, torch.bfloat16).kernel.name for t in targets] == kernels.split()


@pytest.mark.parametrize(
    ("name", "levels"),
    [
        ("W4A8_DYNAMIC", [86, 89, 120]),
        ("W4A4_DYNAMIC", [86, 89, 120]),
        ("w4a8-g128", [80, 86, 89, 90, 120]),
        ("w4a4-g48-rotated", []),
    ],
)
def test_where_grouped_integers_meet_in_8_bits(name, levels):
    layers = {
        n: CudaBackend(f"sm{n}").create_weights(SCHEMES[name], 256, 384, torch.bfloat16)
        for n in (80, 86, 89, 90, 100, 120)
    }
    assert [n for n, layer in layers.items() if layer.kernel.note(layer.problem) is None] == levels


def test_libraries_leave_grouped_integers_to_triton(monkeypatch):
    monkeypatch.setattr(libraries, "missing", lambda package: None)
    layer = CudaBackend("sm90").create_weights(SCHEMES["w8a8-g256"], 256, 512, torch.bfloat16)
    assert [kernel.name for kernel in layer.choice.kernels] == ["triton", "reference"]


@settings(max_examples=200, derandomize=True, deadline=None, database=None)
@given(
    st.sampled_from(CudaBackend.architectures),
    st.sampled_from(list(SCHEMES.values())),
    st.sampled_from([torch.bfloat16, torch.float16, torch.float32]),
    st.integers(1, 2**18),
    st.integers(1, 2**18),
)
def test_no_shape_is_left_on_the_reference(arch, scheme, dtype, outputs, inputs):
    backend, scheme = CudaBackend(arch), fit_rotation(scheme, inputs)
    linear = backend.create_weights(scheme, outputs, inputs, dtype)
    experts = backend.create_moe_weights(MoEScheme(scheme, scheme, scheme), 8, inputs, outputs, dtype)
    assert linear.kernel.name != "reference" and experts.kernel.name == "triton_moe"
    assert linear.kernel.regimes(linear.problem)[0] == experts.kernel.regimes(experts.problem)[0] == 1


@pytest.mark.parametrize("arch", ["sm75", "rocm"])
def test_other_gpus_are_told_why(arch):
    layer = CudaBackend(arch).create_weights(ROWS["W4A16"], 256, 256, torch.bfloat16)
    assert layer.kernel.name == "reference" and "8.0 or newer" in layer.choice.refusals["triton"]


def test_planning_imports_no_triton():
    script = """if True:
        import sys, torch
        sys.modules["triton"] = None
        from mixedq.backends import backend_for_target
        from mixedq.reports import LayerReport
        from mixedq.schemes import moe_scheme, registry
        backend = backend_for_target("cuda:sm90")
        for name, scheme in registry().items():
            LayerReport.of(name, backend.create_weights(scheme, 256, 256, torch.bfloat16), 0)
            LayerReport.of(name, backend.create_moe_weights(moe_scheme(name), 4, 256, 256, torch.bfloat16), 0)
    """
    subprocess.run([sys.executable, "-c", script], check=True)


def test_a_tuned_table_replaces_the_shipped_rows():
    rows = {"w8a8": [table.Tile(1, 64, 16, 128, 4, 2), table.Tile(9, 128, 128, 128, 8, 3, library=True)]}
    table.write(table.tuned_file(SM90), rows)
    file = table.tuned_file(SM90)
    file.write_bytes(b"\xef\xbb\xbf" + file.read_bytes().replace(b"\n", b"\r\n"))
    layer = CudaBackend("sm90").create_weights(ROWS["FP8_DYNAMIC"], 256, 256, torch.bfloat16)
    assert table.launch_table(SM90) == table.read(table.shipped_file(SM90)) | rows
    assert layer.kernel.note(layer.problem) == "Triton runs calls of fewer than 9 tokens"


ROW = table.Tile(1, 64, 16, 128, 4, 2)._asdict()


@pytest.mark.parametrize(
    "content",
    [
        "{",
        "[]",
        {"w8a8": []},
        {"w8a8": [ROW | {"tokens": 2}]},
        {"blocks": [ROW | {"k": 256}]},
        {"w8a8": [ROW | {"n": 48}]},
        {"w8a8": [ROW | {"programs": "many"}]},
        {"w8a8": [{}]},
    ],
)
def test_a_damaged_table_is_named(content):
    table.tuned_file(SM90).parent.mkdir(parents=True)
    table.tuned_file(SM90).write_text(content if isinstance(content, str) else json.dumps(content))
    with pytest.raises(MixedQError, match=r"sm90\.json is not a launch table.*Delete it"):
        CudaBackend("sm90")


def test_tuning_keeps_what_is_quicker_and_right(emulate, monkeypatch):
    """The clock is scripted: more stages are quicker up to 5, and a doubled `n` is quicker still but computes zeros."""
    backend, multiply = emulate("sm90"), tuning.TritonLinear.multiply
    rows = table.launch_table(SM90)
    rows["w8a16"], rows["experts w8a16"] = [table.Tile(1, 64, 16, 128, 4, 3)], [table.Tile(1, 64, 16, 128, 4, 5)]
    for name, value in {
        "SIZE": 64,
        "EXPERTS": 1,
        "TOP": 1,
        "HIDDEN": 16,
        "WIDTH": 16,
        "_SCHEMES": [ROWS["W8A16"]],
    }.items():
        monkeypatch.setattr(tuning, name, value)

    def clock(calls, device, seconds):
        tile = calls[0].args[0]
        return 0.1 if tile.n == 128 and tile.stages == 3 else 1 + abs(tile.stages - 5)

    monkeypatch.setattr(tuning, "seconds_per_call", clock)
    monkeypatch.setattr(
        tuning.TritonLinear, "multiply", lambda self, step, x: multiply(self, step, x) * (step.tile.n == 64)
    )
    file = backend.tune(600, lambda done, total: None)
    assert file == table.tuned_file(SM90)
    assert (
        table.launch_table(SM90)["w8a16"]
        == table.launch_table(SM90)["experts w8a16"]
        == [table.Tile(1, 64, 16, 128, 4, 5)]
    )
