"""Reader for a folder of numbered slices, or for those that match a pattern."""

from __future__ import annotations

import hashlib
import itertools
import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any
from unicodedata import normalize

import numpy as np

from sepdask.errors import InputError, MissingInputError
from sepdask.geometry import Region, Shape
from sepdask.io.image.image import ArrayReader, RawImage
from sepdask.io.readers.files import unreadable
from sepdask.io.readers.pictures import PictureSlice, read_picture
from sepdask.io.readers.tiff.reader import TiffReader, read_tiff
from sepdask.storage.locations import Location, Url
from sepdask.storage.patterns import name_matches
from sepdask.storage.ranges import concurrently

_KINDS = {"tif": "tif", "tiff": "tif", "png": "png", "jpg": "jpg", "jpeg": "jpg", "gif": "gif"}
_DIGITS = re.compile(r"([0-9]+)")


class SliceReader:
    """The first axis counts the files."""

    def __init__(self, slices: Sequence[ArrayReader], files: Sequence[Location]) -> None:
        self.slices, self.files = slices, files
        self.shape: Shape = (len(slices), *slices[0].shape)
        self.dtype = slices[0].dtype
        self.chunks: Shape = (1, *np.max([each.chunks for each in slices], axis=0).tolist())

    def read(self, region: Region) -> np.ndarray:
        within = Region(region.start[1:], region.stop[1:])
        out = np.empty(region.shape, self.dtype)
        for plane, pixels in zip(out, self.slices[region.slices[0]], strict=True):
            plane[...] = pixels.read(within)
        return out

    def fingerprint(self) -> dict[str, Any]:
        pairs = zip(self.files, self.slices, strict=True)
        each = [(file.name, pixels.fingerprint()) for file, pixels in pairs]
        return {"slices": hashlib.sha256(json.dumps(each).encode()).hexdigest()}


def slices_in(folder: Location, pattern: str = "*") -> list[Location]:
    """The pictures and TIFFs there, less hidden files such as the ``._`` ones that a Mac leaves."""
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
            if _kind(entry) and not entry.name.startswith(".") and name_matches(entry.name, pattern)
        ),
        key=lambda entry: (_numbers(entry), entry.name),
    )


def read_slices(location: str, files: Sequence[Location], *, as_labels: bool = False) -> RawImage:
    """``files`` are in the order of `slices_in`. Every header is checked here, before any work."""
    is_tiff = _kind(files[0]) == "tif"
    first = read_tiff(files[0]) if is_tiff else read_picture(files[0], as_labels=as_labels)
    if isinstance(first.pixels, TiffReader) and len(parts := first.pixels.files) > 1:
        if others := {file.name for file in files} - {part.name for part in parts}:
            raise InputError(
                f"{location} holds an OME-TIFF of several files, and also {min(others)}. "
                f"Give one file of the image that you mean, such as {files[0]}."
            )
        return first
    _check_numbering(location, files)

    def opened(file: Location) -> ArrayReader:
        pixels = read_tiff(file).pixels if is_tiff else PictureSlice(file, first.pixels, as_labels)
        if (pixels.shape, pixels.dtype.name) != (first.pixels.shape, first.pixels.dtype.name):
            raise InputError(
                f"The slice {file} is {_described(pixels)}, but {files[0].name} is "
                f"{_described(first.pixels)}. Every slice must have the same size and type."
            )
        return pixels

    is_remote = isinstance(files[0], Url)
    slices = list(concurrently(opened, files) if is_remote else map(opened, files))
    modes = [pixels.mode for pixels in slices if isinstance(pixels, PictureSlice)]
    for file, mode in zip(files, modes, strict=False):
        if mode != modes[0]:
            raise InputError(
                f"The slice {file} has pixels of mode {mode}, but {files[0].name} has {modes[0]}. "
                "Every slice must have the same size and type."
            )
    return replace(
        first,
        pixels=SliceReader(slices, files),
        name=location,
        location=location,
        axis_names=[None, *(first.axis_names or ())],
        scale=_one_further(first.scale),
        origin=_one_further(first.origin),
        units=_one_further(first.units),
    )


def _check_numbering(location: str, files: Sequence[Location]) -> None:
    """The names must differ in one number, which goes up in even steps."""
    families: dict[tuple[str, ...], list[Location]] = {}
    for file in files:
        families.setdefault((*_pieces(file)[::2], _kind(file) or ""), []).append(file)
    if len(families) > 1:
        most, other, *_ = sorted(families.values(), key=len, reverse=True)
        raise InputError(
            f"The files in {location} are not one numbered series: {other[0].name} is not named "
            f"like {most[0].name}. Give one file, or pick the slices with a pattern in quotes, "
            f"such as '{most[0].parents[0] / _DIGITS.sub('*', most[0].name)}'."
        )
    numbers = [_numbers(file) for file in files]
    varying = [i for i, column in enumerate(zip(*numbers, strict=True)) if len(set(column)) > 1]
    if len(varying) > 1:
        pieces = _DIGITS.split(files[0].name)
        pieces[2 * max(varying, key=lambda i: len({row[i] for row in numbers})) + 1] = "*"
        raise InputError(
            f"The names in {location} differ in more than one number ({files[0].name} to "
            f"{files[-1].name}), so they may be several channels, times or tiles. Pick one stack "
            f"with a pattern in quotes, such as '{files[0].parents[0] / ''.join(pieces)}'."
        )
    order = [row[varying[0]] if varying else 0 for row in numbers]
    steps = [b - a for a, b in itertools.pairwise(order)]
    usual = min(steps) if len(steps) > 1 else 1
    for number, step, before, after in zip(order, steps, files, files[1:], strict=False):
        if step == 0:
            raise InputError(
                f"{before.name} and {after.name} in {location} have the same number. Remove one."
            )
        if step != usual:
            raise InputError(
                f"The numbering of {location} has a gap: slice {number + usual} is missing, "
                f"between {before.name} and {after.name}. Restore it, or renumber the slices."
            )


def _kind(file: Location) -> str | None:
    return _KINDS.get(file.name.rpartition(".")[2].lower()) if "." in file.name else None


def _pieces(file: Location) -> list[str]:
    """Text and digits in turn, without the suffix."""
    return _DIGITS.split(normalize("NFC", file.name.rpartition(".")[0]).casefold())


def _numbers(file: Location) -> list[int]:
    return [int(digits) for digits in _pieces(file)[1::2]]


def _described(pixels: ArrayReader) -> str:
    return f"{'×'.join(map(str, pixels.shape))} {pixels.dtype.name}"


def _one_further(by_position: Mapping[int, Any]) -> dict[int, Any]:
    return {position + 1: value for position, value in by_position.items()}
