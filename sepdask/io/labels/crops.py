"""Label images, and where each lies in the image that it labels."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np

from sepdask.errors import InputError, counted, whole_number
from sepdask.geometry import Region, Shape, axis_letter
from sepdask.io.image.axes import MICROMETRES, standard_unit
from sepdask.io.image.image import Image
from sepdask.io.image.label_values import refuse_intensities
from sepdask.io.image.opening import find_labels, fitting_axes, open_aligned
from sepdask.io.labels.stores import declared_names, stored_boxes
from sepdask.overlap import is_xarray

_MAX_MISALIGNMENT = 0.1  # voxels


class LabelSource(Protocol):
    """Labels for some or all of an image, in the image's own indices."""

    @property
    def names(self) -> Mapping[int, str]: ...

    @property
    def name(self) -> str: ...

    def boxes(self, *, with_zeros: bool) -> Iterator[tuple[int, Region]]:
        """Yield frames and boxes that hold every non-zero label, or ``with_zeros`` every label."""

    def read(self, region: Region, frame: int) -> tuple[Region, np.ndarray, np.ndarray] | None:
        """Return the part of ``region`` that it covers, its values, and where they are labels."""


@dataclass(frozen=True)
class Crop:
    """A label image whose first voxel is at ``start``. A 2D one may lie in a slice of a stack."""

    source: Image
    start: Shape
    first_frame: int = 0
    names: Mapping[int, str] = field(default_factory=dict)
    is_brushed: bool = False  # its format says that 0 is unlabelled

    @property
    def name(self) -> str:
        return self.source.name

    @property
    def box(self) -> Region:
        return self._placed(Region.whole(self.source.spatial_shape))

    def boxes(self, *, with_zeros: bool) -> Iterator[tuple[int, Region]]:
        stored = None if with_zeros else stored_boxes(self.source)
        if stored is None:
            whole = Region.whole(self.source.spatial_shape)
            stored = [(frame, whole) for frame in range(self.source.n_frames)]
        return ((self.first_frame + frame, self._placed(box)) for frame, box in stored)

    def read(self, region: Region, frame: int) -> tuple[Region, np.ndarray, np.ndarray] | None:
        part, frame = overlap(region, self.box), frame - self.first_frame
        if part is None or not 0 <= frame < self.source.n_frames:
            return None
        own, ndim = part.relative_to(self.box), len(self.source.spatial_shape)
        values = self.source.read(Region(own.start[-ndim:], own.stop[-ndim:]), frame=frame)
        values = values.reshape(part.shape)
        return part, values, values != 0 if self.is_brushed else np.ones(part.shape, bool)

    def _placed(self, box: Region) -> Region:
        extra = len(self.start) - len(box.start)
        return Region((0,) * extra + box.start, (1,) * extra + box.stop).shifted(self.start)


def overlap(a: Region, b: Region) -> Region | None:
    """Return the box that two have in common, if any."""
    part = Region(tuple(map(max, a.start, b.start)), tuple(map(min, a.stop, b.stop)))
    return part if min(part.shape) > 0 else None


def open_crop(
    item: Any, image: Image, declared: Image, offset: Any, *, axes: str | None, level: int | None
) -> Crop:
    """Open a label image and place it in ``image``.

    ``declared`` is ``image`` before any voxel size was given for it.
    """
    level = fitting_level(item, declared, axes, level)
    found = _opened(item, axes, level)
    refuse_intensities(
        found, "Check that the image and the labels are not swapped.", is_sparse=True
    )
    positions = _positions(found, item)
    has_place = set(image.spatial_axes) <= positions.keys()
    is_whole = found.spatial_shape == image.spatial_shape and (
        found.n_frames == image.n_frames or "t" not in positions
    )
    if offset is None and (is_whole or not has_place):
        return _whole(item, image, axes, level)
    _check_layout(found, image, axes)
    if offset is None:
        start = _start_from_coordinates(found, positions, (declared, image))
    else:
        start = _given_start(offset, image)
    if "t" not in start and found.n_frames != image.n_frames:
        raise InputError(
            f"The labels ({found.name}) have {counted(found.n_frames, 'frame')}, but "
            f"{image.name} has {image.n_frames}. Give an offset that begins with the frame "
            "(offsets=, --offset)."
        )
    corner = tuple(start[axis] for axis in image.spatial_axes)
    crop = Crop(found, corner, start.get("t", 0), declared_names(found))
    fits = 0 <= crop.first_frame <= image.n_frames - found.n_frames
    if not fits or overlap(crop.box, Region.whole(image.spatial_shape)) != crop.box:
        raise InputError(
            f"The labels ({found.name}) would lie at {crop.box} from frame {crop.first_frame}, "
            f"which goes outside {image.name}, {image.sizes}. Check their offset, and that they "
            "were painted at this level."
        )
    return crop


def _opened(item: Any, axes: str | None, level: int | None) -> Image:
    found = find_labels(item, level)
    if isinstance(found, Image):
        return found
    flat = axes and axes.replace("z", "")
    return Image(found, axes=fitting_axes(found, axes) or fitting_axes(found, flat))


def fitting_level(item: Any, image: Image, axes: str | None, level: int | None) -> int | None:
    """Return the level of the labels' pyramid that has the image's voxels, or else ``level``."""
    levels = [_opened(item, axes, None)]
    with suppress(InputError):  # it has no more levels
        while levels[-1].stored.has_levels and not _has_voxels_of(levels[-1], image):
            if (coarser := _opened(item, axes, len(levels))).stored.level != len(levels):
                break
            levels.append(coarser)
    if _has_voxels_of(levels[-1], image):
        return len(levels) - 1 or None
    # Without a spacing on both sides, only the shape can tell.
    if None in (levels[0].voxel_size, image.voxel_size) or not level:
        fitting = [
            n for n, found in enumerate(levels) if found.spatial_shape == image.spatial_shape
        ]
        return fitting[0] if fitting and level not in fitting else level
    return level


