"""An empirical Wiener filter in the cosine transform of overlapping patches.

Arrays are 3D, with one plane for a 2D image, and values are in units of the noise. Patches are
added in the order given, so each voxel's sums have one order however the image is tiled.
"""

import numpy as np

from sepdask.kernels.codegen.jit import helper, kernel
from sepdask.kernels.codegen.vector import FLOAT_BYTES
from sepdask.kernels.sparse.rows import BLOCK, PRODUCT_ROWS, multiply

# A buffer has a row for each voxel of a patch, and a column for each of BLOCK patches. The
# padding keeps the rows out of each other's cache sets.
_PITCH = BLOCK + 16


@kernel
def add_wiener_patches(
    values: np.ndarray,
    first_change: np.ndarray,
    corners: np.ndarray,
    cosines: np.ndarray,
    window: np.ndarray,
    changes: np.ndarray,
    weights: np.ndarray,
) -> None:
    """Add each patch's weighted change to ``changes``, and its weight to ``weights``.

    A coefficient of ``values`` is scaled by ``p² / (p² + 1)``, where p is that coefficient
    of the first estimate, ``values + first_change``. The mean is kept, and NaN counts as the mean.
    ``corners`` is (n, 3), ``window`` has a patch's shape, and ``cosines[axis]`` holds that axis's
    transform and then its inverse, each padded with zeros to whole PRODUCT_ROWS.
    """
    size, voxels = window.shape, window.size
    n_rows = voxels * (1 + PRODUCT_ROWS)  # as multiply may write past the last row
    estimate = np.zeros((n_rows, _PITCH), np.float32)
    difference, spare = np.zeros_like(estimate), np.zeros_like(estimate)
    noise_kept, one = np.empty(BLOCK, np.float32), np.float32(1)
    for first in range(0, len(corners), BLOCK):
        batch = corners[first : first + BLOCK]
        for n in range(len(batch)):
            _cut(values, first_change, batch[n], size, estimate, difference, n)
        estimate, spare = _transform(estimate, spare, cosines[:, 0], size)
        difference, spare = _transform(difference, spare, cosines[:, 0], size)
        noise_kept[:], difference[0] = 1, 0
        for i in range(1, voxels):
            signal, row = estimate[i], difference[i]
            for n in range(BLOCK):
                removed = one / (signal[n] * signal[n] + one)
                row[n] = removed * (row[n] - signal[n])
                noise_kept[n] += (one - removed) * (one - removed)
        difference, spare = _transform(difference, spare, cosines[:, 1], size)
        for n in range(len(batch)):
            _add(difference, n, one / noise_kept[n], window, batch[n], changes, weights)


@helper
def _cut(
    values: np.ndarray,
    change: np.ndarray,
    corner: np.ndarray,
    size: tuple[int, int, int],
    estimate: np.ndarray,
    difference: np.ndarray,
    n: int,
) -> None:
    """Fill column ``n`` with a patch of the first estimate, less a level, and of its change."""
    z, y, x = corner[0], corner[1], corner[2]
    # Any value of the patch serves to keep a large offset out of float32. Holes need the mean.
    level, has_holes = values[z, y, x], False
    for _ in range(2):
        at = 0
        for i in range(size[0]):
            for j in range(size[1]):
                row, moves = values[z + i, y + j, x:], change[z + i, y + j, x:]
                for k in range(size[2]):
                    known = row[k] == row[k]
                    has_holes |= not known
                    estimate[np.uint64(at + k), np.uint64(n)] = (
                        row[k] - level + moves[k] if known else 0.0
                    )
                    difference[np.uint64(at + k), np.uint64(n)] = moves[k] if known else 0.0
                at += size[2]
        if not has_holes:
            return
        total, count = 0.0, 0
        for value in values[z : z + size[0], y : y + size[1], x : x + size[2]].flat:
            if value == value:
                total, count = total + value, count + 1
        level = total / max(count, 1)


@helper
def _transform(
    source: np.ndarray, target: np.ndarray, matrices: np.ndarray, size: tuple[int, int, int]
) -> tuple[np.ndarray, np.ndarray]:
    """Apply a matrix along each axis. Returns the buffer with the result, and the other one."""
    outer, inner = 1, size[0] * size[1] * size[2]
    for axis in range(3):
        side, matrix = size[axis], matrices[axis]
        inner //= side
        if side > 1:
            for slab in range(outer):
                for row in range(slab * side * inner, slab * side * inner + inner):
                    at = row * _PITCH * FLOAT_BYTES
                    multiply(
                        target.ctypes.data + at,
                        matrix.ctypes.data,
                        matrix.strides[0],
                        side,
                        source.ctypes.data + at,
                        inner * _PITCH * FLOAT_BYTES,
                        side,
                        BLOCK,
                    )
            source, target = target, source
        outer *= side
    return source, target


@helper
def _add(
    patches: np.ndarray,
    n: int,
    weight: np.float32,
    window: np.ndarray,
    corner: np.ndarray,
    changes: np.ndarray,
    weights: np.ndarray,
) -> None:
    depth, height, width = window.shape
    z, y, x, at = corner[0], corner[1], corner[2], 0
    for i in range(depth):
        for j in range(height):
            row, row_weights = changes[z + i, y + j, x:], weights[z + i, y + j, x:]
            for k in range(width):
                share = weight * window[i, j, k]
                row[k] += share * patches[np.uint64(at + k), np.uint64(n)]
                row_weights[k] += share
            at += width
