"""Reduce an array with further axes, such as positions or wavelengths, to one image."""

import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from sepdask.errors import InputError, MissingInputError, UnreadableError
from sepdask.geometry import Region, Shape, axis_letter
from sepdask.io.image.axes import standard_unit
from sepdask.io.image.axis_names import is_channel_like, series_axes
from sepdask.io.image.image import ArrayReader, RawImage
from sepdask.io.readers.files import several_images
from sepdask.storage.locations import Location

PARTIAL = "partial"
"""The last part of a path that asks for a stopped acquisition, as far as it is complete."""


class Axis(NamedTuple):
    """A stored axis as a file declares it. ``origin`` is the centre of its first voxel."""

    name: str | None
    step: float | None = None
    unit: str | None = None
    origin: float | None = None


def image_with_axes(
    pixels: ArrayReader, place: Location, axes: Sequence[Axis], **fields: Any
) -> RawImage:
    """Describe ``pixels``, with all of its channel-like axes merged into one.

    ``fields`` are further ones of `RawImage`. A step that is not positive counts as undeclared.
    """
    spaced = {
        i: axis
        for i, axis in enumerate(axes)
        if axis.step and 0 < axis.step < math.inf and not is_channel_like(axis.name)
    }
    names = [axis.name for axis in axes]
    stored = RawImage(
        pixels,
        str(place),
        str(place),
        names if any(names) else None,
        {i: float(axis.step or 0) for i, axis in spaced.items()},
        {i: float(axis.origin) for i, axis in spaced.items() if axis.origin},
        {i: unit for i, axis in spaced.items() if (unit := standard_unit(axis.unit))},
        **fields,
    )
    return merge_channels(stored)


def merge_channels(stored: RawImage) -> RawImage:
    """Merge channels, wavelengths and colour samples into one channel axis, the first slowest."""
    names = list(stored.axis_names or ())
    merged = [i for i, name in enumerate(names) if is_channel_like(name)]
    if not merged:
        return stored
    labels = _merged_labels(stored, merged) if len(merged) > 1 else stored.channel_names
    names[merged[0]] = "c"
    stored = replace(stored, axis_names=names, channel_names=labels)
    if len(merged) == 1:
        return stored
    return _without_axes(stored, _MergedAxes(stored.pixels, merged), merged[1:])


def _merged_labels(stored: RawImage, merged: list[int]) -> list[str] | None:
    if not stored.channel_names:
        return None
    names, labels = stored.axis_names or (), []
    for i in merged:
        if axis_letter(names[i]) == "c":
            labels.append(list(stored.channel_names))
        elif stored.pixels.shape[i] > 1:
            labels.append([f"{names[i]} {n}" for n in range(stored.pixels.shape[i])])
    return [" ".join(words) for words in itertools.product(*labels)]


def count_images(stored: RawImage) -> int:
    """Return how many positions, tiles or other separate images ``stored`` holds."""
    shape = stored.pixels.shape
    return math.prod(shape[i] for i in series_axes(stored.axis_names, shape))


def pick_image(stored: RawImage, number: int, location: str) -> RawImage:
    """Return one of the `count_images` images, whose path is ``location``."""
    axes = series_axes(stored.axis_names, stored.pixels.shape)
    _check_number(stored.name, str(number), count_images(stored))
    index = np.unravel_index(number, [stored.pixels.shape[i] for i in axes])
    pixels = _FixedAxes(stored.pixels, dict(zip(axes, map(int, index), strict=True)))
    return replace(_without_axes(stored, pixels, axes), name=location, location=location)


def choose_series(place: Location, inner: str, count: int) -> tuple[int, Location]:
    """Return the number and the path of the image that ``inner`` picks among a file's ``count``."""
    suffix = PARTIAL if is_partial(inner) else ""
    number = inner.removesuffix(suffix).rstrip("/")
    if not number and count != 1:
        raise several_images(place, [str(n) for n in range(count)])
    _check_number(place, number or "0", count)
    return int(number or 0), place / (suffix if count == 1 else inner)


def is_partial(inner: str) -> bool:
    return inner.rpartition("/")[2] == PARTIAL


