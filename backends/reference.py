"""The kernels that every device has, in plain torch."""

from dataclasses import replace

import torch
from torch import Tensor

from mixedq.backends.kernel import (
    LinearKernel,
    LinearProblem,
    LinearRunner,
    MoEKernel,
    MoEProblem,
    MoERunner,
    Rounding,
    Tensors,
    prefixed,
    under,
)
from mixedq.schemes import Expert, Transform, Weight, mix
from mixedq.schemes.transforms import kronecker
from mixedq.schemes.weight import PER_OUTPUT

_CHUNK = 2**24  # the most weights that the reference kernel holds as floats


class Float(LinearKernel):
    """The float shards of a fused layer, and float experts among quantized ones."""

    name = "float"

    def declines(self, problem: LinearProblem) -> str | None:
        return None if problem.scheme.is_float else "takes only float weights"

    def pack(self, problem: LinearProblem, weight: Weight) -> Tensors:
        return {"codes": weight.codes.to(problem.dtype, copy=True)}

    def run(
        self, problem: LinearProblem, x: Tensor, bias: Tensor | None, tensors: Tensors, float_activations: bool
    ) -> Tensor:
        return torch.nn.functional.linear(x, tensors["codes"].to(x), None if bias is None else bias.to(x))


class Reference(LinearKernel):
    """The schemes' own arithmetic, on weights that stay compressed between calls."""

    name = "reference"

    def declines(self, problem: LinearProblem) -> str | None:
        return None

    def note(self, problem: LinearProblem) -> str:
        return "slow: the reference kernel expands the weights on every call"

    def run(
        self, problem: LinearProblem, x: Tensor, bias: Tensor | None, tensors: Tensors, float_activations: bool
    ) -> Tensor:
        tensors = dict(tensors)
        rotation = tensors.pop("output_rotation", None)
        step = max(1, _CHUNK // problem.inputs)
        outputs = []
        for start in range(0, problem.outputs, step):
            rows = {name: t[start : start + step] if name in PER_OUTPUT else t for name, t in tensors.items()}
            outputs.append(self.unpack(problem, rows).linear(x, float_activations))
        return _finish(torch.cat(outputs, -1), rotation, bias).to(x.dtype)


class Staged(LinearKernel):
    """Another kernel, with the transforms that it does not fuse done around it in torch."""

    _STAGED = ("smooth", "left", "right", "permutation", "output_rotation")

    def __init__(self, inner: LinearKernel) -> None:
        self.inner, self.name = inner, inner.name

    @staticmethod
    def helps(problem: LinearProblem) -> bool:
        return problem.scheme.transform.spans_input or problem.scheme.transform.output_rotation

    def declines(self, problem: LinearProblem) -> str | None:
        return self.inner.declines(self._bare(problem))

    def regimes(self, problem: LinearProblem) -> tuple[int, ...]:
        return self.inner.regimes(self._bare(problem))

    def rounding(self, problem: LinearProblem) -> Rounding:
        return self.inner.rounding(self._bare(problem))

    def note(self, problem: LinearProblem) -> str | None:
        return self.inner.note(self._bare(problem))

    def pack(self, problem: LinearProblem, weight: Weight) -> Tensors:
        bare = self._bare(problem)
        kept = {name: tensor for name, tensor in weight.tensors.items() if name not in self._STAGED}
        staged = {name: weight.tensors[name] for name in weight.tensors.keys() - kept}
        return self.inner.pack(bare, Weight(bare.scheme, **kept)) | prefixed("staged", staged)

    def unpack(self, problem: LinearProblem, tensors: Tensors) -> Weight:
        staged, inner = self._split(tensors)
        return Weight(problem.scheme, **self.inner.unpack(self._bare(problem), inner).tensors, **staged)

    def bind(self, problem: LinearProblem) -> LinearRunner:
        run = self.inner.bind(self._bare(problem))

        def runner(x: Tensor, bias: Tensor | None, tensors: Tensors, float_activations: bool) -> Tensor:
            staged, inner = self._split(tensors)
            transformed = Weight(problem.scheme, x, **staged).transform(x)
            y = run(transformed.contiguous(), None, inner, float_activations)
            return _finish(y, staged.get("output_rotation"), bias).to(x.dtype)

        return runner

    @staticmethod
    def _bare(problem: LinearProblem) -> LinearProblem:
        return replace(problem, scheme=replace(problem.scheme, transform=Transform()))

    @staticmethod
    def _split(tensors: Tensors) -> tuple[Tensors, Tensors]:
        return under("staged", tensors), {name: t for name, t in tensors.items() if not name.startswith("staged_")}


class ExpertLoop(MoEKernel):
    """One expert after another on linear kernels. It reads the routing on the host."""

    def __init__(self, name: str, kernels: dict[str, LinearKernel | None]) -> None:
        self.name = name
        self.kernels = {role: kernel for role, kernel in kernels.items() if kernel}

    def declines(self, problem: MoEProblem) -> str | None:
        missing = [role for role in problem.projections if role not in self.kernels]
        return f"no linear kernel takes the {missing[0]} projection" if missing else None

    def rounding(self, problem: MoEProblem) -> Rounding:
        roles = {role: part for role, part in problem.projections.items() if part.scheme.activation}
        kinds = {self.kernels[role].rounding(part) for role, part in roles.items()} or {Rounding.EXACT}
        return kinds.pop() if len(kinds) == 1 else Rounding.VENDOR

    def note(self, problem: MoEProblem) -> str:
        names = ", ".join(sorted({kernel.name for kernel in self.kernels.values()}))
        return f"slow: experts run one by one on {names}, outside any device graph"

    def pack(self, problem: MoEProblem, expert: Expert) -> Tensors:
        packed: Tensors = {}
        for role, weight in expert.projections.items():
            tensors = self.kernels[role].pack(problem.projections[role], replace(weight, bias=None))
            if weight.bias is not None:
                tensors["bias"] = weight.bias
            packed |= prefixed(role, tensors)
        return packed

    def unpack(self, problem: MoEProblem, tensors: Tensors, index: int) -> Expert:
        weights = {}
        for role, part in problem.projections.items():
            bias, own = self._select(tensors, role, index)
            weights[role] = replace(self.kernels[role].unpack(part, own), bias=bias)
        return Expert(weights.get("gate"), weights["up"], weights["down"])

    def bind(self, problem: MoEProblem) -> MoERunner:
        runners = {role: self.kernels[role].bind(part) for role, part in problem.projections.items()}

        def runner(x: Tensor, ids: Tensor, weights: Tensor, tensors: Tensors, as_float: bool) -> Tensor:
            def expert(index: int, tokens: Tensor) -> Tensor:
                def project(role: str, inputs: Tensor) -> Tensor:
                    return runners[role](inputs, *self._select(tensors, role, index), as_float)

                gate = project("gate", tokens) if "gate" in runners else None
                return project("down", problem.gating(gate, project("up", tokens)))

            return mix(x, ids.where(ids < problem.experts, -1), weights, expert).to(x.dtype)

        return runner

    @staticmethod
    def _select(tensors: Tensors, role: str, index: int) -> tuple[Tensor | None, Tensors]:
        own = {name: stack[index] for name, stack in under(role, tensors).items()}
        return own.pop("bias", None), own


def _finish(y: Tensor, rotation: Tensor | None, bias: Tensor | None) -> Tensor:
    y = kronecker(y, None, rotation)
    return y if bias is None else y + bias
