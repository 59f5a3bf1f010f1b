"""A small picture of an output."""

import math
from contextlib import suppress

import numpy as np
from skimage.measure import block_reduce

from sepdask.display import png_uri
from sepdask.errors import InputError
from sepdask.geometry import Region
from sepdask.io.image.opening import as_image

_SIDE = 128
_LABELS = ("objects", "tubes", "threshold", "tissue")


def thumbnail_of(output: str) -> str:
    """The maximum along z of the coarsest level's first channel, as the address of a PNG."""
    image = as_image(output)
    with suppress(InputError):  # past the last level
        for level in range(1, 64):
            image = as_image(output, level=level)
    values = image.read(Region.whole(image.spatial_shape), channels=[0])[0]
    plane = np.nan_to_num(values.reshape(-1, *values.shape[-2:]).max(axis=0).astype(np.float32))
    if (image.stored.provenance or {}).get("job", {}).get("kind") in _LABELS:
        plane = np.sign(plane)
    plane = block_reduce(plane, math.ceil(max(plane.shape) / _SIDE), np.mean)
    low, high = plane.min(), np.percentile(plane, 99.8)
    high = high if high > low else plane.max()
    return png_uri(np.dstack([(plane - low) / ((high - low) or 1)] * 3))
