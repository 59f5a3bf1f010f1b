"""The three inner loops. Each keeps 8 to 12 vector sums in registers and shares its loads.

Arguments are byte addresses, byte strides and counts. Lengths are rounded up to whole steps,
so buffers need slack. Every lane does the same operations in the same order at any vector
width, which is what makes results identical between blocks and between CPUs.
"""

from typing import Any

from sepdask.kernels.jit import LANES, helper
from sepdask.kernels.vector import FLOAT_BYTES, Emitter, Value, emitted

STEP_VECTORS = 3
STEP = STEP_VECTORS * LANES
"""Floats that ``mix`` and ``down_rows`` produce at a time."""

STRIP_ROWS = 4
"""Rows that ``down_rows`` produces at once."""

ROW_VECTORS = 8
ROW_STEP = ROW_VECTORS * LANES
"""Floats that ``along_row`` produces at a time."""

_GROUP = 4
_PHASES = 8  # fixes the order of the sum in along_row, so it must not follow LANES


def _mixer(n_outputs: int, n_vectors: int) -> Any:
    @emitted
    def mix_step(
        e: Emitter,
        source: Value,
        offsets: Value,
        n_taps: Value,
        weights: Value,
        tap_stride: Value,
        rectify: Value,
        target: Value,
        target_stride: Value,
    ) -> None:
        biases = [e.splat(e.at(weights, n_taps, tap_stride), o) for o in range(n_outputs)]
        sums = [[e.accumulator(bias) for _ in range(n_vectors)] for bias in biases]
        with e.loop(0, n_taps) as tap:
            row = e.at(source, e.integer(offsets, tap))
            values = [e.load(row, v * LANES) for v in range(n_vectors)]
            for output in range(n_outputs):
                weight = e.splat(e.at(weights, tap, tap_stride), output)
                for total, value in zip(sums[output], values, strict=True):
                    e.add_product(total, weight, value)
        with e.builder.if_then(e.builder.icmp_signed("!=", rectify, rectify.type(0))):
            for total in (total for row_sums in sums for total in row_sums):
                e.builder.store(e.at_least(e.total(total), e.zero), total)
        for output in range(n_outputs):
            for v, total in enumerate(sums[output]):
                e.store(e.total(total), e.at(target, output, target_stride), v * LANES)

    return mix_step


_mix_group = _mixer(_GROUP, STEP_VECTORS)
_mix_single = _mixer(1, STEP_VECTORS)
_mix_single_wide = _mixer(1, 3 * STEP_VECTORS)


@helper
def mix(
    source: int,
    offsets: int,
    n_taps: int,
    weights: int,
    n_outputs: int,
    rectify: int,
    target: int,
    target_stride: int,
    length: int,
) -> None:
    """``target[o, i] = weights[-1, o] + sum(weights[t, o] * source[offsets[t] + i])``.

    With rows of an image for taps, this filters; with feature planes, it is a dense layer.
    """
    pitch, step, end = n_outputs * FLOAT_BYTES, STEP * FLOAT_BYTES, length * FLOAT_BYTES
    grouped = n_outputs - n_outputs % _GROUP
    for output in range(0, grouped, _GROUP):
        taps, row = weights + output * FLOAT_BYTES, target + output * target_stride
        for at in range(0, end, step):
            _mix_group(source + at, offsets, n_taps, taps, pitch, rectify, row + at, target_stride)
    for output in range(grouped, n_outputs):
        taps, row = weights + output * FLOAT_BYTES, target + output * target_stride
        at = 0
        while at + 2 * step < end:
            _mix_single_wide(source + at, offsets, n_taps, taps, pitch, rectify, row + at, 0)
            at += 3 * step
        while at < end:
            _mix_single(source + at, offsets, n_taps, taps, pitch, rectify, row + at, 0)
            at += step


@emitted
def down_rows(
    e: Emitter,
    source: Value,
    offsets: Value,
    n_taps: Value,
    weights: Value,
    target: Value,
    target_stride: Value,
    length: Value,
) -> None:
    """``target[r, i] = sum(weights[t] * source[offsets[r + t] + i])`` for a strip of rows.

    Each source row is loaded once for all the rows that need it. Needs STRIP_ROWS - 1 taps.
    """
    with e.loop(0, length, STEP) as start:
        sums = [[e.accumulator(e.zero) for _ in range(STEP_VECTORS)] for _ in range(STRIP_ROWS)]

        def add_source_row(index: Value, rows: range) -> None:
            address = e.at(e.at(source, e.integer(offsets, index)), start, FLOAT_BYTES)
            values = [e.load(address, v * LANES) for v in range(STEP_VECTORS)]
            for row in rows:
                weight = e.splat(e.at(weights, index, FLOAT_BYTES), -row)
                for total, value in zip(sums[row], values, strict=True):
                    e.add_product(total, weight, value)

        for index in range(STRIP_ROWS - 1):
            add_source_row(index, range(index + 1))
        with e.loop(STRIP_ROWS - 1, n_taps) as index:
            add_source_row(index, range(STRIP_ROWS))
        for past in range(STRIP_ROWS - 1):
            add_source_row(e.at(n_taps, past), range(past + 1, STRIP_ROWS))
        for row in range(STRIP_ROWS):
            address = e.at(e.at(target, row, target_stride), start, FLOAT_BYTES)
            for v, total in enumerate(sums[row]):
                e.store(e.total(total), address, v * LANES)


@emitted
def along_row(
    e: Emitter, source: Value, n_taps: Value, weights: Value, target: Value, ahead: Value
) -> None:
    """``target[i] = sum(weights[t] * source[i + t])`` for ROW_STEP floats.

    These loads straddle cache lines, which halves their rate. Taps 8 apart read the same
    vectors, so the sum runs 0, 8, 16, ..., 1, 9, 17, ... and loads each of those once.
    The lines at ``ahead`` are fetched meanwhile, for a later call to write.
    """
    sums = [e.accumulator(e.zero) for _ in range(ROW_VECTORS)]
    for floats in range(0, ROW_STEP, 16):
        e.prefetch(ahead, floats)

    def add_taps(first: Value, count: int) -> None:
        taps = [e.splat(e.at(weights, first, FLOAT_BYTES), _PHASES * t) for t in range(count)]
        uses = [(_PHASES * t + LANES * v, t, v) for t in range(count) for v in range(ROW_VECTORS)]
        address = e.at(source, first, FLOAT_BYTES)
        for floats, tap, vector in sorted(uses):
            e.add_product(sums[vector], taps[tap], e.load(address, floats))

    with e.loop(0, _PHASES) as phase, e.loop(phase, n_taps, 3 * _PHASES) as first:
        left = e.at(n_taps, first, -1)
        with e.builder.if_else(e.builder.icmp_signed(">", left, left.type(2 * _PHASES))) as arms:
            with arms[0]:
                add_taps(first, 3)
            with (
                arms[1],
                e.builder.if_else(e.builder.icmp_signed(">", left, left.type(_PHASES))) as (
                    two,
                    one,
                ),
            ):
                with two:
                    add_taps(first, 2)
                with one:
                    add_taps(first, 1)
    for v, total in enumerate(sums):
        e.store(e.total(total), target, v * LANES)


@emitted
def copy_floats(e: Emitter, source: Value, target: Value, length: Value) -> None:
    """Copy exactly ``length`` floats."""
    e.copy(source, target, length)
