"""An image at another spacing: computed as it is read, from the pyramid level that fits."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np

from sepdask.errors import InputError
from sepdask.geometry import Region
from sepdask.io.image.image import Image, RawImage, read_mask
from sepdask.io.image.opening import as_image
from sepdask.kernels.resize import Resize

_MAX_LEVEL_EXCESS = 1.1  # a level may be this much coarser than is wanted


class _ResampledReader:
    """Has the axes of ``source``, in canonical order. A mask is inside where half a voxel is."""

    def __init__(self, source: Image, resize: Resize, *, is_mask: bool) -> None:
        self.source, self.resize, self.is_mask = source, resize, is_mask
        leading = [source.sizes[axis] for axis in source.axes if axis in "tc"]
        self.shape, self.dtype = (*leading, *resize.shape), np.dtype("?" if is_mask else "f4")
        chunks = zip(source.spatial_chunks, resize.steps, strict=True)
        self.chunks = (*[1] * len(leading), *(max(round(n / step), 1) for n, step in chunks))

    def read(self, region: Region) -> np.ndarray:
        """Read a region of one frame, which is all that an Image asks for."""
        source, ndim = self.source, len(self.resize.shape)
        spans = dict(zip(source.axes, map(range, region.start, region.stop), strict=True))
        channels, frame = spans.get("c", range(1)), spans.get("t", range(1))[0]
        box = Region(region.start[-ndim:], region.stop[-ndim:])
        out = np.empty((len(channels), *box.shape), self.dtype)
        for piece in self.resize.pieces(box):
            under, here = self.resize.source_box(piece), piece.relative_to(box).slices
            if self.is_mask:
                out[0][here] = (
                    self.resize.interpolate(read_mask(source, under, frame), piece) >= 0.5
                )
            else:
                data = source.read(under, channels=channels, frame=frame)
                with np.errstate(invalid="ignore", over="ignore"):  # the job reports such values
                    out[:, *here] = self.resize.interpolate(data, piece)
        return out.reshape(region.shape)

    def fingerprint(self) -> dict[str, Any]:
        grid = {"steps": list(self.resize.steps), "starts": list(self.resize.starts)}
        return grid | {"of": self.source.fingerprint()}


def resampled(
    image: Image, steps: Sequence[float], *, level: Image | None = None, is_mask: bool = False
) -> Image:
    """Return a view with one voxel for ``steps`` of ``image``, along its last axes.

    ``level`` is a coarser level of the image's pyramid, to read in its place.
    """
    resize = wanted = Resize.of(image.spatial_shape, steps)
    if level is not None:
        factors, corner = _placing(level, image)
        own, starts = (tuple(a.tolist()) for a in (wanted.steps / factors, -corner / factors))
        resize = replace(wanted, source_shape=level.spatial_shape, steps=own, starts=starts)
    reader = _ResampledReader(level or image, resize, is_mask=is_mask)
    pairs = zip(image.spatial_axes, wanted.steps, strict=True)
    scale = {image.axes.index(a): image.scale[a] * step for a, step in pairs if a in image.scale}
    stored = RawImage(
        reader,
        f"{image.name} (resampled)",
        image.location,
        scale=scale,
        units={image.axes.index(axis): unit for axis, unit in image.units.items()},
        channel_names=image.channel_names,
    )
    return Image(stored, axes=image.axes)


def fitting_level(
    item: Any, image: Image, steps: Sequence[float], axes: str | None
) -> Image | None:
    """The coarsest level of ``item`` below ``image`` with voxels of up to about ``steps``."""
    found, wanted = None, Resize.of(image.spatial_shape, steps).steps
    with suppress(InputError):  # it has no more levels
        for number in itertools.count(image.stored.level + 1) if image.stored.has_levels else ():
            level = as_image(item, axes=axes, level=number)
            if level.axes != image.axes or level.n_channels != image.n_channels:
                break
            factors, corner = _placing(level, image)
            ends = corner + factors * level.spatial_shape - image.spatial_shape
            is_same_field = (np.abs([corner, ends]) <= factors).all() and (factors > 1).any()
            if not is_same_field or (factors > _MAX_LEVEL_EXCESS * np.maximum(wanted, 1)).any():
                break
            found = level
    return found


def _placing(level: Image, image: Image) -> tuple[np.ndarray, np.ndarray]:
    """The size of a level's voxels, and where its corner lies, both in the image's voxels."""
    sizes, coarse, origin, coarse_origin = (
        np.array([values.get(axis, default) for axis in image.spatial_axes])
        for values, default in [
            (image.scale, 1.0),
            (level.scale, 1.0),
            (image.origin, 0.0),
            (level.origin, 0.0),
        ]
    )
    factors, shifts = np.round(coarse / sizes, 6), (coarse_origin - origin) / sizes
    # Most writers bin their levels, and leave out the shift of the first voxel's centre.
    return factors, np.where(shifts, np.round(shifts + (1 - factors) / 2, 6), 0.0)
