"""Driving a schedule by vLLM-Omni's denoising steps. Its pipelines tell them in three ways."""

from collections.abc import Mapping
from typing import Any

from torch import nn
from vllm_omni.diffusion.forward_context import get_forward_context, is_forward_context_available

from mixedq.engines.diffusion.schedule import StepSchedule, is_in_loop
from mixedq.engines.omni.config import OmniConfig
from mixedq.errors import MixedQError
from mixedq.layers.step import set_float_step

_BUILTIN, _OFF = "cosmos3_mixed_precision", {"enabled": False}


def replace_builtin_schedule(od_config: Any) -> None:
    """Cosmos3 would apply a stored policy itself, and refuse every method but ModelOpt's."""
    if od_config.additional_config.setdefault(_BUILTIN, _OFF) != _OFF:
        raise MixedQError(f"{_BUILTIN} is for ModelOpt's method. Give mixedq's step_schedule and float_parts instead.")


def drive_schedules(pipeline: nn.Module, models: Mapping[nn.Module, OmniConfig], od_config: Any) -> None:
    encoders = {module for name, module in pipeline.named_children() if not is_in_loop(name)}
    denoisers = {model: settings for model, settings in models.items() if model not in encoders}
    if not denoisers and any(settings.schedule for settings in models.values()):
        raise MixedQError("The schedule has nothing to switch: no denoiser is quantized.")
    for model, settings in denoisers.items():
        schedule = settings.schedule or StepSchedule.of(model) or StepSchedule(0, 0)
        if settings.schedule or settings.float_parts is not None:
            schedule.attach(model, settings.float_parts)
        if schedule == StepSchedule(0, 0):
            continue
        if od_config.step_execution:
            raise MixedQError(
                "With step_execution, one call serves requests at different steps. Turn it off, or set "
                "step_schedule to {'first_steps': 0, 'last_steps': 0}."
            )
        _Driver(pipeline, model, schedule)


class _Driver:
    def __init__(self, pipeline: Any, model: Any, schedule: StepSchedule) -> None:
        self.pipeline, self.schedule = pipeline, schedule
        if hasattr(model, "set_mixed_precision_step"):
            model.set_mixed_precision_step = lambda index, total: set_float_step(schedule.is_float(index, total))
            model.reset_mixed_precision = self.leave
        else:
            model.register_forward_pre_hook(self.enter)
            model.register_forward_hook(self.leave, always_call=True)

    def enter(self, *_: Any) -> None:
        index, total = self._step()
        set_float_step(index != total and self.schedule.is_float(index, total))

    def leave(self, *_: Any) -> None:
        set_float_step(False)

    def _step(self) -> tuple[int, int]:
        context = get_forward_context() if is_forward_context_available() else None
        if context and context.denoise_step_idx is not None and context.total_denoise_steps:
            return context.denoise_step_idx, context.total_denoise_steps
        scheduler = getattr(self.pipeline, "scheduler", None)
        if scheduler is None or not hasattr(scheduler, "step_index"):
            raise MixedQError(
                f"{type(self.pipeline).__name__} does not say which step it is at, so it cannot follow a schedule. "
                "Set step_schedule to {'first_steps': 0, 'last_steps': 0}."
            )
        first = getattr(scheduler, "begin_index", None) or 0
        return (scheduler.step_index or first) - first, len(scheduler.timesteps) - first
