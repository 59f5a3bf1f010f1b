"""Linear algebra on rows of floats at raw byte addresses, for matching pursuit.

Lengths are rounded up to whole blocks, so rows are padded with zeros. The order of every sum
follows the block and not the vector width, so results are the same on every CPU.
"""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import extending, types
from numba.core import cgutils

from sepdask.kernels.codegen.jit import LANES
from sepdask.kernels.codegen.vector import FLOAT_BYTES, Emitter, Value, emitted

BLOCK = 64
PRODUCT_ROWS = 4
"""``multiply`` rounds its number of rows up to a multiple of this."""

_LINE = 16  # floats in a cache line
_VECTORS = range(0, BLOCK, LANES)
_PRODUCT_VECTORS = 4 if LANES == 16 else 2  # AVX-512 has twice the registers
_FLOAT, _INT32 = ir.FloatType(), ir.IntType(32)
_INTS = ir.VectorType(_INT32, LANES)

intrinsic: Any = extending.intrinsic  # its type hints keep the context among the arguments


def padded_rows(n_rows: int, length: int) -> np.ndarray:
    """Aligned rows of zeros, whole blocks and a line long: a power of two would thrash caches."""
    pitch = -(-length // BLOCK) * BLOCK + _LINE
    flat = np.zeros(n_rows * pitch + _LINE, np.float32)
    first = -flat.ctypes.data // FLOAT_BYTES % _LINE
    return flat[first : first + n_rows * pitch].reshape(n_rows, pitch)


@intrinsic
def read(_context: Any, address: Any, index: Any) -> Any:
    """Float ``index`` of the row at ``address``."""

    def generate(_context: Any, builder: ir.IRBuilder, _signature: Any, arguments: Any) -> Value:
        return builder.load(_element(builder, *arguments))

    return types.float32(types.int64, types.int64), generate


@intrinsic
def write(_context: Any, address: Any, index: Any, value: Any) -> Any:
    def generate(_context: Any, builder: ir.IRBuilder, _signature: Any, arguments: Any) -> None:
        builder.store(arguments[2], _element(builder, *arguments[:2]))

    return types.void(types.int64, types.int64, types.float32), generate


@intrinsic
def dot(_context: Any, first: Any, second: Any, length: Any) -> Any:
    """A sum for each place in the block; then the upper half is added to the lower, and so on."""

    def generate(_context: Any, builder: ir.IRBuilder, _signature: Any, arguments: Any) -> Value:
        e, (first, second, length) = Emitter(builder), arguments
        sums = [e.accumulator(e.zero) for _ in _VECTORS]
        with e.loop(0, length, BLOCK) as start:
            for total, v in zip(sums, _VECTORS, strict=True):
                at = e.at(start, v)
                e.add_product(total, e.load(first, at), e.load(second, at))
        parts = [e.total(total) for total in sums]
        while half := len(parts) // 2:
            parts = [builder.fadd(parts[i], parts[i + half]) for i in range(half)]
        total, half = parts[0], LANES
        while half := half // 2:
            upper = ir.Constant(_INTS, [lane ^ half for lane in range(LANES)])
            total = builder.fadd(total, builder.shuffle_vector(total, total, upper))
        return builder.extract_element(total, _INT32(0))

    return types.float32(types.int64, types.int64, types.int64), generate


@intrinsic
def largest(_context: Any, row: Any, length: Any) -> Any:
    """The index of the first value of the largest magnitude."""

    def generate(_context: Any, builder: ir.IRBuilder, _signature: Any, arguments: Any) -> Value:
        e, (row, length) = Emitter(builder), arguments
        most = ir.Constant(_INTS, [2**31 - 1] * LANES)
        peaks, places = (e.accumulator(ir.Constant(_INTS, [0] * LANES)) for _ in range(2))
        indices = e.accumulator(ir.Constant(_INTS, list(range(LANES))))
        with e.loop(0, length, BLOCK) as start:
            for v in _VECTORS:
                # Without their signs, floats are ordered like their bits.
                bits = builder.and_(builder.bitcast(e.load(row, e.at(start, v)), _INTS), most)
                higher = builder.icmp_signed(">", bits, e.total(peaks))
                builder.store(builder.select(higher, e.total(indices), e.total(places)), places)
                builder.store(builder.select(higher, bits, e.total(peaks)), peaks)
                step = ir.Constant(_INTS, [LANES] * LANES)
                builder.store(builder.add(e.total(indices), step), indices)
        peak = _in_every_lane(builder, _reduce(builder, "smax", e.total(peaks)))
        at_peak = builder.icmp_signed("==", e.total(peaks), peak)
        first = _reduce(builder, "smin", builder.select(at_peak, e.total(places), most))
        return builder.zext(first, ir.IntType(64))

    return types.int64(types.int64, types.int64), generate


def _element(builder: ir.IRBuilder, address: Value, index: Value) -> Value:
    return builder.gep(builder.inttoptr(address, _FLOAT.as_pointer()), [index])


def _reduce(builder: ir.IRBuilder, operation: str, vector: Value) -> Value:
    name, kind = f"llvm.vector.reduce.{operation}.v{LANES}i32", ir.FunctionType(_INT32, [_INTS])
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, name), [vector])


