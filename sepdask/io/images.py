"""Turn whatever the user gives as an image into a Source."""

from __future__ import annotations

import math
import operator
import os
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import dask.array as da
import numpy as np
import xarray as xr
import zarr

from sepdask.errors import InputError, MissingInputError, whole_number
from sepdask.io.arrays import read_array, read_xarray
from sepdask.io.coarse_masks import stretched
from sepdask.io.files import unreadable
from sepdask.io.lazy import to_xarray, unmodified_source
from sepdask.io.pictures import PicturePixels, read_picture
from sepdask.io.source import Source, Stored
from sepdask.io.tiff import read_tiff
from sepdask.io.zarr_images import read_zarr, read_zarr_node
from sepdask.storage.access import store_of
from sepdask.storage.places import Place, Url, locate
from sepdask.storage.retries import StoreError
from sepdask.storage.stores import is_refusal

# Files are known by how they begin, not by their names. A new format adds a row.
_FILE_READERS: dict[tuple[bytes, ...], Callable[[Place], Stored]] = {
    (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+"): read_tiff,
    (b"\x89PNG", b"GIF8", b"\xff\xd8\xff"): read_picture,
}
SEGMENTATION = "/labels/segmentation"
_FORMATS = "zarr, OME-Zarr, TIFF, PNG, GIF and JPEG"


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
        Path or URL of a zarr array or OME-Zarr image, or of a TIFF, PNG, GIF or JPEG file;
        or a NumPy, dask, xarray or zarr array.
    axes
        One letter from ``tczyx`` for each stored axis. Overrides what the file declares.
    level
        Pyramid level of an OME-Zarr image. The default is 0, the finest.
    voxel_size
        Micrometres along each spatial axis of that level. Supplies or overrides the spacing.

    Returns
    -------
    A dask-backed array with dimensions in the order t, c, z, y, x, and physical coordinates
    where the file declares a spacing.
    """
    return to_xarray(as_source(source, axes=axes, level=level, voxel_size=voxel_size))


def as_source(
    item: Any,
    *,
    axes: str | None = None,
    level: int | None = None,
    voxel_size: Sequence[float] | None = None,
) -> Source:
    """``item`` is a Source, a path, a URL or an array."""
    found = find_image(item, level)
    stored = found.stored if isinstance(found, Source) else found
    if level and not stored.has_levels:
        raise InputError(f"level is {level}, but {stored.name} has no pyramid to choose from.")
    if not isinstance(found, Source):
        found = Source(stored, axes=axes)
    elif level or axes not in (None, found.axes):
        raise InputError(f"{found.name} is already open: give axes and level to open_image.")
    return found if voxel_size is None else found.with_voxel_size(voxel_size)


def as_sources(
    items: Any,
    *,
    axes: str | None = None,
    level: int | None = None,
    voxel_size: Sequence[float] | None = None,
) -> list[Source]:
    """One item or a list of them."""
    listed = items if isinstance(items, list | tuple) else [items]
    if not listed:
        raise InputError("The list of images is empty. Give at least one.")
    return [as_source(item, axes=axes, level=level, voxel_size=voxel_size) for item in listed]


def as_companion(
    item: Any, image: Source, role: str, *, axes: str | None = None, level: int | None = None
) -> Source:
    """Open the labels or mask (``role``) of ``image``: one channel, of the same spatial shape.

    ``axes`` and ``level`` are those given for the image, and are used as far as they apply.
    Only a mask may have a single frame that stands for all, or be coarser. Of a mask's pyramid,
    the finest level that is no larger than the image is used, down to the image's own level.
    """

    def at(level: int | None) -> Source:
        found = find_labels(item, level)
        if isinstance(found, Source):
            return found
        return Source(found, axes=fitting_axes(found, axes) or _order_like(image, found, role))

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
    return found if found.spatial_shape == image.spatial_shape else stretched(found, image)


def _finest_within(image: Source, at: Callable[[int | None], Source]) -> Source:
    found = at(None)
    with suppress(InputError):  # it has no more levels, and is refused for its shape
        for level in range(1, image.stored.level + 1):
            if any(map(operator.gt, found.spatial_shape, image.spatial_shape)):
                found = at(level)
    return found


def find_image(item: Any, level: int | None) -> Source | Stored:
    """What ``item`` holds, before its axes are settled; or its Source, if it is already open."""
    if level is not None:
        level = whole_number("level", level, minimum=0)
    if isinstance(item, Source):
        return item
    if isinstance(item, xr.DataArray):
        return unmodified_source(item) or read_xarray(item)
    if isinstance(item, np.ndarray | da.Array):
        return read_array(item)
    if isinstance(item, zarr.Array | zarr.Group):
        return read_zarr_node(item, level)
    if isinstance(item, str | os.PathLike):
        return _read_location(os.fspath(item), level)
    raise InputError(
        f"A value of type {type(item).__name__} is not an image. "
        "Give a path, a URL, or a NumPy, dask, xarray or zarr array."
    )


def find_labels(item: Any, level: int | None) -> Source | Stored:
    """As `find_image`, for what holds classes: of our own output, that is its segmentation."""
    found = in_one_channel(find_image(item, level))
    stored = found.stored if isinstance(found, Source) else found
    if holds_probabilities(stored):
        return find_image(_segmentation_of(str(stored.location)), stored.level)
    return found


def in_one_channel(found: Source | Stored) -> Source | Stored:
    """A picture read as labels, which painting programs save in colour and with opacity."""
    pixels = (found.stored if isinstance(found, Source) else found).pixels
    is_open_and_grey = isinstance(found, Source) and found.n_channels == 1
    if isinstance(pixels, PicturePixels) and not is_open_and_grey:
        return read_picture(pixels.path, as_labels=True)
    return found


def holds_probabilities(stored: Stored) -> bool:
    """Whether this is the image of a `segment` output that keeps its classes beside it."""
    kind = (stored.provenance or {}).get("probabilities", "none")
    return kind != "none" and not _path_of(str(stored.location)).endswith(SEGMENTATION)


def _segmentation_of(location: str) -> str:
    path = _path_of(location)
    return path + SEGMENTATION + location.removeprefix(path)


def _path_of(location: str) -> str:
    return location.partition("?")[0] if store_of(location) == "http" else location


def _order_like(image: Source, companion: Stored, role: str) -> str | None:
    """The axes of an array that names none, beside an image that is not stored as zyx."""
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


def fitting_axes(stored: Stored, axes: str | None) -> str | None:
    """``axes``, less c and then t if ``stored`` has fewer; None if they cannot be its axes."""
    if axes is None:
        return None
    fitting = [
        letters
        for letters in (axes, axes.replace("c", ""), axes.replace("c", "").replace("t", ""))
        if len(letters) == len(stored.pixels.shape)
    ]
    return fitting[0] if fitting else None


def _read_location(location: str, level: int | None) -> Stored:
    location = location.removeprefix("file://")
    if isinstance(path := locate(location), Url):
        return _read_url(path, level)
    if "://" in location:
        return read_zarr(location.rstrip("/"), level)
    path = path.resolve()
    if os.path.isdir(path):  # noqa: PTH112 (Path.is_dir raises where permission is lacking)
        return read_zarr(str(path), level)
    try:
        with path.open("rb") as file:
            beginning = file.read(8)
    except (FileNotFoundError, NotADirectoryError):
        raise MissingInputError(f"{path} does not exist.") from None
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror}.") from error
    if reader := _reader_for(beginning):
        return reader(path)
    raise _unknown_format(path)


def _read_url(url: Url, level: int | None) -> Stored:
    """A store has no folders, and a web server may answer for one with a page or a refusal."""
    beginning = refusal = None
    try:
        if not url.name.endswith(".zarr"):
            beginning = url.read_range(0, 8)
    except EOFError:
        beginning = b""
    except OSError as error:
        if not is_refusal(error):
            raise unreadable(url, error) from None
        refusal = error if isinstance(error, StoreError) else None
    try:
        reader = _reader_for(beginning or b"")
        return reader(url) if reader else read_zarr(url.text, level)
    except MissingInputError:
        if refusal:
            raise unreadable(url, refusal) from None
        if beginning:
            raise _unknown_format(url) from None
        raise MissingInputError(
            f"There is no file, and no zarr array or group, at {url}."
        ) from None
    except StoreError as error:
        raise unreadable(url, error) from None


def _reader_for(beginning: bytes) -> Callable[[Place], Stored] | None:
    readers = (reader for starts, reader in _FILE_READERS.items() if beginning.startswith(starts))
    return next(readers, None)


def _unknown_format(place: Place) -> InputError:
    return InputError(f"{place} is not an image that sepdask reads. It reads {_FORMATS}.")
