"""The scratch space in which one thread runs a program, tile after tile."""

import math
from functools import partial

import numpy as np

from sepdask.geometry import Region, Shape, round_up
from sepdask.kernels.codegen.vector import FLOAT_BYTES
from sepdask.kernels.separable import filter_1d as slides
from sepdask.kernels.separable import mixing
from sepdask.kernels.separable.deinterleave import SPAN
from sepdask.kernels.separable.filter_1d import ROW_STEP
from sepdask.kernels.separable.load_rows import Box
from sepdask.kernels.separable.mixing import BATCH, LINE
from sepdask.kernels.separable.program import Program
from sepdask.kernels.separable.strips import Layout, sweep_tile


class Workspace:
    """Runs a program on tiles of up to ``shape``."""

    def __init__(self, program: Program, shape: Shape) -> None:
        self.program = program
        self._arrays: list[np.ndarray] = []  # the layout holds only their addresses
        self._widths = np.array(program.widths, np.int64)
        n_channels, n_filters = program.counts
        (_, ny, nx), (sz, sy, sx) = _in_3d(shape), _in_3d(program.size)
        is_separable = program.down is not None
        row = _odd_lines(nx + sx - 1)
        depth = SPAN + sy - 1
        n_rows = round_up(ny, SPAN) - SPAN + depth + 2  # `deal` overruns its row
        planes = _floats(n_channels, sz, n_rows | 1, row)

        has_ring = is_separable and program.first is not None
        ring = _floats(depth, _odd_lines(has_ring * n_channels * n_filters * row))
        strip = _odd_lines(SPAN * round_up(nx, ROW_STEP))
        responses = _floats(n_channels * n_filters, strip)
        hidden = _floats(2, max(program.widths[1:-1], default=1), _odd_lines(BATCH))
        packed = [np.vstack([w, b], dtype=np.float32).ravel() for w, b, _ in program.layers]
        is_summed = is_separable and program.widths[1:] == (1,) and not program.layers[0].rectify
        down_code, along_code = slides.compiled(sy, sx, is_summed) if is_separable else (0, 0)
        self._first_offsets = _first_offsets(program, planes.strides[1:])
        n_first = len(self._first_offsets)
        # Where this pass is the last, its bias of 0 keeps a response from being -0.
        first_code = partial(mixing.compiled, n_first, n_filters, has_bias=not is_separable)
        codes = [
            mixing.compiled(*weights.shape, has_bias=True, rectify=rectify)
            for weights, _, rectify in (() if is_summed else program.layers)
        ]
        self._layout = Layout(
            n_channels=n_channels,
            n_filters=n_filters,
            size=(sz, sy, sx),
            row=planes.strides[2],
            planes=self._address(planes),
            planes_channel=planes.strides[0],
            plane=planes.strides[1],
            first=self._address(program.first),
            first_code=0 if program.first is None else first_code(),
            n_first=n_first,
            down=self._address(program.down),
            down_code=down_code,
            along=self._address(program.along),
            along_code=along_code,
            is_summed=is_summed,
            ring=self._address(ring),
            ring_row=ring.strides[0],
            ring_depth=depth,
            lines=self._address(_floats(SPAN, row)),
            responses=self._address(responses),
            response_stride=responses.strides[0],
            response_offsets=self._address(_row_offsets(responses)),
            layers=self._address(np.concatenate(packed) if packed else None),
            layer_codes=self._address(np.array(codes, np.int64)),
            hidden=self._address(hidden),
            hidden_half=hidden.strides[0],
            hidden_stride=hidden.strides[1],
            hidden_offsets=self._address(_row_offsets(hidden[0])),
            results=self._address(_floats(program.widths[-1], strip)),
        )
        self._shape = shape

    def run(
        self,
        image: np.ndarray,
        context: Region,
        out: np.ndarray,
        *,
        mode: str = "reflect",
        constant: float = 0.0,
        scaling: np.ndarray | None = None,
        streamed: bool = False,
    ) -> bool:
        """Filter the ``context`` of a tile in ``image`` (C, ...), into ``out`` (n_outputs, *tile).

        ``scaling`` (C, 2) normalises the input. Then False is returned if any of that was NaN or
        infinite, and so taken as 0. What is ``streamed`` bypasses the caches, which is quicker if
        they could not hold it.
        """
        shape = tuple(n - s + 1 for n, s in zip(context.shape, self.program.size, strict=True))
        # The kernel works on raw addresses, so nothing else would catch a mismatch.
        fits = all(0 < n <= most for n, most in zip(shape, self._shape, strict=True))
        fits &= len(image) == self._layout.n_channels
        if not (fits and out.shape == (self.program.widths[-1], *shape) and out.flags.writeable):
            raise ValueError(f"cannot filter {context} of {image.shape} into {out.shape}")
        is_plain = out.dtype == np.float32 and out.strides[-1] == FLOAT_BYTES and out.flags.aligned
        target = out if is_plain else np.empty(out.shape, np.float32)
        strides = target.strides[0], target.strides[-3], target.strides[-2]
        box = Box(image, context, mode, constant, scaling)
        tables = self._widths, self._first_offsets
        sweep_tile(self._layout, box.feed, *tables, target.ctypes.data, strides, streamed)
        if not is_plain:
            out[...] = target
        return box.was_finite

    def _address(self, array: np.ndarray | None) -> int:
        if array is None:
            return 0
        self._arrays.append(array)
        return array.ctypes.data


def _first_offsets(program: Program, strides: Shape) -> np.ndarray:
    size = _in_3d(program.size) if program.down is None else (_in_3d(program.size)[0], 1, 1)
    return np.array(strides, np.int64) @ np.indices(size).reshape(3, -1)


def _floats(*shape: int) -> np.ndarray:
    """Zeros that start on a cache line, with slack for that and for the last step to overrun."""
    count = math.prod(shape)
    memory = np.zeros(count + 3 * ROW_STEP, np.float32)
    skip = -memory.ctypes.data // FLOAT_BYTES % LINE
    return memory[skip : skip + count].reshape(shape)


def _odd_lines(floats: int) -> int:
    """A stride of an odd number of cache lines, so that rows do not compete for cache sets."""
    return (-(-floats // LINE) | 1) * LINE


def _row_offsets(array: np.ndarray) -> np.ndarray:
    return np.arange(len(array), dtype=np.int64) * array.strides[0]


def _in_3d(shape: Shape) -> tuple[int, int, int]:
    z, y, x = (1, *map(int, shape))[-3:]
    return z, y, x
