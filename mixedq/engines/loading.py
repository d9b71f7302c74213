"""`mixedq.load`: a Transformers model, a diffusers model or a whole pipeline."""

import os
from functools import partial
from typing import Any

import torch
import torch.distributed as dist

from mixedq.backends import best_device
from mixedq.config import MixedQConfig
from mixedq.engines.collector import rare_collections
from mixedq.engines.diffusion import INDEX
from mixedq.engines.parallel import Parallelism
from mixedq.engines.streaming import Progress
from mixedq.formats.folder import Folder
from mixedq.recipe import Recipe


@rare_collections()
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
        from mixedq.engines.diffusion.diffusers import assemble_pipeline

        return assemble_pipeline(folder, rules, device or best_device(), dtype, trust_remote_code, build)
    return build(MixedQConfig.from_pretrained(path, recipe, folder.revision, token, subfolder), device, dtype)


def _model(config: MixedQConfig, device: Any, dtype: Any, trust_remote_code: bool, **options: Any) -> Any:
    if "_class_name" in config.checkpoint.config and "model_type" not in config.checkpoint.config:
        from mixedq.engines.diffusion import diffusers

        return diffusers.assemble(config, device, dtype, **options)
    from mixedq.engines import transformers

    return transformers.assemble(config, device, dtype, trust_remote_code, **options)
