"""The tensors of a network: how they lie in memory, and how compiled code finds a voxel.

The channels of a voxel lie together, padded to whole vectors. So every load is aligned, a
neighbour is just another address, and a box of any shape keeps the vectors full.
"""

from __future__ import annotations

import math
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from sepdask.geometry import Shape, round_up
from sepdask.kernels.codegen.jit import LANES
from sepdask.kernels.codegen.vector import FLOAT_BYTES, LINE_BYTES, Emitter, Value

GROUP = 8
"""Channels are padded to a multiple of this."""

SLACK = 5
"""Voxels after each row, which a loop over several voxels at once may read and write."""

N_FIELDS = 11
_WHOLE = 2**31  # the depth of a tensor that holds all its planes
_INTEGER_BYTES = 8


def padded(n_channels: int) -> int:
    return round_up(n_channels, GROUP)


def aligned_zeros(n_floats: int) -> np.ndarray:
    memory = np.zeros(n_floats + LINE_BYTES // FLOAT_BYTES, np.float32)
    first = -memory.ctypes.data % LINE_BYTES // FLOAT_BYTES
    return memory[first : first + n_floats]


@dataclass(eq=False)
class Tensor:
    """``width`` values for each ``cell`` (z, y, x) of the image's voxels.

    ``array`` is (planes, y, x, width). If it has fewer planes than the tensor, they are a ring.
    Tensors with equal ``shares`` are never needed at the same time, and lie in one array.
    """

    width: int
    cell: Shape
    is_planar: bool = False  # each channel apart, as images are
    is_stored: bool = True  # or else all its rows lie at one place, as each is used at once
    shares: Hashable = None
    array: np.ndarray | None = None
    corner: Shape | None = None  # of the array, unless it moves with each tile

    def n_floats(self, shape: Shape) -> int:
        return math.prod(self._layout(shape))

    def allocate(self, shape: Shape) -> None:
        """Make room for a ring of ``shape`` (planes, y, x)."""
        memory = aligned_zeros(self.n_floats(shape)).reshape(self._layout(shape))
        if self.is_planar:
            self.array = np.moveaxis(memory, 1, -1)[:, :, : shape[2]]
        else:
            rows = memory[:, : shape[1], : shape[2] * self.width]
            voxels = rows.reshape(*rows.shape[:2], -1, self.width)
            self.array = voxels if self.is_stored else np.broadcast_to(voxels, (*shape, self.width))

    def _layout(self, shape: Shape) -> Shape:
        # An odd number of cache lines, or the rows would compete for the same cache sets.
        line, voxel = LINE_BYTES // FLOAT_BYTES, 1 if self.is_planar else self.width
        row = (-(-(shape[2] + SLACK) * voxel // line) | 1) * line
        if self.is_planar:
            return shape[0], self.width, shape[1], row
        return (shape[0], shape[1] | 1, row) if self.is_stored else (1, 1, row)

    def describe(self, boxes: np.ndarray, out: np.ndarray) -> None:
        """Fill ``out`` (tiles, N_FIELDS) for a `View` of each of ``boxes`` (tiles, 2, 3)."""
        assert self.array is not None
        plane, row, voxel, channel = self.array.strides
        address, depth = self.array.ctypes.data, len(self.array)
        if self.corner is None:
            out[:, 0] = address - boxes[:, 0, 1:] @ (row, voxel)
        else:
            out[:, 0], depth = address - np.dot(self.corner, (plane, row, voxel)), _WHOLE
        out[:, 1:5] = channel, row, plane, depth
        out[:, 5:] = boxes.reshape(-1, 6)


class View(NamedTuple):
    """A tensor within compiled code. Indices count from the image's origin, at its own scale."""

    e: Emitter
    address: Value  # of voxel (0, 0, 0), which need not exist
    channel: Value  # this and the next two are strides, in bytes
    row: Value
    plane: Value
    depth: Value
    start: list[Value]
    stop: list[Value]

    @classmethod
    def at(cls, e: Emitter, address: Value) -> View:
        fields = [e.integer(address, k) for k in range(N_FIELDS)]
        return cls(e, *fields[:5], fields[5:8], fields[8:])  # type: ignore[call-arg]

    def nearest(self, axis: int, index: Value) -> Value:
        """The index within the box that is nearest to ``index``, so that edges repeat."""
        last = self.e.at(self.stop[axis], -1)
        return least(self.e, greatest(self.e, index, self.start[axis]), last)

    def plane_at(self, z: Value) -> Value:
        return self.e.at(self.address, self.e.builder.urem(z, self.depth), self.plane)

    def row_at(self, plane: Value, y: Value) -> Value:
        return self.e.at(plane, y, self.row)

    @contextmanager
    def along(self, axis: int, step: int = 1) -> Iterator[Value]:
        with self.e.loop(self.start[axis], self.stop[axis], step) as index:
            yield index


class Operands:
    """Emits loads of an operation's tensors and then its integers, in the order given."""

    def __init__(self, e: Emitter, operands: Value, tensors: Value) -> None:
        self._e, self._operands, self._tensors, self._count = e, operands, tensors, 0

    def integer(self) -> Value:
        self._count += 1
        return self._e.integer(self._operands, self._count - 1)

    def view(self) -> View:
        return View.at(
            self._e, self._e.at(self._tensors, self.integer(), N_FIELDS * _INTEGER_BYTES)
        )


def for_width(e: Emitter, width: int) -> Emitter:
    """An emitter of the longest vectors that ``width`` channels fill."""
    return Emitter(e.builder, math.gcd(LANES, width))


def holds_pairs(width: int) -> bool:
    """Whether a vector holds two voxels of ``width`` channels."""
    return 2 * width == LANES == 2 * GROUP


def twice(e: Emitter, channels: Value) -> Value:
    """A vector of one voxel's ``channels``, for both voxels of a pair."""
    return e.shuffle(channels, channels, range(e.lanes))


def least(e: Emitter, a: Value, b: Value) -> Value:
    return e.builder.select(e.builder.icmp_signed("<", a, b), a, b)


def greatest(e: Emitter, a: Value, b: Value) -> Value:
    return e.builder.select(e.builder.icmp_signed(">", a, b), a, b)


def cell_of(e: Emitter, index: Value, factor: int) -> Value:
    """``index // factor``, for a factor of 1 or 2."""
    return e.builder.ashr(index, index.type(factor - 1))


def constant(e: Emitter, value: float) -> Value:
    return e.zero.type([float(value)] * e.lanes)
