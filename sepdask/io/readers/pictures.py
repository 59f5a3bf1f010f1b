"""Reader for PNG, GIF and JPEG, which cannot be read in pieces and are decoded whole."""

import io
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from typing import Any

import imagecodecs
import numpy as np
from PIL import Image, ImageSequence

from sepdask.errors import InputError
from sepdask.geometry import Region, Shape
from sepdask.io.image.image import ArrayReader, RawImage
from sepdask.io.readers.files import confirm_unchanged, damaged
from sepdask.storage.locations import FileVersion, Location, file_stamp

_NEARLY_BLACK = 16
_MAX_LABEL_COLOURS_IN_A_GIF = 32


class PictureReader:
    """One picture, which each process decodes once and keeps."""

    def __init__(self, path: Location, as_labels: bool) -> None:
        self.path, self.as_labels = path, as_labels
        self.stamp = file_stamp(path)
        array, self.axes = _decode(path, self.stamp, as_labels)
        self.shape: Shape = array.shape
        self.dtype = array.dtype
        self.chunks: Shape = (1,) * array.ndim  # once decoded, it is in memory

    def read(self, region: Region) -> np.ndarray:
        return _decode(self.path, self.stamp, self.as_labels)[0][region.slices]

    def fingerprint(self) -> dict[str, Any]:
        return {"file": list(self.stamp)}


class PictureSlice:
    """One of many pictures ``like`` the first. It is decoded when read, or to ``check`` it."""

    def __init__(self, path: Location, like: ArrayReader, as_labels: bool, check: bool) -> None:
        self.path, self.as_labels, self.stamp = path, as_labels, file_stamp(path)
        with _refusing_damage(path), path.open("rb") as file, Image.open(file) as picture:
            width, height = picture.size
            self.mode = "L" if picture.mode in ("P", "1") else picture.mode
            if check:
                picture.load()
            dtype = bool if picture.mode == "1" else np.uint8 if self.mode == "L" else like.dtype
        self.shape: Shape = (height, width, *like.shape[2:])
        self.dtype = np.dtype(dtype)
        self.chunks = self.shape

    def read(self, region: Region) -> np.ndarray:
        confirm_unchanged(self.path, self.stamp)
        array, _ = _decode.__wrapped__(self.path, self.stamp, self.as_labels)
        if (array.shape, array.dtype) != (self.shape, self.dtype):
            raise InputError(
                f"The slice {self.path} is {array.shape} {array.dtype}, but the first is "
                f"{self.shape} {self.dtype}. Every slice must have the same size and type."
            )
        return array[region.slices]

    def fingerprint(self) -> dict[str, Any]:
        return {"file": list(self.stamp)}


def read_picture(path: Location, *, as_labels: bool = False) -> RawImage:
    """Open a picture. ``as_labels``, grey saved as colour is one channel, and transparent is 0."""
    pixels = PictureReader(path, as_labels)
    return RawImage(pixels, str(path), str(path), pixels.axes)


@lru_cache(maxsize=4)
def _decode(path: Location, stamp: FileVersion, as_labels: bool) -> tuple[np.ndarray, str]:
    """Return the pixels and their axes. ``stamp`` keeps a rewritten file out of the cache."""
    with _refusing_damage(path):
        content = path.read_bytes()
        with Image.open(io.BytesIO(content)) as picture:
            array, axes = _frames(picture, content)
            # An image's channels must not depend on its content, or a blank one would lose two.
            may_be_grey = as_labels or picture.format == "GIF" or picture.mode in ("P", "L", "LA")
    if array.ndim > len(axes):
        if as_labels and array.shape[-1] in (2, 4):
            array = array * (array[..., -1:] > 0)  # what is transparent was not painted
        array = array[..., : 1 if array.shape[-1] == 2 else 3]  # opacity is not a measurement
        is_grey = (may_be_grey or array.shape[-1] == 1) and bool((array == array[..., :1]).all())
        array, axes = (array[..., 0], axes) if is_grey else (array, axes + "c")
    array.flags.writeable = False
    return array, axes


@contextmanager
def _refusing_damage(path: Location) -> Iterator[None]:
    try:
        yield
    except Image.DecompressionBombError as error:
        raise InputError(f"{path} is too large to decode whole. Save it as a TIFF.") from error
    except (MemoryError, Warning):
        raise
    except Exception as error:  # Pillow's parsers give one fault many types
        raise damaged(path, error) from error


def _frames(picture: Image.Image, content: bytes) -> tuple[np.ndarray, str]:
    if picture.format in ("GIF", "PNG") and getattr(picture, "is_animated", False):
        frames = [np.asarray(frame.convert("RGB")) for frame in ImageSequence.Iterator(picture)]
        return np.stack(frames), "zyx"
    if picture.mode == "P":
        return _palette_values(picture), "yx"
    if picture.mode == "1":
        return np.asarray(picture.convert("L")) > 0, "yx"
    if picture.format == "PNG":  # Pillow would cut 16-bit colour to 8 bits
        return imagecodecs.png_decode(content), "yx"
    return np.asarray(picture.convert("RGB") if picture.mode == "CMYK" else picture), "yx"


def _palette_values(picture: Image.Image) -> np.ndarray:
    """Return grey levels if the palette is grey, or else its indices, as labels are stored."""
    indices = np.asarray(picture)
    palette = np.zeros((256, 3), np.uint8)
    entries = np.reshape(picture.getpalette("RGB") or [], (-1, 3))
    palette[: len(entries)] = entries
    used = np.flatnonzero(np.bincount(indices.ravel()))
    colours = palette[used]
    darkest = used[colours.max(axis=1).argmin()]
    is_grey = bool((colours == colours[:, :1]).all())
    if len(used) == 2 and palette[darkest].max() < _NEARLY_BLACK:  # a mask: black is background
        brightest = used[used != darkest][0]
        value = palette[brightest, 0] if is_grey else max(brightest, 1)
        return (indices != darkest) * np.uint8(value)
    if is_grey or (picture.format == "GIF" and len(used) > _MAX_LABEL_COLOURS_IN_A_GIF):
        return palette[indices]
    return indices
