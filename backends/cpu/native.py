"""Compiling through Numba with a cache on disk, and what compiled code needs to call other code."""

import threading
from collections.abc import Callable
from functools import cache
from inspect import signature
from pathlib import Path
from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from mixedq.backends.cpu.emit import I64, Code, Value
from mixedq.backends.cpu.isa import host_features
from mixedq.backends.memo import digest, source_digest
from mixedq.schemes import Weight

_GENERATORS: dict[str, tuple[Callable[..., None], object]] = {}
_COMPILED: dict[str, Any] = {}  # a function's machine code lives as long as its object
_LOCK = threading.RLock()


def compiled(function: Callable[..., Any], arguments: int, *identity: object) -> Any:
    """A C function of 64-bit integers. It returns 0 if it raises."""
    key = digest(function.__name__, *identity, _version())
    with _LOCK:
        if key not in _COMPILED:
            # Numba names cache files after the function, and notices changes only to that function's own file.
            function.__qualname__ = f"{function.__name__}_{key}"
            kind = types.int64(*[types.int64] * arguments)
            try:
                _COMPILED[key] = numba.cfunc(kind, cache=True, error_model="numpy")(function)
            except (RuntimeError, OSError):  # no folder can be written
                _COMPILED[key] = numba.cfunc(kind, error_model="numpy")(function)
        return _COMPILED[key]


@cache
def generated(generator: Callable[..., None], description: object) -> int:
    """The address of the function that `generator(code, description, *arguments)` writes. It takes their address."""
    key = digest(generator.__name__, description)
    _GENERATORS[key] = generator, description

    def function(arguments: int) -> int:
        _generate(key, arguments)
        return 1

    function.__name__ = generator.__name__
    return compiled(function, 1, key).address


@cache
def _version() -> str:
    folders = Path(__file__).parent, Path(Weight.linear.__code__.co_filename).parent
    return digest(*map(source_digest, folders), numba.__version__, host_features())


@intrinsic(prefer_literal=True)
def _generate(typing: Any, key: Any, arguments: Any) -> Any:
    def emit(context: Any, builder: Any, kind: Any, values: Any) -> None:
        generator, description = _GENERATORS[key.literal_value]
        code = Code(builder)
        block, count = Value(code, values[1]).address(), len(signature(generator).parameters) - 2
        generator(code, description, *((block + 8 * index).load(I64) for index in range(count)))

    return types.void(key, types.int64), emit


@intrinsic
def call_c(typing: Any, function: Any, arguments: Any) -> Any:
    """Call a C function that takes integers and addresses."""

    def emit(context: Any, builder: Any, kind: Any, values: Any) -> Any:
        pointer = ir.FunctionType(I64, [I64] * len(arguments)).as_pointer()
        return builder.call(builder.inttoptr(values[0], pointer), cgutils.unpack_tuple(builder, values[1]))

    return types.int64(types.int64, types.UniTuple(types.int64, len(arguments))), emit


def view_as(kind: np.dtype) -> Any:
    """A function from an address to the record there, or to an array of numbers there."""
    element = numba.from_dtype(kind)
    result = element if kind.names else types.CPointer(element)

    @intrinsic
    def view(typing: Any, address: Any) -> Any:
        def emit(context: Any, builder: Any, kind: Any, values: Any) -> Any:
            return builder.inttoptr(values[0], context.get_value_type(result))

        return result(types.int64), emit

    return view


@intrinsic
def take_ticket(typing: Any, address: Any) -> Any:
    """Add 1 to a counter that threads share, and return what it was."""

    def emit(context: Any, builder: Any, kind: Any, values: Any) -> Any:
        return builder.atomic_rmw("add", builder.inttoptr(values[0], I64.as_pointer()), I64(1), "monotonic")

    return types.int64(types.int64), emit


malloc = types.ExternalFunction("malloc", types.int64(types.int64))
free = types.ExternalFunction("free", types.void(types.int64))
