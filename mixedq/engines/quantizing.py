"""`mixedq.quantize`: a model that holds its weights, in place."""

import os
from collections import defaultdict
from collections.abc import Container, Iterator, Mapping
from typing import Any, TypeVar

import torch
from torch import nn

from mixedq.config import HEAD
from mixedq.engines.decoding import speed_up_decoding
from mixedq.engines.diffusion.components import ComponentRecipe, check_components, covers
from mixedq.engines.modules import become, find_embeddings, find_layers, projections_of, require_values, weights_of
from mixedq.engines.sealing import seal
from mixedq.errors import MixedQError
from mixedq.layers import ParallelLinear, QuantizedEmbedding, QuantizedExperts, QuantizedLinear
from mixedq.layouts import ExpertsLayout, Layout, LinearLayout
from mixedq.loader import converted
from mixedq.recipe import Recipe
from mixedq.schemes import FLOAT, Expert, LinearScheme, Weight

Model = TypeVar("Model")


def quantize(module: Model, recipe: str | os.PathLike[str], *, skip: Container[str] = ()) -> Model:
    """Quantize the linear layers and experts of a model or a diffusers pipeline in place, and return it.

    Layers that are already quantized are converted, and those whose names are in `skip` are left alone. After an
    error in the recipe, the model is unchanged.
    """
    rules = Recipe(recipe)
    models = covered_models(module, rules)
    check_components(rules, {component: list(_matchable(model)) for component, model in models.items()})
    apply_recipe(models, rules, skip)
    return module


def apply_recipe(models: Mapping[str, nn.Module], rules: Recipe, skip: Container[str] = ()) -> None:
    scoped = {model: ComponentRecipe.of(model, rules, component) for component, model in models.items()}
    work = [job for model, own in scoped.items() for job in _jobs(model, own, skip)]
    with torch.no_grad():
        for layer, layout, schemes in work:
            if isinstance(layout, LinearLayout):
                become(layer, quantize_linear(layer, layout, schemes[0]))
            else:
                become(layer, _quantize_experts(layer, layout, schemes))
        for model, own in scoped.items():
            quantize_embeddings(model, own)
            seal(model)
            speed_up_decoding(model)


def covered_models(target: Any, recipe: Recipe) -> dict[str, nn.Module]:
    if isinstance(target, nn.Module):
        return {"": target}
    if not isinstance(components := getattr(target, "components", None), dict):
        raise MixedQError(
            f"A {type(target).__name__} cannot be quantized. Give a torch module or a diffusers pipeline."
        )
    return {name: part for name, part in components.items() if isinstance(part, nn.Module) and covers(recipe, name)}


def _matchable(model: nn.Module) -> Iterator[str]:
    yield from (name for name, _ in find_embeddings(model))
    for name, _, layout in find_layers(model):
        yield from _recipe_names(name, layout)
        if isinstance(layout, LinearLayout) and layout.is_head:
            yield HEAD


def _jobs(
    model: nn.Module, recipe: Recipe, skip: Container[str]
) -> Iterator[tuple[Any, Layout, list[LinearScheme | None]]]:
    for name, layer, layout in find_layers(model):
        is_head = isinstance(layout, LinearLayout) and layout.is_head
        schemes = [recipe.scheme_for(part, is_head) for part in _recipe_names(name, layout)]
        if is_head:  # whatever the model calls it
            schemes = [schemes[0] or recipe.scheme_for(HEAD)]
        is_float = not isinstance(layer, QuantizedLinear | QuantizedExperts)
        if name not in skip and any(scheme and not (scheme.is_float and is_float) for scheme in schemes):
            require_values(name, layer)
            if not is_float and (isinstance(layer, ParallelLinear) or layer.split.ranks > 1):
                raise MixedQError(f"Layer {name} is split over ranks. Quantize the model before it is split.")
            yield layer, layout, schemes


def quantize_embeddings(model: nn.Module, recipe: Recipe) -> list[str]:
    """Quantize the tables that the recipe names, for all the layers that share them. Return those layers."""
    users, done = defaultdict(list), []
    for name, table in find_embeddings(model):
        users[table.weight].append((name, table))
    for matrix, tables in users.items():
        schemes = (recipe.scheme_for(name, only_if_named=True) for name, _ in tables)
        if (scheme := next(filter(None, schemes), None)) and not scheme.is_float:
            require_values(*tables[0])
            first = QuantizedEmbedding(converted(Weight(FLOAT, matrix.data), scheme), matrix.dtype)
            for name, table in tables:
                become(table, first.sharing(getattr(table, "embed_scale", None)))
                done.append(name)
    return done


def _recipe_names(name: str, layout: Layout) -> list[str]:
    if isinstance(layout, LinearLayout):
        return [name]
    return [f"{name}.{index}.{role}_proj" for index in range(layout.experts) for role in layout.shapes]


def quantize_linear(layer: Any, layout: LinearLayout, scheme: LinearScheme | None) -> QuantizedLinear:
    shards = [converted(weight, scheme) for weight in weights_of(layer, layout)]
    return QuantizedLinear.of(*shards, dtype=layer.weight.dtype)


def _quantize_experts(layer: Any, layout: ExpertsLayout, schemes: list[LinearScheme | None]) -> QuantizedExperts:
    like = layer if isinstance(layer, QuantizedExperts) else layer.down_proj
    experts = QuantizedExperts(layout.experts, layout.gating, like.dtype, like.device)
    stored, remaining = projections_of(layer, layout), iter(schemes)
    for index in range(layout.experts):
        weights = {role: converted(stored[f"{index}.{role}"], next(remaining)) for role in layout.shapes}
        experts.add(index, Expert(weights.get("gate"), weights["up"], weights["down"]))
    experts.finish()
    return experts
