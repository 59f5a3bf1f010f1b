"""Sums from which an object's axes and surface follow, and which add up over its pieces."""

import itertools
import math

import numpy as np

from sepdask.geometry import Shape
from sepdask.kernels.codegen.jit import kernel
from sepdask.kernels.morphology.components import Runs

PRODUCTS = ((0, 0), (0, 1), (0, 2), (1, 1), (1, 2), (2, 2))
"""The pairs of axes whose indices are multiplied and summed. The sums may wrap around."""

_DIRECTIONS = np.array(list(itertools.product((-1, 0, 1), repeat=3))[14:])
_ROWS_AFTER = ((0, 1), (1, -1), (1, 0), (1, 1))


def chord_weights(spacing: np.ndarray) -> tuple[np.ndarray, float]:
    """Return whole weights for chords in 13 directions, and the surface that a weight of 1 is.

    By Crofton's formula, a surface is 4 times its mean shadow, and an outline π times. The
    directions are weighted so that a flat patch measures about the same however it is turned.
    """
    turns, is_flat = (np.arange(2**11) + 0.5) / 2**11, len(spacing) == 2
    z = 0 * turns if is_flat else turns
    angles = turns * np.pi if is_flat else np.arange(len(turns)) * np.pi * (3 - math.sqrt(5))
    normals = np.array([z, *(np.sqrt(1 - z**2) * f(angles) for f in (np.sin, np.cos))])
    steps = _DIRECTIONS[: 4 if is_flat else None] * np.abs([1, *spacing][-3:])
    lengths = np.linalg.norm(steps, axis=1)
    shadows, shares = np.abs(steps / lengths[:, None] @ normals), np.ones(len(steps))
    products, totals = shadows @ shadows.T, shadows.sum(axis=1)
    for _ in range(200):  # least squares that stay positive
        shares *= totals / (products @ shares)
    areas = shares / shares.sum() / lengths
    unit = areas.max() / 2**14
    weights = np.pad(np.rint(areas / unit).astype(np.int64), (0, len(_DIRECTIONS) - len(areas)))
    return weights, float(unit * (np.pi if is_flat else 4) * abs(math.prod(spacing)))


def shape_sums(
    runs: Runs, corner: Shape, ids: np.ndarray, weights: np.ndarray
) -> dict[str, np.ndarray]:
    """Return the sums of each piece of ``runs``, whose first voxel is at ``corner`` in the image.

    ``ids`` are the objects there, from (0, -1, -1) to one voxel past each end. ``weights`` are
    those of `chord_weights`.
    """
    voxels, starts, stops, moments = runs.geometry()
    arrays = runs.rows, runs.spans, runs.pieces
    products, chords = _shape_sums(*arrays, len(runs), np.array(corner), ids, weights)
    return {
        "weight": voxels,
        "start": (starts + corner).astype(np.int32),
        "stop": (stops + corner).astype(np.int32),
        "moments": moments + voxels[:, None] * corner,
        "products": products,
        "chords": chords,
    }


@kernel
def _shape_sums(
    rows: np.ndarray,
    spans: np.ndarray,
    pieces: np.ndarray,
    count: int,
    corner: np.ndarray,
    ids: np.ndarray,
    weights: np.ndarray,
) -> tuple[np.ndarray, np.ndarray]:
    """A chord is counted at its last voxel, whose next in that direction is not the object's."""
    products, chords = np.zeros((count, 6), np.int64), np.zeros(count, np.int64)
    _, ny, nx = ids.shape
    flat = ids.ravel()
    for row in range(len(rows) - 1):
        z, y = divmod(row, ny - 2)
        for run in range(rows[row], rows[row + 1]):
            piece, n = pieces[run], np.int64(spans[run, 1] - spans[run, 0])
            at = (z * ny + y + 1) * nx + spans[run, 0] + 1
            own = flat[np.uint64(at)]
            total = weights[0] * (flat[np.uint64(at + n)] != own)
            for k, (dz, dy) in enumerate(_ROWS_AFTER):
                if dz and len(ids) == 1:
                    break
                near, others = at + (dz * ny + dy) * nx, 0
                for i in range(near, near + n):
                    others += flat[np.uint64(i)] != own
                first, last = flat[np.uint64(near)] != own, flat[np.uint64(near + n - 1)] != own
                before, after = flat[np.uint64(near - 1)] != own, flat[np.uint64(near + n)] != own
                total += weights[3 * k + 1] * (others + before - last)
                total += weights[3 * k + 2] * others + weights[3 * k + 3] * (others + after - first)
            chords[piece] += total
            a, b, c = z + corner[0], y + corner[1], spans[run, 0] + corner[2]
            xs = n * c + n * (n - 1) // 2
            xx = n * c * (c + n - 1) + (n - 1) * n * (2 * n - 1) // 6
            for k, value in enumerate((n * a * a, n * a * b, a * xs, n * b * b, b * xs, xx)):
                products[piece, k] += value
    return products, chords
