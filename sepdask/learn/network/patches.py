"""Draws patches from a pool, around labelled voxels."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np

from sepdask.geometry import Region, Shape
from sepdask.kernels.separable.load_rows import read_box
from sepdask.learn.network.augmentation import Augmentation
from sepdask.learn.network.pool import UNLABELLED, Pool, held_out
from sepdask.models.features import Normalisation


@dataclass(frozen=True)
class Patches:
    """Patches of ``shape``, which has the images' axes even if the network is 2D.

    ``background_share`` of them lie around a background voxel, and other classes share the rest.
    """

    pool: Pool
    normalisation: Normalisation
    shape: Shape
    background_share: float
    augmentation: Augmentation | None

    def draw(self, rng: np.random.Generator, *, is_final: bool) -> list[np.ndarray]:
        """A normalised patch (C, *shape), its targets, and any separation.

        The final steps see held-out labels too, and see the images unmirrored, because optics and
        labels are never quite symmetric.
        """
        augmentation = self.augmentation
        if augmentation is None or is_final:
            drawn = self._cut(self.shape, rng, is_final=is_final)
        else:
            cut = partial(self._cut, rng=rng, is_final=False)
            drawn = augmentation.reshaped(cut, self.shape, rng)
        if augmentation is None:
            return drawn
        augmentation.vary(drawn[0], rng)
        return drawn if is_final else augmentation.mirrored(drawn, rng)

    def _cut(self, size: Shape, rng: np.random.Generator, *, is_final: bool) -> list[np.ndarray]:
        anchors, shape = self.pool.anchors, np.array(size)
        index = np.searchsorted(self._cumulative_chances, rng.random(), side="right")
        data, box, known, *_, separation = self.pool.crops[anchors.crops[index]]
        # A patch stays within the labels if they can fill it, and else within the image.
        is_filled = shape <= box.shape
        low = np.where(is_filled, box.start, 0)
        high = np.maximum(np.where(is_filled, box.stop, data.shape[1:]) - shape, 0)
        start = np.clip(anchors.positions[index] - rng.integers(shape), low, high)
        region = Region.whole(size).shifted(start.tolist())
        image = self._read(data, region)
        both = Region(
            tuple(map(max, region.start, box.start)), tuple(map(min, region.stop, box.stop))
        )
        found, targets = (
            known[both.relative_to(box).slices],
            np.full(size, UNLABELLED, np.int8),
        )
        hidden = held_out(found) if is_final else UNLABELLED
        np.maximum(found, hidden, out=targets[both.relative_to(region).slices])
        drawn = [image, targets]
        if separation is not None:
            drawn.append(np.zeros(size, np.uint8))
            drawn[2][both.relative_to(region).slices] = separation[both.relative_to(box).slices]
        return drawn

    def anywhere(self, rng: np.random.Generator) -> np.ndarray:
        """A normalised patch from any place in the pool, labelled or not."""
        sizes = np.array([crop.weight * crop.data.size for crop in self.pool.crops])
        data = self.pool.crops[rng.choice(len(sizes), p=sizes / sizes.sum())].data
        # Reflected past the crop's edges, so that every voxel is as likely.
        start = rng.integers(data.shape[1:]) - np.floor_divide(self.shape, 2)
        return self._read(data, Region.whole(self.shape).shifted(start.tolist()))

    def _read(self, data: np.ndarray, region: Region) -> np.ndarray:
        image = np.empty((len(data), *region.shape), np.float32)
        read_box(data, region, self.normalisation.scaling, image)
        return image

    @cached_property
    def _cumulative_chances(self) -> np.ndarray:
        """Of the anchors. Unusual background is drawn more often, as it is what misleads."""
        anchors, how = self.pool.anchors, self.normalisation
        chances, is_background = anchors.weights.copy(), anchors.classes == 0
        deviations = np.abs((anchors.values[is_background] - how.offset) * how.scale)
        deviations = np.minimum(deviations, 3).sum(axis=1)
        chances[is_background] *= 1 + deviations / (deviations.mean() or 1)
        totals = np.bincount(anchors.classes, chances)
        shares = np.full(len(totals), (1 - self.background_share) / (len(totals) - 1))
        shares[0] = self.background_share
        cumulative = np.cumsum(chances * (shares / totals)[anchors.classes])
        return cumulative / cumulative[-1]
