"""`mixedq selftest`."""

import json
from collections import Counter
from functools import partial

from typer import Exit

from mixedq.cli.machine import Schemes, Seconds, attempts, machine, parse_schemes
from mixedq.cli.options import Device, Dtype, Json
from mixedq.errors import MixedQError


def command(
    scheme: Schemes = None, device: Device = None, dtype: Dtype = None, seconds: Seconds = 270, as_json: Json = False
) -> None:
    """Check every scheme and kernel of this machine against the reference, in a device graph too."""
    from mixedq.backends.diagnostics.checks import checks, every_scheme

    backend, float_type, about = machine(device, dtype)
    schemes = list(parse_schemes(scheme).values()) if scheme else every_scheme()
    if any(each.is_float for each in schemes):
        raise MixedQError("FLOAT has no kernel to check. Name a quantized scheme.")
    planned = list(checks(backend, schemes, float_type))
    rehearsals = (partial(check.test, False) for check in planned)
    outcomes = attempts("Checking", backend, [check.run for check in planned], rehearsals, seconds)
    rows: list[dict] = [
        {"scheme": check.scheme.name, "detail": check.scheme.detail, "layer": check.layer, "kernel": check.kernel}
        | {"graph": check.in_graph, "status": outcome.status, "problem": outcome.problem}
        for check, outcome in zip(planned, outcomes, strict=True)
    ]
    counts = Counter(row["status"] for row in rows)
    print(json.dumps(about | {"checks": rows}, indent=1) if as_json else _text(about, rows, counts))
    raise Exit(counts["done"] < len(rows))


def _text(about: dict[str, str], rows: list[dict], counts: Counter) -> str:
    results: dict[str, dict[str, list[str]]] = {}
    for row in (row for row in rows if row["status"] != "skipped"):
        mark = " FAILED" * (row["status"] == "failed")
        layers = results.setdefault(f"{row['scheme']}: {row['detail']}", {})
        layers.setdefault(row["layer"], []).append(row["kernel"] + mark)
    width = max(map(len, results), default=0)
    lines = [", ".join(about.values())]
    for name, layers in results.items():
        lines.append(f"{name:{width}}  " + "; ".join(f"{layer}: {', '.join(own)}" for layer, own in layers.items()))
    for row in rows:
        if row["problem"]:
            lines.append(f"{row['kernel']} on {row['scheme']} ({row['layer']}): {row['problem']}")
    graphs = sum(row["graph"] for row in rows if row["status"] == "done")
    lines.append(f"{counts['done']} of {len(rows)} checks passed, {graphs} of them also in a device graph.")
    if counts["failed"]:
        lines.append(
            "A model never runs on a kernel that fails its own check. MIXEDQ_DISABLE_KERNELS skips one by name."
        )
    if counts["skipped"]:
        lines.append(
            f"Time ran out before {counts['skipped']}. Run it again with its kernels compiled, or raise --seconds."
        )
    return "\n".join(lines)
