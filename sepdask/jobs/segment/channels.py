"""Which of an image's channels a model reads."""

from typing import Any

from sepdask.errors import InputError
from sepdask.io.image.image import Image
from sepdask.io.image.views import channel_indices
from sepdask.models.model import Model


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
