"""How a worker reads one block's labels, and filters the image around them."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial

import numpy as np

from sepdask.geometry import Region, Shape
from sepdask.io.image.image import read_mask
from sepdask.kernels.padding import Padding, read_and_find, read_filled
from sepdask.learn.sampling.labels import LabelBlock, Labelling
from sepdask.models.features import Features, NotFiniteError
from sepdask.models.model import Classifier

_SURROUNDINGS = {2: 256, 3: 64}  # voxels around the labels that stand for the image


@dataclass(frozen=True)
class BlockReader:
    """What a worker needs in order to read a block's classes and its image."""

    labelling: Labelling
    channels: tuple[int, ...]
    classes: tuple[int, ...]

    def targets(self, place: LabelBlock) -> np.ndarray:
        """Each voxel's index among the classes, or -1."""
        values, counts = self.labelling.read(place)
        targets = np.full(values.shape, -1, np.int8)
        for index, value in enumerate(self.classes):
            if value <= values.max():
                targets[(values == value) & counts] = index
        example = self.labelling.examples[place.example]
        if example.fill is not None:
            shape, region = example.image.spatial_shape, self.labelling.region(place)
            if (padding := read_and_find(self._reader(place), region, shape)[1]) is not None:
                targets[padding] = -1
        return targets

    @contextmanager
    def around(
        self, place: LabelBlock, box: Region, halo: Shape
    ) -> Iterator[tuple[np.ndarray, Region]]:
        """The image in a ``box`` of the block and its ``halo``, and where the box lies in that."""
        example = self.labelling.examples[place.example]
        image, padding = (
            example.image,
            None if example.fill is None else Padding(halo, example.fill),
        )
        inner = box.shifted(self.labelling.region(place).start)
        outer = inner.grown(halo, image.spatial_shape)
        data, _ = read_filled(padding, self._reader(place), outer, image.spatial_shape)
        try:
            yield data, inner.relative_to(outer)
        except NotFiniteError as error:
            frame = place.frame if image.n_frames > 1 else None
            raise error.within(image.name, outer.start, frame) from None

    def _reader(self, place: LabelBlock) -> Callable[[Region], np.ndarray]:
        image = self.labelling.examples[place.example].image
        return partial(image.read, channels=self.channels, frame=place.frame)

    def surroundings(self, place: LabelBlock, targets: np.ndarray) -> tuple[Region, np.ndarray]:
        """A generous box in the block around its labels, and where the mask keeps that."""
        margin, block = _SURROUNDINGS[targets.ndim], self.labelling.region(place)
        box = Region.around(targets >= 0).grown((margin,) * targets.ndim, block.shape)
        mask = self.labelling.examples[place.example].mask
        return box, read_mask(mask, box.shifted(block.start), place.frame)


@dataclass(frozen=True)
class FeatureReader(BlockReader):
    """A `BlockReader` that also filters. ``judge`` is an earlier fit, for finding hard voxels."""

    features: Features
    judge: Classifier | None

    @contextmanager
    def _around(
        self, place: LabelBlock, wanted: np.ndarray
    ) -> Iterator[tuple[Region, tuple[np.ndarray, Region, np.ndarray]]]:
        """The box around ``wanted`` in the block; and the data, region and keep to filter it."""
        box = Region.around(wanted)
        with self.around(place, box, self.features.halo) as (data, region):
            yield box, (data, region, wanted[box.slices])

    def responses(self, place: LabelBlock, wanted: np.ndarray) -> np.ndarray:
        if not wanted.any():
            return np.empty((0, len(self.features)), np.float32)
        with self._around(place, wanted) as (_, arguments):
            return self.features.at(*arguments)

    def errors(self, place: LabelBlock, targets: np.ndarray) -> np.ndarray:
        """The probability that the judge gives to classes other than each voxel's own."""
        errors = np.zeros(targets.shape, np.float32)
        if self.judge is None:
            return errors
        with self._around(place, targets >= 0) as (box, arguments):
            for tile, scores in self.judge.sweep(self.features, *arguments):
                part = tile.shifted(box.start).slices
                own = targets[part]
                if len(scores) == 1:
                    errors[part] = np.abs(own - scores[0])
                else:
                    rows = np.argsort(np.argsort(self.classes))[own]
                    errors[part] = 1 - np.take_along_axis(scores, rows[None], axis=0)[0]
        return errors
