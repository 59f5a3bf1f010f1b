"""Thins a mask to curves with the same topology, from the outside in.

Voxels go in the order of their distance from the background, so curves lie in the middle also
where voxels are not cubes. Of equal distances, only voxels that cannot touch go together, so a
bar is not eaten from one end. A voxel that is once all that joins two parts stays for good.
"""

import numpy as np

from sepdask.geometry import Shape
from sepdask.kernels.codegen.jit import helper, kernel

_LEVELS_PER_VOXEL = 4


def _bits(wanted: np.ndarray) -> int:
    """Pack a subset of a voxel's 3x3x3 neighbourhood into the bits of an integer, in C order."""
    return sum(1 << i for i in np.flatnonzero(wanted).tolist())


_STEPS = np.indices((3, 3, 3)).reshape(3, -1).T - 1
_ALL, _FACES, _EDGES = (
    _bits(np.isin(np.abs(_STEPS).sum(axis=1), n)) for n in ([1, 2, 3], 1, [1, 2])
)
_NOT_FIRST, _NOT_LAST = (tuple(_bits(steps != end) for steps in _STEPS.T) for end in (-1, 1))


def thin(
    mask: np.ndarray, spacing: np.ndarray, corner: Shape, deepest: float
) -> tuple[np.ndarray, np.ndarray]:
    """Thin ``mask``. Return the curves' voxels (n, 3) in C order, and depths up to ``deepest``.

    ``corner`` is where ``mask`` lies in the image, so that overlapping masks are thinned alike.
    What is outside ``mask`` does not count as background for the depths.
    """
    inside, depths = np.flatnonzero(mask), depths_of(mask, spacing, deepest)
    levels = (depths * np.float32(_LEVELS_PER_VOXEL / spacing.min())).astype(np.uint16)
    order = np.argsort(levels, kind="stable")
    padded = np.pad(mask, 1).view(np.uint8)
    places, fields = _placed(inside[order], mask.shape, corner)
    offsets = _STEPS @ np.array(padded.strides)
    _erode(padded.ravel(), places, fields, np.bincount(levels).cumsum(), offsets)
    kept = np.sort(order[padded.ravel()[places] != 0])
    return np.column_stack(np.unravel_index(inside[kept], mask.shape)), depths[kept]


def depths_of(mask: np.ndarray, spacing: np.ndarray, deepest: float) -> np.ndarray:
    """Each foreground voxel's distance from the background, up to ``deepest``, in C order."""
    inside = np.flatnonzero(mask)
    squares = np.where(mask, np.float32(deepest**2), np.float32(0)).ravel()
    for axis, length in enumerate(mask.shape):
        stride = int(np.prod(mask.shape[axis + 1 :]))
        squares[inside] = _nearer(squares, inside, stride, length, float(spacing[axis]))
    return np.sqrt(squares[inside])


@kernel
def _nearer(
    squares: np.ndarray, inside: np.ndarray, stride: int, length: int, step: float
) -> np.ndarray:
    """The squared distances at ``inside``, once moves along one more axis are allowed."""
    found = np.empty(len(inside), np.float32)
    for i, at in enumerate(inside):
        best, index, k = squares[at], at // stride % length, 1
        while k < length and (k * step) ** 2 < best:
            away = (k * step) ** 2
            if k <= index:
                best = min(best, squares[at - k * stride] + away)
            if index + k < length:
                best = min(best, squares[at + k * stride] + away)
            k += 1
        found[i] = best
    return found


@kernel
def _placed(inside: np.ndarray, shape: Shape, corner: Shape) -> tuple[np.ndarray, np.ndarray]:
    """Return each voxel's index in the padded mask, and its parity class, in which none touch."""
    places, fields = np.empty(len(inside), np.int64), np.empty(len(inside), np.uint8)
    for i, at in enumerate(inside):
        row, x = divmod(at, shape[2])
        z, y = divmod(row, shape[1])
        places[i] = ((z + 1) * (shape[1] + 2) + y + 1) * (shape[2] + 2) + x + 1
        fields[i] = (z + corner[0]) % 2 * 4 + (y + corner[1]) % 2 * 2 + (x + corner[2]) % 2
    return places, fields


@helper
def _flood(seed: int, within: int, diagonally: bool) -> int:
    while True:
        grown = seed
        for axis, shift in enumerate((9, 3, 1)):
            source = grown if diagonally else seed
            grown |= (source << shift & _NOT_FIRST[axis]) | (source >> shift & _NOT_LAST[axis])
        if grown & within == seed:
            return seed
        seed = grown & within


@helper
def _around(volume: np.ndarray, at: int, offsets: np.ndarray) -> int:
    bits = 0
    for i in range(27):
        bits |= (volume[at + offsets[i]] != 0) << i
    return bits & _ALL


@helper
def _joins_parts(bits: int) -> bool:
    return _flood(bits & -bits, bits, True) != bits


@helper
def _may_go(bits: int) -> bool:
    """Whether removing a voxel that joins no parts also keeps every object, tunnel and cavity."""
    faces = ~bits & _FACES
    return bits != 0 and faces != 0 and faces & ~_flood(faces & -faces, ~bits & _EDGES, False) == 0


@kernel
def _erode(
    volume: np.ndarray,
    places: np.ndarray,
    fields: np.ndarray,
    ends: np.ndarray,
    offsets: np.ndarray,
) -> None:
    """Remove voxels level by level. ``ends`` says where each level stops among the ``places``."""
    waiting, count, start = np.empty(len(places), np.int64), 0, 0
    for end in ends:
        if end > start:
            waiting[count : count + end - start] = np.arange(start, end)
            count = _peel(volume, places, fields, offsets, waiting[: count + end - start], False)
        start = end
    # What joined two parts only for a while may go now, unless it ends a curve.
    _peel(volume, places, fields, offsets, np.flatnonzero(volume[places]), True)


@helper
def _peel(
    volume: np.ndarray,
    places: np.ndarray,
    fields: np.ndarray,
    offsets: np.ndarray,
    waiting: np.ndarray,
    keep_ends: bool,
) -> int:
    """Remove what may go of ``waiting``. Move the undecided to its front, and count them."""
    count, changed = len(waiting), True
    while changed:
        changed = False
        for field in (0, 7, 1, 6, 2, 5, 3, 4):
            left = 0
            for i in waiting[:count]:
                if fields[i] == field:
                    bits = _around(volume, places[i], offsets)
                    if _joins_parts(bits) and not keep_ends:
                        continue
                    is_kept = keep_ends and (bits & (bits - 1) == 0 or _joins_parts(bits))
                    if not is_kept and _may_go(bits):
                        volume[places[i]], changed = 0, True
                        continue
                waiting[left], left = i, left + 1
            count = left
    return count
