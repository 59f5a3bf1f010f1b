"""Thins a mask to curves with the same topology, from the outside in.

Voxels go in the order of their distance from the background, so curves lie in the middle also
where voxels are not cubes. Of equal distances, only voxels that cannot touch go together, so a
bar is not eaten from one end. A voxel that is once all that joins two parts stays for good.
"""

import numpy as np

from sepdask.geometry import Shape, round_up
from sepdask.kernels.codegen.jit import helper, kernel
from sepdask.kernels.morphology.depths import depths_of_runs
from sepdask.kernels.morphology.runs import find_runs

_LEVELS_PER_VOXEL, _HASH_BITS = 4, 17
_STAYS, _GOES, _JOINS = range(3)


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
) -> tuple[np.ndarray, np.ndarray, int]:
    """Thin ``mask``. Return the curves' voxels (n, 3) in C order, their depths up to ``deepest``,
    and the most passes that a level took, which is large if a sheet was eaten from its rim.

    ``corner`` is where ``mask`` lies in the image, so that overlapping masks are thinned alike.
    What is outside ``mask`` does not count as background for the depths.
    """
    rows, spans, _ = find_runs(mask)
    depths = depths_of_runs(rows, spans, mask.shape, spacing, deepest)
    levels = (depths * np.float32(_LEVELS_PER_VOXEL / spacing.min())).astype(np.uint16)
    # A bit for each voxel, with a border of background, and rows of whole bytes.
    row_bits = round_up(mask.shape[2] + 2, 8)
    plane_bits = (mask.shape[1] + 2) * row_bits
    volume = np.zeros((mask.shape[0] + 2) * plane_bits // 8 + 1, np.uint8)
    places, bins = _placed(rows, spans, levels, mask.shape[1], corner, row_bits, volume)
    ordered, bounds = _binned(places, bins, int(levels.max(initial=0)) + 1)
    passes = _erode(volume, ordered, bounds, row_bits, plane_bits)
    kept = _remaining(volume, places)
    z, in_plane = np.divmod(places[kept], plane_bits)
    return np.column_stack([z, *np.divmod(in_plane, row_bits)]) - 1, depths[kept], passes


@kernel
def _placed(
    rows: np.ndarray,
    spans: np.ndarray,
    levels: np.ndarray,
    ny: int,
    corner: Shape,
    row_bits: int,
    volume: np.ndarray,
) -> tuple[np.ndarray, np.ndarray]:
    """Set each voxel's bit. Return those places, and 8 × level + parity class, where none touch."""
    places, bins, i = np.empty(len(levels), np.int64), np.empty(len(levels), np.uint16), 0
    for row in range(len(rows) - 1):
        z, y = divmod(row, ny)
        first = ((z + 1) * (ny + 2) + y + 1) * row_bits + 1
        field = ((z + corner[0]) & 1) * 4 + ((y + corner[1]) & 1) * 2
        for run in range(rows[row], rows[row + 1]):
            for x in range(spans[run, 0], spans[run, 1]):
                places[i], bins[i] = first + x, 8 * levels[i] + field + ((x + corner[2]) & 1)
                volume[np.uint64(first + x >> 3)] |= 1 << (first + x & 7)
                i += 1
    return places, bins


@kernel
def _binned(places: np.ndarray, bins: np.ndarray, n_levels: int) -> tuple[np.ndarray, np.ndarray]:
    """Sort by parity class and then by level. Also return where each level of each class begins."""
    counts = np.zeros(8 * n_levels, np.int64)
    for each in bins:
        counts[each] += 1
    bounds, total = np.empty((8, n_levels + 1), np.int64), 0
    for field in range(8):
        for level in range(n_levels):
            count = counts[8 * level + field]
            bounds[field, level] = counts[8 * level + field] = total
            total += count
        bounds[field, n_levels] = total
    ordered = np.empty_like(places)
    for i, each in enumerate(bins):
        ordered[np.uint64(counts[each])] = places[i]
        counts[each] += 1
    return ordered, bounds


@kernel
def _remaining(volume: np.ndarray, places: np.ndarray) -> np.ndarray:
    is_set = np.empty(len(places), np.bool_)
    for i, at in enumerate(places):
        is_set[i] = volume[np.uint64(at >> 3)] >> (at & 7) & 1
    return is_set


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
def _around(volume: np.ndarray, at: int, row_bits: int, plane_bits: int) -> int:
    first, bits = at - plane_bits - row_bits - 1, np.int64(0)
    for z in range(3):
        for y in range(3):
            byte = np.uint64((first >> 3) + z * (plane_bits >> 3) + y * (row_bits >> 3))
            pair = np.int64(volume[byte]) | np.int64(volume[byte + np.uint64(1)]) << 8
            bits |= (pair >> (first & 7) & 7) << 9 * z + 3 * y
    return int(bits & _ALL)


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
    volume: np.ndarray, places: np.ndarray, bounds: np.ndarray, row_bits: int, plane_bits: int
) -> int:
    """Remove voxels level by level. Each class's undecided ones wait at the front of its places."""
    starts, stops = bounds[:, 0].copy(), bounds[:, 0].copy()
    waiting = np.empty_like(places)
    # Walls look alike, so a neighbourhood's verdict is kept by a hash of its bits.
    verdicts = np.full(2**_HASH_BITS, _STAYS, np.int32)
    n_levels, most_passes = bounds.shape[1] - 1, 0
    for level in range(n_levels + 1):
        # What joined two parts only for a while may go last, unless it ends a curve.
        is_last, changed, passes = level == n_levels, False, 0
        for field in range(8):
            first = bounds[field, 0 if is_last else level]
            stop = starts[field] if is_last else stops[field]
            for at in places[first : bounds[field, min(level + 1, n_levels)]]:
                if not is_last or volume[np.uint64(at >> 3)] >> (at & 7) & 1:
                    waiting[np.uint64(stop)], stop, changed = at, stop + 1, True
            stops[field] = stop
        while changed:
            changed, passes = False, passes + 1
            for field in (0, 7, 1, 6, 2, 5, 3, 4):
                left = starts[field]
                for i in range(starts[field], stops[field]):
                    at = waiting[np.uint64(i)]
                    bits = _around(volume, at, row_bits, plane_bits)
                    slot = np.uint64((bits * 0x9E3779B1 & 0xFFFFFFFF) >> 32 - _HASH_BITS)
                    if verdicts[slot] >> 2 != bits:
                        found = _JOINS if _joins_parts(bits) else _GOES if _may_go(bits) else _STAYS
                        verdicts[slot] = bits << 2 | found
                    verdict = verdicts[slot] & 3
                    if verdict == _GOES and not (is_last and bits & (bits - 1) == 0):
                        volume[np.uint64(at >> 3)] ^= 1 << (at & 7)
                        changed = True
                    elif verdict != _JOINS or is_last:
                        waiting[np.uint64(left)], left = at, left + 1
                stops[field] = left
        most_passes = max(most_passes, passes)
    return most_passes
