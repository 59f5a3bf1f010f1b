"""Back-propagation through a stack whose rings kept every slab.

What lay between two stages' outputs is computed again, as that is quicker than memory.
"""

from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir
from numba.core import cgutils

from sepdask.kernels.codegen.jit import LANES, helper, kernel
from sepdask.kernels.codegen.vector import FLOAT_BYTES, Emitter, Value, emitted
from sepdask.kernels.network.pixels import GROUP, product
from sepdask.kernels.network.stack import (
    Places,
    centre,
    filter_axis,
    filter_image,
    locate_taps,
    span,
)
from sepdask.kernels.sparse.rows import write


class GradientPlaces(NamedTuple):
    """Addresses of what the loss's gradient is, for each of `Places`."""

    parameters: int  # added to
    transposed: int  # the parameters, with each mixing as (width_out, width_in)
    slabs: int  # of one stage
    earlier: int  # of the stage before it
    plane: int
    line: int
    filtered: int


@emitted
def _clear(e: Emitter, address: Value, n_bytes: Value) -> None:
    cgutils.memset(e.builder, e.builder.inttoptr(address, ir.IntType(8).as_pointer()), n_bytes, 0)


@emitted
def _gate(
    e: Emitter, gradient: Value, output: Value, biases: Value, count: Value, width: Value
) -> None:
    """Zero the gradient where a ReLU's ``output`` is 0, and add its sum to the biases'."""
    pitch = e.at(0, width, FLOAT_BYTES)
    with e.loop(0, width, GROUP) as first:
        channels = [e.at(first, lane) for lane in range(0, GROUP, LANES)]
        totals = [e.accumulator(e.load(biases, channel)) for channel in channels]
        with e.loop(0, count) as pixel:
            address, gate = e.at(gradient, pixel, pitch), e.at(output, pixel, pitch)
            for channel, total in zip(channels, totals, strict=True):
                is_open = e.builder.fcmp_ordered("!=", e.load(gate, channel), e.zero)
                value = e.builder.select(is_open, e.load(address, channel), e.zero)
                e.store(value, address, channel)
                e.builder.store(e.builder.fadd(e.total(total), value), total)
        for channel, total in zip(channels, totals, strict=True):
            e.store(e.total(total), biases, channel)


@emitted
def _add(e: Emitter, target: Value, source: Value, n_floats: Value) -> None:
    with e.loop(0, n_floats, LANES) as at:
        e.store(e.builder.fadd(e.load(target, at), e.load(source, at)), target, at)


def _through_taps(n_taps: int) -> Any:
    @emitted
    def through(
        e: Emitter,
        gradient: Value,
        source: Value,
        source_gradient: Value,
        weights: Value,
        weights_gradient: Value,
        offsets: Value,
        count: Value,
        width: Value,
    ) -> None:
        """Add to the gradients of some taps' ``weights`` and of the pixels under them."""
        pitch = e.at(0, width, FLOAT_BYTES)
        shifts = [e.integer(offsets, tap) for tap in range(n_taps)]
        lanes = range(0, GROUP, LANES)
        with e.loop(0, width, GROUP) as first:
            corner = e.at(0, first, FLOAT_BYTES)
            rows = [e.at(corner, tap, pitch) for tap in range(n_taps)]
            taps = [[e.load(e.at(weights, row), lane) for lane in lanes] for row in rows]
            places = [e.at(weights_gradient, row) for row in rows]
            sums = [[e.accumulator(e.load(place, lane)) for lane in lanes] for place in places]
            with e.loop(0, count) as pixel:
                here = e.at(corner, pixel, pitch)
                values = [e.load(e.at(gradient, here), lane) for lane in lanes]
                for shift, own_taps, own_sums in zip(shifts, taps, sums, strict=True):
                    under, back = (e.at(e.at(at, shift), here) for at in (source, source_gradient))
                    for lane, value, tap, total in zip(
                        lanes, values, own_taps, own_sums, strict=True
                    ):
                        e.add_product(total, value, e.load(under, lane))
                        passed = e.accumulator(e.load(back, lane))
                        e.add_product(passed, tap, value)
                        e.store(e.total(passed), back, lane)
            for place, own_sums in zip(places, sums, strict=True):
                for lane, total in zip(lanes, own_sums, strict=True):
                    e.store(e.total(total), place, lane)

    return through


_through_one, _through_three = _through_taps(1), _through_taps(3)


@helper
def _through_axis(
    stage: Any,
    axis: int,
    parameters: tuple[int, int],
    offsets: np.ndarray,
    gradient: int,
    source: tuple[int, int],
    count: int,
) -> None:
    """The reverse of `filter_axis`. The pairs are of values and of their gradient."""
    if stage.taps[axis] == 1:
        _add(source[1] + offsets[axis, 0], gradient, count * stage.width_in)
        return
    tap = 0
    while tap < stage.taps[axis]:
        row = stage.factors[axis] + tap * stage.width_in * FLOAT_BYTES
        weights = (parameters[0] + row, parameters[1] + row)
        table = np.int64(offsets.ctypes.data) + axis * offsets.strides[0] + tap * offsets.strides[1]
        if tap + 3 <= stage.taps[axis]:
            _through_three(gradient, *source, *weights, table, count, stage.width_in)
            tap += 3
        else:
            _through_one(gradient, *source, *weights, table, count, stage.width_in)
            tap += 1


