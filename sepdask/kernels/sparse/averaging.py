"""Cuts a tile into overlapping patches, and averages their approximations back into it.

Arrays are 3D, with one plane for a 2D image, and values are in units of the noise. Patches are
taken in C order of their corners, so each voxel's sums have one order however the image is tiled.
"""

import math

import numpy as np

from sepdask.kernels.codegen.jit import kernel


@kernel
def cut_patches(
    values: np.ndarray,
    corners: np.ndarray,
    patches: np.ndarray,
    means: np.ndarray,
    scales: np.ndarray,
) -> None:
    """Fill ``patches`` (n, *size) from ``corners`` (n, 3), less their ``means``.

    NaN marks a voxel that does not count, and becomes 0. A patch that has some is multiplied by
    its entry in ``scales``, which gives it as much noise as a whole one.
    """
    _, depth, height, width = patches.shape
    for n in range(len(corners)):
        z, y, x = corners[n, 0], corners[n, 1], corners[n, 2]
        # Summing differences makes the mean of a constant patch exact.
        base = values[z, y, x] if values[z, y, x] == values[z, y, x] else 0.0
        total, count = 0.0, 0
        for i in range(depth):
            for j in range(height):
                row, part = values[z + i, y + j, x:], 0.0
                for k in range(width):
                    known = row[k] == row[k]
                    part += row[k] - base if known else 0.0
                    count += known
                total += part
        mean = base + total / max(count, 1)
        scale = math.sqrt(depth * height * width / max(count, 1))
        means[n], scales[n] = mean, scale
        for i in range(depth):
            for j in range(height):
                row = values[z + i, y + j, x:]
                for k in range(width):
                    patches[n, i, j, k] = (row[k] - mean) * scale if row[k] == row[k] else 0.0


@kernel
def add_patches(
    patches: np.ndarray,
    coded: np.ndarray,
    scales: np.ndarray,
    corners: np.ndarray,
    rule: tuple[float, float, float],
    changes: np.ndarray,
    weights: np.ndarray,
) -> None:
    """Add each patch's change, ``coded - patches``, to ``changes``, and its weight to ``weights``.

    The weight is 1 for the coded patch, plus the noisy patch's, whose change is none. ``rule`` is
    the latter for each unit of contrast, its limit, and the limit of a change's root mean square.
    """
    blend, most_blend, most_change = rule
    _, depth, height, width = patches.shape
    voxels = depth * height * width
    for n in range(len(corners)):
        noisy, clean = patches[n].reshape(voxels), coded[n].reshape(voxels)
        contrast, change = 0.0, 0.0
        for i in range(voxels):
            contrast += np.float64(clean[i]) * clean[i]
            change += np.float64(clean[i] - noisy[i]) * (clean[i] - noisy[i])
        change = math.sqrt(change / voxels)
        share = np.float32((most_change / change if change > most_change else 1.0) / scales[n])
        weight = np.float32(1 + min(blend * math.sqrt(contrast / voxels), most_blend))
        z, y, x = corners[n, 0], corners[n, 1], corners[n, 2]
        for i in range(depth):
            for j in range(height):
                row, row_weights = changes[z + i, y + j, x:], weights[z + i, y + j, x:]
                for k in range(width):
                    row[k] += share * (coded[n, i, j, k] - patches[n, i, j, k])
                    row_weights[k] += weight
