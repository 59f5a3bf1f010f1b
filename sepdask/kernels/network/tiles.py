"""Covers the cells that are needed with few, tight tiles, and fills the others."""

import numpy as np

from sepdask.kernels.codegen.jit import helper, kernel

_MAX_SPLITS = 256


@helper
def _shrink(needed: np.ndarray, box: np.ndarray) -> int:
    """Make ``box`` (2, 3) the smallest around its ``needed`` cells, and return their number."""
    z0, y0, x0, z1, y1, x1, count = box[1, 0], box[1, 1], box[1, 2], 0, 0, 0, 0
    for z in range(box[0, 0], box[1, 0]):
        for y in range(box[0, 1], box[1, 1]):
            for x in range(box[0, 2], box[1, 2]):
                if needed[z, y, x]:
                    z0, y0, x0 = min(z0, z), min(y0, y), min(x0, x)
                    z1, y1, x1, count = max(z1, z + 1), max(y1, y + 1), max(x1, x + 1), count + 1
    box[0, 0], box[0, 1], box[0, 2], box[1, 0], box[1, 1], box[1, 2] = z0, y0, x0, z1, y1, x1
    return count


@helper
def _cost(box: np.ndarray, margin: np.ndarray) -> float:
    cost = 1.0
    for axis in range(3):
        cost *= box[1, axis] - box[0, axis] + margin[axis]
    return cost


@kernel
def cover(
    needed: np.ndarray, largest: np.ndarray, margin: np.ndarray, min_share: float, out: np.ndarray
) -> int:
    """Write boxes (2, 3) of up to ``largest`` cells to ``out``, and return their number.

    A box costs its volume with ``margin`` added to each length. It is halved if that costs less,
    or if under ``min_share`` of it is needed.
    """
    stack, count = np.zeros((_MAX_SPLITS, 2, 3), np.int64), 0
    for axis in range(3):
        stack[0, 1, axis] = needed.shape[axis]
    top = 1 if _shrink(needed, stack[0]) else 0
    while top:
        box, first, second = stack[top - 1], stack[top + 1], stack[top]
        axis, parts, volume = 0, 1, 1
        for k in range(3):
            length = box[1, k] - box[0, k]
            volume *= length
            if parts == 1 and length > largest[k]:
                axis, parts = k, -(-length // largest[k])
            elif parts == 1 and length * margin[axis] > (box[1, axis] - box[0, axis]) * margin[k]:
                axis = k
        is_split, length = parts > 1, box[1, axis] - box[0, axis]
        if length > 1:
            parts = max(parts, 2)
            _copy(box, first)
            _copy(box, second)
            first[1, axis] = second[0, axis] = box[0, axis] + length * (parts // 2) // parts
            n_needed = _shrink(needed, first) + _shrink(needed, second)
            is_split |= n_needed < min_share * volume
            is_split |= _cost(first, margin) + _cost(second, margin) < _cost(box, margin)
        if is_split:
            _copy(second, box)
            _copy(first, second)
            top += 1
        else:
            _copy(box, out[count])
            count, top = count + 1, top - 1
    return count


@helper
def _copy(box: np.ndarray, to: np.ndarray) -> None:
    for end in range(2):
        for axis in range(3):
            to[end, axis] = box[end, axis]


@kernel
def fill_others(
    values: np.ndarray, needed: np.ndarray, cell: np.ndarray, first: np.ndarray, fill: np.ndarray
) -> None:
    """Write ``fill`` to ``values`` (C, z, y, x) in the cells that are not ``needed``. ``first`` is
    the index of the first voxel within its cell."""
    n_channels, nz, ny, nx = values.shape
    is_needed = np.empty(nx, np.bool_)
    for cz in range(needed.shape[0]):
        for cy in range(needed.shape[1]):
            for cx in range(needed.shape[2]):
                for x in range(
                    max(cx * cell[2] - first[2], 0), min((cx + 1) * cell[2] - first[2], nx)
                ):
                    is_needed[x] = needed[cz, cy, cx]
            for z in range(max(cz * cell[0] - first[0], 0), min((cz + 1) * cell[0] - first[0], nz)):
                for y in range(
                    max(cy * cell[1] - first[1], 0), min((cy + 1) * cell[1] - first[1], ny)
                ):
                    for c in range(n_channels):
                        row, value = values[c, z, y], fill[c]
                        for x in range(nx):
                            row[x] = row[x] if is_needed[x] else value
