"""What a seeded sample of a segmentation says about its objects."""

from __future__ import annotations

import itertools
import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from sepdask.geometry import Grid
from sepdask.io.image.sampling import sample_boxes
from sepdask.jobs.measure.selection import Selection
from sepdask.kernels.morphology.components import Pieces
from sepdask.kernels.morphology.distances import STEPS, distances, relative_spacing

_BOX = {2: (1024, 1024), 3: (64, 128, 128)}
_BOXES, _TRIES = 6, 96
_MIN_LIMIT, _MAX_LIMIT = 8, {2: 400, 3: 48}
_MIN_IDS, _MAX_CLASSES, _MAX_PARTS = 3, 12, 2


@dataclass(frozen=True)
class Survey:
    selection: Selection

    @cached_property
    def _boxes(self) -> list[np.ndarray]:
        source, channels = self.selection.source, [self.selection.channel]
        boxes = sample_boxes(
            source, _BOX[len(source.spatial_shape)], channels=channels, tries=_TRIES
        )
        return [
            self.selection.objects(box.data[0]).reshape((1, *box.region.shape)[-3:])
            for box in itertools.islice(boxes, _BOXES)
        ]

    @cached_property
    def densities(self) -> tuple[float, float]:
        """The objects and the runs for each voxel, where they are most."""
        pieces = (Pieces(box, 1) for box in self._boxes)
        found = [(len(p) / math.prod(p.shape), len(p.spans) / math.prod(p.shape)) for p in pieces]
        return tuple(np.max([(0, 0), *found], axis=0).tolist())

    def holds_ids(self) -> bool:
        """Whether there are several values, each of which is about one connected object.

        A few values could also be classes of large or rare objects, unless the sample is all.
        """
        found = [Pieces(box, 3).values for box in self._boxes if box.min() < 0 or box.max() > 1]
        if not found or (every := np.concatenate(found)).min() < 0:
            return False
        source, count = self.selection.source, len(np.unique(every))
        if count > _MAX_CLASSES:
            return len(every) <= _MAX_PARTS * sum(len(np.unique(values)) for values in found)
        grid = Grid(source.spatial_shape, _BOX[len(source.spatial_shape)])
        is_all = source.n_frames * len(grid) <= _BOXES
        return is_all and count >= _MIN_IDS and len(every) < _MAX_PARTS * count

    def distance_limit(self) -> int:
        """Return somewhat more than the largest object's radius, in a voxel's shortest sides."""
        source = self.selection.source
        ndim = len(source.spatial_shape)
        spacing, radius = relative_spacing(source.voxel_size, ndim), 0
        for box in self._boxes:
            # A box's faces would make the objects that they cut seem up to twice as thick.
            closed = np.pad(box, [(int(n > 1),) * 2 for n in box.shape])
            radius = max(radius, int(distances(closed, spacing, _MAX_LIMIT[ndim]).max()))
        return int(np.clip(4 * math.ceil(1.25 * radius / STEPS / 4), _MIN_LIMIT, _MAX_LIMIT[ndim]))
