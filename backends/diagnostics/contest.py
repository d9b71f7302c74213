"""Timing kernels beside the float GEMM and the peers, with activation quantization counted."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import NamedTuple

import torch

from mixedq.backends.base import Backend
from mixedq.backends.diagnostics.layers import random_layer, weight_copies
from mixedq.backends.diagnostics.peers import Peer, peers
from mixedq.backends.packed import Packed
from mixedq.backends.proof import Disagreement
from mixedq.backends.reference import ExpertLoop
from mixedq.backends.samples import random_inputs, random_routing
from mixedq.backends.timing import copies_for, seconds_per_call
from mixedq.schemes import FLOAT, LinearScheme, MoEScheme, fit_rotation

_ROUTINGS = 16  # few tokens touch few experts, which would stay in the cache if they were always the same


class Shape(NamedTuple):
    """A linear layer; or gated experts with `inputs` as the hidden size and `outputs` as their width."""

    outputs: int
    inputs: int
    experts: int = 0
    top: int = 0

    def __str__(self) -> str:
        if self.experts:
            return f"{self.experts} experts of {self.inputs} x {self.outputs}, top {self.top}"
        return f"{self.outputs} outputs x {self.inputs} inputs"


@dataclass(frozen=True)
class Entry:
    shape: Shape
    name: str
    kernel: str
    measure: Callable[[Sequence[int]], list[float]]  # seconds for each token count


def entries(
    backend: Backend, shape: Shape, schemes: dict[str, LinearScheme], dtype: torch.dtype, ranks: slice = slice(1)
) -> Iterator[Entry]:
    """The schemes on their kernels of the given ranks: by default, the one that a model would get."""
    for name, scheme in schemes.items():
        kernels = _empty(backend, shape, scheme, dtype).choice.kernels
        for rank in range(max(len(kernels) - 1, 1))[ranks]:
            yield Entry(shape, name, kernels[rank].name, partial(_time_own, backend, shape, scheme, dtype, rank))


def rivals(backend: Backend, shape: Shape, dtype: torch.dtype) -> Iterator[Entry]:
    """First the float layer that all speed-ups refer to, then the peers."""
    assert backend.device is not None
    yield from entries(backend, shape, {"FLOAT": FLOAT}, dtype)
    for peer in () if shape.experts else peers(backend.device):
        if (peer.dtype, peer.bits) != (dtype, 8 * dtype.itemsize):
            yield Entry(shape, peer.name, "peer", partial(_time_peer, peer, shape, backend.device))


def _empty(backend: Backend, shape: Shape, scheme: LinearScheme, dtype: torch.dtype) -> Packed:
    first = fit_rotation(scheme, shape.inputs)
    if not shape.experts:
        return backend.create_weights(first, shape.outputs, shape.inputs, dtype)
    schemes = MoEScheme(first, first, fit_rotation(scheme, shape.outputs))
    return backend.create_moe_weights(schemes, shape.experts, shape.inputs, shape.outputs, dtype)


@lru_cache(maxsize=8)
def _inputs(tokens: int, width: int, device: torch.device) -> torch.Tensor:
    """A shape's entries share them, since drawing them takes longer than timing does."""
    return random_inputs(tokens, width, torch.bfloat16).to(device)


def _time_own(
    backend: Backend, shape: Shape, scheme: LinearScheme, dtype: torch.dtype, rank: int, counts: Sequence[int]
) -> list[float]:
    layer = _empty(backend, shape, scheme, dtype)
    del layer.choice.kernels[:rank]
    kernel = layer.kernel
    if random_layer(backend, layer).kernel is not kernel:
        raise Disagreement(layer.choice.refusals[kernel.name])
    copies, device, seconds = weight_copies(layer), layer.device, []
    for tokens in counts:
        x = _inputs(tokens, shape.inputs, device).to(dtype)
        if shape.experts:
            routes = ([t.to(device) for t in random_routing(tokens, *shape[2:], seed)] for seed in range(_ROUTINGS))
            calls = [partial(layer.runner, x, *route, copies[i % len(copies)], False) for i, route in enumerate(routes)]
        else:
            calls = [partial(layer.runner, x, None, tensors, False) for tensors in copies]
        seconds.append(seconds_per_call(calls, device, graph=not isinstance(kernel, ExpertLoop)))
    return seconds


def _time_peer(peer: Peer, shape: Shape, device: torch.device, counts: Sequence[int]) -> list[float]:
    copies = copies_for(shape.outputs * shape.inputs * peer.bits // 8)
    layers = [peer.build(shape.outputs, shape.inputs, device) for _ in range(copies)]
    inputs = (_inputs(tokens, shape.inputs, device).to(peer.dtype) for tokens in counts)
    return [seconds_per_call([partial(layer, x) for layer in layers], device) for x in inputs]
