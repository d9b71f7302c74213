"""Finding a PyTorch model's layers, reading their weights and replacing them."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import product
from typing import Any

import torch
from torch import Tensor, nn

from mixedq.errors import MixedQError
from mixedq.formats.stored import is_finite
from mixedq.layers import QuantizedExperts, QuantizedLinear
from mixedq.layouts import ExpertsLayout, Layout, LinearLayout
from mixedq.schemes import FLOAT, Gating, Weight
from mixedq.schemes.experts import FUNCTIONS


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


def become(layer: nn.Module, replacement: nn.Module) -> None:
    """Turn a layer into its replacement, so that its hooks and every reference to it stay valid."""
    marks = {name: value for name, value in vars(layer).items() if not callable(value) and name != "_hf_hook"}
    kept = {name: value for name, value in marks.items() if name.startswith("_forward_") or name == "training"}
    layer.__class__, layer.__dict__ = type(replacement), {**marks, **vars(replacement), **kept}


def require_values(name: str, layer: nn.Module) -> None:
    for part, tensor in layer.named_parameters():
        if tensor.is_meta:
            raise MixedQError(f"Layer {name} is on the meta device. Load its weights first, or use mixedq.load.")
        if not is_finite(tensor.data):
            raise MixedQError(f"Layer {name} has NaN or infinite values in {part}. Load sound weights first.")


def weights_of(layer: Any, layout: LinearLayout) -> list[Weight]:
    """A linear layer's shards, each with its part of the bias."""
    if not isinstance(layer, QuantizedLinear):
        return [_float_weight(layer.weight, layer.bias, layout)]
    weights = list(layer.unpack().values())
    if layer.bias is None:
        return weights
    biases = layer.bias.split([weight.shape[0] for weight in weights])
    return [replace(weight, bias=bias) for weight, bias in zip(weights, biases, strict=True)]


def projections_of(layer: Any, layout: ExpertsLayout) -> dict[str, Weight]:
    """The weights of a set of experts, by labels such as `0.gate`."""
    if isinstance(layer, QuantizedExperts):
        return layer.unpack()
    weights = {}
    for index, role in product(range(layout.experts), layout.shapes):
        fused = layout.gated and role != "down"
        stack = "gate_up_proj" if fused else f"{role}_proj"
        bias = getattr(layer, f"{stack}_bias")[index] if layout.bias else None
        weight = _float_weight(getattr(layer, stack)[index], bias, layout)
        weights[f"{index}.{role}"] = weight.rows(layout.rows_of(role)) if fused else weight
    return weights


def _float_weight(matrix: Tensor, bias: Tensor | None, layout: Layout) -> Weight:
    matrix = matrix.T if layout.transposed else matrix
    return Weight(FLOAT, matrix.detach(), bias=None if bias is None else bias.detach().float())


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
