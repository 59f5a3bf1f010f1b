"""Turn whatever the user gives as an image into an Image."""

from __future__ import annotations

import math
import operator
import os
from collections.abc import Callable, Sequence
from contextlib import suppress
from itertools import count
from typing import TYPE_CHECKING, Any

import numpy as np
import zarr

from sepdask.errors import InputError, whole_number
from sepdask.io.image.coarse_masks import stretched
from sepdask.io.image.image import Image, RawImage, stored_of
from sepdask.io.image.lazy import to_xarray, unmodified_source
from sepdask.io.image.sampling import is_empty_mask
from sepdask.io.readers.arrays import read_array, read_xarray
from sepdask.io.readers.channels import labels_of, stack_channels
from sepdask.io.readers.locations import read_location
from sepdask.io.readers.pictures import PictureReader, PictureSlice, read_picture
from sepdask.io.readers.slices import SliceReader, read_slices
from sepdask.io.readers.zarr.images import read_zarr_node
from sepdask.overlap import is_dask, is_xarray
from sepdask.storage.access import store_of

if TYPE_CHECKING:
    import xarray as xr

SEGMENTATION = "/labels/segmentation"


def open_image(
    source: Any,
    *,
    axes: str | None = None,
    level: int | None = None,
    voxel_size: Sequence[float] | None = None,
) -> xr.DataArray:
    """Open an image without reading its pixels.

    Parameters
    ----------
    source
        Path or URL of an image file or folder, or a pattern of slices; or a NumPy, dask, xarray
        or zarr array. A list of those, or a path such as ``"scan/{dapi,gfp}.tif"``, gives the
        channels of one image.
    axes
        One letter from ``tczyx`` for each stored axis. Overrides what the file declares.
    level
        Level of an image that has a pyramid. The default is 0, the finest.
    voxel_size
        Micrometres along each spatial axis of that level. Supplies or overrides the spacing.

    Returns
    -------
    A dask-backed array with dimensions in the order t, c, z, y, x, and physical coordinates
    where the file declares a spacing.
    """
    if isinstance(source, list | tuple) and source:
        parts = [as_image(part, axes=axes, level=level, voxel_size=voxel_size) for part in source]
        stack = stack_channels("the channels", parts, labels_of([part.name for part in parts]))
        return to_xarray(Image(stack))
    return to_xarray(as_image(source, axes=axes, level=level, voxel_size=voxel_size))


def as_image(
    item: Any,
    *,
    axes: str | None = None,
    level: int | None = None,
    voxel_size: Sequence[float] | None = None,
) -> Image:
    """Open ``item``, which is an Image, a path, a URL or an array."""
    found = find_image(item, level)
    stored = stored_of(found)
    if level and not stored.has_levels:
        raise InputError(f"level is {level}, but {stored.name} has no pyramid to choose from.")
    if not isinstance(found, Image):
        found = Image(stored, axes=axes)
    elif level or axes not in (None, found.axes):
        raise InputError(f"{found.name} is already open: give axes and level to open_image.")
    return found if voxel_size is None else found.with_voxel_size(voxel_size)


def as_sources(items: Any, *, axes: str | None = None, level: int | None = None) -> list[Image]:
    """Open one image, or each of a list."""
    listed = items if isinstance(items, list | tuple) else [items]
    if not listed:
        raise InputError("The list of images is empty. Give at least one.")
    return [as_image(item, axes=axes, level=level) for item in listed]


def open_aligned(
    item: Any, image: Image, role: str, *, axes: str | None = None, level: int | None = None
) -> Image:
    """Open the labels or mask (``role``) of ``image``: one channel, of the same spatial shape.

    ``axes`` and ``level`` are those given for the image, and are used as far as they apply.
    Only a mask may have a single frame that stands for all, or be coarser. Of a mask's pyramid,
    the finest level that is no larger than the image is used: down to the image's own level, or
    to one of exactly its shape. A mask may also be a drawing.
    """
    from sepdask.io.labels.drawings import is_drawing, open_drawn_mask  # which imports this

    if role == "mask" and is_drawing(item):
        item = open_drawn_mask(item, image)

    def at(level: int | None) -> Image:
        found = find_labels(item, level)
        if isinstance(found, Image):
            return found
        return Image(found, axes=fitting_axes(found, axes) or _order_like(image, found, role))

    found = _finest_within(image, at) if role == "mask" else at(level)
    if found.spatial_shape != image.spatial_shape and role != "mask":
        raise InputError(
            f"The shape of the {role} ({found.name}) is {found.spatial_shape}, but that of "
            f"{image.name} is {image.spatial_shape}. They must be the same."
        )
    if found.n_channels != 1:
        raise InputError(
            f"The {role} ({found.name}) must have one channel, not {found.n_channels}. "
            "Save it as a greyscale or palette image; if those are slices, use axes= or --axes."
        )
    if found.n_frames != image.n_frames and (role != "mask" or found.n_frames != 1):
        raise InputError(
            f"The {role} ({found.name}) has {found.n_frames} frames, but {image.name} has "
            f"{image.n_frames}. Give as many frames{', or one for all' if role == 'mask' else ''}."
        )
    aligned = found if found.spatial_shape == image.spatial_shape else stretched(found, image)
    if role == "mask" and is_empty_mask(found):
        raise InputError(
            f"The mask ({found.name}) is 0 everywhere, so nothing of {image.name} would be used. "
            "Give a mask that is not 0 where the specimen is, or leave it out."
        )
    return aligned


