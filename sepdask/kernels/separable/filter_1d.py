"""One filter sliding down rows, or along them. Both loops are compiled for the filter's length.

Each makes SPAN outputs at a time, and adds a loaded vector to all of them that it reaches.
Arguments are byte addresses, byte strides and counts. Lengths are rounded up, so buffers need
slack.

Each also fetches half as many floats as it makes from ``ahead``, unless that is 0. So between them
they bring in the memory that a response will be written to, at an even pace.
"""

from collections.abc import Callable, Iterator
from functools import cache, partial
from typing import NamedTuple

from sepdask.kernels.codegen.jit import LANES
from sepdask.kernels.codegen.native import address_of
from sepdask.kernels.codegen.vector import FLOAT_BYTES, VECTOR_BYTES, Emitter, Value
from sepdask.kernels.separable.deinterleave import SPAN

_VECTORS = 8 // SPAN  # eight sums keep two FMA units busy, if each takes four cycles
ROW_STEP = SPAN * _VECTORS * LANES
"""Floats of a row that `along_rows` rounds up to."""

_WIDE_VECTORS = 0 if LANES == 16 else 3  # older CPUs take five cycles, and need more sums
_SPARE_REGISTERS = 23 if LANES == 16 else 5
_TAP_STRIDE = 8  # fixes the order of the sum along a row, so it must not follow the CPU
_LONGEST_UNROLLED = 40  # taps; beyond, unrolling takes seconds and overflows the code cache

_Address = Callable[[int, Value], Value]
"""Of the input at an index, moved on by some rounds of a `_Run`."""


class _Run(NamedTuple):
    """Inputs in the order that they are added: ``first``, then ``step`` further for each round."""

    first: int
    outputs: range
    rounds: int = 1
    step: int = 0


def compiled(n_down: int, n_along: int, is_summed: bool) -> tuple[int, int]:
    """The addresses of `down_rows` and `along_rows`, for those numbers of taps."""
    return address_of(down_rows, n_down), address_of(along_rows, n_along, is_summed)


