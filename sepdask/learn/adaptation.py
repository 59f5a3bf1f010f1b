"""Adapts a model to a stored image, from a seeded sample of it."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any

from sepdask.errors import InputError
from sepdask.io.image.image import Image
from sepdask.io.image.sampling import sample_boxes
from sepdask.io.image.views import channel_indices
from sepdask.models.intensity.adaptation import Adaptation, Boxes, adapt
from sepdask.models.intensity.profiles import BOX_SHAPE, MAX_TRIES, N_BOXES
from sepdask.models.model import Model


def intensity_boxes(image: Image, mask: Image | None, channels: Sequence[int]) -> Boxes:
    """The boxes from which an image's intensities are measured."""
    ndim = len(image.spatial_shape)
    boxes = sample_boxes(image, BOX_SHAPE[ndim], mask=mask, channels=channels, tries=MAX_TRIES)
    # Copies, as a view would keep all that was decoded with it.
    return [(box.data.copy(), box.valid) for box in itertools.islice(boxes, N_BOXES[ndim])]


def input_channels(model: Model, image: Image, channel: Any) -> tuple[int, ...]:
    """The image's channel for each one that the model reads. An unfit image is refused."""
    model.expected.check_axes(image.spatial_axes, image.name)
    if channel is None:
        model.expected.check_channels(image.n_channels, image.channel_names, image.name)
        return model.channels
    chosen = channel_indices(image, channel)
    if len(chosen) != len(model.channels):
        raise InputError(
            f"channel names {len(chosen)} of the image's channels, but the model reads "
            f"{model.expected.describe_channels()}. Give one for each, in that order."
        )
    return chosen


@dataclass(frozen=True)
class ImageAdapter:
    """``channels`` are the image's for each of the model's, if the user has chosen them."""

    model: Model
    image: Image
    mask: Image | None = None
    channels: Sequence[int] | None = None
    renormalise: bool | None = None

    @cached_property
    def adaptation(self) -> Adaptation:
        """Sample the image, and decide. One that cannot be matched is refused."""
        model, image, renormalise = self.model, self.image, self.renormalise
        boxes = intensity_boxes(image, self.mask, self.channels or model.channels)
        others = cache(self._other_channels)
        return adapt(model, boxes, renormalise=renormalise, name=image.name, other_channels=others)

    def _other_channels(self) -> dict[int, Boxes]:
        unread = (
            set() if self.channels else {*range(self.image.n_channels)} - {*self.model.channels}
        )
        return {c: intensity_boxes(self.image, self.mask, [c]) for c in sorted(unread)}