def completed(place: Location, loops: Shape, n_done: int, *, is_asked: bool) -> Shape:
    """Return the lengths of nested ``loops`` that their first ``n_done`` planes fill.

    Fewer planes than all are refused, unless that ``is_asked`` for.
    """
    if n_done >= math.prod(loops):
        return loops
    if not (n_done and is_asked):
        remedy = f" To read it as far as it is complete, give {place / PARTIAL}." if n_done else ""
        raise UnreadableError(
            f"{place} is damaged or incomplete: it has only the first {n_done} of its "
            f"{math.prod(loops)} planes whole.{remedy}"
        )
    sizes = [math.prod(loops[i + 1 :]) for i in range(len(loops))]
    return tuple(min(n, max(n_done // size, 1)) for n, size in zip(loops, sizes, strict=True))


def _check_number(whole: object, number: str, count: int) -> None:
    if not number.isdecimal() or int(number) >= count:
        has = f"Its images are numbered from 0 to {count - 1}" if count > 1 else "Leave that out"
        raise MissingInputError(f"{whole} has no image {number}. {has}.")


def _without_axes(stored: RawImage, pixels: ArrayReader, dropped: Sequence[int]) -> RawImage:
    kept = [i for i in range(len(stored.pixels.shape)) if i not in dropped]

    def renumbered(values: Mapping[int, Any]) -> dict[int, Any]:
        return {new: values[old] for new, old in enumerate(kept) if old in values}

    return replace(
        stored,
        pixels=pixels,
        axis_names=[(stored.axis_names or ())[i] for i in kept],
        scale=renumbered(stored.scale),
        origin=renumbered(stored.origin),
        units=renumbered(stored.units),
    )


class _FixedAxes:
    """An array at one index along each of some axes, which are dropped."""

    def __init__(self, whole: ArrayReader, index: dict[int, int]) -> None:
        self.whole, self.index, self.dtype = whole, index, whole.dtype
        self.shape: Shape = tuple(n for i, n in enumerate(whole.shape) if i not in index)
        self.chunks: Shape = tuple(n for i, n in enumerate(whole.chunks) if i not in index)

    def read(self, region: Region) -> np.ndarray:
        start, stop = list(region.start), list(region.stop)
        for axis, at in sorted(self.index.items()):
            start.insert(axis, at)
            stop.insert(axis, at + 1)
        return self.whole.read(Region(tuple(start), tuple(stop))).reshape(region.shape)

    def fingerprint(self) -> dict[str, Any]:
        return {"index": list(self.index.values()), "of": self.whole.fingerprint()}


class _MergedAxes:
    """An array with several axes flattened into the first of them."""

    def __init__(self, whole: ArrayReader, axes: list[int]) -> None:
        self.whole, self.axes, self.dtype = whole, axes, whole.dtype
        self.shape, self.chunks = self._merged(whole.shape), self._merged(whole.chunks)

    def _merged(self, sizes: Shape) -> Shape:
        first, product = self.axes[0], math.prod(sizes[i] for i in self.axes)
        kept = [i for i in range(len(sizes)) if i not in self.axes[1:]]
        return tuple(product if i == first else sizes[i] for i in kept)

    def read(self, region: Region) -> np.ndarray:
        first = self.axes[0]
        wanted = np.arange(region.start[first], region.stop[first])
        indices = np.unravel_index(wanted, [self.whole.shape[i] for i in self.axes])
        start, stop = list(region.start), list(region.stop)
        del start[first], stop[first]
        for axis, index in zip(self.axes, indices, strict=True):
            start.insert(axis, int(index.min()))
            stop.insert(axis, int(index.max()) + 1)
        box = self.whole.read(Region(tuple(start), tuple(stop)))
        box = np.moveaxis(box, self.axes, range(len(self.axes)))
        return np.moveaxis(box[tuple(index - index.min() for index in indices)], 0, first)

    def fingerprint(self) -> dict[str, Any]:
        return self.whole.fingerprint()


class StackedReader:
    """Arrays of one shape and type, laid out along new first axes of the lengths ``outer``."""

    def __init__(self, parts: Sequence[ArrayReader], outer: Shape, place: Location) -> None:
        if len({(part.shape, part.dtype) for part in parts}) > 1:
            raise InputError(
                f"The time points or channels of {place} differ in size or type. "
                "Add one array's folder to the path to read it alone."
            )
        self.parts, self.outer, self.dtype = parts, outer, parts[0].dtype
        self.shape: Shape = (*outer, *parts[0].shape)
        self.chunks: Shape = (*[1] * len(outer), *parts[0].chunks)

    def read(self, region: Region) -> np.ndarray:
        n, out = len(self.outer), np.empty(region.shape, self.dtype)
        within = Region(region.start[n:], region.stop[n:])
        numbers = np.arange(len(self.parts)).reshape(self.outer)[region.slices[:n]]
        for index, number in np.ndenumerate(numbers):
            out[index] = self.parts[int(number)].read(within)
        return out

    def fingerprint(self) -> dict[str, Any]:
        return {"parts": {str(i): part.fingerprint() for i, part in enumerate(self.parts)}}
