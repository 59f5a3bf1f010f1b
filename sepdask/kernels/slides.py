"""One filter sliding down rows, or along them. Both loops are unrolled for the filter's length.

Each makes SPAN outputs at a time, and adds a loaded vector to all of them that it reaches. Arguments
are byte addresses, byte strides and counts. Lengths are rounded up, so buffers need slack.
"""

from collections.abc import Callable, Hashable
from functools import cache, partial

from sepdask.kernels.jit import LANES
from sepdask.kernels.native import address_of
from sepdask.kernels.phases import SPAN
from sepdask.kernels.vector import FLOAT_BYTES, Emitter, Value

_VECTORS = 8 // SPAN  # eight independent sums keep two FMA units busy
ROW_STEP = SPAN * _VECTORS * LANES
"""Floats of a row that `along_rows` produces at a time."""

_SPARE_REGISTERS = 23 if LANES == 16 else 5
_TAP_STRIDE = 8  # fixes the order of the sum along a row, so it must not follow the CPU

_Order = Callable[[int, int], tuple[int, int]]


def compiled(n_down: int, n_along: int) -> tuple[int, int]:
    """The addresses of `down_rows` and `along_rows`, for those numbers of taps."""
    return address_of(down_rows, n_down), address_of(along_rows, n_along)


def down_rows(
    e: Emitter,
    n_taps: int,
    weights: Value,
    source: Value,
    offsets: Value,
    target: Value,
    target_stride: Value,
    length: Value,
) -> None:
    """``target[r, i] = sum(weights[t] * source[offsets[r + t] + i])`` for SPAN rows."""
    weight = _weights(e, weights, n_taps)
    with e.loop(0, length, _VECTORS * LANES) as start:
        column = e.at(source, start, FLOAT_BYTES)

        def row(index: int) -> Value:
            return e.at(column, e.integer(offsets, index))

        sums = _slide(e, n_taps, weight, row, lambda output, tap: (output + tap, 0))
        for output, vectors in enumerate(sums):
            for v, vector in enumerate(vectors):
                e.store(vector, e.at(target, output, target_stride), e.at(start, v * LANES))


def along_rows(
    e: Emitter,
    n_taps: int,
    weights: Value,
    source: Value,
    source_stride: Value,
    phase_stride: Value,
    target: Value,
    target_stride: Value,
    n_rows: Value,
    length: Value,
) -> None:
    """``target[r, i] = sum(weights[t] * source[r, i + t])``, on rows that are dealt into phases.

    The sum runs over the taps 0, 8, 16, ..., 1, 9, 17, ... A row of ``target`` gets one vector
    of each phase in turn.
    """

    def order(output: int, tap: int) -> tuple[int, int]:
        return output + tap % _TAP_STRIDE, tap // _TAP_STRIDE

    weight = _weights(e, weights, n_taps)
    with e.loop(0, n_rows) as row, e.loop(0, length, ROW_STEP) as start:
        in_phase = e.builder.udiv(start, start.type(SPAN))
        column = e.at(e.at(source, row, source_stride), in_phase, FLOAT_BYTES)

        def neighbour(index: int) -> Value:
            return e.at(e.at(column, index % SPAN, phase_stride), index // SPAN, FLOAT_BYTES)

        sums = _slide(e, n_taps, weight, neighbour, order)
        for output, vectors in enumerate(sums):
            for v, vector in enumerate(vectors):
                address = e.at(e.at(target, row, target_stride), start, FLOAT_BYTES)
                e.store(vector, address, (v * SPAN + output) * LANES)


def _weights(e: Emitter, address: Value, n_taps: int) -> Callable[[int], Value]:
    """Each tap in every lane: loaded here if the registers can hold all, else at its first use."""
    weight = cache(partial(e.splat, address, pinned=True))
    for tap in range(n_taps if n_taps <= _SPARE_REGISTERS else 0):
        weight(tap)
    return weight


def _slide(
    e: Emitter,
    n_taps: int,
    weight: Callable[[int], Value],
    address: Callable[[int], Value],
    order: _Order,
) -> list[list[Value]]:
    """``sum(weight(t) * address(output + t))`` for each output, with the products in ``order``."""
    sums = [[e.accumulator(e.zero) for _ in range(_VECTORS)] for _ in range(SPAN)]
    # A vector that is needed again later is loaded again, unless it can wait in a register.
    can_wait = n_taps + _TAP_STRIDE <= _SPARE_REGISTERS
    loaded: dict[Hashable, list[Value]] = {}
    for step, output, tap in sorted(
        (order(output, tap), output, tap) for output in range(SPAN) for tap in range(n_taps)
    ):
        if (key := output + tap if can_wait else step) not in loaded:
            first = address(output + tap)
            loaded[key] = [e.load(first, v * LANES, pinned=True) for v in range(_VECTORS)]
        for total, vector in zip(sums[output], loaded[key], strict=True):
            e.add_product(total, weight(tap), vector)
    return [[e.total(total) for total in vectors] for vectors in sums]
