"""`mixedq bench`."""

import json
import re
import sys
from functools import partial
from itertools import groupby
from typing import TYPE_CHECKING, Annotated

from typer import Exit, Option

from mixedq.cli.machine import Schemes, Seconds, attempts, machine, parse_schemes
from mixedq.cli.options import Device, Dtype, Json, progress_bar
from mixedq.errors import MixedQError, printable

if TYPE_CHECKING:
    import torch

    from mixedq.backends import Backend
    from mixedq.backends.diagnostics.contest import Entry, Shape

# A square, a Qwen3-30B block of experts, and the fused layers of Llama-8B and Llama-70B
_SHAPES = "8192x8192 768x2048x128x8 6144x4096 4096x4096 28672x4096 4096x14336 10240x8192 57344x8192 8192x28672"
_CPU_SHAPES = "4096x4096 768x2048x32x4"
_TOKENS, _CPU_TOKENS = (1, 16, 64, 256, 4096), (1, 16, 256)
_HEADLINE = (
    "FP8_STATIC FP8 FP8_BLOCK W8A8:plain W4A16:g128:plain W4A8:channel:plain W4A8:g128:plain W4A8_AWQ:plain W4A16_NVFP4"
)
_CPU_HEADLINE = "W8A8 W4A8 W4A4 W8A16 W4A16"
_MOST_VALUES = 2**32


def command(
    scheme: Schemes = None,
    shape: Annotated[
        list[str] | None, Option(help="OUTPUTSxINPUTS, or WIDTHxHIDDENxEXPERTSxTOP for experts. May be repeated.")
    ] = None,
    tokens: Annotated[list[int] | None, Option(min=1, max=2**16, help="A token count. May be repeated.")] = None,
    tune: Annotated[bool, Option("--tune", help="Instead, find and keep this GPU's best launch settings.")] = False,
    device: Device = None,
    dtype: Dtype = None,
    seconds: Seconds = 240,
    as_json: Json = False,
) -> None:
    """Time this machine's kernels beside its float GEMM and the peers that are installed."""
    backend, float_type, about = machine(device, dtype)
    if tune:
        if scheme or shape or tokens or dtype:
            raise MixedQError("--tune covers all schemes on shapes of its own. Give it only --device and --seconds.")
        with progress_bar("Tuning") as progress:
            file = backend.tune(seconds, progress)
        print(json.dumps(about | {"table": str(file)}) if as_json else printable(f"Launch settings are in {file}."))
        return
    on_cpu = backend.target.backend == "cpu"
    counts = sorted(set(tokens or (_CPU_TOKENS if on_cpu else _TOKENS)))
    shapes = list(dict.fromkeys(map(_parse_shape, shape or (_CPU_SHAPES if on_cpu else _SHAPES).split())))
    planned = _plan(backend, float_type, shapes, scheme or (_CPU_HEADLINE if on_cpu else _HEADLINE).split(), not scheme)
    # Other shapes need hardly any other kernels. With no token counts, a layer is only built and checked.
    firsts = {(entry.name, entry.kernel, bool(entry.shape.experts)): entry for entry in reversed(planned)}
    rehearsals = (partial(entry.measure, ()) for entry in planned if entry in firsts.values())
    outcomes = attempts("Timing", backend, [partial(entry.measure, counts) for entry in planned], rehearsals, seconds)
    rows: list[dict] = []
    floats: dict[Shape, list[float] | None] = {}
    for entry, outcome in sorted(zip(planned, outcomes, strict=True), key=lambda pair: shapes.index(pair[0].shape)):
        base, times = floats.setdefault(entry.shape, outcome.value), outcome.value or []
        rows.append(
            {"shape": str(entry.shape), "name": entry.name, "kernel": entry.kernel, "status": outcome.status}
            | {"problem": outcome.problem, "microseconds": [round(1e6 * time, 2) for time in times]}
            | {"speedup": [round(slow / time, 3) for slow, time in zip(base or [], times, strict=False)]}
        )
    print(json.dumps(about | {"tokens": counts, "timings": rows}, indent=1) if as_json else _text(about, counts, rows))
    if skipped := sum(row["status"] == "skipped" for row in rows):
        print(
            f"Time ran out before {skipped} of {len(rows)} rows. Raise --seconds, or name a --scheme.", file=sys.stderr
        )
    raise Exit(any(row["problem"] and row["kernel"] != "peer" for row in rows))


def _plan(
    backend: "Backend", dtype: "torch.dtype", shapes: list["Shape"], names: list[str], all_schemes: bool
) -> list["Entry"]:
    """What matters most comes first: on the first shape only, the other schemes and kernels follow."""
    from mixedq.backends.diagnostics.contest import entries, rivals
    from mixedq.schemes import FLOAT, registry

    schemes = {name: scheme for name, scheme in parse_schemes(names).items() if not scheme.is_float}
    covered = {FLOAT, *(scheme.with_transform(hadamard=0) for scheme in schemes.values())}
    others = {name: scheme for name, scheme in registry().items() if all_schemes and scheme not in covered}
    planned = []
    for shape in shapes:
        planned += [*rivals(backend, shape, dtype), *entries(backend, shape, schemes, dtype)]
    planned += entries(backend, shapes[0], others, dtype)
    return [*planned, *entries(backend, shapes[0], schemes | others, dtype, ranks=slice(1, None))]


def _parse_shape(text: str) -> "Shape":
    from mixedq.backends.diagnostics.contest import Shape

    if not re.fullmatch(r"[1-9][0-9]{0,6}(x[1-9][0-9]{0,6})((x[1-9][0-9]{0,3}){2})?", text := text.lower()):
        raise MixedQError(f"{text!r} is not a shape. Write one as in 4096x14336, or 768x2048x128x8 for experts.")
    shape = Shape(*map(int, text.split("x")))
    if shape.top > shape.experts:
        raise MixedQError(f"In {text!r}, a token chooses more experts than there are. Lower the last number.")
    if shape.outputs * shape.inputs * (shape.experts or 1) > _MOST_VALUES:
        raise MixedQError(f"The shape {text!r} has more than {_MOST_VALUES:,} weights. Time a smaller one.")
    return shape


def _text(about: dict[str, str], counts: list[int], rows: list[dict]) -> str:
    rows = [row for row in rows if row["status"] != "skipped"]
    width = max((len(f"{row['name']}  {row['kernel']}") for row in rows), default=0)
    lines = [", ".join(about.values()), "Microseconds, and the speed-up over FLOAT, by number of tokens."]
    for shape, group in groupby(rows, lambda row: row["shape"]):
        lines += ["", shape, " " * width + "".join(f"{count:>19}" for count in counts)]
        for row in group:
            ratios = [f"{ratio:.2f}x" for ratio in row["speedup"]] or [""] * len(row["microseconds"])
            cells = "".join(f"{time:>11.1f}{ratio:>8}" for time, ratio in zip(row["microseconds"], ratios, strict=True))
            lines.append(f"{row['name']}{row['kernel']:>{width - len(row['name'])}}{cells or '  ' + row['problem']}")
    return printable("\n".join(lines))
