"""Filters one tile, and runs dense layers on the responses while they are in cache.

The tile is swept in strips of SPAN rows. For each strip::

    image --> ring of planes --across planes--> ring of rows --down rows--> lines
                        (3D only; all filters share each load)                |
                          out <-- dense layers-- responses <--along rows------+

Rows are dealt into phases on their way in, and interleaved again on their way out. A non-separable
bank has only the first pass, whose taps are then every offset in the filter, and no phases.
"""

from typing import Any, NamedTuple

import numpy as np

from sepdask.kernels.codegen.copies import (
    copy_floats,
    fill_floats,
    finish_streams,
    prepare_stream,
    stream_floats,
)
from sepdask.kernels.codegen.jit import LANES, helper, kernel
from sepdask.kernels.codegen.native import call
from sepdask.kernels.codegen.vector import FLOAT_BYTES, integer_at
from sepdask.kernels.separable.deinterleave import SPAN, deal, interleave
from sepdask.kernels.separable.filter_1d import ROW_STEP
from sepdask.kernels.separable.load_rows import Feed, expect_row, fetch, read_row
from sepdask.kernels.separable.mixing import BATCH


class Layout(NamedTuple):
    """Where a program's numbers and scratch space lie: addresses and strides in bytes."""

    n_channels: int
    n_filters: int
    size: tuple[int, int, int]
    row: int  # the stride of rows in the planes, the ring and the lines
    planes: int  # (channel, z modulo the filter's depth, y, x)
    planes_channel: int
    plane: int
    first: int  # (channel, tap + 1, filter), with mix's bias last; 0 if there is no such pass
    first_code: int
    n_first: int
    down: int  # (channel, filter, tap); 0 for a non-separable bank
    down_code: int
    along: int  # (channel, filter, tap)
    along_code: int
    is_summed: bool  # whether that also applies the only layer, as for a logistic model
    ring: int  # (y modulo the depth, channel * filter, x), so one filter's row leads to the next's
    ring_row: int
    ring_depth: int
    lines: int  # (row, x)
    responses: int  # (channel * filter, row * x)
    response_stride: int
    response_offsets: int
    layers: int  # each (input + 1, output), one after another
    layer_codes: int
    hidden: int  # (2, unit, BATCH)
    hidden_half: int
    hidden_stride: int
    hidden_offsets: int
    results: int  # (output, row * x), with the responses' stride


class _Strip(NamedTuple):
    """The rows in hand, and where their first output goes."""

    z: int  # of the newest plane
    y: int
    n_rows: int
    nx: int
    width: int  # of a row of responses
    pitch: int  # floats in a phase
    out: int
    out_output: int
    out_row: int
    streamed: bool
    first_offsets: int  # of its taps, in the planes
    slots: int  # the offsets of the rows that the pass down them reads


@helper
def _first_new_row(m: Layout, s: _Strip) -> int:
    """The first row of input that no earlier strip in this plane has needed."""
    return s.y + m.ring_depth - SPAN if s.y else 0


