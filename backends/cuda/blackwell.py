"""NVFP4, MXFP4 and MXFP8 on the tensor cores that apply block scales themselves."""

from dataclasses import replace
from importlib import import_module
from typing import TYPE_CHECKING

import torch
from torch import Tensor
from torch.nn import functional

from mixedq.backends.cuda.forms import Form, capability, form_of, wide_type
from mixedq.backends.cuda.libraries import aligned, missing, unfit
from mixedq.backends.cuda.linear import Step, TritonLinear
from mixedq.backends.kernel import LinearProblem, Tensors
from mixedq.schemes import E2M1, E4M3, Rule, Weight

if TYPE_CHECKING:
    from mixedq.backends.cuda.launches import Inputs

_KINDS = {
    (E2M1, 16, torch.float8_e4m3fn, Rule.TWO_LEVEL): "NVFP4",
    **{
        (number, 32, torch.float8_e8m0fnu, rule): kind
        for number, kind in ((E2M1, "MXFP4"), (E4M3, "MXFP8"))
        for rule in (Rule.POWER_UP, Rule.POWER_DOWN)
    },
}


def _kind(problem: LinearProblem) -> str | None:
    weight, activation = problem.scheme.weight, problem.scheme.activation
    if not (weight and activation) or weight.zero or weight.reround or activation.zero_point:
        return None
    alike = (weight.number, weight.group) == (activation.number, activation.group)
    return _KINDS.get((weight.number, weight.group, weight.scale, activation.rule)) if alike else None


class Microscaled(TritonLinear):
    """torch's GEMMs. Triton quantizes for them, and runs the same layout on float activations."""

    name = "scaled_mm_mx"
    kinds: tuple[str, ...] = ("NVFP4", "MXFP4", "MXFP8")
    package = "torch"

    def declines(self, problem: LinearProblem) -> str | None:
        if _kind(problem) not in self.kinds or capability(problem.target) < 100:
            return f"takes {', '.join(self.kinds)}, from sm100 on"
        if _kind(problem) == "MXFP4" and capability(problem.target) >= 110:
            return "takes MXFP4 only on sm100 and sm103"
        return super().declines(problem) or unfit(problem, 32) or missing(self.package)

    def form(self, problem: LinearProblem) -> Form:
        form = form_of(problem)
        return replace(form, dot=form.number, run=0, swizzled=True)

    def takes_codes(self, problem: LinearProblem) -> bool:
        return False

    def pack(self, problem: LinearProblem, weight: Weight) -> Tensors:
        """The GEMM takes one factor. Fused shards that differ in theirs keep the rest for a pass after it."""
        tensors = super().pack(problem, weight)
        if weight.row_scales is not None:
            assert weight.scales is not None and weight.input_scale is not None
            level = weight.row_scales.min()
            if level <= 0 or (weight.scales.view(torch.int8) < 0).any():
                raise ValueError("the tensor cores take only positive scales")
            tensors |= {"level": level.reshape(1), "alpha": (level * weight.input_scale).reshape(1)}
            if (weight.row_scales != level).any():
                tensors["ratios"] = weight.row_scales / level
        return tensors

    def scale_layout(self, step: Step) -> str:
        return "rows" if step.form.dot == "wide" else "swizzled"

    def product(self, step: Step, inputs: "Inputs") -> Tensor:
        if step.form.dot == "wide":
            return super().product(step, inputs)
        assert inputs.scales is not None
        tensors, is_mxfp4 = step.tensors, _kind(step.problem) == "MXFP4"  # that one gives bfloat16, and no bias
        dtype = torch.bfloat16 if is_mxfp4 else wide_type(step.problem, step.dtype)
        scale_type = torch.float8_e4m3fn if "alpha" in tensors else torch.float8_e8m0fnu
        scales = inputs.scales.view(scale_type), tensors["scales"].view(scale_type)
        bias = None if step.bias is None else aligned(step.bias, dtype)
        early = self.package == "torch" and "ratios" not in tensors and not is_mxfp4
        y = self.call(
            inputs.data, tensors["codes"].view(inputs.data.dtype), scales, tensors, bias if early else None, dtype
        )
        if "ratios" in tensors:
            y.mul_(tensors["ratios"])
        return (y if early or bias is None else y.add_(bias)).to(step.dtype)

    def call(
        self, x: Tensor, codes: Tensor, scales: tuple[Tensor, Tensor], tensors: Tensors, bias: Tensor | None,
        dtype: torch.dtype,
    ) -> Tensor:  # fmt: skip
        kinds, orders = functional.ScalingType, functional.SwizzleType
        if x.dtype == torch.uint8:
            x, codes = x.view(torch.float4_e2m1fn_x2), codes.view(torch.float4_e2m1fn_x2)
        left, right, recipe, order = [scales[0]], [scales[1]], [kinds.BlockWise1x32], [orders.SWIZZLE_32_4_4]
        if "alpha" in tensors:
            left, right = [*left, tensors["input_scale"].view(1)], [*right, tensors["level"]]
            recipe, order = [kinds.BlockWise1x16, kinds.TensorWise], [*order, orders.NO_SWIZZLE]
        return functional.scaled_mm(x, codes.T, left, recipe, right, recipe, order, order, bias, dtype)


class CutlassFP4(Microscaled):
    name, kinds, package = "cutlass_fp4", ("NVFP4",), "vllm"

    def call(
        self, x: Tensor, codes: Tensor, scales: tuple[Tensor, Tensor], tensors: Tensors, bias: Tensor | None,
        dtype: torch.dtype,
    ) -> Tensor:  # fmt: skip
        return import_module("vllm._custom_ops").cutlass_scaled_fp4_mm(x, codes, *scales, tensors["alpha"], dtype)


class TensorRTFP4(Microscaled):
    name, kinds, package = "trtllm_fp4", ("NVFP4",), "tensorrt_llm"

    def call(
        self, x: Tensor, codes: Tensor, scales: tuple[Tensor, Tensor], tensors: Tensors, bias: Tensor | None,
        dtype: torch.dtype,
    ) -> Tensor:  # fmt: skip
        import_module(self.package)  # which registers its operators
        flat = (table.view(torch.uint8).view(-1) for table in scales)
        return torch.ops.trtllm.nvfp4_gemm(x, codes, *flat, tensors["alpha"], dtype)
