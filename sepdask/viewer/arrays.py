"""Lazy arrays and pyramids, of which napari reads only what is on the screen."""

from __future__ import annotations

import math
import threading
import time
import warnings
from collections import OrderedDict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial, reduce
from typing import Any

import numpy as np

from sepdask.errors import SepdaskWarning
from sepdask.geometry import Region, Shape
from sepdask.io.image.image import ArrayReader, Image
from sepdask.io.image.lazy import grouped_chunks

THUMBNAIL = 256
"""The most voxels along an axis of a pyramid's last level, which napari reads for every slice."""

_CACHE_BYTES = 192 * 2**20
_MAX_PLANE_VOXELS, _MAX_VOLUME_VOXELS = 2**25, 2**28  # that are decoded to show one whole
_CELL_VOXELS = 2**22
_VOXELS_A_SECOND, _MAX_SECONDS = 2**20, 5.0  # shown, and not read: small views wait less


@dataclass(frozen=True, eq=False)
class LazyArray:
    """An array that takes whole numbers and slices as indices, and calls ``read`` for the box."""

    shape: Shape
    dtype: np.dtype
    read: Callable[[Region], np.ndarray]

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self[()], dtype)

    def __getitem__(self, key: Any) -> np.ndarray:
        keys = np.index_exp[key] + (slice(None),) * self.ndim
        picks = [range(n)[k] for n, k in zip(self.shape, keys, strict=False)]
        shape = [len(pick) for pick in picks if isinstance(pick, range)]
        if 0 in shape:
            return np.empty(shape, self.dtype)
        spans = [pick if isinstance(pick, range) else range(pick, pick + 1) for pick in picks]
        box = Region(tuple(map(min, spans)), tuple(max(span) + 1 for span in spans))
        return self.read(box)[tuple(slice(None, None, s.step) for s in spans)].reshape(shape)


class _RecentBoxes:
    """The boxes that were read last, of all images together."""

    def __init__(self) -> None:
        self._boxes: OrderedDict[tuple[ArrayReader, Region], np.ndarray] = OrderedDict()
        self._lock = threading.Lock()

    def read(self, pixels: ArrayReader, region: Region) -> np.ndarray:
        with self._lock:
            for key in reversed(self._boxes):
                if key[0] is pixels and contains(key[1], region):
                    self._boxes.move_to_end(key)
                    return self._boxes[key][region.relative_to(key[1]).slices]
        values = pixels.read(region)
        with self._lock:
            self._boxes[pixels, region] = values
            held = sum(box.nbytes for box in self._boxes.values())
            while held > _CACHE_BYTES or len(self._boxes) > 256:
                held -= self._boxes.popitem(last=False)[1].nbytes
        return values


_RECENT = _RecentBoxes()


