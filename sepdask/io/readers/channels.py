"""Open channels that are kept in separate folders or files as one image."""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from itertools import takewhile
from typing import Any

import numpy as np

from sepdask.errors import InputError
from sepdask.geometry import Region, Shape
from sepdask.io.image.image import Image, RawImage
from sepdask.storage.locations import Location

BRACES = re.compile(r"\{([^{}]*,[^{}]*)\}")
_LASERS = "405|445|458|488|514|515|532|552|555|561|568|594|633|635|638|640|642|647|680|730|785"
_DYES = "dapi|hoechst|e?[gryc]fp|fitc|tritc|mcherry|tdtomato|red|green|blue"
_NUMBERED = r"(?<![a-z])(?:ch|chan|channel|ex|em|cy)[ _-]?\d+|(?<![a-z0-9])[cw]\d+"
_NAMED = rf"(?<![a-z0-9.])(?:\d{{3}} ?nm|{_LASERS}|{_DYES})(?![a-z0-9])"
# The narrower pattern is tried first, as a slice's number may be that of a laser line.
_CHANNELS = [re.compile(words, re.IGNORECASE) for words in (_NUMBERED, f"{_NUMBERED}|{_NAMED}")]
_MAX_CHANNELS = 16  # more names that differ only in such a number are slices or wells


def expand_braces(location: str) -> list[str]:
    """Return the paths that ``scan/{a,b}.tif`` stands for; or none, if it has no such braces."""
    if not (found := BRACES.search(location)):
        return []
    before, after = location[: found.start()], location[found.end() :]
    return [before + word + after for word in brace_words(location)]


def brace_words(location: str) -> list[str]:
    """Return the words between the braces of ``scan/{a,b}.tif``."""
    found = BRACES.search(location)
    return [word.strip() for word in found[1].split(",")] if found else []


def names_a_channel(name: str) -> bool:
    """Whether a name holds a word such as ch0, C01, Ex_488, 561nm or DAPI."""
    return bool(_CHANNELS[-1].search(name))


def group_by_channel(entries: Sequence[Location]) -> dict[str, list[Location]]:
    """Return the entries by the channel in their names, if each name has one and they differ.

    Every channel must have the same names otherwise, so that tiles or samples are never mixed.
    """
    return _grouped(entries, _CHANNELS[0]) or _grouped(entries, _CHANNELS[1])


def _grouped(entries: Sequence[Location], channel: re.Pattern[str]) -> dict[str, list[Location]]:
    found = [channel.findall(entry.name) for entry in entries]
    if len({len(words) for words in found}) != 1:
        return {}
    varying = [i for i, words in enumerate(zip(*found, strict=True)) if len(set(words)) > 1]
    groups = defaultdict(list)
    for entry, words in zip(entries, found, strict=True):
        groups["_".join(words[i] for i in varying)].append(entry)
    rests = {min(channel.sub("*", entry.name) for entry in each) for each in groups.values()}
    if not 1 < len(groups) <= _MAX_CHANNELS or len(rests) > 1:
        return {}
    return {label: groups[label] for label in sorted(groups, key=_in_numeric_order)}


def _in_numeric_order(label: str) -> str:
    return re.sub(r"\d+", lambda digits: digits[0].zfill(12), label.casefold())


def labels_of(paths: Sequence[str]) -> list[str]:
    """Return the folder or file names in which the paths differ, to name their channels."""
    words = [re.split(r"([/.])", path) for path in paths]
    first = _common_length(words)
    last = _common_length([each[first:][::-1] for each in words])
    return ["".join(each[first : len(each) - last]) or str(i) for i, each in enumerate(words)]


def _common_length(lists: Sequence[Sequence[str]]) -> int:
    return sum(takewhile(bool, (len(set(words)) == 1 for words in zip(*lists, strict=False))))


def stack_channels(name: str, parts: Sequence[Image | RawImage], labels: Sequence[str]) -> RawImage:
    """Join images of one shape and voxel size along c. ``labels`` name their channels."""
    images = list(map(_with_axes, parts))
    first = images[0]
    spaced = [image for image in images if image.voxel_size] or [first]
    for image in images:
        if (image.n_frames, image.spatial_shape) != (first.n_frames, first.spatial_shape):
            raise InputError(
                f"{first.name} is {first.sizes}, but {image.name} is {image.sizes}, so they are "
                "not channels of one image. Give one of them, or restore what one lacks."
            )
    for image in spaced[1:]:
        if not np.allclose(image.voxel_size or 0, spaced[0].voxel_size or 0, rtol=1e-3, atol=0):
            raise InputError(
                f"{spaced[0].name} has voxels of {spaced[0].voxel_size}, but {image.name} of "
                f"{image.voxel_size}, so they are not channels of one image. Give one of them."
            )
    pixels, model = ChannelReader(images), spaced[0]

    def by_position(values: Mapping[str, Any]) -> dict[int, Any]:
        return {i: values[a] for i, a in enumerate(pixels.axes) if a in values and a != "c"}

    names = [
        label if image.n_channels == 1 else f"{label} {own}"
        for image, label in zip(images, labels, strict=True)
        for own in image.channel_names or range(image.n_channels)
    ]
    return RawImage(
        pixels,
        name,
        None,  # so that jobs protect and watch each part, as they do those of a dask array
        pixels.axes,
        scale=by_position(model.scale),
        origin=by_position(model.origin),
        units=by_position(model.units),
        has_levels=all(image.stored.has_levels for image in images),
        level=first.stored.level,
        channel_names=names,
    )


def _with_axes(part: Image | RawImage) -> Image:
    try:
        return part if isinstance(part, Image) else Image(part)
    except InputError as error:
        raise InputError(
            f"{error} As it is one of several channels, first convert it on its own."
        ) from None


class ChannelReader:
    """Images of one shape, one after the other along c."""

    def __init__(self, images: Sequence[Image]) -> None:
        first = images[0]
        self.images, self.axes = images, "t" * ("t" in first.axes) + "c" + first.spatial_axes
        self.channels = [(image, c) for image in images for c in range(image.n_channels)]
        self.dtype: np.dtype = np.result_type(*(image.dtype for image in images))
        self.shape: Shape = tuple((first.sizes | {"c": len(self.channels)})[a] for a in self.axes)
        largest = np.max([image.spatial_chunks for image in images], axis=0).tolist()
        self.chunks: Shape = (*[1] * (self.axes.index("c") + 1), *largest)

    def read(self, region: Region) -> np.ndarray:
        c = self.axes.index("c")
        box = Region(region.start[c + 1 :], region.stop[c + 1 :])
        frames = range(region.start[0], region.stop[0]) if c else [0]
        out = np.empty((len(frames), *region.shape[c:]), self.dtype)
        for i, frame in enumerate(frames):
            for j, (image, channel) in enumerate(self.channels[region.slices[c]]):
                out[i, j] = image.read(box, channels=[channel], frame=frame)[0]
        return out.reshape(region.shape)

    def fingerprint(self) -> dict[str, Any]:
        return {"parts": {str(i): image.fingerprint() for i, image in enumerate(self.images)}}
