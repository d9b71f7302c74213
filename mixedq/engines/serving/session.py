"""One model in one worker: claiming its layers while it is built, then loading, reloading and reporting them."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, replace
from functools import partial, wraps
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn

from mixedq.backends.base import plain_torch
from mixedq.backends.memo import digest
from mixedq.config import HEAD, MixedQConfig
from mixedq.engines.serving import dummy
from mixedq.engines.serving.checks import Audit, Setting, cache_scales
from mixedq.engines.serving.floats import unwritten, watch
from mixedq.engines.serving.linear import copy_bias, hand_over
from mixedq.engines.serving.rows import Probe, cannot_follow
from mixedq.errors import CheckpointError, MixedQError
from mixedq.formats.checkpoint import Checkpoint
from mixedq.formats.folder import Folder
from mixedq.layers import QuantizedExperts, QuantizedLinear, QuantizedModule, add_norm_bias
from mixedq.layouts import ExpertsLayout, LinearLayout
from mixedq.loader import Loader, learn_names, misfit
from mixedq.recipe import Recipe
from mixedq.reports import Report, readable, report

Stream = Iterable[tuple[str, Tensor]]
_BUILDING: ContextVar["Session | None"] = ContextVar("mixedq_session")
# Engines build vision attention under their own names, and rename the stored tensors in `load_weights`.
_VISION = {"qkv": "qkv_proj", "wqkv": "qkv_proj", "wo": "proj", "out_proj": "proj"}


def open_config(model: str, recipe: str | None, revision: str | None, **hub: Any) -> MixedQConfig:
    """A folder without weights passes here, since dummy loading needs none."""
    try:
        return MixedQConfig.from_pretrained(model, recipe, revision, **hub)
    except CheckpointError:
        if (checkpoint := Checkpoint(Folder.open(model, revision, **hub))).infos:
            raise
        return MixedQConfig(checkpoint, Recipe(recipe) if recipe else None)


def current() -> "Session | None":
    """The session of the model that is being built; None if that model does not use mixedq."""
    try:
        return _BUILDING.get()
    except LookupError:
        raise MixedQError(
            "The engine builds a layer where mixedq cannot load it. Use the default load format, and an "
            "engine release that mixedq's docs list as tested."
        ) from None


@contextmanager
def building(session: "Session | None") -> Iterator[None]:
    token = _BUILDING.set(session)
    try:
        yield
    finally:
        _BUILDING.reset(token)


@dataclass
class WholeCheckpoint:
    """Stands in for an engine's stream of tensors, which ignores ModelSlim's index and reads stray files."""

    checkpoint: Checkpoint
    secondary: Stream = ()  # what the model takes from other folders, which the engine reads

    def __iter__(self) -> Iterator[tuple[str, Tensor]]:
        return chain(self.checkpoint.read(), self.secondary)


class Session:
    """Each claimed layer of the engine gets its module as the child `mixedq`."""

    def __init__(self, config: MixedQConfig, setting: Setting) -> None:
        self.config, self.setting = config, setting
        self.loader = Loader(config, setting.dtype, torch.empty(0).device)
        self.audit = Audit(config, setting)
        self.layers: dict[str, Any] = {}
        self.caches: dict[str, Any] = {}  # attention layers that have a `k_scale` and a `v_scale`
        self.is_loaded = False
        self.on_loaded: Callable[[], object] = lambda: None
        self._probe = Probe(self.loader)
        self._fills: dict[nn.Module, Callable[[], None]] = {}
        self._weights: dict[nn.Module, int] = {}  # how many each layer holds
        if ".".join(setting.version.split(".")[:2]) not in setting.tested:
            tested = ", ".join(setting.tested)
            setting.logger.warning("mixedq is tested with %s %s, not %s.", setting.engine, tested, setting.version)
        learn_names(config, _vision_name)

    def quantizes(self, name: str, layout: LinearLayout) -> bool:
        self.audit.built(name)
        if not self.config.checkpoint.infos:
            return not all(scheme.is_float for scheme in dummy.schemes(self.loader, name, layout))
        if not (quantizes := self.loader.quantizes(name, layout)):
            self.loader.check_floats(name, layout)
        return quantizes

    def linear(self, layer: Any, name: str, layout: LinearLayout, sizes: Sequence[int], place: Any = None) -> None:
        """Claim a layer that holds `sizes` outputs. `place` is its own loader, if that picks among the rows."""
        inputs, held = len(layout.split.share(layout.inputs)), sum(map(len, layout.rows or map(range, sizes)))
        module = QuantizedLinear(inputs, held, self.setting.dtype, self.loader.device, layout.split)
        # MLA recovers this layer's weight by giving it an identity matrix, which must not be rounded.
        module.float_activations = name.endswith("kv_b_proj")
        if self.config.checkpoint.infos and layout.rows is None:
            self._probe.claim(name, layout, module)
        elif self.config.checkpoint.infos:
            self.loader.linear(name, layout, module)
        # Engines keep their float shortcuts away from an int32 weight.
        hand_over(layer, module, sum(sizes), torch.int32, place if module in self._probe.open else _ignore)
        self._adopt(layer, name, module, held * inputs)
        self._fills[layer] = partial(dummy.fill_linear, self.loader, name, layout, sizes, module)

    def experts(self, name: str, layout: ExpertsLayout) -> QuantizedExperts | None:
        """The module for a set of experts, or None if all of them stay float."""
        self.audit.built(name)
        if self.config.checkpoint.infos:
            return self.loader.experts(name, layout)
        return dummy.experts(self.loader, name, layout)

    def adopt_experts(self, layer: Any, name: str, layout: ExpertsLayout, module: QuantizedExperts) -> None:
        weights = module.num_experts * len(layout.shapes) * layout.hidden * layout.width // layout.split.ranks
        self._adopt(layer, name, module, weights)
        self._fills[layer] = partial(dummy.fill_experts, self.loader, name, layout, module)

    def attach(self, model: Any) -> None:
        """Stand between the engine and the built model's `load_weights`."""
        self.model, self._load_floats = model, model.load_weights
        self.audit.attach(model)
        kept = set(model.modules())
        self.loader.keep(kept)
        self.layers = {name: layer for name, layer in self.layers.items() if layer in kept}
        self._fills = {layer: fill for layer, fill in self._fills.items() if layer in kept}
        self._probe.open = {module: rows for module, rows in self._probe.open.items() if module in kept}
        for layer in self.layers.values():
            if rows := self._probe.open.get(layer.mixedq):  # only now, since some models set a loader of their own
                layer.weight.weight_loader = rows.recorder(layer.weight.weight_loader)
        self._norms = self.audit.biased_norms(model)
        model.load_weights = wraps(self._load_floats)(lambda weights: self._load(weights))
        model.mixedq_session = self

    def stream(self, model: str, revision: str | None, secondary: Stream = ()) -> WholeCheckpoint:
        """The checkpoint at a location, which for a reload may be a new one."""
        checkpoint = self.config.checkpoint
        if self.is_loaded or self.setting.is_dummy:
            checkpoint = MixedQConfig.from_pretrained(model, None, revision, **self.setting.hub).checkpoint
            self.audit.require_same_layers(checkpoint)
        return WholeCheckpoint(checkpoint, secondary)

    def finish(self, layer: Any) -> None:
        """The engine's call for each claimed layer, after every load or update."""
        self.loader.require_whole()
        if self.is_loaded:
            return
        if not self.setting.is_dummy:
            raise MixedQError("This load format bypasses mixedq's loader. Use the default one, or dummy.")
        with plain_torch():
            self._fills.pop(layer)()
            copy_bias(layer)  # so that real weights find the same buffers
        if not self._fills:
            self._loaded()

    def digest(self) -> str:
        """Differs whenever a compiled graph would."""
        modules = [layer.mixedq for layer in self.layers.values()]
        parts = [(getattr(m, "members", None), getattr(m, "margins", None), *(p.key for p in m.parts)) for m in modules]
        biases = [module._buffers.get(name) is None for module in modules for name in ("bias", "fused_bias")]
        return digest(list(self.layers), parts, biases, list(self._norms))

    def report(self) -> Report:
        layers = self.layers.items()
        rows = [replace(row, name=name + row.name) for name, layer in layers for row in report(layer.mixedq)]
        return Report(rows, [*self.loader.notes, *self.audit.notes(self.loader)])

    def _adopt(self, layer: Any, name: str, module: QuantizedModule, weights: int) -> None:
        layer.mixedq, self.layers[name] = module, layer
        self._weights[layer] = weights

    def _load(self, weights: Stream) -> set[str]:
        with torch.no_grad():
            loaded = self._reload(weights) if self.is_loaded else self._first_load(weights)
        own = {parameter for layer in self.layers.values() for parameter in layer.parameters(recurse=False)}
        return {*(loaded or ()), *(name for name, parameter in self.model.named_parameters() if parameter in own)}

    def _first_load(self, weights: Stream) -> Any:
        checkpoint, reads = self.config.checkpoint, dict[str, bool]()
        if not checkpoint.infos:
            raise CheckpointError(next(checkpoint.problems()))
        with unwritten(self.model) as missing:
            loaded = self._load_checkpoint(WholeCheckpoint(checkpoint, getattr(weights, "secondary", ())), reads)
        self.audit.require_match(missing, reads)
        self._loaded()
        return loaded

    def _reload(self, weights: Stream) -> Any:
        before = self._addresses()
        if isinstance(weights, WholeCheckpoint):
            loaded = self._load_checkpoint(weights, {})
        else:
            if self._probe.open:
                self._pass_on((), {})
            # Shards wait here for their siblings, while the sender reuses its buffers.
            tied = f"{HEAD}.weight" if self.config.tied_embedding else None  # trainers send it, files do not hold it
            copies = ((name, tensor.clone()) for name, tensor in weights if name != tied and self.audit.is_here(name))
            loaded = self._pass_on(self.loader.feed(copies), {})
            self._copy_biases()
        if self._addresses() != before:
            raise MixedQError(
                "The new weights need other tensors than those that the engine's graphs hold: their zero points, "
                "biases or static scales are laid out differently. Restart the engine on them."
            )
        return loaded

    def _load_checkpoint(self, weights: WholeCheckpoint, reads: dict[str, bool]) -> Any:
        """The model's own tensors go first, and with them the stand-ins that tell each layer's rows."""
        self.loader.restart()
        self.loader.checkpoint = weights.checkpoint
        floats = weights.checkpoint.read(filter(self.audit.is_here, self.loader.needed(claimed=False)))
        loaded = self._pass_on(self.loader.feed(floats), reads, weights.secondary)
        self.loader.feed_claimed()
        self._copy_biases()
        return loaded

    def _pass_on(self, floats: Stream, reads: dict[str, bool], secondary: Stream = ()) -> Any:
        last = ""

        def stream() -> Stream:
            nonlocal last
            for name, tensor in chain(self._probe.stand_ins(), watch(self._without_norm_biases(floats), reads)):
                last = name
                yield name, tensor
            last = ""
            yield from secondary

        try:
            loaded = self._load_floats(stream())
        except (AssertionError, AttributeError, IndexError, KeyError, ValueError, RuntimeError) as error:
            if not last or isinstance(error, torch.OutOfMemoryError):
                raise
            if self.loader.claimed(layer := last.removesuffix(".weight")):
                raise cannot_follow(layer) from error
            problem = f"the tensor {last} is surplus, or does not fit the model"
            raise misfit(self.loader.checkpoint, f"{problem} ({type(error).__name__}: {str(error)[:200]})") from error
        self._probe.settle()
        self._load_cache_scales()
        return loaded

    def _without_norm_biases(self, floats: Stream) -> Stream:
        for name, tensor in floats:
            if name in self._norms:
                add_norm_bias(self._norms[name], tensor)
            else:
                yield name, tensor

    def _load_cache_scales(self) -> None:
        if self.loader.cache_scales and self.setting.has_fp8_cache:
            for name, layer in self.caches.items():
                for role, scale in cache_scales(self.config, self.loader.cache_scales, name).items():
                    if (parameter := getattr(layer, role, None)) is not None:
                        getattr(parameter, "weight_loader", Tensor.copy_)(parameter, scale)

    def _copy_biases(self) -> None:
        for layer in self.layers.values():
            copy_bias(layer)

    def _addresses(self) -> list[int]:
        return [buffer.data_ptr() for layer in self.layers.values() for buffer in layer.mixedq.buffers()]

    def _loaded(self) -> None:
        self.is_loaded = True
        for layer in self.layers.values():
            for module in (layer, *layer.mixedq.modules()):
                module._skip_layerwise_reload = True  # vLLM would move their tensors to the meta device
        self.on_loaded()
        if self.setting.is_first_rank:
            table = self.report()
            floats = sum(self._weights[layer] for layer in self.layers.values()) * self.setting.dtype.itemsize
            saved = f"{readable(max(floats - table.bytes, 0))} of {readable(floats)}"
            self.setting.logger.info("mixedq saves %s on this rank:\n%s", saved, table)


def _ignore(*arguments: Any, **options: Any) -> None:
    """The loader of a head's `weight`, to which a model may offer the tied embedding."""


def _vision_name(name: str) -> str:
    parent, leaf, part = f"..{name}".rsplit(".", 2)
    return f"{parent[2:]}.{_VISION[leaf]}.{part}" if leaf in _VISION and "vis" in parent else name
