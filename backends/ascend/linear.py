"""Linear layers on the vendor's matmul operators."""

from abc import abstractmethod
from dataclasses import replace
from functools import cache

import torch
from torch import Tensor

from mixedq.backends.ascend.expand import Expand, side_by_side, unfused_transform
from mixedq.backends.ascend.layouts import (
    CHIPS,
    LONGEST_AXIS,
    NZ,
    as_bytes,
    full_scales,
    group_size,
    group_tensors,
    half,
    kept_tensors,
    npu,
    pack_int4,
    padded,
    prefixed,
    restored,
    to_19_bits,
    to_nd,
    to_nz,
    transform,
    transposed_codes,
    under,
    unpacked,
)
from mixedq.backends.kernel import LinearKernel, LinearProblem, LinearRunner, Rounding, Tensors
from mixedq.backends.reference import Staged
from mixedq.schemes import E2M1, E4M3, INT4, INT8, ActivationSpec, Rule, Weight, WeightSpec, pack_nibbles, unpack_bits

Quantized = tuple[Tensor, Tensor | None]  # codes, and the scales of tokens or of their blocks

_LONGEST = LONGEST_AXIS // 64 * 64  # padding must not cross the limit
_TILE = 2**15  # a layer with more outputs than an operator takes is cut into tiles of this many
_KRONECKER_TOKENS = 2**15
_E8M0, _FP4 = 293, 296  # torch_npu's numbers for types that torch's schemas lack
_BLOCK = 32


class OperatorKernel(LinearKernel):
    """Quantizes its input once, then multiplies it by each tile of the outputs."""

    def declines(self, problem: LinearProblem) -> str | None:
        scheme = problem.scheme
        assert scheme.weight is not None
        if problem.target.arch not in CHIPS:
            return f"the operators are not documented for {problem.target}"
        if reason := self.refuses(problem, scheme.weight, scheme.activation):
            return reason
        if problem.inputs > _LONGEST:
            return f"takes at most {_LONGEST} inputs"
        return None if self.fuses_transform(problem) else unfused_transform(problem)

    def rounding(self, problem: LinearProblem) -> Rounding:
        return Rounding.VENDOR  # the pages leave ties open, and inputs reach the operators in 16 bits

    def pack(self, problem: LinearProblem, weight: Weight) -> Tensors:
        tensors = prefixed("kept", kept_tensors(weight)) | self.pack_input(problem, weight)
        for prefix, rows in _tiles(problem.outputs):
            tensors |= prefixed(prefix, self.pack_tile(problem, weight.rows(rows), tensors))
        return tensors

    def unpack(self, problem: LinearProblem, tensors: Tensors) -> Weight:
        kept, tiles = under("kept", tensors), []
        for prefix, rows in _tiles(problem.outputs):
            row_scales = kept["row_scales"][rows] if "row_scales" in kept else None
            tile = under(prefix, tensors) | ({} if row_scales is None else {"row_scales": row_scales})
            own = self.unpack_tile(replace(problem, outputs=rows.stop - rows.start), tile)
            tiles.append({name: tensor[: rows.stop - rows.start, : problem.inputs] for name, tensor in own.items()})
        whole = {name: torch.cat([as_bytes(tile[name]) for tile in tiles]) for name in tiles[0]}
        return Weight(problem.scheme, **restored(problem.scheme, whole | kept))

    def bind(self, problem: LinearProblem) -> LinearRunner:
        quantizes = self.rounding(problem) is not Rounding.NONE
        floats = Staged(Expand()) if Staged.helps(problem) else Expand()

        def runner(x: Tensor, bias: Tensor | None, tensors: Tensors, float_activations: bool) -> Tensor:
            if float_activations and quantizes:  # no operator reads tiled weights outside a compiled graph
                return floats.bind(problem)(x, bias, floats.pack(problem, self.unpack(problem, tensors)), True)
            y = self.multiply_tiles(problem, self.prepare(problem, x.view(-1, problem.inputs), tensors), bias, tensors)
            return y.to(x.dtype).view(*x.shape[:-1], problem.outputs)

        return runner

    def multiply_tiles(self, problem: LinearProblem, x: Quantized, bias: Tensor | None, tensors: Tensors) -> Tensor:
        parts = [
            self.multiply(
                problem, x, under(prefix, tensors), None if bias is None else bias[rows], rows.stop - rows.start
            )
            for prefix, rows in _tiles(problem.outputs)
        ]
        return side_by_side(parts).contiguous()

    @abstractmethod
    def refuses(self, problem: LinearProblem, weight: WeightSpec, activation: ActivationSpec | None) -> str | None:
        """Why the operator does not take these numbers on this chip."""

    def fuses_transform(self, problem: LinearProblem) -> bool:
        return False

    def pack_input(self, problem: LinearProblem, weight: Weight) -> Tensors:
        """What `prepare` needs."""
        return {}

    @abstractmethod
    def pack_tile(self, problem: LinearProblem, weight: Weight, shared: Tensors) -> Tensors: ...

    @abstractmethod
    def unpack_tile(self, problem: LinearProblem, tile: Tensors) -> Tensors:
        """The codes, and any scales and zero points of groups. They may be padded."""

    @abstractmethod
    def prepare(self, problem: LinearProblem, x: Tensor, tensors: Tensors) -> Quantized: ...

    @abstractmethod
    def multiply(self, problem: LinearProblem, x: Quantized, tile: Tensors, bias: Tensor | None, n: int) -> Tensor:
        """The `n` outputs of one tile."""


