"""Rows of an image on their way into the kernel: converted, normalised and continued past edges."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
from llvmlite import ir

from sepdask.geometry import Region
from sepdask.kernels.borders import fold, gather
from sepdask.kernels.codegen.jit import LANES, helper, kernel
from sepdask.kernels.codegen.native import address_of, call
from sepdask.kernels.codegen.vector import (
    FLOAT_BYTES,
    LINE_BYTES,
    Emitter,
    Value,
    emitted,
    integer_at,
)

LIMIT = np.float32(1e4)
"""Normalised values are clipped to this, so that no finite input can overflow."""

_READ_IN_PLACE = (np.dtype(np.uint8), np.dtype(np.uint16), np.dtype(np.float32))
_OFFSET_BYTES = 8


class Feed(NamedTuple):
    """Where the voxels of a box lie: addresses, and strides in bytes."""

    code: int  # of `_convert_row`, for the voxels' type
    item_bytes: int
    shape: tuple[int, int, int]
    voxels: int
    channel: int
    offsets: int  # of each plane, then each row, then each column
    first: int  # and `last`: the columns that lie side by side
    last: int
    scaling: int  # each channel's offset and scale; 0 to leave the values as they are
    spoilt: int  # a flag that is raised when NaN or infinity is scaled, which makes it 0


class Box:
    """A box in ``image`` (C, *shape), which may reach past its edges. It owns what `feed` names."""

    def __init__(
        self, image: np.ndarray, box: Region, mode: str, constant: float, scaling: np.ndarray | None
    ) -> None:
        image, box = _readable(image, box, mode, constant)
        self._image = image
        axes = zip(box.start, box.stop, image.shape[1:], image.strides[1:], strict=True)
        offsets = [fold(np.arange(a, b), n, mode) * step for a, b, n, step in axes]
        planes, rows, columns = [np.zeros(1, int), *offsets][-3:]
        self._offsets = np.concatenate([planes, rows, columns], dtype=np.int64)
        self._scaling = np.full((len(image), 2), 0 if scaling is None else scaling, np.float32)
        self._spoilt = np.zeros(1, np.int64)
        first, last = (min(max(x - box.start[-1], 0), len(columns)) for x in (0, image.shape[-1]))
        self.feed = Feed(
            code=address_of(_convert_row, image.itemsize),
            item_bytes=image.itemsize,
            shape=(len(planes), len(rows), len(columns)),
            voxels=image.ctypes.data,
            channel=image.strides[0],
            offsets=self._offsets.ctypes.data,
            first=int(first),
            last=int(last),
            scaling=0 if scaling is None else self._scaling.ctypes.data,
            spoilt=self._spoilt.ctypes.data,
        )

    @property
    def was_finite(self) -> bool:
        return not self._spoilt[0]


def _readable(
    image: np.ndarray, box: Region, mode: str, constant: float
) -> tuple[np.ndarray, Region]:
    """``image`` and ``box``, or a copy of that part if the kernel cannot read it."""
    is_plain = image.dtype in _READ_IN_PLACE and image.strides[-1] == image.itemsize
    is_inside = min(box.start) >= 0 and all(np.less_equal(box.stop, image.shape[1:]))
    if is_plain and image.flags.aligned and (is_inside or mode != "constant"):
        return image, box
    copy = np.empty((len(image), *box.shape), np.float32)
    gather(image, box, copy, mode, constant)
    return copy, Region.whole(box.shape)


def _convert_row(
    e: Emitter,
    item_bytes: int,
    row: Value,
    columns: Value,
    first: Value,
    last: Value,
    length: Value,
    scaling: Value,
    spoilt: Value,
    target: Value,
) -> None:
    """``target[x] = row[columns[x]]`` as float32, a vector at a time from ``first`` to ``last``."""
    builder = e.builder
    final = e.at(last, -LANES)  # the last vector may overlap the one before
    whole = builder.select(builder.icmp_signed("<", final, first), first, last)
    found = e.accumulator(ir.Constant(ir.VectorType(ir.IntType(32), LANES), None))

    def convert(change: Value) -> None:
        def vector(x: Value) -> None:
            e.store(change(e.widened(e.at(origin, x, item_bytes), item_bytes)), target, x)

        with e.unless_zero(builder.sub(whole, first)):
            origin = e.at(e.at(row, e.integer(columns, first)), first, -item_bytes)
            with e.loop(first, final, LANES) as x:
                vector(x)
            vector(final)
        for start, stop in (0, first), (whole, length):
            with e.loop(start, stop) as x:
                one = e.widened(e.at(row, e.integer(columns, x)), item_bytes, lanes=1)
                e.store_first(change(one), target, x)

    with builder.if_else(builder.icmp_signed("==", scaling, scaling.type(0))) as (plain, scaled):
        with plain:
            convert(lambda values: values)
        with scaled:
            scale = partial(_scaled, e, e.splat(scaling), e.splat(scaling, 1))
            convert(partial(_finite, e, scale, found) if item_bytes == FLOAT_BYTES else scale)
    e.raise_flag(spoilt, e.total(found))


def _scaled(e: Emitter, offset: Value, scale: Value, values: Value) -> Value:
    """Shifted, scaled and clipped."""
    scaled = e.builder.fmul(e.builder.fsub(values, offset), scale)
    low, high = (ir.Constant(e.zero.type, [float(bound)] * LANES) for bound in (-LIMIT, LIMIT))
    return e.at_most(e.at_least(scaled, low), high)


def _finite(e: Emitter, change: Callable[[Value], Value], found: Value, values: Value) -> Value:
    """``change(values)``, but NaN and infinity become 0, and are noted in ``found``."""
    builder = e.builder
    is_bad = builder.fcmp_unordered("!=", builder.fsub(values, values), e.zero)
    noted = e.total(found)
    builder.store(builder.or_(noted, builder.sext(is_bad, noted.type)), found)
    return builder.select(is_bad, e.zero, change(values))


@emitted
def fetch(e: Emitter, address: Value, n_bytes: Value) -> None:
    """Start to bring memory into the cache."""
    with e.loop(0, e.at(n_bytes, LINE_BYTES), LINE_BYTES) as at:
        e.prefetch(e.at(address, at))


@helper
def _row(f: Feed, channel: int, z: int, y: int) -> int:
    plane, row = integer_at(f.offsets, z), integer_at(f.offsets, f.shape[0] + y)
    return f.voxels + channel * f.channel + plane + row


@helper
def read_row(f: Feed, channel: int, z: int, y: int, target: int) -> None:
    """Write a row of the box at ``target``."""
    columns = f.offsets + (f.shape[0] + f.shape[1]) * _OFFSET_BYTES
    scaling = f.scaling + 2 * channel * FLOAT_BYTES if f.scaling else 0
    row = _row(f, channel, z, y)
    call(f.code, (row, columns, f.first, f.last, f.shape[2], scaling, f.spoilt, target))


@helper
def expect_row(f: Feed, channel: int, z: int, y: int) -> None:
    """Start to fetch a row that `read_row` will want, if the box has it."""
    if y < f.shape[1] and f.first < f.last:
        start = integer_at(f.offsets, f.shape[0] + f.shape[1] + f.first)
        fetch(_row(f, channel, z, y) + start, (f.last - f.first) * f.item_bytes)


def read_box(image: np.ndarray, box: Region, scaling: np.ndarray, out: np.ndarray) -> bool:
    """Fill the contiguous ``out`` (C, *box.shape), normalised. Whether all of it was finite."""
    if out.shape != (len(image), *box.shape) or out.dtype != np.float32 or not out.flags.carray:
        raise ValueError(f"cannot read {box} of {image.shape} into {out.dtype} {out.shape}")
    source = Box(image, box, "reflect", 0.0, scaling)
    _read_rows(source.feed, len(image), out.ctypes.data)
    return source.was_finite


@kernel
def _read_rows(f: Feed, n_channels: int, target: int) -> None:
    for channel in range(n_channels):
        for z in range(f.shape[0]):
            for y in range(f.shape[1]):
                read_row(f, channel, z, y, target)
                target += f.shape[2] * FLOAT_BYTES
