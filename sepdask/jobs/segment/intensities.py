"""A sample of an image's intensities, against those that a model was trained on."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from sepdask.engine.estimates import Estimates
from sepdask.errors import InputError
from sepdask.geometry import Grid, Region
from sepdask.io.image.image import Image, read_mask
from sepdask.models.model import INTENSITY_QUANTILES, Model

_BOX = {2: (128, 128), 3: (4, 64, 64)}
# Boxes with something in them that are wanted, and boxes that are tried.
_FOR_A_CHECK, _FOR_AN_ESTIMATE = (16, 32), (128, 2048)
_MAX_DECODED_FOR_A_CHECK = 2**26  # voxels
_MIN_VALUES, _MIN_LEVELS = 100, 16
# A lowest or highest value with this share of a sample is padding, or clipped background.
_FILL_SHARE = 0.05


@dataclass(frozen=True)
class Sample:
    """One channel's finite ``values`` inside the mask, and the steps between neighbours."""

    values: np.ndarray
    steps: np.ndarray

    @property
    def without_fill(self) -> np.ndarray:
        values = self.values
        for end in (values.min(), values.max()) if values.size else ():
            if np.count_nonzero(self.values == end) > _FILL_SHARE * self.values.size:
                values = values[values != end]
        return values


def _boxes(image: Image, count: int) -> Iterator[tuple[Region, int]]:
    """In an order that depends only on the image's shape."""
    grid = Grid(image.spatial_shape, _BOX[len(image.spatial_shape)])
    total = image.n_frames * len(grid)
    for number in np.random.default_rng(0).choice(total, min(total, count), replace=False):
        frame, cell = divmod(int(number), len(grid))
        yield grid[cell], frame


def _sample(
    image: Image, mask: Image | None, channels: Sequence[int], wanted: int, tried: int
) -> list[Sample]:
    """Constant boxes are left out, so the empty part of an image has no say."""
    values: list[list[np.ndarray]] = [[np.empty(0)] for _ in channels]
    steps: list[list[np.ndarray]] = [[np.empty(0)] for _ in channels]
    for box, frame in _boxes(image, tried):
        inside = read_mask(mask, box, frame)
        if not inside.any():
            continue
        for i, raw in enumerate(image.read(box, channels=channels, frame=frame)):
            # The model reads float32, and larger values would overflow when squared.
            valid = inside & (np.abs(raw, dtype=float) <= np.finfo(np.float32).max)
            if valid.any() and (found := raw[valid].astype(float)).min() < found.max():
                values[i].append(found)
                step = np.diff(np.where(valid, raw.astype(float), np.nan))
                steps[i].append(step[np.isfinite(step) & (step != 0)])
        if min(map(len, values)) > wanted:
            break
    pairs = zip(values, steps, strict=True)
    return [Sample(np.concatenate(v), np.concatenate(s)) for v, s in pairs]


def _quick_sample(image: Image, mask: Image | None, channels: Sequence[int]) -> list[Sample]:
    box = _BOX[len(image.spatial_shape)]
    decoded = math.prod(image.sizes.values())
    each = max(
        math.prod(image.stored.pixels.chunks), math.prod(map(max, box, image.spatial_chunks))
    )
    wanted, tried = _FOR_A_CHECK
    tried = min(tried, _MAX_DECODED_FOR_A_CHECK // min(each, decoded))
    return _sample(image, mask, channels, wanted, tried)


def intensity_doubts(
    model: Model, image: Image, mask: Image | None, channels: Sequence[int]
) -> Iterator[str]:
    """A sentence for each channel that is clearly on another scale than in training."""
    try:
        samples = _quick_sample(image, mask, channels)
    except (InputError, OSError):  # the job itself goes on past a damaged chunk, and names it
        return
    for index, (channel, sample) in enumerate(zip(channels, samples, strict=True)):
        floor, low, high = _trained_range(model, index)
        if _is_off_scale(sample, floor, low, high):
            least, most = np.quantile(sample.values, [0.001, 0.999])
            yield (
                f"In a sample of channel {channel} of {image.name}, intensities run from "
                f"{least:.4g} to {most:.4g}, but the model was trained on about {low:.4g} to "
                f"{high:.4g}."
            )


def _trained_range(model: Model, index: int) -> tuple[float, float, float]:
    """What hardly any training voxel was below; then their range.

    The normalisation counts every class equally, so it sees objects too rare for a quantile.
    """
    normalisation = model.features.normalisation
    mean, spread = float(normalisation.offset[index]), 1 / float(normalisation.scale[index])
    if model.intensities is None:
        return mean - 3 * spread, mean - 2 * spread, mean + 2 * spread
    quantiles = model.intensities[index]
    low = min(quantiles[0], mean)
    return low, low, max(quantiles[-1], mean + 2 * spread)


def _is_off_scale(sample: Sample, floor: float, low: float, high: float) -> bool:
    values, span = sample.without_fill, high - low
    if values.size < _MIN_VALUES:
        return False
    least, median, upper, most = np.quantile(values, [0.001, 0.5, 0.99, 0.999])
    if median > high + span / 2 or upper > high + 4 * span or median < low - span:
        return True
    # An empty field is dim too, so dimness counts only in a picture of something: one in
    # which white noise, whose steps have twice its variance, explains less than half.
    is_picture = sample.steps.size > 0 and np.square(sample.steps).mean() < values.var()
    if not is_picture or np.unique(values).size < _MIN_LEVELS:
        return False
    width = most - least
    return bool(most < floor or width < span / 100 or (median < floor and width < span / 5))


def estimate_normalisation(
    model: Model, image: Image, mask: Image | None, channels: Sequence[int]
) -> Estimates:
    """For each channel, the offset and scale under which it looks as the training images did.

    Two quantiles are matched: one in the background, and the extreme on the objects' side.
    """
    assert model.intensities is not None
    estimates = stored_normalisation(model)
    samples = _sample(image, mask, channels, *_FOR_AN_ESTIMATE)
    for channel, sample, row, found in zip(
        channels, samples, model.intensities, estimates, strict=True
    ):
        trained = dict(zip(INTENSITY_QUANTILES, row, strict=True))
        is_bright = trained[0.999] - trained[0.5] >= trained[0.5] - trained[0.001]
        anchors = (0.25, 0.999) if is_bright else (0.001, 0.75)
        had_fill = trained[0.001] == trained[0.05] or trained[0.95] == trained[0.999]
        values = sample.values if had_fill else sample.without_fill
        a, b = np.quantile(values, anchors) if values.size >= _MIN_VALUES else (0, 0)
        low, high = (trained[anchor] for anchor in anchors)
        if not (a < b and low < high):
            what = f"channel {channel} of {image.name}" if low < high else "the training images"
            raise InputError(
                f"Nearly all of a sample of {what} has one value, so intensities cannot be "
                "matched. Give a mask around the specimen, or leave renormalise out."
            )
        gain = (b - a) / (high - low)
        found["offset"] = float(a + gain * (found["offset"] - low))
        found["scale"] = float(found["scale"] / gain)
    return estimates


def stored_normalisation(model: Model) -> Estimates:
    normalisation = model.features.normalisation
    pairs = zip(normalisation.offset.tolist(), normalisation.scale.tolist(), strict=True)
    return [{"offset": offset, "scale": scale} for offset, scale in pairs]
