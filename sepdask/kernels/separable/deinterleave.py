"""Rows that are dealt out into phases, so that neighbours along x lie in different vectors.

With a SPAN of 4::

    row       a b c d e f g h i j k l
    phases    a e i | b f j | c g k | d h l

A filter along x then slides from phase to phase, as one along y does from row to row, and each
load serves SPAN outputs. The passes down the other axes do not care about the order within a row.
"""

from collections.abc import Sequence

from sepdask.kernels.codegen.jit import LANES
from sepdask.kernels.codegen.vector import FLOAT_BYTES, Emitter, Value, emitted

SPAN = 8 if LANES == 16 else 4  # AVX-512 has twice the registers
"""The number of phases, and of rows in a strip: the outputs that share a load."""

_ROUNDS = SPAN.bit_length() - 1
_PART = 4 if LANES == 8 else LANES  # AVX shuffles quickly only within the halves of a vector


def _shuffle_parts(e: Emitter, a: Value, b: Value, order: Sequence[int]) -> Value:
    """Take the lanes in ``order`` from each part of ``a`` followed by the same part of ``b``."""
    parts = range(0, LANES, _PART)
    return e.shuffle(a, b, [at + i % _PART + i // _PART * LANES for at in parts for i in order])


def _join(e: Emitter, a: Value, b: Value, half: int) -> Value:
    """One half of ``a``, then the same half of ``b``."""
    return e.shuffle(a, b, [at + half * _PART + i for at in (0, LANES) for i in range(_PART)])


@emitted
def deal(e: Emitter, row: Value, target: Value, pitch: Value, n_vectors: Value) -> None:
    """Write the phases of ``row`` at ``target``, ``pitch`` floats and ``n_vectors`` each.

    It goes backwards, because the last vector of a phase overruns the start of the next.
    """
    evens, odds = range(0, 2 * _PART, 2), range(1, 2 * _PART, 2)
    with e.loop(1, e.at(n_vectors, 1)) as from_end:
        first = e.at(0, e.at(n_vectors, from_end, -1), LANES)
        vectors = [e.load(row, e.at(LANES * v, first, SPAN)) for v in range(SPAN)]
        if _PART < LANES:
            vectors = [_join(e, vectors[v // 2], vectors[v // 2 + 2], v % 2) for v in range(SPAN)]
        for _ in range(_ROUNDS):
            pairs = list(zip(vectors[::2], vectors[1::2], strict=True))
            vectors = [_shuffle_parts(e, *two, lanes) for lanes in (evens, odds) for two in pairs]
        for phase, vector in enumerate(vectors):
            e.store(vector, target, e.at(first, phase, pitch))


@emitted
def interleave(e: Emitter, row: Value, target: Value, length: Value) -> None:
    """Write in order a ``row`` that has one vector of each phase in turn. It may be ``target``."""
    order = [i // 2 + i % 2 * _PART for i in range(2 * _PART)]
    halves = order[:_PART], order[_PART:]
    with e.loop(0, length, SPAN * LANES) as start:
        vectors = [e.load(e.at(row, start, FLOAT_BYTES), LANES * v) for v in range(SPAN)]
        for _ in range(_ROUNDS):
            pairs = zip(vectors[: SPAN // 2], vectors[SPAN // 2 :], strict=True)
            vectors = [_shuffle_parts(e, *two, lanes) for two in pairs for lanes in halves]
        if _PART < LANES:
            vectors = [
                _join(e, vectors[v], vectors[v + 1], half) for half in (0, 1) for v in (0, 2)
            ]
        for v, vector in enumerate(vectors):
            e.store(vector, e.at(target, start, FLOAT_BYTES), LANES * v)
