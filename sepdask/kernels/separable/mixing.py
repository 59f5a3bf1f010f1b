"""Weighted sums of rows, with the sums in registers and each load shared by several of them.

Arguments are byte addresses, byte strides and counts. Lengths are rounded up to whole steps,
so buffers need slack. Every lane does the same operations in the same order at any vector
width, which is what makes results identical between blocks and between CPUs.
"""

from typing import Any

from sepdask.kernels.codegen.jit import LANES, helper
from sepdask.kernels.codegen.vector import (
    FLOAT_BYTES,
    LINE_BYTES,
    VECTOR_BYTES,
    Emitter,
    Value,
    emitted,
)

_STEP_VECTORS = 4 if LANES == 16 else 3  # AVX-512 has twice the registers
STEP = _STEP_VECTORS * LANES
"""Floats that ``mix`` produces at a time."""

_GROUP = 4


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
        for output in range(n_outputs):
            row = e.at(target, output, target_stride)
            e.prefetch_lines(e.at(row, LINE_BYTES // 2), n_vectors * VECTOR_BYTES)
        with e.loop(0, n_taps) as tap:
            row = e.at(source, e.integer(offsets, tap))
            values = [e.load(row, v * LANES) for v in range(n_vectors)]
            for output in range(n_outputs):
                weight = e.splat(e.at(weights, tap, tap_stride), output)
                for total, value in zip(sums[output], values, strict=True):
                    e.add_product(total, weight, value)
        with e.unless_zero(rectify):
            for total in (total for row_sums in sums for total in row_sums):
                e.builder.store(e.at_least(e.total(total), e.zero), total)
        for output in range(n_outputs):
            for v, total in enumerate(sums[output]):
                e.store(e.total(total), e.at(target, output, target_stride), v * LANES)

    return mix_step


_mix_group = _mixer(_GROUP, _STEP_VECTORS)
_mix_single = _mixer(1, _STEP_VECTORS)
_mix_single_wide = _mixer(1, 2 * _STEP_VECTORS)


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
    for at in range(0, end, step):
        for output in range(0, grouped, _GROUP):
            taps, row = weights + output * FLOAT_BYTES, target + output * target_stride
            _mix_group(source + at, offsets, n_taps, taps, pitch, rectify, row + at, target_stride)
    for output in range(grouped, n_outputs):
        taps, row = weights + output * FLOAT_BYTES, target + output * target_stride
        at = 0
        while at + step < end:
            _mix_single_wide(source + at, offsets, n_taps, taps, pitch, rectify, row + at, 0)
            at += 2 * step
        while at < end:
            _mix_single(source + at, offsets, n_taps, taps, pitch, rectify, row + at, 0)
            at += step
