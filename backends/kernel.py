"""What a kernel is asked, and what it must answer."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from enum import Enum
from functools import partial
from typing import Generic, TypeVar

import torch
from torch import Tensor

from mixedq.schemes import Expert, Gating, LinearScheme, MoEScheme, Weight

Tensors = dict[str, Tensor]
# (x, bias, tensors, float_activations): x is contiguous, not empty, [..., K] and of any float type.
LinearRunner = Callable[[Tensor, Tensor | None, Tensors, bool], Tensor]
# (x [T, H], ids [T, k], weights [T, k], tensors, float_activations): an id outside the stack is skipped.
MoERunner = Callable[[Tensor, Tensor, Tensor, Tensors, bool], Tensor]


def round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple


def prefixed(prefix: str, tensors: Tensors) -> Tensors:
    return {f"{prefix}_{name}": tensor for name, tensor in tensors.items()}


def under(prefix: str, tensors: Tensors) -> Tensors:
    """The inverse of `prefixed`."""
    return {name[len(prefix) + 1 :]: tensor for name, tensor in tensors.items() if name.startswith(f"{prefix}_")}


@dataclass(frozen=True)
class Target:
    """A kind of chip, such as `cuda:sm90`. It need not be present."""

    backend: str
    arch: str

    def __str__(self) -> str:
        return f"{self.backend}:{self.arch}"


@dataclass(frozen=True)
class LinearProblem:
    scheme: LinearScheme
    outputs: int
    inputs: int
    dtype: torch.dtype
    target: Target


@dataclass(frozen=True)
class MoEProblem:
    scheme: MoEScheme
    experts: int
    hidden: int
    width: int
    dtype: torch.dtype
    target: Target
    gating: Gating = Gating()
    bias: bool = False  # on every projection, or on none

    @property
    def projections(self) -> dict[str, LinearProblem]:
        """One expert's linear layers by role."""
        shapes = {"gate": (self.width, self.hidden), "up": (self.width, self.hidden)}
        return {
            role: LinearProblem(scheme, *shapes.get(role, (self.hidden, self.width)), self.dtype, self.target)
            for role, scheme in self.scheme.projections.items()
        }


class Rounding(Enum):
    """How a kernel treats the activations of a scheme that quantizes them."""

    EXACT = "by the scheme's rule"
    VENDOR = "by an operator's own rule, with about the same error"
    NONE = "not at all"


Problem = TypeVar("Problem", LinearProblem, MoEProblem)


class Kernel(ABC, Generic[Problem]):
    """A way to run some problems. It holds no state of any layer, and choosing it needs no device."""

    name: str

    @abstractmethod
    def declines(self, problem: Problem) -> str | None:
        """Why the kernel cannot run the problem, or None if it can."""

    def regimes(self, problem: Problem) -> tuple[int, ...]:
        """A token count for each of the kernel's code paths. The first-use check runs them all."""
        return (1, 19)

    def rounding(self, problem: Problem) -> Rounding:
        return Rounding.EXACT

    def note(self, problem: Problem) -> str | None:
        """What the report should add about this choice."""
        return None


class LinearKernel(Kernel[LinearProblem]):
    """Subclasses define `run`, or `bind` if there is work to do once for each problem."""

    def pack(self, problem: LinearProblem, weight: Weight) -> Tensors:
        """The tensors that the layer keeps. `weight` is on the device, and has no bias."""
        return weight.compress()

    def unpack(self, problem: LinearProblem, tensors: Tensors) -> Weight:
        """The inverse of `pack`, for moving, copying and saving a layer."""
        return Weight.expand(problem.scheme, problem.inputs, tensors)

    def bind(self, problem: LinearProblem) -> LinearRunner:
        def runner(x: Tensor, bias: Tensor | None, tensors: Tensors, float_activations: bool) -> Tensor:
            y = self.run(problem, x.view(-1, problem.inputs), bias, tensors, float_activations)
            return y.reshape(*x.shape[:-1], problem.outputs)

        return runner

    def run(
        self, problem: LinearProblem, x: Tensor, bias: Tensor | None, tensors: Tensors, float_activations: bool
    ) -> Tensor:
        """[M, K] to a new, contiguous [M, N] of the same type. The bias has any float type."""
        raise NotImplementedError

    def fuse_bias(self, problem: LinearProblem, bias: Tensor, tensors: Tensors) -> Tensor | None:
        """A float32 bias in a form that spares each call an operator. With rounded activations, it stands in for it."""
        return None

    def takes_codes(self, problem: LinearProblem) -> bool:
        """Whether the kernel offers its two halves, `quantize` and `run_on_codes`, apart."""
        return False

    def quantize(self, problem: LinearProblem, x: Tensor, tensors: Tensors) -> tuple[Tensor, Tensor]:
        """[M, K] to the 8-bit codes [M, K] and float32 scales [M, groups] of the transformed input, both contiguous."""
        raise NotImplementedError

    def run_on_codes(
        self, problem: LinearProblem, codes: Tensor, scales: Tensor | None, bias: Tensor | None, tensors: Tensors,
        dtype: torch.dtype,
    ) -> Tensor:  # fmt: skip
        """A new [M, N] of `dtype`. With a static scale, `scales` is None."""
        raise NotImplementedError


class MoEKernel(Kernel[MoEProblem]):
    """Experts are packed one at a time, and their tensors are stacked along a new first dimension."""

    @abstractmethod
    def pack(self, problem: MoEProblem, expert: Expert) -> Tensors:
        """One expert's tensors, biases included."""

    def finish(self, problem: MoEProblem, stacks: Tensors) -> Tensors:
        """A last step once all experts are in, such as a cast to the device's own layout."""
        return stacks

    @abstractmethod
    def unpack(self, problem: MoEProblem, tensors: Tensors, index: int) -> Expert:
        """One expert out of what `finish` returned."""

    def unpack_all(self, problem: MoEProblem, tensors: Tensors) -> Iterator[Expert]:
        """Kernels that must convert a whole stack to read any expert do it once here."""
        return (self.unpack(problem, tensors, index) for index in range(problem.experts))

    def bind(self, problem: MoEProblem) -> MoERunner:
        return partial(self.run, problem)

    def run(
        self, problem: MoEProblem, x: Tensor, ids: Tensor, weights: Tensor, tensors: Tensors, float_activations: bool
    ) -> Tensor:
        """Each token's weighted sum over its experts, as a new tensor like `x`."""
        raise NotImplementedError
