"""Weighted sums of rows, with the sums in registers and each load shared by several of them.

Arguments are byte addresses, byte strides and counts. Lengths are rounded up to whole cache lines,
so buffers need slack. Every lane does the same operations in the same order at any vector
width, which is what makes results identical between blocks and between CPUs.
"""

import math
from functools import cache, partial
from typing import NamedTuple

from sepdask.kernels.codegen.jit import LANES
from sepdask.kernels.codegen.native import address_of
from sepdask.kernels.codegen.vector import FLOAT_BYTES, LINE_BYTES, VECTOR_BYTES, Emitter, Value

LINE = LINE_BYTES // FLOAT_BYTES
BATCH = 128 if LANES == 16 else 48
"""Floats that `mix` makes in a few whole steps."""

_GROUP = 4  # outputs that share a load
# Vectors of each output in a step, by the number of outputs. AVX-512 has twice the registers.
_VECTORS = {1: 8, 2: 4, 3: 4, 4: 4} if LANES == 16 else {1: 12, 2: 4, 3: 3, 4: 3}


class _Step(NamedTuple):
    """The form of the innermost loop."""

    has_bias: bool
    rectify: bool
    has_one_tap: bool
    n_outputs: int
    n_vectors: int


def compiled(n_taps: int, n_outputs: int, *, has_bias: bool = False, rectify: bool = False) -> int:
    """The address of `mix`, for such arguments."""
    return address_of(mix, has_bias, rectify, n_taps == 1, n_outputs % _GROUP)


def mix(
    e: Emitter,
    has_bias: bool,
    rectify: bool,
    has_one_tap: bool,
    n_ungrouped: int,
    source: Value,
    offsets: Value,
    n_taps: Value,
    weights: Value,
    n_outputs: Value,
    target: Value,
    target_stride: Value,
    length: Value,
) -> None:
    """``target[o, i] = sum(weights[t, o] * source[offsets[t] + i])``.

    With rows of an image for taps, this filters. With feature planes it is a dense layer, whose
    biases are one more row of ``weights``.
    """
    pitch, grouped = e.at(0, n_outputs, FLOAT_BYTES), e.at(n_outputs, -n_ungrouped)
    for size, first, last in (_GROUP, 0, grouped), (n_ungrouped, grouped, n_outputs):
        if not size:
            break
        both = length.type(math.lcm(_VECTORS[size] * LANES, LINE))
        split = e.at(0, e.builder.udiv(e.at(length, LINE - 1), both), both)
        for start, stop, n_vectors in (0, split, _VECTORS[size]), (split, length, LINE // LANES):
            step = _Step(has_bias, rectify, has_one_tap, size, n_vectors)
            with e.loop(start, stop, n_vectors * LANES) as x, e.loop(first, last, size) as output:
                rows = e.at(source, x, FLOAT_BYTES), offsets, n_taps
                place = e.at(e.at(target, x, FLOAT_BYTES), output, target_stride), target_stride
                # Each group fetches its own part of a later step's input.
                ahead = e.at(2 * n_vectors * VECTOR_BYTES, output, LANES)
                _mix_step(e, step, *rows, e.at(weights, output, FLOAT_BYTES), pitch, *place, ahead)


def _mix_step(
    e: Emitter,
    step: _Step,
    source: Value,
    offsets: Value,
    n_taps: Value,
    weights: Value,
    pitch: Value,
    target: Value,
    target_stride: Value,
    ahead: Value,
) -> None:
    """The first tap starts the sums and the last stores them, so that the FMA units never pause."""
    sums = [[e.accumulator(e.zero) for _ in range(step.n_vectors)] for _ in range(step.n_outputs)]

    def add(tap: Value, is_first: bool = False, is_last: bool = False) -> None:
        row = e.at(source, e.integer(offsets, tap))
        load = cache(partial(e.load, row, pinned=True))
        if not step.has_bias:  # only the pass across planes reads from afar
            e.prefetch(e.at(row, ahead))
        for output, totals in enumerate(sums):
            weight = e.splat(e.at(weights, tap, pitch), output, pinned=True)
            for v, total in enumerate(totals):
                if is_first and step.has_bias:
                    bias = e.splat(e.at(weights, n_taps, pitch), output, pinned=True)
                    e.builder.store(bias, total)
                if is_first and not step.has_bias:
                    e.builder.store(e.builder.fmul(weight, load(v * LANES)), total)
                else:
                    e.add_product(total, weight, load(v * LANES))
                e.pin(total)
            for v, total in enumerate(totals if is_last else ()):
                result = e.at_least(e.total(total), e.zero) if step.rectify else e.total(total)
                e.store(result, e.at(target, output, target_stride), v * LANES)

    add(0, is_first=True, is_last=step.has_one_tap)
    if not step.has_one_tap:
        with e.loop(1, e.at(n_taps, -1)) as tap:
            add(tap)
        add(e.at(n_taps, -1), is_last=True)
