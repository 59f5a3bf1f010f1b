"""Open the label images of an OME-Zarr image, and describe their copies."""

import warnings
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from itertools import count
from typing import Any

import zarr

from sepdask.errors import InputError, SepdaskWarning, UnreadableError
from sepdask.io.image.coarse_masks import stretched, with_values
from sepdask.io.image.image import Image
from sepdask.io.image.opening import holds_probabilities
from sepdask.io.readers.zarr.images import read_zarr_node
from sepdask.io.readers.zarr.label_images import label_groups
from sepdask.kernels.downsample import Rule, first_object, objects_first

_CLASS_KEYS = ("classes", "background", "class_names", "threshold")


def open_label_images(image: Image) -> dict[str, Image]:
    """The label images of ``image``, by name, each with its shape."""
    found = {}
    for name, group in label_groups(image.stored).items():
        try:
            found[name] = _aligned(group, image)
        except UnreadableError:
            raise
        except InputError as error:
            message = f"The label image {name!r} of {image.name} was not copied. {error}"
            warnings.warn(message, SepdaskWarning, stacklevel=2)
    return found


def _aligned(group: zarr.Group, image: Image) -> Image:
    """The level that has the image's shape; or else the finest smaller one, stretched to it."""
    levels = []
    for level in count():
        try:
            levels.append(Image(read_zarr_node(group, level)))
        except InputError as error:
            if isinstance(error, UnreadableError) or not levels:
                raise
            break
        if levels[-1].spatial_shape == image.spatial_shape or not levels[-1].stored.has_levels:
            break
    if levels[0].n_frames == image.n_frames:
        if levels[-1].spatial_shape == image.spatial_shape:
            return levels[-1]
        for labels in levels if levels[0].n_channels == 1 else ():
            with suppress(InputError):
                return with_values(stretched(labels, image))
    raise InputError(
        f"It is {levels[0].sizes}, which does not fit the image's {image.sizes}. Convert it by "
        "itself, by adding labels/NAME to the path."
    )


def legends(image: Image, channels: Sequence[int], names: Sequence[str]) -> dict[str, Any]:
    """Return what the values of one of our outputs mean, for each group of its copy, by path."""
    own = image.stored.provenance or {}
    if own.get("is_probability") and list(channels) == list(range(image.n_channels)):
        return {"": {"is_probability": True}}
    if "classes" not in own:
        return {}
    legend = {key: own[key] for key in _CLASS_KEYS if key in own}
    if own.get("separation") or own.get("lost_separation"):
        legend["lost_separation"] = True
    alone = legend | {"probabilities": "none", "probability_classes": []}
    if not holds_probabilities(image.stored):
        return {} if names else {"": alone}
    n_classes = len(own["probability_classes"])
    # Every group inherits the root's legend, so it must be true of all channels and label images.
    if list(names) != ["segmentation"] or list(channels[:n_classes]) != list(range(n_classes)):
        return {"": {"from_probabilities": True}, "labels/segmentation": alone}
    legend |= {key: own[key] for key in ("probabilities", "probability_classes")}
    return {"": legend | ({"uncertainty": True} if len(channels) > n_classes else {})}


def downsampling_rule(labels: Image) -> Rule:
    """Return the pyramid's rule for labels: it invents none, and prefers objects."""
    own = labels.stored.provenance or {}
    if not own.get("background"):
        return first_object
    return partial(objects_first, background=own["background"], zero_is_object=0 in own["classes"])