def _has_voxels_of(crop: Image, image: Image) -> bool:
    """Return whether ``crop`` declares the image's spacing, and is small enough to lie in it."""

    def is_like(axis: str) -> bool:
        own, theirs = (MICROMETRES.get(each.units.get(axis, "")) for each in (crop, image))
        if axis not in crop.scale or axis not in image.scale or (own is None) != (theirs is None):
            return False
        steps = crop.scale[axis] * (own or 1), image.scale[axis] * (theirs or 1)
        return crop.sizes[axis] <= image.sizes[axis] and math.isclose(*steps, rel_tol=1e-3)

    return all(is_like(axis) for axis in crop.spatial_axes if crop.sizes[axis] > 1)


def _whole(item: Any, image: Image, axes: str | None, level: int | None) -> Crop:
    try:
        source = open_aligned(item, image, "labels", axes=axes, level=level)
    except InputError as error:
        if not str(error).startswith("The shape of"):
            raise
        raise InputError(
            f"{error} If they are a crop, say where it begins (offsets=, --offset)."
        ) from None
    return Crop(source, (0,) * len(image.spatial_shape), names=declared_names(source))


def _check_layout(crop: Image, image: Image, axes: str | None) -> None:
    if crop.n_channels != 1 or len(crop.spatial_axes) > len(image.spatial_axes):
        raise InputError(
            f"The labels ({crop.name}) are {crop.sizes}, but must have one channel, and no more "
            f"spatial axes than {image.spatial_axes}. If they were misread, use axes= or --axes."
        )
    order = "".join(axis for axis in image.stored_axes if axis in crop.spatial_axes)
    if order != crop.spatial_axes and not (crop.stored.axis_names or axes):
        raise InputError(
            f"{image.name} is stored as {order}, and the labels ({crop.name}) could be {order} or "
            f"{crop.spatial_axes}. Name their axes, or say axes='{image.stored_axes}' (--axes) if "
            "they are stored as the image is."
        )


def _given_start(offset: Any, image: Image) -> dict[str, int]:
    axes = image.spatial_axes
    numbers = list(offset) if np.ndim(offset) == 1 else []
    if len(numbers) not in (len(axes), len(axes) + ("t" in image.axes)):
        raise InputError(
            f"An offset is {offset!r}, but must be a voxel's index along each of "
            f"{', '.join(axes)} in {image.name}{', perhaps after its frame' * ('t' in image.axes)}."
        )
    indices = (whole_number("An offset", number, minimum=0) for number in numbers)
    return dict(zip(("t" + axes)[-len(numbers) :], indices, strict=True))


@dataclass(frozen=True)
class _Position:
    """The first voxel's coordinate along an axis, and the step if there are more voxels."""

    origin: float
    step: float | None
    unit: str | None


def _positions(crop: Image, item: Any) -> dict[str, _Position]:
    """Return the crop's position by axis, even for axes that were dropped for having one voxel."""
    stored, positions = crop.stored, {}
    letters = {i: axis_letter(name) for i, name in enumerate(stored.axis_names or ())}
    for i, axis in (letters | {i: axis for axis, i in crop.positions.items()}).items():
        if axis and i in stored.origin:
            step = stored.scale.get(i, 1.0) if stored.pixels.shape[i] > 1 else None
            positions[axis] = _Position(stored.origin[i], step, stored.units.get(i))
    for name, values in item.coords.items() if is_xarray(item) else ():
        if (axis := axis_letter(name)) and values.size == 1 and values.dtype.kind in "uif":
            unit = standard_unit(values.attrs.get("units"))
            positions[axis] = _Position(float(values.item()), None, unit)
    return positions


def _start_from_coordinates(
    crop: Image, positions: Mapping[str, _Position], readings: Sequence[Image]
) -> dict[str, int]:
    """Return the index of the crop's first voxel, in the first of ``readings`` that it fits."""
    image = readings[0]
    axes = "t" * ("t" in positions and crop.n_frames != image.n_frames) + image.spatial_axes
    for reading in readings:
        start = {a: _index(positions[a], crop.sizes.get(a, 1), reading, a) for a in axes}
        if None not in start.values():
            return {axis: int(index or 0) for axis, index in start.items()}
    origin = {axis: positions[axis].origin for axis in axes}
    raise InputError(
        f"The labels ({crop.name}) have the shape {crop.spatial_shape}, the spacing {crop.scale} "
        f"and the origin {origin}, so their voxels are not those of {image.name}, which has "
        f"{image.spatial_shape}, {image.scale or 'none'} and {image.origin or 'none'}. Use the "
        "level that was painted (level=, --level), or give an offset (offsets=, --offset)."
    )


def _index(position: _Position, length: int, image: Image, axis: str) -> int | None:
    own, theirs = MICROMETRES.get(position.unit or ""), MICROMETRES.get(image.units.get(axis, ""))
    factor = own / theirs if own and theirs else 1.0
    step = image.scale.get(axis) or 1.0
    first = (position.origin * factor - image.origin.get(axis, 0.0)) / step
    drift = 0.0 if position.step is None else (position.step * factor / step - 1) * length
    on_grid = np.isfinite(first) and abs(first - round(first)) + abs(drift) <= _MAX_MISALIGNMENT
    return round(first) if on_grid else None
