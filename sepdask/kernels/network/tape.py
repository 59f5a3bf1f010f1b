"""Lists of compiled operations on planar tensors, and the loop that runs them plane by plane.

A tensor keeps each channel of each plane as one run of floats. Vectors lie along that run, across
the ends of rows, so they are full however few the channels and however short the rows::

    . . . . . .     # the voxels
    . # # # # .     . padding, into which `pad` repeats the edge; operations on whole runs
    . # # # # .       compute values there too, which nothing reads
    . . . . . .
"""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir

from sepdask.geometry import Region, Shape, round_up
from sepdask.kernels.codegen.jit import LANES
from sepdask.kernels.codegen.native import address_of
from sepdask.kernels.codegen.vector import FLOAT_BYTES, LINE_BYTES, Emitter, Value

VECTORS = range(0, 3 * LANES, LANES)
"""The offsets, in floats, of the vectors that one turn of an inner loop handles."""

STEP = len(VECTORS) * LANES
_LINE = LINE_BYTES // FLOAT_BYTES
_HEADER, _ROW_LENGTH = 4, 64
_INTEGER_BYTES = 8


class Tensor(NamedTuple):
    """Where a tensor's first voxel lies, its strides in bytes, and its shape.

    Only ``depth`` planes are held, as a ring. Within generated code, the fields are LLVM values.
    """

    address: Any
    plane: Any
    channel: Any
    row: Any
    depth: Any
    n_channels: Any
    nz: Any
    ny: Any
    nx: Any
    run: Any  # floats from a plane's first voxel to its last, rounded up to whole steps

    @classmethod
    def of(cls, array: np.ndarray) -> Tensor:
        """Describe a float32 array (C, z, y, x) whose rows are contiguous."""
        channel, plane, row, _ = array.strides
        n_channels, nz, ny, nx = array.shape
        return cls(array.ctypes.data, plane, channel, row, nz, n_channels, nz, ny, nx, 0)

    def cropped(self, box: Region) -> Tensor:
        """The part that ``box`` (z, y, x) covers in y and x."""
        address = self.address + box.start[1] * self.row + box.start[2] * FLOAT_BYTES
        return self._replace(address=address, ny=box.shape[1], nx=box.shape[2])

    def at(self, e: Emitter, z: Value, channel: Value = 0) -> Value:
        """Emit the address of a channel in plane ``z``, or in the nearest plane that exists."""
        builder, zero, last = e.builder, z.type(0), e.at(self.nz, -1)
        z = builder.select(builder.icmp_signed("<", z, zero), zero, z)
        z = builder.select(builder.icmp_signed(">", z, last), last, z)
        plane = e.at(self.address, builder.urem(z, self.depth), self.plane)
        return e.at(plane, channel, self.channel)


class Memory:
    """Allocates tensors, filled with zeros, and keeps them alive while a tape names them."""

    def __init__(self) -> None:
        self._arrays: dict[int, np.ndarray] = {}

    def tensor(self, n_channels: int, shape: Shape, padding: Shape, depth: int) -> Tensor:
        """A tensor of ``shape`` (z, y, x), with room for ``padding`` (y, x) around each plane."""
        nz, ny, nx = shape
        row, depth = nx + 2 * padding[1], min(depth, nz)
        run = round_up((ny - 1) * row + nx, STEP)
        # Filters and their transposes each read a padding further, and loops overrun.
        margin = round_up(2 * (padding[0] * row + padding[1]) + 3 * STEP, _LINE)
        # An odd number of cache lines, or the channels would compete for the same cache sets.
        channel = (-(-(run + margin) // _LINE) | 1) * _LINE
        memory = np.zeros(depth * n_channels * channel + margin + _LINE, np.float32)
        first = -memory.ctypes.data // FLOAT_BYTES % _LINE + margin
        address = memory.ctypes.data + first * FLOAT_BYTES
        self._arrays[address] = memory[first:]
        plane, channel, row = (FLOAT_BYTES * n for n in (n_channels * channel, channel, row))
        return Tensor(address, plane, channel, row, depth, n_channels, nz, ny, nx, run)

    def view(self, tensor: Tensor) -> np.ndarray:
        """The voxels (C, z, y, x) of a tensor that holds all its planes."""
        shape = (tensor.n_channels, tensor.depth, tensor.ny, tensor.nx)
        strides = (tensor.channel, tensor.plane, tensor.row, FLOAT_BYTES)
        return np.ndarray(shape, np.float32, self._arrays[tensor.address].data, 0, strides)


class Operation(NamedTuple):
    """Code to call for each of ``count`` planes: for plane ``z`` at step ``lag + stride * z``."""

    code: int
    operands: tuple[int, ...]
    n_planes: int
    lag: int = 0
    stride: int = 1

    @classmethod
    def of(
        cls, emit: Callable[..., None], variant: Sequence[int], *operands: Tensor | int
    ) -> Operation:
        """``emit(emitter, *variant, operands, z)``, for each plane of the first operand."""
        flat = [n for item in operands for n in (item if isinstance(item, Tensor) else (item,))]
        assert isinstance(operands[0], Tensor)
        return cls(address_of(emit, *map(int, variant)), tuple(flat), operands[0].nz)

    def delayed(self, lag: int, stride: int = 1) -> Operation:
        return self._replace(lag=lag, stride=stride)

    @property
    def row(self) -> tuple[int, ...]:
        row = (self.code, self.n_planes, self.lag, self.stride, *self.operands)
        return row + (0,) * (_ROW_LENGTH - len(row))


class Operands:
    """Emits loads of an operation's operands, in the order in which they were given."""

    def __init__(self, e: Emitter, address: Value) -> None:
        self._values = (e.integer(address, index) for index in range(_ROW_LENGTH - _HEADER))

    def integers(self, count: int) -> list[Value]:
        return [next(self._values) for _ in range(count)]

    def tensors(self, count: int) -> list[Tensor]:
        return [Tensor(*self.integers(len(Tensor._fields))) for _ in range(count)]


class Tape:
    """Operations that advance together through the planes, each at its own lag."""

    def __init__(self, operations: Sequence[Operation]) -> None:
        self._rows = np.array([operation.row for operation in operations], np.int64)
        self._steps = [op.lag + op.stride * op.n_planes for op in operations]

    def __setitem__(self, index: int, operation: Operation) -> None:
        self._rows[index] = operation.row
        self._steps[index] = operation.lag + operation.stride * operation.n_planes

    def run(self) -> None:
        """Run all the operations, without the GIL."""
        _interpreter()(self._rows.ctypes.data, len(self._rows), max(self._steps))


@cache
def _interpreter() -> Callable[..., None]:
    return ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * 3)(address_of(_interpret))


def _interpret(e: Emitter, rows: Value, n_rows: Value, n_steps: Value) -> None:
    builder = e.builder
    signature = ir.FunctionType(ir.VoidType(), [rows.type] * 2)
    with e.loop(0, n_steps) as step, e.loop(0, n_rows) as index:
        row = e.at(rows, index, _ROW_LENGTH * _INTEGER_BYTES)
        code, count, lag, stride = (e.integer(row, field) for field in range(_HEADER))
        elapsed = builder.sub(step, lag)
        z = builder.udiv(elapsed, stride)  # a negative number becomes too large to be a plane
        is_due = builder.icmp_unsigned("==", builder.mul(z, stride), elapsed)
        with builder.if_then(builder.and_(is_due, builder.icmp_unsigned("<", z, count))):
            function = builder.inttoptr(code, signature.as_pointer())
            builder.call(function, [e.at(row, _HEADER * _INTEGER_BYTES), z])
