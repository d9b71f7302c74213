"""Finding a PyTorch model's layers, and quantizing them in place."""

import os
from collections import defaultdict
from collections.abc import Container, Iterator, Mapping
from itertools import product
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from mixedq.config import HEAD
from mixedq.engines.components import ComponentRecipe, check_components, covers
from mixedq.engines.decoding import speed_up_decoding
from mixedq.engines.sealing import seal
from mixedq.errors import MixedQError
from mixedq.formats.stored import is_finite
from mixedq.layers import ParallelLinear, QuantizedEmbedding, QuantizedExperts, QuantizedLinear
from mixedq.layouts import ExpertsLayout, LinearLayout
from mixedq.recipe import Recipe
from mixedq.schemes import FLOAT, Expert, Gating, LinearScheme, Weight, quantize_weight
from mixedq.schemes.experts import FUNCTIONS

Model = TypeVar("Model")
Layout = LinearLayout | ExpertsLayout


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
    scoped = {
        model: ComponentRecipe(rules, component, is_diffusers=hasattr(model, "register_to_config"))
        for component, model in models.items()
    }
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


def find_layers(model: nn.Module) -> Iterator[tuple[str, Any, Layout]]:
    """Each layer that mixedq can stand in for. A subclass with its own `forward` is not one."""
    head = model.get_output_embeddings() if hasattr(model, "get_output_embeddings") else None  # type: ignore[operator]
    layer: Any
    for name, layer in model.named_modules():
        if type(layer) is nn.modules.linear.NonDynamicallyQuantizableLinear:
            continue  # nn.MultiheadAttention reads its weight and never calls it
        if (
            type(layer).forward in (nn.Linear.forward, QuantizedLinear.forward)
            or type(layer).__name__ == "FalconLinear"
        ):
            bias = layer.bias is not None
            yield (name, layer, LinearLayout(layer.out_features, layer.in_features, bias, is_head=layer is head))
        elif type(layer).__module__ == "transformers.pytorch_utils" and type(layer).__name__ == "Conv1D":
            yield name, layer, LinearLayout(layer.nf, layer.nx, bias=True, transposed=True)
        elif layout := _experts_layout(layer):
            yield name, layer, layout


def find_embeddings(model: nn.Module) -> Iterator[tuple[str, nn.Embedding]]:
    """Plain tables, and those of Transformers that only multiply their rows by `embed_scale`."""
    for name, layer in model.named_modules():
        if isinstance(layer, nn.Embedding) and not layer.max_norm and len(list(layer.parameters())) == 1:
            is_scaled = type(layer).__name__.endswith("ScaledWordEmbedding") and hasattr(layer, "embed_scale")
            if is_scaled or type(layer).forward is nn.Embedding.forward:
                yield name, layer


def quantize_embeddings(model: nn.Module, recipe: Recipe) -> list[str]:
    """Quantize the tables that the recipe names, for all the layers that share them. Return those layers."""
    users, done = defaultdict(list), []
    for name, table in find_embeddings(model):
        users[table.weight].append((name, table))
    for matrix, tables in users.items():
        schemes = (recipe.scheme_for(name, only_if_named=True) for name, _ in tables)
        if (scheme := next(filter(None, schemes), None)) and not scheme.is_float:
            require_values(*tables[0])
            first = QuantizedEmbedding(quantize_weight(matrix.data, scheme), matrix.dtype)
            for name, table in tables:
                become(table, first.sharing(getattr(table, "embed_scale", None)))
                done.append(name)
    return done


def become(layer: nn.Module, replacement: nn.Module) -> None:
    """Turn a layer into its replacement, so that its hooks and every reference to it stay valid."""
    marks = {name: value for name, value in vars(layer).items() if not callable(value) and name != "_hf_hook"}
    kept = {name: value for name, value in marks.items() if name.startswith("_forward_") or name == "training"}
    layer.__class__, layer.__dict__ = type(replacement), {**marks, **vars(replacement), **kept}


def _recipe_names(name: str, layout: Layout) -> list[str]:
    if isinstance(layout, LinearLayout):
        return [name]
    return [f"{name}.{index}.{role}_proj" for index in range(layout.experts) for role in layout.shapes]


def require_values(name: str, layer: nn.Module) -> None:
    for part, tensor in layer.named_parameters():
        if tensor.is_meta:
            raise MixedQError(f"Layer {name} is on the meta device. Load its weights first, or use mixedq.load.")
        if not is_finite(tensor.data):
            raise MixedQError(f"Layer {name} has NaN or infinite values in {part}. Load sound weights first.")


