"""Building a diffusers model or pipeline from a checkpoint."""

from collections import Counter
from typing import Any

import torch

from mixedq.backends import backend_for, best_device
from mixedq.config import MixedQConfig
from mixedq.engines.descriptions import without_descriptions
from mixedq.engines.diffusion import INDEX
from mixedq.engines.diffusion.components import ComponentRecipe, check_components, covers, is_main
from mixedq.engines.parallel import Parallelism
from mixedq.engines.quantizing import apply_recipe, covered_models
from mixedq.engines.streaming import Progress, fill, float_type
from mixedq.errors import CheckpointError, MixedQError
from mixedq.formats.checkpoint import Checkpoint
from mixedq.formats.folder import Folder
from mixedq.formats.stored import FLOATS
from mixedq.recipe import Recipe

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
    model_class = model_class or _find_class(checkpoint)
    dtype = _served_type(checkpoint, device, dtype)
    before = model_class._set_default_torch_dtype(dtype)
    try:
        with init_empty_weights():
            model = model_class.from_config(without_descriptions(checkpoint.config), **overrides)
    except Exception as error:  # each model validates in its own way
        raise CheckpointError(f"{checkpoint.folder.name('config.json')} is not a valid config: {error}") from error
    finally:
        torch.set_default_dtype(before)
    for name, parameter in model.named_parameters():
        if set(name.split(".")).intersection(model._keep_in_fp32_modules or ()):
            parameter.data = parameter.data.float()
    old_names = model._fix_state_dict_keys_on_load({name: name for name in checkpoint.infos})  # by today's names
    rename = {old: new for new, old in old_names.items()}.get
    fill(model, config, device, dtype, parallelism=parallelism, progress=progress, rename=rename)
    model.register_to_config(_name_or_path=checkpoint.folder.location)
    model.quantization_config = {"quant_method": "mixedq"}  # or Cosmos3's pipeline would look for ModelOpt's layers
    return model


def assemble_pipeline(folder: Folder, recipe: Recipe | None, device: Any, dtype: Any, trusted: bool, build: Any) -> Any:
    """mixedq loads the denoisers, text encoders and whatever is stored quantized; diffusers loads the rest."""
    if folder.repo and folder.subfolder:
        raise CheckpointError(f"diffusers loads no pipeline from a subfolder. Download {folder.location} first.")
    source, configs = folder.repo or folder.path, {}
    for name, entry in folder.json(INDEX).items():
        if not (isinstance(entry, list) and name.isidentifier() and entry[:1] in (["diffusers"], ["transformers"])):
            continue
        if not (fields := folder.json(f"{name}/config.json")):  # schedulers and tokenizers have other files
            continue
        covered = recipe is not None and covers(recipe, name)
        if covered or "quantization_config" in fields or is_main(name):
            configs[name] = MixedQConfig.from_pretrained(source, None, folder.revision, folder.token, name)
            configs[name].recipe = ComponentRecipe(recipe, name) if recipe and covered else None
    if recipe:
        check_components(recipe, {name: config.linear_names() for name, config in configs.items() if config.recipe})
    largest = max(configs.values(), key=lambda config: len(config.checkpoint.infos), default=None)
    dtype = _served_type(largest.checkpoint, device, dtype) if largest else float_type(dtype, None)
    models = {name: build(config, device, dtype) for name, config in configs.items()}
    try:
        pipeline = diffusers.DiffusionPipeline.from_pretrained(
            str(source), **models, dtype=dtype, revision=folder.revision, token=folder.token,
            use_safetensors=True, trust_remote_code=trusted,
        )  # fmt: skip
    except (OSError, ValueError, AttributeError, KeyError) as error:
        raise CheckpointError(f"{folder.name(INDEX)}: diffusers cannot load this pipeline: {error}") from error
    if recipe:  # models that a pipeline defines itself are quantized once they are loaded
        others = {name: model for name, model in covered_models(pipeline, recipe).items() if name not in models}
        apply_recipe(others, recipe)
    return pipeline.to(device)


def _find_class(checkpoint: Checkpoint) -> Any:
    name, origin = checkpoint.config.get("_class_name"), checkpoint.folder.name("config.json")
    found = getattr(diffusers, name, None) if isinstance(name, str) else None
    if not (isinstance(found, type) and issubclass(found, diffusers.ModelMixin)):
        raise CheckpointError(
            f"{origin}: diffusers has no model class {name!r}. A newer diffusers may; "
            "or build the model yourself and fill it with mixedq.load_into."
        )
    return found


def _served_type(checkpoint: Checkpoint, device: torch.device | str, asked: torch.dtype | str | None) -> torch.dtype:
    """A diffusers config states no float type, so the default is that of most stored weights."""
    weights = (info.dtype for name, info in checkpoint.infos.items() if name.endswith((".weight", ".bias")))
    stored = Counter(dtype for dtype in weights if dtype in FLOATS)
    return float_type(asked, backend_for(device).default_dtype() or max(stored, key=stored.__getitem__, default=None))
