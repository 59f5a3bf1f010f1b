"""SWC traces as labels: 1 along the tubes, drawn only where they are read."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from sepdask.errors import InputError
from sepdask.geometry import Region, Shape
from sepdask.io.image.axes import MICROMETRES
from sepdask.io.image.image import Image
from sepdask.io.labels.crops import overlap
from sepdask.io.labels.swc import SWC_SUFFIXES, read_swc

TRACE_UNITS = ("voxels", "micrometres")
# In pixels along x. An untraced neuron further off than the margin is not taken for background.
_MIN_RADIUS, _MARGIN = 1.5, 32
_LONGEST_PIECE, _BALLS_PER_PIECE = 2, 5
_MAX_PIECES = 10**7


@dataclass(frozen=True, eq=False)
class Trace:
    """Short pieces of tube: ``ends`` and ``radii`` are (pieces, 2, axes), in voxels.

    Only voxels within ``margin`` of a piece are labelled, or all if that is None.
    """

    name: str
    shape: Shape
    ends: np.ndarray
    radii: np.ndarray
    margin: np.ndarray | None
    names: Mapping[int, str] = field(default_factory=dict)

    def boxes(self, *, with_zeros: bool) -> Iterator[tuple[int, Region]]:
        whole = Region.whole(self.shape)
        if with_zeros and self.margin is None:
            return iter([(0, whole)])
        return ((0, box) for _, box in self._reaching(whole, self.margin if with_zeros else None))

    def read(self, region: Region, frame: int) -> tuple[Region, np.ndarray, np.ndarray] | None:
        values, near = np.zeros(region.shape, bool), np.full(region.shape, self.margin is None)
        if self.margin is not None:
            for _, box in self._reaching(region, self.margin):
                near[box.relative_to(region).slices] = True
        along = np.linspace(0, 1, _BALLS_PER_PIECE)[:, None]
        for piece, box in self._reaching(region, None):
            centres, radii = (a + along * (b - a) for a, b in (self.ends[piece], self.radii[piece]))
            steps = zip(np.ogrid[box.slices], centres.T, radii.T, strict=True)
            squares = sum(((index[..., None] - at) / radius) ** 2 for index, at, radius in steps)
            values[box.relative_to(region).slices] |= np.any(squares <= 1, axis=-1)
        return region, values, near

    def _reaching(self, region: Region, margin: np.ndarray | None) -> Iterator[tuple[int, Region]]:
        """Yield the pieces that come within ``margin`` of ``region``, each with its box in that."""
        reach = self.radii if margin is None else self.radii + margin
        starts = np.ceil((self.ends - reach).min(axis=1)).astype(int)
        stops = np.floor((self.ends + reach).max(axis=1)).astype(int) + 1
        for piece in np.flatnonzero(((starts < region.stop) & (stops > region.start)).all(axis=1)):
            box = Region(tuple(starts[piece].tolist()), tuple(stops[piece].tolist()))
            if part := overlap(box, region):
                yield int(piece), part


def is_trace(item: Any) -> bool:
    """Return whether ``item`` is the path of an SWC file."""
    return isinstance(item, str | os.PathLike) and os.fspath(item).lower().endswith(SWC_SUFFIXES)


def open_trace(
    item: Any, image: Image, offset: Any, *, units: str | None, is_complete: bool
) -> Trace:
    """Open an SWC file, shifted by ``offset`` voxels. If it ``is_complete``, the rest is 0."""
    name, axes = os.fspath(item), image.spatial_axes
    if image.n_frames > 1:
        raise InputError(f"A trace ({name}) has no time, but {image.name} has. Give one frame.")
    if units is None and image.voxel_size is not None:
        raise InputError(
            f"{name} does not say whether it is in voxels or micrometres, and tracers write both. "
            "Say which with trace_units= (--trace-units)."
        )
    if units == "micrometres" and image.voxel_size is None:
        raise InputError(
            f"{name} is in micrometres, but {image.name} declares no voxel size. "
            "Give it with voxel_size= (--voxel-size)."
        )
    points, radii, parents = read_swc(name)
    points, spacing = points[:, -len(axes) :], np.array(image.voxel_size or [1.0] * len(axes))
    if units == "micrometres":
        origin = [image.origin.get(a, 0) * MICROMETRES.get(image.units.get(a, ""), 1) for a in axes]
        points, radii = (points - origin) / spacing, radii / spacing[-1]
    points = points + shift_of(offset, axes)
    _check_inside(points, name, image, is_placed=offset is not None)
    per_pixel = spacing[-1] / spacing
    radii = np.maximum(np.maximum(radii, _MIN_RADIUS)[:, None] * per_pixel, 1)
    pieces = _cut(np.stack([points, radii]), parents, name)
    margin = None if is_complete else _MARGIN * per_pixel
    return Trace(name, image.spatial_shape, pieces[0], pieces[1], margin)


def shift_of(offset: Any, axes: str) -> np.ndarray:
    """Return an offset as voxels along ``axes``, which may be fractions or negative."""
    shift = np.zeros(len(axes)) if offset is None else np.asarray(offset)
    if shift.shape != (len(axes),) or shift.dtype.kind not in "uif" or not np.isfinite(shift).all():
        raise InputError(f"An offset is {offset!r}, but must be voxels along {', '.join(axes)}.")
    return shift


def _check_inside(points: np.ndarray, name: str, image: Image, *, is_placed: bool) -> None:
    share = ((points > -1) & (points < image.spatial_shape)).all(axis=1).mean()
    if share == 0 or (share < 0.9 and not is_placed):
        raise InputError(
            f"{1 - share:.0%} of the nodes of {name} lie outside {image.name}, "
            f"{image.spatial_shape}. Check the trace's units (trace_units=, --trace-units) and the "
            "level. If the image is a part of what was traced, shift the trace with offsets= "
            "(--offset), by 0 if need be."
        )


def _cut(nodes: np.ndarray, parents: np.ndarray, name: str) -> np.ndarray:
    """Cut edges into short pieces: points and radii (2, nodes, axes) to (2, pieces, 2, axes)."""
    changes = nodes[:, parents] - nodes
    counts = np.maximum(np.ceil(np.linalg.norm(changes[0], axis=1) / _LONGEST_PIECE), 1)
    if counts.sum() > _MAX_PIECES:
        raise InputError(
            f"{name} is more than {_LONGEST_PIECE * _MAX_PIECES:,} voxels long, which is the "
            "limit. Check its units, or give a part of it."
        )
    edge = np.repeat(np.arange(len(counts)), counts.astype(int))
    number = np.arange(len(edge)) - (np.cumsum(counts) - counts)[edge]
    along = (number[:, None] + [0, 1]) / counts[edge, None]
    return nodes[:, edge, None] + along[..., None] * changes[:, edge, None]
