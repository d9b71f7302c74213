"""An engine's linear layer or head, which mixedq runs through its child `mixedq`."""

from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from mixedq.layers import QuantizedLinear
from mixedq.layouts import LinearLayout

if TYPE_CHECKING:
    from mixedq.engines.serving.session import Session


class LinearMethod:
    """An engine adds its base class and `create_weights`."""

    def __init__(self, session: "Session", name: str, layout: LinearLayout) -> None:
        self.session, self.name, self.layout = session, name, layout

    def process_weights_after_loading(self, layer: Any) -> None:
        self.session.finish(layer)

    def apply(self, layer: Any, x: Tensor, bias: Tensor | None = None) -> Tensor:
        return multiply(layer, x, bias, layer.mixedq.float_activations)


def head_layout(layer: Any) -> LinearLayout:
    """Both engines' heads say which tokens they hold, and pad after them."""
    rows = range(layer.shard_indices.org_vocab_start_index, layer.shard_indices.org_vocab_end_index)
    return LinearLayout(layer.org_vocab_size, layer.embedding_dim, None, [rows], is_head=True)


def hand_over(layer: Any, module: QuantizedLinear, outputs: int, dtype: torch.dtype, weight_loader: Any) -> None:
    """`outputs` counts padding. The layer keeps an empty `weight`, where engines look for its device and its loader."""
    layer.mixedq, layer.mixedq_outputs = module, outputs
    layer.weight = nn.Parameter(torch.empty(0, 0, dtype=dtype, device=module.device), requires_grad=False)
    layer.weight.weight_loader = weight_loader


def copy_bias(layer: Any) -> None:
    """A layer that has a bias of its own decides where and when that is added."""
    if not isinstance(module := layer.mixedq, QuantizedLinear) or not module.parts:
        return
    module.fuse_bias()
    if isinstance(own := getattr(layer, "bias", None), Tensor):
        own.data.zero_()
        if module.bias is not None:
            own.data[: len(module.bias)] = module.bias


def multiply(layer: Any, x: Tensor, bias: Tensor | None, float_activations: bool) -> Tensor:
    module, own = layer.mixedq, getattr(layer, "bias", None)
    if bias is None and own is None and not module.split.rank:
        bias = own = module.bias  # one that the architecture lacks
    if module.fused_bias is not None and bias is not None and bias is own and not float_activations:
        bias = module.fused_bias
    held = module.out_features
    if held == layer.mixedq_outputs:
        return module.multiply(x, bias, float_activations)
    y = module.multiply(x, None if bias is None else bias[:held], float_activations)
    return nn.functional.pad(y, (0, layer.mixedq_outputs - held))
