"""Loading a model through Transformers, one tensor at a time."""

from collections.abc import Iterator
from contextlib import contextmanager
from copy import deepcopy
from typing import Any

import torch
from torch import Tensor

from mixedq.backends import backend_for, best_device
from mixedq.config import MixedQConfig
from mixedq.engines.descriptions import drop_descriptions, without_descriptions
from mixedq.engines.parallel import Parallelism
from mixedq.engines.streaming import Progress, Stream, float_type
from mixedq.errors import CheckpointError, MixedQError
from mixedq.formats.checkpoint import Checkpoint
from mixedq.layers import add_norm_bias
from mixedq.loader import Loader, Rename, biased_norms, learn_names, misfit, misfits

try:
    import transformers
    from transformers.conversion_mapping import get_model_conversion_mapping
    from transformers.core_model_loading import WeightRenaming, rename_source_key
except ImportError as error:
    raise MixedQError("Loading a model needs Transformers: install mixedq with the extra [transformers].") from error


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
    model_class, model_config = chosen or find_class(checkpoint, trust_remote_code)
    dtype = float_type(dtype, backend.default_dtype() or model_config.dtype)
    skeleton = skeleton_of(model_class, model_config, dtype)
    learn_names(config, renaming(skeleton))
    stream = Stream(loader_class(config, dtype, backend.device), skeleton, parallelism=parallelism)
    floats = dict(stream.floats(progress=progress))
    options |= {"config": model_config, "dtype": dtype}
    return stream.install(_with_floats(skeleton, list(stream.modules), floats, config, options))


def skeleton_of(model_class: Any, config: Any, dtype: torch.dtype | None = None) -> Any:
    """The float model on the meta device."""
    with torch.device("meta"), _quiet():
        return model_class._from_config(undescribed(config), **({"dtype": dtype} if dtype else {}))


def undescribed(config: Any) -> Any:
    """A copy of a model's config that says nothing of quantization."""
    config = deepcopy(config)
    drop_descriptions(config)
    return config


def find_class(checkpoint: Checkpoint, trust_remote_code: bool) -> tuple[Any, Any]:
    """The model's class and its config."""
    folder, fields = checkpoint.folder, without_descriptions(checkpoint.config)
    if not fields:
        raise CheckpointError(f"{folder.location} has no config.json. Copy the float model's into it.")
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


def renaming(model: Any) -> Rename:
    """The model's name for a stored tensor, by Transformers' own table."""
    renamings = [step for step in get_model_conversion_mapping(model) if isinstance(step, WeightRenaming)]
    prefix, state = model.base_model_prefix, model.state_dict()
    return lambda name: rename_source_key(name, renamings, [], prefix, state)[0]


def _with_floats(
    skeleton: Any, claimed: list[str], floats: dict[str, Tensor], config: MixedQConfig, options: dict[str, Any]
) -> Any:
    """Let Transformers place, convert and tie the float tensors. Claimed layers get stand-ins of no size."""
    checkpoint, tied = config.checkpoint, getattr(skeleton, "all_tied_weights_keys", {})
    for layer in claimed:
        for name, parameter in skeleton.get_submodule(layer).named_parameters(layer):
            if name not in tied:
                floats[name] = torch.zeros((), dtype=parameter.dtype).expand(parameter.shape)
    norm_biases = {name: floats.pop(stored) for stored, name in biased_norms(config, skeleton).items()}
    with _quiet():
        model, found = type(skeleton).from_pretrained(
            None, state_dict=floats, **options | {"output_loading_info": True, "ignore_mismatched_sizes": True}
        )
    saved_as = [name for name in checkpoint.config.get("architectures") or () if hasattr(transformers, name)]
    is_part = saved_as and type(model).__name__ not in saved_as  # such as a base model without its head
    surplus = () if is_part else found["unexpected_keys"]
    if problems := misfits(found["missing_keys"], surplus, found["mismatched_keys"]):
        raise misfit(checkpoint, *problems)
    for name, bias in norm_biases.items():
        add_norm_bias(model.get_submodule(name), bias)
    settings = checkpoint.folder.json("generation_config.json")
    if model.can_generate() and settings and options.get("generation_config") is None:
        model.generation_config = transformers.GenerationConfig.from_dict(settings)
    return model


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
