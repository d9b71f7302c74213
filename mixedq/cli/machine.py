"""What `selftest` and `bench` share."""

from collections.abc import Callable, Iterable, Sequence
from time import monotonic
from typing import TYPE_CHECKING, Annotated, Any, NamedTuple

from typer import Option

from mixedq.cli.options import progress_bar
from mixedq.errors import MixedQError, printable

if TYPE_CHECKING:
    import torch

    from mixedq.backends import Backend
    from mixedq.schemes import LinearScheme

Job = Callable[[], Any]
Schemes = Annotated[list[str] | None, Option(help="Only this scheme, such as W8A8 or W4A16:g128. May be repeated.")]
Seconds = Annotated[float, Option(min=0, help="Start nothing new after this long.")]


class Outcome(NamedTuple):
    status: str  # done, failed or skipped
    value: Any = None
    problem: str | None = None


def machine(device: str | None, dtype: str | None) -> tuple["Backend", "torch.dtype", dict[str, str]]:
    """The backend, the float type that it would serve in, and both in words."""
    import torch

    from mixedq.backends import backend_for, best_device

    backend = backend_for(device or best_device())
    assert backend.device is not None
    if backend.device.type == "meta":
        raise MixedQError("The device 'meta' computes nothing. Name one such as cpu or cuda.")
    name = dtype or str(backend.default_dtype() or torch.bfloat16).removeprefix("torch.")
    if name not in ("float32", "bfloat16", "float16"):
        raise MixedQError(f"{name!r} is not a float type. Use float32, bfloat16 or float16.")
    if backend.device.type == "cpu":
        hardware = f"{torch.get_num_threads()} threads"
    else:
        hardware = getattr(torch.get_device_module(backend.device), "get_device_name", str)(backend.device)
    about = {"target": str(backend.target), "device": hardware, "torch": f"torch {torch.__version__}", "dtype": name}
    return backend, getattr(torch, name), about


def parse_schemes(names: Sequence[str]) -> dict[str, "LinearScheme"]:
    from mixedq.recipe import parse_scheme

    return {name: parse_scheme(name, calibrated=True) for name in names}


def attempts(
    title: str, backend: "Backend", jobs: Sequence[Job], rehearsals: Iterable[Job], seconds: float
) -> list[Outcome]:
    """Run jobs until the time is up. One that fails does not stop the others. The rehearsals compile their kernels."""
    import torch

    from mixedq.backends.timing import compile_ahead

    assert backend.device is not None
    end, outcomes = monotonic() + seconds, []
    with progress_bar(title) as progress, torch.no_grad():
        compile_ahead(rehearsals, backend.device, 0.75 * seconds)
        for index, job in enumerate(jobs):
            progress(index, len(jobs))
            try:
                outcomes.append(Outcome("done", job()) if monotonic() < end else Outcome("skipped"))
            except Exception as error:  # compilers and drivers raise anything
                outcomes.append(Outcome("failed", problem=printable(str(error).strip()[:300] or repr(error))))
        progress(len(jobs), len(jobs))
    return outcomes
