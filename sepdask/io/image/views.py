"""Views of an image: some of its channels, or a box of it."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import replace
from numbers import Integral
from typing import Any
from unicodedata import normalize

import numpy as np

from sepdask.errors import InputError
from sepdask.geometry import Region, Shape
from sepdask.io.image.image import ArrayReader, Image

_SPAN = re.compile(r"\s*(-?\d+)?\s*:\s*(-?\d+)?\s*")


class _View:
    def __init__(self, whole: ArrayReader, shape: Shape) -> None:
        self.whole, self.shape = whole, shape
        self.dtype, self.chunks = whole.dtype, whole.chunks


class _Box(_View):
    def __init__(self, whole: ArrayReader, box: Region) -> None:
        super().__init__(whole, box.shape)
        self.box = box

    def read(self, region: Region) -> np.ndarray:
        return self.whole.read(region.shifted(self.box.start))

    def fingerprint(self) -> dict[str, Any]:
        return {"region": str(self.box), "of": self.whole.fingerprint()}


class _Channels(_View):
    def __init__(self, whole: ArrayReader, axis: int, indices: tuple[int, ...]) -> None:
        super().__init__(whole, _with(whole.shape, axis, len(indices)))
        self.axis, self.indices = axis, indices

    def read(self, region: Region) -> np.ndarray:
        axis = self.axis
        wanted = self.indices[region.slices[axis]]

        def channels(first: int, stop: int) -> np.ndarray:
            box = Region(_with(region.start, axis, first), _with(region.stop, axis, stop))
            return self.whole.read(box)

        if len(wanted) == 1:
            return channels(wanted[0], wanted[0] + 1)
        if self.chunks[axis] == 1:
            return np.concatenate([channels(c, c + 1) for c in wanted], axis)
        first = min(wanted)
        return channels(first, max(wanted) + 1).take([c - first for c in wanted], axis)

    def fingerprint(self) -> dict[str, Any]:
        return {"channels": list(self.indices), "of": self.whole.fingerprint()}


def underlying(pixels: ArrayReader) -> ArrayReader:
    """Return the reader beneath any views."""
    return underlying(pixels.whole) if isinstance(pixels, _View) else pixels


def channel_indices(source: Image, channel: Any) -> tuple[int, ...]:
    """Return the indices for an index, a name, a list of those, or None for all channels."""
    if channel is None:
        return tuple(range(source.n_channels))
    is_list = isinstance(channel, list | tuple | range) or np.ndim(channel) == 1
    indices = tuple(_channel_index(source, each) for each in (channel if is_list else [channel]))
    if not indices or len(set(indices)) != len(indices):
        raise InputError(f"channel is {channel!r}, but must name at least one, and each only once.")
    return indices


def _channel_index(source: Image, channel: Any) -> int:
    names = source.channel_names or ()
    index = channel
    if isinstance(channel, str):
        named = [i for i, name in enumerate(names) if name == channel] or [
            i for i, name in enumerate(names) if _folded(name) == _folded(channel)
        ]
        if len(named) > 1:
            raise InputError(
                f"Channels {named} of {source.name} are all called {channel!r}. Give an index."
            )
        index = named[0] if named else int(channel) if channel.strip().isdecimal() else None
    is_index = isinstance(index, Integral) and not isinstance(index, bool)
    if is_index and 0 <= int(index) < source.n_channels:
        return int(index)
    has = ", ".join(f"{i} ({name})" for i, name in enumerate(names))
    numbered = f"0 to {source.n_channels - 1}" if source.n_channels > 1 else "only 0"
    raise InputError(
        f"{source.name} has no channel {channel!r}. Its channels are "
        f"{has or numbered + ', without names'}. Choose with channel= or --channel."
    )


def with_channels(source: Image, indices: Sequence[int]) -> Image:
    """Return a view of these channels in this order, or ``source`` if nothing changes."""
    chosen = channel_indices(source, list(indices))
    if chosen == tuple(range(source.n_channels)):
        return source
    names = source.channel_names and [source.channel_names[i] for i in chosen]
    pixels = _Channels(source.stored.pixels, source.positions["c"], chosen)
    return source.like(replace(source.stored, pixels=pixels, channel_names=names))


def parse_region(source: Image, region: Any) -> Region:
    """Return the box for text such as ``"10:20,100:200,:"``, for slices, or None for all."""
    shape, axes = source.spatial_shape, source.spatial_axes
    if region is None:
        return Region.whole(shape)
    spans = region.slices if isinstance(region, Region) else region
    if isinstance(region, str):
        spans = [
            found and slice(*(end and int(end) for end in found.groups()))
            for found in map(_SPAN.fullmatch, region.split(","))
        ]
    if not isinstance(spans, list | tuple) or len(spans) != len(axes) or not all(map(_fits, spans)):
        example = ",".join(f"0:{min(n, 64)}" for n in shape)
        raise InputError(
            f"region is {region!r}, but must be START:STOP in voxels for each of the axes "
            f"{', '.join(axes)} of {source.name}, as in {example}. A bare : is a whole axis."
        )
    starts, stops = [], []
    for axis, span, size in zip(axes, spans, shape, strict=True):
        ends = (span.start or 0, size if span.stop is None else span.stop)
        start, stop = (int(end) + size * (int(end) < 0) for end in ends)
        if not 0 <= start < stop <= size:
            raise InputError(
                f"region is {ends[0]}:{ends[1]} along {axis}, which is empty or goes outside "
                f"{source.name}. Stay within 0:{size}."
            )
        starts.append(start)
        stops.append(stop)
    return Region(tuple(starts), tuple(stops))


def cropped(source: Image, region: Any) -> Image:
    """Return a view of a box, which keeps its physical position; or ``source`` for the whole."""
    box, stored = parse_region(source, region), source.stored
    if box.shape == source.spatial_shape:
        return source
    start, stop, origin = [0] * len(stored.pixels.shape), [*stored.pixels.shape], {**stored.origin}
    for axis, span in zip(source.spatial_axes, box.slices, strict=True):
        i = source.positions[axis]
        start[i], stop[i] = span.start, span.stop
        origin[i] = origin.get(i, 0.0) + span.start * stored.scale.get(i, 1.0)
    pixels = _Box(stored.pixels, Region(tuple(start), tuple(stop)))
    return source.like(replace(stored, pixels=pixels, origin=origin, has_levels=False))


def _fits(span: object) -> bool:
    return (
        isinstance(span, slice)
        and span.step in (None, 1)
        and all(end is None or isinstance(end, Integral) for end in (span.start, span.stop))
    )


def _folded(name: str) -> str:
    return normalize("NFC", name).strip().casefold()


def _with(values: Shape, axis: int, value: int) -> Shape:
    return (*values[:axis], value, *values[axis + 1 :])
