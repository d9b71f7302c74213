"""Moving, copying and saving a layer. All go through canonical weights, which every kernel can give back."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor

from mixedq.backends import Backend, backend_for
from mixedq.backends.packed import Packed
from mixedq.layers.step import STEP
from mixedq.schemes import Weight
from mixedq.schemes.weight import as_bytes, restored


class QuantizedModule(torch.nn.Module, ABC):
    """A layer whose child modules are all packed for its device's kernels."""

    def __init__(self, dtype: torch.dtype, device: torch.device | str) -> None:
        super().__init__()
        self.dtype = dtype
        self.device: torch.device = backend_for(device).device  # type: ignore[assignment]
        self.float_activations = False
        self.notes: list[str] = []  # for the report

    @property
    def backend(self) -> Backend:
        return backend_for(self.device)

    @property
    def parts(self) -> list[Packed]:
        return [child for child in self.children() if isinstance(child, Packed)]

    def uses_float_activations(self) -> bool:
        """Whether this call leaves its input unquantized."""
        return self.float_activations or STEP.floating is True

    @abstractmethod
    def unpack(self) -> dict[str, Weight]:
        """This rank's canonical weights, by a label that `repack` understands."""

    @abstractmethod
    def repack(self, weights: dict[str, Weight]) -> None: ...

    def _drop_parts(self) -> None:
        for name, child in list(self.named_children()):
            if isinstance(child, Packed):
                delattr(self, name)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        wanted = fn(torch.empty(0, dtype=self.dtype, device=self.device))
        self.dtype = wanted.dtype
        if wanted.device != self.device:
            weights = self.unpack()
            self._drop_parts()
            self.device = wanted.device
            self.repack(weights)
        return super()._apply(lambda tensor: tensor.to(self.device))

    def __getstate__(self) -> dict[str, Any]:
        children = {name: child for name, child in self._modules.items() if not isinstance(child, Packed)}
        stored = {
            label: (w.scheme, w.shape[1], {name: as_bytes(tensor) for name, tensor in w.compress().items()})
            for label, w in self.unpack().items()
        }
        return {**super().__getstate__(), "_modules": children, "_stored": stored}

    def __setstate__(self, state: dict[str, Any]) -> None:
        stored = state.pop("_stored")
        super().__setstate__(state)
        weights = {label: Weight.expand(s, inputs, restored(s, own)) for label, (s, inputs, own) in stored.items()}
        self.device = next((weight.codes.device for weight in weights.values()), self.device)
        self.repack(weights)

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        for label, weight in self.unpack().items():
            destination.update({f"{prefix}{label}.{name}": t for name, t in weight.compress().items()})

    def _load_from_state_dict(
        self,
        state: dict[str, Any],
        prefix: str,
        metadata: dict[str, Any],
        strict: bool,
        missing: list[str],
        unexpected: list[str],
        errors: list[str],
    ) -> None:
        weights, changed = self.unpack(), False
        for label, weight in weights.items():
            tensors = weight.compress()
            for name, own in tensors.items():
                if (given := state.pop(key := f"{prefix}{label}.{name}", None)) is None:
                    missing.append(key)
                elif (given.dtype, given.shape) != (own.dtype, own.shape):
                    errors.append(f"{key} is {given.dtype} {list(given.shape)}, not {own.dtype} {list(own.shape)}.")
                else:
                    tensors[name], changed = given.to(own.device, copy=True), True
            weights[label] = Weight.expand(weight.scheme, weight.shape[1], tensors)
        if changed:
            self.repack(weights)
        super()._load_from_state_dict(state, prefix, metadata, strict, missing, unexpected, errors)
