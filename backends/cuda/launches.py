"""Launching the Triton kernels. Nothing here reads a device value, so all of it can be captured in a graph."""

from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from mixedq.backends.cuda import device_gemm, device_quantize, device_weights
from mixedq.backends.cuda.forms import PANEL, Form, capability, has_zero_point, wide_type
from mixedq.backends.cuda.layout import INPUT_SIDE
from mixedq.backends.cuda.table import Tile
from mixedq.backends.kernel import LinearProblem, Target, Tensors, round_up
from mixedq.schemes import ActivationSpec, Gating, Rule

CODE_TYPES = {"int8": torch.int8, "e4m3": torch.float8_e4m3fn, "e2m1": torch.uint8}
_ALIGNMENT = 16  # Triton prefetches only rows of a multiple of this, so others are padded first
_SHORT_CHUNK, _LONG_CHUNK = 1024, 16384  # values for one program, and for one that needs a whole token


class Inputs(NamedTuple):
    """The GEMM's right operand. Slot s reads row `s // repeats`."""

    data: Tensor
    scales: Tensor | None
    zeros: Tensor | None
    width: int
    repeats: int = 1
    stride: int = 1  # of the scales: 0 if one serves all rows


class Weights(NamedTuple):
    codes: Tensor
    scales: Tensor | None
    zeros: Tensor | None
    row_scales: Tensor | None
    sums: Tensor | None
    bias: Tensor
    biases: int  # how many of them to read

    @staticmethod
    def of(tensors: Tensors, bias: Tensor | None, dtype: torch.dtype) -> "Weights":
        """No bias is an empty one, so that layers with and without share the kernel that was compiled and checked."""
        tables = (tensors.get(name) for name in ("codes", "scales", "zeros", "row_scales", "sums"))
        bias, count = (tensors["codes"].view(dtype), 0) if bias is None else (bias.contiguous(), bias.shape[-1])
        return Weights(*tables, bias, count)  # type: ignore[arg-type, call-arg]


class Routing(NamedTuple):
    ids: Tensor  # [tokens, choices]
    experts: int
    order: Tensor | None = None


@dataclass(frozen=True)
class _Shape:
    n: int
    m: int
    k: int
    stages: int


@dataclass(frozen=True)
class _Rounding:
    """An activation spec in the plain values that Triton takes as constants."""

    hadamard_steps: int
    emits: str
    swizzled: bool = False
    rule: str = "NONE"
    group: int = 0
    divisor: float = 1.0
    ties_away: bool = False
    lowest: float = 0.0
    highest: float = 0.0
    mantissa: int = 0
    normal: float = 0.0


@cache
def _rounding(spec: ActivationSpec | None, hadamard: int, emits: str, swizzled: bool) -> _Rounding:
    steps = max(hadamard.bit_length() - 1, 0)
    if spec is None:
        return _Rounding(steps, emits)
    number = spec.number
    limits = float(number.lowest), float(number.highest), number.mantissa_bits, number.smallest_normal
    return _Rounding(steps, emits, swizzled, spec.rule.name, spec.group, float(spec.divisor), spec.ties_away, *limits)


def quantize(
    problem: LinearProblem,
    x: Tensor,
    tensors: Tensors,
    emits: str,
    as_float: bool = False,
    routing: Routing | None = None,
    scale_layout: str = "rows",
) -> Inputs:
    """Transform and round [M, K]. `emits` is a type of codes, or `wide` for the values that they stand for.

    Scales are [M, groups] by `rows`, by `columns` with M padded to 4, or `swizzled`.
    """
    spec, hadamard = None if as_float else problem.scheme.activation, problem.scheme.transform.hadamard
    wide = wide_type(problem, x.dtype)
    repeats = routing.ids.numel() // len(x) if routing else 1
    own = [tensors.get(name) for name in INPUT_SIDE]
    own[:2] = own[:2] if spec else (None, None)
    per_expert = any(tensor is not None for tensor in own)
    if not (spec or hadamard or per_expert or problem.inputs % _ALIGNMENT):
        return Inputs(x.to(wide), None, None, problem.inputs, repeats)
    if routing and not per_expert and repeats > 1:
        return quantize(problem, x, tensors, emits, as_float)._replace(repeats=repeats)
    if spec and hadamard and spec.group & (spec.group - 1):  # no tile holds whole blocks and whole groups
        rotating = _rounding(None, hadamard, "wide", False)
        x = _quantize(problem, x, [None, None, *own[2:]], rotating, torch.float32, routing, "rows", False).data
        own[2:], hadamard = (None, None), 0
    rounding = _rounding(spec, hadamard, emits, scale_layout == "swizzled")
    zeros = bool(spec and has_zero_point(spec))
    return _quantize(problem, x, own, rounding, CODE_TYPES.get(emits, wide), routing, scale_layout, zeros)


