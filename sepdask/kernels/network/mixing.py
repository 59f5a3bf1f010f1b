"""Emits the mixing of each voxel's channels, over a row."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from sepdask.kernels.codegen.vector import FLOAT_BYTES, Emitter, Value
from sepdask.kernels.network.tensors import GROUP, for_width, holds_pairs, twice

N_SUMS = 12
"""Vectors that are summed at once: enough to hide their latency, and to leave registers over."""

_PAIRS = 3


class Mixing(NamedTuple):
    """``residual + biases + inputs @ matrix``, then perhaps a ReLU. The width is padded."""

    width: int
    is_residual: bool = False
    is_rectified: bool = False


def output_vectors(e: Emitter, width: int) -> int:
    """How many vectors of ``width`` channels to take at once."""
    return largest_divisor(width // e.lanes, 3)


def largest_divisor(number: int, most: int) -> int:
    return max(n for n in range(1, most + 1) if number % n == 0)


def add_outer_product(
    e: Emitter, sums: Sequence[Sequence[Value]], scalars: Sequence[Value], vectors: Sequence[Value]
) -> None:
    """``sums[i][j] += scalars[i] * vectors[j]``, where ``scalars`` are addresses."""
    for totals, address in zip(sums, scalars, strict=True):
        scalar = e.splat(address, pinned=True)
        for total, vector in zip(totals, vectors, strict=True):
            e.add_product(total, scalar, vector)
            if len(vectors) > 1:
                e.pin(total)


def mix_row(
    e: Emitter,
    mixing: Mixing,
    n_in: int,
    matrix: Value,
    rows: Sequence[Value],
    count: Value,
    expected: Sequence[tuple[Value, int]],
) -> None:
    """Mix ``count`` voxels, and up to `SLACK` more. ``rows`` are the addresses of the first one's
    inputs, residual and outputs.

    Meanwhile the ``expected`` rows are fetched, each given with its bytes for a voxel.
    """
    if holds_pairs(mixing.width) and n_in <= 2 * GROUP:
        _mix_pairs(e, mixing, n_in, matrix, rows, count, expected)
        return
    e, n_out = for_width(e, mixing.width), mixing.width
    n_vectors = output_vectors(e, n_out)
    n_voxels = N_SUMS // max(n_vectors, 2)
    inputs, residual, outputs = rows
    with e.loop(0, n_out, n_vectors * e.lanes) as first:
        channels = [e.at(first, k * e.lanes) for k in range(n_vectors)]

        def weights(row: Value) -> list[Value]:
            return [e.load(matrix, e.at(c, row, n_out), pinned=True) for c in channels]

        # A small matrix stays in registers, or the loads would outnumber the multiply-adds.
        held = [weights(k) for k in range(n_in)] if n_in * n_vectors == GROUP else None
        with e.loop(0, count, n_voxels) as x:
            for address, voxel_bytes in expected:
                e.prefetch_lines(e.at(address, x, voxel_bytes), n_voxels * voxel_bytes, far=True)
            voxels = [e.at(x, k) for k in range(n_voxels)]
            places = [[e.at(c, voxel, n_out) for c in channels] for voxel in voxels]
            biases = weights(n_in)
            sums = [
                [
                    e.accumulator(
                        e.builder.fadd(e.load(residual, at), bias) if mixing.is_residual else bias
                    )
                    for at, bias in zip(own, biases, strict=True)
                ]
                for own in places
            ]
            with e.loop(0, n_in, GROUP) as group:
                first_input = e.at(inputs, e.at(group, x, n_in), FLOAT_BYTES)
                for k in range(GROUP):
                    scalars = [
                        e.at(first_input, k + v * n_in, FLOAT_BYTES) for v in range(n_voxels)
                    ]
                    vectors = held[k] if held else weights(e.at(group, k))
                    add_outer_product(e, sums, scalars, vectors)
            for own, totals in zip(places, sums, strict=True):
                for at, total in zip(own, map(e.total, totals), strict=True):
                    e.store(
                        e.at_least(total, e.zero) if mixing.is_rectified else total, outputs, at
                    )


def _mix_pairs(
    e: Emitter,
    mixing: Mixing,
    n_in: int,
    matrix: Value,
    rows: Sequence[Value],
    count: Value,
    expected: Sequence[tuple[Value, int]],
) -> None:
    """The same sums, for two voxels in each vector. Shuffles spread each input over its half."""
    (inputs, residual, outputs), half = rows, for_width(e, GROUP)
    *weights, biases = (twice(e, half.load(matrix, k * GROUP)) for k in range(n_in + 1))
    with e.loop(0, count, 2 * _PAIRS) as first:
        for address, voxel_bytes in expected:
            e.prefetch_lines(e.at(address, first, voxel_bytes), 2 * _PAIRS * voxel_bytes, far=True)
        voxels = [e.at(first, 2 * k) for k in range(_PAIRS)]
        places, totals = [e.at(0, x, GROUP) for x in voxels], []
        for x, at in zip(voxels, places, strict=True):
            own = [e.load(inputs, e.at(k, x, n_in)) for k in range(0, 2 * n_in, e.lanes)]
            total = e.builder.fadd(e.load(residual, at), biases) if mixing.is_residual else biases
            for k, weight in enumerate(weights):
                spread = e.shuffle(own[0], own[-1], [k] * GROUP + [n_in + k] * GROUP)
                total = e.product_sum(spread, weight, total)
            totals.append(e.at_least(total, e.zero) if mixing.is_rectified else total)
        for total, at in zip(totals, places, strict=True):
            e.store(total, outputs, at)
