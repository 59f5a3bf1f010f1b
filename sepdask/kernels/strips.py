"""Filters one padded tile, and runs dense layers on the responses while they are in cache.

The tile is swept in strips of SPAN rows. For each strip::

    tile --across planes--> ring of rows --down rows--> lines --along rows--> responses
           (3D only; all filters share each load)                                |
                                                          out <-- dense layers --+

Rows are dealt into phases first, and interleaved again on their way out. A non-separable bank has
only the first pass, whose taps are then every offset in the filter, and its rows stay in order.
"""

from typing import NamedTuple

import numpy as np

from sepdask.kernels.copies import copy_floats, finish_streams, prepare_stream, stream_floats
from sepdask.kernels.jit import LANES, helper, kernel
from sepdask.kernels.mixing import STEP, mix
from sepdask.kernels.native import call
from sepdask.kernels.phases import SPAN, deal, interleave
from sepdask.kernels.slides import ROW_STEP
from sepdask.kernels.vector import FLOAT_BYTES

BATCH = 2 * STEP
"""Voxels that go through all the dense layers together, within the first-level cache."""

RING_ROWS = 4
"""Rows that enter the ring together, as one run of floats."""


class Layout(NamedTuple):
    """Where a program's numbers and scratch space lie: addresses and strides in bytes."""

    n_channels: int
    n_filters: int
    size: tuple[int, int, int]
    row: int  # the stride of rows in the tile, the ring and the lines
    tile: int  # (channel, z, y, x)
    tile_channel: int
    tile_plane: int
    first: int  # (channel, tap + 1, filter); the extra tap is mix's bias. 0 if there is no such pass
    first_offsets: int
    n_first: int
    down: int  # (channel, filter, tap); 0 for a non-separable bank
    down_code: int
    along: int  # (channel, filter, tap)
    along_code: int
    ring: int  # (channel, filter, group, row, x), with room after each group for mix to overrun
    ring_filter: int
    ring_group: int
    ring_depth: int
    lines: int  # (row, x)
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


class _Strip(NamedTuple):
    """The rows in hand, and where their first output goes."""

    plane: int
    y: int
    n_rows: int
    nx: int
    width: int  # of a row of responses
    pitch: int  # floats in a phase
    out: int
    out_output: int
    out_row: int
    streamed: bool


