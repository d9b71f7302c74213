"""The quantized experts of one MoE layer."""

from collections import defaultdict
from dataclasses import replace

import torch
from torch import Tensor

from mixedq.backends.packed import PackedExperts
from mixedq.layers.module import QuantizedModule
from mixedq.layers.split import Split, split_expert
from mixedq.schemes import Expert, Gating, Weight


class QuantizedExperts(QuantizedModule):
    """Takes routed tokens. Experts of one scheme and shape form a bank, and each bank is one call."""

    slots: Tensor | None  # [banks, experts + 1]: each expert's place in each bank, or -1

    def __init__(
        self,
        num_experts: int,
        gating: Gating = Gating(),
        dtype: torch.dtype = torch.float32,
        device: torch.device | str = "cpu",
        split: Split = Split(),
    ) -> None:
        super().__init__(dtype, device)
        self.num_experts, self.gating, self.split = num_experts, gating, split
        self.members: dict[str, list[int]] = {}
        self._arrived: dict[str, set[int]] = defaultdict(set)
        self.register_buffer("slots", None, persistent=False)

    @classmethod
    def of(
        cls, *experts: Expert, gating: Gating = Gating(), dtype: torch.dtype = torch.float32, split: Split = Split()
    ) -> "QuantizedExperts":
        """A layer on the device of the given weights."""
        layer = cls(len(experts), gating, dtype, experts[0].up.codes.device, split)
        for index, expert in enumerate(experts):
            layer.add(index, expert)
        layer.finish()
        return layer

    def add(self, index: int, expert: Expert) -> None:
        """Take one whole expert and pack this rank's part of it."""
        if own := expert if self.split.ranks == 1 else split_expert(expert, index, self.split):
            self._pack(index, own)

    def finish(self) -> None:
        """Call once all experts are added. Adding them all again reloads the layer in place."""
        self.members = {name: sorted(self._arrived[name]) for name in self._modules if name in self._arrived}
        self._arrived = defaultdict(set)
        for name in self._modules.keys() - self.members:
            delattr(self, name)
        slots = torch.full((len(self.members), self.num_experts + 1), -1, dtype=torch.int32, device=self.device)
        for row, (name, members) in zip(slots, self.members.items(), strict=True):
            self.backend.finish_experts(getattr(self, name), members)
            row[members] = torch.arange(len(members), dtype=torch.int32, device=self.device)
        if list(self.members.values()) == [list(range(self.num_experts))]:
            self.slots = None
        elif self.slots is None or self.slots.device != slots.device or not torch.equal(self.slots, slots):
            self.slots = slots

    def forward(self, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        """Each token's weighted sum over its experts. Ids below 0 or past the last expert select none."""
        slots, float_activations = self._buffers["slots"], self.uses_float_activations()
        if slots is None:
            (bank,) = self._modules.values()
            return bank.forward(x, ids, weights, float_activations)  # type: ignore[union-attr]
        ids = ids.clamp(-1, self.num_experts)
        out = torch.zeros_like(x)
        for index, bank in enumerate(self.parts):
            out = out + bank.forward(x, slots[index][ids], weights, float_activations)
        return out

    def unpack(self) -> dict[str, Weight]:
        weights: dict[str, Weight] = {}
        for name, members in self.members.items():
            bank = getattr(self, name)
            for index, expert in zip(members, bank.kernel.unpack_all(bank.problem, bank.tensors), strict=True):
                weights |= {f"{index}.{role}": weight for role, weight in expert.projections.items()}
        return weights

    def repack(self, weights: dict[str, Weight]) -> None:
        for index in range(self.num_experts):
            if up := weights.get(f"{index}.up"):
                self._pack(index, Expert(weights.get(f"{index}.gate"), up, weights[f"{index}.down"]))
        self.finish()

    def extra_repr(self) -> str:
        return f"num_experts={self.num_experts}, activation={self.gating.function}"

    def _pack(self, index: int, expert: Expert) -> None:
        bias = any(weight.bias is not None for weight in expert.projections.values())
        if bias:
            expert = expert.map(_with_bias)
        hidden, width = expert.down.shape
        for name, bank in self.named_children():  # noqa: B007
            assert isinstance(bank, PackedExperts)
            if (bank.problem.scheme, bank.problem.width, bank.problem.bias) == (expert.scheme, width, bias):
                bank.problem = replace(bank.problem, experts=self.num_experts)
                break
        else:
            name = next(f"bank{n}" for n in range(len(self._modules) + 1) if f"bank{n}" not in self._modules)
            shape = self.num_experts, hidden, width
            bank = self.backend.create_moe_weights(expert.scheme, *shape, self.dtype, self.gating, bias)
            self.add_module(name, bank)
        self.backend.process_expert(bank, index, expert)
        self._arrived[name].add(index)


def _with_bias(weight: Weight) -> Weight:
    if weight.bias is not None:
        return weight
    return replace(weight, bias=weight.codes.new_zeros(weight.shape[0], dtype=torch.float32))
