"""How a scheme is multiplied on a generation of GPU. Kernels take these records as compile-time constants."""

from dataclasses import dataclass, replace

import torch

from mixedq.backends.kernel import LinearProblem, Target
from mixedq.schemes import E4M3, INT4, ActivationSpec, Rule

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
            return "blocks" if self.group and not self.reround else f"w{self.bits}a8"
        return f"w{self.bits}a16" if self.in_pairs or self.bits == 16 else "general"

    def on_floats(self) -> "Form":
        """The same weight, for activations that are not quantized."""
        return replace(self, dot="wide", reround=False)


def capability(target: Target) -> int:
    """80 for sm80, and 0 for a GPU that is not NVIDIA's."""
    return int(target.arch[2:]) if target.arch.startswith("sm") else 0


def unsupported(target: Target) -> str | None:
    return None if capability(target) >= 80 else "needs an NVIDIA GPU of compute capability 8.0 or newer"


def form_of(problem: LinearProblem) -> Form:
    """Codes meet in 8 bits where scales can be applied to long sums. Otherwise both sides are scaled first."""
    weight, activation = problem.scheme.weight, problem.scheme.activation
    has_fp8 = capability(problem.target) >= 89
    if weight is None:
        return Form("float", 8 * problem.dtype.itemsize, has_fp8=has_fp8)
    dot = "wide"
    if activation and not weight.zero:
        groups = weight.group, activation.group
        if weight.number.is_integer and activation.number.is_integer:
            if groups == (0, 0) and not weight.reround and problem.inputs <= _MOST_INTEGER_INPUTS:
                dot = "int8"
        elif has_fp8 and activation.number == E4M3 and not has_zero_point(activation):
            if weight.reround:
                dot = "e4m3" if (weight.reround, weight.number, activation.group) == (E4M3, INT4, 0) else dot
            elif weight.number == E4M3 and groups in ((0, 0), (PANEL, PANEL)):
                dot = "e4m3"
    group = weight.group or (_WHOLE_ROW if weight.zero or weight.reround else 0)
    scale, run = _SCALES.get(weight.scale, "float"), 2 if dot == "wide" else 4 * (weight.number.bits == 4)
    hold = 1
    if not 90 <= capability(problem.target) < 120:
        # For the warp-wide instructions, Triton gives a thread the more values, the narrower the types on their way.
        has_bytes = bool(group) and any(dtype and dtype.itemsize == 1 for dtype in (weight.scale, weight.zero))
        hold = 4 if has_bytes and run == 2 and weight.number.bits == 4 else 2
    return Form(
        weight.number.name, weight.number.bits, dot, group, scale, bool(weight.reround), run, hold, False, has_fp8
    )


def wide_type(problem: LinearProblem, dtype: torch.dtype) -> torch.dtype:
    """A 16-bit layer multiplies in 16 bits, even if a transform hands it float32."""
    return dtype if dtype.itemsize == 2 else problem.dtype if problem.dtype.itemsize == 2 else torch.float32


def has_zero_point(spec: ActivationSpec) -> bool:
    return spec.zero_point or spec.rule is Rule.RANGE
