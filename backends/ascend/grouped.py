"""One matrix of every expert, stacked for the grouped matmul, which takes rows sorted by expert."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from mixedq.backends.ascend.expand import Expand, chunks, compress, expanded, side_by_side
from mixedq.backends.ascend.inputs import Codes
from mixedq.backends.ascend.layouts import (
    fills_tiles,
    from_64_bits,
    full_scales,
    group_size,
    group_tensors,
    half,
    not_per_channel,
    npu,
    to_19_bits,
    to_nd,
    to_nz,
    transposed_codes,
    unpacked,
)
from mixedq.backends.kernel import LinearProblem, Tensors
from mixedq.schemes import INT4, INT8, Number, Rule, Weight
from mixedq.schemes.weight import as_bytes

Rounded = tuple[Tensor, Tensor]  # codes and their scales

_WIDEST_FUSED = 10240
_LONGEST_INT4 = 18432


@dataclass
class Groups:
    """How many of the sorted rows each expert has, as counts or as running totals."""

    sizes: Tensor
    rows: int
    cumulative: bool = False

    @cached_property
    def totals(self) -> Tensor:
        return self.sizes if self.cumulative else self.sizes.cumsum(0)

    @cached_property
    def counts(self) -> Tensor:
        return self.sizes.diff(prepend=self.sizes.new_zeros(1)) if self.cumulative else self.sizes

    @cached_property
    def owners(self) -> Tensor:
        """Each row's expert. Rows that an engine added as padding go to the last one."""
        rows = torch.arange(self.rows, device=self.sizes.device)
        return torch.searchsorted(self.totals, rows, right=True).clamp_max(len(self.sizes) - 1)

    @property
    def arguments(self) -> dict[str, Any]:
        """A list of one count is refused, but is also a running total."""
        return {"group_list": self.sizes, "group_list_type": int(not self.cumulative and len(self.sizes) > 1)}

    def matmul(self, x: Tensor, weight: Tensor, dtype: torch.dtype, **operands: Tensor | int | None) -> Tensor:
        lists = {name: [value] if isinstance(value, Tensor) else value for name, value in operands.items()}
        return npu.npu_grouped_matmul(
            [x], [weight], **lists, **self.arguments, split_item=2, group_type=0, output_dtype=dtype
        )[0]

    def swiglu(self, x: Tensor, scales: Tensor, weight: Tensor, weight_scales: Tensor, **options: Any) -> Rounded:
        """The gate and up projections, SwiGLU and the rounding of its result, in one operator."""
        # The meta function of torch_npu 2.10 refuses the schema's own defaults for these two.
        options = {"dequant_dtype": torch.float32, "quant_dtype": torch.int8} | options
        return npu.npu_grouped_matmul_swiglu_quant_v2(x, [weight], [weight_scales], scales, **self.arguments, **options)


class Matrix(ABC):
    """A way to hold and multiply the stack. The problem is that of one expert's matrix."""

    quantizes = False
    codes: Codes | None = None  # what the input is rounded to beforehand

    def __init__(self, problem: LinearProblem) -> None:
        self.problem, self.dtype, self.spec = problem, half(problem), problem.scheme.weight

    @abstractmethod
    def declines(self) -> str | None: ...

    def note(self) -> str | None:
        return None

    @abstractmethod
    def pack(self, weight: Weight) -> Tensors: ...

    def finish(self, stacks: Tensors) -> Tensors:
        """The stacks that change their form once all experts are in."""
        return {}

    def plain(self, stacks: Tensors) -> Tensors:
        """The stacks in the form that `unpack` and `multiply` read, if a subclass holds them in another."""
        return stacks

    @abstractmethod
    def unpack(self, own: Tensors) -> Tensors:
        """One expert's codes, and any scales and zero points of groups, from its rows of the plain stacks."""

    @abstractmethod
    def multiply(self, x: Tensor, groups: Groups, stacks: Tensors) -> Tensor:
        """The product with activations that stay float."""

    def multiply_codes(self, x: Tensor, scales: Tensor | None, groups: Groups, stacks: Tensors) -> Tensor:
        """The product as the scheme has it, with an input in the form of `codes`."""
        return self.multiply(x, groups, stacks)

    def fuses_swiglu(self, codes: Codes) -> bool:
        """Whether `swiglu` gives these codes."""
        return False

    def swiglu(self, x: Tensor, scales: Tensor, groups: Groups, stacks: Tensors) -> Rounded:
        """The gate and up projections and SwiGLU, rounded for the down projection."""
        raise NotImplementedError