def _finest_within(image: Image, at: Callable[[int | None], Image]) -> Image:
    found = candidate = at(None)
    with suppress(InputError):  # it has no more levels, and is refused for its shape
        for level in count(1):
            is_larger = any(map(operator.gt, candidate.spatial_shape, image.spatial_shape))
            if not is_larger or (candidate := at(level)).stored.level != level:
                break
            if level <= image.stored.level or candidate.spatial_shape == image.spatial_shape:
                found = candidate
    return found


def find_image(item: Any, level: int | None) -> Image | RawImage:
    """Open ``item`` without deciding what its axes mean. An open Image is returned as it is."""
    if level is not None:
        level = whole_number("level", level, minimum=0)
    if isinstance(item, Image):
        return item
    if is_xarray(item):
        return unmodified_source(item) or read_xarray(item)
    if isinstance(item, np.ndarray) or is_dask(item):
        return read_array(item)
    if isinstance(item, zarr.Array | zarr.Group):
        return read_zarr_node(item, level)
    if isinstance(item, str | os.PathLike):
        return read_location(os.fspath(item), level)
    raise InputError(
        f"A value of type {type(item).__name__} is not an image. "
        "Give a path, a URL, or a NumPy, dask, xarray or zarr array."
    )


def find_labels(item: Any, level: int | None) -> Image | RawImage:
    """As `find_image`, but an output of `segment` gives its labels, not its probabilities."""
    found = in_one_channel(find_image(item, level))
    stored = stored_of(found)
    if holds_probabilities(stored):
        return find_image(segmentation_of(stored), stored.level)
    return found


def in_one_channel(found: Image | RawImage) -> Image | RawImage:
    """Reopen a picture as one channel of labels, as painting programs save them in colour."""
    pixels = stored_of(found).pixels
    is_open_and_grey = isinstance(found, Image) and found.n_channels == 1
    if isinstance(pixels, PictureReader) and not is_open_and_grey:
        return read_picture(pixels.path, as_labels=True)
    is_pictures = isinstance(pixels, SliceReader) and isinstance(pixels.slices[0], PictureSlice)
    if isinstance(pixels, SliceReader) and is_pictures and not is_open_and_grey:
        return read_slices(str(found.location), pixels.files, as_labels=True)
    return found


def holds_probabilities(stored: RawImage) -> bool:
    """Whether this is the image of a `segment` output that keeps its classes beside it."""
    kind = (stored.provenance or {}).get("probabilities", "none")
    return kind != "none" and not _path_of(str(stored.location)).endswith(SEGMENTATION)


def segmentation_of(stored: RawImage) -> str:
    """Where an image that `holds_probabilities` has its classes. A URL's query stays last."""
    location = str(stored.location)
    path = _path_of(location)
    return path + SEGMENTATION + location.removeprefix(path)


def find_separation(stored: RawImage) -> Image | None:
    """What separates the objects of an output of `segment`, if its model had learned that."""
    if not (stored.provenance or {}).get("separation"):
        return None
    location = str(stored.location)
    path = _path_of(location)
    group = path.removesuffix(SEGMENTATION) + "/separation" + location.removeprefix(path)
    return as_image(group, level=stored.level)


def _path_of(location: str) -> str:
    return location.partition("?")[0] if store_of(location) == "http" else location


def _order_like(image: Image, companion: RawImage, role: str) -> str | None:
    """Guess the axes of unnamed labels or a mask, for an image that is not stored as zyx."""
    order = "".join(axis for axis in image.stored_axes if axis in image.spatial_axes)
    shape = companion.pixels.shape
    if companion.axis_names or order == image.spatial_axes:
        return None
    as_stored = tuple(image.sizes[axis] for axis in order)
    is_coarse = (
        role == "mask" and len(shape) == len(order) and math.prod(shape) < math.prod(as_stored)
    )
    if is_coarse or shape == image.spatial_shape == as_stored:
        raise InputError(
            f"{image.name} is stored as {order}, and the {role} ({companion.name}) could be "
            f"{order} or {image.spatial_axes}. Name its axes, or say axes='{image.stored_axes}' "
            "(--axes) if it is stored as the image is."
        )
    return order if shape == as_stored else None


def fitting_axes(stored: RawImage, axes: str | None) -> str | None:
    """Drop c and then t from ``axes`` until they fit ``stored``. None if they never do."""
    if axes is None:
        return None
    fitting = [
        letters
        for letters in (axes, axes.replace("c", ""), axes.replace("c", "").replace("t", ""))
        if len(letters) == len(stored.pixels.shape)
    ]
    return fitting[0] if fitting else None
