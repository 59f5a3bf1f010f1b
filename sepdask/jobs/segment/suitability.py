"""Whether an image is like those that a model was trained on."""

import warnings
from collections.abc import Sequence
from typing import Any

from sepdask.errors import InputError, SepdaskWarning
from sepdask.io.image.image import Image
from sepdask.io.image.views import channel_indices
from sepdask.jobs.segment.intensities import intensity_doubts
from sepdask.models.model import Model

# Below the factor of 2 between pyramid levels, and above what differs between like objectives.
_MAX_SPACING_RATIO = 1.4


def feeding_channels(model: Model, image: Image, channel: Any) -> tuple[int, ...]:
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


def warn_of_spacing(model: Model, image: Image) -> None:
    if model.voxel_size is None or image.voxel_size is None:
        return
    found = [abs(step) for step in image.voxel_size[-len(model.axes) :]]
    pairs = zip(found, model.voxel_size, strict=True)
    if all(max(pair) <= _MAX_SPACING_RATIO * min(pair) for pair in pairs):
        return
    _warn(
        f"{image.name} has voxels of {_size(found)}, but the model was trained on "
        f"{_size(model.voxel_size)}, so objects have another size to its filters. Use the pyramid "
        "level that matches (--level), or train at this spacing. If the file's spacing is wrong, "
        "give the right one (--voxel-size, voxel_size=)."
    )


def warn_of_intensities(
    model: Model, image: Image, mask: Image | None, channels: Sequence[int]
) -> None:
    if not (doubts := list(intensity_doubts(model, image, mask, channels))):
        return
    remedy = "add --renormalise (renormalise=True)"
    if model.intensities is None:
        remedy = f"train the model again, so that it records its intensities, and {remedy}"
    _warn(
        f"{' '.join(doubts)} The result is likely to be wrong. If only the gain, offset or bit "
        f"depth differs, {remedy}. Otherwise check the channel, or train on images like this one."
    )


def _size(steps: Sequence[float]) -> str:
    return " x ".join(f"{step:.4g}" for step in steps)


def _warn(message: str) -> None:
    warnings.warn(message, SepdaskWarning, stacklevel=4)