class FloatMatrix(Matrix):
    def declines(self) -> str | None:
        return None if self.spec is None else "takes only float weights"

    def pack(self, weight: Weight) -> Tensors:
        return {"codes": weight.codes.to(self.dtype)}

    def unpack(self, own: Tensors) -> Tensors:
        return {"codes": own["codes"].to(self.problem.dtype)}

    def multiply(self, x: Tensor, groups: Groups, stacks: Tensors) -> Tensor:
        return groups.matmul(x, stacks["codes"].mT, self.dtype)


class ExpandedMatrix(Matrix):
    """Some outputs of all experts are expanded at a time, so that no routing is read on the host."""

    def declines(self) -> str | None:
        return "takes only quantized weights" if self.spec is None else None

    def note(self) -> str | None:
        return Expand().note(self.problem)

    def pack(self, weight: Weight) -> Tensors:
        return {name: t for name, t in compress(weight).items() if name in ("codes", "scales", "zeros", "row_scales")}

    def unpack(self, own: Tensors) -> Tensors:
        return Weight.expand(self.problem.scheme, self.problem.inputs, own).tensors

    def multiply(self, x: Tensor, groups: Groups, stacks: Tensors) -> Tensor:
        experts: Tensor | slice = slice(None)
        stacks = self.plain(stacks)
        if len(x) <= len(groups.sizes):  # in decoding, expand only the expert of each row
            experts, groups = groups.owners, Groups(torch.arange(1, len(x) + 1, device=x.device), len(x), True)
        parts = [
            groups.matmul(x, expanded(self.problem, stacks, (experts, rows), self.dtype).mT, self.dtype)
            for rows in chunks(self.problem.outputs, len(groups.sizes) * self.problem.inputs)
        ]
        return side_by_side(parts)


class WeightOnlyMatrix(Matrix):
    def declines(self) -> str | None:
        problem, spec, group = self.problem, self.spec, group_size(self.problem)
        if problem.target.arch == "310p":
            return f"{problem.target} has no weight-only grouped matmul"
        if spec is None or spec.number not in (INT8, INT4) or spec.scale.itemsize == 1:
            return f"does not take {spec or 'float weights'}"
        if group and (spec.number == INT8 or problem.inputs % group):
            return "takes groups only for int4, and only whole ones"
        return "takes int4 outputs in multiples of 8" if spec.number == INT4 and problem.outputs % 8 else None

    def pack(self, weight: Weight) -> Tensors:
        scales = full_scales(weight).to(self.dtype)
        offsets = torch.zeros_like(scales) if weight.zeros is None else -weight.zeros.T.to(self.dtype)
        tensors = {"codes": transposed_codes(weight), "scales": scales, "offsets": offsets}
        return tensors if weight.row_scales is None else tensors | {"row_scales": weight.row_scales}

    def unpack(self, own: Tensors) -> Tensors:
        scales = group_tensors(self.problem.scheme, own["scales"], own["offsets"], own.get("row_scales"))
        return {"codes": unpacked(own["codes"]).T} | scales

    def multiply(self, x: Tensor, groups: Groups, stacks: Tensors) -> Tensor:
        stacks = self.plain(stacks)
        scales, offsets = (stacks[name].to(self.dtype).squeeze(1) for name in ("scales", "offsets"))
        return groups.matmul(x, stacks["codes"], self.dtype, antiquant_scale=scales, antiquant_offset=offsets)


