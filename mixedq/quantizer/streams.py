"""Running one block of a model, under the model's own masks and positions."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from mixedq.backends import backend_for
from mixedq.errors import MixedQError
from mixedq.quantizer.source import Hollow

_CPU_BATCH, _DEVICE_BATCH = 1024, 8192  # tokens


class _Reached(Exception):
    """Ends a forward pass that has got as far as it should."""


class Runner:
    """Calls the whole model, in which the blocks before the current one return what the last of them once did."""

    def __init__(self, hollow: Hollow, windows: Tensor) -> None:
        self.model, self.blocks, self.device = hollow.model, hollow.blocks, hollow.device
        self.dtype = backend_for(self.device).default_dtype() or torch.bfloat16  # of the products
        tokens = _CPU_BATCH if self.device.type == "cpu" else _DEVICE_BATCH
        self.batches = windows.to(self.device).split(max(1, tokens // windows.shape[1]))

    def fast(self, enabled: bool = True) -> torch.autocast:
        return torch.autocast(self.device.type, torch.bfloat16, enabled and self.dtype != torch.float32)

    def enter(self, index: int, ids: Tensor, before: Any) -> Callable[..., Any]:
        """A call of block `index`, on the output `before` of the previous one. It may be repeated."""
        block = self.blocks[index]
        with self._skipping(index, before):
            args, kwargs = arguments_of(block, lambda: self.model(input_ids=ids, use_cache=False))
        if before is not None and not torch.equal(first((*args, *kwargs.values())), first(before)):
            raise self._unsupported("changes its hidden state between blocks")

        def call(fast: bool = True) -> Any:
            try:
                with self.fast(fast):
                    return block(args[0].clone(), *args[1:], **kwargs) if args else block(**kwargs)
            except (AttributeError, KeyError, TypeError) as error:
                raise self._unsupported(f"has a block that cannot run alone ({error!r})") from error

        return call

    def logits(self, ids: Tensor, last: Any) -> Tensor:
        with self._skipping(len(self.blocks), last), self.fast():
            return self.model(input_ids=ids, use_cache=False).logits

    def _skipping(self, count: int, output: Any) -> ExitStack:
        stack = ExitStack()
        for block in self.blocks[:count]:
            stack.enter_context(returning(block, output))
        return stack

    def _unsupported(self, problem: str) -> MixedQError:
        name = type(self.model).__name__
        return MixedQError(f"A {name} {problem}, so it cannot be calibrated. Give a recipe, without --calibration.")


def first(value: Any) -> Tensor:
    """The hidden state among a module's arguments or results."""
    return value if isinstance(value, Tensor) else value[0]


def copied(value: Any) -> Any:
    """Models add to their results in place."""
    return tree_map_only(Tensor, torch.clone, value)


@contextmanager
def returning(module: nn.Module, output: Any) -> Iterator[None]:
    module.forward = lambda *args, **kwargs: output
    try:
        yield
    finally:
        del module.forward


def arguments_of(module: nn.Module, run: Callable[[], Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """Run until `module` is called, and no further."""
    found = []

    def stop(_: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        found.append((args, kwargs))
        raise _Reached

    with module.register_forward_pre_hook(stop, with_kwargs=True), suppress(_Reached):
        run()
    return found[0]


@contextmanager
def watching(modules: Any, see: Callable[[Any, tuple[Any, ...], Any], None]) -> Iterator[None]:
    """Call `see` with each module, all its arguments and its result."""
    with ExitStack() as hooks:
        for module in modules:
            hook = module.register_forward_hook(lambda m, a, k, y: see(m, (*a, *k.values()), y), with_kwargs=True)
            hooks.enter_context(hook)
        yield
