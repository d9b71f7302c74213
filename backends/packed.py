"""A kernel's tensors as a module, and the operators through which torch.compile sees them."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from mixedq.backends.kernel import Kernel, LinearProblem, MoEProblem, Tensors
from mixedq.backends.memo import digest
from mixedq.backends.memory import alone
from mixedq.schemes import Rule

_RUNNERS: dict[str, tuple[Callable[..., Tensor], tuple[str, ...]]] = {}
_KERNELS: dict[str, tuple[Any, Any]] = {}  # with their problems


@dataclass
class Choice:
    """The kernels that accept a problem, best first, and why the ones before them are not used."""

    kernels: list[Any]
    refusals: dict[str, str] = field(default_factory=dict)

    @property
    def kernel(self) -> Kernel:
        return self.kernels[0]


class Packed(torch.nn.Module):
    """One GEMM's or one stack of experts' weights, in the layout of the chosen kernel."""

    def __init__(self, problem: Any, choice: Choice) -> None:
        super().__init__()
        self.problem, self.choice = problem, choice
        self.key = ""

    @property
    def tensors(self) -> Tensors:
        return self._buffers  # type: ignore[return-value]

    @property
    def kernel(self) -> Any:
        return self.choice.kernel

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.tensors.values())

    def fill(self, tensors: Tensors, device: torch.device) -> None:
        """Take the tensors. Reloaded ones are copied in, because device graphs hold their addresses."""
        for name in self.tensors.keys() - tensors:
            delattr(self, name)
        for name, tensor in tensors.items():
            old = self.tensors.get(name)
            if old is not None and _layout(old) == _layout(tensor):
                old.data.copy_(tensor)
            else:
                self.register_buffer(name, alone(tensor), persistent=False)
        self.device = device
        self.runner = self.kernel.bind(self.problem)
        self.key = digest(self.kernel.name, self.problem, *self.tensors)
        _RUNNERS[self.key] = self.runner, tuple(self.tensors)
        _KERNELS[self.key] = self.kernel, self.problem

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> "Packed":
        return self  # a cast must not touch codes or scales, and a move needs the layer to pack anew

    def extra_repr(self) -> str:
        return f"{self.problem.scheme.name}, kernel={self.kernel.name}"


class PackedLinear(Packed):
    problem: LinearProblem
    # None unless the kernel takes codes. Layers with the same key make the same codes of an input, and can share them.
    input_key: str | None = None

    def forward(self, x: Tensor, bias: Tensor | None = None, float_activations: bool = False) -> Tensor:
        outputs = self.problem.outputs
        _check(x, self.problem.inputs, self.device)
        if _needs_operator(x):
            return _linear(x, bias, list(self._buffers.values()), self.key, outputs, float_activations)
        return self.runner(x.contiguous(), bias, self._buffers, float_activations)

    def quantize(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Codes like `x` and scales [..., groups], for `multiply_codes` of any layer with this `input_key`."""
        spec = self.problem.scheme.activation
        assert spec and self.input_key
        _check(x, self.problem.inputs, self.device)
        return _quantize(x, list(self._buffers.values()), self.key, spec.number.dtype, self._groups)

    def accepts(self, codes: Tensor, scales: Tensor | None) -> bool:
        """Whether `multiply_codes` takes these. A layer with a static scale needs no scales, and ignores any."""
        spec = self.problem.scheme.activation
        if not (spec and self.input_key) or (codes.dtype, codes.device) != (spec.number.dtype, self.device):
            return False
        if codes.shape[-1] != self.problem.inputs or spec.rule is Rule.STATIC:
            return codes.shape[-1] == self.problem.inputs
        return scales is not None and _layout(scales) == ((*codes.shape[:-1], self._groups), torch.float32, self.device)

    def multiply_codes(self, codes: Tensor, scales: Tensor | None, bias: Tensor | None, dtype: torch.dtype) -> Tensor:
        """`forward` for an input that is already transformed and quantized."""
        spec = self.problem.scheme.activation
        if not (spec and self.accepts(codes, scales)):
            raise ValueError(
                f"The layer ({self.extra_repr()}) does not take {codes.dtype} {list(codes.shape)} as codes."
            )
        scales = None if spec.rule is Rule.STATIC else scales
        return _on_codes(codes, scales, bias, list(self._buffers.values()), self.key, self.problem.outputs, dtype)

    @property
    def _groups(self) -> int:
        spec = self.problem.scheme.activation
        return -(-self.problem.inputs // spec.group) if spec and spec.group else 1


class PackedExperts(Packed):
    problem: MoEProblem

    def __init__(self, problem: MoEProblem, choice: Choice) -> None:
        super().__init__(problem, choice)
        self.arriving: Tensors = {}  # the stacks, while experts are being added

    def forward(self, x: Tensor, ids: Tensor, weights: Tensor, float_activations: bool = False) -> Tensor:
        _check(x, self.problem.hidden, self.device)
        if x.dim() != 2 or ids.dim() != 2 or ids.shape != weights.shape or ids.shape[0] != x.shape[0]:
            shapes = ", ".join(str(list(tensor.shape)) for tensor in (x, ids, weights))
            raise ValueError(f"Experts take tokens [T, H], ids [T, k] and weights [T, k], not {shapes}.")
        if _needs_operator(x):
            return _experts(x, ids, weights, list(self._buffers.values()), self.key, float_activations)
        routing = ids.contiguous(), weights.contiguous()
        return self.runner(x.contiguous(), *routing, self._buffers, float_activations)


def _layout(tensor: Tensor) -> tuple[object, ...]:
    return tensor.shape, tensor.dtype, tensor.device


def _needs_operator(x: Tensor) -> bool:
    """Plain eager calls skip the dispatcher, which takes longer than a small layer does."""
    traced = torch.compiler.is_compiling() or type(x) is not Tensor or torch.jit.is_tracing()
    return traced or x.requires_grad or not x.numel()


def _check(x: Tensor, inputs: int, device: torch.device) -> None:
    if x.shape[-1] != inputs or x.device != device or not x.is_floating_point():
        raise ValueError(
            f"The layer takes floats [..., {inputs}] on {device}, not {x.dtype} {list(x.shape)} on {x.device}."
        )


@torch.library.custom_op("mixedq::linear", mutates_args=())
def _linear(
    x: Tensor, bias: Tensor | None, tensors: list[Tensor], key: str, outputs: int, float_activations: bool
) -> Tensor:
    if not x.numel():
        return x.new_empty(*x.shape[:-1], outputs)
    runner, names = _RUNNERS[key]
    return runner(x.contiguous(), bias, dict(zip(names, tensors, strict=True)), float_activations)


@_linear.register_fake
def _(x: Tensor, bias: Tensor | None, tensors: list[Tensor], key: str, outputs: int, as_float: bool) -> Tensor:
    return x.new_empty(*x.shape[:-1], outputs)


@torch.library.custom_op("mixedq::quantize", mutates_args=())
def _quantize(x: Tensor, tensors: list[Tensor], key: str, dtype: torch.dtype, groups: int) -> tuple[Tensor, Tensor]:
    if not x.numel():
        return _no_codes(x, tensors, key, dtype, groups)
    (kernel, problem), named = _KERNELS[key], dict(zip(_RUNNERS[key][1], tensors, strict=True))
    codes, scales = kernel.quantize(problem, x.contiguous().view(-1, problem.inputs), named)
    return codes.view(x.shape), scales.view(*x.shape[:-1], groups)


def _no_codes(x: Tensor, tensors: list[Tensor], key: str, dtype: torch.dtype, groups: int) -> tuple[Tensor, Tensor]:
    return x.new_empty(x.shape, dtype=dtype), x.new_empty(*x.shape[:-1], groups, dtype=torch.float32)


_quantize.register_fake(_no_codes)


@torch.library.custom_op("mixedq::linear_on_codes", mutates_args=())
def _on_codes(
    codes: Tensor, scales: Tensor | None, bias: Tensor | None, tensors: list[Tensor], key: str, outputs: int,
    dtype: torch.dtype,
) -> Tensor:  # fmt: skip
    if not codes.numel():
        return codes.new_empty(*codes.shape[:-1], outputs, dtype=dtype)
    (kernel, problem), named = _KERNELS[key], dict(zip(_RUNNERS[key][1], tensors, strict=True))
    rows = [None if t is None else t.contiguous().view(-1, t.shape[-1]) for t in (codes, scales)]
    return kernel.run_on_codes(problem, *rows, bias, named, dtype).view(*codes.shape[:-1], outputs)


@_on_codes.register_fake
def _(codes: Tensor, scales: Any, bias: Any, tensors: Any, key: str, outputs: int, dtype: torch.dtype) -> Tensor:
    return codes.new_empty(*codes.shape[:-1], outputs, dtype=dtype)


@torch.library.custom_op("mixedq::experts", mutates_args=())
def _experts(
    x: Tensor, ids: Tensor, weights: Tensor, tensors: list[Tensor], key: str, float_activations: bool
) -> Tensor:
    if not x.numel():
        return x.new_zeros(x.shape)
    runner, names = _RUNNERS[key]
    named = dict(zip(names, tensors, strict=True))
    return runner(x.contiguous(), ids.contiguous(), weights.contiguous(), named, float_activations)


@_experts.register_fake
def _(x: Tensor, ids: Tensor, weights: Tensor, tensors: list[Tensor], key: str, as_float: bool) -> Tensor:
    return x.new_empty(x.shape)
