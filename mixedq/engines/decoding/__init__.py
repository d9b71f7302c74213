"""Whole decoder layers of Transformers models in one compiled call on a CPU. Any other call runs the model's code."""

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any
from weakref import ref

import torch
from torch import Tensor, nn

from mixedq.backends.base import disabled_kernels, logger
from mixedq.backends.cpu.kernels import VectorExperts, VectorLinear
from mixedq.backends.proof import row_errors
from mixedq.engines.decoding.watching import Watch
from mixedq.layers import QuantizedModule

if TYPE_CHECKING:
    from mixedq.engines.decoding.step import Step

NAME = "decoder"  # for MIXEDQ_DISABLE_KERNELS
_FAMILIES = ("Llama", "Mistral", "Mixtral", "Qwen2", "Qwen3", "Qwen3Moe", "Granite", "GraniteMoe")
_LAYERS = {f"{family}DecoderLayer" for family in _FAMILIES}
_DTYPES = (torch.float32, torch.bfloat16, torch.float16)
_TOLERANCE = 0.05  # of a layer's change to its input; the model's own code rounds to 16 bits a dozen times
_FEW_TOKENS = 4  # beyond these, torch's float product is as fast


def speed_up_decoding(model: nn.Module) -> None:
    """Give known decoder layers, and a float output head, a compiled path."""
    packed = (part for module in model.modules() if isinstance(module, QuantizedModule) for part in module.parts)
    if NAME in disabled_kernels() or not any(isinstance(part.kernel, VectorLinear | VectorExperts) for part in packed):
        return
    proven: set[object] = set()
    for module in model.modules():
        kind = type(module)
        if kind.__name__ in _LAYERS and kind.__module__.startswith("transformers.models."):
            vars(module).setdefault("forward", _LayerForward(module, proven))
    head = model.get_output_embeddings() if hasattr(model, "get_output_embeddings") else None  # type: ignore[operator]
    if type(head) is nn.Linear:
        vars(head).setdefault("forward", _HeadForward(head, proven))


def _is_plain_input(x: Any) -> bool:
    watched = torch.compiler.is_compiling() or torch.is_grad_enabled() or torch.jit.is_tracing()
    if watched or type(x) is not Tensor or torch.is_autocast_enabled("cpu"):
        return False
    return x.is_cpu and x.dtype in _DTYPES and x.numel() > 0


class _Forward:
    """Stands in for one module's `forward`. A strong reference back would keep a deleted model's memory."""

    def __init__(self, module: nn.Module, proven: set[object]) -> None:
        self.module: Callable[[], Any] = ref(module)
        # A pass speaks for the model's other layers. A failure does not: it may be a near tie between experts.
        self.proven, self.failed = proven, set[object]()

    def __reduce__(self) -> tuple[type, tuple[Any, ...]]:
        return type(self), (self.module(), set())

    def passes(self, kind: object, error: Callable[[], float | None]) -> bool:
        """The first-use check. `error` compares the compiled result with the model's own, if it can."""
        if kind not in self.proven and kind not in self.failed:
            try:
                if (found := error()) is None:
                    return False
                failure = None if found <= _TOLERANCE else "it gave another result"
            except Exception as raised:  # compilers raise anything
                failure = repr(raised)
            if failure:
                logger.info("mixedq: a %s runs its own code: %s.", type(self.module()).__name__, failure)
            (self.failed if failure else self.proven).add(kind)
        return kind in self.proven and kind not in self.failed


class _HeadForward(_Forward):
    def __call__(self, input: Tensor) -> Tensor:
        weight, bias, own = self.module().weight, self.module().bias, nn.functional.linear
        if _is_plain_input(input) and bias is None and type(weight) is nn.Parameter and weight.is_contiguous():
            from mixedq.backends.cpu.decoder import LANES, float_projection

            fits = weight.is_cpu and (weight.dtype, weight.shape[1]) == (input.dtype, input.shape[-1])
            if fits and input.numel() <= _FEW_TOKENS * input.shape[-1] and not input.shape[-1] % LANES:
                compiled = partial(float_projection, input, weight)
                if self.passes(input.dtype, lambda: float(row_errors(compiled(), own(input, weight)).max())):
                    return compiled()
        return own(input.contiguous(), weight, bias)  # on a batch's last tokens, torch would copy the weight for each


class _LayerForward(_Forward):
    watch: Watch | None = None
    step: "Step | None" = None

    def __call__(self, hidden_states: Tensor, *arguments: Any, **options: Any) -> Tensor:
        x, layer = hidden_states, self.module()
        if _is_plain_input(x) and not arguments:
            if self.watch is None or self.watch.is_stale(layer):
                from mixedq.engines.decoding.step import Step

                self.watch, self.step = Watch(layer), Step.of(layer)
            if (step := self.step) and not self.watch.is_hooked() and (held := step.cache_layer(x, options)):
                kind = x.dtype, step.description.routing is None, step.description.tiles(x.shape[1])
                is_proven = self.passes(kind, partial(step.error, layer, x, options, held))
                if is_proven and (out := step.run(x, options, held)) is not None:
                    return out
        elif self.watch and not x.is_cpu:
            self.watch = self.step = None  # the model has moved, and its CPU weights can go
        return type(layer).forward(layer, x, *arguments, **options)


class _Reserve:
    """KV caches that version 0.1.0 pickled hold one. Nothing reads it."""
