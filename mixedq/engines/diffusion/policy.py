"""The step schedule that a checkpoint states, in ModelOpt's words."""

from typing import Any

from torch import nn

from mixedq.engines.diffusion.schedule import StepSchedule, require_keys, switchable
from mixedq.errors import CheckpointError, MixedQError
from mixedq.formats.checkpoint import Checkpoint
from mixedq.names import Patterns

_STORED = "_mixedq_runtime"
_FIXED = {"schema_version": 1, "type": "first_last_n", "index_space": "denoising_loop_iteration"}
_FIXED |= {"default_mode": "native", "overlap": "a16"}
_FIELDS = {*_FIXED, "scope", "first_steps", "last_steps", "reasoner"}
_MODES = ("a16", "native")
# A tower of its own, or the understanding half of a layer that also has a generating half.
_REASONER = ("language_model", "reasoner")
_UNDERSTANDING = ("mlp", "self_attn.to_q", "self_attn.to_k", "self_attn.to_v", "self_attn.to_out")


def honour_policy(model: nn.Module, checkpoint: Checkpoint) -> None:
    """Attach the schedule that the checkpoint states, unless a recipe has left nothing to switch."""
    runtime = (checkpoint.config.get("quantization_config") or {}).get("runtime") or {}
    try:
        policy = _read_policy(runtime)
    except MixedQError as error:
        raise CheckpointError(f"{checkpoint.folder.name('config.json')}: {error}") from None
    if runtime:
        vars(model)[_STORED] = runtime
    if policy is None or not (layers := switchable(model)):
        return
    schedule, float_reasoner = policy
    halves = [name.removesuffix("mlp_moe_gen") for name, _ in model.named_modules() if name.endswith("mlp_moe_gen")]
    parts = (*_REASONER, *(layer + part for layer in halves for part in _UNDERSTANDING))
    reasoner = Patterns(((part, None) for part in parts), floating=True)
    schedule.attach(model)
    for name, layer in layers.items():
        layer.float_activations |= float_reasoner and name in reasoner


def stored_policy(model: nn.Module) -> dict[str, Any]:
    """What a saved model's `quantization_config` keeps of the one that it was loaded with."""
    return {"runtime": vars(model)[_STORED]} if _STORED in vars(model) else {}


def _read_policy(runtime: Any) -> tuple[StepSchedule, bool] | None:
    if not isinstance(runtime, dict):
        raise MixedQError("quantization_config.runtime must be an object.")
    if (policy := runtime.get("diffusion_step_policy")) is None:
        return None
    require_keys("diffusion_step_policy", policy, _FIELDS, _FIELDS)
    for key, value in _FIXED.items():
        _require_choice(key, policy[key], (value,))
    _require_choice("reasoner", policy["reasoner"], _MODES)
    if not isinstance(policy["scope"], list):
        raise MixedQError("The policy's scope must be a list of components.")
    counts = {}
    for key in ("first_steps", "last_steps"):
        require_keys(f"The policy's {key}", policy[key], {"count", "mode"}, {"count", "mode"})
        _require_choice(f"{key}.mode", policy[key]["mode"], _MODES)
        counts[key] = policy[key]["count"] if policy[key]["mode"] == "a16" else 0
    return (StepSchedule(**counts), policy["reasoner"] == "a16") if "transformer" in policy["scope"] else None


def _require_choice(key: str, value: Any, choices: tuple[Any, ...]) -> None:
    if value not in choices or isinstance(value, bool):
        raise MixedQError(f"The policy's {key} is {value!r}. It must be {' or '.join(map(repr, choices))}.")