class IntegerMatrix(WeightOnlyMatrix):
    """W8A8, W4A8 and W4A4, with a scale for each row."""

    quantizes = True

    def __init__(self, problem: LinearProblem) -> None:
        super().__init__(problem)
        activation = problem.scheme.activation
        self.numbers = self.spec and self.spec.number, activation and activation.number
        self.takes_int8 = self.numbers[1] == INT8
        self.codes = Codes.INT8 if self.takes_int8 else Codes.INT4
        self.is_tiled = fills_tiles(problem.inputs, problem.outputs // (2 if self.numbers[0] == INT4 else 1))
        # The fused operator has no meta function for groups, and takes no tiled int8 on an A5.
        fits = self.is_tiled and problem.outputs <= _WIDEST_FUSED and not group_size(problem)
        self._fuses = fits and self.takes_int8 and problem.target.arch != "a5"

    def declines(self) -> str | None:
        problem, activation = self.problem, self.problem.scheme.activation
        if reason := super().declines():
            return reason
        assert self.spec is not None
        if activation is None or self.numbers not in ((INT8, INT8), (INT4, INT8), (INT4, INT4)):
            return "takes W8A8, W4A8 and W4A4"
        if activation.rule is not Rule.AMAX or 0 < activation.group < problem.inputs:
            return "takes one dynamic scale for each token"
        if self.spec.zero or self.spec.two_level:
            return "takes no zero points or second scales"
        if self.spec.number == INT4 and (problem.target.arch == "a5" or problem.inputs > _LONGEST_INT4):
            return f"takes int4 weights on A2 and A3, with at most {_LONGEST_INT4} inputs"
        if not self.takes_int8 and (group_size(problem) or not self.is_tiled):
            return "takes W4A4 without groups, with inputs in multiples of 16 and outputs in multiples of 64"
        return None

    def pack(self, weight: Weight) -> Tensors:
        scales, tensors = full_scales(weight), {"codes": transposed_codes(weight)}
        if self.numbers[0] == INT8:
            return tensors | {"scales": scales[0], "rounded": scales[0].bfloat16()}
        scales = to_19_bits(scales)
        bits = scales.view(torch.int32).long() & 0xFFFFFFFF
        if not self.takes_int8:
            return tensors | {"scales": bits[0]}
        # The chip multiplies by x - 8, in two halves of four bits. This term puts the 8 back.
        sums = weight.codes.unflatten(1, (len(scales), -1)).sum(-1, dtype=torch.int32)
        return tensors | {"scales": bits, "assist": 8 * (sums.T * scales).sum(0)}

    def finish(self, stacks: Tensors) -> Tensors:
        return {"codes": to_nz(stacks["codes"].view(torch.int8))}

    def _as_operand(self, data: Tensor) -> Tensor:
        """Int4 is tiled and held as bytes, the type in which torch_npu can copy it, and passed as int32."""
        return data.view(torch.int32) if self.numbers[0] == INT4 else data

    def plain(self, stacks: Tensors) -> Tensors:
        scales = from_64_bits(stacks["scales"].view(len(stacks["scales"]), -1, self.problem.outputs))
        return {
            "codes": self._as_operand(to_nd(stacks["codes"])),
            "scales": scales,
            "offsets": torch.zeros_like(scales),
        }

    def multiply_codes(self, x: Tensor, scales: Tensor | None, groups: Groups, stacks: Tensors) -> Tensor:
        rounded = self.numbers[0] == INT8 and self.dtype == torch.bfloat16  # the scale's type sets the output's
        if "assist" in stacks:  # this form reads any list as counts
            groups = Groups(groups.counts, groups.rows)
        operands = {"scale": stacks["rounded" if rounded else "scales"], "bias": stacks.get("assist")}
        return groups.matmul(x, self._as_operand(stacks["codes"]), self.dtype, per_token_scale=scales, **operands)

    def fuses_swiglu(self, codes: Codes) -> bool:
        return codes is Codes.INT8

    def swiglu(self, x: Tensor, scales: Tensor, groups: Groups, stacks: Tensors) -> Rounded:
        if not self._fuses:
            y = self.multiply_codes(x, scales, groups, stacks)
            return npu.npu_dequant_swiglu_quant(y, activate_left=True, quant_mode=1)
        codes, assist = self._as_operand(stacks["codes"]), [stacks["assist"]] if "assist" in stacks else None
        return groups.swiglu(x, scales, codes, stacks["scales"].squeeze(1), weight_assist_matrix=assist)


class NativeMatrix(ExpandedMatrix):
    """A form that an operator multiplies as it is. It is expanded only for activations that must stay float."""

    quantizes = True

    def note(self) -> str | None:
        return None

    def not_per_token(self, number: Number) -> str | None:
        activation = self.problem.scheme.activation
        if not (self.spec and activation) or (self.spec.number, activation.number) != (number, number):
            return f"takes {number} weights and activations"
        return not_per_channel(self.problem) if activation.rule is Rule.AMAX else "takes a dynamic scale for each token"

    def pack(self, weight: Weight) -> Tensors:
        return {"codes": as_bytes(weight.codes), "scales": full_scales(weight)[0]}


class RoundingMatrix(NativeMatrix):
    """W8A8 on a 310P, whose one quantized grouped matmul rounds its input itself."""

    def declines(self) -> str | None:
        return "takes inputs in multiples of 16" if self.problem.inputs % 16 else self.not_per_token(INT8)

    def finish(self, stacks: Tensors) -> Tensors:
        return {"codes": to_nz(stacks["codes"])}

    def plain(self, stacks: Tensors) -> Tensors:
        return {"codes": to_nd(stacks["codes"]), "scales": stacks["scales"][..., None]}

    def multiply_codes(self, x: Tensor, scales: Tensor | None, groups: Groups, stacks: Tensors) -> Tensor:
        return npu.npu_quant_grouped_matmul_dequant(x, stacks["codes"], stacks["scales"], groups.totals)