@helper
def _through_image(
    stage: Any, at: Places, of: GradientPlaces, shape: tuple[int, int, int], index: int
) -> None:
    count, pixel = shape[1] * shape[2], stage.width_in * FLOAT_BYTES
    each = stage.width_in // stage.n_channels
    for channel in range(stage.n_channels):
        column = channel * each * FLOAT_BYTES
        source = at.image + (channel * shape[0] + index) * count * FLOAT_BYTES
        target = of.parameters + stage.factors[0] + column
        product(
            (target, pixel),
            (target, pixel, at.zeros),
            (source, count * FLOAT_BYTES, np.int64(FLOAT_BYTES)),
            (of.plane + column, pixel),
            (stage.taps[0], count, each),
            np.int64(0),
        )


@helper
def _through_mixing(
    stage: Any, at: Places, of: GradientPlaces, gradient: int, filtered: int, count: int
) -> None:
    none, one = np.int64(0), np.int64(FLOAT_BYTES)
    pixel_in, pixel_out = stage.width_in * FLOAT_BYTES, stage.width_out * FLOAT_BYTES
    target = of.parameters + stage.mixing
    product(
        (target, pixel_out),
        (target, pixel_out, at.zeros),
        (filtered, one, pixel_in),
        (gradient, pixel_out),
        (stage.width_in, count, stage.width_out),
        none,
    )
    product(
        (of.filtered, pixel_in),
        (at.zeros, none, at.zeros),
        (gradient, pixel_out, one),
        (of.transposed + stage.mixing, pixel_in),
        (count, stage.width_out, stage.width_in),
        none,
    )


@kernel
def back_propagate(
    stages: np.ndarray,
    at: Places,
    of: GradientPlaces,
    shape: tuple[int, int, int],
    offsets: np.ndarray,
    errors: np.ndarray,
) -> None:
    """After `run_stack`. ``errors`` is the gradient of the loss for its logits."""
    none, parameters = np.int64(0), (at.parameters, of.parameters)
    n_slabs, rows, length = shape
    for stage in stages:
        n_slabs -= span(stage, none)
        rows -= span(stage, none + 1)
        length -= span(stage, none + 2)
    last, slabs, earlier = stages[len(stages) - 1], of.slabs, of.earlier
    _clear(slabs, n_slabs * last.pitch)
    for output in range(len(errors)):
        for index in range(n_slabs):
            for pixel in range(rows * length):
                where = pixel * last.width_out + output
                write(slabs + index * last.pitch, where, errors[output, index, pixel])

    for k in range(len(stages) - 1, -1, -1):
        stage, before = stages[k], stages[max(k - 1, 0)]
        ny, nx = rows + span(stage, none + 1), length + span(stage, none + 2)
        pixel_in, pixel_out = stage.width_in * FLOAT_BYTES, stage.width_out * FLOAT_BYTES
        biases = of.parameters + stage.mixing + stage.width_in * pixel_out
        cleared = 0
        for index in range(n_slabs):
            locate_taps(stages, k, index, nx, offsets)
            if k:
                plane = filter_axis(stage, none, at, offsets, before.ring, at.plane, ny * nx)
                reached = (index + span(stage, none) + 1) * before.pitch
                _clear(earlier + cleared, reached - cleared)
                cleared = reached
            else:
                plane = filter_image(stage, at, shape, index)
            _clear(of.plane, ny * nx * pixel_in)
            for y in range(rows):
                row, place = y * nx * pixel_in, index * stage.pitch + y * length * pixel_out
                line = filter_axis(stage, none + 1, at, offsets, plane + row, at.line, nx)
                filtered = filter_axis(stage, none + 2, at, offsets, line, at.filtered, length)
                gradient = slabs + place
                gate = stage.ring + place if stage.rectify else gradient
                _gate(gradient, gate, biases, length, stage.width_out)
                if stage.residual:
                    _add(earlier + centre(stage, offsets) + row, gradient, length * stage.width_in)
                _through_mixing(stage, at, of, gradient, filtered, length)
                inputs = (plane + row, of.plane + row)
                if stage.taps[1] == 1:
                    _through_axis(stage, none + 2, parameters, offsets, of.filtered, inputs, length)
                    continue
                _clear(of.line, nx * pixel_in)
                lines = (line, of.line)
                _through_axis(stage, none + 2, parameters, offsets, of.filtered, lines, length)
                _through_axis(stage, none + 1, parameters, offsets, of.line, inputs, nx)
            if k:
                inputs = (before.ring, earlier)
                _through_axis(stage, none, parameters, offsets, of.plane, inputs, ny * nx)
            else:
                _through_image(stage, at, of, shape, index)
        n_slabs, rows, length = n_slabs + span(stage, none), ny, nx
        slabs, earlier = earlier, slabs
