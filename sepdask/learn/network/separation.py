"""The target from which a network learns what separates objects."""

from __future__ import annotations

import numpy as np
from scipy.ndimage import distance_transform_edt

from sepdask.geometry import Region
from sepdask.kernels.morphology.components import Pieces
from sepdask.kernels.morphology.distances import distances, relative_spacing
from sepdask.learn.sampling.labels import Labelling

_MARGINS = {2: 128, 3: 32}  # around a box, for the rest of the objects that it cuts
_MAX_RADIUS = 256


def numbered(ids: np.ndarray) -> np.ndarray:
    """Number the connected parts of each id from 1, so that a plain mask also gives objects."""
    pieces = Pieces(ids.reshape((1, *ids.shape)[-3:]), 3)
    return pieces.paint(np.arange(1, len(pieces) + 1, dtype=np.uint32)).reshape(ids.shape)


def separation_target(labelling: Labelling, example: int, frame: int, box: Region) -> np.ndarray:
    """Return `separation` for a labelled ``box``. Unlabelled voxels count as the nearest label."""
    image = labelling.examples[example].image
    ndim = len(box.shape)
    outer = box.grown((_MARGINS[ndim],) * ndim, image.spatial_shape)
    ids, labelled = labelling.read_region(example, frame, outer, as_ids=True)
    known = Region.around(labelled)
    ids, labelled = numbered(ids[known.slices]), labelled[known.slices]
    if not ids.any():
        return np.zeros(box.shape, np.uint8)
    spacing = relative_spacing(image.voxel_size, ndim)
    if not labelled.all():
        ids = ids[*distance_transform_edt(~labelled, spacing[-ndim:], False, True)]
    return separation(ids, spacing)[box.relative_to(known.shifted(outer.start)).slices].copy()


def separation(objects: np.ndarray, spacing: tuple[float, ...]) -> np.ndarray:
    """Return uint8 heights that rise from each object's border to 255 near its centre.

    They are the distance to the border, which is flat along a long object, lowered with the
    distance from the centroid in units of the object's own ellipsoid, so that there is one peak.
    """
    inside = np.nonzero(objects)
    owners = np.unique(objects[inside], return_inverse=True)[1]
    sizes = np.bincount(owners)
    offsets = [x - (np.bincount(owners, x) / sizes)[owners] for x in inside]
    spread = np.array([[np.bincount(owners, a * b) / sizes for a in offsets] for b in offsets]).T
    inverse = np.linalg.inv((objects.ndim + 2) * (spread + np.eye(objects.ndim) / 12))
    away = sum(
        a * b * inverse[owners, i, j] for i, a in enumerate(offsets) for j, b in enumerate(offsets)
    )
    depths = distances(objects.reshape((1, *objects.shape)[-3:]), spacing, _MAX_RADIUS)
    heights = depths.reshape(objects.shape)[inside] / (1 + away)
    peaks = np.zeros(len(sizes))
    np.maximum.at(peaks, owners, heights)
    result = np.zeros(objects.shape, np.uint8)
    result[inside] = np.rint(255 * heights / peaks[owners])
    return result
