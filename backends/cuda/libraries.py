"""The vendors' 8-bit GEMMs. They share Triton's layout, and take the token counts at which the table prefers them."""

from abc import abstractmethod
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from typing import TYPE_CHECKING

import torch
from torch import Tensor
from torch.nn import functional

from mixedq.backends.cuda.forms import PANEL, ROWS, capability, form_of, has_zero_point, wide_type
from mixedq.backends.cuda.linear import Step, TritonLinear, launches
from mixedq.backends.kernel import LinearProblem, Tensors
from mixedq.schemes import Rule, Weight

if TYPE_CHECKING:
    from mixedq.backends.cuda.launches import Inputs


@cache
def missing(package: str) -> str | None:
    return None if find_spec(package) else f"{package} is not installed"


def unfit(problem: LinearProblem, multiple: int) -> str | None:
    """The rules that all vendors' GEMMs share."""
    if problem.dtype.itemsize != 2:
        return "gives only 16-bit results"
    return f"needs a multiple of {multiple} outputs" if problem.outputs % multiple else None


def aligned(vector: Tensor, dtype: torch.dtype) -> Tensor:
    """The vendors' GEMMs read 16 bytes at a time, and a shard's slice of a bias may start anywhere."""
    return vector.to(dtype, copy=vector.data_ptr() % 16 != 0).contiguous()


class _Library(TritonLinear):
    def note(self, problem: LinearProblem) -> str | None:
        rows = [tile.tokens for tile in self.tiles(problem, self.form(problem)) if tile.library]
        return f"Triton runs calls of fewer than {rows[0]} tokens" if rows else "Triton runs all calls, as tuned"

    def pack(self, problem: LinearProblem, weight: Weight) -> Tensors:
        factors = self.factors(problem, weight)
        return super().pack(problem, weight) | factors

    def factors(self, problem: LinearProblem, weight: Weight) -> Tensors:
        """The weight's scales as the library takes them."""
        assert weight.scales is not None
        first = weight.scales[:, 0].float()
        factors = torch.ones_like(first) if self.form(problem).reround else first.clone()
        return {"factors": factors if weight.row_scales is None else factors * weight.row_scales}

    def applies(self, step: Step) -> bool:
        return step.tile.library and step.form.dot != "wide"

    def product(self, step: Step, inputs: "Inputs") -> Tensor:
        if not self.applies(step):
            return super().product(step, inputs)
        problem, dtype, codes = step.problem, wide_type(step.problem, step.dtype), step.tensors["codes"]
        if step.form.bits == 4:
            w = launches().Weights.of(step.tensors, None, dtype)
            codes = launches().expand(problem.target, w, step.form, inputs.data.dtype, range(problem.outputs))
        bias = None if step.bias is None else aligned(step.bias, dtype)
        return self.call(inputs, codes.view(inputs.data.dtype).T, step.tensors, bias, dtype).to(step.dtype)

    @abstractmethod
    def call(
        self, x: "Inputs", matrix: Tensor, tensors: Tensors, bias: Tensor | None, dtype: torch.dtype
    ) -> Tensor: ...


class ScaledMM(_Library):
    """FP8 with a scale for each row, or with one for each tensor, which cuBLAS runs quicker."""

    name = "scaled_mm"

    def declines(self, problem: LinearProblem) -> str | None:
        if (form := form_of(problem)).dot != "e4m3" or form.span:
            return "takes FP8 with scales for each tensor or row, from sm89 on"
        return super().declines(problem) or unfit(problem, ROWS)

    def factors(self, problem: LinearProblem, weight: Weight) -> Tensors:
        factors, spec = super().factors(problem, weight)["factors"], problem.scheme.activation
        if spec and spec.rule is Rule.STATIC and (factors == factors[0]).all():
            return {"factor": factors[0].clone()}
        return {"factors": factors}

    def call(self, x: "Inputs", matrix: Tensor, tensors: Tensors, bias: Tensor | None, dtype: torch.dtype) -> Tensor:
        if "factor" in tensors:
            scales = tensors["input_scale"], tensors["factor"]
        else:
            scales = _per_token(x), tensors["factors"].view(1, -1)
        return torch._scaled_mm(x.data, matrix, *scales, bias=bias, out_dtype=dtype, use_fast_accum=True)


