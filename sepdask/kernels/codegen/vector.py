"""Explicit float32 vectors for numba, as LLVM instructions on raw byte addresses.

LLVM's own vectoriser does not keep a dozen sums in registers across a loop, and numba checks
signed indices for wrap-around. Emitting the instructions avoids both.
"""

import inspect
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from sepdask.kernels.codegen.jit import LANES

FLOAT_BYTES = 4
VECTOR_BYTES = FLOAT_BYTES * LANES
LINE_BYTES = 64  # of a cache line

_FLOAT, _INT, _INT32 = ir.FloatType(), ir.IntType(64), ir.IntType(32)

Value = Any  # an LLVM value, or a Python int that stands for a constant


class _PinnedLoad(ir.LoadInstr):
    """A volatile load, which llvmlite has no way to ask for."""

    def descr(self, buf: list[str]) -> None:
        super().descr(buf)
        buf[-1] = buf[-1].replace("load", "load volatile", 1)


class Emitter:
    """Writes vector instructions into the function that is being compiled."""

    def __init__(self, builder: ir.IRBuilder, lanes: int = LANES) -> None:
        self.builder, self.lanes = builder, lanes
        self._vector = ir.VectorType(_FLOAT, lanes)
        self.zero = ir.Constant(self._vector, [0.0] * lanes)

    def at(self, base: Value, index: Value, stride: Value = 1) -> Value:
        """``base + index * stride``."""
        base, index, stride = (_as_value(value) for value in (base, index, stride))
        return self.builder.add(base, self.builder.mul(index, stride))

    def integer(self, table: Value, index: Value) -> Value:
        """Element ``index`` of the int64 array at ``table``."""
        return self.builder.load(self._pointer(table, _INT, index))

    def load(self, address: Value, floats: Value = 0, *, pinned: bool = False) -> Value:
        """LLVM neither moves nor merges ``pinned`` loads, which would run it out of registers."""
        return self._load(self._vector_pointer(address, floats), pinned)

    def store(self, value: Value, address: Value, floats: Value = 0) -> None:
        self.builder.store(value, self._vector_pointer(address, floats), align=FLOAT_BYTES)

    def store_first(self, value: Value, address: Value, floats: Value = 0) -> None:
        first = self.builder.extract_element(value, _INT32(0))
        self.builder.store(first, self._pointer(address, _FLOAT, floats))

    def widened(self, address: Value, item_bytes: int, lanes: int = LANES) -> Value:
        """Floats from uint8, uint16 or float32. One lane is repeated in all."""
        item = _FLOAT if item_bytes == FLOAT_BYTES else ir.IntType(8 * item_bytes)
        pointer = self.builder.inttoptr(address, ir.VectorType(item, lanes).as_pointer())
        values = self.builder.load(pointer, align=item_bytes)
        values = self.shuffle(values, values, [lane % lanes for lane in range(LANES)])
        return values if item is _FLOAT else self.builder.uitofp(values, self._vector)

    def raise_flag(self, address: Value, lanes: Value) -> None:
        """Set the int64 at ``address`` to 1 if any of the integer ``lanes`` is not 0."""
        with self.unless_zero(self.builder.bitcast(lanes, ir.IntType(32 * LANES))):
            self.builder.store(_INT(1), self._pointer(address, _INT, 0))

    def stream(self, value: Value, address: Value, floats: Value = 0) -> None:
        """Store an aligned vector without keeping it in the caches."""
        store = self.builder.store(value, self._vector_pointer(address, floats), align=VECTOR_BYTES)
        store.set_metadata("nontemporal", self.builder.module.add_metadata([_INT32(1)]))

    def splat(self, address: Value, floats: Value = 0, *, pinned: bool = False) -> Value:
        """One float from memory, in every lane."""
        scalar = self._load(self._pointer(address, _FLOAT, floats), pinned)
        first = self.builder.insert_element(self.zero, scalar, _INT32(0))
        return self.shuffle(first, self.zero, [0] * self.lanes)

    def shuffle(self, a: Value, b: Value, lanes: Iterable[int]) -> Value:
        """The given ``lanes`` of ``a`` followed by ``b``."""
        chosen = ir.Constant(ir.VectorType(_INT32, self.lanes), list(lanes))
        return self.builder.shuffle_vector(a, b, chosen)

    def at_least(self, value: Value, floor: Value) -> Value:
        """The larger of the two; a NaN in ``value`` stays."""
        return self.builder.select(self.builder.fcmp_ordered(">", floor, value), floor, value)

    def at_most(self, value: Value, top: Value) -> Value:
        return self.builder.select(self.builder.fcmp_ordered("<", top, value), top, value)

    def prefetch(self, address: Value, floats: Value = 0, *, far: bool = False) -> None:
        """Start to fetch a cache line; if ``far``, only to the second level. It never faults."""
        pointer = self._pointer(address, _FLOAT, floats)
        kind = ir.FunctionType(ir.VoidType(), [pointer.type, _INT32, _INT32, _INT32])
        function = cgutils.get_or_insert_function(self.builder.module, kind, "llvm.prefetch.p0")
        self.builder.call(function, [pointer, _INT32(0), _INT32(2 if far else 3), _INT32(1)])

    def prefetch_lines(self, address: Value, n_bytes: int, *, far: bool = False) -> None:
        for line in range(0, n_bytes, LINE_BYTES):
            self.prefetch(self.at(address, line), far=far)

    def unless_zero(self, integer: Value) -> AbstractContextManager[None]:
        return self.builder.if_then(self.builder.icmp_unsigned("!=", integer, integer.type(0)))

    def copy(self, source: Value, target: Value, floats: Value) -> None:
        to, start = (self._pointer(address, _FLOAT, 0) for address in (target, source))
        cgutils.raw_memcpy(self.builder, to, start, floats, FLOAT_BYTES)

    def accumulator(self, start: Value) -> Value:
        """A running sum, which LLVM keeps in a register."""
        return cgutils.alloca_once_value(self.builder, start)

    def product_sum(self, a: Value, b: Value, c: Value) -> Value:
        """``a * b + c`` with one rounding. A CPU without FMA gets the same bits, slowly."""
        kind = ir.FunctionType(self._vector, [self._vector] * 3)
        name = f"llvm.fma.v{self.lanes}f32"
        fma = cgutils.get_or_insert_function(self.builder.module, kind, name)
        return self.builder.call(fma, [a, b, c])

    def add_product(self, accumulator: Value, a: Value, b: Value) -> None:
        self.builder.store(self.product_sum(a, b, self.total(accumulator)), accumulator)

    def pin(self, accumulator: Value) -> None:
        """Finish the sum so far before any later pinned load, where registers are few (AVX)."""
        if LANES == 8:
            kind, total = ir.FunctionType(self._vector, [self._vector]), self.total(accumulator)
            pinned = self.builder.asm(kind, "", "=x,0", [total], side_effect=True)
            self.builder.store(pinned, accumulator)

    def total(self, accumulator: Value) -> Value:
        return self.builder.load(accumulator)

    @contextmanager
    def loop(self, start: Value, stop: Value, step: int = 1) -> Iterator[Value]:
        """``range(start, stop, step)``, never unrolled: that would spill the sums to memory."""
        builder = self.builder
        counter = cgutils.alloca_once_value(builder, _as_value(start))
        body, after = builder.append_basic_block("loop"), builder.append_basic_block("after")

        def continue_from(index: Value) -> ir.Instruction:
            builder.store(index, counter)
            return builder.cbranch(builder.icmp_signed("<", index, _as_value(stop)), body, after)

        continue_from(_as_value(start))
        builder.position_at_end(body)
        index = builder.load(counter)
        yield index
        continue_from(self.at(index, step)).set_metadata("llvm.loop", self._no_unrolling())
        builder.position_at_end(after)

    def _load(self, pointer: Value, pinned: bool) -> Value:
        value = self.builder.load(pointer, align=FLOAT_BYTES)
        if pinned:
            value.__class__ = _PinnedLoad
        return value

    def _no_unrolling(self) -> ir.MDValue:
        module = self.builder.module
        hint = module.add_metadata(["llvm.loop.unroll.disable"])
        node = ir.MDValue(module, [], name=str(len(module.metadata)))
        node.operands = (node, hint)  # LLVM wants a loop's node to name itself first
        return node

    def _pointer(self, address: Value, kind: ir.Type, index: Value) -> Value:
        base = self.builder.inttoptr(address, kind.as_pointer())
        return self.builder.gep(base, [_as_value(index)])

    def _vector_pointer(self, address: Value, floats: Value) -> Value:
        return self.builder.bitcast(
            self._pointer(address, _FLOAT, floats), self._vector.as_pointer()
        )


def _as_value(value: Value) -> Value:
    return _INT(value) if isinstance(value, int) else value


def kernel_call(declare: Callable[..., Any]) -> Any:
    """numba's ``intrinsic``. Kernels call the result without ``declare``'s first argument."""
    return intrinsic(declare)


@kernel_call
def integer_at(_context: Any, _table: Any, _index: Any) -> Any:
    """`Emitter.integer`, for kernels."""

    def generate(_context: Any, builder: ir.IRBuilder, _signature: Any, arguments: Any) -> Value:
        return Emitter(builder).integer(*arguments)

    return types.int64(types.int64, types.int64), generate


def emitted(emit: Callable[..., None]) -> Any:
    """Turn ``emit(emitter, *integers)`` into a function of those integers that kernels can call."""
    parameters = list(inspect.signature(emit).parameters.values())

    def generate(_context: Any, builder: ir.IRBuilder, _signature: Any, arguments: Any) -> None:
        emit(Emitter(builder), *arguments)

    def declare(_context: Any, *_arguments: Any) -> Any:
        return types.void(*[types.int64] * (len(parameters) - 1)), generate

    declare.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    declare.__name__ = emit.__name__
    return kernel_call(declare)
