"""Adapts a model to a stored image, from a seeded sample of it."""

import itertools
from collections.abc import Sequence

from sepdask.io.image.image import Image
from sepdask.io.image.sampling import sample_boxes
from sepdask.models.intensity.adaptation import Adaptation, Boxes, adapt
from sepdask.models.intensity.profiles import BOX_SHAPE, MAX_TRIES, N_BOXES
from sepdask.models.model import Model


def intensity_boxes(image: Image, mask: Image | None, channels: Sequence[int]) -> Boxes:
    """The boxes from which an image's intensities are measured."""
    ndim = len(image.spatial_shape)
    boxes = sample_boxes(image, BOX_SHAPE[ndim], mask=mask, channels=channels, tries=MAX_TRIES)
    # Copies, as a view would keep all that was decoded with it.
    return [(box.data.copy(), box.valid) for box in itertools.islice(boxes, N_BOXES[ndim])]


def adapt_to_image(
    model: Model,
    image: Image,
    mask: Image | None,
    channels: Sequence[int] | None,
    renormalise: bool | None,
) -> Adaptation:
    """``channels`` are the image's for each of the model's, if the user has chosen them."""

    def others() -> dict[int, Boxes]:
        unread = () if channels else set(range(image.n_channels)) - set(model.channels)
        return {c: intensity_boxes(image, mask, [c]) for c in sorted(unread)}

    model.check_spacing(image.voxel_size, image.name, renormalise)
    boxes = intensity_boxes(image, mask, channels or model.channels)
    return adapt(model, boxes, renormalise=renormalise, name=image.name, other_channels=others)
