"""Linear layers on the vendor's matmul operators."""

import torch
from torch import Tensor

from mixedq.backends.ascend.blocks import Microscaling, block_scales, not_in_blocks, not_microscaled, row_scales
from mixedq.backends.ascend.inputs import Codes, flatquant, is_flatquant, transform
from mixedq.backends.ascend.layouts import (
    E8M0,
    FP4,
    FP8_BLOCK,
    MX_BLOCK,
    MX_PAIR,
    from_64_bits,
    full_scales,
    group_size,
    group_tensors,
    half,
    not_per_channel,
    npu,
    pack_int4,
    padded,
    to_19_bits,
    to_nd,
    to_nz,
    transposed_codes,
    unpacked,
)
from mixedq.backends.ascend.tiles import OperatorKernel, Quantized, tiles_of
from mixedq.backends.kernel import LinearProblem, Rounding, Tensors, under
from mixedq.schemes import E2M1, E4M3, INT4, INT8, Number, Rule, Weight, unpack_bits

_PER_TOKEN = {INT8: Codes.INT8, INT4: Codes.INT4, E4M3: Codes.FP8}
_LARGEST_BIAS = 2**29  # leaves room in int32 for the products


class Dynamic(OperatorKernel):
    """W8A8, W4A4 and, on an A5, FP8, with a scale for each token and each output. FlatQuant is fused."""

    name = "dynamic"

    def refuses(self, problem: LinearProblem) -> str | None:
        number, activation = _number(problem), problem.scheme.activation
        if activation is None or activation.number != number:
            return "takes weights and activations of one type"
        if number not in {"a5": (INT8, E4M3), "310p": (INT8,)}.get(problem.target.arch, (INT8, INT4)):
            return f"{problem.target} has no dynamic {number} matmul"
        if _is_310p(problem) and (problem.inputs % 32 or problem.outputs % 16):
            return f"takes inputs in multiples of 32 and outputs in multiples of 16 on {problem.target}"
        if activation.rule is not Rule.AMAX and not (activation.rule is Rule.CLIPPED and self.fuses_flatquant(problem)):
            return f"does not take {activation.rule.value} activation scales"
        return not_per_channel(problem)

    def fuses_flatquant(self, problem: LinearProblem) -> bool:
        return is_flatquant(problem) and _number(problem) == INT4 and problem.inputs % 8 == 0

    def pack_tile(self, problem: LinearProblem, weight: Weight, shared: Tensors) -> Tensors:
        scales = full_scales(weight)[0]
        if _number(problem) == INT4:
            return {"codes": pack_int4(padded(weight.codes, 8, -2)), "scales": padded(scales, 8)}
        codes = _pack_int8(problem, weight) if _number(problem) == INT8 else weight.codes.T.contiguous()
        return {"codes": codes, "scales": scales}

    def unpack_tile(self, problem: LinearProblem, tile: Tensors) -> Tensors:
        codes = tile["codes"]
        return {"codes": unpacked(codes) if _number(problem) == INT4 else _operand(problem, to_nd(codes)).T}

    def prepare(self, problem: LinearProblem, x: Tensor, tensors: Tensors) -> tuple[Tensor, Tensor]:
        x, _ = super().prepare(problem, x, tensors)
        return flatquant(x, tensors, torch.int32) if "ratio" in tensors else _PER_TOKEN[_number(problem)].quantize(x)

    def multiply(self, problem: LinearProblem, x: Quantized, tile: Tensors, bias: Tensor | None, n: int) -> Tensor:
        dtype, codes, fused = half(problem), _operand(problem, tile["codes"]), None
        if bias is not None and _number(problem) == INT8 and not _is_310p(problem):
            fused, bias = bias if bias.dtype == dtype else bias.float(), None
        y = npu.npu_quant_matmul(x[0], codes, tile["scales"], pertoken_scale=x[1], bias=fused, output_dtype=dtype)
        return _plus(y[:, :n], bias)

    def takes_codes(self, problem: LinearProblem) -> bool:
        return _number(problem) != INT4

    def quantize(self, problem: LinearProblem, x: Tensor, tensors: Tensors) -> tuple[Tensor, Tensor]:
        codes, scales = self.prepare(problem, x, tensors)
        return codes, scales[:, None]

    def run_on_codes(
        self, problem: LinearProblem, codes: Tensor, scales: Tensor | None, bias: Tensor | None, tensors: Tensors,
        dtype: torch.dtype,
    ) -> Tensor:  # fmt: skip
        assert scales is not None
        return self.multiply_tiles(problem, (codes, scales[:, 0]), bias, tensors).to(dtype)


