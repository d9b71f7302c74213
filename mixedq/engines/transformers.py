"""Loading a model through Transformers, one tensor at a time."""

from collections.abc import Iterator
from contextlib import contextmanager
from copy import deepcopy
from typing import Any

import torch
from torch import Tensor, nn

from mixedq.backends import backend_for, best_device
from mixedq.config import MixedQConfig
from mixedq.engines.plans import Parallelism
from mixedq.engines.streaming import Progress, Stream, float_type, misfit
from mixedq.errors import CheckpointError, MixedQError
from mixedq.formats.checkpoint import Checkpoint
from mixedq.layers import add_norm_bias
from mixedq.loader import Loader

try:
    import transformers
except ImportError as error:
    raise MixedQError("Loading a model needs Transformers: install mixedq with the extra [transformers].") from error

_DESCRIPTIONS = ("quantization_config", "compression_config")  # Transformers must not apply its own quantizers


def assemble(
    config: MixedQConfig,
    device: torch.device | str | None,
    dtype: torch.dtype | str | None,
    trust_remote_code: bool = False,
    progress: Progress | None = None,
    loader_class: type[Loader] = Loader,
    parallelism: Parallelism | None = None,
    chosen: tuple[Any, Any] | None = None,
    **options: Any,
) -> Any:
    """Build and fill a model. `chosen` is the caller's class and config, and `options` go to `from_pretrained`."""
    checkpoint, backend = config.checkpoint, backend_for(device or best_device())
    assert backend.device is not None
    model_class, model_config = chosen or _model_class(checkpoint, trust_remote_code)
    dtype = float_type(dtype, backend.default_dtype() or model_config.dtype)
    with torch.device("meta"), _quiet():
        skeleton = model_class._from_config(deepcopy(model_config), dtype=dtype)
    config.names.alias(_renames(skeleton, checkpoint))
    stream = Stream(loader_class(config, dtype, backend.device), skeleton, parallelism=parallelism)
    floats = dict(stream.floats(progress=progress))
    options |= {"config": model_config, "dtype": dtype}
    return stream.install(_with_floats(skeleton, list(stream.modules), floats, checkpoint, options))


def undescribed(config: Any) -> Any:
    """A copy of a model's config that says nothing of quantization."""
    config = deepcopy(config)
    for part in (config, *(getattr(config, name, None) for name in config.sub_configs)):
        for key in _DESCRIPTIONS:
            getattr(part, "__dict__", {}).pop(key, None)
    return config


def _model_class(checkpoint: Checkpoint, trust_remote_code: bool) -> tuple[Any, Any]:
    folder, fields = checkpoint.folder, dict(checkpoint.config)
    if not fields:
        raise CheckpointError(f"{folder.location} has no config.json. Copy the float model's into it.")
    for key in _DESCRIPTIONS:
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
    for classes in (transformers.MODEL_FOR_CAUSAL_LM_MAPPING, transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING):
        if type(config) in classes:
            return classes[type(config)], config
    raise CheckpointError(f"{folder.name('config.json')} names no Transformers class. Set its `architectures`.")


def _without(value: Any, key: str) -> Any:
    return {name: item for name, item in value.items() if name != key} if isinstance(value, dict) else value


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


def _with_floats(
    skeleton: Any, claimed: list[str], floats: dict[str, Tensor], checkpoint: Checkpoint, options: dict[str, Any]
) -> Any:
    """Let Transformers place, convert and tie the float tensors. Claimed layers get stand-ins of no size."""
    tied = getattr(skeleton, "all_tied_weights_keys", {})
    for layer in claimed:
        for name, parameter in skeleton.get_submodule(layer).named_parameters(layer):
            if name not in tied:
                floats[name] = torch.zeros((), dtype=parameter.dtype).expand(parameter.shape)
    norm_biases = _take_norm_biases(skeleton, floats) if checkpoint.format.adds_biases else {}
    with _quiet():
        model, found = type(skeleton).from_pretrained(
            None, state_dict=floats, **options | {"output_loading_info": True, "ignore_mismatched_sizes": True}
        )
    saved_as = [name for name in checkpoint.config.get("architectures") or () if name in dir(transformers)]
    is_part = saved_as and type(model).__name__ not in saved_as  # such as a base model without its head
    misfit(checkpoint, found["missing_keys"], () if is_part else found["unexpected_keys"], found["mismatched_keys"])
    for name, bias in norm_biases.items():
        add_norm_bias(model.get_submodule(name), bias)
    settings = checkpoint.folder.json("generation_config.json")
    if model.can_generate() and settings and options.get("generation_config") is None:
        model.generation_config = transformers.GenerationConfig.from_dict(settings)
    return model


def _take_norm_biases(model: nn.Module, floats: dict[str, Tensor]) -> dict[str, Tensor]:
    return {
        name: floats.pop(f"{name}.bias")
        for name, module in model.named_modules()
        if "Norm" in type(module).__name__ and getattr(module, "bias", None) is None and f"{name}.bias" in floats
    }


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