class _Cached:
    """A reader that keeps whole chunks for a while, as the next view is usually near the last."""

    def __init__(self, whole: ArrayReader) -> None:
        self.shape, self.dtype, self.chunks = whole.shape, whole.dtype, whole.chunks
        self.fingerprint, self._whole = whole.fingerprint, whole

    def read(self, region: Region) -> np.ndarray:
        start = np.floor_divide(region.start, self.chunks) * self.chunks
        stop = np.minimum(-(np.negative(region.stop) // self.chunks) * self.chunks, self.shape)
        box = Region(tuple(start.tolist()), tuple(stop.tolist()))
        if box.size * self.dtype.itemsize > _CACHE_BYTES * 2 // 3:
            box = region
        return _RECENT.read(self._whole, box)[region.relative_to(box).slices]


def cached(image: Image) -> Image:
    """The same image, whose latest reads stay in memory."""
    return image.like(replace(image.stored, pixels=_Cached(image.stored.pixels)))


def contains(outer: Region, inner: Region) -> bool:
    limits = zip(outer.start, inner.start, inner.stop, outer.stop, strict=True)
    return all(a <= b and c <= d for a, b, c, d in limits)


def shown_shape(image: Image) -> Shape:
    """The image's shape without its channels, which are layers of their own."""
    return tuple(n for axis, n in image.sizes.items() if axis != "c")


def is_costly(image: Image) -> bool:
    """Whether showing a whole plane of it, or all of it in 3D, would decode too much."""
    depth = math.prod(image.spatial_chunks[:-2])
    plane, volume = math.prod(image.spatial_shape[-2:]), math.prod(image.spatial_shape)
    return depth * plane > _MAX_PLANE_VOXELS or volume > _MAX_VOLUME_VOXELS


def pyramid(levels: Sequence[Image], channel: int) -> list[LazyArray]:
    """One channel of the stored ``levels``, and of coarser ones that skip voxels, if need be.

    All but the last have every slice, since napari would round to the wrong coarse one.
    """
    shape, last = levels[0].spatial_shape, levels[-1]
    plans = [(level, 1) for level in levels]
    if len(levels) > 1 or is_costly(last):
        plans += [(last, step) for step in _halvings(last.spatial_shape)[1:]]
    arrays: list[LazyArray] = []
    for number, (level, step) in enumerate(plans):
        indices = [np.arange(0, n, step) for n in level.spatial_shape[-2:]]
        if len(shape) == 3:
            depth = level.spatial_shape[0]
            is_thumbnail = 0 < number == len(plans) - 1
            every = np.minimum(np.arange(shape[0]) // round(shape[0] / depth), depth - 1)
            indices.insert(
                0, np.arange(0, depth, -(-depth // THUMBNAIL)) if is_thumbnail else every
            )
        frames = (level.n_frames,) * ("t" in level.axes)
        read = partial(_read, level if is_costly(level) and step > 1 else cached(level), channel)
        dtype = np.dtype("u1") if level.dtype == bool else level.dtype
        own = (*frames, *map(len, indices))
        if not arrays or math.prod(own) < arrays[-1].size:  # as napari demands
            arrays.append(LazyArray(own, dtype, partial(read, indices, dtype, step > 1)))
    return arrays


def drawn_pyramid(
    image: Image, draw: Callable[[np.ndarray, Region], np.ndarray]
) -> list[LazyArray]:
    """Levels of bytes that cover ``image``. ``draw(steps, box)`` gives a box of one of them."""
    shape = shown_shape(image)
    # At least two, or napari would take labels for its own brush to paint on.
    levels = np.array([(1,) * (len(shape) - 2) + (n, n) for n in sorted({2, *_halvings(shape)})])
    if "z" in image.axes:
        levels[-1, -3] = -(-shape[-3] // THUMBNAIL)
    shapes = (-(np.negative(shape) // levels)).tolist()
    return [
        LazyArray(tuple(own), np.dtype("u1"), partial(draw, steps))
        for own, steps in zip(shapes, levels, strict=True)
    ]


def _halvings(shape: Shape) -> list[int]:
    """The steps 1, 2, 4, ..., up to one that makes a plane a thumbnail."""
    return [2**n for n in range(((max(shape[-2:]) - 1) // THUMBNAIL).bit_length() + 1)]


def _read(
    image: Image,
    channel: int,
    indices: Sequence[np.ndarray],
    dtype: np.dtype,
    skips: bool,
    box: Region,
) -> np.ndarray:
    """The voxels at ``indices[box]``. A level that ``skips`` is read only for a short time."""
    ndim, result = len(indices), np.zeros(box.shape, dtype)
    frames = range(box.start[0], box.stop[0]) if "t" in image.axes else range(1)
    wanted = [own[span] for own, span in zip(indices, box.slices[-ndim:], strict=True)]
    cell = grouped_chunks([image], _CELL_VOXELS) if skips else image.spatial_shape
    cuts = (np.flatnonzero(np.diff(own // n)) + 1 for own, n in zip(wanted, cell, strict=True))
    edges = [np.r_[0, cut, len(own)] for cut, own in zip(cuts, wanted, strict=True)]
    off_centre = reduce(np.maximum.outer, [np.abs(e[1:] + e[:-1] - e[-1]) for e in edges])
    deadline = time.monotonic() + min(box.size / _VOXELS_A_SECOND, _MAX_SECONDS)
    for number, part in enumerate(np.argsort(off_centre, axis=None)):
        if number and time.monotonic() > deadline:
            if box.size > THUMBNAIL**2:
                warnings.warn(_no_pyramid(image), SepdaskWarning, stacklevel=1)
            break
        index = np.unravel_index(part, off_centre.shape)
        here = tuple(slice(e[i], e[i + 1]) for e, i in zip(edges, index, strict=True))
        picks = [own[span] for own, span in zip(wanted, here, strict=True)]
        region = Region(tuple(int(p[0]) for p in picks), tuple(int(p[-1]) + 1 for p in picks))
        for frame, out in zip(frames, result.reshape(-1, *box.shape[-ndim:]), strict=True):
            values = image.read(region, channels=[channel], frame=frame)[0]
            for axis, pick in enumerate(picks):
                if len(pick) != values.shape[axis]:
                    values = values.take(pick - pick[0], axis)
            out[here] = values
    return result


def _no_pyramid(image: Image) -> str:
    return (
        f"{image.name} has no level that is coarse enough for this view, so only the middle is "
        "shown. Zoom in, or give it a pyramid with `sepdask convert`."
    )
