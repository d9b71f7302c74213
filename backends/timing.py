"""Timing on any device, with weights out of the cache and without the cost of launching where graphs exist.

weights = [matrix.clone() for _ in range(copies_for(matrix.nbytes))]
seconds_per_call([partial(linear, x, weight) for weight in weights], x.device)
"""

import os
import statistics
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from functools import partial
from itertools import cycle
from time import perf_counter
from typing import Any

import torch

_FOOTPRINT = 2**29  # more than twice any device's last cache
_MOST_COPIES = 256
_MOST_THREADS = 8
_GRAPHS = {"cuda": "CUDAGraph", "npu": "NPUGraph"}
_SHORTEST_SAMPLE = 5e-3  # a wait for the device is under 1% of this


def copies_for(nbytes: int) -> int:
    """How many copies of a weight to take in turn, so that none is still cached when its turn comes."""
    return min(-(-_FOOTPRINT // nbytes), _MOST_COPIES)


def compile_ahead(calls: Iterable[Callable[[], Any]], device: torch.device, seconds: float) -> None:
    """Make calls on several cores, for the kernels that they compile. Only Triton allows that.

    None may capture a graph. Errors are dropped: they come again when the call is made for its result.
    """
    if device.type == "cuda":
        pool = ThreadPoolExecutor(min(os.cpu_count() or 1, _MOST_THREADS))
        try:
            wait([pool.submit(call) for call in calls], seconds)
        finally:
            pool.shutdown(cancel_futures=True)


def has_graphs(device: torch.device) -> bool:
    return device.type in _GRAPHS


def capture(call: Callable[[], Any], device: torch.device) -> tuple[Callable[[], None], Any]:
    """Record a call in a device graph. Returns a function that replays it, and the result that it then rewrites."""
    module = torch.get_device_module(device)
    with module.device(device):
        call()
        graph = getattr(module, _GRAPHS[device.type])()
        with module.graph(graph):
            result = call()
    return graph.replay, result


def seconds_per_call(
    calls: Sequence[Callable[[], Any]], device: torch.device, seconds: float = 0.1, graph: bool = True
) -> float:
    """The median time of one of `calls`, which take turns for about `seconds`, and at least three times."""
    synchronize, count = torch.get_device_module(device).synchronize, 1
    if graph and has_graphs(device):
        replay, _ = capture(partial(_call_all, calls), device)
        calls, count = [replay], len(calls)
    turns = cycle(calls)

    def sample(repeats: int) -> float:
        synchronize(device)
        start = perf_counter()
        for _ in range(repeats):
            next(turns)()
        synchronize(device)
        return (perf_counter() - start) / repeats

    sample(1)  # may compile
    repeats = int(_SHORTEST_SAMPLE / sample(1)) + 1
    end = perf_counter() + seconds
    samples = [sample(repeats) for _ in range(3)]
    while perf_counter() < end:
        samples.append(sample(repeats))
    return statistics.median(samples) / count


def _call_all(calls: Sequence[Callable[[], Any]]) -> None:
    for call in calls:
        call()
