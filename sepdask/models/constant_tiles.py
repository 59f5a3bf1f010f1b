"""Classification that spends nothing on tiles that are constant with their halo.

Every voxel gets the same operations, and a constant stays so when it is reflected at the image's
edge. So such a tile's voxels all have the result of one sample of its value.
"""

import numpy as np

from sepdask.geometry import Region, Shape
from sepdask.kernels.constant import is_constant
from sepdask.kernels.separable.program import tiles_of
from sepdask.models.features import NotFiniteError
from sepdask.models.model import Model

# More than one voxel, as scikit-learn's BLAS rounds a single row otherwise than many.
_SAMPLE = (1, 4, 16)


def classify_varying(
    model: Model,
    data: np.ndarray,
    region: Region,
    probabilities: str,
    keep: np.ndarray | None,
    threshold: float | None = None,
    origin: Shape | None = None,
) -> list[np.ndarray]:
    """As `Model.classify`: any probabilities, labels and any separation, as (C, *region.shape).

    Do not write to them.
    """

    def classify(
        data: np.ndarray, region: Region, keep: np.ndarray | None, origin: Shape | None
    ) -> list[np.ndarray]:
        heights = np.zeros(region.shape, np.uint8) if model.has_separation else None
        scores, labels = model.classify(
            data,
            region,
            probabilities=probabilities,
            keep=keep,
            threshold=threshold,
            origin=origin,
            separation=heights,
        )
        results = [labels[None]] if scores is None else [scores, labels[None]]
        return results if heights is None else [*results, heights[None]]

    known: dict[bytes, list[np.ndarray]] = {}

    def answer(tile: Region) -> list[np.ndarray] | None:
        """The results of one voxel, if they are those of the whole ``tile``."""
        context = data[:, *tile.shifted(region.start).grown(model.halo, data.shape[1:]).slices]
        if not all(map(is_constant, context)):
            return None
        first = (slice(None), *[slice(1)] * len(tile.shape))
        if (value := context[first].tobytes()) not in known:
            sample = np.tile(context[first], _SAMPLE[-len(tile.shape) :])
            try:
                results = classify(sample, Region.whole(sample.shape[1:]), None, None)
            except NotFiniteError:  # the long way finds its place, or that the mask excuses it
                return None
            known[value] = [result[first] for result in results]
        return known[value]

    if keep is None and (whole := answer(Region.whole(region.shape))):
        return [np.broadcast_to(one, (len(one), *region.shape)) for one in whole]
    tiles = (tile for tile in tiles_of(region.shape) if keep is None or keep[tile.slices].any())
    constant = [(tile, found) for tile in tiles if (found := answer(tile))]
    if not constant:
        return classify(data, region, keep, origin)
    varying = np.ones(region.shape, bool) if keep is None else keep.copy()
    for tile, _ in constant:
        varying[tile.slices] = False
    results = classify(data, region, varying, origin)
    for tile, found in constant:
        where = True if keep is None else keep[tile.slices]
        for result, one in zip(results, found, strict=True):
            np.copyto(result[:, *tile.slices], one, where=where)
    return results
