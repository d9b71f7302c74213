"""Loading a model through Transformers, one tensor at a time."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from copy import deepcopy
from typing import Any

import torch
from torch import Tensor, nn

from mixedq.backends import backend_for, best_device
from mixedq.config import MixedQConfig
from mixedq.engines.modules import become, find_layers, quantize_embeddings, seal
from mixedq.errors import CheckpointError, MixedQError
from mixedq.formats.checkpoint import Checkpoint
from mixedq.layers import add_norm_bias
from mixedq.layouts import LinearLayout
from mixedq.loader import Loader
from mixedq.names import stays_float
from mixedq.reports import remember

try:
    import transformers
except ImportError as error:
    raise MixedQError("Loading a model needs Transformers: install mixedq with the extra [transformers].") from error

_DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}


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
    progress: Callable[[int, int], None] | None = None,
) -> Any:
    """Load a checkpoint from a folder or the hub, and quantize it on the way if there is a recipe.

    `progress` is called with the bytes read so far and their total.
    """
    config = MixedQConfig.from_pretrained(path, recipe, revision, token, subfolder)
    checkpoint, backend = config.checkpoint, backend_for(device or best_device())
    assert backend.device is not None
    model_class, model_config = _model_class(checkpoint, trust_remote_code)
    dtype = _float_type(dtype, backend.default_dtype() or model_config.dtype)
    with torch.device("meta"), _quiet():
        skeleton = model_class._from_config(deepcopy(model_config), dtype=dtype)
    config.names.alias(_renames(skeleton, checkpoint))

    loader = Loader(config, dtype, backend.device)
    modules = {}
    for name, _, layout in find_layers(skeleton):
        module = loader.linear(name, layout) if isinstance(layout, LinearLayout) else loader.experts(name, layout)
        if module is not None:
            modules[name] = module
    floats = dict(loader.feed(_with_progress(checkpoint, loader.needed(), progress)))
    loader.finish()

    model = _with_floats(model_class, model_config, dtype, skeleton, list(modules), floats, checkpoint)
    for name, module in modules.items():
        become(model.get_submodule(name), module)
    if config.recipe:
        quantize_embeddings(model, config.recipe)
    remember(model, [*loader.notes, *_unmet(config, loader)])
    if modules:
        seal(model)
    return model.to(backend.device).requires_grad_(False)


def _model_class(checkpoint: Checkpoint, trust_remote_code: bool) -> tuple[Any, Any]:
    folder, fields = checkpoint.folder, dict(checkpoint.config)
    if not fields:
        raise CheckpointError(f"{folder.location} has no config.json. Copy the float model's into it.")
    for key in ("quantization_config", "compression_config"):  # Transformers must not apply its own quantizers
        fields = {name: _without(value, key) for name, value in fields.items() if name != key}
    if trust_remote_code and "AutoModelForCausalLM" in fields.get("auto_map", {}):
        from transformers.dynamic_module_utils import get_class_from_dynamic_module

        reference, source = fields["auto_map"]["AutoModelForCausalLM"], folder.repo or folder.path
        model_class = get_class_from_dynamic_module(reference, source, revision=folder.revision, token=folder.token)
        return model_class, model_class.config_class.from_dict(fields)
    if fields.get("model_type") not in transformers.CONFIG_MAPPING:
        remedy = "It brings its own code: read that, and pass trust_remote_code to run it."
        raise CheckpointError(
            f"{folder.name('config.json')}: Transformers does not know the model type {fields.get('model_type')!r}. "
            + (remedy if "auto_map" in fields else "A newer Transformers may.")
        )
    try:
        config_class = transformers.CONFIG_MAPPING[fields["model_type"]]
        config = config_class.from_dict(config_class._decode_special_floats(fields))
    except Exception as error:  # each model's config validates in its own way
        raise CheckpointError(f"{folder.name('config.json')} is not a valid config: {error}") from error
    config.name_or_path = folder.location
    for name in config.architectures or ():
        named = getattr(transformers, name, None)
        if isinstance(named, type) and issubclass(named, transformers.PreTrainedModel):
            return named, config
    if type(config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
        raise CheckpointError(f"{folder.name('config.json')} names no Transformers class. Set its `architectures`.")
    return transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(config)], config


def _without(value: Any, key: str) -> Any:
    return {name: item for name, item in value.items() if name != key} if isinstance(value, dict) else value


def _float_type(asked: torch.dtype | str | None, default: Any) -> torch.dtype:
    if asked in (None, "auto"):
        return default if default in _DTYPES.values() else torch.float32
    if (name := str(asked).removeprefix("torch.")) not in _DTYPES:
        raise MixedQError(f"The dtype {name} cannot be served. Use one of {', '.join(_DTYPES)}.")
    return _DTYPES[name]


def _renames(model: Any, checkpoint: Checkpoint) -> dict[str, str]:
    """The model's name for each stored layer, by Transformers' own table."""
    from transformers.conversion_mapping import get_model_conversion_mapping
    from transformers.core_model_loading import WeightRenaming, rename_source_key

    renamings = [step for step in get_model_conversion_mapping(model) if isinstance(step, WeightRenaming)]
    prefix, state = model.base_model_prefix, model.state_dict()
    return {
        rename_source_key(f"{layer}.weight", renamings, [], prefix, state)[0].removesuffix(".weight"): layer
        for layer in checkpoint.layers
    }


def _with_progress(
    checkpoint: Checkpoint, names: list[str], progress: Callable[[int, int], None] | None
) -> Iterator[tuple[str, Tensor]]:
    done, total = 0, sum(checkpoint.infos[name].nbytes for name in names)
    for name, tensor in checkpoint.read(names):
        yield name, tensor
        done += tensor.nbytes
        if progress:
            progress(done, total)


def _with_floats(
    model_class: Any,
    config: Any,
    dtype: torch.dtype,
    skeleton: nn.Module,
    claimed: list[str],
    floats: dict[str, Tensor],
    checkpoint: Checkpoint,
) -> Any:
    """Let Transformers place, convert and tie the float tensors. Claimed layers get stand-ins of no size."""
    tied = getattr(skeleton, "all_tied_weights_keys", {})
    for layer in claimed:
        for name, parameter in skeleton.get_submodule(layer).named_parameters(layer):
            if name not in tied:
                floats[name] = torch.zeros((), dtype=parameter.dtype).expand(parameter.shape)
    norm_biases = _take_norm_biases(skeleton, floats) if checkpoint.format.adds_biases else {}
    with _quiet():
        model, found = model_class.from_pretrained(
            None, config=config, state_dict=floats, dtype=dtype, output_loading_info=True, ignore_mismatched_sizes=True
        )
    problems = [
        *(f"the tensor {name} is missing" for name in sorted(found["missing_keys"])),
        *(f"the tensor {name} is surplus: the model has no place for it" for name in sorted(found["unexpected_keys"])),
        *(f"{name} is {list(got)} where the model has {list(want)}" for name, got, want in found["mismatched_keys"]),
    ]
    if problems:
        raise CheckpointError(
            f"{checkpoint.folder.location}: {'; '.join(problems[:5])}. Check that config.json belongs to these "
            "weights, and download or export them again."
        )
    for name, bias in norm_biases.items():
        add_norm_bias(model.get_submodule(name), bias)
    if model.can_generate() and (settings := checkpoint.folder.json("generation_config.json")):
        model.generation_config = transformers.GenerationConfig.from_dict(settings)
    return model


def _take_norm_biases(model: nn.Module, floats: dict[str, Tensor]) -> dict[str, Tensor]:
    return {
        name: floats.pop(f"{name}.bias")
        for name, module in model.named_modules()
        if "Norm" in type(module).__name__ and getattr(module, "bias", None) is None and f"{name}.bias" in floats
    }


def _unmet(config: MixedQConfig, loader: Loader) -> Iterator[str]:
    """What the checkpoint or the recipe asks for and Transformers' model cannot do."""
    checkpoint = config.checkpoint
    if loader.cache_scales:
        yield "the checkpoint has KV-cache scales, but the cache stays float"
    for layer in checkpoint.layers:
        scheme = config.wanted(layer)
        skipped = scheme and not scheme.is_float and checkpoint.is_matrix(layer) and not loader.claimed(layer)
        if skipped and not (stays_float(layer) and "embed" in layer):
            yield f"{layer} stays float: the model does not run it as a linear layer"


@contextmanager
def _quiet() -> Iterator[None]:
    """Transformers' own progress bar and load report would describe the stand-ins."""
    logging = transformers.logging
    verbosity, bar = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
        if bar:
            logging.enable_progress_bar()
