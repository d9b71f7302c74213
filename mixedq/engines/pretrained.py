"""`mixedq.register`: Transformers' and diffusers' own `from_pretrained`, on mixedq's loader.

Their quantizer registries go by a key that ModelSlim checkpoints lack, cast scales before a quantizer sees them, and
only warn of missing tensors. So a checkpoint that mixedq reads is taken before they start.
"""

import os
from collections.abc import Callable
from contextlib import suppress
from functools import wraps
from importlib import import_module
from importlib.util import find_spec
from typing import Any

from mixedq.config import MixedQConfig
from mixedq.errors import CheckpointError, ForeignFormatError, MixedQError
from mixedq.formats import detect_format
from mixedq.formats.base import Unquantized
from mixedq.formats.folder import Folder

_WHERE = ("revision", "token", "subfolder", "cache_dir")
# How the libraries would fetch and place weights; mixedq always streams safetensors to one device.
_MOOT = (
    "adapter_kwargs", "disable_mmap", "force_download", "local_files_only", "low_cpu_mem_usage", "proxies",
    "trust_remote_code", "use_safetensors", "weights_only", "_commit_hash", "_from_auto", "_from_pipeline",
)  # fmt: skip
_UNSUPPORTED = (
    "device_mesh", "distributed_config", "ignore_mismatched_sizes", "key_mapping", "max_memory", "offload_folder",
    "offload_state_dict", "output_loading_info", "parallel_config", "quantization_config", "tp_plan", "tp_size",
    "use_flashpack", "variant",
)  # fmt: skip


def register() -> None:
    """Have `from_pretrained` load through mixedq every checkpoint that it reads. Others load as before."""
    installed = [row for row in _LIBRARIES if find_spec(row[0])]
    if not installed:
        raise MixedQError("There is nothing to register with: install mixedq with [transformers] or [diffusers].")
    for library, name, build in installed:
        base = getattr(import_module(library), name)
        if not hasattr(base.from_pretrained, "mixedq"):
            base.from_pretrained = classmethod(_intercept(base.from_pretrained.__func__, build))


def _intercept(original: Callable[..., Any], build: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(original)
    def from_pretrained(cls: type, pretrained_model_name_or_path: Any, *arguments: Any, **options: Any) -> Any:
        path, given = pretrained_model_name_or_path, dict(options)
        asked = given.get("quantization_config")
        ours = isinstance(asked, dict) and asked.get("quant_method") == "mixedq"
        recipe = _recipe(given.pop("quantization_config")) if ours else None
        where = {key: given.pop(key, None) for key in _WHERE}
        source = _offline(path, where) if path is not None and given.get("local_files_only") else path
        if source is None or given.get("gguf_file") or not (ours or _is_readable(source, where)):
            return original(cls, path, *arguments, **options)
        if refused := [key for key in _UNSUPPORTED if given.pop(key, None)] + ["positional"] * len(arguments):
            raise MixedQError(f"mixedq loads {path}, and does not take the {refused[0]} argument. Leave it out.")
        for key in _MOOT:
            given.pop(key, None)
        dtype, old_dtype = given.pop("dtype", None), given.pop("torch_dtype", None)
        config = MixedQConfig.from_pretrained(source, recipe, **where)
        return build(cls, config, _device(given.pop("device_map", None)), dtype or old_dtype, given)

    from_pretrained.mixedq = True  # type: ignore[attr-defined]
    return from_pretrained


def _recipe(asked: dict[str, Any]) -> Any:
    if unknown := sorted(asked.keys() - {"quant_method", "recipe"}):
        raise MixedQError(f"mixedq's quantization_config has the unknown key {unknown[0]!r}. It takes a `recipe`.")
    return asked.get("recipe")


def _offline(path: Any, where: dict[str, Any]) -> Any:
    """The folder of a model that must not be downloaded, or None."""
    from huggingface_hub import try_to_load_from_cache

    if os.path.isdir(path):  # noqa: PTH112
        return path
    file = "/".join(filter(None, (where["subfolder"], "config.json")))
    with suppress(ValueError):
        if isinstance(found := try_to_load_from_cache(str(path), file, where["cache_dir"], where["revision"]), str):
            return found[: -len(file)]
    return None


def _is_readable(path: Any, where: dict[str, Any]) -> bool:
    try:
        folder = Folder.open(path, **where)
        fields = folder.json("config.json")
    except CheckpointError:
        return False  # the library says why, or knows another way
    try:
        return not isinstance(detect_format(folder, fields), Unquantized)
    except ForeignFormatError:
        return False


def _device(device_map: Any) -> Any:
    places = set(device_map.values()) if isinstance(device_map, dict) else {device_map}
    if len(places) != 1 or "disk" in places:
        raise MixedQError("mixedq puts a model on one device. To use several, see mixedq.load(..., parallel=True).")
    place = places.pop()
    return None if place in ("auto", "balanced", "balanced_low_0", "sequential") else "cpu" if place is None else place


def _transformers(cls: Any, config: MixedQConfig, device: Any, dtype: Any, options: dict[str, Any]) -> Any:
    from mixedq.engines.transformers import assemble, transformers, undescribed

    model_config, folder = options.pop("config", None), config.checkpoint.folder
    if not isinstance(model_config, transformers.PreTrainedConfig):
        read = cls.config_class.from_pretrained
        model_config, options = read(model_config or folder.path, return_unused_kwargs=True, **options)
    model_config = undescribed(model_config)
    model_config.name_or_path = folder.location
    dtype = model_config.dtype if dtype in (None, "auto") else dtype
    return assemble(config, device, dtype, chosen=(cls, model_config), **options)


def _diffusers(cls: Any, config: MixedQConfig, device: Any, dtype: Any, options: dict[str, Any]) -> Any:
    from mixedq.engines.diffusion.diffusers import assemble

    return assemble(config, device, dtype or "float32", model_class=cls, **options)


_LIBRARIES = (("transformers", "PreTrainedModel", _transformers), ("diffusers", "ModelMixin", _diffusers))
