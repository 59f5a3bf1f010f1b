"""Inner loops on runs of pixels whose channels lie together, at raw byte addresses.

A vector holds channels of one pixel, so that every load is aligned at any dilation, and short
rows waste nothing. Each channel gets the same operations in the same order at any vector width.
"""

from typing import Any

from sepdask.kernels.codegen.jit import LANES, helper
from sepdask.kernels.codegen.vector import FLOAT_BYTES, Emitter, Value, emitted

GROUP = 16
"""Every width is a multiple of this many channels."""

OVERRUN = 8
"""Counts of pixels or rows are rounded up by less than this, so buffers need slack."""

_SUMS = 16 if LANES == 16 else 8  # AVX-512 has twice the registers
_WIDE = 2 * GROUP if LANES == 16 else GROUP


def _multiplier(n_floats: int) -> Any:
    vectors = range(0, n_floats, LANES)
    n_rows = min(OVERRUN, _SUMS // len(vectors))

    @emitted
    def multiply(
        e: Emitter,
        target: Value,
        pitch: Value,
        start: Value,
        start_pitch: Value,
        bias: Value,
        left: Value,
        row_stride: Value,
        term_stride: Value,
        right: Value,
        right_pitch: Value,
        count: Value,
        n_terms: Value,
        width: Value,
        rectify: Value,
    ) -> None:
        with e.loop(0, count, n_rows) as first, e.loop(0, width, n_floats) as column:
            rows = [e.at(first, row) for row in range(n_rows)]
            places = [e.at(column, v) for v in vectors]
            sums = [
                [
                    e.accumulator(e.builder.fadd(e.load(origin, at), e.load(bias, at)))
                    for at in places
                ]
                for origin in (e.at(start, row, start_pitch) for row in rows)
            ]
            lefts = [e.at(left, row, row_stride) for row in rows]
            with e.loop(0, n_terms) as term:
                values = [e.load(e.at(right, term, right_pitch), at) for at in places]
                for address, row_sums in zip(lefts, sums, strict=True):
                    factor = e.splat(e.at(address, term, term_stride))
                    for total, value in zip(row_sums, values, strict=True):
                        e.add_product(total, factor, value)
            with e.builder.if_then(e.builder.icmp_signed("!=", rectify, rectify.type(0))):
                for total in (total for row_sums in sums for total in row_sums):
                    e.builder.store(e.at_least(e.total(total), e.zero), total)
            for row, row_sums in zip(rows, sums, strict=True):
                for total, at in zip(row_sums, places, strict=True):
                    e.store(e.total(total), e.at(target, row, pitch), at)

    return multiply


_multiply_narrow, _multiply_wide = _multiplier(GROUP), _multiplier(_WIDE)


@helper
def product(
    target: tuple[int, int],
    start: tuple[int, int, int],
    left: tuple[int, int, int],
    right: tuple[int, int],
    shape: tuple[int, int, int],
    rectify: int,
) -> None:
    """``target = start + bias + left @ right``, of ``shape`` (rows, terms, width).

    ``target`` and ``right`` are (address, pitch). ``start`` is (address, pitch, bias), and
    ``left`` is (address, stride between rows, stride between terms).
    """
    if shape[2] % _WIDE:
        _multiply_narrow(*target, *start, *left, *right, *shape, rectify)
    else:
        _multiply_wide(*target, *start, *left, *right, *shape, rectify)


@emitted
def filter_channels(
    e: Emitter,
    target: Value,
    source: Value,
    offsets: Value,
    n_taps: Value,
    weights: Value,
    count: Value,
    width: Value,
) -> None:
    """``target[p, c] = sum(weights[t, c] * (source + offsets[t])[p, c])``."""
    pitch = e.at(0, width, FLOAT_BYTES)
    with e.loop(0, count, OVERRUN) as first, e.loop(0, width, LANES) as channel:
        corner = e.at(e.at(0, first, pitch), channel, FLOAT_BYTES)
        sums = [e.accumulator(e.zero) for _ in range(OVERRUN)]
        with e.loop(0, n_taps) as tap:
            weight = e.load(e.at(weights, tap, pitch), channel)
            address = e.at(e.at(source, corner), e.integer(offsets, tap))
            for pixel, total in enumerate(sums):
                e.add_product(total, weight, e.load(e.at(address, pixel, pitch)))
        for pixel, total in enumerate(sums):
            e.store(e.total(total), e.at(e.at(target, corner), pixel, pitch))