def _quantize(
    problem: LinearProblem,
    x: Tensor,
    own: list[Any],
    rounding: _Rounding,
    dtype: torch.dtype,
    routing: Routing | None,
    scale_layout: str,
    has_zeros: bool,
) -> Inputs:
    rows = routing.ids.numel() if routing else len(x)
    repeats, depth = rows // len(x), round_up(problem.inputs, PANEL)
    rows = round_up(rows, 4) if scale_layout == "columns" else rows
    width = depth // 2 if rounding.emits == "e2m1" else depth
    groups, block = -(-depth // rounding.group) if rounding.group else 1, 1 << rounding.hadamard_steps
    scales, zeros, strides = None, None, (groups, 1)
    if scale_layout == "swizzled":
        rows = round_up(rows, 128)
        scales = x.new_empty(rows, groups, dtype=torch.uint8)
    elif rounding.emits != "wide":
        strides = (1, rows) if scale_layout == "columns" else strides
        scales = torch.empty_strided((rows, groups), strides, dtype=torch.float32, device=x.device)
        zeros = torch.empty_like(scales) if has_zeros else None
    out = x.new_empty(rows, width, dtype=dtype)

    if rounding.group:
        size = _power(rounding.group)
        together, chunks = max(max(_SHORT_CHUNK, block) // size, 1), 1
    elif rounding.rule in ("NONE", Rule.STATIC.name):
        size, together, chunks = max(_SHORT_CHUNK, block), 1, 1
    else:
        size = max(min(_power(depth), _LONG_CHUNK), block)
        together, chunks = 1, -(-depth // size)
    grid = rows, -(-depth // (together * (rounding.group or size * chunks)))
    ids, experts = routing[:2] if routing else (None, 0)
    device_quantize.quantize[grid](
        x, out, scales, zeros, *own, ids, len(x), experts, repeats, x.shape[1], width, groups, *strides,
        rounding, together, size, chunks, num_warps=min(max(together * size // 512, 4), 16), **_options(problem.target),
    )  # fmt: skip
    return Inputs(out[: len(x)] if scale_layout == "swizzled" else out, scales, zeros, width)


def gemm(
    target: Target,
    tile: Tile,
    shape: tuple[int, int, int],
    dtype: torch.dtype,
    side: tuple[Inputs, Weights, Form],
    gate: tuple[Inputs, Weights, Form] | tuple[None, None, None] = (None, None, None),
    gating: Gating | None = None,
    routing: Routing | None = None,
    mixing: Tensor | None = None,
) -> Tensor:
    """[slots, splits, N]. The kernel writes padded rows, because ragged ones would take a register for each address."""
    (x, w, form), (slots, splits, outputs) = side, shape
    height, depth = _extent(w, form)
    out = x.data.new_empty(slots, splits, height, dtype=dtype)
    ids, experts, order = routing or (None, 0, None)
    slot_tiles = -(-slots // tile.m) if ids is None else slots if order is None else len(order) // tile.m
    device_gemm.gemm[slot_tiles * -(-height // tile.n), splits](
        x, w, *gate[:2], out, order, ids, mixing, slots, slot_tiles, experts, height, depth,
        -(-depth // (tile.k * splits)), form, gate[2], gating, _Shape(tile.n, tile.m, tile.k, tile.stages),
        num_warps=tile.warps, num_stages=tile.stages, **_options(target),
    )  # fmt: skip
    return out if height == outputs else out[..., :outputs].contiguous()


def total(target: Target, parts: Tensor, dtype: torch.dtype, routing: Routing | None = None) -> Tensor:
    """[tokens, parts, N] to [tokens, N]."""
    tokens, count, outputs = parts.shape
    out = parts.new_empty(tokens, outputs, dtype=dtype)
    ids, experts = routing[:2] if routing else (None, 0)
    device_gemm.total[tokens, -(-outputs // 1024)](parts, out, ids, experts, outputs, count, 1024, **_options(target))
    return out


def route(target: Target, ids: Tensor, experts: int, tile: Tile) -> Routing:
    """Sort the slots by expert, unless they are so few that hardly any share one."""
    slots = ids.numel()
    if len(ids) == 1 or 4 * slots <= experts:
        return Routing(ids, experts)
    order = ids.new_empty((slots // tile.m + experts) * tile.m, dtype=torch.int32)
    device_gemm.route[experts,](ids, order, slots, len(order), tile.m, 2048, num_warps=8, **_options(target))
    return Routing(ids, experts, order)


def expand(target: Target, w: Weights, form: Form, dtype: torch.dtype, rows: range) -> Tensor:
    """Some rows of the weight as a plain, padded matrix."""
    height, depth = _extent(w, form)
    out = w.codes.new_empty(len(rows), depth, dtype=dtype)
    grid = depth // PANEL, -(-len(rows) // 32)
    device_weights.expand[grid](w, out, rows.start, len(rows), height, depth, form, 32, **_options(target))
    return out


def _extent(w: Weights, form: Form) -> tuple[int, int]:
    return w.codes.shape[-2], w.codes.shape[-1] * (32 // form.bits if form.in_words else 1)


def _power(size: int) -> int:
    return 1 << (size - 1).bit_length()


@cache
def _options(target: Target) -> dict[str, bool]:
    return dict.fromkeys(("OVERLAP", "launch_pdl"), capability(target) >= 90) | {"enable_fp_fusion": True}
