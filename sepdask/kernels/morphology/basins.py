"""A watershed in which every step is local, so that any box gives a true part of the whole.

Voxels are ordered by height, and among equals the earlier is higher. Each points to its highest
neighbour of the same class. A summit, which has none higher, floods its surroundings from the top
down, and points to the first higher voxel that it finds. If it finds none within a depth and a
reach, it is a peak. An object is all that leads to one peak.
"""

import heapq
import itertools
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from sepdask.geometry import Region, Shape
from sepdask.kernels.codegen.jit import helper, kernel
from sepdask.kernels.morphology.runs import as_bits

_SEEN = 2**15  # heights are below this
_INDEX_BITS = 40
_UNKNOWN = -1


class Basins(NamedTuple):
    """``numbers`` (z, y, x) count from 1, by first voxel. Each basin leads to one of the ``ends``
    (n, 3), which is a peak if it lies in the region, and has that one of the ``heights``."""

    numbers: np.ndarray
    ends: np.ndarray
    heights: np.ndarray


@dataclass(frozen=True)
class Watershed:
    """A peak stands at least ``depth``, and ``share`` of its height, over any pass to a higher
    voxel within ``reach`` along z, y and x."""

    depth: int
    share: float
    reach: Shape
    connectivity: int

    @property
    def halo(self) -> Shape:
        return tuple(n + 1 for n in self.reach)

    def basins(self, heights: np.ndarray, classes: np.ndarray, region: Region) -> Basins:
        """Return the basins in ``region`` of arrays (z, y, x) that hold its halo, as far as the
        image goes. Class 0 is background."""
        pads = (int(len(classes) > 1), 1, 1)
        levels = np.zeros(np.add(classes.shape, np.multiply(pads, 2)), np.uint16)
        levels[Region.whole(classes.shape).shifted(pads).slices] = heights
        padded = np.pad(as_bits(classes), [(n, n) for n in pads])
        numbers = np.zeros(levels.shape, np.int32)
        for axis, (start, stop) in enumerate(zip(region.start, region.stop, strict=True)):
            for side, margin in ((1, start), (-2, classes.shape[axis] - stop)):
                if margin:  # the image may go on
                    numbers.swapaxes(0, axis)[side] = _UNKNOWN
        moves = np.array(
            [
                move
                for move in itertools.product((-1, 0, 1), repeat=3)
                if np.count_nonzero(move) <= self.connectivity and abs(move[0]) <= pads[0]
            ]
        )
        inner = region.shifted(pads)
        ends = _basins(
            (levels.ravel(), padded.ravel(), numbers.ravel()),
            np.array([levels.shape, inner.start, inner.stop, self.reach]),
            moves,
            self.depth,
            round(self.share * 256),
        )
        places = np.column_stack(np.unravel_index(ends, levels.shape)) - pads
        return Basins(numbers[inner.slices], places, levels.ravel()[ends])


@kernel
def _basins(
    arrays: tuple[np.ndarray, np.ndarray, np.ndarray],
    boxes: np.ndarray,
    moves: np.ndarray,
    depth: int,
    share: int,
) -> np.ndarray:
    levels, classes, numbers = arrays
    shape, start, stop, reach = boxes[0], boxes[1], boxes[2], boxes[3]
    steps = (moves[:, 0] * shape[1] + moves[:, 1]) * shape[2] + moves[:, 2]
    ends, path = [0] * 0, np.empty(2**12, np.int64)
    for z in range(start[0], stop[0]):
        for y in range(start[1], stop[1]):
            row = (z * shape[1] + y) * shape[2]
            for first in range(row + start[2], row + stop[2]):
                if classes[np.uint64(first)] == 0 or numbers[np.uint64(first)] > 0:
                    continue
                at, length = first, 0
                while numbers[np.uint64(at)] == 0:
                    higher = _highest(levels, classes, steps, at)
                    if higher == at and _is_within(at, shape, start, stop):
                        floor = levels[at] - max(depth, levels[at] * share >> 8)
                        higher = _flood(levels, classes, moves, shape, reach, at, floor)
                    if higher == at:
                        break
                    if length < len(path):  # the rest of a longer one is walked again
                        path[length] = at
                        length += 1
                    at = higher
                if numbers[np.uint64(at)] <= 0:
                    ends.append(at)
                    numbers[at] = len(ends)
                for i in range(length):
                    numbers[np.uint64(path[i])] = numbers[np.uint64(at)]
    return np.array(ends)


@helper
def _highest(levels: np.ndarray, classes: np.ndarray, steps: np.ndarray, at: int) -> int:
    own, best = classes[np.uint64(at)], 0
    for i in range(len(steps)):
        near = np.uint64(at + steps[i])
        best = max(best, (np.int64(levels[near]) << 5 | 31 - i) * (classes[near] == own))
    return at + steps[np.uint64(31 - (best & 31))]


@helper
def _place(at: int, shape: np.ndarray) -> tuple[int, int, int]:
    row, x = divmod(at, shape[2])
    return row // shape[1], row % shape[1], x


@helper
def _is_within(at: int, shape: np.ndarray, start: np.ndarray, stop: np.ndarray) -> bool:
    z, y, x = _place(at, shape)
    return start[0] <= z < stop[0] and start[1] <= y < stop[1] and start[2] <= x < stop[2]


@helper
def _flood(
    levels: np.ndarray,
    classes: np.ndarray,
    moves: np.ndarray,
    shape: np.ndarray,
    reach: np.ndarray,
    summit: int,
    floor: int,
) -> int:
    """Return the first higher voxel that is reached above ``floor``, or else the summit."""
    top = (_SEEN - int(np.int64(levels[summit]))) << _INDEX_BITS | summit
    z0, y0, x0 = _place(summit, shape)
    heap, seen, found = [top], [summit], summit
    levels[summit] += _SEEN
    while heap:
        key = heapq.heappop(heap)
        at = key & (1 << _INDEX_BITS) - 1
        if key < top:
            found = at
            break
        z, y, x = _place(at, shape)
        for i in range(len(moves)):
            dz, dy, dx = moves[i, 0], moves[i, 1], moves[i, 2]
            near = at + (dz * shape[1] + dy) * shape[2] + dx
            level = int(np.int64(levels[near]))
            if not floor < level < _SEEN or classes[near] != classes[summit]:
                continue
            is_near = abs(z + dz - z0) <= reach[0] and abs(y + dy - y0) <= reach[1]
            if is_near and abs(x + dx - x0) <= reach[2]:
                levels[near] += _SEEN
                seen.append(near)
                heapq.heappush(heap, (_SEEN - level) << _INDEX_BITS | near)
    for at in seen:
        levels[at] -= _SEEN
    return found
