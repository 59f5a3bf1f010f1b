"""The scratch space in which one thread runs a program, tile after tile."""

import math

import numpy as np

from sepdask.geometry import Shape, round_up
from sepdask.kernels import slides
from sepdask.kernels.mixing import STEP
from sepdask.kernels.phases import SPAN
from sepdask.kernels.program import Program
from sepdask.kernels.slides import ROW_STEP
from sepdask.kernels.strips import BATCH, RING_ROWS, Layout, sweep_tile
from sepdask.kernels.vector import FLOAT_BYTES, LINE_BYTES

_LINE = LINE_BYTES // FLOAT_BYTES


class Workspace:
    """Runs a program on tiles of up to ``shape``: fill ``padded(shape)``, then call ``run``."""

    def __init__(self, program: Program, shape: Shape) -> None:
        self.program = program
        self._arrays: list[np.ndarray] = []  # the layout holds only their addresses
        self._widths = np.array(program.widths, np.int64)
        n_channels, n_filters = program.counts
        (nz, ny, nx), (sz, sy, sx) = _in_3d(shape), _in_3d(program.size)
        is_separable = program.down is not None
        row = _odd_lines(nx + sx - 1)
        depth = round_up(SPAN + sy - 1, RING_ROWS)
        self.tile = _floats(n_channels, nz + sz - 1, (round_up(ny, SPAN) - SPAN + depth) | 1, row)

        has_ring = is_separable and program.first is not None
        group = _odd_lines(RING_ROWS * row + STEP)
        ring = _floats(has_ring * n_channels * n_filters, depth // RING_ROWS | 1, group)
        strip = _odd_lines(SPAN * round_up(nx, ROW_STEP) + STEP)
        responses = _floats(n_channels * n_filters, strip)
        hidden = _floats(2, max(program.widths[1:-1], default=1), _odd_lines(BATCH))
        packed = [np.vstack([w, b], dtype=np.float32).ravel() for w, b, _ in program.layers]
        down_code, along_code = slides.compiled(sy, sx) if is_separable else (0, 0)
        first_offsets = self._first_offsets()
        self._layout = Layout(
            n_channels=n_channels,
            n_filters=n_filters,
            size=(sz, sy, sx),
            row=self.tile.strides[2],
            tile=self._address(self.tile),
            tile_channel=self.tile.strides[0],
            tile_plane=self.tile.strides[1],
            first=self._address(program.first),
            first_offsets=self._address(first_offsets),
            n_first=len(first_offsets),
            down=self._address(program.down),
            down_code=down_code,
            along=self._address(program.along),
            along_code=along_code,
            ring=self._address(ring),
            ring_filter=math.prod(ring.shape[1:]) * FLOAT_BYTES,
            ring_group=group * FLOAT_BYTES,
            ring_depth=depth,
            lines=self._address(_floats(SPAN, row)),
            responses=self._address(responses),
            response_stride=responses.strides[0],
            response_offsets=self._address(_row_offsets(responses)),
            layers=self._address(np.concatenate(packed) if packed else None),
            rectified=sum(layer.rectify << i for i, layer in enumerate(program.layers)),
            hidden=self._address(hidden),
            hidden_half=hidden.strides[0],
            hidden_stride=hidden.strides[1],
            hidden_offsets=self._address(_row_offsets(hidden[0])),
            results=self._address(_floats(program.widths[-1], strip)),
        )
        self._shape = shape

    def padded(self, shape: Shape) -> np.ndarray:
        """The buffer ``(C, *(shape + size - 1))`` for a tile and its context."""
        box = tuple(slice(n + s - 1) for n, s in zip(shape, self.program.size, strict=True))
        return (self.tile if len(shape) == 3 else self.tile[:, 0])[:, *box]

    def run(self, out: np.ndarray, *, streamed: bool = False) -> None:
        """Write the tile's outputs to ``out``, float32 ``(n_outputs, *shape)``, and spoil the tile.

        What is ``streamed`` bypasses the caches, which is quicker if they could not hold it.
        """
        if out.dtype != np.float32 or out.strides[-1] != FLOAT_BYTES or not out.flags.aligned:
            contiguous = np.empty(out.shape, np.float32)
            self.run(contiguous)
            out[...] = contiguous
            return
        # The kernel works on raw addresses, so nothing else would catch a mismatch.
        fits = all(n <= most for n, most in zip(out.shape[1:], self._shape, strict=True))
        if not (fits and len(out) == self.program.widths[-1] and out.flags.writeable):
            raise ValueError(f"cannot write a tile of up to {self._shape} to {out.shape}")
        strides = out.strides[:3] if out.ndim == 4 else (out.strides[0], 0, out.strides[1])
        shape = _in_3d(out.shape[1:])
        sweep_tile(self._layout, self._widths, shape, out.ctypes.data, strides, streamed)

    def _first_offsets(self) -> np.ndarray:
        size = self.program.size
        strides = np.array(self.tile.strides[-len(size) :], np.int64)
        if self.program.down is not None:
            return np.arange(size[0]) * strides[0]
        return strides @ np.indices(size).reshape(len(size), -1)

    def _address(self, array: np.ndarray | None) -> int:
        if array is None:
            return 0
        self._arrays.append(array)
        return array.ctypes.data


def _floats(*shape: int) -> np.ndarray:
    """Zeros that start on a cache line, with slack for the last step to overrun."""
    count = math.prod(shape)
    memory = np.zeros(count + 3 * ROW_STEP, np.float32)
    skip = -memory.ctypes.data // FLOAT_BYTES % _LINE
    return memory[skip : skip + count].reshape(shape)


def _odd_lines(floats: int) -> int:
    """A stride of an odd number of cache lines, so that rows do not compete for cache sets."""
    return (-(-floats // _LINE) | 1) * _LINE


def _row_offsets(array: np.ndarray) -> np.ndarray:
    return np.arange(len(array), dtype=np.int64) * array.strides[0]


def _in_3d(shape: Shape) -> tuple[int, int, int]:
    z, y, x = (1, *map(int, shape))[-3:]
    return z, y, x
