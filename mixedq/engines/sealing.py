"""`save_pretrained` for a quantized model. The libraries' own would write tensors that nothing can load."""

import os
from collections.abc import Callable
from functools import cache, wraps
from typing import Any

from torch import nn

from mixedq.errors import MixedQError
from mixedq.layers import ParallelLinear, QuantizedEmbedding, QuantizedModule


def seal(model: nn.Module) -> None:
    for module in model.modules():
        if hasattr(type(module), "save_pretrained") and _is_quantized(module):
            module._mixedq_seal = _Seal(type(module))  # type: ignore[assignment]


class _Seal:
    """Redirects the method on the class, also where a model is unpickled. On the model it would be a cycle."""

    def __init__(self, kind: type) -> None:
        self.kind = kind
        _redirect(kind)

    def __reduce__(self) -> tuple[type, tuple[type]]:
        return _Seal, (self.kind,)


@cache
def _redirect(kind: Any) -> None:
    original: Callable[..., Any] = kind.save_pretrained

    @wraps(original)
    def save_pretrained(self: nn.Module, *arguments: Any, **options: Any) -> Any:
        return (_save if _is_quantized(self) else original)(self, *arguments, **options)

    kind.save_pretrained = save_pretrained


def _is_quantized(model: nn.Module) -> bool:
    return any(isinstance(layer, QuantizedModule | QuantizedEmbedding) for layer in model.modules())


def _save(model: nn.Module, save_directory: str | os.PathLike[str], *, overwrite: bool = False, **options: Any) -> None:
    from mixedq.quantizer.saving import save_model

    options.pop("safe_serialization", None)  # it is always safetensors
    if not options.pop("is_main_process", True):
        return
    if unknown := [name for name, value in options.items() if value and name != "save_peft_format"]:
        raise MixedQError(f"A model that mixedq quantized is saved without the option {unknown[0]}. Leave it out.")
    if any(isinstance(layer, ParallelLinear) for layer in model.modules()):
        raise MixedQError("This model is split over ranks, so no rank can save it. Load it whole, and save that.")
    save_model(model, save_directory, overwrite)
