"""Runs compiled operations together, plane by plane, so that each tensor needs only a short ring.

An operation at a scale whose voxels are ``cell`` planes deep computes its plane ``z`` at time
``lag + cell * z``. Each lag is as late as the readers allow, and each box as small.
"""

from __future__ import annotations

import ctypes
import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import cache
from typing import NamedTuple

import numpy as np
from llvmlite import ir

from sepdask.geometry import Shape
from sepdask.kernels.codegen.native import address_of
from sepdask.kernels.codegen.vector import FLOAT_BYTES, Emitter, Value
from sepdask.kernels.network.tensors import N_FIELDS, Tensor, View, greatest, least

Boxes = dict[Tensor, np.ndarray]
"""For each tensor, the start and the stop of its box in each tile: (tiles, 2, 3)."""

_HEADER, _ROW_LENGTH = 3, 16
_INTEGER_BYTES = 8


class Operation(NamedTuple):
    """``emit(emitter, variant, operands, tensors, z)`` runs for each plane of the first operand."""

    emit: Callable[..., None]
    variant: Hashable
    operands: tuple[Tensor | int, ...]


class Step(NamedTuple):
    """Operations that take one plane each in turn, all over the box of the first that they write.

    ``reads`` gives the reach (z, y, x) in each input. An input or an output may be one scale
    coarser.
    """

    operations: Sequence[Operation]
    reads: Mapping[Tensor, Shape]
    writes: Sequence[Tensor]


class Program:
    """Steps that compute ``outputs``. The caller gives arrays to the inputs, and may to others.

    ``outputs`` holds the first and the last time at which the caller reads plane 0 of each.
    """

    def __init__(self, steps: Sequence[Step], outputs: Mapping[Tensor, tuple[int, int]]) -> None:
        self._steps = steps
        due, last_read = ({t: times[k] for t, times in outputs.items()} for k in (0, 1))
        self._depths: dict[Tensor, int] = {}
        lags: list[int] = []
        for step in reversed(steps):
            cell = step.writes[0].cell[0]
            lag = min(due[t] - t.cell[0] + cell for t in step.writes if t in due)
            for t in step.writes:
                self._depths[t] = (last_read.get(t, lag) - lag) // t.cell[0] + 1
            for t, reach in step.reads.items():
                due[t] = min(due.get(t, lag), lag - cell * reach[0])
                latest = lag + cell * reach[0] + t.cell[0] - cell
                last_read[t] = max(last_read.get(t, latest), latest)
            lags.insert(0, lag)
        self._timed = [(op, lag) for s, lag in zip(steps, lags, strict=True) for op in s.operations]
        used = (t for op, _ in self._timed for t in op.operands if isinstance(t, Tensor))
        self._numbers = {t: k for k, t in enumerate(dict.fromkeys(used))}
        self._rows = np.zeros((0, _ROW_LENGTH), np.int64)

    def boxes(self, wanted: Boxes, image: Shape | None) -> Boxes:
        """What each tensor must hold, within an ``image`` of that shape, for those ``wanted``."""
        boxes = dict(wanted)
        for step in reversed(self._steps):
            cell = step.writes[0].cell
            own = _around([rescaled(boxes[t], t.cell, cell) for t in step.writes if t in boxes])
            for t in step.writes:
                boxes[t] = _inside(rescaled(own, cell, t.cell), image, t.cell)
            for t, reach in step.reads.items():
                box = rescaled(boxes[step.writes[0]] + np.outer((-1, 1), reach), cell, t.cell)
                boxes[t] = _around(
                    [_inside(box, image, t.cell), *([boxes[t]] if t in boxes else [])]
                )
        return boxes

    def n_bytes(self, largest: Boxes) -> int:
        """The memory that `allocate` would take."""
        return FLOAT_BYTES * sum(t.n_floats(shape) for t, shape in self._rings(largest).items())

    def allocate(self, largest: Boxes) -> None:
        """Compile, and give a ring to each written tensor that has no array, for one tile."""
        arrays: dict[Hashable, np.ndarray | None] = {}
        for t, shape in self._rings(largest).items():
            if (key := t.shares or t) not in arrays:
                t.allocate(shape)
            t.array = arrays.setdefault(key, t.array)
        self._rows = np.zeros((len(self._timed), _ROW_LENGTH), np.int64)
        for row, (op, lag) in zip(self._rows, self._timed, strict=True):
            assert isinstance(op.operands[0], Tensor)
            numbers = [self._numbers[n] if isinstance(n, Tensor) else n for n in op.operands]
            shift = int(math.log2(op.operands[0].cell[0]))
            row[: _HEADER + len(numbers)] = address_of(op.emit, op.variant), lag, shift, *numbers

    def _rings(self, largest: Boxes) -> dict[Tensor, Shape]:
        shapes = {t: np.diff(largest[t][0], axis=0)[0].tolist() for t in self._depths}
        return {
            t: (min(nz, self._depths[t]), ny, nx)
            for t, (nz, ny, nx) in shapes.items()
            if t.array is None
        }

    def table(self, boxes: Boxes) -> np.ndarray:
        """The tensors of each tile, as `run` takes them."""
        count = max(map(len, boxes.values()))
        table = np.empty((count, len(self._numbers), N_FIELDS), np.int64)
        for t, number in self._numbers.items():
            t.describe(boxes[t], table[:, number])
        return table

    def run(self, table: np.ndarray, start: int = -(2**62), stop: int = 2**62) -> None:
        """For each tile, run what is due from time ``start`` to ``stop``, without the GIL."""
        tiles = table.ctypes.data, table.ctypes.data + table.nbytes, table[0].nbytes
        _interpreter()(self._rows.ctypes.data, len(self._rows), *tiles, start, stop)


