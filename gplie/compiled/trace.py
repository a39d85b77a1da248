"""Scalars, loops and branches that record LLVM instructions instead of computing."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from contextvars import ContextVar
from typing import Any

from llvmlite import ir
from numba.core import cgutils

from .rebinding import refuse_rebinding

REAL = ir.DoubleType()
INTEGER = ir.IntType(64)
# Fused multiply-add only: NaN marks missing data, and reassociation would undo the stable orderings.
FLAGS = ("contract",)
_MOST_DOUBLES_ON_STACK = 1024


class Recording:
    """The function being written, with the heap memory that it must give back."""

    def __init__(self, function: ir.Function) -> None:
        self.entry = ir.IRBuilder(function.append_basic_block("entry"))
        self.body = function.append_basic_block("body")
        self.builder = ir.IRBuilder(self.body)
        self.heap: list[ir.Value] = []

    def allocate(self, doubles: int) -> ir.Value:
        """Memory that lasts for the whole call."""
        if doubles <= _MOST_DOUBLES_ON_STACK:
            memory = self.entry.alloca(ir.ArrayType(REAL, doubles))
            memory.align = 32
            return self.entry.bitcast(memory, REAL.as_pointer())
        malloc = self.declare("malloc", REAL.as_pointer(), [INTEGER])
        self.heap.append(self.entry.call(malloc, [INTEGER(8 * doubles)]))
        return self.heap[-1]

    def declare(self, name: str, result: ir.Type, arguments: list[ir.Type]) -> ir.Function:
        return cgutils.get_or_insert_function(self.builder.module, ir.FunctionType(result, arguments), name)

    def finish(self) -> None:
        self.entry.branch(self.body)
        for memory in self.heap:
            self.builder.call(self.declare("free", ir.VoidType(), [REAL.as_pointer()]), [memory])
        self.builder.ret_void()


recording: ContextVar[Recording] = ContextVar("recording")


def builder() -> ir.IRBuilder:
    return recording.get().builder


def lower(number: Scalar | float, kind: ir.Type = REAL) -> ir.Value:
    """The LLVM value of a traced or a Python number, as a real or an integer."""
    if not isinstance(number, Scalar):
        return kind(float(number) if kind == REAL else int(number))
    if number.value.type == kind:
        return number.value
    return (builder().sitofp if kind == REAL else builder().fptosi)(number.value, kind)


def _are_integers(*numbers: Scalar | float) -> bool:
    return all(n.value.type == INTEGER if isinstance(n, Scalar) else isinstance(n, int) for n in numbers)


def _arithmetic(name: str, reflected: bool = False) -> Callable[[Scalar, Any], Scalar]:
    def operate(self: Scalar, other: Any) -> Scalar:
        if not isinstance(other, Scalar | float | int):
            return NotImplemented
        left, right = (other, self) if reflected else (self, other)
        if name != "div" and _are_integers(left, right):
            return Scalar(getattr(builder(), name)(lower(left, INTEGER), lower(right, INTEGER)))
        return Scalar(getattr(builder(), "f" + name)(lower(left), lower(right), flags=FLAGS))

    return operate


def _comparison(symbol: str) -> Callable[[Scalar, Scalar | float], Scalar]:
    def compare(self: Scalar, other: Scalar | float) -> Scalar:
        if _are_integers(self, other):
            return Scalar(builder().icmp_signed(symbol, self.value, lower(other, INTEGER)))
        return Scalar(builder().fcmp_ordered(symbol, lower(self), lower(other)))

    return compare


class Scalar:
    """A real, integer or truth value that is known only when the compiled code runs."""

    def __init__(self, value: ir.Value) -> None:
        self.value = value

    __add__, __radd__ = _arithmetic("add"), _arithmetic("add", reflected=True)
    __sub__, __rsub__ = _arithmetic("sub"), _arithmetic("sub", reflected=True)
    __mul__, __rmul__ = _arithmetic("mul"), _arithmetic("mul", reflected=True)
    __truediv__, __rtruediv__ = _arithmetic("div"), _arithmetic("div", reflected=True)
    __lt__, __le__ = _comparison("<"), _comparison("<=")
    __gt__, __ge__ = _comparison(">"), _comparison(">=")

    def __neg__(self) -> Scalar:
        return Scalar(builder().fneg(lower(self)))

    def __and__(self, other: Scalar) -> Scalar:
        return Scalar(builder().and_(self.value, other.value))

    def __or__(self, other: Scalar) -> Scalar:
        return Scalar(builder().or_(self.value, other.value))

    def __invert__(self) -> Scalar:
        return Scalar(builder().not_(self.value))

    def __bool__(self) -> bool:
        raise TypeError("A traced value has no truth yet: branch with `when` or `where`.")

    def select(self, if_true: Scalar | float, if_false: Scalar | float) -> Scalar:
        kind = INTEGER if _are_integers(if_true, if_false) else REAL
        return Scalar(builder().select(self.value, lower(if_true, kind), lower(if_false, kind)))

    def _call(self, name: str, *others: Scalar | float) -> Scalar:
        function = recording.get().declare(name, REAL, [REAL] * (1 + len(others)))
        return Scalar(builder().call(function, [lower(number) for number in (self, *others)]))

    # These are named as the methods of a tensor are, so that a formula runs on either.
    def abs(self) -> Scalar:
        return self._call("llvm.fabs.f64")

    def sqrt(self) -> Scalar:
        return self._call("llvm.sqrt.f64")

    def sin(self) -> Scalar:
        return self._call("llvm.sin.f64")

    def cos(self) -> Scalar:
        return self._call("llvm.cos.f64")

    def exp(self) -> Scalar:
        return self._call("llvm.exp.f64")

    def log(self) -> Scalar:
        return self._call("llvm.log.f64")

    def round(self) -> Scalar:
        return self._call("llvm.rint.f64")

    def atan2(self, other: Scalar) -> Scalar:
        return self._call("atan2", other)

    def isnan(self) -> Scalar:
        return Scalar(builder().fcmp_unordered("uno", self.value, self.value))

    def long(self) -> Scalar:
        return Scalar(lower(self, INTEGER))


class Variable:
    """A real number that carries over from one turn of a loop to the next."""

    def __init__(self, initial: Scalar | float) -> None:
        self._address = recording.get().allocate(1)
        self.set(initial)

    def get(self) -> Scalar:
        return Scalar(builder().load(self._address))

    def set(self, number: Scalar | float) -> None:
        builder().store(lower(number), self._address)


def when(condition: Scalar) -> AbstractContextManager[Any]:
    """`with when(condition):` is the traced `if`."""
    return builder().if_then(condition.value)


def loop(
    start: Any, stop: Any, reverse: bool = False, unroll: bool = False, vectorise: bool = False
) -> Iterator[Any]:
    """`for i in loop(start, stop):` is the traced `range`.

    The body is recorded once, so rebinding a name that it has read is an error: write into
    a `Variable` or a `Matrix`. With `unroll`, the bounds are Python integers and so is `i`. With `vectorise`, LLVM may
    run several turns at once.
    """
    if unroll:
        indices = range(start, stop)
        yield from reversed(indices) if reverse else indices
        return
    with cgutils.for_range(builder(), lower(stop, INTEGER), start=lower(start, INTEGER)) as counter:
        index = Scalar(counter.index)
        with refuse_rebinding(sys._getframe(1)):
            yield start + stop - 1 - index if reverse else index
        latch = builder().block
    if not vectorise:
        latch.terminator.set_metadata("llvm.loop", _leave_as_written(builder().module))


def _leave_as_written(module: ir.Module) -> ir.MDValue:
    """Stops LLVM from unrolling or vectorising a loop, which spills the rows that are vectors already."""
    hints = [["llvm.loop.unroll.disable"], ["llvm.loop.vectorize.enable", ir.IntType(1)(0)]]
    operands = [module.add_metadata(hint) for hint in hints]
    node = ir.MDValue(module, operands, name=str(len(module.metadata)))
    # LLVM identifies a loop's hints by a node whose first operand is itself.
    node.operands = (node, *operands)
    return node


def loop_while(condition: Callable[[], Scalar]) -> Iterator[None]:
    """`for _ in loop_while(lambda: ...):` is the traced `while`."""
    test, body, after = (builder().append_basic_block() for _ in range(3))
    builder().branch(test)
    builder().position_at_end(test)
    builder().cbranch(condition().value, body, after)
    builder().position_at_end(body)
    with refuse_rebinding(sys._getframe(1)):
        yield
    builder().branch(test)
    builder().position_at_end(after)
