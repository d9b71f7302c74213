"""A quantized layer's `weight`, for model code that reads it."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from mixedq.errors import MixedQError


class FloatView(Tensor):
    """Has the float weight's shape, type and device for free, and is dequantized when computed with."""

    compute: Callable[[], Tensor]

    @staticmethod
    def __new__(
        cls: type, compute: Callable[[], Tensor], shape: tuple[int, ...], dtype: torch.dtype, device: torch.device
    ) -> "FloatView":
        view: Any = Tensor._make_wrapper_subclass(cls, shape, dtype=dtype, device=device)
        view.compute = compute
        return view

    def __repr__(self) -> str:  # type: ignore[override]
        return f"FloatView({list(self.shape)}, dtype={self.dtype}, device={self.device})"

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        """Having this keeps torch's own Transformer layers off the fused path that never calls their linears."""
        with torch._C.DisableTorchFunctionSubclass():
            return function(*args, **kwargs or {})

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, operator: Any, types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if operator is torch.ops.aten.detach.default:
            return cls(args[0].compute, args[0].shape, args[0].dtype, args[0].device)
        if operator._schema.is_mutable and isinstance((kwargs or {}).get("out", args[0]), cls):
            raise MixedQError("A quantized weight cannot be changed in place. Change it before quantizing.")
        args, kwargs = tree_map_only(cls, lambda view: view.compute().to(view.dtype), (args, kwargs or {}))
        return operator(*args, **kwargs)
