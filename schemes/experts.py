"""What a mixture of experts computes."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from mixedq.errors import MixedQError
from mixedq.schemes.scheme import MoEScheme
from mixedq.schemes.weight import Weight

FUNCTIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "silu": functional.silu,
    "gelu": functional.gelu,
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
    "relu": functional.relu,
    "relu2": lambda x: functional.relu(x).square(),
}


@dataclass(frozen=True)
class Gating:
    """The step between an expert's projections: `f(alpha * gate) / alpha * (up + beta)`, or `f(up)`.

    With a `limit`, the gate is first capped at it and `up` is clamped to it on both sides.
    """

    function: str = "silu"
    alpha: float = 1.0
    beta: float = 0.0
    limit: float | None = None

    def __post_init__(self) -> None:
        if self.function not in FUNCTIONS:
            raise MixedQError(
                f"Experts with the activation {self.function!r} cannot be quantized; only "
                f"{', '.join(FUNCTIONS)} can. Leave them float with the rule '*.experts=FLOAT'."
            )

    def __call__(self, gate: Tensor | None, up: Tensor) -> Tensor:
        function = FUNCTIONS[self.function]
        if gate is None:
            return function(up)
        if self.limit is not None:
            gate, up = gate.clamp_max(self.limit), up.clamp(-self.limit, self.limit)
        gate = function(gate) if self.alpha == 1 else function(self.alpha * gate) / self.alpha
        return gate * (up + self.beta if self.beta else up)


@dataclass(frozen=True, eq=False)
class Expert:
    """One expert's canonical weights, each with its own scales and bias."""

    gate: Weight | None
    up: Weight
    down: Weight

    @property
    def projections(self) -> dict[str, Weight]:
        return {role: weight for role, weight in vars(self).items() if weight}

    @property
    def scheme(self) -> MoEScheme:
        return MoEScheme(self.gate.scheme if self.gate else None, self.up.scheme, self.down.scheme)

    def map(self, function: Callable[[Weight], Weight]) -> "Expert":
        return Expert(function(self.gate) if self.gate else None, function(self.up), function(self.down))

    def forward(self, x: Tensor, gating: Gating, float_activations: bool = False) -> Tensor:
        gate = self.gate.linear(x, float_activations) if self.gate else None
        return self.down.linear(gating(gate, self.up.linear(x, float_activations)), float_activations)


def mix(x: Tensor, ids: Tensor, weights: Tensor, expert: Callable[[int, Tensor], Tensor]) -> Tensor:
    """Each token's weighted sum over its experts, in float32. A negative id selects no expert."""
    out = torch.zeros(x.shape, dtype=torch.float32, device=x.device)
    for index in ids[ids >= 0].unique().tolist():
        token, choice = (ids == index).nonzero(as_tuple=True)
        out.index_add_(0, token, expert(index, x[token]).float() * weights[token, choice, None].float())
    return out
