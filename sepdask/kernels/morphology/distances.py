"""The Euclidean distance from each voxel to the nearest of another value, up to a limit.

Squares are whole numbers, so the result is the same in any box that holds the limit around it.
"""

from collections.abc import Sequence

import numpy as np

from sepdask.kernels.codegen.jit import helper, kernel
from sepdask.kernels.morphology.runs import as_bits

STEPS = 16
"""Distances are given in this many steps to the shortest side of a voxel."""

MAX_LIMIT = 2000
_UNIT = 4  # the length of that side, in the sums of squares


def distances(values: np.ndarray, spacing: Sequence[float], limit: int) -> np.ndarray:
    """Return uint16 distances for ``values`` (z, y, x), which are 0 where the value is.

    ``spacing`` and ``limit`` are in shortest sides. The array's edges are no border.
    """
    weights = np.rint((_UNIT * np.minimum(spacing, limit)) ** 2).astype(np.int32)
    return _distances(as_bits(values), weights, np.int32((_UNIT * limit) ** 2))


def relative_spacing(spacing: Sequence[float] | None, ndim: int) -> tuple[float, ...]:
    """Return the voxel's sides along z, y and x, with 1 for the shortest."""
    sides = np.abs(spacing) if spacing is not None and all(spacing) else np.ones(ndim)
    return (1.0, *np.round(sides / sides.min(), 3).tolist())[-3:]


@kernel
def _distances(values: np.ndarray, weights: np.ndarray, most: np.int32) -> np.ndarray:
    nz, ny, nx = values.shape
    flat, squares = values.ravel(), np.zeros(values.size, np.int32)
    tops = np.zeros(nz * ny, np.int32)  # the greatest square in each row
    for row in range(nz * ny):
        at = slice(row * nx, (row + 1) * nx)
        tops[row] = _along_row(flat[at], squares[at], weights[2], most)
    before = np.empty((max(nz, ny), nx), np.int32)
    for z in range(nz):
        _across_rows(flat, squares, tops, z * ny, 1, before[:ny], weights[1])
    for y in range(ny if nz > 1 else 0):
        _across_rows(flat, squares, tops, y, ny, before[:nz], weights[0])
    result = np.empty(values.size, np.uint16)
    for i in range(len(result)):
        result[i] = np.int32(np.sqrt(np.float32(squares[i])) * np.float32(STEPS / _UNIT))
    return result.reshape(values.shape)


@helper
def _along_row(line: np.ndarray, squares: np.ndarray, weight: int, most: int) -> np.int64:
    n, x, top = np.uint64(len(line)), np.uint64(0), np.int64(0)
    one, far = np.uint64(1), 2**14
    while x < n:
        if line[x] == 0:
            x += one
            continue
        start = x
        while x < n and line[x] == line[start]:
            x += one
        left, right = np.int64(start) - 1 if start else -far, np.int64(x) + far * (x == n)
        for i in range(start, x):
            square = min(weight * min(np.int64(i) - left, right - np.int64(i)) ** 2, most)
            squares[i], top = square, max(top, np.int64(square))
    return top


@helper
def _across_rows(
    values: np.ndarray,
    squares: np.ndarray,
    tops: np.ndarray,
    first: int,
    step: int,
    before: np.ndarray,
    weight: int,
) -> None:
    """Compare each row with those near enough to matter, which vectorises as envelopes do not."""
    count, nx = before.shape
    for i in range(count):
        source, copy = squares[(first + i * step) * nx :], before[i]
        for x in range(np.uint64(nx)):
            copy[x] = source[x]
    for i in range(count):
        row, k = first + i * step, 1
        own, best = values[row * nx :], squares[row * nx :]
        while weight * k * k < tops[row] and k <= max(i, count - 1 - i):
            extra, top = np.int32(weight * k * k), np.int32(0)
            # Past the edge, a row stands for itself, which changes nothing.
            a, b = i - k if i >= k else i, i + k if i + k < count else i
            values_a, values_b = (
                values[(first + a * step) * nx :],
                values[(first + b * step) * nx :],
            )
            squares_a, squares_b = before[a], before[b]
            for x in range(np.uint64(nx)):
                near_a = np.int32(squares_a[x] * (values_a[x] == own[x]))
                near_b = np.int32(squares_b[x] * (values_b[x] == own[x]))
                least = min(best[x], np.int32(min(near_a, near_b) + extra))
                best[x], top = least, max(top, least)
            tops[row], k = top, k + 1
