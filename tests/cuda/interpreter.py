"""Triton's interpreter, switched on for a block of code and made stricter.

As shipped it rounds casts unlike a GPU, multiplies bfloat16 as integers and knows no PTX. Here torch does the casts,
and the few PTX instructions that the kernels use follow the ISA's definition. An access outside the launch's tensors
is an error, and a masked load without `other` gives NaN.
"""

from contextlib import ExitStack, contextmanager
from functools import cache
from types import SimpleNamespace
from unittest.mock import patch

import numpy as np
import torch
import triton.language as tl
from triton.runtime import interpreter
from triton.runtime.interpreter import InterpretedFunction, InterpreterBuilder, TensorHandle
from triton.runtime.jit import JITFunction

FLOATS = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16, "fp8e4nv": torch.float8_e4m3fn}
_cast, _load, _store = (
    InterpreterBuilder.cast_impl,
    InterpreterBuilder.create_masked_load,
    interpreter._interpreter.store,
)
_spans = []


def _tensor(handle):
    tensor = torch.from_numpy(np.array(handle.data, order="C"))
    return tensor.view(FLOATS[handle.dtype.scalar.name]) if handle.dtype.scalar.is_floating() else tensor


def _handle(tensor, dtype):
    return TensorHandle(tensor.contiguous().view(torch.uint8).numpy().view(interpreter._get_np_dtype(dtype)), dtype)


def _convert(self, source, dtype, rounding=None):
    if not dtype.scalar.is_floating():
        return _cast(self, source, dtype)
    values = _tensor(source).float()
    if dtype.scalar.is_fp8():
        values = values.clamp(-448, 448)  # cvt.rn.satfinite
    return _handle(values.to(FLOATS[dtype.scalar.name]), dtype.scalar)


def _dot(self, a, b, sums, precision, imprecise):
    product = _tensor(a).double() @ _tensor(b).double()
    return TensorHandle(product.numpy().astype(sums.data.dtype) + sums.data, sums.dtype.scalar)


def _assembly(self, code, constraints, values, types, is_pure, pack):
    first, dtype = values[0].data, torch.bfloat16 if "bf16x2" in code else torch.float16
    match code.replace("bf16x2", "f16x2"):
        case "mov.b32 {$0, _}, $1;":
            result = TensorHandle(first.astype(np.int16), tl.int16)
        case "mov.b32 {_, $0}, $1;":
            result = TensorHandle((first >> 16).astype(np.int16), tl.int16)
        case "and.b32 $0, $1, 0xF0F0F0F0;":
            result = TensorHandle((first.view(np.uint32) & 0xF0F0F0F0).view(np.int8), tl.int8)
        case "shl.b32 $0, $1, 4; and.b32 $0, $0, 0xF0F0F0F0;":
            result = TensorHandle(((first.view(np.uint32) << 4) & 0xF0F0F0F0).view(np.int8), tl.int8)
        case "lop3.b32 $0, $1, $2, $3, 0x6A;":
            a, b, c = (value.data for value in values)
            terms = [
                (a if i & 4 else ~a) & (b if i & 2 else ~b) & (c if i & 1 else ~c) for i in range(8) if 0x6A >> i & 1
            ]
            result = TensorHandle(np.bitwise_or.reduce(terms), tl.int32)
        case "cvt.rn.f16x2.f32 $0, $1, $1;":
            result = _handle(_tensor(values[0]).to(dtype).repeat_interleave(2, -1), tl.int32)
        case "fma.rn.f16x2 $0, $1, $2, $3;":
            a, b, c = (_tensor(value).view(dtype).double() for value in values)
            result = _handle((a * b + c).to(dtype), tl.int32)
        case four if "cvt.rn.satfinite.e4m3x2.f32" in four:
            result = _convert(self, values[0], tl.float8e4nv)
        case _:
            raise NotImplementedError(code)
    return SimpleNamespace(get_result=lambda index: result)


def _check_bounds(pointers, mask):
    used = pointers.data[np.broadcast_to(mask.data != 0, pointers.data.shape)]
    if used.size and not any(start <= int(used.min()) and int(used.max()) < stop for start, stop in _spans):
        raise IndexError("an access lies outside the tensors of the launch")


def _checked_load(self, pointers, mask, other, *hints):
    _check_bounds(pointers, mask)
    if other is None:
        dtype = pointers.get_element_ty()
        poison = np.full(pointers.data.size * dtype.primitive_bitwidth // 8, 0xFF, np.uint8)
        other = TensorHandle(poison.view(interpreter._get_np_dtype(dtype)).reshape(pointers.data.shape), dtype)
    return _load(self, pointers, mask, other, *hints)


def _checked_store(self, pointers, values, mask, *hints):
    _check_bounds(pointers, mask)
    return _store(pointers.data, values.data, mask.data)


def _tensors(arguments):
    for argument in arguments:
        if isinstance(argument, tuple):
            yield from _tensors(argument)
        elif isinstance(argument, torch.Tensor):
            yield argument


@cache
def _interpreted(function):
    return InterpretedFunction(function)


def _launch(self, *arguments, **options):
    _spans[:] = [(tensor.data_ptr(), tensor.data_ptr() + tensor.nbytes) for tensor in _tensors(arguments)]
    scope = interpreter._patch_lang(tl.sum.fn)  # the standard library reaches the builtins by another name
    try:
        with np.errstate(all="ignore"):
            _interpreted(self.fn).run(*arguments, **options)
    finally:
        scope.restore()


def _call(self, *arguments, **options):
    return _interpreted(self.fn).rewrite()(*arguments, **options)


def _in_order():
    """Interpreted launches never overlap."""


@contextmanager
def interpreting():
    corrections = {
        "cast_impl": _convert,
        "create_fp_to_fp": _convert,
        "create_dot": _dot,
        "create_inline_asm": _assembly,
        "create_masked_load": _checked_load,
        "create_masked_store": _checked_store,
    }
    with ExitStack() as stack:
        stack.enter_context(patch.multiple(InterpreterBuilder, **corrections))
        stack.enter_context(patch.multiple(JITFunction, run=_launch, __call__=_call))
        stack.enter_context(patch.multiple(tl.extra.cuda, gdc_wait=_in_order, gdc_launch_dependents=_in_order))
        yield
