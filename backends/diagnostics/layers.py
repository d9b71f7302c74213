"""Filling a layer with random weights, for timing."""

import torch

from mixedq.backends.base import Backend
from mixedq.backends.kernel import Tensors
from mixedq.backends.packed import Packed, PackedExperts, PackedLinear
from mixedq.backends.samples import as_exported, random_expert, random_weight
from mixedq.backends.timing import copies_for


def random_layer(backend: Backend, layer: Packed) -> Packed:
    """Fill an empty layer, as loading does. Its experts are alike, but each has memory of its own."""
    problem, device = layer.problem, backend.device
    source = device if device and device.type == "cuda" else torch.device("cpu")  # some NPUs cannot make FP8
    if isinstance(layer, PackedExperts):
        expert = random_expert(problem.scheme, problem.hidden, problem.width, device=source).map(as_exported)
        for index in range(problem.experts):
            backend.process_expert(layer, index, expert)
        backend.finish_experts(layer, range(problem.experts))
    elif isinstance(layer, PackedLinear):
        backend.process(
            layer, as_exported(random_weight(problem.scheme, problem.outputs, problem.inputs, device=source))
        )
    return layer


def weight_copies(layer: Packed) -> list[Tensors]:
    """The layer's tensors, often enough to overflow the cache."""
    copies = range(copies_for(layer.nbytes) - 1)
    return [layer.tensors, *({name: tensor.clone() for name, tensor in layer.tensors.items()} for _ in copies)]