def _converted(weight: Weight, scheme: LinearScheme | None) -> Weight:
    if scheme is None:
        return weight
    matrix, bias = (weight.codes, weight.bias) if weight.scheme.is_float else weight.to_float()
    return quantize_weight(matrix, scheme, bias)


def float_weight(matrix: Tensor, bias: Tensor | None) -> Weight:
    return Weight(FLOAT, matrix.detach(), bias=None if bias is None else bias.detach().float())


def quantize_linear(layer: Any, layout: LinearLayout, scheme: LinearScheme | None) -> QuantizedLinear:
    if isinstance(layer, QuantizedLinear):
        matrix = torch.cat([weight.to_float()[0] for weight in layer.unpack().values()])
    else:
        matrix = layer.weight.T if layout.transposed else layer.weight
    return QuantizedLinear.of(_converted(float_weight(matrix, layer.bias), scheme), dtype=layer.weight.dtype)


def _quantize_experts(layer: Any, layout: ExpertsLayout, schemes: list[LinearScheme | None]) -> QuantizedExperts:
    if isinstance(layer, QuantizedExperts):
        experts = QuantizedExperts(layout.experts, layout.gating, layer.dtype, layer.device)
        stored = layer.unpack()
    else:
        experts = QuantizedExperts(layout.experts, layout.gating, layer.down_proj.dtype, layer.down_proj.device)
        stored = {
            f"{i}.{role}": projection(layer, layout, i, role) for i in range(layout.experts) for role in layout.shapes
        }
    remaining = iter(schemes)
    for index in range(layout.experts):
        weights = {role: _converted(stored[f"{index}.{role}"], next(remaining)) for role in layout.shapes}
        experts.add(index, Expert(weights.get("gate"), weights["up"], weights["down"]))
    experts.finish()
    return experts


def projection(layer: Any, layout: ExpertsLayout, index: int, role: str) -> Weight:
    fused = layout.gated and role != "down"
    stack = "gate_up_proj" if fused else f"{role}_proj"
    matrix = getattr(layer, stack)[index]
    bias = getattr(layer, f"{stack}_bias")[index] if layout.bias else None
    weight = float_weight(matrix.T if layout.transposed else matrix, bias)
    return weight.rows(layout.rows_of(role)) if fused else weight


def _experts_layout(layer: Any) -> ExpertsLayout | None:
    """Transformers' experts keep 3-D parameters, and say in attributes how those are laid out."""
    if isinstance(layer, QuantizedExperts):
        problem = layer.parts[0].problem
        return ExpertsLayout(layer.num_experts, problem.hidden, problem.width, layer.gating, bool(problem.scheme.gate))
    if not hasattr(layer, "is_concatenated") or getattr(layer, "has_post_expert_norm", False):
        return None
    expected = {"down_proj", "gate_up_proj" if layer.has_gate else "up_proj"}
    if {name.removesuffix("_bias") for name, _ in layer.named_parameters()} != expected:
        return None
    if (gating := _gating(layer)) is None:
        return None
    experts, hidden, width = layer.down_proj.mT.shape if layer.is_transposed else layer.down_proj.shape
    return ExpertsLayout(
        experts, hidden, width, gating, layer.has_gate, layer.has_bias,
        interleaved=not layer.is_concatenated, transposed=layer.is_transposed,
    )  # fmt: skip


def _gating(layer: Any) -> Gating | None:
    """Models name their activation in many ways, so try ours against the layer's own."""
    gate = torch.linspace(-40, 40, 641, dtype=torch.float32, device="cpu")[None]
    up = gate.flip(-1).roll(99)
    both = torch.cat([gate, up], -1) if layer.is_concatenated else torch.stack([gate, up], -1).flatten(1)
    try:
        expected = layer._apply_gate(both) if layer.has_gate else layer.act_fn(up)
    except (AttributeError, RuntimeError, TypeError):
        return None
    numbers = {name: value for name, value in vars(layer).items() if type(value) in (int, float) and value}
    alphas = [1.0, *(float(value) for name, value in numbers.items() if name.endswith("alpha"))]
    limits = [None, *(float(value) for name, value in numbers.items() if name.endswith("limit"))]
    for gating in (Gating(*fields) for fields in product(FUNCTIONS, alphas, (0.0, 1.0), limits)):
        if torch.allclose(gating(gate if layer.has_gate else None, up), expected, rtol=1e-5, atol=3e-5):
            return gating
    return None
