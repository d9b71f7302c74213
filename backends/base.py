"""What all backends share: choosing a kernel, proving it, and running it."""

import inspect
import logging
import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, ClassVar, TypeVar

import torch
from torch import Tensor

from mixedq.backends.kernel import LinearKernel, LinearProblem, MoEKernel, MoEProblem, Target, Tensors
from mixedq.backends.memo import digest, has_passed, record_pass, source_digest
from mixedq.backends.memory import allocate
from mixedq.backends.packed import Choice, Packed, PackedExperts, PackedLinear
from mixedq.backends.proof import prove_linear, prove_moe
from mixedq.backends.reference import ExpertLoop, Float, Reference, Staged
from mixedq.errors import MixedQError
from mixedq.schemes import Expert, Gating, LinearScheme, MoEScheme, Weight, quantize_weight
from mixedq.schemes.weight import PER_OUTPUT

logger = logging.getLogger("mixedq")
Result = TypeVar("Result")


class Backend(ABC):
    """A family of chips. A subclass names its architectures and lists its kernels, best first."""

    name: ClassVar[str]
    architectures: ClassVar[tuple[str, ...]]

    def __init__(self, arch: str, device: torch.device | None = None) -> None:
        """Without a device, the backend can only plan."""
        self.target = Target(self.name, arch)
        self.device = device
        self._failures: dict[tuple[str, object], str] = {}
        self._proven: set[tuple[object, ...]] = set()

    @classmethod
    @abstractmethod
    def architecture_of(cls, device: torch.device) -> str:
        """Probe a device that is present."""

    @abstractmethod
    def linear_kernels(self) -> Sequence[LinearKernel]: ...

    def moe_kernels(self) -> Sequence[MoEKernel]:
        return ()

    def fingerprint(self) -> str:
        """The device, driver and compiler. A passed check holds for as long as this stays the same."""
        return ""

    def default_dtype(self) -> torch.dtype | None:
        """The float type to serve in, if the checkpoint's own is not the best here."""
        return None

    def tune(self, seconds: float, progress: Callable[[int, int], None]) -> Path:
        """Time other launch settings on this device, and return the file in which the best are kept."""
        raise MixedQError(f"The {self.name} backend has no launch settings to tune. Run the command without --tune.")

    def quantize(self, matrix: Tensor, scheme: LinearScheme, bias: Tensor | None = None) -> Weight:
        """`quantize_weight` of a matrix on this device, which a backend may know a faster way to."""
        return quantize_weight(matrix, scheme, bias)

    def create_weights(self, scheme: LinearScheme, outputs: int, inputs: int, dtype: torch.dtype) -> PackedLinear:
        """An empty layer with its kernel chosen."""
        problem = LinearProblem(scheme, outputs, inputs, dtype, self.target)
        return PackedLinear(problem, self._choose_linear(problem))

    def process(self, packed: PackedLinear, weight: Weight) -> None:
        """Pack a weight, without its bias, for the first kernel that passes its check."""
        assert self.device is not None
        weight = replace(weight, bias=None).to(self.device)

        def attempt(kernel: LinearKernel) -> Tensors:
            tensors = kernel.pack(packed.problem, weight)
            self._prove(packed, tensors, partial(prove_linear, kernel, packed.problem, weight, tensors))
            return tensors

        packed.fill(self._first_that_works(packed, attempt), self.device)
        packed.input_key = _input_key(weight) if packed.kernel.takes_codes(packed.problem) else None

    @staticmethod
    def apply(packed: Packed, x: Tensor, *arguments: Any) -> Tensor:
        """Run a layer on `bias, float_activations`, or experts on `ids, weights, float_activations`."""
        return packed.forward(x, *arguments)

    def create_moe_weights(
        self,
        scheme: MoEScheme,
        experts: int,
        hidden: int,
        width: int,
        dtype: torch.dtype,
        gating: Gating = Gating(),
        bias: bool = False,
    ) -> PackedExperts:
        """An empty stack of experts with its kernel chosen."""
        problem = MoEProblem(scheme, experts, hidden, width, dtype, self.target, gating, bias)
        best = {role: self._choose_linear(part).kernel for role, part in problem.projections.items()}
        fast: Any = {role: None if isinstance(kernel, Reference) else kernel for role, kernel in best.items()}
        last = ExpertLoop(Reference.name, dict.fromkeys(best, Reference()))
        return PackedExperts(problem, _choose(problem, [*self.moe_kernels(), ExpertLoop("loop", fast)], last))

    def process_expert(self, packed: PackedExperts, index: int, expert: Expert) -> None:
        """Pack one expert straight into its place in the stack."""
        device, problem = self.device, packed.problem
        assert device is not None
        expert = expert.map(lambda weight: weight.to(device))

        def attempt(kernel: MoEKernel) -> Tensors:
            tensors = kernel.pack(problem, expert)
            self._prove(packed, tensors, partial(prove_moe, kernel, problem, expert))
            return tensors

        if packed.arriving:
            tensors = packed.kernel.pack(problem, expert)
        else:
            tensors = self._first_that_works(packed, attempt)
            packed.arriving = {name: _new_stack(tensor, problem.experts) for name, tensor in tensors.items()}
        for name, tensor in tensors.items():
            packed.arriving[name][index] = tensor

    def finish_experts(self, packed: PackedExperts, present: Sequence[int]) -> None:
        """Close a stack. It keeps the experts that were processed, in the order given."""
        assert self.device is not None
        stacks, packed.arriving = packed.arriving, {}
        if list(present) != list(range(packed.problem.experts)):
            packed.problem = replace(packed.problem, experts=len(present))
            stacks = {name: _rows(stack, present) for name, stack in stacks.items()}
        packed.fill(packed.kernel.finish(packed.problem, stacks), self.device)

    def _choose_linear(self, problem: LinearProblem) -> Choice:
        if problem.scheme.is_float:
            return Choice([Float()])
        kernels = list(self.linear_kernels())
        if Staged.helps(problem):
            kernels = [Staged(kernel) if kernel.declines(problem) else kernel for kernel in kernels]
        return _choose(problem, kernels, Reference())

    def _first_that_works(self, packed: Packed, attempt: Callable[[Any], Result]) -> Result:
        while len(packed.choice.kernels) > 1:
            key = (packed.kernel.name, packed.problem)
            if not (failure := self._failures.get(key)):
                try:
                    with plain_torch():
                        return attempt(packed.kernel)
                except (torch.OutOfMemoryError, MemoryError):
                    raise
                except Exception as error:  # compilers and drivers raise anything
                    failure = self._failures[key] = f"failed its check: {str(error).strip()[:300] or repr(error)}"
                    logger.debug("The failure was:", exc_info=True)
                    logger.warning(
                        "mixedq: for %s, the kernel %s %s. The next one is used.",
                        packed.problem.scheme.name, packed.kernel.name, failure,
                    )  # fmt: skip
            packed.choice.refusals[packed.choice.kernels.pop(0).name] = failure
        with plain_torch():
            return attempt(packed.kernel)

    def _prove(self, packed: Packed, tensors: Tensors, prove: Callable[[], bool]) -> None:
        key = (packed.kernel.name, packed.problem, *sorted(tensors))  # a kernel may pack some weights another way
        if len(packed.choice.kernels) == 1 or key in self._proven:
            return
        folders = (Path(inspect.getfile(item)).parent for item in (type(self), Backend, Weight))
        stamp = digest(key, *map(source_digest, folders), torch.__version__, self.fingerprint())
        if has_passed(stamp) or prove():
            self._proven.add(key)
            record_pass(stamp)


