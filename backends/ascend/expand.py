"""Weights that no operator takes stay compressed, and are expanded a bounded chunk at a time."""

from collections.abc import Iterator
from functools import cache

import torch
from torch import Tensor
from torch.nn.functional import embedding, linear

from mixedq.backends.ascend.inputs import transform, unfused_transform
from mixedq.backends.ascend.layouts import padded
from mixedq.backends.kernel import LinearKernel, LinearProblem, Rounding, Tensors
from mixedq.schemes import INT8, Number, Weight, unpack_bits
from mixedq.schemes.weight import as_bytes, restored

CHUNK = 2**24  # the most weights that are floats at one time
_ROWS = 16  # chunks are whole tiles of outputs


class Expand(LinearKernel):
    name = "expand"

    def declines(self, problem: LinearProblem) -> str | None:
        return unfused_transform(problem)

    def rounding(self, problem: LinearProblem) -> Rounding:
        return Rounding.NONE

    def note(self, problem: LinearProblem) -> str:
        assert problem.scheme.weight is not None
        has_int4 = problem.scheme.weight.number.bits == 4 and problem.target.arch != "310p"
        return (
            "slower than bfloat16: the weights are expanded on every call. The recipe W8A8 converts the model to a "
            f"native scheme while loading{', and W4A16 to a smaller, less exact one' * has_int4}"
        )

    def pack(self, problem: LinearProblem, weight: Weight) -> Tensors:
        return compress(weight)

    def unpack(self, problem: LinearProblem, tensors: Tensors) -> Weight:
        return Weight.expand(problem.scheme, problem.inputs, restored(problem.scheme, tensors))

    def run(
        self, problem: LinearProblem, x: Tensor, bias: Tensor | None, tensors: Tensors, float_activations: bool
    ) -> Tensor:
        x = transform(x, tensors.get("smooth"), problem.scheme.transform.hadamard, x.dtype)
        bias = None if bias is None else bias.to(x.dtype)
        parts = [
            linear(x, expanded(problem, tensors, (rows,), x.dtype), None if bias is None else bias[rows])
            for rows in chunks(problem.outputs, problem.inputs)
        ]
        return side_by_side(parts)


def compress(weight: Weight) -> Tensors:
    return Weight(weight.scheme, **{name: as_bytes(tensor) for name, tensor in weight.tensors.items()}).compress()


def chunks(outputs: int, weights_per_output: int) -> Iterator[slice]:
    step = max(1, CHUNK // weights_per_output // _ROWS) * _ROWS
    return (slice(start, start + step) for start in range(0, outputs, step))


def side_by_side(parts: list[Tensor]) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(parts, -1)


def expanded(problem: LinearProblem, tensors: Tensors, index: tuple[Tensor | slice, ...], dtype: torch.dtype) -> Tensor:
    """The float weights [..., n, K] at `index`. Codes are looked up, which needs no 8-bit float type."""
    spec = problem.scheme.weight
    assert spec is not None
    codes, scales = tensors["codes"][index], tensors["scales"][index]
    values = codes.float() if spec.number == INT8 else look_up(codes, spec.number)[..., : problem.inputs]
    scales = look_up(scales, spec.scale) if scales.dtype == torch.uint8 else scales.float()
    if "row_scales" in tensors:
        scales = scales * tensors["row_scales"][index][..., None]
    size = min(spec.group or problem.inputs, problem.inputs)
    values = padded(values, size).unflatten(-1, (-1, size))
    if "zeros" in tensors:
        values -= tensors["zeros"][index][..., None]
    return values.mul_(scales[..., None]).flatten(-2)[..., : problem.inputs].to(dtype).contiguous()


def expand_input(codes: Tensor, scales: Tensor) -> Tensor:
    """The float32 [M, K] that 8-bit codes stand for, with a scale for each token or for each of its blocks."""
    scales = scales.reshape(len(codes), -1)
    scales = look_up(as_bytes(scales), torch.float8_e8m0fnu) if scales.itemsize == 1 else scales
    return (codes.float().unflatten(1, (scales.shape[1], -1)) * scales[..., None]).flatten(1)


def look_up(data: Tensor, kind: Number | torch.dtype) -> Tensor:
    return embedding(data.int(), _table(kind, data.device)).flatten(-2)


@cache
def _table(kind: Number | torch.dtype, device: torch.device) -> Tensor:
    """The one or two float32 values that each byte stands for."""
    with torch.inference_mode(False):
        data = torch.arange(256, dtype=torch.uint8, device="cpu")[:, None]
        if isinstance(kind, torch.dtype):
            return data.view(kind).float().to(device)
        codes = unpack_bits(data, 4, signed=kind.is_integer) if kind.bits == 4 else data.view(kind.dtype)
        return kind.decode(codes).to(device)
