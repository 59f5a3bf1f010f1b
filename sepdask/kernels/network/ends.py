"""The operations that bring an image's voxels into a network, and take its outputs out."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
from llvmlite import ir

from sepdask.kernels.codegen.vector import FLOAT_BYTES, Emitter, Value
from sepdask.kernels.network.compression import compress
from sepdask.kernels.network.program import Operation, Step
from sepdask.kernels.network.tensors import GROUP, Operands, Tensor, View, constant, least
from sepdask.kernels.separable.load_rows import LIMIT

_NO_REACH = (0, 0, 0)
_ROWS_AHEAD = 2
_QUARTER = 4  # lanes


def is_readable(data: np.ndarray) -> bool:
    """Whether `normalise` can read ``data`` (C, *spatial) where it lies."""
    is_number = data.dtype.kind in "iu" or data.dtype in (np.float32, np.float64)
    return is_number and data.dtype.isnative and data.strides[-1] == data.itemsize


def normalise(target: Tensor, data: Tensor, dtype: np.dtype, scaling: np.ndarray) -> Step:
    """Shift, scale and clip, by ``scaling`` (C, 2) of float32. NaN and infinity become 0.

    Two more columns hold the `curves` that then compress the values.
    """
    variant = (dtype.kind, dtype.itemsize, *scaling.shape)
    operation = Operation(_normalise, variant, (target, data, scaling.ctypes.data))
    return Step([operation], {data: _NO_REACH}, [target])


def write_planar(target: Tensor, source: Tensor, mixed_by: tuple[int, int] | None) -> Step:
    """Copy the first channels, or mix them by a packed matrix: its address, and its columns."""
    address, n_columns = mixed_by or (0, 0)
    variant = (target.width, source.width, n_columns)
    operation = Operation(_write_planar, variant, (target, source, address))
    return Step([operation], {source: _NO_REACH}, [target])


def _as_floats(e: Emitter, kind: str, item_bytes: int, address: Value) -> Value:
    floats = {4: ir.FloatType(), 8: ir.DoubleType()}
    item = floats[item_bytes] if kind == "f" else ir.IntType(8 * item_bytes)
    pointer = e.builder.inttoptr(address, ir.VectorType(item, e.lanes).as_pointer())
    cast = {"u": e.builder.uitofp, "i": e.builder.sitofp, "f": e.builder.fptrunc}[kind]
    return cast(e.builder.load(pointer, align=1), e.zero.type)


def _normalise(
    e: Emitter, variant: tuple[str, int, int, int], addresses: Value, tensors: Value, z: Value
) -> None:
    operands, (kind, item_bytes, n_channels, n_columns) = Operands(e, addresses, tensors), variant
    target, data, scaling = operands.view(), operands.view(), operands.integer()
    planes, builder = (target.plane_at(z), data.plane_at(z)), e.builder

    def convert(e: Emitter, y: Value, x: Value) -> None:
        offset, scale, *curve = (
            e.splat(scaling, e.at(k, channel, n_columns)) for k in range(n_columns)
        )
        row = e.at(data.row_at(planes[1], y), channel, data.channel)
        e.prefetch(e.at(e.at(row, _ROWS_AHEAD, data.row), x, item_bytes))
        values = _as_floats(e, kind, item_bytes, e.at(row, x, item_bytes))
        scaled = builder.fmul(builder.fsub(values, offset), scale)
        low, high = (constant(e, sign * float(LIMIT)) for sign in (-1, 1))
        scaled = e.at_most(e.at_least(scaled, low), high)
        if kind == "f":
            is_bad = builder.fcmp_unordered("!=", builder.fsub(values, values), e.zero)
            scaled = builder.select(is_bad, e.zero, scaled)
        scaled = compress(e, scaled, *curve) if curve else scaled
        e.store(scaled, e.at(target.row_at(planes[0], y), channel, target.channel), x)

    with e.loop(0, n_channels) as channel:
        _in_vectors(e, target, convert)


def _write_planar(
    e: Emitter, widths: tuple[int, int, int], addresses: Value, tensors: Value, z: Value
) -> None:
    operands, (n_out, n_in, n_columns) = Operands(e, addresses, tensors), widths
    target, source, matrix = operands.view(), operands.view(), operands.integer()
    planes = target.plane_at(z), source.plane_at(z)

    def write(e: Emitter, y: Value, x: Value) -> None:
        """A vector holds one channel of many voxels, so a single output still fills it."""
        voxels = e.at(source.row_at(planes[1], y), x, n_in * FLOAT_BYTES)
        inputs = _by_channel(e, voxels, n_in)
        for k in range(n_out):
            value = e.splat(matrix, n_in * n_columns + k) if n_columns else inputs[k]
            for row, one in enumerate(inputs if n_columns else ()):
                value = e.product_sum(one, e.splat(matrix, row * n_columns + k), value)
            e.store(value, e.at(target.row_at(planes[0], y), k, target.channel), x)

    _in_vectors(e, target, write)


def _by_channel(e: Emitter, voxels: Value, width: int) -> list[Value]:
    """A vector for each channel of as many voxels as it has lanes."""
    if e.lanes == 1:
        return [e.load(voxels, channel) for channel in range(width)]
    found = []
    for first in range(0, width, _QUARTER):
        # Loads put every fourth voxel in one vector, and shuffles within 128 bits do the rest.
        vectors = [
            _joined(e, [Emitter(e.builder, _QUARTER).load(voxels, v * width + first) for v in own])
            for own in (range(k, e.lanes, _QUARTER) for k in range(_QUARTER))
        ]
        for picks in ((0, 4, 1, 5), (2, 6, 3, 7)), ((0, 1, 4, 5), (2, 3, 6, 7)):
            pairs = list(zip(vectors[::2], vectors[1::2], strict=True))
            vectors = [_within_quarters(e, a, b, own) for own in picks for a, b in pairs]
        found += [vectors[k] for k in (0, 2, 1, 3)]
    return found


def _joined(e: Emitter, parts: list[Value]) -> Value:
    while len(parts) > 1:
        wider = Emitter(e.builder, 2 * parts[0].type.count)
        pairs = zip(parts[::2], parts[1::2], strict=True)
        parts = [wider.shuffle(a, b, range(wider.lanes)) for a, b in pairs]
    return parts[0]


def _within_quarters(e: Emitter, a: Value, b: Value, picks: tuple[int, ...]) -> Value:
    """For every four lanes, the ``picks`` of those of ``a`` followed by those of ``b``."""
    own = [p % _QUARTER + p // _QUARTER * e.lanes for p in picks]
    return e.shuffle(a, b, [first + p for first in range(0, e.lanes, _QUARTER) for p in own])


def _in_vectors(e: Emitter, box: View, emit: Callable[[Emitter, Value, Value], None]) -> None:
    """Call ``emit(emitter, y, x)`` to cover a plane. The last vector of a row overlaps the one
    before, so that nothing past it is touched."""

    def rows(e: Emitter) -> None:
        with box.along(1) as y, box.along(2, e.lanes) as x:
            emit(e, y, least(e, x, e.at(box.stop[2], -e.lanes)))

    is_short = e.builder.icmp_signed("<", box.stop[2], e.at(box.start[2], GROUP))
    with e.builder.if_else(is_short) as (short, long):
        with short:
            rows(Emitter(e.builder, 1))
        with long:
            rows(Emitter(e.builder, GROUP))
