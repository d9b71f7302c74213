"""What a model or an engine says of a layer that it wants loaded."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from mixedq.layers import Split
from mixedq.schemes import Gating


@dataclass(frozen=True)
class LinearLayout:
    outputs: int  # of the whole layer, on all ranks, with its shards side by side
    inputs: int  # likewise
    bias: bool | None = False  # None takes the checkpoint's word
    rows: Sequence[range] | None = None  # this rank's outputs, in order; None is all of them
    split: Split = Split()
    fused: Mapping[str, Sequence[str]] | None = None  # the model's own fused names
    is_head: bool = False  # it stays float unless named, and may be tied to the embedding
    transposed: bool = False  # a float weight is stored [K, N]
    padded: bool = False  # `outputs` also counts padding and replicated heads, which are not stored


@dataclass(frozen=True)
class ExpertsLayout:
    experts: int  # on all ranks
    hidden: int
    width: int  # of a whole expert
    gating: Gating = Gating()
    gated: bool = True
    bias: bool = False
    held: Sequence[int] | None = None  # this rank's experts, in the order of their local ids; None is all
    split: Split = Split()
    interleaved: bool = False  # in a stored stack, gate and up alternate
    transposed: bool = False  # stored stacks are [E, K, N]; heeded only where their shapes cannot tell

    @property
    def shapes(self) -> dict[str, tuple[int, int]]:
        roles = ("gate", "up") if self.gated else ("up",)
        return dict.fromkeys(roles, (self.width, self.hidden)) | {"down": (self.hidden, self.width)}

    def rows_of(self, role: str) -> slice:
        """Where the gate or the up projection is in a fused `gate_up_proj`."""
        second = int(role == "up")
        return slice(second, None, 2) if self.interleaved else slice(second * self.width, (second + 1) * self.width)


Layout = LinearLayout | ExpertsLayout
