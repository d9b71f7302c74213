"""Streaming a checkpoint into any module tree, whose names need not be the checkpoint's."""

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from mixedq.backends import backend_for, best_device
from mixedq.config import HEAD, MixedQConfig
from mixedq.engines.decoding import speed_up_decoding
from mixedq.engines.diffusion.components import ComponentRecipe
from mixedq.engines.diffusion.policy import honour_policy
from mixedq.engines.floats import Floats
from mixedq.engines.modules import become, find_layers
from mixedq.engines.parallel import Parallelism
from mixedq.engines.parallel.plans import choose_styles, parallel_linear, skipped_layers, with_blocks
from mixedq.engines.parallel.slices import Slice, find_slices
from mixedq.engines.quantizing import quantize_embeddings, quantize_linear
from mixedq.engines.sealing import seal
from mixedq.errors import MixedQError
from mixedq.layers import QuantizedExperts, Split
from mixedq.layers.parallel import reduced
from mixedq.layouts import LinearLayout
from mixedq.loader import Loader, Rename, learn_names
from mixedq.reports import remember

Model = TypeVar("Model", bound=nn.Module)
Progress = Callable[[int, int], None]
Tensors = Iterable[tuple[str, Tensor]]

_DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}


def load_into(
    module: Model,
    path: str | os.PathLike[str],
    recipe: str | os.PathLike[str] | None = None,
    device: torch.device | str | None = None,
    *,
    skip: Sequence[str] = (),
    weights: Tensors | None = None,
    revision: str | None = None,
    token: str | bool | None = None,
    subfolder: str | None = None,
) -> Model:
    """Fill a module, best one built on the meta device, from a checkpoint. Return it.

    Layers in `skip` stay what they are, with float weights. `weights` stands in for the files' tensors, in any order.
    """
    config = MixedQConfig.from_pretrained(path, recipe, revision, token, subfolder)
    return fill(module, config, device or best_device(), skip=skip, weights=weights)


def fill(
    model: Model,
    config: MixedQConfig,
    device: torch.device | str,
    dtype: torch.dtype | None = None,
    skip: Sequence[str] = (),
    parallelism: Parallelism | None = None,
    weights: Tensors | None = None,
    progress: Progress | None = None,
    rename: Rename | None = None,
) -> Model:
    """The model is changed only once the whole checkpoint has proved to fit it."""
    dtype = dtype or float_type(None, next((p.dtype for p in model.parameters() if p.is_floating_point()), None))
    rename = rename or getattr(model, "remap_checkpoint_key", None) or str
    learn_names(config, rename)
    config.recipe = config.recipe and ComponentRecipe.of(model, config.recipe)
    stream = Stream(Loader(config, dtype, backend_for(device).device or device), model, skip, parallelism)
    floats = Floats(model, stream.loader, stream.modules, rename)
    floats.assign(stream.floats(weights, progress))
    return stream.install(model)


def float_type(asked: torch.dtype | str | None, default: Any) -> torch.dtype:
    if asked in (None, "auto"):
        return default if default in _DTYPES.values() else torch.float32
    if (name := str(asked).removeprefix("torch.")) not in _DTYPES:
        raise MixedQError(f"The dtype {name} cannot be served. Use one of {', '.join(_DTYPES)}.")
    return _DTYPES[name]