def disabled_kernels() -> list[str]:
    return os.environ.get("MIXEDQ_DISABLE_KERNELS", "").replace(",", " ").split()


def _input_key(weight: Weight) -> str:
    """Stands for all that decides the codes of a layer's input."""
    shared = {name: tensor.tolist() for name, tensor in weight.tensors.items() if name not in PER_OUTPUT}
    return digest(weight.scheme.activation, weight.scheme.transform, weight.shape[1], shared)


def _choose(problem: Any, kernels: Sequence[Any], last_resort: Any) -> Choice:
    disabled, choice = disabled_kernels(), Choice([])
    for kernel in kernels:
        reason = "named in MIXEDQ_DISABLE_KERNELS" if kernel.name in disabled else kernel.declines(problem)
        if reason is None:
            choice.kernels.append(kernel)
        elif not choice.kernels:
            choice.refusals[kernel.name] = reason
    choice.kernels.append(last_resort)
    return choice


def _new_stack(tensor: Tensor, count: int) -> Tensor:
    return allocate((count, *tensor.shape), tensor.dtype, tensor.device)


def _rows(stack: Tensor, indices: Sequence[int]) -> Tensor:
    kept = _new_stack(stack[0], len(indices))
    for row, index in enumerate(indices):
        kept[row] = stack[index]
    return kept


@contextmanager
def plain_torch() -> Iterator[None]:
    """Decoding, packing and checking must not inherit the caller's autograd, autocast or default type."""
    default = torch.get_default_dtype()
    torch.set_default_dtype(torch.float32)
    try:
        with torch.no_grad(), torch.autocast("cpu", enabled=False):
            yield
    finally:
        torch.set_default_dtype(default)