@helper
def _deal_plane(m: Layout, plane: int, n_rows: int, pitch: int) -> None:
    for channel in range(m.n_channels):
        for y in range(n_rows):
            row = plane + channel * m.tile_channel + y * m.row
            deal(row, m.lines, pitch, -(-pitch // LANES))
            copy_floats(m.lines, row, SPAN * pitch)


@helper
def _first_pass(m: Layout, s: _Strip, y: int, target: int, stride: int, length: int) -> None:
    for channel in range(m.n_channels):
        weights = m.first + channel * (m.n_first + 1) * m.n_filters * FLOAT_BYTES
        source = s.plane + channel * m.tile_channel + y * m.row
        first = target + channel * m.n_filters * stride
        mix(source, m.first_offsets, m.n_first, weights, m.n_filters, 0, first, stride, length)


@helper
def _slot(m: Layout, y: int) -> int:
    """Where in a filter's ring a row lies."""
    return y % m.ring_depth // RING_ROWS * m.ring_group + y % RING_ROWS * m.row


@helper
def _fill_ring(m: Layout, s: _Strip) -> None:
    length = SPAN * s.pitch
    # Rows that nearly fill their stride are taken together, so that only the last is rounded up.
    together = RING_ROWS if (length + STEP // 2) * FLOAT_BYTES > m.row else 1
    length += (together - 1) * m.row // FLOAT_BYTES
    for y in range(s.y + m.ring_depth - SPAN if s.y else 0, s.y + m.ring_depth, together):
        _first_pass(m, s, y, m.ring + _slot(m, y), m.ring_filter, length)


@helper
def _filter_strip(m: Layout, s: _Strip, index: int, slots: int, target: int) -> None:
    """The passes down and along the rows, for one filter."""
    if m.first:
        source = m.ring + index * m.ring_filter
    else:
        source = s.plane + index // m.n_filters * m.tile_channel + s.y * m.row
    down, along = (index * m.size[1] * FLOAT_BYTES, index * m.size[2] * FLOAT_BYTES)
    call(m.down_code, (m.down + down, source, slots, m.lines, m.row, SPAN * s.pitch))
    phase, stride = s.pitch * FLOAT_BYTES, s.width * FLOAT_BYTES
    call(m.along_code, (m.along + along, m.lines, m.row, phase, target, stride, s.n_rows, s.nx))


@helper
def _dense_layers(m: Layout, widths: np.ndarray, length: int) -> None:
    n_layers = len(widths) - 1
    batch = BATCH if n_layers > 1 else length
    for start in range(0, length, batch):
        count = min(batch, length - start)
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


@helper
def _prepare_output(s: _Strip, output: int) -> None:
    for row in range(s.n_rows if s.streamed else 0):
        prepare_stream(s.out + output * s.out_output + row * s.out_row, s.nx)


@helper
def _write_output(m: Layout, s: _Strip, output: int, values: int) -> None:
    for row in range(s.n_rows):
        source = values + row * s.width * FLOAT_BYTES
        if m.down:
            interleave(source, m.lines, s.nx)
            source = m.lines
        target = s.out + output * s.out_output + row * s.out_row
        if s.streamed:
            stream_floats(source, target, s.nx)
        else:
            copy_floats(source, target, s.nx)


@helper
def _sweep_strip(m: Layout, s: _Strip, widths: np.ndarray, slots: int) -> None:
    has_layers = len(widths) > 1
    if m.down:
        if m.first:
            _fill_ring(m, s)
        for index in range(widths[0]):
            # Without layers a response leaves at once, so all can use one place, in the cache.
            response = m.responses + has_layers * index * m.response_stride
            if not has_layers:
                _prepare_output(s, index)
            _filter_strip(m, s, index, slots, response)
            if not has_layers:
                _write_output(m, s, index, response)
        if not has_layers:
            return
    else:
        for row in range(s.n_rows):
            target = m.responses + row * s.width * FLOAT_BYTES
            _first_pass(m, s, s.y + row, target, m.response_stride, s.nx)
    if has_layers:
        _dense_layers(m, widths, s.n_rows * s.width)
    for output in range(widths[-1]):
        _prepare_output(s, output + 1)
        values = (m.results if has_layers else m.responses) + output * m.response_stride
        _write_output(m, s, output, values)


@kernel
def sweep_tile(
    m: Layout,
    widths: np.ndarray,
    shape: tuple[int, int, int],
    out: int,
    out_strides: tuple[int, int, int],
    streamed: bool,
) -> None:
    """Fill ``out`` (output, z, y, x). ``widths`` counts the responses, then each layer's units."""
    (nz, ny, nx), (sz, sy, sx) = shape, m.size
    out_output, out_plane, out_row = out_strides
    width, pitch = -(-nx // ROW_STEP) * ROW_STEP, -(-(nx + sx - 1) // SPAN)
    slots = np.arange(m.ring_depth) * m.row
    for z in range(nz):
        for entering in range(z + sz - 1 if z else 0, z + sz if m.down else 0):
            _deal_plane(m, m.tile + entering * m.tile_plane, ny + sy - 1, pitch)
        for y in range(0, ny, SPAN):
            for row in range(m.ring_depth if m.first else 0):
                slots[row] = _slot(m, y + row)
            plane, corner = m.tile + z * m.tile_plane, out + z * out_plane + y * out_row
            n_rows = min(SPAN, ny - y)
            s = _Strip(plane, y, n_rows, nx, width, pitch, corner, out_output, out_row, streamed)
            _sweep_strip(m, s, widths, np.int64(slots.ctypes.data))
    finish_streams()
