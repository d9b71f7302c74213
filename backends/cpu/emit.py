"""A small language for vector code, on llvmlite. LLVM cuts wide vectors to the processor's registers."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from operator import add
from typing import Any, TypeAlias

from llvmlite import ir
from numba.core import cgutils

I8, I16, I32, I64 = (ir.IntType(bits) for bits in (8, 16, 32, 64))
F16, F32 = ir.HalfType(), ir.FloatType()
Operand: TypeAlias = "Value | float"


def _arithmetic(integer: str, floating: str = "", swapped: bool = False) -> Callable[["Value", Operand], "Value"]:
    def operator(self: "Value", other: Operand) -> "Value":
        left, right = self.matched(other)[:: -1 if swapped else 1]
        return self.code.op(floating if self.element == F32 else integer, left, right)

    return operator


def _comparison(relation: str) -> Callable[["Value", Operand], "Value"]:
    def operator(self: "Value", other: Operand) -> "Value":
        return self.code.op("fcmp_ordered" if self.element == F32 else "icmp_signed", relation, *self.matched(other))

    return operator


class Value:
    """A scalar, a vector or an address. Numbers and scalars are repeated to match a vector."""

    def __init__(self, code: "Code", value: Any) -> None:
        self.code, self.ir = code, value
        self.lanes: int = getattr(value.type, "count", 0)
        self.element = value.type.element if self.lanes else value.type

    def __add__(self, other: Operand) -> "Value":
        if isinstance(self.element, ir.PointerType):
            return Value(self.code, self.code.builder.gep(self.ir, [self.code.constant(other, I64).ir]))
        return _arithmetic("add", "fadd")(self, other)

    __radd__ = __add__
    __sub__, __rsub__ = _arithmetic("sub", "fsub"), _arithmetic("sub", "fsub", swapped=True)
    __mul__ = __rmul__ = _arithmetic("mul", "fmul")
    __truediv__, __rtruediv__ = _arithmetic("", "fdiv"), _arithmetic("", "fdiv", swapped=True)
    __floordiv__ = _arithmetic("udiv")
    __and__, __or__, __xor__ = _arithmetic("and_"), _arithmetic("or_"), _arithmetic("xor")
    __lshift__, __rshift__, signed_shift = _arithmetic("shl"), _arithmetic("lshr"), _arithmetic("ashr")
    __lt__, __gt__, equals = _comparison("<"), _comparison(">"), _comparison("==")

    def matched(self, other: Operand) -> tuple["Value", "Value"]:
        other = self.code.constant(other, self.element)
        return self.repeat(other.lanes), other.repeat(self.lanes)

    def repeat(self, lanes: int) -> "Value":
        if self.lanes or not lanes:
            return self
        return self.code.op("insert_element", ir.VectorType(self.element, 1)(None), self, I32(0)).pick([0] * lanes)

    def pick(self, lanes: Sequence[int], more: "Value | None" = None) -> "Value":
        """Lanes by their index, in this vector followed by `more`."""
        return self.code.op("shuffle_vector", self, more or self, ir.VectorType(I32, len(lanes))(list(lanes)))

    def split(self, parts: int) -> list["Value"]:
        size = self.lanes // parts
        return [self.pick(range(start, start + size)) for start in range(0, self.lanes, size)]

    def bits(self, element: Any) -> "Value":
        """The same bits as elements of another type."""
        lanes = self.lanes * _width(self.element) // _width(element)
        return self.code.op("bitcast", self, _type(element, lanes))

    def to(self, element: Any, signed: bool = True) -> "Value":
        """The same values in another type."""
        if element == self.element:
            return self
        widens = _width(element) > _width(self.element)
        instruction = {
            (True, True): ("sext" if signed else "zext") if widens else "trunc",
            (True, False): "sitofp",
            (False, True): "fptosi",
            (False, False): "fpext" if widens else "fptrunc",
        }[isinstance(self.element, ir.IntType), isinstance(element, ir.IntType)]
        return self.code.op(instruction, self, _type(element, self.lanes))

    def where(self, condition: "Value", otherwise: Operand) -> "Value":
        return self.code.op("select", condition, *(side.repeat(condition.lanes) for side in self.matched(otherwise)))

    def at_least(self, floor: Operand) -> "Value":
        """NaN stays NaN."""
        value, limit = self.matched(floor)
        return limit.where(limit > value, value)

    def at_most(self, ceiling: Operand) -> "Value":
        value, limit = self.matched(ceiling)
        return limit.where(limit < value, value)

    def multiply_add(self, factor: Operand, addend: Operand) -> "Value":
        left, right = self.matched(factor)
        name = f"fmuladd.v{left.lanes}f32" if left.lanes else "fmuladd.f32"
        return self.code.call(name, left.ir.type, left, right, left.matched(addend)[1])

    def reduce(self, combine: Callable[["Value", "Value"], "Value"]) -> "Value":
        if self.lanes > 1:
            return combine(*self.split(2)).reduce(combine)
        return self.code.op("extract_element", self, I32(0))

    def load(self, element: Any, lanes: int = 0) -> "Value":
        return Value(self.code, self.code.builder.load(self._pointer_to(_type(element, lanes)), align=1))

    def store(self, value: "Value") -> None:
        self.code.builder.store(value.ir, self._pointer_to(value.ir.type), align=1)

    def address(self) -> "Value":
        return self.code.op("inttoptr", self, I8.as_pointer())

    def prefetch(self) -> None:
        """Ask for this address's line in the second-level cache. An address past the data does no harm."""
        self.code.call("prefetch.p0", ir.VoidType(), self, *(self.code.constant(n, I32) for n in (0, 2, 1)))

    def copy_from(self, source: "Value", nbytes: "Value") -> None:
        cgutils.raw_memcpy(self.code.builder, self.ir, source.ir, nbytes.ir, 1)

    def _pointer_to(self, kind: Any) -> Any:
        return self.code.builder.bitcast(self.ir, kind.as_pointer())


