"""Following a diffusers pipeline's denoising loop.

Every pipeline opens a progress bar around its loop, with the number of steps that it will really take, and ticks it
after each, however often guidance calls the model. No callback offers the first step or the way out by an exception.
"""

from collections.abc import Iterator
from typing import Any

from diffusers import DiffusionPipeline
from torch import nn

from mixedq.engines.diffusion.schedule import StepSchedule
from mixedq.errors import MixedQError
from mixedq.layers.step import set_float_step

_plain_bar = DiffusionPipeline.progress_bar


def follow_schedules(target: Any) -> None:
    """From now on, pipelines that have a schedule follow it. Others get their bar as before."""
    DiffusionPipeline.progress_bar = _progress_bar
    if not isinstance(target, nn.Module) and getattr(type(target), "progress_bar", None) is not _progress_bar:
        raise MixedQError(
            f"mixedq cannot follow the loop of a {type(target).__name__}. "
            "Put `with schedule.step(index, total):` around each of its steps."
        )


def _progress_bar(self: Any, iterable: Any = None, total: int | None = None) -> Any:
    bar = _plain_bar(self, iterable, total)
    if (schedule := StepSchedule.of(self)) is None:
        return bar
    return _Loop(bar, schedule, len(iterable) if total is None else total)


class _Loop:
    def __init__(self, bar: Any, schedule: StepSchedule, total: int) -> None:
        self._bar, self._schedule, self._total = bar, schedule, total
        self._index = 0
        self._outside: bool | None = None  # the mode to go back to, once the loop has begun

    def __getattr__(self, name: str) -> Any:
        return getattr(self._bar, name)

    def __enter__(self) -> "_Loop":
        self._outside = set_float_step(False)
        self._advance(0)
        return self

    def __exit__(self, *error: Any) -> None:
        set_float_step(bool(self._outside))
        self._bar.close()

    def __iter__(self) -> Iterator[Any]:
        with self:
            for item in self._bar:
                yield item
                self._advance(1)

    def update(self, steps: int = 1) -> None:
        if self._outside is None:
            raise MixedQError("This pipeline does not mark where its loop begins, so it cannot follow a schedule.")
        self._bar.update(steps)
        self._advance(steps)

    def _advance(self, steps: int) -> None:
        self._index += steps
        inside = self._index < self._total
        set_float_step(self._schedule.is_float(self._index, self._total) if inside else bool(self._outside))
