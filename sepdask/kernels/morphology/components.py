"""Connected components within one array, found on runs of equal values along its rows.

Masks have far fewer runs than voxels, and no array of labels exists until one is painted.
"""

import numpy as np

from sepdask.geometry import Region, Shape
from sepdask.kernels.codegen.jit import helper, kernel
from sepdask.kernels.morphology.runs import find_runs

# The rows that come before a row and touch it, as steps in z and y.
_ROWS_BEFORE = ((0, -1), (-1, 0), (-1, -1), (-1, 1))


class Pieces:
    """The components of each value but 0 in ``values`` (z, y, x), numbered by their first voxels.

    Two voxels touch if they differ by one along at most ``connectivity`` axes.
    """

    def __init__(self, values: np.ndarray, connectivity: int) -> None:
        self.shape: Shape = values.shape
        self._rows, self._spans, found = find_runs(values)
        self._pieces, firsts = _join(self._rows, self._spans, found, self.shape[1], connectivity)
        self.values = found[firsts].view(values.dtype)
        row = np.searchsorted(self._rows, firsts, side="right") - 1
        self.first_voxels = np.column_stack(
            [*np.divmod(row, self.shape[1]), self._spans[firsts, 0]]
        )

    def __len__(self) -> int:
        return len(self.values)

    def paint(self, colours: np.ndarray, box: Region | None = None) -> np.ndarray:
        """Return ``box``, or the whole array, with each piece in its colour and the rest 0."""
        box = box or Region.whole(self.shape)
        out = np.zeros(box.shape, colours.dtype)
        runs = (self._rows, self._spans, self._pieces, self.shape[1])
        _paint(*runs, np.require(colours, requirements=["C", "W"]), np.array(box.start), out)
        return out

    def geometry(self) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
        """Return each piece's voxel count; and by axis, its box's start and stop and index sum."""
        return _geometry(self._rows, self._spans, self._pieces, self.shape[1], len(self))

    def sums(self, image: np.ndarray) -> np.ndarray:
        """Return the sum of an image's values under each piece, in float64."""
        usable = np.float32 if image.dtype == np.float16 else image.dtype
        rows = np.require(image, usable, ["C", "W"]).reshape(-1, self.shape[2])
        return _sums(self._rows, self._spans, self._pieces, rows, len(self))


@helper
def _root(parents: np.ndarray, run: int) -> int:
    while parents[run] != run:
        parents[run] = parents[parents[run]]
        run = parents[run]
    return run


@kernel
def _join(
    rows: np.ndarray, spans: np.ndarray, found: np.ndarray, ny: int, connectivity: int
) -> tuple[np.ndarray, np.ndarray]:
    """Join touching runs. Return each run's piece, and each piece's first run."""
    parents = np.arange(len(found))
    for row in range(len(rows) - 1):
        for dz, dy in _ROWS_BEFORE:
            spare, other = connectivity - abs(dz) - abs(dy), row + dz * ny + dy
            if spare < 0 or other < 0 or not 0 <= row % ny + dy < ny:
                continue
            slack, first, stop = min(spare, 1), rows[other], rows[other + 1]
            for run in range(rows[row], rows[row + 1]):
                while first < stop and spans[first, 1] + slack <= spans[run, 0]:
                    first += 1
                for near in range(first, stop):
                    if spans[near, 0] >= spans[run, 1] + slack:
                        break
                    if found[near] == found[run]:
                        a, b = _root(parents, run), _root(parents, near)
                        parents[max(a, b)] = min(a, b)
    firsts = np.flatnonzero(parents == np.arange(len(found)))
    count = 0
    for run in range(len(found)):  # a parent comes first, so it already holds its piece
        is_first = parents[run] == run
        parents[run] = count if is_first else parents[parents[run]]
        count += is_first
    return parents, firsts


@kernel
def _paint(
    rows: np.ndarray,
    spans: np.ndarray,
    pieces: np.ndarray,
    ny: int,
    colours: np.ndarray,
    corner: np.ndarray,
    out: np.ndarray,
) -> None:
    for z in range(out.shape[0]):
        for y in range(out.shape[1]):
            row = (corner[0] + z) * ny + corner[1] + y
            for run in range(rows[row], rows[row + 1]):
                stop = min(spans[run, 1] - corner[2], out.shape[2]) if colours[pieces[run]] else 0
                for x in range(max(spans[run, 0] - corner[2], 0), stop):
                    out[z, y, x] = colours[pieces[run]]


@kernel
def _geometry(
    rows: np.ndarray, spans: np.ndarray, pieces: np.ndarray, ny: int, count: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    voxels, starts = np.zeros(count, np.int64), np.full((count, 3), 2**62)
    stops, moments = np.zeros((count, 3), np.int64), np.zeros((count, 3), np.int64)
    for row in range(len(rows) - 1):
        z, y = divmod(row, ny)
        for run in range(rows[row], rows[row + 1]):
            piece, left, right = pieces[run], spans[run, 0] + 0, spans[run, 1] + 0  # as int64
            voxels[piece] += right - left
            lows, highs = (z, y, left), (z + 1, y + 1, right)
            for axis in range(3):
                start, stop = lows[axis], highs[axis]
                starts[piece, axis] = min(starts[piece, axis], start)
                stops[piece, axis] = max(stops[piece, axis], stop)
                moments[piece, axis] += (start + stop - 1) * (right - left) // 2
    return voxels, starts, stops, moments


@kernel
def _sums(
    rows: np.ndarray, spans: np.ndarray, pieces: np.ndarray, image: np.ndarray, count: int
) -> np.ndarray:
    sums = np.zeros(count)
    for row in range(len(rows) - 1):
        for run in range(rows[row], rows[row + 1]):
            total = 0.0
            for x in range(spans[run, 0], spans[run, 1]):
                total += image[row, x]
            sums[pieces[run]] += total
    return sums
