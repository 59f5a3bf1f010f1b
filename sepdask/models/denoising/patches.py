"""Where patches lie: at multiples of a stride from the image's origin, and a last one at its edge.

::

    image    |--------------------|
    patches  [######]  [######]
                  [######] [######]
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from sepdask.geometry import Region, Shape


@dataclass(frozen=True)
class PatchGrid:
    """The patches of ``size`` in an image of ``shape``."""

    shape: Shape
    size: Shape
    stride: Shape

    def starts(self, region: Region) -> list[np.ndarray]:
        """Along each axis, where the patches that overlap ``region`` begin."""
        axes = zip(region.start, region.stop, self.shape, self.size, self.stride, strict=True)
        return [_starts(*axis) for axis in axes]

    def extent(self, region: Region) -> Region:
        """The part of the image that is covered by the patches that overlap ``region``."""
        axes = list(zip(self.starts(region), self.size, self.shape, strict=True))
        stop = tuple(min(int(starts[-1]) + side, length) for starts, side, length in axes)
        return Region(tuple(int(starts[0]) for starts, _, _ in axes), stop)


def corners_of(starts: list[np.ndarray]) -> np.ndarray:
    """Every combination of ``starts`` in C order, as (n, 3). A 2D image has one plane."""
    grids = np.meshgrid(*[np.zeros(1, np.int64), *starts][-3:], indexing="ij")
    return np.stack(grids, -1).reshape(-1, 3)


def as_volume(array: np.ndarray) -> np.ndarray:
    """A 3D view of a contiguous 2D or 3D array."""
    return array.reshape(-1, *array.shape[-2:])


def _starts(start: int, stop: int, length: int, size: int, stride: int) -> np.ndarray:
    last = max(length - size, 0)
    first = -(-max(start - size + 1, 0) // stride) * stride
    starts = np.arange(first, min(stop, last), stride)
    return np.append(starts, last) if last < stop else starts