class Static(OperatorKernel):
    """W8A8 with a calibrated input scale."""

    name = "static"

    def refuses(self, problem: LinearProblem) -> str | None:
        activation = problem.scheme.activation
        if activation is None or (_number(problem), activation.number, activation.rule) != (INT8, INT8, Rule.STATIC):
            return "takes int8 weights and static int8 activations"
        return not_per_channel(problem)

    def pack_input(self, problem: LinearProblem, weight: Weight) -> Tensors:
        """The operator multiplies in its input's type. Float32 costs a cast, and holds a smoothing scale exactly."""
        assert weight.input_scale is not None
        exact = 1 / weight.input_scale
        factor = exact.to(half(problem))
        if weight.smooth is not None or not torch.isclose(factor.float(), exact, rtol=2**-7, atol=0):
            factor = exact
        smooth = weight.smooth if weight.smooth is not None and not problem.scheme.transform.hadamard else 1
        factors = factor.repeat(problem.inputs) * smooth
        zero = torch.zeros_like(factor) if weight.input_zero is None else weight.input_zero.to(factor.dtype)
        return {"factors": factors, "offsets": zero.repeat(problem.inputs), "step": 1 / factor.float()}

    def pack_tile(self, problem: LinearProblem, weight: Weight, shared: Tensors) -> Tensors:
        scales = full_scales(weight)[0] * shared["step"]
        tile = {
            "codes": _pack_int8(problem, weight),
            "scales": npu.npu_trans_quant_param(to_19_bits(scales)) if half(problem) == torch.float16 else scales,
        }
        if weight.input_zero is not None:
            tile["correction"] = -weight.input_zero.int() * weight.codes.sum(1, dtype=torch.int32)
        return tile

    def unpack_tile(self, problem: LinearProblem, tile: Tensors) -> Tensors:
        return {"codes": _operand(problem, to_nd(tile["codes"])).T}

    def prepare(self, problem: LinearProblem, x: Tensor, tensors: Tensors) -> Quantized:
        factors, block = tensors["factors"], problem.scheme.transform.hadamard
        x = transform(x, tensors.get("kept_smooth") if block else None, block, factors.dtype)
        return npu.npu_quantize(x, factors, tensors["offsets"], torch.qint8, -1, False), None

    def fuse_bias(self, problem: LinearProblem, bias: Tensor, tensors: Tensors) -> Tensor | None:
        """In steps of the integer sum, with the zero point's term. None if that sum could overflow."""
        steps = []
        for prefix, rows in tiles_of(problem.outputs):
            tile = under(prefix, tensors)
            own = (bias[rows] / from_64_bits(tile["scales"])).round()
            if not (own.abs() < _LARGEST_BIAS).all():
                return None
            steps.append(own.int() + tile.get("correction", 0))
        return torch.cat(steps)

    def multiply(self, problem: LinearProblem, x: Quantized, tile: Tensors, bias: Tensor | None, n: int) -> Tensor:
        fused, dtype = tile.get("correction"), half(problem)
        if bias is not None and bias.dtype == torch.int32:
            fused, bias = bias, None
        elif bias is not None and fused is None and dtype == torch.bfloat16:  # only then may the one bias be a float
            fused, bias = bias if bias.dtype == dtype else bias.float(), None
        y = npu.npu_quant_matmul(x[0], _operand(problem, tile["codes"]), tile["scales"], bias=fused, output_dtype=dtype)
        return _plus(y, bias)


class Block(OperatorKernel):
    """FP8 with a scale for each block of 128 by 128 weights, and for each 128 inputs of a token."""

    name = "block"

    def refuses(self, problem: LinearProblem) -> str | None:
        return not_in_blocks(problem)

    def pack_tile(self, problem: LinearProblem, weight: Weight, shared: Tensors) -> Tensors:
        return {"codes": weight.codes.contiguous(), "scales": block_scales(weight)}

    def unpack_tile(self, problem: LinearProblem, tile: Tensors) -> Tensors:
        return {"codes": tile["codes"], "scales": row_scales(tile["scales"], problem.outputs)}

    def prepare(self, problem: LinearProblem, x: Tensor, tensors: Tensors) -> Quantized:
        return Codes.FP8_BLOCKS.quantize(super().prepare(problem, x, tensors)[0])

    def multiply(self, problem: LinearProblem, x: Quantized, tile: Tensors, bias: Tensor | None, n: int) -> Tensor:
        y = npu.npu_quant_matmul(
            x[0], tile["codes"].T, tile["scales"].T, pertoken_scale=x[1], output_dtype=half(problem),
            group_sizes=[1, FP8_BLOCK, FP8_BLOCK],
        )  # fmt: skip
        return _plus(y, bias)