class Variable:
    """A value that a loop or a branch changes."""

    def __init__(self, initial: Value) -> None:
        self._code = initial.code
        self._slot = cgutils.alloca_once(self._code.builder, initial.ir.type)
        self.value = initial

    @property
    def value(self) -> Value:
        return self._code.op("load", self._slot)

    @value.setter
    def value(self, value: Value) -> None:
        self._code.builder.store(value.ir, self._slot)


class Code:
    """The function being written."""

    def __init__(self, builder: Any) -> None:
        self.builder = builder

    def op(self, instruction: str, *operands: Any) -> Value:
        return Value(self, getattr(self.builder, instruction)(*(getattr(item, "ir", item) for item in operands)))

    def call(self, intrinsic: str, result: Any, *arguments: Value) -> Value:
        signature = ir.FunctionType(result, [argument.ir.type for argument in arguments])
        function = cgutils.get_or_insert_function(self.builder.module, signature, f"llvm.{intrinsic}")
        return self.op("call", function, [argument.ir for argument in arguments])

    def keep(self, value: Value) -> Value:
        """Have an x86 register hold this now. LLVM would reorder integer sums, and run out of registers."""
        kind = ir.FunctionType(value.ir.type, [value.ir.type])
        return self.op("asm", kind, "", "=x,0", [value.ir], False)

    def forget_memory(self) -> None:
        """Keep LLVM from holding stored values in registers that a loop needs."""
        self.op("asm", ir.FunctionType(ir.VoidType(), []), "", "~{memory}", [], True)

    def constant(self, number: Operand, element: Any, lanes: int = 0) -> Value:
        return (number if isinstance(number, Value) else Value(self, element(number))).repeat(lanes)

    def vector(self, numbers: Sequence[float], element: Any) -> Value:
        return Value(self, ir.VectorType(element, len(numbers))(list(numbers)))

    def buffer(self, nbytes: int) -> Value:
        return Value(self, cgutils.alloca_once(self.builder, I8, nbytes))

    @contextmanager
    def loop(self, start: Operand, stop: Operand, step: Operand = 1) -> Iterator[Value]:
        bounds = (self.constant(bound, I64).ir for bound in (start, stop, step))
        with cgutils.for_range_slice(self.builder, *bounds) as (index, _):
            yield Value(self, index)
            latch = self.builder.block
        # The generators unroll what is worth it, and LLVM's own unrolling would only slow compiling.
        module = self.builder.module
        hint = module.add_metadata([ir.MetaDataString(module, "llvm.loop.unroll.disable")])
        node = ir.values.MDValue(module, [], str(len(module.metadata)))
        node.operands = (node, hint)
        latch.terminator.set_metadata("llvm.loop", node)

    def fold(
        self, size: Operand, lanes: int, term: Callable[[Value], Value], combine: Callable[..., Value] = add,
        element: Any = F32,
    ) -> Value:  # fmt: skip
        """Combine zero and the vectors `term(k)`, for every `lanes`-th k below `size`, into one number."""
        total = Variable(self.constant(0, element, lanes))
        with self.loop(0, size, lanes) as k:
            total.value = combine(total.value, term(k))
        return total.value.reduce(combine)

    def when(self, condition: Value) -> Any:
        return self.builder.if_then(condition.ir)


def join(parts: Sequence[Value]) -> Value:
    """One vector out of a power of two of equal ones."""
    if len(parts) == 1:
        return parts[0]
    left, right = join(parts[: len(parts) // 2]), join(parts[len(parts) // 2 :])
    return left.pick(range(2 * left.lanes), right)


def _type(element: Any, lanes: int) -> Any:
    return ir.VectorType(element, lanes) if lanes else element


def _width(element: Any) -> int:
    return element.width if isinstance(element, ir.IntType) else 16 if element == F16 else 32
