"""Where mixedq steps into vLLM-Omni's pipeline loader."""

import time
from collections.abc import Callable, Iterator
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn
from vllm.logger import init_logger
from vllm.model_executor.layers.linear import LinearBase, UnquantizedLinearMethod
from vllm.model_executor.utils import get_packed_modules_mapping
from vllm_omni.diffusion.model_loader.diffusers_loader import DiffusersPipelineLoader
from vllm_omni.platforms import current_omni_platform

from mixedq.config import MixedQConfig
from mixedq.engines.diffusion.components import ComponentRecipe, check_components, covers
from mixedq.engines.diffusion.policy import honour_policy
from mixedq.engines.omni import is_ours
from mixedq.engines.omni.config import BYPASSED, Claimed, Offered, OmniConfig
from mixedq.engines.omni.steps import drive_schedules, replace_builtin_schedule
from mixedq.engines.serving import hook
from mixedq.engines.serving.linear import copy_bias, hand_over
from mixedq.engines.serving.rows import Probe
from mixedq.engines.vllm.methods import on_this_rank
from mixedq.errors import MixedQError, RecipeError
from mixedq.formats import detect_format
from mixedq.formats.base import Unquantized
from mixedq.formats.folder import Folder
from mixedq.layers import QuantizedLinear
from mixedq.layouts import LinearLayout
from mixedq.loader import Loader, learn_names
from mixedq.reports import remember, report

logger = init_logger("vllm.mixedq")


@cache
def install() -> None:
    hook(DiffusersPipelineLoader, "load_model", _load_model)
    hook(DiffusersPipelineLoader, "load_weights", _load_weights)
    hook(DiffusersPipelineLoader, "_get_weights_iterator", _weights)


def _load_model(original: Callable[..., Any], loader: Any, *arguments: Any, **options: Any) -> Any:
    if not is_ours(loader.quant_config):
        return original(loader, *arguments, **options)
    replace_builtin_schedule(loader.od_config)
    loader.mixedq = None
    pipeline = original(loader, *arguments, **options)
    if loader.mixedq is None:
        raise MixedQError(BYPASSED)
    return pipeline


def _load_weights(original: Callable[..., None], loader: Any, model: nn.Module, **options: Any) -> None:
    """The model's own code takes the float tensors and shows each layer's rows. Then mixedq fills its layers."""
    if not is_ours(loader.quant_config):
        return original(loader, model, **options)
    if hasattr(model, "_mixedq_notes"):
        raise MixedQError("mixedq cannot reload a vLLM-Omni pipeline in place. Start it again on the new weights.")
    components: dict[str, _Component] = {}
    for source in options.get("sources") or loader._get_weight_sources(model):
        settings = loader._get_source_quant_config(source)
        if isinstance(settings, OmniConfig) and _has_work(source, settings, model):
            components[source.prefix] = _Component(source, settings, model, loader.od_config.dtype)
    _check_recipes(components)
    for layer in model.modules():
        if isinstance(getattr(layer, "quant_method", None), Offered):
            layer.quant_method = UnquantizedLinearMethod()
            layer.weight.data = layer.weight.data.to(current_omni_platform.get_torch_device())
    loader.mixedq = components
    original(loader, model, **options)
    for component in components.values():
        component.finish()
    remember(model, [note for component in components.values() for note in component.loader.notes])
    drive_schedules(model, {part.model: part.settings for part in components.values()}, loader.od_config)
    return logger.info("mixedq:\n%s", report(model))


def _weights(original: Callable[..., Any], loader: Any, source: Any, model: Any = None) -> Any:
    component = (getattr(loader, "mixedq", None) or {}).get(source.prefix)
    if component is None:
        return original(loader, source, model)
    loader.counter_before_loading_weights = loader.counter_before_loading_weights or time.perf_counter()
    return ((source.prefix + name, tensor) for name, tensor in component.floats())


def _module(model: nn.Module, source: Any) -> nn.Module:
    return dict(model.named_modules()).get(source.prefix.rstrip(".")) or nn.Module()


