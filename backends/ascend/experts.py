"""Experts on the routing, grouped-matmul and SwiGLU operators. Nothing is read on the host."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import islice

from torch import Tensor

from mixedq.backends.ascend.grouped import Groups, Matrix
from mixedq.backends.ascend.inputs import Codes, transform, unfused_transform
from mixedq.backends.ascend.layouts import CHIPS, LONGEST_AXIS, MX_PAIR, half, kept_tensors, npu
from mixedq.backends.kernel import LinearProblem, MoEKernel, MoEProblem, Rounding, Tensors, prefixed, under
from mixedq.schemes import Expert, Gating, Weight
from mixedq.schemes.weight import restored

_MOST_EXPERTS = 1024
_ROUTING_MODES = {None: -1, Codes.INT8: 1, Codes.MXFP8: 3}  # what the routing operator can round to
_ROLES = {"w13": ("gate", "up"), "w1": ("gate",), "w3": ("up",), "w2": ("down",)}


class GroupedExperts(MoEKernel):
    """Each matrix is held in the first way that takes it, and at least one must be held in the very first."""

    def __init__(self, name: str, *ways: type[Matrix]) -> None:
        self.name, self.ways = name, ways

    def declines(self, problem: MoEProblem) -> str | None:
        if problem.target.arch not in CHIPS:
            return f"the operators are not documented for {problem.target}"
        if problem.experts > _MOST_EXPERTS:
            return f"takes at most {_MOST_EXPERTS} experts on a rank"
        parts = _parts(problem).values()
        for part in parts:
            if max(part.outputs, part.inputs) > LONGEST_AXIS:
                return f"takes at most {LONGEST_AXIS} inputs and outputs"
            if part.outputs % 16 and problem.target.arch == "310p":
                return f"takes outputs in multiples of 16 on {problem.target}"
            if unfused_transform(part) or all(way(part).declines() for way in self.ways):
                return unfused_transform(part) or self.ways[0](part).declines()
        reasons = [self.ways[0](part).declines() for part in parts]
        return reasons[0] if all(reasons) else None

    def rounding(self, problem: MoEProblem) -> Rounding:
        return Rounding.VENDOR if self.ways[0].quantizes else Rounding.NONE

    def note(self, problem: MoEProblem) -> str | None:
        matrices = self.matrices(problem)
        if note := next(filter(None, (matrix.note() for matrix in matrices.values())), None):
            return note
        floats = [_ROLES[name] for name, m in matrices.items() if m.problem.scheme.activation and not m.quantizes]
        if floats and self.ways[0].quantizes:
            return f"activations stay float in {' and '.join(role for roles in floats for role in roles)}"
        return None

    def matrices(self, problem: MoEProblem) -> dict[str, Matrix]:
        candidates = {name: [way(part) for way in self.ways] for name, part in _parts(problem).items()}
        return {name: next(matrix for matrix in ways if not matrix.declines()) for name, ways in candidates.items()}

    def pack(self, problem: MoEProblem, expert: Expert) -> Tensors:
        tensors: Tensors = {}
        for name, matrix in self.matrices(problem).items():
            weight = Weight.stack([expert.projections[role] for role in _ROLES[name]])
            tensors |= prefixed(name, matrix.pack(weight))
            tensors |= {} if weight.bias is None else {f"bias_{name}": weight.bias}
        for role, weight in expert.projections.items():
            tensors |= prefixed(role, kept_tensors(replace(weight, bias=None)))
        return tensors

    def finish(self, problem: MoEProblem, stacks: Tensors) -> Tensors:
        for name, matrix in self.matrices(problem).items():
            stacks = stacks | prefixed(name, matrix.finish(under(name, stacks)))
        return stacks

    def unpack(self, problem: MoEProblem, tensors: Tensors, index: int) -> Expert:
        return next(islice(self.unpack_all(problem, tensors), index, None))

    def unpack_all(self, problem: MoEProblem, tensors: Tensors) -> Iterator[Expert]:
        matrices = self.matrices(problem)
        plain = {name: matrix.plain(under(name, tensors)) for name, matrix in matrices.items()}
        for index in range(problem.experts):
            weights = {}
            for name, matrix in matrices.items():
                whole = matrix.unpack({key: stack[index] for key, stack in plain[name].items()})
                whole |= {"bias": tensors[f"bias_{name}"][index]} if problem.bias else {}
                for position, role in enumerate(roles := _ROLES[name]):
                    own = {key: tensor.chunk(len(roles))[position] for key, tensor in whole.items()}
                    kept = {key: stack[index] for key, stack in under(role, tensors).items()}
                    weights[role] = Weight(matrix.problem.scheme, **restored(matrix.problem.scheme, own | kept))
            yield Expert(weights.get("gate"), weights["up"], weights["down"])

    def bind(self, problem: MoEProblem) -> "ExpertsRunner":
        return ExpertsRunner(problem, self.matrices(problem))


class ExpertsRunner:
    """Call it on routed tokens, or `dispatched` on rows that an engine has sorted by expert."""

    def __init__(self, problem: MoEProblem, matrices: dict[str, Matrix]) -> None:
        self.problem, self.matrices, self.dtype = problem, matrices, half(problem)
        self.is_310p = problem.target.arch == "310p"
        first, down = matrices.get("w13"), matrices["w2"]
        is_aligned = not self.is_310p or problem.width % 32 == 0
        self._is_swiglu = first is not None and problem.gating == Gating() and is_aligned
        is_direct = self._is_swiglu and not problem.bias and not any(_steps(down))
        self._fuses = bool(is_direct and first and down.codes and first.fuses_swiglu(down.codes))
        codes = first.codes if first else None
        is_padded = codes is Codes.MXFP8 and problem.hidden % MX_PAIR
        self._routed_codes = codes if codes in _ROUTING_MODES and not is_padded else None
        # what a dispatcher may round the rows to, which halves its traffic
        self.dispatched_codes = None if problem.scheme.up.transform.hadamard else self._routed_codes

    def __call__(self, x: Tensor, ids: Tensor, weights: Tensor, tensors: Tensors, float_activations: bool) -> Tensor:
        experts, codes = self.problem.experts, None if float_activations else self._routed_codes
        # The pages want every row in some expert's group, so a choice of none becomes one of weight zero.
        valid = ids.clamp(0, experts - 1)
        weights, ids = weights.where(valid == ids, 0).to(self.dtype), valid.int()
        tokens = transform(x, None, self.problem.scheme.up.transform.hadamard if codes else 0, self.dtype)
        rows, places, sizes, scales = npu.npu_moe_init_routing_v2(
            tokens, ids, active_num=ids.numel(), expert_num=experts, expert_tokens_num_type=1,
            expert_tokens_num_flag=True, active_expert_range=[0, experts], quant_mode=_ROUTING_MODES[codes],
        )  # fmt: skip
        groups = Groups(sizes.long(), len(rows), cumulative=self.is_310p)
        y = self.dispatched(rows, scales if codes else None, groups, tensors, float_activations)
        if self.is_310p:
            return (y[places].unflatten(0, ids.shape).float() * weights[..., None]).sum(1).to(x.dtype)
        return npu.npu_moe_finalize_routing(y, None, None, None, weights, places, ids, 2).to(x.dtype)

    def dispatched(
        self, rows: Tensor, scales: Tensor | None, groups: Groups, tensors: Tensors, float_activations: bool = False
    ) -> Tensor:
        """Each row through its expert, with no routing weight. With `scales`, the rows are already codes."""

        def prepare(name: str, x: Tensor) -> tuple[Tensor, Tensor | None]:
            matrix = self.matrices[name]
            smooth = tensors.get(f"{_ROLES[name][0]}_smooth")
            x = transform(x, None if smooth is None else smooth[groups.owners], _steps(matrix)[1], self.dtype)
            return matrix.codes.quantize(x) if matrix.codes and not float_activations else (x, None)

        def project(name: str, x: Tensor, scales: Tensor | None = None) -> Tensor:
            matrix, stacks = self.matrices[name], under(name, tensors)
            x, scales = prepare(name, x) if scales is None else (x, scales)
            if float_activations:
                y = matrix.multiply(x, groups, stacks)
            else:
                y = matrix.multiply_codes(x, scales, groups, stacks)
            return y.add_(tensors[f"bias_{name}"][groups.owners]) if self.problem.bias else y

        first = self.matrices.get("w13")
        if first and self._fuses and not float_activations:
            rows, scales = prepare("w13", rows) if scales is None else (rows, scales)
            assert scales is not None
            return project("w2", *first.swiglu(rows, scales, groups, under("w13", tensors)))
        if first is None:
            gate, up = project("w1", rows) if "w1" in self.matrices else None, project("w3", rows)
        elif self._is_swiglu:
            return project("w2", npu.npu_swiglu(project("w13", rows, scales)))
        else:
            gate, up = project("w13", rows, scales).chunk(2, -1)
        return project("w2", self.problem.gating(None if gate is None else gate.float(), up.float()))


def _parts(problem: MoEProblem) -> dict[str, LinearProblem]:
    """Gate and up are one matrix if they treat their input alike."""
    roles, scheme = problem.projections, problem.scheme
    if scheme.gate == scheme.up and not scheme.up.transform.smooth:
        return {"w13": replace(roles["up"], outputs=2 * problem.width), "w2": roles["down"]}
    return {name: roles[own[0]] for name, own in _ROLES.items() if len(own) == 1 and own[0] in roles}


def _steps(matrix: Matrix) -> tuple[bool, int]:
    """Whether the matrix's input is smoothed, and the block in which it is rotated."""
    steps = matrix.problem.scheme.transform
    return steps.smooth, steps.hadamard