class Microscaled(OperatorKernel):
    """MXFP8, MXFP4, and MXFP4 weights with MXFP8 activations. FlatQuant is fused for MXFP4."""

    name = "mx"

    def refuses(self, problem: LinearProblem) -> str | None:
        return not_microscaled(problem)

    def note(self, problem: LinearProblem) -> str:
        return Microscaling.note

    def fuses_flatquant(self, problem: LinearProblem) -> bool:
        return is_flatquant(problem) and Microscaling(problem).codes is Codes.MXFP4 and problem.inputs % MX_PAIR == 0

    def pack_tile(self, problem: LinearProblem, weight: Weight, shared: Tensors) -> Tensors:
        mx = Microscaling(problem)
        tile = {name: padded(t, 16 if mx.is_mixed else 1, -t.dim()) for name, t in mx.pack(weight).items()}
        return tile | {"codes": mx.finish(tile["codes"])}

    def unpack_tile(self, problem: LinearProblem, tile: Tensors) -> Tensors:
        codes = unpack_bits(to_nd(tile["codes"]), 4) if _number(problem) == E2M1 else tile["codes"]
        return {"codes": codes, "scales": Microscaling(problem).unpack_scales(tile["scales"])}

    def prepare(self, problem: LinearProblem, x: Tensor, tensors: Tensors) -> Quantized:
        (x, _), codes = super().prepare(problem, x, tensors), Microscaling(problem).codes
        if "ratio" in tensors:
            return flatquant(x, tensors, FP4)
        return codes.quantize(x, round_mode="round" if codes is Codes.MXFP4 else "rint")

    def fuse_bias(self, problem: LinearProblem, bias: Tensor, tensors: Tensors) -> Tensor | None:
        return None if Microscaling(problem).is_mixed else bias  # which spares the cast to float32

    def multiply(self, problem: LinearProblem, x: Quantized, tile: Tensors, bias: Tensor | None, n: int) -> Tensor:
        mx, fused = Microscaling(problem), None
        if bias is not None and not (mx.is_mixed and half(problem) == torch.float16):
            fused, bias = padded(bias.bfloat16(), 16)[None] if mx.is_mixed else bias.float(), None
        y = npu.npu_quant_matmul(
            x[0], tile["codes"].T, tile["scales"].transpose(0, 1), pertoken_scale=x[1], bias=fused,
            output_dtype=half(problem), x1_dtype=mx.x_dtype, x2_dtype=mx.weight_dtype, scale_dtype=E8M0,
            pertoken_scale_dtype=E8M0, group_sizes=[0, 0, MX_BLOCK] if mx.is_mixed else [1, 1, MX_BLOCK],
        )  # fmt: skip
        return _plus(y[:, :n], bias)


class WeightOnly(OperatorKernel):
    """Integer weights by 16-bit activations. It also runs the schemes that no integer matmul takes."""

    name = "weight_only"

    def refuses(self, problem: LinearProblem) -> str | None:
        weight = problem.scheme.weight
        assert weight is not None
        if weight.number not in ((INT8,) if _is_310p(problem) else (INT8, INT4)) or weight.scale.itemsize == 1:
            return f"does not take {weight} on {problem.target}"
        return "takes groups that are multiples of 32" if group_size(problem) % 32 else None

    def rounding(self, problem: LinearProblem) -> Rounding:
        return Rounding.NONE

    def pack_tile(self, problem: LinearProblem, weight: Weight, shared: Tensors) -> Tensors:
        multiple, dtype = 8 if _number(problem) == INT4 else 1, half(problem)
        tile = {
            "codes": weight.codes.contiguous() if self._keeps_rows(problem) else transposed_codes(weight),
            "scales": padded(full_scales(weight).to(dtype), multiple),
        }
        if weight.zeros is not None:  # the operator adds its offset
            tile["offsets"] = padded(-weight.zeros.T.to(dtype), multiple).contiguous()
        return tile

    def unpack_tile(self, problem: LinearProblem, tile: Tensors) -> Tensors:
        codes = tile["codes"] if self._keeps_rows(problem) else unpacked(tile["codes"]).T
        scales = tile["scales"][:, : problem.outputs]
        return {"codes": codes} | group_tensors(problem.scheme, scales, tile.get("offsets"), tile.get("row_scales"))

    def fuse_bias(self, problem: LinearProblem, bias: Tensor, tensors: Tensors) -> Tensor | None:
        return bias if half(problem) == torch.bfloat16 else None  # which spares the cast to float32

    def multiply(self, problem: LinearProblem, x: Quantized, tile: Tensors, bias: Tensor | None, n: int) -> Tensor:
        codes, scales = tile["codes"].T if self._keeps_rows(problem) else tile["codes"], tile["scales"]
        if bias is not None:
            bias = padded(bias.half() if scales.dtype == torch.float16 else bias.float(), scales.shape[1]).contiguous()
        return npu.npu_weight_quant_batchmatmul(
            x[0], codes, scales, tile.get("offsets"), bias=bias, antiquant_group_size=group_size(problem)
        )[:, :n]

    @staticmethod
    def _keeps_rows(problem: LinearProblem) -> bool:
        """The operator's page recommends a transposed view for plain weights with a scale per channel."""
        return _number(problem) == INT8 and not group_size(problem)


def _pack_int8(problem: LinearProblem, weight: Weight) -> Tensor:
    return to_nz(weight.codes.clone() if _is_310p(problem) else weight.codes.T.contiguous())


def _operand(problem: LinearProblem, codes: Tensor) -> Tensor:
    """Stored codes as [K, N]. Int4, and int8 on a 310P, are held as [N, K]."""
    return codes.T if _number(problem) == INT4 or _is_310p(problem) else codes


def _plus(y: Tensor, bias: Tensor | None) -> Tensor:
    return y if bias is None else y.add_(bias)


def _number(problem: LinearProblem) -> Number:
    assert problem.scheme.weight is not None
    return problem.scheme.weight.number


def _is_310p(problem: LinearProblem) -> bool:
    return problem.target.arch == "310p"
