"""Building a diffusers model from a checkpoint."""

from collections import Counter
from typing import Any

import torch

from mixedq.backends import backend_for, best_device
from mixedq.config import MixedQConfig
from mixedq.engines.components import ComponentRecipe
from mixedq.engines.plans import Parallelism
from mixedq.engines.streaming import Progress, fill, float_type
from mixedq.errors import CheckpointError, MixedQError
from mixedq.formats.checkpoint import Checkpoint
from mixedq.formats.stored import FLOATS

try:
    import diffusers
    from accelerate import init_empty_weights
except ImportError as error:
    raise MixedQError("A diffusion model needs diffusers: install mixedq with the extra [diffusers].") from error


def assemble(
    config: MixedQConfig,
    device: torch.device | str | None,
    dtype: torch.dtype | str | None,
    progress: Progress | None = None,
    parallelism: Parallelism | None = None,
    model_class: Any = None,
    **overrides: Any,
) -> Any:
    """Build a model on the meta device and fill it. `overrides` replace fields of its config."""
    checkpoint, device = config.checkpoint, device or best_device()
    model_class = model_class or find_class(checkpoint.config.get("_class_name"), checkpoint.folder.name("config.json"))
    dtype = served_type(checkpoint, device, dtype)
    fields = {name: value for name, value in checkpoint.config.items() if name != "quantization_config"}
    before = model_class._set_default_torch_dtype(dtype)
    try:
        with init_empty_weights():
            model = model_class.from_config(fields, **overrides)
    except Exception as error:  # each model validates in its own way
        raise CheckpointError(f"{checkpoint.folder.name('config.json')} is not a valid config: {error}") from error
    finally:
        torch.set_default_dtype(before)
    for name, parameter in model.named_parameters():
        if set(name.split(".")).intersection(model._keep_in_fp32_modules or ()):
            parameter.data = parameter.data.float()
    model.remap_checkpoint_key = _old_names(model, checkpoint).get
    if config.recipe:
        config.recipe = ComponentRecipe(config.recipe, getattr(config.recipe, "component", ""), is_diffusers=True)
    fill(model, config, device, dtype, parallelism=parallelism, progress=progress)
    del model.remap_checkpoint_key
    model.register_to_config(_name_or_path=checkpoint.folder.location)
    model.quantization_config = {"quant_method": "mixedq"}  # or Cosmos3's pipeline would look for ModelOpt's layers
    return model


def find_class(name: Any, origin: str) -> Any:
    found = getattr(diffusers, name, None) if isinstance(name, str) else None
    if not (isinstance(found, type) and issubclass(found, diffusers.ModelMixin)):
        raise CheckpointError(
            f"{origin}: diffusers has no model class {name!r}. A newer diffusers may; "
            "or build the model yourself and fill it with mixedq.load_into."
        )
    return found


def served_type(checkpoint: Checkpoint, device: torch.device | str, asked: torch.dtype | str | None) -> torch.dtype:
    """A diffusers config states no float type, so the default is that of most stored weights."""
    weights = (info.dtype for name, info in checkpoint.infos.items() if name.endswith((".weight", ".bias")))
    stored = Counter(dtype for dtype in weights if dtype in FLOATS)
    return float_type(asked, backend_for(device).default_dtype() or max(stored, key=stored.__getitem__, default=None))


def _old_names(model: Any, checkpoint: Checkpoint) -> dict[str, str]:
    """{The stored name: today's}, by diffusers' own table."""
    names = {name: name for name in checkpoint.infos}
    return {old: new for new, old in model._fix_state_dict_keys_on_load(names).items()}
