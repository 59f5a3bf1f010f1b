"""What a worker measures in one labelled block, before any filter is applied."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from sepdask.geometry import Region
from sepdask.kernels.padding import find_padding, zeros_are_padding
from sepdask.learn.sampling.labels import LabelBlock
from sepdask.learn.sampling.readers import BlockReader

_AROUND_ZEROS = 16  # voxels beside the labels that show whether zeros are padding


class ZeroRuns(NamedTuple):
    """A block's runs of zeros: their labelled voxels by class, and whether they look like padding.

    The block has ``n_others`` other voxels, whose ``mean`` is given by channel.
    """

    counts: np.ndarray
    are_padding: bool
    n_others: int
    mean: np.ndarray


def block_zero_runs(place: LabelBlock, reader: BlockReader) -> ZeroRuns | None:
    """Measure the runs of zeros around a block's labels, or return None if there are none."""
    targets = reader.targets(place)
    box = Region.around(targets >= 0).grown((_AROUND_ZEROS,) * targets.ndim, targets.shape)
    with reader.around(place, box, (0,) * targets.ndim) as (data, _):
        runs = find_padding(data)
    if runs is None:
        return None
    counts = np.bincount(targets[box.slices][runs] + 1, None, len(reader.classes) + 1)
    others = data[:, ~runs & np.isfinite(data).all(axis=0)]
    mean = others.sum(axis=1, dtype=float) / max(others.shape[1], 1)
    return ZeroRuns(counts[1:], zeros_are_padding([data]), others.shape[1], mean)


def block_moments(place: LabelBlock, reader: BlockReader) -> np.ndarray:
    """Return the count, sum and sum of squares of finite values: (3, classes, channels)."""
    targets = reader.targets(place)
    box = Region.around(targets >= 0)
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
    """Count the labelled voxels, those around them, and two kinds of object edge.

    Edges are counted within slices: those that meet another class, and those that meet nothing.
    """
    targets = reader.targets(place)
    box, inside = reader.surroundings(place, targets)
    met = unmet = 0
    for plane in (targets[box.slices], targets[box.slices].swapaxes(-1, -2)):
        low, high = (pick(plane[..., 1:], plane[..., :-1]) for pick in (np.minimum, np.maximum))
        met += int(((low >= 0) & (low < high)).sum())
        unmet += int(((low < 0) & (high > 0)).sum())
    return int((targets >= 0).sum()), int(inside.sum()), met, unmet
