"""Finds the zero padding that stitching leaves, and continues the image into it as past an edge.

A voxel is padding if it is 0 in every channel and lies in a run of zeros along y or x. That, and
the value that it gets, depend only on voxels within `Padding.margin`, so blocks do not show.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from sepdask.geometry import Region, Shape

_MIN_RUN = 8  # a power of two
_MAX_DEPTH = 20  # bounds the extra reading for a wide halo
# Of the non-zero voxels, the share that may touch padding: if there are other zeros, and if not.
_MAX_BORDER_SHARE, _MAX_CLEAN_BORDER_SHARE = 0.05, 0.33
_MIN_BORDER_HEIGHT = 0.4  # of the median of all non-zero values


@dataclass(frozen=True)
class Padding:
    """Padding is mirrored to the depth of ``halo``, and beyond holds each channel's ``fill``."""

    halo: Shape
    fill: tuple[float, ...]

    @property
    def margin(self) -> Shape:
        """How far beyond a box `read` may look."""
        runs = _run_margin(len(self.halo))
        return tuple(2 * depth + run for depth, run in zip(self._depths, runs, strict=True))

    @property
    def _depths(self) -> Shape:
        return tuple(min(reach, _MAX_DEPTH) for reach in self.halo)

    def read(
        self, read: Callable[[Region], np.ndarray], box: Region, shape: Shape
    ) -> tuple[np.ndarray, np.ndarray | None]:
        """The data (C, *box.shape) with its padding filled, and where that is (None if nowhere).

        ``read`` gives any region of an image of ``shape``. ``box`` includes the job's halo.
        """
        data, padding = read_and_find(read, box, shape)
        if padding is None or padding.all():
            return data, padding
        outer = box.grown(self.margin, shape)
        data, inner = np.array(read(outer), order="C"), box.relative_to(outer).slices
        unfilled = find_padding(data)
        assert unfilled is not None
        for axis in reversed(range(len(shape))):
            _mirror(data, unfilled, axis, self._depths[axis])
        for channel, value in zip(data, self.fill, strict=True):
            np.copyto(channel, value, where=unfilled, casting="unsafe")
        return data[:, *inner], padding


def read_filled(
    padding: Padding | None, read: Callable[[Region], np.ndarray], box: Region, shape: Shape
) -> tuple[np.ndarray, np.ndarray | None]:
    """As `Padding.read`; or without ``padding``, the data as it is."""
    return (read(box), None) if padding is None else padding.read(read, box, shape)


def read_and_find(
    read: Callable[[Region], np.ndarray], box: Region, shape: Shape
) -> tuple[np.ndarray, np.ndarray | None]:
    """The data in ``box`` as it is, and where it is padding (None if nowhere)."""
    outer = box.grown(_run_margin(len(shape)), shape)
    data, inner = read(outer), box.relative_to(outer).slices
    padding = find_padding(data)
    return data[:, *inner], None if padding is None or not padding[inner].any() else padding[inner]


def find_padding(data: np.ndarray) -> np.ndarray | None:
    """Where ``data`` (C, *spatial) has runs of zeros, or None if nowhere."""
    if data.dtype.kind in "ui" and data.size and data[0].min() > 0:  # usual, and needs no memory
        return None
    zero = data[0] == 0
    for channel in data[1:]:
        zero &= channel == 0
    if not zero.any():
        return None
    padding = _in_runs(zero) | _in_runs(zero.swapaxes(-1, -2)).swapaxes(-1, -2)
    return padding if padding.any() else None


def zeros_are_padding(boxes: Iterable[np.ndarray]) -> bool:
    """Whether runs of zeros would be padding in an image with these sampled boxes (C, *spatial).

    They are real where zeros are mingled with other values, or the image fades into them.
    """
    others, borders, n_stray = [np.empty(0)], [np.empty(0)], 0
    for data in boxes:
        height = np.abs(data, dtype=float).max(axis=0)
        others.append(height[height > 0])
        if (padding := find_padding(data)) is not None:
            borders.append(height[_beside(padding) & (height > 0)])
            n_stray += int(np.count_nonzero((height == 0) & ~padding))
    other, border = np.concatenate(others), np.concatenate(borders)
    if not border.size:
        return True
    is_steep = np.median(border) > _MIN_BORDER_HEIGHT * np.median(other)
    limit = _MAX_CLEAN_BORDER_SHARE if n_stray < border.size / 10 else _MAX_BORDER_SHARE
    return bool(is_steep and border.size < limit * other.size)


def _run_margin(ndim: int) -> Sequence[int]:
    return (0, _MIN_RUN - 1, _MIN_RUN - 1)[-ndim:]


def _in_runs(zero: np.ndarray) -> np.ndarray:
    """A morphological opening along the last axis, in steps that double."""
    steps = [1 << power for power in range(_MIN_RUN.bit_length() - 1)]
    starts = zero
    for step in steps:
        starts = starts[..., step:] & starts[..., :-step]
    runs = np.zeros_like(zero)
    runs[..., : starts.shape[-1]] = starts
    for step in steps:
        runs[..., step:] |= runs[..., :-step]
    return runs


def _beside(padding: np.ndarray) -> np.ndarray:
    near = np.zeros_like(padding)
    for target, source in ((near, padding), (near.swapaxes(-1, -2), padding.swapaxes(-1, -2))):
        target[..., 1:] |= source[..., :-1]
        target[..., :-1] |= source[..., 1:]
    return near


def _mirror(data: np.ndarray, unfilled: np.ndarray, axis: int, depth: int) -> None:
    """Reflect the contiguous ``data`` along an axis, ``depth`` into ``unfilled``. Changes both."""
    values, empty, was_empty = data.reshape(len(data), -1), unfilled.ravel(), unfilled.flatten()
    length, stride = unfilled.shape[axis], int(np.prod(unfilled.shape[axis + 1 :]))
    before = np.ravel_multi_index(np.nonzero(np.diff(unfilled, axis=axis)), unfilled.shape)
    # A front starts at each last voxel before the padding, and moves on until it meets another.
    fronts = {1: before[~empty[before]], -1: before[empty[before]] + stride}
    sources = dict(fronts)

    def moved(places: np.ndarray, step: int) -> np.ndarray:
        """One voxel on, or the same place at the end of the axis."""
        index = places // stride % length + step
        return np.where((index >= 0) & (index < length), places + step * stride, places)

    for _ in range(depth):
        for step in (1, -1):
            target = moved(fronts[step], step)
            target, source = target[empty[target]], sources[step][empty[target]]
            values[:, target], empty[target] = values[:, source], False
            further = moved(source, -step)
            fronts[step], sources[step] = target, np.where(was_empty[further], source, further)