def _in_every_lane(builder: ir.IRBuilder, value: Value) -> Value:
    zeros = ir.Constant(_INTS, [0] * LANES)
    return builder.shuffle_vector(builder.insert_element(zeros, value, _INT32(0)), zeros, zeros)


def _combiner(from_zero: bool) -> Any:
    @emitted
    def combine_rows(
        e: Emitter,
        target: Value,
        base: Value,
        rows: Value,
        pitch: Value,
        weights: Value,
        weight_stride: Value,
        n_rows: Value,
        length: Value,
    ) -> None:
        with e.loop(0, length, BLOCK) as start:
            places = [e.at(start, v) for v in _VECTORS]
            sums = [e.accumulator(e.zero if from_zero else e.load(base, at)) for at in places]
            with e.loop(0, n_rows) as row:
                weight = e.splat(e.at(weights, row, weight_stride))
                for total, at in zip(sums, places, strict=True):
                    e.add_product(total, weight, e.load(e.at(rows, row, pitch), at))
            for total, at in zip(sums, places, strict=True):
                e.store(e.total(total), target, at)

    return combine_rows


add_rows = _combiner(from_zero=False)
"""``target = base + sum(weights[r] * rows[r])``."""

sum_rows = _combiner(from_zero=True)
"""``target = sum(weights[r] * rows[r])``; ``base`` is not read."""


@emitted
def sum_products(
    e: Emitter,
    target: Value,
    first: Value,
    first_pitch: Value,
    second: Value,
    second_pitch: Value,
    n_rows: Value,
    length: Value,
) -> None:
    """``target[i] = sum(first[r, i] * second[r, i])``."""
    with e.loop(0, length, BLOCK) as start:
        sums = [e.accumulator(e.zero) for _ in _VECTORS]
        with e.loop(0, n_rows) as row:
            a, b = e.at(first, row, first_pitch), e.at(second, row, second_pitch)
            for total, v in zip(sums, _VECTORS, strict=True):
                e.add_product(total, e.load(a, e.at(start, v)), e.load(b, e.at(start, v)))
        for total, v in zip(sums, _VECTORS, strict=True):
            e.store(e.total(total), target, e.at(start, v))


@emitted
def multiply(
    e: Emitter,
    target: Value,
    left: Value,
    left_pitch: Value,
    n_rows: Value,
    right: Value,
    pitch: Value,
    n_terms: Value,
    length: Value,
) -> None:
    """``target = left @ right``, where ``target`` and ``right`` share one ``pitch``.

    Unlike ``sums.mix``, it reads ``left`` by rows, which is how patches arrive.
    """
    vectors = range(0, _PRODUCT_VECTORS * LANES, LANES)
    with e.loop(0, length, vectors.stop) as start, e.loop(0, n_rows, PRODUCT_ROWS) as first:
        rows = [e.at(first, r) for r in range(PRODUCT_ROWS)]
        sums = [[e.accumulator(e.zero) for _ in vectors] for _ in rows]
        with e.loop(0, n_terms) as term:
            address = e.at(e.at(right, term, pitch), start, FLOAT_BYTES)
            values = [e.load(address, v) for v in vectors]
            for row, row_sums in zip(rows, sums, strict=True):
                weight = e.splat(e.at(left, row, left_pitch), term)
                for total, value in zip(row_sums, values, strict=True):
                    e.add_product(total, weight, value)
        for row, row_sums in zip(rows, sums, strict=True):
            for total, v in zip(row_sums, vectors, strict=True):
                e.store(e.total(total), e.at(target, row, pitch), e.at(start, v))
