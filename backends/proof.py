"""The first-use check: a packed layer must agree with the schemes' own arithmetic."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from mixedq.backends.kernel import LinearKernel, LinearProblem, MoEKernel, MoEProblem, Rounding, Tensors
from mixedq.schemes import E4M3, Expert, Rule, Weight, mix

SAMPLED_OUTPUTS = 32
SAMPLED_TOKENS = 8
FEWEST_VALUES = 16  # fewer results than this do not show their own size
TOLERANCE = 0.01  # relative L2; three roundings to bfloat16 give 0.003


class Disagreement(Exception):
    """A kernel's result is not the reference's."""


def prove_linear(
    kernel: LinearKernel, problem: LinearProblem, weight: Weight, tensors: Tensors, outputs: int = SAMPLED_OUTPUTS
) -> bool:
    """Raise unless the kernel is right. Return False if the weight is too trivial to tell."""
    run, device = kernel.bind(problem), weight.codes.device
    rows = _sample(problem.outputs, problem.outputs if weight.output_rotation is not None else outputs)
    sampled = weight.rows(rows.to(device)).to(torch.device("cpu"))
    probe = _inputs(sampled, 4 * SAMPLED_TOKENS, problem.dtype)
    typical = sampled.linear(probe, True)
    size, gap = _rms(typical), _rms(sampled.linear(probe) - typical)
    bias = (_noise(problem.outputs) * size / 2).to(problem.dtype)
    biased = replace(sampled, bias=bias[rows].float())
    for tokens in kernel.regimes(problem):
        x, some = _inputs(sampled, tokens, problem.dtype), _sample(tokens, SAMPLED_TOKENS)
        native, floating = biased.linear(x[some]), biased.linear(x[some], True)
        for as_float in (False, True) if problem.scheme.activation else (False,):
            got = run(x.to(device), bias.to(device), tensors, as_float)[some.to(device)].cpu()[:, rows]
            rounding = Rounding.NONE if as_float else kernel.rounding(problem)
            _compare(got, native, floating, rounding, tokens, size=size, gap=gap)
    return size > 0


def prove_moe(kernel: MoEKernel, problem: MoEProblem, expert: Expert) -> bool:
    """The same for experts, on a stack of this one and a variant of it."""
    problem, device = replace(problem, experts=2), expert.up.codes.device
    reverse = torch.arange(problem.hidden - 1, -1, -1, device=device)
    pair = [expert, replace(expert, down=expert.down.rows(reverse))]
    tensors, run = stack_experts(kernel, problem, pair), kernel.bind(problem)
    host = [member.map(lambda weight: weight.to(torch.device("cpu"))) for member in pair]
    quantizes = any(scheme.activation for scheme in problem.scheme.projections.values())

    def reference(as_float: bool) -> Callable[[int, Tensor], Tensor]:
        return lambda index, tokens: host[index].forward(tokens, problem.gating, as_float)

    telling = False
    for tokens, x, ids, weights in _routed(kernel, problem, host[0].up):
        some = _sample(tokens, SAMPLED_TOKENS)
        native, floating = (mix(x[some], ids[some], weights[some], reference(mode)) for mode in (False, True))
        telling = bool(floating.any())
        for as_float in (False, True) if quantizes else (False,):
            got = run(x.to(device), ids.to(device), weights.to(device), tensors, as_float).cpu()[some]
            rounding = Rounding.NONE if as_float else kernel.rounding(problem)
            _compare(got, native, floating, rounding, tokens, chained=True)
    return telling


def stack_experts(kernel: MoEKernel, problem: MoEProblem, experts: Sequence[Expert]) -> Tensors:
    """A few experts, packed and finished as a layer's would be."""
    packed = [kernel.pack(problem, expert) for expert in experts]
    stacks = {name: tensor.new_empty(len(packed), *tensor.shape) for name, tensor in packed[0].items()}
    for index, tensors in enumerate(packed):
        for name, tensor in tensors.items():
            stacks[name][index] = tensor
    return kernel.finish(problem, stacks)


def row_errors(got: Tensor, want: Tensor) -> Tensor:
    """The relative error of each row."""
    return (got.float() - want).norm(dim=-1) / want.float().norm(dim=-1).clamp_min(1e-30)


def _routed(kernel: MoEKernel, problem: MoEProblem, up: Weight) -> Iterator[tuple[int, Tensor, Tensor, Tensor]]:
    routes = torch.tensor([[1, 0], [0, -1], [-1, 1], [0, 1]], dtype=torch.int32, device="cpu")
    for tokens in kernel.regimes(problem):
        ids = routes.repeat(tokens, 1)[:tokens]
        yield tokens, _inputs(up, tokens, problem.dtype), ids, _noise(tokens, 2).sigmoid()


def _compare(
    got: Tensor, native: Tensor, floating: Tensor, rounding: Rounding, tokens: int, chained: bool = False,
    size: float = 0.0, gap: float = 0.0,
) -> None:  # fmt: skip
    """`size` and `gap` are those of a typical result and of its rounding, in case the few at hand are near zero."""
    want = native if rounding is Rounding.EXACT else floating
    # A second layer's input may be held in 16 bits, which moves some of its roundings.
    allowance = {Rounding.EXACT: 0.5 * chained, Rounding.VENDOR: 2.0, Rounding.NONE: 0.0}[rounding]
    count = max(want.numel(), FEWEST_VALUES) ** 0.5
    size, gap = max(float(want.norm()), size * count), max(float((native - floating).norm()), gap * count)
    error = (got.float() - want).norm()
    if not error <= TOLERANCE * (1 + chained) * size + allowance * gap:
        raise Disagreement(f"it is off by {error / size:.2g} on {tokens} tokens")


def _rms(values: Tensor) -> float:
    return float(values.square().mean().sqrt())


def _inputs(weight: Weight, tokens: int, dtype: torch.dtype) -> Tensor:
    """Inputs in the layer's calibrated range. Their few bits keep rotations exact in any order."""
    x, spec = _noise(tokens, weight.shape[1]), weight.scheme.activation
    if spec and weight.input_scale is not None and spec.rule is not Rule.CLIPPED:
        top = spec.number.highest * (E4M3.highest if spec.rule is Rule.TWO_LEVEL else 1)
        x = x * (weight.input_scale * top / weight.transform(x).abs().max().clamp_min(1e-30))
    return x.clamp(-1e3, 1e3).bfloat16().to(dtype)


def _noise(*shape: int) -> Tensor:
    generator = torch.Generator("cpu").manual_seed(0)
    return torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu")


def _sample(count: int, most: int) -> Tensor:
    """Evenly spread indices, with the first and the last."""
    return torch.linspace(0, count - 1, min(count, most), dtype=torch.float64, device="cpu").round().long()
