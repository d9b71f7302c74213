"""`mixedq.load`: a Transformers model, a diffusers model or a whole pipeline."""

import os
from functools import partial
from typing import Any

import torch
import torch.distributed as dist

from mixedq.backends import best_device
from mixedq.config import MixedQConfig
from mixedq.engines.components import ComponentRecipe, check_components, covers, is_main
from mixedq.engines.modules import apply_recipe, covered_models
from mixedq.engines.plans import Parallelism
from mixedq.engines.streaming import Progress, float_type
from mixedq.errors import CheckpointError
from mixedq.formats.folder import Folder
from mixedq.recipe import Recipe

INDEX = "model_index.json"


def load(
    path: str | os.PathLike[str],
    recipe: str | os.PathLike[str] | None = None,
    device: torch.device | str | None = None,
    dtype: torch.dtype | str | None = None,
    *,
    revision: str | None = None,
    token: str | bool | None = None,
    subfolder: str | None = None,
    trust_remote_code: bool = False,
    parallel: bool | dist.ProcessGroup = False,
    progress: Progress | None = None,
) -> Any:
    """Load a checkpoint from a folder or the hub, and quantize it on the way if there is a recipe.

    `parallel` splits it over all ranks, or over a group. `progress` is given the bytes read so far and their total.
    """
    rules = None if recipe is None else Recipe(recipe)
    parallelism = None if parallel is False else Parallelism(None if parallel is True else parallel)
    build = partial(_model, trust_remote_code=trust_remote_code, progress=progress, parallelism=parallelism)
    folder = Folder.open(path, revision, token, subfolder)
    if folder.has(INDEX):
        return _pipeline(folder, rules, device or best_device(), dtype, trust_remote_code, build)
    return build(MixedQConfig.from_pretrained(path, recipe, folder.revision, token, subfolder), device, dtype)


def _model(config: MixedQConfig, device: Any, dtype: Any, trust_remote_code: bool, **options: Any) -> Any:
    if "_class_name" in config.checkpoint.config and "model_type" not in config.checkpoint.config:
        from mixedq.engines import diffusers

        return diffusers.assemble(config, device, dtype, **options)
    from mixedq.engines import transformers

    return transformers.assemble(config, device, dtype, trust_remote_code, **options)


def _pipeline(folder: Folder, recipe: Recipe | None, device: Any, dtype: Any, trusted: bool, build: Any) -> Any:
    """mixedq loads the denoisers, text encoders and whatever is stored quantized; diffusers loads the rest."""
    from mixedq.engines.diffusers import diffusers, served_type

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
    dtype = served_type(largest.checkpoint, device, dtype) if largest else float_type(dtype, None)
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
