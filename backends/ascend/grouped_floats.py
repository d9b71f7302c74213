"""Experts' matrices in the FP8 and FP4 types, which only an A5 multiplies."""

from functools import cached_property

import torch
from torch import Tensor

from mixedq.backends.ascend.blocks import Microscaling, block_scales, not_in_blocks, not_microscaled, row_scales
from mixedq.backends.ascend.expand import look_up
from mixedq.backends.ascend.grouped import Groups, NativeMatrix, Rounded
from mixedq.backends.ascend.inputs import Codes
from mixedq.backends.ascend.layouts import E8M0, FP4, FP8, FP8_BLOCK, MX_BLOCK, MX_PAIR, NZ, npu, to_nd, to_nz
from mixedq.backends.kernel import Tensors
from mixedq.schemes import E2M1, E4M3, Weight, WeightSpec, pack_nibbles, unpack_bits
from mixedq.schemes.weight import as_bytes

_MX_MODE = 2  # of the fused operator, for its inputs and for its output


class Fp8Matrix(NativeMatrix):
    """A scale for each token and each output."""

    codes = Codes.FP8

    def declines(self) -> str | None:
        return self.not_per_token(E4M3)

    def pack(self, weight: Weight) -> Tensors:
        tensors = super().pack(weight)
        return tensors | {"codes": tensors["codes"].T}

    def plain(self, stacks: Tensors) -> Tensors:
        return {"codes": stacks["codes"].mT, "scales": stacks["scales"][..., None]}

    def multiply_codes(self, x: Tensor, scales: Tensor | None, groups: Groups, stacks: Tensors) -> Tensor:
        return groups.matmul(x, stacks["codes"].view(FP8), self.dtype, scale=stacks["scales"], per_token_scale=scales)

    def fuses_swiglu(self, codes: Codes) -> bool:
        return codes is self.codes

    def swiglu(self, x: Tensor, scales: Tensor, groups: Groups, stacks: Tensors) -> Rounded:
        return groups.swiglu(x, scales, stacks["codes"].view(FP8), stacks["scales"], quant_dtype=FP8)


class BlockMatrix(NativeMatrix):
    """FP8 in blocks of 128 by 128."""

    codes = Codes.FP8_BLOCKS

    def declines(self) -> str | None:
        is_ragged = self.problem.outputs % FP8_BLOCK or self.problem.inputs % FP8_BLOCK  # gate and up would share one
        return not_in_blocks(self.problem) or ("takes only whole blocks" if is_ragged else None)

    def pack(self, weight: Weight) -> Tensors:
        return {"codes": as_bytes(weight.codes), "scales": block_scales(weight)}

    def plain(self, stacks: Tensors) -> Tensors:
        return stacks | {"scales": row_scales(stacks["scales"], self.problem.outputs)}

    def multiply_codes(self, x: Tensor, scales: Tensor | None, groups: Groups, stacks: Tensors) -> Tensor:
        codes = stacks["codes"].view(FP8).mT
        return groups.matmul(x, codes, self.dtype, scale=stacks["scales"].mT, per_token_scale=scales)


class MicroscaledMatrix(NativeMatrix):
    """MXFP8, MXFP4, and MXFP4 weights with MXFP8 activations."""

    @cached_property
    def mx(self) -> Microscaling:
        return Microscaling(self.problem)

    @property
    def codes(self) -> Codes:  # type: ignore[override]
        return self.mx.codes

    def declines(self) -> str | None:
        if reason := not_microscaled(self.problem):
            return reason
        is_ragged = self.mx.is_mixed and self.problem.outputs % MX_PAIR
        return f"takes FP4 by FP8 with outputs in multiples of {MX_PAIR}" if is_ragged else None

    def note(self) -> str:
        return self.mx.note

    def pack(self, weight: Weight) -> Tensors:
        return self.mx.pack(weight)

    def finish(self, stacks: Tensors) -> Tensors:
        codes = self.mx.finish(stacks["codes"])
        return {"codes": codes if self.mx.weight_dtype else to_nz(codes)}

    def plain(self, stacks: Tensors) -> Tensors:
        codes = as_bytes(to_nd(stacks["codes"]))
        codes = codes if self.mx.weight_dtype else codes[..., : self.problem.inputs]
        return {"codes": codes, "scales": self.mx.unpack_scales(stacks["scales"])}

    def multiply_codes(self, x: Tensor, scales: Tensor | None, groups: Groups, stacks: Tensors) -> Tensor:
        assert scales is not None
        mx, exponents = self.mx, stacks["scales"].transpose(1, 2)
        given = {"antiquant_scale": exponents} if mx.is_mixed else {"scale": exponents, "scale_dtype": E8M0}
        return groups.matmul(
            x, stacks["codes"].mT, self.dtype, per_token_scale=_in_pairs(scales), per_token_scale_dtype=E8M0,
            x_dtype=mx.x_dtype, weight_dtype=mx.weight_dtype, **given,
        )  # fmt: skip

    def fuses_swiglu(self, codes: Codes) -> bool:
        return codes is self.codes and self.problem.outputs % (2 * MX_PAIR) == 0

    def swiglu(self, x: Tensor, scales: Tensor, groups: Groups, stacks: Tensors) -> Rounded:
        return groups.swiglu(
            x, _in_pairs(scales), stacks["codes"].mT, stacks["scales"].transpose(1, 2), dequant_mode=_MX_MODE,
            quant_mode=_MX_MODE, quant_dtype=FP4 if self.codes is Codes.MXFP4 else FP8, x_dtype=self.mx.x_dtype,
            weight_dtype=self.mx.weight_dtype, weight_scale_dtype=E8M0, x_scale_dtype=E8M0,
        )  # fmt: skip


class Fp4Matrix(NativeMatrix):
    """MXFP4 weights by 16-bit activations. The operator takes eight codes in each float32, along the outputs."""

    quantizes = False

    def declines(self) -> str | None:
        if self.spec != WeightSpec(E2M1, MX_BLOCK, torch.float8_e8m0fnu):
            return "takes MXFP4 weights"
        is_ragged = self.problem.outputs % MX_PAIR or self.problem.inputs % MX_PAIR
        return f"takes inputs and outputs in multiples of {MX_PAIR}" if is_ragged else None

    def pack(self, weight: Weight) -> Tensors:
        return {"codes": pack_nibbles(weight.codes.T), "scales": as_bytes(weight.tensors["scales"]).T}

    def finish(self, stacks: Tensors) -> Tensors:
        """torch_npu tiles this form only from float32 values, so the whole stack is floats for a moment."""
        tiled = npu.npu_format_cast(look_up(stacks["codes"], E2M1), NZ, customize_dtype=self.dtype)
        return {"codes": npu.npu_convert_weight_to_int4pack(tiled)}

    def plain(self, stacks: Tensors) -> Tensors:
        return {"codes": pack_nibbles(unpack_bits(to_nd(stacks["codes"]), 4).mT), "scales": stacks["scales"].mT}

    def multiply(self, x: Tensor, groups: Groups, stacks: Tensors) -> Tensor:
        return groups.matmul(x, stacks["codes"], self.dtype, antiquant_scale=stacks["scales"])


def _in_pairs(exponents: Tensor) -> Tensor:
    """The routing operator gives [M, K / 32], and the others [M, K / 64, 2]."""
    return exponents.reshape(len(exponents), -1, 2)
