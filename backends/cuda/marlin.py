"""vLLM's Marlin kernel for INT4 weights. It needs no Triton, but is slower than float GEMM on long prompts."""

from importlib import import_module

import torch
from torch import Tensor

from mixedq.backends.cuda.forms import unsupported, wide_type
from mixedq.backends.cuda.libraries import missing, unfit
from mixedq.backends.kernel import LinearKernel, LinearProblem, Tensors
from mixedq.schemes import INT4, Transform, Weight, WeightSpec, pack_nibbles, unpack_bits

# Marlin's tiles are 16 inputs by 64 outputs. These are the axes of a tile in a plain matrix, and their order in it.
_OUTPUT_AXES, _INPUT_AXES = (4, 2, 8), (2, 4, 2)
_ORDER = (4, 0, 3, 6, 1, 7, 2, 5)
_LOCKS = 1024  # at least one for each multiprocessor


class Marlin(LinearKernel):
    name = "marlin"

    def declines(self, problem: LinearProblem) -> str | None:
        scheme, specs = problem.scheme, [WeightSpec(INT4, group, problem.dtype) for group in (32, 64, 128)]
        if scheme.weight not in specs or scheme.activation or scheme.transform != Transform():
            return "takes plain INT4 weights in groups of 32, 64 or 128, with scales of the layer's type"
        if problem.inputs % 128 or problem.inputs < 256:
            return "needs a multiple of 128 inputs, and at least 256"
        return unsupported(problem.target) or unfit(problem, 64) or missing("vllm")

    def regimes(self, problem: LinearProblem) -> tuple[int, ...]:
        return (1, 17, 65)

    def pack(self, problem: LinearProblem, weight: Weight) -> Tensors:
        assert weight.scales is not None
        tiles = (weight.codes + 8).reshape(_axes(problem)).permute(_ORDER).reshape(problem.inputs // 16, -1)
        scales = weight.scales.T.reshape(-1, 8, 8).transpose(1, 2).reshape(-1, problem.outputs)
        locks = weight.codes.new_zeros(_LOCKS, dtype=torch.int32)
        return {"codes": pack_nibbles(tiles).view(torch.int32), "scales": scales, "locks": locks}

    def unpack(self, problem: LinearProblem, tensors: Tensors) -> Weight:
        tiles = unpack_bits(tensors["codes"], 4).view([_axes(problem)[axis] for axis in _ORDER])
        codes = tiles.permute([_ORDER.index(axis) for axis in range(8)]).reshape(problem.outputs, -1)
        scales = tensors["scales"].view(-1, 8, 8).transpose(1, 2).reshape(-1, problem.outputs)
        return Weight(problem.scheme, codes.view(torch.int8) - 8, scales.T.contiguous())

    def run(
        self, problem: LinearProblem, x: Tensor, bias: Tensor | None, tensors: Tensors, float_activations: bool
    ) -> Tensor:
        dtype = wide_type(problem, x.dtype)
        y = import_module("vllm._custom_ops").marlin_gemm(
            a=x.to(dtype), c=None, b_q_weight=tensors["codes"], b_bias=None, b_scales=tensors["scales"].to(dtype),
            global_scale=None, b_zeros=None, workspace=tensors["locks"],
            b_q_type=import_module("vllm.scalar_type").scalar_types.uint4b8,
            size_m=len(x), size_n=problem.outputs, size_k=problem.inputs, use_fp32_reduce=True,
        )  # fmt: skip
        return (y if bias is None else y.add_(bias)).to(x.dtype)


def _axes(problem: LinearProblem) -> tuple[int, ...]:
    return problem.outputs // 64, *_OUTPUT_AXES, problem.inputs // 16, *_INPUT_AXES
