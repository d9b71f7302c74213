"""Which denoising steps run on float activations."""

import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from numbers import Integral
from typing import Any, TypeVar

from torch import nn

from mixedq.errors import CheckpointError, MixedQError
from mixedq.formats.checkpoint import Checkpoint
from mixedq.layers import QuantizedModule
from mixedq.layers.step import set_float_step
from mixedq.names import Patterns

Target = TypeVar("Target")

_FIXED = {"schema_version": 1, "type": "first_last_n", "index_space": "denoising_loop_iteration"}
_FIXED |= {"default_mode": "native", "overlap": "a16"}
_FIELDS = {*_FIXED, "scope", "first_steps", "last_steps", "reasoner"}
_MODES = ("a16", "native")
# A tower of its own, or the understanding half of a layer that also has a generating half.
_REASONER = ("language_model", "reasoner")
_UNDERSTANDING = ("mlp", "self_attn.to_q", "self_attn.to_k", "self_attn.to_v", "self_attn.to_out")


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
        _require_keys("The step schedule", fields, set(), {"first_steps", "last_steps"})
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
        layers = _switchable(target)
        floating = {name for name, layer in layers.items() if layer.float_activations}
        if float_parts is not None:
            floating = _named([float_parts] if isinstance(float_parts, str) else float_parts, layers)
        if not layers or (floating == layers.keys() and (self.first_steps or self.last_steps)):
            raise MixedQError(
                f"This {type(target).__name__} has nothing to switch: no denoising layer quantizes its activations. "
                "Use a scheme that does, such as W8A8, FP8 or NVFP4, or leave out the schedule."
            )
        if "diffusers" in sys.modules:
            from mixedq.engines.pipelines import follow_schedules

            follow_schedules(target)
        for name, layer in layers.items():
            layer.float_activations = name in floating
        target._mixedq_schedule = self  # type: ignore[attr-defined]
        return target


def honour_policy(model: nn.Module, checkpoint: Checkpoint) -> None:
    """Attach the schedule that the checkpoint states, unless a recipe has left nothing to switch."""
    try:
        policy = _read_policy(checkpoint.config)
    except MixedQError as error:
        raise CheckpointError(f"{checkpoint.folder.name('config.json')}: {error}") from None
    if policy is None or not (layers := _switchable(model)):
        return
    schedule, float_reasoner = policy
    halves = [name.removesuffix("mlp_moe_gen") for name, _ in model.named_modules() if name.endswith("mlp_moe_gen")]
    parts = (*_REASONER, *(layer + part for layer in halves for part in _UNDERSTANDING))
    reasoner = Patterns(((part, None) for part in parts), floating=True)
    schedule.attach(model)
    for name, layer in layers.items():
        layer.float_activations |= float_reasoner and name in reasoner


def _read_policy(config: dict[str, Any]) -> tuple[StepSchedule, bool] | None:
    runtime = (config.get("quantization_config") or {}).get("runtime") or {}
    if not isinstance(runtime, dict):
        raise MixedQError("quantization_config.runtime must be an object.")
    if (policy := runtime.get("diffusion_step_policy")) is None:
        return None
    _require_keys("diffusion_step_policy", policy, _FIELDS, _FIELDS)
    for key, value in _FIXED.items():
        _require_choice(key, policy[key], (value,))
    _require_choice("reasoner", policy["reasoner"], _MODES)
    if not isinstance(policy["scope"], list):
        raise MixedQError("The policy's scope must be a list of components.")
    counts = {}
    for key in ("first_steps", "last_steps"):
        _require_keys(f"The policy's {key}", policy[key], {"count", "mode"}, {"count", "mode"})
        _require_choice(f"{key}.mode", policy[key]["mode"], _MODES)
        counts[key] = policy[key]["count"] if policy[key]["mode"] == "a16" else 0
    return (StepSchedule(**counts), policy["reasoner"] == "a16") if "transformer" in policy["scope"] else None


def _require_keys(subject: str, fields: Any, needed: set[str], known: set[str]) -> None:
    keys = ", ".join(sorted(known))
    if not isinstance(fields, Mapping):
        raise MixedQError(f"{subject} must be an object with the keys {keys}.")
    for problem, found in (("has the unknown key", fields.keys() - known), ("lacks", needed - fields.keys())):
        if found:
            raise MixedQError(f"{subject} {problem} {', '.join(sorted(map(repr, found)))}. Its keys are {keys}.")


def _require_choice(key: str, value: Any, choices: tuple[Any, ...]) -> None:
    if value not in choices or isinstance(value, bool):
        raise MixedQError(f"The policy's {key} is {value!r}. It must be {' or '.join(map(repr, choices))}.")


def _is_whole(value: Any) -> bool:
    return isinstance(value, Integral) and not isinstance(value, bool)


def _denoisers(target: Any) -> dict[str, nn.Module]:
    """The model, or those of a pipeline that run inside its loop."""
    if isinstance(target, nn.Module):
        return {"": target}
    models = {name: part for name, part in getattr(target, "__dict__", {}).items() if isinstance(part, nn.Module)}
    return {name: model for name, model in models.items() if "encoder" not in name and "vae" not in name}


def _switchable(target: Any) -> dict[str, QuantizedModule]:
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
