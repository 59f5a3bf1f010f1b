"""Open and read any kind of prediction that can be scored."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import xarray as xr

from sepdask.engine.output_region import OutputRegion
from sepdask.errors import InputError
from sepdask.geometry import Region
from sepdask.io.image.image import Image, RawImage, stored_of
from sepdask.io.image.opening import (
    as_image,
    find_image,
    fitting_axes,
    holds_probabilities,
    in_one_channel,
    segmentation_of,
)
from sepdask.io.image.views import with_channels
from sepdask.jobs.evaluate.metrics import reaches


@dataclass(frozen=True)
class Prediction:
    """Labels, probabilities or both. ``classes`` and the rest are None where it does not say.

    Without labels, the most probable channel's number stands for the class; one channel is the
    probability of class 1 against class 0.
    """

    labels: Image | None
    probabilities: Image | None
    classes: tuple[int, ...] | None = None
    background: int | None = None
    channel_classes: tuple[int, ...] | None = None
    is_foreground_only: bool = False  # its class 1 stands for whichever class is scored

    @classmethod
    def of_foreground(cls, probabilities: Image) -> Prediction:
        return cls(None, probabilities, (0, 1), 0, (1,), is_foreground_only=True)

    @property
    def sources(self) -> list[Image]:
        return [source for source in (self.probabilities, self.labels) if source is not None]

    def read(self, region: Region, frame: int, keep: Any) -> tuple[np.ndarray, np.ndarray]:
        """Labels (N,) and probabilities (channels, N) of the voxels that ``keep`` indexes."""
        if self.probabilities is None:
            labels = self.sources[0].read(region, frame=frame).ravel()[keep]
            return labels, np.empty((0, len(labels)), np.uint8)
        scores = self.probabilities.read(region, frame=frame).reshape(-1, region.size)[:, keep]
        if scores.dtype.kind == "f" and scores.size and not 0 <= scores.min() <= scores.max() <= 1:
            raise InputError(
                f"{self.probabilities.name} runs from {scores.min()} to {scores.max()} in region "
                f"{region}, but probabilities run from 0 to 1. Labels need an integer type."
            )
        if self.labels is not None:
            return self.labels.read(region, frame=frame).ravel()[keep], scores
        if len(scores) == 1:
            return reaches(scores[0], 0.5), scores
        return scores.argmax(axis=0).astype(np.uint16), scores

    def members(
        self, region: Region, frame: int, values: Iterable[int], threshold: float | None
    ) -> Iterator[np.ndarray]:
        """Where each class of ``values`` is predicted. The classes must have been settled."""
        labels, probabilities = self.read(region, frame, slice(None))
        if self.labels is None:
            labels = np.take(self.classes or (), labels)
        for value in values:
            if threshold is None:
                yield (labels == value).reshape(region.shape)
            else:
                yield reaches(probabilities[self.channel(value)], threshold).reshape(region.shape)

    def channel(self, value: int) -> int | None:
        """Which channel holds the probability of the class ``value``, if any does."""
        channels = self.channel_classes or ()
        return channels.index(value) if value in channels else None


def open_prediction(item: Any, truth: Image, axes: str | None, level: int | None) -> Prediction:
    """Open a prediction, with the truth's ``axes`` and ``level`` where they apply."""
    found = in_one_channel(find_image(item, None))
    stored = stored_of(found)
    if stored.provenance and "classes" in stored.provenance:
        image = found if isinstance(found, Image) else Image(found)
        shapes = (
            image.spatial_shape,
            (OutputRegion.recorded_in(image) or OutputRegion.of(image)).whole,
        )
        if level and stored.has_levels and truth.spatial_shape not in shapes:
            image = as_image(item, level=level)
        return _our_output(image)
    if level and stored.has_levels:
        found = find_image(item, level)
    if isinstance(found, RawImage):
        named = isinstance(item, xr.DataArray) and "class" in item.dims
        found = Image(found, axes=None if named else _axes_of(found, truth, axes))
    if found.n_channels == 1 and found.dtype.kind != "f":
        return Prediction(found, None, is_foreground_only=found.dtype == np.bool_)
    if found.dtype.kind != "f" and found.dtype != np.uint8:
        raise InputError(
            f"{found.name} has {found.n_channels} channels of {found.dtype}. A prediction is one "
            "channel of labels, or a channel of float or uint8 probabilities for each class."
        )
    if found.n_channels == 1:
        return Prediction.of_foreground(found)
    if isinstance(item, xr.DataArray) and "class" in item.coords:
        classes = tuple(int(value) for value in item["class"].to_numpy())
        return Prediction(None, found, classes, None, classes)
    return Prediction(None, found)


def _axes_of(stored: RawImage, truth: Image, axes: str | None) -> str | None:
    """Guess a prediction's axes: with one more than the truth, the classes come first."""
    shape = stored.pixels.shape
    if stored.axis_names is None and shape[1:] == truth.stored.pixels.shape:
        stored_axes = fitting_axes(truth.stored, axes) or truth.axes
        if len(stored_axes) == len(shape) - 1 and "c" not in stored_axes:
            return "c" + stored_axes
    return fitting_axes(stored, axes)


def _our_output(image: Image) -> Prediction:
    record: Any = image.stored.provenance
    classes, background = tuple(record["classes"]), record["background"]
    if not holds_probabilities(image.stored):
        return Prediction(image, None, classes, background)
    labels = as_image(segmentation_of(image.stored), level=image.stored.level)
    stored = tuple(record["probability_classes"])
    probabilities = with_channels(image, range(len(stored)))  # less any uncertainty
    return Prediction(labels, probabilities, classes, background, stored)
