"""Connected components within one array, found on runs of equal values along its rows.

Masks have far fewer runs than voxels, and no array of labels exists until one is painted.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from sepdask.geometry import Region, Shape
from sepdask.kernels.codegen.jit import helper, kernel
from sepdask.kernels.morphology.runs import find_runs, runs_between

# The rows that come before a row and touch it, as steps in z and y.
_ROWS_BEFORE = ((0, -1), (-1, 0), (-1, -1), (-1, 1))


@dataclass(frozen=True)
class Runs:
    """An array of ``shape`` (z, y, x) as runs along x, each of which belongs to a piece.

    ``rows`` counts the runs before each row, ``spans`` are their starts and stops, ``pieces`` are
    their pieces' indices, and ``values`` has one for each piece.
    """

    shape: Shape
    rows: np.ndarray
    spans: np.ndarray
    pieces: np.ndarray
    values: np.ndarray

    @staticmethod
    def of_numbers(numbers: np.ndarray, values: np.ndarray) -> Runs:
        """Return the runs of an array in which the pieces are numbered from 1."""
        rows, spans, found = find_runs(numbers)
        return Runs(numbers.shape, rows, spans, found.view(np.int32) - 1, values)

    @staticmethod
    def of_arrays(arrays: Mapping[str, np.ndarray]) -> Runs:
        """The reverse of `arrays`."""
        rows = np.concatenate([[0], np.cumsum(arrays["counts"], dtype=np.int64)])
        spans, pieces = arrays["spans"].copy(), arrays["pieces"].copy()  # kernels want writable
        return Runs(tuple(arrays["shape"].tolist()), rows, spans, pieces, arrays["values"])

    def arrays(self) -> dict[str, np.ndarray]:
        counts, shape = np.diff(self.rows).astype(np.int32), np.array(self.shape)
        named = {"spans": self.spans, "pieces": self.pieces, "values": self.values}
        return named | {"counts": counts, "shape": shape}

    def __len__(self) -> int:
        return len(self.values)

    @property
    def first_voxels(self) -> np.ndarray:
        firsts = _first_runs(self.pieces, len(self))
        row = np.searchsorted(self.rows, firsts, side="right") - 1
        return np.column_stack([*np.divmod(row, self.shape[1]), self.spans[firsts, 0]])

    @property
    def sizes(self) -> np.ndarray:
        lengths = self.spans[:, 1] - self.spans[:, 0]
        return np.bincount(self.pieces, lengths, len(self)).astype(np.int64)

    def paint(self, colours: np.ndarray, box: Region | None = None) -> np.ndarray:
        """Return ``box``, or the whole array, with each piece in its colour and the rest 0."""
        box = box or Region.whole(self.shape)
        self.paint_into(out := np.zeros(box.shape, colours.dtype), box.start, colours)
        return out

    def paint_into(self, out: np.ndarray, corner: Shape, colours: np.ndarray) -> None:
        """Paint what lies in ``out``, whose first voxel is at ``corner``, perhaps outside."""
        colours = np.require(colours, requirements=["C", "W"])
        _paint(*self._runs, colours, np.array(corner), out)

    def at(self, voxels: np.ndarray) -> np.ndarray:
        """Return the pieces that hold these voxels (n, 3), none of which may be background."""
        row = np.repeat(np.arange(len(self.rows) - 1), np.diff(self.rows))
        wanted = np.ravel_multi_index(tuple(voxels.T), self.shape)
        starts = row * self.shape[2] + self.spans[:, 0]
        return self.pieces[np.searchsorted(starts, wanted, side="right") - 1]

    def geometry(self) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
        """Return each piece's voxel count; and by axis, its box's start and stop and index sum."""
        return _geometry(*self._runs, len(self))

    def sums(self, image: np.ndarray) -> np.ndarray:
        """Return the sum of an image's values under each piece, in float64."""
        return self.statistics(image)[0]

    def statistics(self, image: np.ndarray) -> np.ndarray:
        """Return the sum, the sum of squares and the maximum under each piece, as (3, pieces)."""
        usable = np.float32 if image.dtype == np.float16 else image.dtype
        rows = np.require(image, usable, ["C", "W"]).reshape(-1, self.shape[2])
        return _statistics(self.rows, self.spans, self.pieces, rows, len(self))

    @property
    def _runs(self) -> tuple[np.ndarray, np.ndarray, np.ndarray, int]:
        return self.rows, self.spans, self.pieces, self.shape[1]


class Pieces(Runs):
    """The components of each value but 0 in ``values`` (z, y, x), numbered by their first voxels.

    Two voxels touch if they differ by one along at most ``connectivity`` axes. With ``of_zeros``,
    the components are those of 0 instead.
    """

    def __init__(self, values: np.ndarray, connectivity: int, *, of_zeros: bool = False) -> None:
        rows, spans, found = find_runs(values)
        if of_zeros:
            rows, spans = runs_between(rows, spans, values.shape[2])
            found = np.zeros(len(spans), found.dtype)
        pieces, firsts = _join(rows, spans, found, values.shape[1], connectivity)
        own = found[firsts].view(values.dtype)
        super().__init__(values.shape, rows, spans, pieces.astype(np.int32), own)


@kernel
def _first_runs(pieces: np.ndarray, count: int) -> np.ndarray:
    firsts = np.empty(count, np.int64)
    for run in range(len(pieces) - 1, -1, -1):
        firsts[pieces[run]] = run
    return firsts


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
    for z in range(max(-corner[0], 0), min(out.shape[0], (len(rows) - 1) // ny - corner[0])):
        for y in range(max(-corner[1], 0), min(out.shape[1], ny - corner[1])):
            row = (corner[0] + z) * ny + corner[1] + y
            for run in range(rows[row], rows[row + 1]):
                colour = colours[pieces[run]]
                stop = min(spans[run, 1] - corner[2], out.shape[2]) if colour else 0
                for x in range(max(spans[run, 0] - corner[2], 0), stop):
                    out[z, y, np.uint64(x)] = colour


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
def _statistics(
    rows: np.ndarray, spans: np.ndarray, pieces: np.ndarray, image: np.ndarray, count: int
) -> np.ndarray:
    found = np.zeros((3, count))
    found[2] = -np.inf
    for row in range(len(rows) - 1):
        for run in range(rows[row], rows[row + 1]):
            total, squares, top = 0.0, 0.0, found[2, pieces[run]]
            for x in range(spans[run, 0], spans[run, 1]):
                value = image[row, x] * np.float64(1)
                total, squares, top = total + value, squares + value * value, max(top, value)
            found[0, pieces[run]] += total
            found[1, pieces[run]] += squares
            found[2, pieces[run]] = top
    return found