class BlockScaledMM(_Library):
    """FP8 in blocks of 128 by 128 weights. Where each row has scales of its own, Triton runs all calls."""

    name = "scaled_mm_blocks"

    def declines(self, problem: LinearProblem) -> str | None:
        if (form := form_of(problem)).dot != "e4m3" or not form.span or capability(problem.target) != 90:
            return "takes FP8 in groups of 128, on sm90"
        if torch.version.cuda and tuple(map(int, torch.version.cuda.split("."))) < (12, 9):
            return "needs CUDA 12.9"
        return super().declines(problem) or unfit(problem, PANEL)

    def factors(self, problem: LinearProblem, weight: Weight) -> Tensors:
        assert weight.scales is not None
        blocks = weight.scales.float().unflatten(0, (-1, PANEL))
        if weight.row_scales is not None or (blocks != blocks[:, :1]).any():
            return {}
        return {"factors": functional.pad(blocks[:, 0], (0, -blocks.shape[2] % 4)).contiguous()}

    def applies(self, step: Step) -> bool:
        return super().applies(step) and "factors" in step.tensors

    def scale_layout(self, step: Step) -> str:
        return "columns" if self.applies(step) else "rows"

    def product(self, step: Step, inputs: "Inputs") -> Tensor:
        if self.applies(step) and len(inputs.data) % 4:  # codes from elsewhere, whose rows nobody has padded
            step = step._replace(tile=step.tile._replace(library=False))
        return super().product(step, inputs)

    def call(self, x: "Inputs", matrix: Tensor, tensors: Tensors, bias: Tensor | None, dtype: torch.dtype) -> Tensor:
        assert x.scales is not None
        kinds = functional.ScalingType
        y = functional.scaled_mm(
            x.data, matrix, x.scales.T.contiguous().T, kinds.BlockWise1x128, tensors["factors"].T,
            kinds.BlockWise128x128, output_dtype=dtype,
        )  # fmt: skip
        return y if bias is None else y.add_(bias)


class CutlassInt8(_Library):
    """vLLM's CUTLASS kernels. torch has no INT8 GEMM that applies scales."""

    name, package = "cutlass", "vllm"

    def declines(self, problem: LinearProblem) -> str | None:
        if (form := form_of(problem)).dot != "int8" or form.bits != 8 or form.span or capability(problem.target) > 90:
            return "takes INT8 with scales for each row, up to sm90"
        return super().declines(problem) or unfit(problem, ROWS) or missing(self.package)

    def call(self, x: "Inputs", matrix: Tensor, tensors: Tensors, bias: Tensor | None, dtype: torch.dtype) -> Tensor:
        operators, scales = import_module("vllm._custom_ops"), (_per_token(x), tensors["factors"].view(1, -1))
        if x.zeros is None:
            return operators.cutlass_scaled_mm(x.data, matrix, *scales, dtype, bias)
        return operators.cutlass_scaled_mm_azp(x.data, matrix, *scales, dtype, tensors["sums"], x.zeros.int(), bias)


class SGLangInt8(CutlassInt8):
    name, package = "sgl_cutlass", "sgl_kernel"

    def declines(self, problem: LinearProblem) -> str | None:
        if (spec := problem.scheme.activation) and has_zero_point(spec):
            return "takes no zero points"
        return super().declines(problem)

    def call(self, x: "Inputs", matrix: Tensor, tensors: Tensors, bias: Tensor | None, dtype: torch.dtype) -> Tensor:
        return import_module(self.package).int8_scaled_mm(
            x.data, matrix, _per_token(x), tensors["factors"], dtype, bias
        )


def _per_token(x: "Inputs") -> Tensor:
    assert x.scales is not None
    return aligned(x.scales.expand(len(x.data), 1), torch.float32)
