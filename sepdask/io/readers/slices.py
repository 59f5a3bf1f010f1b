"""Reader for a folder of numbered slices, or for those that match a pattern."""

from __future__ import annotations

import hashlib
import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from sepdask.errors import InputError, MissingInputError, UnreachableError, UnreadableError
from sepdask.geometry import Region, Shape
from sepdask.io.image.image import ArrayReader, RawImage
from sepdask.io.readers.files import unreadable
from sepdask.io.readers.numbering import DIGITS, in_order, numbers_in
from sepdask.io.readers.pictures import PictureSlice, read_picture
from sepdask.io.readers.series import PARTIAL
from sepdask.io.readers.tiff.reader import linked_files, read_tiff
from sepdask.storage.locations import Location, Url, locate
from sepdask.storage.patterns import name_matches
from sepdask.storage.ranges import concurrently

_SLICE = re.compile(r"[^.].*\.(tiff?|png|jpe?g|gif)", re.IGNORECASE | re.DOTALL)
# What precedes a number in a file's name, if that counts something other than slices.
_COUNTED = {
    "t": re.compile(r"(?<![a-z])(t|tp|tm|time|timepoint)[-_ =]?$"),
    "position": re.compile(r"(?<![a-z])(pos|position|fov)[-_ =]?$"),
    "tile": re.compile(r"(?<![a-z])tile[-_ =]?$"),
    "angle": re.compile(r"(?<![a-z])(angle|tilt)[-_ =]?$"),
}
_MICRO_MANAGER_1 = re.compile(r"img_(\d{9})(?=_.*_\d{3}\.tif)")
_SAMPLED_SLICES = 8


class SliceReader:
    """Slices stacked along a first axis. Among 8-bit slices, a 1-bit one is 0 and ``white``."""

    def __init__(self, slices: Sequence[ArrayReader], files: Sequence[Location]) -> None:
        self.slices, self.files = slices, files
        self.shape: Shape = (len(slices), *slices[0].shape)
        self.dtype = next((each.dtype for each in slices if each.dtype != bool), slices[0].dtype)
        self.chunks: Shape = (1, *np.max([each.chunks for each in slices], axis=0).tolist())
        is_mixed = any(each.dtype != self.dtype for each in slices)
        self.white = _white([each for each in slices if each.dtype != bool]) if is_mixed else 1

    def read(self, region: Region) -> np.ndarray:
        within = Region(region.start[1:], region.stop[1:])
        out = np.empty(region.shape, self.dtype)
        for plane, pixels in zip(out, self.slices[region.slices[0]], strict=True):
            plane[...] = pixels.read(within)
            if pixels.dtype != self.dtype:
                plane *= self.white
        return out

    def fingerprint(self) -> dict[str, Any]:
        pairs = zip(self.files, self.slices, strict=True)
        each = [(file.name, pixels.fingerprint()) for file, pixels in pairs]
        return {"slices": hashlib.sha256(json.dumps(each).encode()).hexdigest()}


def _white(slices: Sequence[ArrayReader]) -> int:
    """Return the value with which 8-bit masks mark objects, or 255 if they are not masks."""
    marks: set[int] = set()
    for number in np.unique(np.linspace(0, len(slices) - 1, _SAMPLED_SLICES).astype(int)):
        values = slices[number].read(Region.whole(slices[number].shape))
        marks |= set(np.unique(values).tolist()) - {0}
    return marks.pop() if len(marks) == 1 else 255


def slices_in(folder: Location, pattern: str = "*") -> list[Location]:
    """Return the pictures and TIFFs there, less hidden files such as a Mac's ``._`` ones."""
    try:
        entries: list[Location] = list(folder.iterdir())
    except (FileNotFoundError, NotADirectoryError):
        raise MissingInputError(f"{folder} does not exist.") from None
    except OSError as error:
        raise unreadable(folder, error) from None
    return sorted(
        (
            entry
            for entry in entries
            if _SLICE.fullmatch(entry.name) and name_matches(entry.name, pattern)
        ),
        key=lambda entry: (numbers_in(entry), entry.name),
    )