def rescaled(boxes: np.ndarray, cell: Shape, to: Shape) -> np.ndarray:
    """The voxels of the size ``to`` that ``boxes`` of voxels of the size ``cell`` touch."""
    if cell == to:
        return boxes
    return (boxes * cell + np.outer((0, 1), np.subtract(to, 1))) // to


def _around(boxes: Sequence[np.ndarray]) -> np.ndarray:
    if len(boxes) == 1:
        return boxes[0]
    return np.stack([np.min(boxes, axis=0)[:, 0], np.max(boxes, axis=0)[:, 1]], axis=1)


def _inside(boxes: np.ndarray, image: Shape | None, cell: Shape) -> np.ndarray:
    if image is None:
        return boxes
    return np.minimum(np.maximum(boxes, 0), [-(-n // c) for n, c in zip(image, cell, strict=True)])


@cache
def _interpreter() -> Callable[..., None]:
    return ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * 7)(address_of(_interpret))


def _interpret(
    e: Emitter,
    rows: Value,
    n_rows: Value,
    first_tile: Value,
    end_of_tiles: Value,
    tile_bytes: Value,
    start: Value,
    stop: Value,
) -> None:
    builder = e.builder
    signature = ir.FunctionType(ir.VoidType(), [rows.type] * 3)

    def read(index: Value, tensors: Value) -> tuple[Value, Value, Value, Value, View]:
        row = e.at(rows, index, _ROW_LENGTH * _INTEGER_BYTES)
        code, lag, shift, target = (e.integer(row, field) for field in range(_HEADER + 1))
        return row, code, lag, shift, View.at(e, e.at(tensors, target, N_FIELDS * _INTEGER_BYTES))

    with e.loop(first_tile, end_of_tiles, tile_bytes) as tensors:
        times = e.accumulator(stop), e.accumulator(start)
        with e.loop(0, n_rows) as index:
            *_, lag, shift, box = read(index, tensors)
            for time, z, pick in zip(times, (box.start, box.stop), (least, greatest), strict=True):
                builder.store(pick(e, e.total(time), e.at(lag, builder.shl(z[0], shift))), time)
        first, last = greatest(e, start, e.total(times[0])), least(e, stop, e.total(times[1]))
        with e.loop(first, last) as time, e.loop(0, n_rows) as index:
            row, code, lag, shift, box = read(index, tensors)
            z = builder.ashr(elapsed := builder.sub(time, lag), shift)
            is_due = builder.icmp_signed("==", builder.shl(z, shift), elapsed)
            is_due = builder.and_(is_due, builder.icmp_signed(">=", z, box.start[0]))
            with builder.if_then(builder.and_(is_due, builder.icmp_signed("<", z, box.stop[0]))):
                function = builder.inttoptr(code, signature.as_pointer())
                builder.call(function, [e.at(row, _HEADER * _INTEGER_BYTES), tensors, z])
