"""The README's table of formats by backend is generated, and its Python example runs."""

import re
from pathlib import Path

import torch

import mixedq
from mixedq.backends import backend_for_target
from mixedq.formats import FORMATS
from tests.exported import EXPORTED

README = (Path(__file__).parent.parent / "README.md").read_text()
# What each backend's tests run on
COLUMNS = {
    "CPU": (["cpu:avx2", "cpu:avx512"], "ran on x86"),
    "NVIDIA, sm80 to sm100": (["cuda:sm80", "cuda:sm90", "cuda:sm100"], "compiled, interpreted"),
    "Ascend A2": (["ascend:a2"], "emulated"),
}


def stored_schemes():
    """By format, the schemes in its exporter's checkpoints. gpt-oss has no exporter, and one scheme."""
    schemes = {kind.name: set() for kind in FORMATS}
    for exported in EXPORTED.values():
        checkpoint = mixedq.MixedQConfig.from_pretrained(exported.path).checkpoint
        schemes[checkpoint.format.name] |= {
            checkpoint.stored(n).scheme for n in checkpoint.layers if checkpoint.entry(n)
        }
    return {name: found or {mixedq.schemes.linear_scheme("W4A16_MXFP4")} for name, found in schemes.items()}


def support_table():
    rows = [["Format", "Schemes tested", *COLUMNS], ["---"] * (2 + len(COLUMNS))]
    for name, schemes in stored_schemes().items():
        cells = []
        for targets, extent in COLUMNS.values():
            plans = (
                backend_for_target(t).create_weights(s, 4096, 4096, torch.bfloat16) for t in targets for s in schemes
            )
            slow = sorted({plan.kernel.name for plan in plans} & {"reference", "expand"})
            cells.append(extent + "".join(f"; some on `{kernel}`" for kernel in slow))
        rows.append([name, str(len({scheme.name for scheme in schemes})), *cells])
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def test_the_support_table_is_current():
    assert support_table() in README, f"Put this in the README:\n{support_table()}"


def test_the_example_runs(capsys):
    exec(re.search(r"```python\n(.*?)```", README, re.S)[1], {})
    assert re.search(r"down_proj +30 +W8A8_DYNAMIC", capsys.readouterr().out)