def _has_work(source: Any, settings: OmniConfig, model: nn.Module) -> bool:
    if settings.recipe and covers(settings.recipe, source.prefix.rstrip(".") or "transformer"):
        methods = (getattr(layer, "quant_method", None) for layer in _module(model, source).modules())
        if any(isinstance(method, Offered) for method in methods):
            return True
    folder = Folder.open(source.model_or_path, source.revision, subfolder=source.subfolder)
    return not isinstance(detect_format(folder, folder.json("config.json")), Unquantized)


def _check_recipes(components: dict[str, "_Component"]) -> None:
    if not components:
        raise RecipeError(
            "mixedq has nothing to do: no component is stored quantized, and no recipe covers a layer that "
            "vLLM-Omni lets be quantized. Set MIXEDQ_RECIPE, for example to W8A8."
        )
    for recipe in {part.settings.recipe for part in components.values()}:
        sharing = (part for part in components.values() if part.settings.recipe is recipe)
        if recipe:
            check_components(recipe, {part.name: part.config.linear_names() for part in sharing})


class _Component:
    """One folder of a pipeline. Each claimed layer of the engine gets its module as the child `mixedq`."""

    def __init__(self, source: Any, settings: OmniConfig, pipeline: nn.Module, dtype: torch.dtype) -> None:
        self.name, self.model, self.settings = source.prefix.rstrip("."), _module(pipeline, source), settings
        self.config = MixedQConfig.from_pretrained(source.model_or_path, None, source.revision, None, source.subfolder)
        if settings.recipe:
            is_diffusers = "_class_name" in self.config.checkpoint.config
            self.config.recipe = ComponentRecipe(settings.recipe, self.name, is_diffusers)
        if remap := getattr(pipeline, "remap_checkpoint_key", None):
            learn_names(self.config, lambda name: (remap(source.prefix + name) or name).removeprefix(source.prefix))
        self.loader = Loader(self.config, dtype, current_omni_platform.get_torch_device())
        self.probe, self.layers = Probe(self.loader), list[Any]()
        fused = get_packed_modules_mapping(pipeline) | get_packed_modules_mapping(self.model)
        for name, layer in list(self.model.named_modules()):
            if isinstance(layer, LinearBase) and type(layer.quant_method) in (Offered, UnquantizedLinearMethod):
                self._claim(name, layer, LinearLayout(layer.output_size, layer.input_size, layer.has_bias, fused=fused))

    def floats(self) -> Iterator[tuple[str, Tensor]]:
        yield from self.probe.stand_ins()
        yield from self.loader.feed(self.config.checkpoint.read(self.loader.needed(claimed=False)))

    def finish(self) -> None:
        self.probe.settle()
        self.loader.feed_claimed()
        for layer in self.layers:
            copy_bias(layer)
        honour_policy(self.model, self.config.checkpoint)

    def _claim(self, name: str, layer: Any, layout: LinearLayout) -> None:
        """What the exporter quantized stays so. A recipe reaches only the layers that the model offers."""
        checkpoint, stored = self.config.checkpoint, list(self.config.names.shards(name, layout.fused).values())
        if None in stored or not self.loader.quantizes(name, layout):
            return
        if not isinstance(layer.quant_method, Offered) and not any(map(checkpoint.entry, filter(None, stored))):
            return
        own = layer.weight.weight_loader  # some models set one of their own
        place = layer.weight_loader if isinstance(getattr(own, "__self__", None), LinearBase) else own
        layout, place = on_this_rank(layer, layout, place)
        held, inputs = layer.weight.shape
        module = QuantizedLinear(inputs, held, self.loader.dtype, self.loader.device, layout.split)
        hand_over(layer, module, held, self.loader.dtype, self.probe.claim(name, layout, module).recorder(place))
        layer.quant_method = Claimed()
        self.layers.append(layer)
        if layer.bias is not None:
            layer.bias.is_checkpoint_optional = True  # mixedq's loader checks it and copies it in
