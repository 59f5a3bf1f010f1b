"""What a worker measures in one labelled block, before any filter is applied."""

from __future__ import annotations

import numpy as np

from sepdask.learn.sampling.labels import LabelBlock
from sepdask.learn.sampling.readers import BlockReader, bounding_box


def block_moments(place: LabelBlock, reader: BlockReader) -> np.ndarray:
    """(3, classes, channels): the count, sum and sum of squares of finite values."""
    targets = reader.targets(place)
    box = bounding_box(targets >= 0)
    image = reader.labelling.examples[place.example].image
    region = box.shifted(reader.labelling.region(place).start)
    data = image.read(region, channels=reader.channels, frame=place.frame)
    moments = np.zeros((3, len(reader.classes), len(data)))
    for index, channel in np.ndindex(moments.shape[1:]):
        values = data[channel][targets[box.slices] == index].astype(np.float64)
        values = values[np.abs(values) <= np.finfo(np.float32).max]
        moments[:, index, channel] = len(values), values.sum(), np.square(values).sum()
    return moments


def block_coverage(place: LabelBlock, reader: BlockReader) -> tuple[int, int, int, int]:
    """The voxels that are labelled, and that surround those; and within slices, the objects'
    edges that meet another class, and that meet nothing."""
    targets = reader.targets(place)
    box, inside = reader.surroundings(place, targets)
    met = unmet = 0
    for plane in (targets[box.slices], targets[box.slices].swapaxes(-1, -2)):
        low, high = (pick(plane[..., 1:], plane[..., :-1]) for pick in (np.minimum, np.maximum))
        met += int(((low >= 0) & (low < high)).sum())
        unmet += int(((low < 0) & (high > 0)).sum())
    return int((targets >= 0).sum()), int(inside.sum()), met, unmet


def some_values(place: LabelBlock, reader: BlockReader, chance: float) -> np.ndarray:
    """(channels, n): random finite voxels around the labels."""
    box, chosen = reader.surroundings(place, reader.targets(place))
    region = box.shifted(reader.labelling.region(place).start)
    image = reader.labelling.examples[place.example].image
    data = image.read(region, channels=reader.channels, frame=place.frame)
    chosen &= np.random.default_rng(place.number).random(box.shape, np.float32) < chance
    values = data[:, chosen].astype(np.float64)
    return values[:, np.isfinite(values).all(axis=0)]
