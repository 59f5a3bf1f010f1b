"""The operations that bring an image's voxels into a network, and take its outputs out."""

from __future__ import annotations

import numpy as np
from llvmlite import ir

from sepdask.kernels.codegen.vector import FLOAT_BYTES, Emitter, Value
from sepdask.kernels.network.program import Operation, Step
from sepdask.kernels.network.tensors import GROUP, Operands, Tensor, constant, least
from sepdask.kernels.separable.load_rows import LIMIT

_NO_REACH = (0, 0, 0)
_ROWS_AHEAD = 2


def is_readable(data: np.ndarray) -> bool:
    """Whether `normalise` can read ``data`` (C, *spatial) where it lies."""
    is_number = data.dtype.kind in "iu" or data.dtype in (np.float32, np.float64)
    return is_number and data.dtype.isnative and data.strides[-1] == data.itemsize


def normalise(target: Tensor, data: Tensor, dtype: np.dtype, scaling: np.ndarray) -> Step:
    """Shift, scale and clip, by ``scaling`` (C, 2) of float32. NaN and infinity become 0."""
    variant = (dtype.kind, dtype.itemsize, data.width)
    operation = Operation(_normalise, variant, (target, data, scaling.ctypes.data))
    return Step([operation], {data: _NO_REACH}, [target])


def write_planar(target: Tensor, source: Tensor) -> Step:
    operation = Operation(_write_planar, (target.width, source.width), (target, source))
    return Step([operation], {source: _NO_REACH}, [target])


def _as_floats(e: Emitter, kind: str, item_bytes: int, address: Value) -> Value:
    floats = {4: ir.FloatType(), 8: ir.DoubleType()}
    item = floats[item_bytes] if kind == "f" else ir.IntType(8 * item_bytes)
    pointer = e.builder.inttoptr(address, ir.VectorType(item, e.lanes).as_pointer())
    cast = {"u": e.builder.uitofp, "i": e.builder.sitofp, "f": e.builder.fptrunc}[kind]
    return cast(e.builder.load(pointer, align=1), e.zero.type)


def _normalise(
    e: Emitter, variant: tuple[str, int, int], addresses: Value, tensors: Value, z: Value
) -> None:
    operands, builder, (kind, item_bytes, n_channels) = (
        Operands(e, addresses, tensors),
        e.builder,
        variant,
    )
    target, data, scaling = operands.view(), operands.view(), operands.integer()
    planes, (start, stop) = (
        (target.plane_at(z), data.plane_at(z)),
        (target.start[2], target.stop[2]),
    )

    def convert(e: Emitter) -> None:
        """The last vector of a row overlaps the one before, so that nothing past it is read."""
        with e.loop(0, n_channels) as channel:
            offset, scale = (e.splat(scaling, e.at(k, channel, 2)) for k in (0, 1))
            with target.along(1) as y, target.along(2, e.lanes) as first:
                x = least(e, first, e.at(stop, -e.lanes))
                row = e.at(data.row_at(planes[1], y), channel, data.channel)
                e.prefetch(e.at(e.at(row, _ROWS_AHEAD, data.row), x, item_bytes))
                values = _as_floats(e, kind, item_bytes, e.at(row, x, item_bytes))
                scaled = builder.fmul(builder.fsub(values, offset), scale)
                scaled = e.at_most(e.at_least(scaled, constant(e, -LIMIT)), constant(e, LIMIT))
                if kind == "f":
                    is_bad = builder.fcmp_unordered("!=", builder.fsub(values, values), e.zero)
                    scaled = builder.select(is_bad, e.zero, scaled)
                e.store(scaled, e.at(target.row_at(planes[0], y), channel, target.channel), x)

    is_short = builder.icmp_signed("<", stop, e.at(start, GROUP))
    with builder.if_else(is_short) as (short, long):
        with short:
            convert(Emitter(builder, 1))
        with long:
            convert(Emitter(builder, GROUP))


def _write_planar(
    e: Emitter, widths: tuple[int, int], addresses: Value, tensors: Value, z: Value
) -> None:
    operands, e = Operands(e, addresses, tensors), Emitter(e.builder, 1)
    target, source = operands.view(), operands.view()
    planes = target.plane_at(z), source.plane_at(z)
    with target.along(1) as y, e.loop(0, widths[0]) as channel:
        row = e.at(target.row_at(planes[0], y), channel, target.channel)
        own = e.at(source.row_at(planes[1], y), channel, FLOAT_BYTES)
        with target.along(2) as x:
            e.store(e.load(own, e.at(0, x, widths[1])), row, x)