def read_slices(
    location: str, files: Sequence[Location], *, inner: str = "", as_labels: bool = False
) -> RawImage:
    """Open ``files``, which the folder or pattern ``location`` holds, as one stack.

    ``inner`` is what followed that in the path, as for `read_tiff`. Every header is checked
    here, before any work.
    """
    if names := linked_to(files[0]):
        return _read_linked(location, files, names, inner)
    if inner not in ("", PARTIAL):  # the caller then picks any position or tile
        raise MissingInputError(f"{location} is one stack, so it has no image {inner}.")
    files = in_order(location, files)
    is_tiff = _is_tiff(files[0])
    first = (
        read_tiff(files[0], inner, alone=True)
        if is_tiff
        else read_picture(files[0], as_labels=as_labels)
    )

    def opened(file: Location) -> ArrayReader | UnreadableError:
        try:
            if is_tiff:
                return read_tiff(file, inner, alone=True).pixels
            return PictureSlice(file, first.pixels, as_labels, check=file == files[-1])
        except UnreadableError as error:
            return error

    found = concurrently(opened, files) if isinstance(files[0], Url) else map(opened, files)
    slices: list[ArrayReader] = []
    for file, pixels in zip(files, found, strict=True):
        is_short = not isinstance(pixels, InputError) and pixels.shape != first.pixels.shape
        if isinstance(pixels, UnreachableError):
            raise pixels
        if (
            inner
            and slices
            and (isinstance(pixels, InputError) or (is_short and file == files[-1]))
        ):
            break
        if isinstance(pixels, InputError):
            raise _stopped_early(location, pixels, len(slices))
        _check_alike(file, pixels, files[0], slices[0] if slices else pixels)
        slices.append(pixels)
    name = str(locate(location) / inner) if inner else location
    return replace(
        first,
        pixels=SliceReader(slices, files[: len(slices)]),
        name=name,
        location=name,
        axis_names=[_counted_axis(files), *(first.axis_names or ())],
        scale=_shifted(first.scale),
        origin=_shifted(first.origin),
        units=_shifted(first.units),
    )


def first_slices(stack: RawImage, count: int) -> RawImage:
    """Return the first ``count`` slices of what `read_slices` gave."""
    assert isinstance(stack.pixels, SliceReader)
    return replace(
        stack, pixels=SliceReader(stack.pixels.slices[:count], stack.pixels.files[:count])
    )


def linked_to(first: Location) -> set[str]:
    """Return the names of the files that metadata links to this one; none if it stands alone."""
    names = linked_files(first) if _is_tiff(first) else set()
    return names if len(names) > 1 else set()


def _read_linked(location: str, files: Sequence[Location], names: set[str], inner: str) -> RawImage:
    if others := {file.name for file in files} - names:
        raise InputError(
            f"{location} holds an acquisition of several files, and also {min(others)}. "
            f"Give one file of the image that you mean, such as {files[0]}."
        )
    place = locate(location)
    return read_tiff(files[0], inner, pattern=None if place == files[0].parents[0] else place.name)


def _stopped_early(location: str, error: InputError, whole: int) -> InputError:
    if not whole:
        return error
    cause = str(error).partition(" Restore it")[0]
    return UnreadableError(
        f"{cause} Restore it, or, if the acquisition stopped early, read what comes before the "
        f"damage with '{locate(location) / PARTIAL}'."
    )


def _check_alike(file: Location, pixels: ArrayReader, first: Location, like: ArrayReader) -> None:
    """Refuse a slice unlike the first. Programs that save space mix 1 bit with 8."""

    def kind(each: ArrayReader) -> str:
        mode = f" of mode {each.mode}" if isinstance(each, PictureSlice) else ""
        dtype = "uint8" if each.dtype == bool else each.dtype.name
        return f"{'×'.join(map(str, each.shape))}{mode or ' ' + dtype}"

    if kind(pixels) != kind(like):
        raise InputError(
            f"The slice {file} is {kind(pixels)}, but {first.name} is {kind(like)}. "
            "Every slice must have the same size and type."
        )


def _counted_axis(files: Sequence[Location]) -> str | None:
    """Return the axis that the files count, if their names declare that it is not z."""
    names = (_MICRO_MANAGER_1.sub(r"t\1", files[i].name).lower() for i in (0, -1))
    first, last = map(DIGITS.split, names)
    before = [first[i - 1] for i, (a, b) in enumerate(zip(first, last, strict=False)) if a != b]
    found = (axis for axis, word in _COUNTED.items() if before and all(map(word.search, before)))
    return next(found, None)


def _is_tiff(file: Location) -> bool:
    return file.name.lower().endswith((".tif", ".tiff"))


def _shifted(by_position: Mapping[int, Any]) -> dict[int, Any]:
    """Return the mapping for axes that have a new one before them."""
    return {position + 1: value for position, value in by_position.items()}
