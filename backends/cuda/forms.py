"""How a scheme is multiplied on a generation of GPU. Kernels take these records as compile-time constants."""

import math
from dataclasses import dataclass, replace

import torch

from mixedq.backends.kernel import LinearProblem, Target
from mixedq.schemes import E4M3, INT4, ActivationSpec, Rule, WeightSpec

PANEL = 128  # the inputs of packed weights are padded to a multiple of this
ROWS = 16  # and their outputs to a multiple of this
_MOST_INTEGER_INPUTS = 2**16  # so that sums of products, and their zero-point terms, fit 32 bits
_WHOLE_ROW = 2**30
_SCALES = {torch.float8_e4m3fn: "e4m3", torch.float8_e8m0fnu: "e8m0"}


@dataclass(frozen=True)
class Form:
    """A packed weight, and the number type in which the tensor cores multiply it."""

    number: str  # of the codes: int4, int8, e2m1, e4m3 or float
    bits: int
    dot: str = "wide"  # int8, e4m3, or wide: the layer's float type
    group: int = 0  # 0 if the scales can wait until the sum is complete
    span: int = 0  # how many inputs an 8-bit sum covers before it is scaled, or 0 for all
    token_groups: bool = False  # each span of a token has a scale too
    scale: str = "float"
    reround: bool = False
    run: int = 0  # how many neighbouring codes stay together, or 0 for the plain order; see layout.py
    hold: int = 1  # how many runs in a row go to one thread
    swizzled: bool = False  # the scales are in the layout of Blackwell's block-scaled GEMMs
    has_fp8: bool = True  # the GPU converts and multiplies E4M3

    @property
    def in_words(self) -> bool:
        """Whether the codes are stored as int32."""
        return self.bits == 4 or self.run > 0

    @property
    def in_pairs(self) -> bool:
        """Whether codes can be decoded and scaled two at a time."""
        return self.run == 2 and self.group % 16 == 0 and not self.reround

    @property
    def family(self) -> str:
        """Forms of one family share their launch settings."""
        if self.dot != "wide":
            return "blocks" if self.span else f"w{self.bits}a8"
        return f"w{self.bits}a16" if self.in_pairs or self.bits == 16 else "general"

    def on_floats(self) -> "Form":
        """The same weight, for activations that are not quantized."""
        return replace(self, dot="wide", span=0, token_groups=False, reround=False)


def capability(target: Target) -> int:
    """80 for sm80, and 0 for a GPU that is not NVIDIA's."""
    return int(target.arch[2:]) if target.arch.startswith("sm") else 0


def generation(target: Target) -> int:
    """80, 90 or 100 for the largest chips. The others, older or newer, are like sm89 in shared memory and in pace."""
    level = capability(target)
    return 100 if 100 <= level < 120 else level if level in (80, 90) else 89


def unsupported(target: Target) -> str | None:
    return None if capability(target) >= 80 else "needs an NVIDIA GPU of compute capability 8.0 or newer"


def form_of(problem: LinearProblem) -> Form:
    weight, activation, level = problem.scheme.weight, problem.scheme.activation, capability(problem.target)
    if weight is None:
        return Form("float", 8 * problem.dtype.itemsize, has_fp8=level >= 89)
    dot, bits = _dot(problem), weight.number.bits
    group = weight.group or (_WHOLE_ROW if weight.zero or weight.reround else 0)
    span = math.gcd(group, PANEL) if group and dot != "wide" and not weight.reround else 0
    run, hold = 2 if dot == "wide" else 4 * (bits == 4), 1
    if not 90 <= level < 120:
        # For the warp-wide instructions, Triton gives a thread the more values, the narrower the types on their way.
        has_bytes = bool(group) and any(dtype and dtype.itemsize == 1 for dtype in (weight.scale, weight.zero))
        hold = 4 if has_bytes and run == 2 and bits == 4 else 2
    return Form(
        weight.number.name, bits, dot, group, span, bool(span and activation and activation.group),
        _SCALES.get(weight.scale, "float"), bool(weight.reround), run, hold, has_fp8=level >= 89,
    )  # fmt: skip


def _dot(problem: LinearProblem) -> str:
    """Codes meet in 8 bits where scales can be applied to long sums. Otherwise both sides are scaled first."""
    weight, activation = problem.scheme.weight, problem.scheme.activation
    if not (weight and activation) or weight.zero:
        return "wide"
    groups = weight.group, activation.group
    if weight.number.is_integer and activation.number.is_integer and not weight.reround:
        if groups == (0, 0):
            return "int8" if problem.inputs <= _MOST_INTEGER_INPUTS else "wide"
        pays = _group_sums_pay(problem.target, weight, activation)
        return "int8" if pays and not has_zero_point(activation) else "wide"
    if capability(problem.target) < 89 or activation.number != E4M3 or has_zero_point(activation):
        return "wide"
    if weight.reround:
        return "e4m3" if (weight.reround, weight.number, activation.group) == (E4M3, INT4, 0) else "wide"
    return "e4m3" if weight.number == E4M3 and groups in ((0, 0), (PANEL, PANEL)) else "wide"


def _group_sums_pay(target: Target, weight: WeightSpec, activation: ActivationSpec) -> bool:
    """Converting and scaling each group's sum must take less time than the INT8 tensor cores save.

    The quicker they are beside the other units, the longer a sum must be. On sm100, Triton has only slow ones.
    """
    span = math.gcd(weight.group, PANEL) if weight.group else 0
    if generation(target) == 89:
        return span >= (64 if weight.number == INT4 else PANEL) and activation.group in (0, span)
    return generation(target) != 100 and span == PANEL and not activation.group


def wide_type(problem: LinearProblem, dtype: torch.dtype) -> torch.dtype:
    """A 16-bit layer multiplies in 16 bits, even if a transform hands it float32."""
    return dtype if dtype.itemsize == 2 else problem.dtype if problem.dtype.itemsize == 2 else torch.float32


def has_zero_point(spec: ActivationSpec) -> bool:
    return spec.zero_point or spec.rule is Rule.RANGE
