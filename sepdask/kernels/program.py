"""Packs filters and dense layers for the kernel, and owns the scratch space of one thread."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from sepdask.geometry import Grid, Region, Shape, round_up
from sepdask.kernels.strips import BATCH, Layout, sweep_tile
from sepdask.kernels.sums import ROW_STEP, STEP, STRIP_ROWS
from sepdask.kernels.vector import FLOAT_BYTES

NUMERICS_VERSION = 1
"""Goes up with any change to the bits that a model gives, so that jobs never mix two versions."""

_LINE = 16  # floats in a cache line
_TILES = {2: (128, 1024), 3: (32, 128, 256)}
_TILE_FLOATS = 2**21


class Layer(NamedTuple):
    """A dense layer, with or without a ReLU."""

    weights: np.ndarray  # (n_in, n_out)
    biases: np.ndarray  # (n_out,)
    rectify: bool


@dataclass(frozen=True)
class Program:
    """K filters for each of C channels, then dense layers.

    Taps are stored in the order of correlation, with the shapes that ``Layout`` gives.
    """

    size: Shape
    first: np.ndarray
    middle: np.ndarray | None
    last: np.ndarray | None
    layers: tuple[Layer, ...]

    @classmethod
    def separable(cls, factors: Sequence[np.ndarray], layers: Sequence[Layer] = ()) -> Program:
        """From one ``(C, K, size_i)`` array for each of two or three axes."""
        taps = [_without_tails(factor[..., ::-1]) for factor in factors]
        size = tuple(factor.shape[-1] for factor in factors)
        middle = _with_bias(taps[1]) if len(size) == 3 else None
        first = _with_bias(taps[0]).transpose(0, 2, 1).copy()
        return cls(size, first, middle, taps[-1], tuple(layers))

    @classmethod
    def full(cls, filters: np.ndarray, layers: Sequence[Layer] = ()) -> Program:
        """From non-separable filters ``(C, K, *size)``."""
        taps = _without_tails(filters.reshape(*filters.shape[:2], -1)[..., ::-1])
        first = _with_bias(taps).transpose(0, 2, 1).copy()
        return cls(filters.shape[2:], first, None, None, tuple(layers))

    @property
    def widths(self) -> Shape:
        """The number of responses, then of each layer's outputs."""
        n_responses = self.first.shape[0] * self.first.shape[2]
        return (n_responses, *(len(layer.biases) for layer in self.layers))

    def context(self, tile: Region) -> Region:
        """The voxels that the outputs in ``tile`` depend on, which may lie outside the image."""
        return Region(
            tuple(a - (n - 1) // 2 for a, n in zip(tile.start, self.size, strict=True)),
            tuple(b + n // 2 for b, n in zip(tile.stop, self.size, strict=True)),
        )


def _without_tails(taps: np.ndarray) -> np.ndarray:
    """Drop taps far below float32 rounding, whose products would be denormal and slow."""
    magnitude = np.abs(taps)
    negligible = magnitude < magnitude.max(axis=-1, keepdims=True) * np.float32(2.0**-40)
    return np.ascontiguousarray(np.where(negligible, 0, taps), dtype=np.float32)


def _with_bias(taps: np.ndarray) -> np.ndarray:
    return np.pad(taps, [(0, 0), (0, 0), (0, 1)])


def tiles_of(shape: Shape, *, n_planes: int = 1) -> Grid:
    """Tiles whose rows suit the cache, and of which ``n_planes`` float32 copies stay small."""
    tile = [max(min(n, most), 1) for n, most in zip(shape, _TILES[len(shape)], strict=True)]
    for axis in range(len(shape) - 1):
        while math.prod(tile) * n_planes > _TILE_FLOATS and tile[axis] > 2 * STRIP_ROWS:
            tile[axis] = round_up(tile[axis] // 2, STRIP_ROWS)
    return Grid(shape, tuple(tile))


def _odd_lines(floats: int) -> int:
    """A stride of an odd number of cache lines, so that rows do not compete for cache sets."""
    return (-(-floats // _LINE) | 1) * _LINE


class Workspace:
    """Runs a program on tiles of up to ``shape``: fill ``padded(shape)``, then call ``run``."""

    def __init__(self, program: Program, shape: Shape) -> None:
        self.program = program
        self._arrays: list[np.ndarray] = []  # the layout holds only their addresses
        self._widths = np.array(program.widths, np.int64)
        n_channels, n_first, n_filters = program.first.shape
        (nz, ny, nx), (sz, sy, sx) = _in_3d(shape), _in_3d(program.size)
        row = _odd_lines(max(round_up(nx + sx - 1, STEP), round_up(nx, ROW_STEP) + sx - 1))
        rows = round_up(ny, STRIP_ROWS) + sy
        self.tile = self._floats(n_channels, nz + sz - 1, rows | 1, row)

        n_middle = 0 if program.middle is None else sy
        depth = STRIP_ROWS + max(n_middle - 1, 0)
        ring = self._floats(n_channels * n_filters, depth | 1, row)
        strip = _odd_lines(STRIP_ROWS * round_up(nx, ROW_STEP) + STEP)
        responses = self._floats(n_channels * n_filters, strip)
        hidden = self._floats(2, max(program.widths[1:-1], default=1), _odd_lines(BATCH))
        packed = [np.vstack([w, b], dtype=np.float32).ravel() for w, b, _ in program.layers]
        self._layout = Layout(
            n_channels=n_channels,
            n_filters=n_filters,
            tile=self._address(self.tile),
            tile_channel=self.tile.strides[0],
            tile_plane=self.tile.strides[1],
            tile_row=self.tile.strides[2],
            first=self._address(program.first),
            first_offsets=self._address(self._first_offsets()),
            n_first=n_first - 1,
            middle=self._address(program.middle),
            n_middle=n_middle,
            last=self._address(program.last),
            n_last=0 if program.last is None else sx,
            ring=self._address(ring),
            ring_filter=ring.strides[0],
            ring_row=ring.strides[1],
            ring_depth=depth,
            lines=self._address(self._floats(STRIP_ROWS, row)),
            responses=self._address(responses),
            response_stride=responses.strides[0],
            response_offsets=self._address(_row_offsets(responses)),
            layers=self._address(np.concatenate(packed) if packed else None),
            rectified=sum(layer.rectify << i for i, layer in enumerate(program.layers)),
            hidden=self._address(hidden),
            hidden_half=hidden.strides[0],
            hidden_stride=hidden.strides[1],
            hidden_offsets=self._address(_row_offsets(hidden[0])),
            results=self._address(self._floats(program.widths[-1], strip)),
        )
        self._shape = shape

    def padded(self, shape: Shape) -> np.ndarray:
        """The buffer ``(C, *(shape + size - 1))`` for a tile and its context."""
        box = tuple(slice(n + s - 1) for n, s in zip(shape, self.program.size, strict=True))
        return (self.tile if len(shape) == 3 else self.tile[:, 0])[:, *box]

    def run(self, out: np.ndarray) -> None:
        """Write the tile's outputs to ``out``: float32 ``(n_outputs, *shape)``."""
        if out.dtype != np.float32 or out.strides[-1] != FLOAT_BYTES:
            contiguous = np.empty(out.shape, np.float32)
            self.run(contiguous)
            out[...] = contiguous
            return
        # The kernel works on raw addresses, so nothing else would catch a mismatch.
        fits = all(n <= most for n, most in zip(out.shape[1:], self._shape, strict=True))
        if not (fits and len(out) == self.program.widths[-1] and out.flags.writeable):
            raise ValueError(f"cannot write a tile of up to {self._shape} to {out.shape}")
        strides = out.strides[:3] if out.ndim == 4 else (out.strides[0], 0, out.strides[1])
        sweep_tile(self._layout, self._widths, _in_3d(out.shape[1:]), out.ctypes.data, strides)

    def _first_offsets(self) -> np.ndarray:
        size = self.program.size
        strides = np.array(self.tile.strides[-len(size) :], np.int64)
        if self.program.last is not None:
            return np.arange(size[0]) * strides[0]
        return strides @ np.indices(size).reshape(len(size), -1)

    def _address(self, array: np.ndarray | None) -> int:
        if array is None:
            return 0
        self._arrays.append(array)
        return array.ctypes.data

    @staticmethod
    def _floats(*shape: int) -> np.ndarray:
        """Zeros that start on a cache line, with slack for the last step to overrun."""
        count = math.prod(shape)
        memory = np.zeros(count + 2 * ROW_STEP, np.float32)
        skip = -memory.ctypes.data // FLOAT_BYTES % _LINE
        return memory[skip : skip + count].reshape(shape)


def _row_offsets(array: np.ndarray) -> np.ndarray:
    return np.arange(len(array), dtype=np.int64) * array.strides[0]


def _in_3d(shape: Shape) -> Shape:
    return (1, *map(int, shape))[-3:]
