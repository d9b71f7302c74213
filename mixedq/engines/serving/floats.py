"""Checking the float tensors, which a model loads itself. Engines let missing and surplus ones pass."""

import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

_BLOCK = re.compile(r"(.*?(?:^|\.))(\d+)(?=\.|$)")


def block_of(name: str) -> tuple[str, int] | None:
    """The list of layers that a name is in, and its place there."""
    return (match[1], int(match[2])) if (match := _BLOCK.match(name)) else None


class _Watched(Tensor):
    """Notes that its values were read, in whichever thread and under whichever name."""

    reads: dict[str, bool]
    stored_name: str

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with torch._C.DisableTorchFunctionSubclass():
            result = function(*args, **(kwargs or {}))
        if not isinstance(result, int | torch.Size | torch.dtype | torch.device):
            for tensor in torch.utils._pytree.tree_leaves((args, kwargs)):
                if isinstance(tensor, cls):
                    tensor.reads[tensor.stored_name] = True
        return result


def watch(stream: Iterable[tuple[str, Tensor]], reads: dict[str, bool]) -> Iterator[tuple[str, Tensor]]:
    """Pass tensors on, and keep in `reads` whether anybody has looked into each."""
    for name, tensor in stream:
        watched = tensor.as_subclass(_Watched)
        watched.reads, watched.stored_name = reads, name
        reads[name] = False
        yield name, watched


@contextmanager
def unwritten(model: nn.Module) -> Iterator[list[str]]:
    """Afterwards, the list names the weights and biases that were not loaded."""
    firsts = {
        name: parameter.data[(0,) * parameter.dim()]
        for name, parameter in model.named_parameters()
        if name.endswith(("weight", "bias")) and parameter.numel() and parameter.is_floating_point()
    }
    places = {name: parameter.data_ptr() for name, parameter in model.named_parameters()}
    kept = {name: first.clone() for name, first in firsts.items()}
    for first in firsts.values():
        first.fill_(torch.nan)
    names: list[str] = []
    yield names
    for name, parameter in model.named_parameters():
        if name in firsts and parameter.data_ptr() == places[name] and firsts[name].isnan():
            firsts[name].copy_(kept[name])
            names.append(name)
