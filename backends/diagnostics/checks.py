"""Every kernel that takes a scheme, against the reference. Nothing is taken from the cache of passed checks."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from mixedq.backends.base import Backend
from mixedq.backends.kernel import LinearKernel, LinearProblem, MoEKernel, MoEProblem
from mixedq.backends.proof import TOLERANCE, Disagreement, prove_linear, prove_moe, stack_experts
from mixedq.backends.reference import ExpertLoop
from mixedq.backends.samples import as_exported, random_expert, random_inputs, random_routing, random_weight
from mixedq.backends.timing import capture, has_graphs
from mixedq.schemes import LinearScheme, MoEScheme, Weight, fit_rotation, linear_scheme, registry

# Aligned, so that vendors' operators take part, and deep enough to be split along K.
OUTPUTS, INPUTS = 256, 2048
EXPERTS, HIDDEN, WIDTH = 4, 256, 256


@dataclass(frozen=True)
class Check:
    scheme: LinearScheme
    layer: str  # linear or experts
    kernel: str
    in_graph: bool
    test: Callable[[bool], None]  # with or without the graph

    def run(self) -> None:
        """Raise unless the kernel is right."""
        self.test(self.in_graph)


def every_scheme() -> list[LinearScheme]:
    """The registry's rows, and the variants that checkpoints and recipes bring most often."""
    return [
        *(scheme for scheme in registry().values() if not scheme.is_float),
        linear_scheme("W8A8_STATIC").with_activation(zero_point=True).with_transform(smooth=True),
        linear_scheme("W8A8_DYNAMIC").with_transform(hadamard=64),
        linear_scheme("W4A8_DYNAMIC").with_weight(group=0, scale=torch.float32),
        linear_scheme("W4A8_DYNAMIC").with_weight(group=128),
        linear_scheme("W4A16").with_weight(group=128, zero=torch.int8),
    ]


def checks(backend: Backend, schemes: Iterable[LinearScheme], dtype: torch.dtype) -> Iterator[Check]:
    """Linear layers first. A last resort is checked only where nothing else takes the scheme."""
    device, schemes = backend.device, [fit_rotation(scheme, HIDDEN) for scheme in schemes]
    assert device is not None
    for scheme in schemes:
        layer = backend.create_weights(scheme, OUTPUTS, INPUTS, dtype)
        for kernel in layer.choice.kernels[:-1] or layer.choice.kernels:
            run = partial(_check_linear, kernel, layer.problem, device)
            yield Check(scheme, "linear", kernel.name, has_graphs(device), run)
    for scheme in schemes:
        bank = backend.create_moe_weights(MoEScheme(scheme, scheme, scheme), EXPERTS, HIDDEN, WIDTH, dtype)
        for kernel in [each for each in bank.choice.kernels if not isinstance(each, ExpertLoop)] or [bank.kernel]:
            in_graph = has_graphs(device) and not isinstance(kernel, ExpertLoop)
            run = partial(_check_experts, kernel, bank.problem, device)
            yield Check(scheme, "experts", kernel.name, in_graph, run)


def _check_linear(kernel: LinearKernel, problem: LinearProblem, device: torch.device, in_graph: bool) -> None:
    weight = as_exported(random_weight(problem.scheme, problem.outputs, problem.inputs))
    tensors, run = kernel.pack(problem, weight.to(device)), kernel.bind(problem)
    prove_linear(kernel, problem, weight.to(device), tensors, problem.outputs)
    _same_weight(kernel.unpack(problem, tensors), weight)
    for tokens in kernel.regimes(problem) if in_graph else ():
        first, second = (random_inputs(tokens, problem.inputs, problem.dtype, seed).to(device) for seed in (0, 1))
        _same_in_graph(lambda x: run(x, None, tensors, False), [first], [second])


def _check_experts(kernel: MoEKernel, problem: MoEProblem, device: torch.device, in_graph: bool) -> None:
    drawn = (random_expert(problem.scheme, problem.hidden, problem.width, seed=seed) for seed in range(EXPERTS))
    experts = [expert.map(as_exported) for expert in drawn]
    moved = [expert.map(lambda weight: weight.to(device)) for expert in experts]
    prove_moe(kernel, problem, moved[0])
    tensors, run = stack_experts(kernel, problem, moved), kernel.bind(problem)
    for role, weight in kernel.unpack(problem, tensors, EXPERTS - 1).projections.items():
        _same_weight(weight, experts[-1].projections[role])

    def inputs(tokens: int, seed: int) -> list[Tensor]:
        x = random_inputs(tokens, problem.hidden, problem.dtype, seed)
        return [tensor.to(device) for tensor in (x, *random_routing(tokens, EXPERTS, 2, seed))]

    for tokens in kernel.regimes(problem) if in_graph else ():
        _same_in_graph(lambda *given: run(*given, tensors, False), inputs(tokens, 0), inputs(tokens, 1))  # type: ignore[call-arg]


def _same_weight(got: Weight, want: Weight) -> None:
    _same(got.to(torch.device("cpu")).to_float()[0], want.to_float()[0], "its weight changes when unpacked")


def _same_in_graph(run: Callable[..., Any], captured: list[Tensor], replayed: list[Tensor]) -> None:
    """Replaying on other inputs shows whatever was read on the host while capturing."""
    replay, result = capture(partial(run, *captured), captured[0].device)
    for place, value in zip(captured, replayed, strict=True):
        place.copy_(value)
    replay()
    _same(result, run(*replayed), f"it gives another result in a graph, on {len(result)} tokens")


def _same(got: Tensor, want: Tensor, complaint: str) -> None:
    if not (got.float() - want.float()).norm() <= TOLERANCE * want.float().norm():
        raise Disagreement(complaint)