class Dynamic(OperatorKernel):
    """W8A8, W4A4 and, on an A5, FP8, with a scale for each token and each output. FlatQuant is fused."""

    name = "dynamic"

    def refuses(self, problem: LinearProblem, weight: WeightSpec, activation: ActivationSpec | None) -> str | None:
        if activation is None or activation.number != weight.number:
            return "takes weights and activations of one type"
        numbers = {"a5": (INT8, E4M3), "310p": ()}.get(problem.target.arch, (INT8, INT4))
        if weight.number not in numbers:
            return f"{problem.target} has no dynamic {weight.number} matmul"
        if activation.rule is not Rule.AMAX and not (activation.rule is Rule.CLIPPED and self.fuses_transform(problem)):
            return f"does not take {activation.rule.value} activation scales"
        return _not_per_channel(problem, weight, activation)

    def fuses_transform(self, problem: LinearProblem) -> bool:
        steps, spec = problem.scheme.transform, problem.scheme.weight
        fits = spec is not None and spec.number == INT4 and problem.inputs % 8 == 0
        return fits and steps.kronecker and not (steps.permutation or steps.output_rotation)

    def pack_input(self, problem: LinearProblem, weight: Weight) -> Tensors:
        if not self.fuses_transform(problem):
            return {}
        left, right, device = weight.left, weight.right, weight.codes.device
        if left is None:
            assert right is not None
            left = torch.eye(problem.inputs // len(right), device=device)
        right = torch.eye(problem.inputs // len(left), device=device) if right is None else right
        ratio = torch.ones((), device="cpu") if weight.input_scale is None else weight.input_scale.cpu().clone()
        if len(right) % 8 or ratio > 1:
            raise ValueError("FlatQuant's operator needs a right matrix in multiples of 8 and a ratio of at most 1")
        # The ratio stays on the host: the operator takes it as a number.
        return {"left": left.T.to(half(problem)).contiguous(), "right": right.to(half(problem)), "ratio": ratio}

    def pack_tile(self, problem: LinearProblem, weight: Weight, shared: Tensors) -> Tensors:
        scales = full_scales(weight)[0]
        if _number(problem) == INT4:
            return {"codes": pack_int4(padded(weight.codes, 8, -2)), "scales": padded(scales, 8)}
        codes = weight.codes.T.contiguous()
        return {"codes": to_nz(codes) if _number(problem) == INT8 else codes, "scales": scales}

    def unpack_tile(self, problem: LinearProblem, tile: Tensors) -> Tensors:
        return {"codes": unpacked(tile["codes"]) if _number(problem) == INT4 else to_nd(tile["codes"]).T}

    def prepare(self, problem: LinearProblem, x: Tensor, tensors: Tensors) -> Quantized:
        x = _transformed(problem, x, tensors)
        if "ratio" in tensors:
            left, right, ratio = tensors["left"], tensors["right"], tensors["ratio"].tolist()
            batches = x.view(-1, len(left), len(right)).split(_KRONECKER_TOKENS)
            parts = [npu.npu_kronecker_quant(batch, left, right, ratio, torch.int32) for batch in batches]
            codes, scales = parts[0] if len(parts) == 1 else map(torch.cat, zip(*parts, strict=True))
            return codes.flatten(1), scales
        if _number(problem) == INT4:
            return npu.npu_dynamic_quant(padded(x, 8), dst_type=torch.quint4x2)
        return npu.npu_dynamic_quant(x, dst_type=torch.int8 if _number(problem) == INT8 else E4M3.dtype)

    def multiply(self, problem: LinearProblem, x: Quantized, tile: Tensors, bias: Tensor | None, n: int) -> Tensor:
        dtype, codes = half(problem), tile["codes"]
        if _number(problem) == INT8:
            bias = bias if bias is None or bias.dtype == dtype else bias.float()
            return npu.npu_quant_matmul(x[0], codes, tile["scales"], pertoken_scale=x[1], bias=bias, output_dtype=dtype)
        codes = codes.T if _number(problem) == INT4 else codes
        y = npu.npu_quant_matmul(x[0], codes, tile["scales"], pertoken_scale=x[1], output_dtype=dtype)[:, :n]
        return y if bias is None else y.add_(bias)

    def takes_codes(self, problem: LinearProblem) -> bool:
        return _number(problem) != INT4

    def quantize(self, problem: LinearProblem, x: Tensor, tensors: Tensors) -> tuple[Tensor, Tensor]:
        codes, scales = self.prepare(problem, x, tensors)
        assert scales is not None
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

    def refuses(self, problem: LinearProblem, weight: WeightSpec, activation: ActivationSpec | None) -> str | None:
        if activation is None or (weight.number, activation.number, activation.rule) != (INT8, INT8, Rule.STATIC):
            return "takes int8 weights and static int8 activations"
        return _not_per_channel(problem, weight, activation)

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
            "codes": to_nz(weight.codes.clone() if _is_310p(problem) else weight.codes.T.contiguous()),
            "scales": npu.npu_trans_quant_param(to_19_bits(scales)) if half(problem) == torch.float16 else scales,
        }
        if weight.input_zero is not None:
            tile["correction"] = -weight.input_zero.int() * weight.codes.sum(1, dtype=torch.int32)
        return tile

    def unpack_tile(self, problem: LinearProblem, tile: Tensors) -> Tensors:
        return {"codes": to_nd(tile["codes"]) if _is_310p(problem) else to_nd(tile["codes"]).T}

    def prepare(self, problem: LinearProblem, x: Tensor, tensors: Tensors) -> Quantized:
        factors, block = tensors["factors"], problem.scheme.transform.hadamard
        x = transform(x, tensors.get("kept_smooth") if block else None, block, factors.dtype)
        return npu.npu_quantize(x, factors, tensors["offsets"], torch.qint8, -1, False), None

    def multiply(self, problem: LinearProblem, x: Quantized, tile: Tensors, bias: Tensor | None, n: int) -> Tensor:
        codes, dtype = tile["codes"].T if _is_310p(problem) else tile["codes"], half(problem)
        fused = tile.get("correction")  # the operator has one bias, and only with bfloat16 may it be a float
        if fused is None and bias is not None and dtype == torch.bfloat16:
            fused, bias = bias if bias.dtype == dtype else bias.float(), None
        y = npu.npu_quant_matmul(x[0], codes, tile["scales"], bias=fused, output_dtype=dtype)
        return y if bias is None else y.add_(bias)


class Microscaled(OperatorKernel):
    """MXFP8, MXFP4, and MXFP4 weights with MXFP8 activations."""

    name = "mx"

    def refuses(self, problem: LinearProblem, weight: WeightSpec, activation: ActivationSpec | None) -> str | None:
        if activation is None or (weight.scale, weight.group, activation.group) != (torch.float8_e8m0fnu, 32, 32):
            return "takes MX weights and activations"
        if (weight.number, activation.number) not in ((E4M3, E4M3), (E2M1, E2M1), (E2M1, E4M3)) or weight.zero:
            return f"does not take {weight} by {activation.number}"
        return None if problem.target.arch == "a5" else f"{problem.target} has no MX types"

    def note(self, problem: LinearProblem) -> str:
        return "activation exponents follow the OCP rule"

    def pack_tile(self, problem: LinearProblem, weight: Weight, shared: Tensors) -> Tensors:
        assert weight.scales is not None
        rows = 16 if _is_mixed(problem) else 1
        codes = padded(padded(as_bytes(weight.codes), 2 * _BLOCK), rows, -2).contiguous()
        codes = pack_nibbles(codes) if _number(problem) == E2M1 else codes.view(E4M3.dtype)
        if _is_mixed(problem):
            codes = npu.npu_format_cast(codes, NZ, customize_dtype=E4M3.dtype, input_dtype=_FP4)
        scales = padded(padded(as_bytes(weight.scales), 2), rows, -2).contiguous()
        return {"codes": codes, "scales": scales.unflatten(1, (-1, 2))}

    def unpack_tile(self, problem: LinearProblem, tile: Tensors) -> Tensors:
        codes = unpack_bits(to_nd(tile["codes"]), 4) if _number(problem) == E2M1 else tile["codes"]
        return {"codes": codes, "scales": tile["scales"].flatten(1)[:, : -(-problem.inputs // _BLOCK)]}

    def prepare(self, problem: LinearProblem, x: Tensor, tensors: Tensors) -> Quantized:
        x = padded(_transformed(problem, x, tensors), 2 * _BLOCK)
        if _number(problem) == E4M3 or _is_mixed(problem):
            return npu.npu_dynamic_mx_quant(x, dst_type=E4M3.dtype)
        return npu.npu_dynamic_mx_quant(x, dst_type=_FP4, round_mode="round")

    def multiply(self, problem: LinearProblem, x: Quantized, tile: Tensors, bias: Tensor | None, n: int) -> Tensor:
        mixed, fp4 = _is_mixed(problem), _FP4 if _number(problem) == E2M1 else None
        fused = None
        if bias is not None and not (mixed and half(problem) == torch.float16):
            fused, bias = padded(bias.bfloat16(), 16)[None] if mixed else bias.float(), None
        y = npu.npu_quant_matmul(
            x[0], tile["codes"].T, tile["scales"].transpose(0, 1), pertoken_scale=x[1], bias=fused,
            output_dtype=half(problem), x1_dtype=None if mixed else fp4, x2_dtype=fp4, scale_dtype=_E8M0,
            pertoken_scale_dtype=_E8M0, group_sizes=[0, 0, _BLOCK] if mixed else [1, 1, _BLOCK],
        )[:, :n]  # fmt: skip
        return y if bias is None else y.add_(bias)


class WeightOnly(OperatorKernel):
    """Integer weights by 16-bit activations. It also runs the schemes that no integer matmul takes."""

    name = "weight_only"

    def refuses(self, problem: LinearProblem, weight: WeightSpec, activation: ActivationSpec | None) -> str | None:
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

    def prepare(self, problem: LinearProblem, x: Tensor, tensors: Tensors) -> Quantized:
        return _transformed(problem, x, tensors), None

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


@cache
def _tiles(outputs: int) -> list[tuple[str, slice]]:
    step = _TILE if outputs > _LONGEST else outputs
    return [(f"tile{start // step}", slice(start, min(start + step, outputs))) for start in range(0, outputs, step)]


def _transformed(problem: LinearProblem, x: Tensor, tensors: Tensors) -> Tensor:
    return transform(x, tensors.get("kept_smooth"), problem.scheme.transform.hadamard, half(problem))


def _not_per_channel(problem: LinearProblem, weight: WeightSpec, activation: ActivationSpec) -> str | None:
    if group_size(problem) or 0 < activation.group < problem.inputs or weight.scale.itemsize == 1:
        return "takes no groups"
    return "takes no zero points for weights" if weight.zero else None


def _number(problem: LinearProblem) -> object:
    return problem.scheme.weight and problem.scheme.weight.number


def _is_mixed(problem: LinearProblem) -> bool:
    return problem.scheme.activation is not None and problem.scheme.activation.number != _number(problem)


def _is_310p(problem: LinearProblem) -> bool:
    return problem.target.arch == "310p"