@helper
def _take_in(m: Layout, s: _Strip, feed: Feed, z: int) -> None:
    """Read the new rows of one plane."""
    for channel in range(m.n_channels):
        plane = m.planes + channel * m.planes_channel + z % m.size[0] * m.plane
        for y in range(_first_new_row(m, s), min(s.y + m.ring_depth, feed.shape[1])):
            if z < s.z or not m.down:
                expect_row(feed, channel, z, y + SPAN)
            read_row(feed, channel, z, y, m.lines if m.down else plane + y * m.row)
            if m.down:
                deal(m.lines, plane + y * m.row, s.pitch, -(-s.pitch // LANES))


@helper
def _expect(m: Layout, s: _Strip, feed: Feed, index: int) -> None:
    """Start to fetch a filter's share of the next strip's rows. All at once, they would stall."""
    channel = index // m.n_filters
    plane = m.planes + channel * m.planes_channel + s.z % m.size[0] * m.plane
    first = s.y + m.ring_depth
    for y in range(first + index % m.n_filters, first + SPAN, m.n_filters):
        expect_row(feed, channel, s.z, y)
        fetch(plane + y * m.row, m.row)


@helper
def _first_pass(m: Layout, s: _Strip, y: int, target: int, stride: int, length: int) -> None:
    for channel in range(m.n_channels):
        weights = m.first + channel * (m.n_first + 1) * m.n_filters * FLOAT_BYTES
        source = m.planes + channel * m.planes_channel + y * m.row
        first = target + channel * m.n_filters * stride
        taps = source, s.first_offsets, m.n_first, weights
        call(m.first_code, (*taps, m.n_filters, first, stride, length))


@helper
def _fill_ring(m: Layout, s: _Strip) -> None:
    for y in range(_first_new_row(m, s), s.y + m.ring_depth):
        _first_pass(m, s, y, m.ring + y % m.ring_depth * m.ring_row, m.row, SPAN * s.pitch)


@helper
def _down_rows(m: Layout, s: _Strip, index: int, ahead: int) -> None:
    if m.first:
        source = m.ring + index * m.row
    else:
        source = m.planes + index // m.n_filters * m.planes_channel + s.y * m.row
    weights = m.down + index * m.size[1] * FLOAT_BYTES
    length = SPAN * s.pitch
    call(m.down_code, (weights, source, s.slots, m.lines, m.row, length, ahead, s.out_row))


@helper
def _along_rows(
    m: Layout, s: _Strip, index: int, row: int, n_rows: int, target: int, ahead: int
) -> None:
    weights, source = m.along + index * m.size[2] * FLOAT_BYTES, m.lines + row * m.row
    phase, stride = s.pitch * FLOAT_BYTES, s.width * FLOAT_BYTES
    share = m.layers + index * FLOAT_BYTES
    call(m.along_code, (weights, share, source, m.row, phase, target, stride, n_rows, s.nx, ahead))


@helper
def _dense_layers(m: Layout, widths: np.ndarray, length: int) -> None:
    n_layers = len(widths) - 1
    batch = BATCH if n_layers > 1 else length
    for start in range(0, length, batch):
        count = min(batch, length - start)
        source, offsets, weights = m.responses + start * FLOAT_BYTES, m.response_offsets, m.layers
        for layer in range(n_layers):
            n_in, n_out, code = widths[layer], widths[layer + 1], integer_at(m.layer_codes, layer)
            if layer < n_layers - 1:
                target, stride = m.hidden + layer % 2 * m.hidden_half, m.hidden_stride
            else:
                target, stride = m.results + start * FLOAT_BYTES, m.response_stride
            call(code, (source, offsets, n_in, weights, n_out, target, stride, count))
            source, offsets = target, m.hidden_offsets
            weights += (n_in + 1) * n_out * FLOAT_BYTES


@helper
def _prepare_output(s: _Strip, output: int) -> None:
    for row in range(s.n_rows if s.streamed else 0):
        prepare_stream(s.out + output * s.out_output + row * s.out_row, s.nx)


@helper
def _write_row(m: Layout, s: _Strip, output: int, row: int, values: int) -> None:
    target, done = s.out + output * s.out_output + row * s.out_row, 0
    if m.down:
        done = 0 if s.streamed else s.nx - s.nx % (SPAN * LANES)
        interleave(values, target, done)
        values, target = values + done * FLOAT_BYTES, target + done * FLOAT_BYTES
        interleave(values, values, s.nx - done)
    if s.streamed:
        stream_floats(values, target, s.nx)
    elif done < s.nx:
        copy_floats(values, target, s.nx - done)


@helper
def _stream_filter(m: Layout, s: _Strip, index: int) -> None:
    """Without layers a response leaves at once. Row by row, its writing overlaps the next sums."""
    _prepare_output(s, index)
    out = s.out + index * s.out_output
    _down_rows(m, s, index, 0 if s.streamed else out)
    for row in range(s.n_rows):
        # The pass down has fetched the upper rows, which leaves half a row for each of these.
        ahead = out + (SPAN + row) // 2 * s.out_row + row % 2 * s.nx * FLOAT_BYTES // 2
        _along_rows(m, s, index, row, 1, m.responses, 0 if s.streamed else ahead)
        _write_row(m, s, index, row, m.responses)


@helper
def _sweep_strip(m: Layout, s: _Strip, feed: Feed, widths: np.ndarray) -> None:
    n_responses, has_layers = widths[0], len(widths) > 1
    if m.down and m.first:
        _fill_ring(m, s)
    if m.down and not has_layers:
        for index in range(n_responses):
            _expect(m, s, feed, index)
            _stream_filter(m, s, index)
        return
    if m.is_summed:
        fill_floats(m.layers + n_responses * FLOAT_BYTES, m.results, s.n_rows * s.width)
    for index in range(n_responses if m.down else 0):
        target = m.results if m.is_summed else m.responses + index * m.response_stride
        _expect(m, s, feed, index)
        _down_rows(m, s, index, 0)
        for row in range(index, s.n_rows if m.is_summed else 0, n_responses):
            fetch(s.out + row * s.out_row, s.nx * FLOAT_BYTES)
        _along_rows(m, s, index, 0, s.n_rows, target, 0)
    for row in range(0 if m.down else s.n_rows):
        target = m.responses + row * s.width * FLOAT_BYTES
        _first_pass(m, s, s.y + row, target, m.response_stride, s.nx)
    if has_layers and not m.is_summed:
        _dense_layers(m, widths, s.n_rows * s.width)
    for output in range(widths[-1]):
        _prepare_output(s, output)
        values = (m.results if has_layers else m.responses) + output * m.response_stride
        for row in range(s.n_rows):
            _write_row(m, s, output, row, values + row * s.width * FLOAT_BYTES)


@kernel
def sweep_tile(
    m: Layout,
    feed: Feed,
    widths: np.ndarray,
    first_offsets: np.ndarray,
    out: int,
    out_strides: tuple[int, int, int],
    streamed: bool,
) -> None:
    """Fill ``out`` (output, z, y, x). ``widths`` counts the responses, then each layer's units."""
    (sz, sy, sx), (out_output, out_plane, out_row) = m.size, out_strides
    nz, ny, nx = feed.shape[0] - sz + 1, feed.shape[1] - sy + 1, feed.shape[2] - sx + 1
    width, pitch = -(-nx // ROW_STEP) * ROW_STEP, -(-feed.shape[2] // SPAN)
    offsets, slots = np.empty_like(first_offsets), np.arange(m.ring_depth) * m.row
    for z in range(nz):
        for tap, offset in enumerate(first_offsets):
            offsets[tap] = (offset + z * m.plane) % (sz * m.plane)
        for y in range(0, ny, SPAN):
            for row in range(m.ring_depth if m.first else 0):
                slots[row] = (y + row) % m.ring_depth * m.ring_row
            place = out + z * out_plane + y * out_row, out_output, out_row, streamed
            tables: Any = np.int64(offsets.ctypes.data), np.int64(slots.ctypes.data)
            strip = _Strip(z + sz - 1, y, min(SPAN, ny - y), nx, width, pitch, *place, *tables)
            for entering in range(z + sz - 1 if z else 0, z + sz):
                _take_in(m, strip, feed, entering)
            _sweep_strip(m, strip, feed, widths)
    finish_streams()