class Stream:
    """One pass over a checkpoint. It fills the layers that mixedq runs, and yields the other tensors."""

    def __init__(
        self, loader: Loader, model: nn.Module, skip: Sequence[str] = (), parallelism: Parallelism | None = None
    ) -> None:
        self.loader, self.config, self.checkpoint = loader, loader.config, loader.config.checkpoint
        self.parallelism = parallelism if parallelism and parallelism.ranks > 1 else None
        self.fused = getattr(model, "packed_modules_mapping", None)
        self.modules: dict[str, nn.Module] = {}
        self.slices: dict[str, Slice] = {}
        self.tied_heads: dict[str, LinearLayout] = {}  # their bias is stored apart, so the model must tie them first
        layouts = {name: layout for name, _, layout in find_layers(model)}
        skipped, styles, split = skipped_layers(skip, layouts), {}, Split()
        if ranks := self.parallelism:
            styles = choose_styles(model, layouts, skipped, ranks.plan, ranks.ranks)
            split = Split(ranks.rank, ranks.ranks)
        for name, layout in layouts.items():
            module: nn.Module | None
            if name in skipped:
                continue
            if not isinstance(layout, LinearLayout):
                module = loader.experts(name, replace(layout, split=split))
            elif layout.is_head and layout.bias and not self._has_weight(name):
                self.tied_heads[name], module = layout, None
            elif name in styles:
                module = self._parallel(name, replace(layout, fused=self.fused), styles[name])
            else:
                module = loader.linear(name, replace(layout, fused=self.fused))
            if module is not None:
                self.modules[name] = module
        self._skipped = {layer for name in skipped for layer in self.config.names.shards(name, self.fused).values()}

    def floats(self, weights: Tensors | None = None, progress: Progress | None = None) -> Iterator[tuple[str, Tensor]]:
        yield from self.loader.feed(self._read(progress) if weights is None else weights)
        self.loader.finish()

    def install(self, model: Model) -> Model:
        """Put the filled layers into a model that has its float tensors."""
        for name, module in self.modules.items():
            become(layer := model.get_submodule(name), module)
            if self.parallelism and isinstance(layer, QuantizedExperts):
                layer.register_forward_hook(partial(_sum_ranks, self.parallelism.group))
        model.to(self.loader.device)
        for name, layout in self.tied_heads.items():
            if (scheme := self.config.wanted(name, True) or self.config.wanted(HEAD)) and not scheme.is_float:
                become(head := model.get_submodule(name), quantize_linear(head, layout, scheme))
        tables = quantize_embeddings(model, self.config.recipe) if self.config.recipe else []
        remember(model, [*self.loader.notes, *self._unmet(tables)])
        seal(model)
        speed_up_decoding(model)
        honour_policy(model, self.checkpoint)
        return model.requires_grad_(False).eval()

    def _has_weight(self, name: str) -> bool:
        layer = self.config.names.find(name)
        return layer is not None and self.checkpoint.is_matrix(layer)

    def _parallel(self, name: str, layout: LinearLayout, style: Any) -> nn.Module | None:
        assert self.parallelism is not None
        if self.parallelism.plan is not None:
            shards = filter(None, self.config.names.shards(name, layout.fused).values())
            style = with_blocks(name, style, [self.checkpoint.stored(shard).shape[0] for shard in shards])
        dtype, device, group = self.loader.dtype, self.loader.device, self.parallelism.group
        layer = parallel_linear(name, layout, style, dtype, device, group)
        self.loader.linear(name, replace(layout, rows=layer.rows, split=layer.split), layer)
        self.slices |= find_slices(self.config, name, layout, layer)
        return layer

    def _read(self, progress: Progress | None) -> Iterator[tuple[str, Tensor]]:
        checkpoint, slices = self.checkpoint, self.slices
        sizes = {
            name: slices[name].nbytes(checkpoint, name) if name in slices else checkpoint.infos[name].nbytes
            for name in sorted(self.loader.needed())
        }
        done, total = 0, sum(sizes.values())
        for name, size in sizes.items():
            yield (name, slices[name].read(checkpoint, name)) if name in slices else next(checkpoint.read([name]))
            done += size
            if progress:
                progress(done, total)

    def _unmet(self, tables: list[str]) -> Iterator[str]:
        """What the checkpoint or the recipe asks for and the model cannot do."""
        if self.loader.cache_scales:
            yield "the checkpoint has KV-cache scales, but the cache stays float"
        settled = {*self._skipped, *map(self.config.names.find, tables)}
        for layer in sorted(set(self.loader.left_float()) - settled):
            yield f"{layer} stays float: the model does not run it as a linear layer"


def _sum_ranks(group: Any, layer: nn.Module, inputs: Any, output: Tensor) -> Tensor:
    return reduced(output, group)
