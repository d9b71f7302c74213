"""What both engines' MoE methods do."""

from collections.abc import Mapping

import torch
from torch import Tensor

from mixedq.errors import MixedQError
from mixedq.layers import QuantizedExperts


def refuse(name: str, options: Mapping[str, object]) -> None:
    """Stop at start-up if any of the options, which mixedq does not implement, is set."""
    for option, is_set in options.items():
        if is_set:
            raise MixedQError(
                f"The quantized experts {name} do not support {option}. Start the engine without it, or keep the "
                "experts float with the recipe rule '*.experts=FLOAT'."
            )


def route(experts: QuantizedExperts, x: Tensor, ids: Tensor, weights: Tensor, weigh_input: bool) -> Tensor:
    """Llama 4 has one expert for each token, and weighs its input instead of its output."""
    if weigh_input:
        x, weights = x * weights.to(x.dtype), torch.ones_like(weights)
    return experts(x, ids, weights)