def down_rows(
    e: Emitter,
    n_taps: int,
    weights: Value,
    source: Value,
    offsets: Value,
    target: Value,
    target_stride: Value,
    length: Value,
    ahead: Value,
    ahead_stride: Value,
) -> None:
    """``target[r, i] = sum(weights[t] * source[offsets[r + t] + i])`` for SPAN rows."""
    for first, last, n_vectors in _stretches(e, length, LANES):
        weight = _weights(e, weights, n_taps, n_vectors)
        with e.loop(first, last, n_vectors * LANES) as start:
            row = partial(_row_at, e, e.at(source, start, FLOAT_BYTES), offsets, n_vectors)
            with e.unless_zero(ahead):
                for coming in range(SPAN // 2):
                    at = e.at(e.at(ahead, coming, ahead_stride), start, FLOAT_BYTES)
                    e.prefetch_lines(at, n_vectors * VECTOR_BYTES, far=True)
            for output, vectors in _slide(e, n_taps, n_vectors, weight, row, _by_row(n_taps)):
                for v, vector in enumerate(vectors):
                    e.store(vector, e.at(target, output, target_stride), e.at(start, v * LANES))


def along_rows(
    e: Emitter,
    n_taps: int,
    is_summed: bool,
    weights: Value,
    share: Value,
    source: Value,
    source_stride: Value,
    phase_stride: Value,
    target: Value,
    target_stride: Value,
    n_rows: Value,
    length: Value,
    ahead: Value,
) -> None:
    """``target[r, i] = sum(weights[t] * source[r, i + t])``, on rows that are dealt into phases.

    The sum runs over the taps 0, 8, 16, ..., 1, 9, 17, ... A row of ``target`` gets one vector
    of each phase in turn. What ``is_summed`` is added to it instead, times the float at ``share``.
    """
    for first, last, n_vectors in _stretches(e, length, SPAN * LANES):
        weight = _weights(e, weights, n_taps, n_vectors)
        with e.loop(0, n_rows) as row, e.loop(first, last, n_vectors * SPAN * LANES) as start:
            in_phase = e.builder.udiv(start, start.type(SPAN))
            column = e.at(e.at(source, row, source_stride), in_phase, FLOAT_BYTES)
            neighbour = partial(_neighbour_at, e, column, phase_stride)
            address = e.at(e.at(target, row, target_stride), start, FLOAT_BYTES)
            step_bytes = n_vectors * SPAN * VECTOR_BYTES
            if not is_summed:
                e.prefetch_lines(address, step_bytes)
                with e.unless_zero(ahead):
                    e.prefetch_lines(
                        e.at(ahead, start, FLOAT_BYTES // 2), step_bytes // 2, far=True
                    )
            runs = _by_phase(n_taps)
            # A response that is all zeros must not come out as -0.
            sums = _slide(e, n_taps, n_vectors, weight, neighbour, runs, from_zero=not is_summed)
            for output, vectors in sums:
                factor = e.splat(share, pinned=True) if is_summed else None
                for v, vector in enumerate(vectors):
                    at = (v * SPAN + output) * LANES
                    if is_summed:
                        vector = e.product_sum(factor, vector, e.load(address, at, pinned=True))
                    e.store(vector, address, at)


def _row_at(
    e: Emitter, column: Value, offsets: Value, n_vectors: int, index: int, rounds: Value
) -> Value:
    """Also fetches the next step's part, as there are too many rows for the CPU to follow."""
    address = e.at(column, e.integer(offsets, e.at(index, rounds)))
    e.prefetch_lines(e.at(address, n_vectors * VECTOR_BYTES), n_vectors * VECTOR_BYTES)
    return address


def _neighbour_at(e: Emitter, column: Value, stride: Value, index: int, rounds: Value) -> Value:
    in_phase = e.at(index // SPAN, rounds, _TAP_STRIDE // SPAN)
    return e.at(e.at(column, index % SPAN, stride), in_phase, FLOAT_BYTES)


def _reached(index: int, n_taps: int) -> range:
    """The outputs that the input at ``index`` is a part of."""
    return range(max(0, index - n_taps + 1), min(SPAN, index + 1))


def _by_row(n_taps: int) -> list[_Run]:
    runs = [_Run(index, _reached(index, n_taps)) for index in range(n_taps + SPAN - 1)]
    if n_taps > _LONGEST_UNROLLED:
        runs[SPAN - 1 : n_taps] = [_Run(SPAN - 1, range(SPAN), n_taps - SPAN + 1, 1)]
    return runs


def _by_phase(n_taps: int) -> list[_Run]:
    runs = []
    whole, rest = divmod(n_taps, _TAP_STRIDE)
    for index in range(_TAP_STRIDE + SPAN - 1):
        outputs = _reached(index, _TAP_STRIDE)
        if n_taps > _LONGEST_UNROLLED:
            runs.append(_Run(index, outputs, whole, _TAP_STRIDE))
        else:
            runs += [_Run(index + i * _TAP_STRIDE, outputs) for i in range(whole)]
        runs.append(_Run(index + whole * _TAP_STRIDE, _reached(index, rest)))
    return [run for run in runs if run.outputs]


def _stretches(e: Emitter, length: Value, unit: int) -> Iterator[tuple[Value, Value, int]]:
    """The start, end and vectors a step of each loop. A vector covers ``unit`` floats."""
    split: Value = 0
    if _WIDE_VECTORS:  # as far as that leaves whole narrow steps
        both = length.type(_WIDE_VECTORS * _VECTORS * unit)
        split = e.at(0, e.builder.udiv(e.at(length, _VECTORS * unit - 1), both), both)
        yield 0, split, _WIDE_VECTORS
    yield split, length, _VECTORS


def _weights(e: Emitter, address: Value, n_taps: int, n_vectors: int) -> Callable[[Value], Value]:
    """Each tap in every lane: loaded here, at its first use or at each, as registers allow."""
    weight = partial(e.splat, address, pinned=True)
    if n_vectors == _WIDE_VECTORS or n_taps > _LONGEST_UNROLLED:
        return weight
    kept = cache(weight)
    for tap in range(n_taps if n_taps <= _SPARE_REGISTERS else 0):
        kept(tap)
    return kept


def _slide(
    e: Emitter,
    n_taps: int,
    n_vectors: int,
    weight: Callable[[Value], Value],
    address: _Address,
    runs: list[_Run],
    from_zero: bool = False,
) -> Iterator[tuple[int, list[Value]]]:
    """Yield each output and its ``sum(weight(t) * address(output + t))``, added up by ``runs``.

    A sum starts as a product, and is yielded as soon as it is whole: clearing a dozen registers,
    or storing them, all at once would leave the FMA units idle.
    """
    sums = [[e.accumulator(e.zero) for _ in range(n_vectors)] for _ in range(SPAN)]
    started = set(range(SPAN) if from_zero else ())
    ends = {output: run for run in runs for output in run.outputs}

    def load(index: int, rounds: Value = 0) -> list[Value]:
        first = address(index, rounds)
        return [e.load(first, v * LANES, pinned=True) for v in range(n_vectors)]

    def add(output: int, factor: Value, vectors: list[Value]) -> None:
        for total, vector in zip(sums[output], vectors, strict=True):
            if output in started:
                e.add_product(total, factor, vector)
            else:
                e.builder.store(e.builder.fmul(factor, vector), total)
            e.pin(total)
        started.add(output)

    # A vector that is needed again later is loaded again, unless it can wait in a register.
    loaded = cache(load) if n_taps + _TAP_STRIDE <= _SPARE_REGISTERS else load
    for run in runs:
        if run.rounds == 1:
            vectors = loaded(run.first)
            for output in run.outputs:
                add(output, weight(run.first - output), vectors)
        else:
            started.update(run.outputs)
            with e.loop(0, run.rounds) as done:
                vectors = load(run.first, done)
                for output in run.outputs:
                    add(output, weight(e.at(run.first - output, done, run.step)), vectors)
        for output in run.outputs:
            if ends[output] is run:
                yield output, [e.total(total) for total in sums[output]]
