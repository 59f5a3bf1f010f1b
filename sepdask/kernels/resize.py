"""Resampling between two grids, with the same bits whichever box is asked for.

A target voxel is the mean of the source under a window, which is as wide as the coarser of the
two voxels. So shrinking averages areas, and enlarging interpolates linearly. Edges repeat.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from sepdask.geometry import Grid, Region, Shape

PIECE_VOXELS = 2**21
_SLIVER = 1e-6  # of a voxel: smaller overlaps come from rounding


@dataclass(frozen=True)
class Resize:
    """Along each axis, target voxel ``i`` starts ``start + i * step`` voxels into the source."""

    source_shape: Shape
    steps: tuple[float, ...]
    starts: tuple[float, ...]
    shape: Shape

    @classmethod
    def of(cls, source_shape: Shape, steps: Sequence[float]) -> Resize:
        """To the grid that has the source's corner. Leading axes without a step stay."""
        steps = (1.0,) * (len(source_shape) - len(steps)) + tuple(steps)
        shape = (math.ceil(n / step - _SLIVER) for n, step in zip(source_shape, steps, strict=True))
        return cls(source_shape, steps, (0.0,) * len(steps), tuple(shape))

    def inverse(self) -> Resize:
        starts = (-start / step for start, step in zip(self.starts, self.steps, strict=True))
        steps = tuple(1 / step for step in self.steps)
        return Resize(self.shape, steps, tuple(starts), self.source_shape)

    def source_box(self, box: Region) -> Region:
        """The source voxels on which ``box`` of the target depends."""
        indices = [self._taps(axis, box)[0] for axis in range(len(self.steps))]
        return Region(
            tuple(int(i.min()) for i in indices), tuple(int(i.max()) + 1 for i in indices)
        )

    def pieces(self, box: Region) -> list[Region]:
        """``box`` cut so that neither a piece nor its source is large."""
        cell, steps = np.maximum(box.shape, 1), np.maximum(self.steps, 1)
        while np.prod(cell * steps) > PIECE_VOXELS and cell.max() > 1:
            axis = np.argmax((cell - 1) * steps)
            cell[axis] = -(-cell[axis] // 2)
        return [piece.shifted(box.start) for piece in Grid(box.shape, tuple(cell.tolist()))]

    def interpolate(self, values: Any, box: Region) -> Any:
        """``box`` of the target in float32, from ``values`` (..., *source_box), NumPy or dask."""
        # The last axis is the slowest to gather along, so it goes while the array is smallest.
        axes = range(len(self.steps))
        for axis in axes if math.prod(self.steps) > 1 else reversed(axes):
            indices, weights = self._taps(axis, box)
            if (weights == 1).all() and (np.diff(indices) == 1).all():  # it stays as it is
                continue
            total: Any = None
            for index, weight in zip(indices - indices.min(), weights, strict=True):
                part = np.take(values, index, axis - len(axes)).astype(np.float32, copy=False)
                part *= weight.reshape(-1, *[1] * (len(axes) - 1 - axis))
                if total is None:
                    total = part
                else:
                    total += part
            values = total
        return values.astype(np.float32, copy=False)

    def nearest(
        self, values: np.ndarray, known: np.ndarray, box: Region
    ) -> tuple[np.ndarray, np.ndarray]:
        """For each voxel of ``box``, the ``known`` value nearest to its middle, and if any is."""
        for axis in range(len(self.steps)):
            indices, weights = self._taps(axis, box)
            rank = weights - _SLIVER * np.abs(indices - (indices * weights).sum(axis=0))
            first, *nearer = np.take_along_axis(indices - indices.min(), rank.argsort(axis=0), 0)
            found, is_found = values.take(first, axis), known.take(first, axis)
            for index in nearer:
                np.copyto(found, values.take(index, axis), where=(here := known.take(index, axis)))
                is_found |= here
            values, known = found, is_found
        return values, known

    def needed(self, wanted: np.ndarray, box: Region) -> np.ndarray:
        """Which voxels of the `source_box` the ``wanted`` ones of ``box`` depend on."""
        for axis in range(len(self.steps)):
            indices, rows = self._taps(axis, box)[0], wanted.swapaxes(0, axis)
            indices -= indices.min()
            needed = np.zeros((indices.max() + 1, *rows.shape[1:]), bool)
            for row, sources in zip(rows, indices.T, strict=True):
                needed[sources.min() : sources.max() + 1] |= row
            wanted = needed.swapaxes(0, axis)
        return wanted

    def _taps(self, axis: int, box: Region) -> tuple[np.ndarray, np.ndarray]:
        """Indices into the source and their weights, both (taps, the length of ``box``)."""
        step, width = self.steps[axis], max(self.steps[axis], 1)
        middles = self.starts[axis] + (np.arange(box.start[axis], box.stop[axis]) + 0.5) * step
        low, high = middles - width / 2, middles + width / 2
        indices = np.floor(low + _SLIVER) + np.arange(math.ceil(width) + 1)[:, None]
        overlaps = np.minimum(indices + 1, high) - np.maximum(indices, low)
        is_used = overlaps > _SLIVER
        # An unused tap repeats the first, so that it cannot bring in a NaN from further away.
        indices = np.where(is_used, indices, indices[0]).clip(0, self.source_shape[axis] - 1)
        weights, count = np.where(is_used, overlaps / width, 0), is_used.sum(axis=0).max()
        return indices[:count].astype(np.intp), weights[:count].astype(np.float32)
