"""Which denoising steps run on float activations."""

import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from numbers import Integral
from typing import Any, TypeVar

from torch import nn

from mixedq.errors import MixedQError
from mixedq.layers import QuantizedModule
from mixedq.layers.step import set_float_step
from mixedq.names import Patterns

Target = TypeVar("Target")


@dataclass(frozen=True)
class StepSchedule:
    """The first and last steps leave activations unquantized, and the others run natively, on the same weights."""

    first_steps: int = 3
    last_steps: int = 3

    def __post_init__(self) -> None:
        for name, count in vars(self).items():
            if not _is_whole(count) or count < 0:
                raise MixedQError(f"{name} is {count!r}. Give a number of steps, 0 or more.")

    @classmethod
    def from_dict(cls, fields: Mapping[str, Any]) -> "StepSchedule":
        require_keys("The step schedule", fields, set(), {"first_steps", "last_steps"})
        return cls(**fields)

    @staticmethod
    def of(target: Any) -> "StepSchedule | None":
        """The schedule that a model or a pipeline has, from `attach` or from its checkpoint."""
        holders = (target, *_denoisers(target).values())
        return next(filter(None, (getattr(holder, "_mixedq_schedule", None) for holder in holders)), None)

    def is_float(self, index: int, total: int) -> bool:
        if not (_is_whole(index) and _is_whole(total) and 0 <= index < total):
            raise MixedQError(f"Step {index!r} of {total!r} is out of range. Count steps from 0 to the total less 1.")
        return bool(index < self.first_steps or index >= total - self.last_steps)

    @contextmanager
    def step(self, index: int, total: int) -> Iterator[None]:
        """Run step `index` of `total`, in this thread or task alone."""
        before = set_float_step(self.is_float(index, total))
        try:
            yield
        finally:
            set_float_step(before)

    def attach(self, target: Target, float_parts: Sequence[str] | None = None) -> Target:
        """Have a diffusers pipeline follow this schedule, or every pipeline that runs a model. Return the target.

        `float_parts` are patterns, as in recipes, for the layers that keep float activations throughout.
        """
        layers = switchable(target)
        floating = {name for name, layer in layers.items() if layer.float_activations}
        if float_parts is not None:
            floating = _named([float_parts] if isinstance(float_parts, str) else float_parts, layers)
        if not layers or (floating == layers.keys() and (self.first_steps or self.last_steps)):
            raise MixedQError(
                f"This {type(target).__name__} has nothing to switch: no denoising layer quantizes its activations. "
                "Use a scheme that does, such as W8A8, FP8 or NVFP4, or leave out the schedule."
            )
        if "diffusers" in sys.modules:
            from mixedq.engines.diffusion.loops import follow_schedules

            follow_schedules(target)
        for name, layer in layers.items():
            layer.float_activations = name in floating
        target._mixedq_schedule = self  # type: ignore[attr-defined]
        return target


def require_keys(subject: str, fields: Any, needed: set[str], known: set[str]) -> None:
    keys = ", ".join(sorted(known))
    if not isinstance(fields, Mapping):
        raise MixedQError(f"{subject} must be an object with the keys {keys}.")
    for problem, found in (("has the unknown key", fields.keys() - known), ("lacks", needed - fields.keys())):
        if found:
            raise MixedQError(f"{subject} {problem} {', '.join(sorted(map(repr, found)))}. Its keys are {keys}.")


def _is_whole(value: Any) -> bool:
    return isinstance(value, Integral) and not isinstance(value, bool)


def is_in_loop(component: str) -> bool:
    return "encoder" not in component and "vae" not in component


def _denoisers(target: Any) -> dict[str, nn.Module]:
    """The model, or those of a pipeline that run inside its loop."""
    if isinstance(target, nn.Module):
        return {"": target}
    models = {name: part for name, part in getattr(target, "__dict__", {}).items() if isinstance(part, nn.Module)}
    return {name: model for name, model in models.items() if is_in_loop(name)}


def switchable(target: Any) -> dict[str, QuantizedModule]:
    """The denoising layers that quantize their activations."""

    def quantizes_inputs(scheme: Any) -> bool:
        return any(part.activation for part in getattr(scheme, "projections", {"": scheme}).values())

    return {
        name.replace("_orig_mod.", ""): layer
        for prefix, model in _denoisers(target).items()
        for name, layer in model.named_modules(prefix=prefix)
        if isinstance(layer, QuantizedModule) and any(quantizes_inputs(part.problem.scheme) for part in layer.parts)
    }


def _named(parts: Sequence[str], layers: Mapping[str, QuantizedModule]) -> set[str]:
    named: set[str] = set()
    for part in parts:
        pattern = Patterns([(part, None)], floating=True)
        if not (found := {name for name in layers if name in pattern}):
            raise MixedQError(f"The float part {part!r} has no layer that quantizes its activations. Check its name.")
        named |= found
    return named
