"""Filters one padded tile, and runs dense layers on the responses while they are in cache.

The tile is swept in strips of a few rows. For each strip::

    tile --first axis--> ring of rows --middle axis--> lines --last axis--> responses
         (all filters share each load)   (3D only)                              |
                                                         out <-- dense layers --+

A non-separable bank has only the first pass, whose taps are then every offset in the filter.
"""

from typing import NamedTuple

import numpy as np

from sepdask.kernels.jit import helper, kernel
from sepdask.kernels.sums import ROW_STEP, STEP, STRIP_ROWS, along_row, copy_floats, down_rows, mix
from sepdask.kernels.vector import FLOAT_BYTES

BATCH = 6 * STEP
"""Voxels that go through all the dense layers together, within the first-level cache."""


class Layout(NamedTuple):
    """Where a program's numbers and scratch space lie: addresses and strides in bytes."""

    n_channels: int
    n_filters: int
    tile: int  # (channel, z, y, x)
    tile_channel: int
    tile_plane: int
    tile_row: int
    first: int  # (channel, tap + 1, filter); the extra tap is mix's bias
    first_offsets: int
    n_first: int
    middle: int  # (channel, filter, tap)
    n_middle: int
    last: int  # (channel, filter, tap)
    n_last: int
    ring: int  # (channel, filter, row, x)
    ring_filter: int
    ring_row: int
    ring_depth: int
    lines: int  # (row, x), with the ring's row stride
    responses: int  # (channel * filter, row * x)
    response_stride: int
    response_offsets: int
    layers: int  # each (input + 1, output), one after another
    rectified: int  # a bit for each layer
    hidden: int  # (2, unit, BATCH)
    hidden_half: int
    hidden_stride: int
    hidden_offsets: int
    results: int  # (output, row * x), with the responses' stride


@helper
def _first_pass(m: Layout, channel: int, plane: int, y: int, nx: int, width: int) -> None:
    """Bring the ring up to date for the strip that starts at row ``y``."""
    weights = m.first + channel * (m.n_first + 1) * m.n_filters * FLOAT_BYTES
    for row in range(0 if y == 0 else y + m.ring_depth - STRIP_ROWS, y + m.ring_depth):
        if m.n_last:
            stride, length = m.ring_filter, nx + m.n_last - 1
            target = m.ring + row % m.ring_depth * m.ring_row
        else:
            stride, length = m.response_stride, nx
            target = m.responses + (row - y) * width * FLOAT_BYTES
        target += channel * m.n_filters * stride
        source = plane + channel * m.tile_channel + row * m.tile_row
        mix(source, m.first_offsets, m.n_first, weights, m.n_filters, 0, target, stride, length)


@helper
def _middle_pass(m: Layout, index: int, slots: int, length: int) -> None:
    ring = m.ring + index * m.ring_filter
    weights = m.middle + index * (m.n_middle + 1) * FLOAT_BYTES
    if m.n_middle >= STRIP_ROWS - 1:
        down_rows(ring, slots, m.n_middle, weights, m.lines, m.ring_row, length)
    else:
        for row in range(STRIP_ROWS):
            target = m.lines + row * m.ring_row
            mix(ring, slots + 8 * row, m.n_middle, weights, 1, 0, target, 0, length)


@helper
def _last_pass(
    m: Layout, index: int, line: int, nx: int, response: int, out: int, ahead: int
) -> None:
    """Filter one line into ``out``, or into ``response`` if ``out`` is 0."""
    weights = m.last + index * m.n_last * FLOAT_BYTES
    for x in range(0, nx, ROW_STEP):
        at = x * FLOAT_BYTES
        direct = out != 0 and x + ROW_STEP <= nx
        along_row(line + at, m.n_last, weights, (out if direct else response) + at, ahead + at)
        if out != 0 and not direct:
            copy_floats(response + at, out + at, nx - x)


@helper
def _dense_layers(m: Layout, widths: np.ndarray, length: int) -> None:
    n_layers = len(widths) - 1
    for start in range(0, length, BATCH):
        count = min(BATCH, length - start)
        source, offsets, weights = m.responses + start * FLOAT_BYTES, m.response_offsets, m.layers
        for layer in range(n_layers):
            n_in, n_out, rectify = widths[layer], widths[layer + 1], m.rectified >> layer & 1
            if layer < n_layers - 1:
                target, stride = m.hidden + layer % 2 * m.hidden_half, m.hidden_stride
            else:
                target, stride = m.results + start * FLOAT_BYTES, m.response_stride
            mix(source, offsets, n_in, weights, n_out, rectify, target, stride, count)
            source, offsets = target, m.hidden_offsets
            weights += (n_in + 1) * n_out * FLOAT_BYTES


@kernel
def sweep_tile(
    m: Layout,
    widths: np.ndarray,
    shape: tuple[int, int, int],
    out: int,
    out_strides: tuple[int, int, int],
) -> None:
    """Fill ``out`` (output, z, y, x). ``widths`` counts the responses, then each layer's units."""
    nz, ny, nx = shape
    out_output, out_plane, out_row = out_strides
    width = -(-nx // ROW_STEP) * ROW_STEP
    row_bytes = width * FLOAT_BYTES
    has_layers = len(widths) > 1
    direct = m.n_last > 0 and not has_layers
    slots = np.empty(m.ring_depth, np.int64)
    for z in range(nz):
        for y in range(0, ny, STRIP_ROWS):
            n_rows = min(STRIP_ROWS, ny - y)
            strip = out + z * out_plane + y * out_row
            for row in range(m.ring_depth):
                slots[row] = (y + row) % m.ring_depth * m.ring_row
            for channel in range(m.n_channels):
                _first_pass(m, channel, m.tile + z * m.tile_plane, y, nx, width)
            for index in range(widths[0] if m.n_last else 0):
                lines = m.ring + index * m.ring_filter
                if m.n_middle:
                    _middle_pass(m, index, np.int64(slots.ctypes.data), nx + m.n_last - 1)
                    lines = m.lines
                for row in range(n_rows):
                    response = m.responses + index * m.response_stride + row * row_bytes
                    target = strip + index * out_output + row * out_row if direct else 0
                    ahead = target + out_output if direct else response
                    _last_pass(m, index, lines + row * m.ring_row, nx, response, target, ahead)
            if direct:
                continue
            if has_layers:
                _dense_layers(m, widths, n_rows * width)
            for output in range(widths[-1]):
                source = (m.results if has_layers else m.responses) + output * m.response_stride
                for row in range(n_rows):
                    target = strip + output * out_output + row * out_row
                    copy_floats(source + row * row_bytes, target, nx)
