"""The heights by which touching objects are split: a network's, or the distance to the border."""

from __future__ import annotations

import math
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np

from sepdask.geometry import Region, Shape
from sepdask.io.image.image import Image
from sepdask.kernels.morphology.basins import Watershed
from sepdask.kernels.morphology.distances import STEPS, distances, relative_spacing
from sepdask.models.instances import Instances

# A neck must be this much narrower than both objects: in voxels, and as a share of the radius.
_DEPTH, _SHARE = 0.7, 0.12


@dataclass(frozen=True)
class Splitting:
    """The heights are the ``separation``, or else distances of up to ``limit`` shortest sides."""

    watershed: Watershed
    separation: Image | None = None
    spacing: tuple[float, ...] = (1.0, 1.0, 1.0)
    limit: int = 0

    @classmethod
    def learned(cls, separation: Image, instances: Instances, connectivity: int) -> Splitting:
        return cls(Watershed(instances.depth, 0, instances.reach_in_3d, connectivity), separation)

    @classmethod
    def by_shape(cls, image: Image, limit: int, connectivity: int) -> Splitting:
        ndim = len(image.spatial_shape)
        spacing = relative_spacing(image.voxel_size, ndim)
        # In 2D a wide halo costs little, and keeps longer objects whole.
        reach = tuple(math.ceil(limit * (4 - ndim) / side) for side in spacing)
        depth = _DEPTH + (connectivity < ndim)  # as a path along a slanting ridge must step off it
        watershed = Watershed(round(depth * STEPS), _SHARE, reach, connectivity)
        return cls(watershed, None, spacing, limit)

    @property
    def halo(self) -> Shape:
        """Along z, y and x."""
        sides = zip(self.watershed.halo, self.spacing, strict=True)
        return tuple(n + math.ceil(self.limit / side) for n, side in sides)

    def fingerprint(self) -> dict[str, Any]:
        rule = asdict(self.watershed) | {"reach": list(self.watershed.reach)}
        return rule | ({} if self.separation else {"limit": self.limit})

    def heights(self, objects: np.ndarray, box: Region, frame: int) -> np.ndarray:
        """Return the heights of ``objects`` (z, y, x), which lie in ``box`` of the image."""
        if self.separation is None:
            return distances(objects, self.spacing, self.limit)
        return self.separation.read(box, frame=frame).reshape(objects.shape)
