"""Weights with a scale for each block, as an A5 multiplies them: MX, and FP8 in blocks of 128 by 128."""

import torch
from torch import Tensor

from mixedq.backends.ascend.inputs import Codes
from mixedq.backends.ascend.layouts import FP4, FP8, FP8_BLOCK, MX_BLOCK, MX_PAIR, NZ, npu, padded
from mixedq.backends.kernel import LinearProblem, Tensors
from mixedq.errors import MixedQError
from mixedq.schemes import E2M1, E4M3, Rule, Weight, WeightSpec, pack_nibbles
from mixedq.schemes.weight import as_bytes

_MANTISSA_BITS = 23


def not_in_blocks(problem: LinearProblem) -> str | None:
    weight, activation = problem.scheme.weight, problem.scheme.activation
    numbers = activation and (activation.number, activation.group, activation.rule)
    if weight != WeightSpec(E4M3, FP8_BLOCK) or numbers != (E4M3, FP8_BLOCK, Rule.AMAX):
        return f"takes FP8 weights and activations in blocks of {FP8_BLOCK}"
    return None if problem.target.arch == "a5" else f"{problem.target} has no FP8 types"


def block_scales(weight: Weight) -> Tensor:
    """[N / 128, K / 128]. A scheme does not say whether outputs share their scales, so only packing can tell."""
    assert weight.scales is not None
    shared = weight.scales[::FP8_BLOCK].contiguous()
    if not torch.equal(row_scales(shared, weight.shape[0]), weight.scales):
        raise MixedQError(f"block FP8 needs scales that {FP8_BLOCK} outputs share, and these differ")
    return shared


def row_scales(shared: Tensor, outputs: int) -> Tensor:
    return shared.repeat_interleave(FP8_BLOCK, -2)[..., :outputs, :]


def not_microscaled(problem: LinearProblem) -> str | None:
    """Longer blocks are MX too if their scales are powers of two, as DeepSeek's `ue8m0` ones are."""
    weight, activation = problem.scheme.weight, problem.scheme.activation
    if not (weight and activation) or activation.rule not in (Rule.POWER_UP, Rule.POWER_DOWN):
        return "takes scales that are powers of two"
    if any(not spec.group or spec.group % MX_BLOCK for spec in (weight, activation)) or weight.two_level or weight.zero:
        return f"takes plain groups in multiples of {MX_BLOCK}"
    if (weight.number, activation.number) not in ((E4M3, E4M3), (E2M1, E2M1), (E2M1, E4M3)):
        return f"does not take {weight} by {activation.number}"
    return None if problem.target.arch == "a5" else f"{problem.target} has no MX types"


class Microscaling:
    """The forms that the linear and the grouped matmul share."""

    note = "activation exponents follow the OCP rule"

    def __init__(self, problem: LinearProblem) -> None:
        weight, activation = problem.scheme.weight, problem.scheme.activation
        assert weight and activation
        self.spec, self.blocks = weight, -(-problem.inputs // MX_BLOCK)
        self.codes = Codes.MXFP4 if activation.number == E2M1 else Codes.MXFP8
        self.weight_dtype, self.x_dtype = (FP4 if spec.number == E2M1 else None for spec in (weight, activation))
        self.is_mixed = weight.number != activation.number

    def pack(self, weight: Weight) -> Tensors:
        """Bytes: codes [N, K] or [N, K / 2], and exponents [N, K / 64, 2]."""
        assert weight.scales is not None
        exponents = as_bytes(weight.scales)
        if exponents.dtype != torch.uint8:
            exponents = (weight.scales.float().view(torch.int32) >> _MANTISSA_BITS).to(torch.uint8)
            if not torch.equal(self._scales(exponents), weight.scales):
                raise MixedQError("MX needs scales that are powers of two, and these are not")
        exponents = exponents.repeat_interleave(self.spec.group // MX_BLOCK, 1)[:, : self.blocks]
        codes = padded(as_bytes(weight.codes), MX_PAIR).contiguous()
        return {
            "codes": pack_nibbles(codes) if self.weight_dtype else codes,
            "scales": padded(exponents, 2).contiguous().unflatten(1, (-1, 2)),
        }

    def finish(self, codes: Tensor) -> Tensor:
        if self.is_mixed:
            return npu.npu_format_cast(codes, NZ, customize_dtype=FP8, input_dtype=FP4)
        return codes if self.weight_dtype else codes.view(FP8)

    def unpack_scales(self, pairs: Tensor) -> Tensor:
        return self._scales(pairs.flatten(-2)[..., : self.blocks : self.spec.group // MX_BLOCK])

    def _scales(self, exponents: Tensor) -> Tensor:
        if self.spec.scale.itemsize == 1:
            return exponents
        return (exponents.int() << _MANTISSA_BITS).view(torch.float32).to(self.spec.scale)
