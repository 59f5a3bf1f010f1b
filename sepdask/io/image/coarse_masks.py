"""A mask at a coarser resolution, read as if it had its image's shape.

Each voxel takes the mask's voxel in which its centre lies. That is found with whole numbers from
the voxel's index in the image, so it cannot depend on what else is read with it.
"""

import math
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

import numpy as np

from sepdask.errors import InputError
from sepdask.geometry import Region, Shape
from sepdask.io.image.axes import MICROMETRES
from sepdask.io.image.image import Image, RawImage, read_mask
from sepdask.io.image.views import underlying

# A mask that is coarser by less than this along an axis has more likely been cropped.
_MIN_RATIO = Fraction(6, 5)


@dataclass(frozen=True)
class _Axis:
    """Maps the image's index ``i`` to the mask's, ``floor(i * step + start)``, below ``length``."""

    step: Fraction
    start: Fraction
    length: int

    def indices(self, first: int, stop: int) -> np.ndarray:
        unit = math.lcm(self.step.denominator, self.start.denominator)
        places = np.arange(first, stop, dtype=np.int64) * int(self.step * unit)
        return ((places + int(self.start * unit)) // unit).clip(0, self.length - 1)


class _StretchedReader:
    """Reads a coarse mask at the image's resolution, as booleans or with its ``values``."""

    def __init__(
        self, coarse: Image, axes: list[_Axis], shape: Shape, values: bool = False
    ) -> None:
        self.coarse, self.axes, self.values = coarse, axes, values
        self.shape: Shape = (coarse.n_frames, *shape)
        self.dtype: np.dtype = coarse.dtype if values else np.dtype(bool)
        self.chunks: Shape = (1, *coarse.spatial_chunks)

    def under(self, region: Region, frame: int) -> tuple[np.ndarray, list[np.ndarray]]:
        """Return the mask's voxels under ``region``, and the index into them along each axis."""
        indices = list(map(_Axis.indices, self.axes, region.start, region.stop))
        box = Region(tuple(int(i[0]) for i in indices), tuple(int(i[-1]) + 1 for i in indices))
        if self.values:
            return self.coarse.read(box, frame=frame)[0], [i - i[0] for i in indices]
        return read_mask(self.coarse, box, frame), [i - i[0] for i in indices]

    def read(self, region: Region) -> np.ndarray:
        """Read a region of one frame, which is all that an Image asks for."""
        if not region.size:
            return np.zeros(region.shape, self.dtype)
        values, indices = self.under(Region(region.start[1:], region.stop[1:]), region.start[0])
        # The last axis first, while the array is small: the others copy whole rows.
        for axis in reversed(range(values.ndim)):
            values = values.take(indices[axis], axis)
        return values[None]

    def fingerprint(self) -> dict[str, Any]:
        return {"coarse": self.coarse.fingerprint()}


def is_known_outside(mask: Image | None, region: Region, frame: int) -> bool:
    """Whether a coarse mask shows, without being stretched, that ``region`` is outside it."""
    pixels = None if mask is None else mask.stored.pixels
    return isinstance(pixels, _StretchedReader) and not pixels.under(region, frame)[0].any()


def unstretched(mask: Image) -> Image:
    """``mask`` as it is stored, before it was stretched to an image's shape."""
    pixels = underlying(mask.stored.pixels)
    return pixels.coarse if isinstance(pixels, _StretchedReader) else mask


def stored_indices(mask: Image, box: Region) -> list[np.ndarray]:
    """For each axis, the index in `unstretched` that each index in ``box`` takes."""
    if isinstance(pixels := mask.stored.pixels, _StretchedReader):
        return list(map(_Axis.indices, pixels.axes, box.start, box.stop))
    return list(map(np.arange, box.start, box.stop))


def stored_shape(mask: Image) -> Shape:
    """The spatial shape of ``mask`` as it is stored."""
    return unstretched(mask).spatial_shape


def with_values(mask: Image) -> Image:
    """Return ``mask`` with its stored values, which stretching otherwise turns to booleans."""
    if not isinstance(pixels := mask.stored.pixels, _StretchedReader):
        return mask
    valued = _StretchedReader(pixels.coarse, pixels.axes, pixels.shape[1:], values=True)
    return Image(RawImage(valued, mask.name, mask.location), axes=mask.axes)


def stretched(mask: Image, image: Image) -> Image:
    """Return ``mask`` at the shape of ``image``, or refuse it if it covers another field."""
    small, large = mask.spatial_shape, image.spatial_shape
    if "region" in (mask.stored.provenance or {}):
        raise _refusal(mask, image, "it is a preview of a region")
    if len(small) != len(large):
        raise _refusal(mask, image, "it has other axes")
    if any(m > n for m, n in zip(small, large, strict=True)):
        raise _refusal(mask, image, "it is larger along an axis")
    if any(m < n < _MIN_RATIO * m for m, n in zip(small, large, strict=True)):
        raise _refusal(mask, image, "it is so nearly the same along an axis that it looks cropped")
    axes = _by_coordinates(mask, image) or _by_shape(mask, image)
    stored = RawImage(_StretchedReader(mask, axes, large), mask.name, mask.location)
    return Image(stored, axes="t" + image.spatial_axes)


def _by_shape(mask: Image, image: Image) -> list[_Axis]:
    small, large = mask.spatial_shape, image.spatial_shape
    if _is_cut_out(mask):
        raise _refusal(mask, image, "it is a copy of a region")
    if not _has_square_pixels(small, large):
        swapped = (*small[:-2], small[-1], small[-2])
        if _has_square_pixels(swapped, large) or _has_square_pixels(small[::-1], large):
            raise _refusal(mask, image, "it looks transposed, and declares no voxel size to tell")
        sides = list(zip(small[-2:], large[-2:], strict=True))
        if any(m == n for m, n in sides) and not all(_is_binned(m, n) for m, n in sides):
            raise _refusal(mask, image, "it looks cropped, and declares no voxel size to tell")
    if small[-2:] == large[-2:] and not _is_binned(small[0], large[0]):
        raise _refusal(mask, image, "it looks cropped in z, and declares no voxel size to tell")
    return [_Axis(Fraction(m, n), Fraction(m, 2 * n), m) for m, n in zip(small, large, strict=True)]


def _is_cut_out(mask: Image) -> bool:
    """Whether `convert` copied it from a box of something larger."""
    job: Any = (mask.stored.provenance or {}).get("job", {})
    return job.get("kind") == "convert" and "region" in job["image"]["pixels"]


def _has_square_pixels(small: Shape, large: Shape) -> bool:
    """Whether one ratio gives both y and x, rounded up or down."""
    (m_y, m_x), (n_y, n_x) = small[-2:], large[-2:]
    return (m_y - 1) * n_x < (m_x + 1) * n_y and (m_x - 1) * n_y < (m_y + 1) * n_x


def _is_binned(small: int, large: int) -> bool:
    factor = round(large / small)
    return small in (large // factor, -(-large // factor))


def _by_coordinates(mask: Image, image: Image) -> list[_Axis] | None:
    """Align the mask by voxel sizes and origins, or return None if they are not comparable."""
    if mask.voxel_size is None or _has_units(mask) != _has_units(image):
        return None
    axes = []
    for axis, m, n in zip(image.spatial_axes, mask.spatial_shape, image.spatial_shape, strict=True):
        (size, origin), (mask_size, mask_origin) = _placing(image, axis), _placing(mask, axis)
        step = size / mask_size if mask_size else math.inf
        # In the mask's voxels from its edge. One with no origin starts at the image's edge.
        edge = 0.0
        if axis in mask.origin and mask_size:
            edge = (origin - mask_origin) / mask_size + (1 - step) / 2
        if not (abs(edge) < 1 and abs(edge + n * step - m) < 1 + abs(edge)):
            if image.voxel_size is None:  # so the mask's scale need not count the image's voxels
                return None
            raise _refusal(
                mask,
                image,
                f"by their voxel sizes and origins, along {axis} the image runs from {edge:.4g} "
                f"to {edge + n * step:.4g} of the mask's {m} voxels",
            )
        # The nearest simple fractions, so that the rounding of 0.1 moves no boundary.
        start = Fraction(edge + step / 2).limit_denominator(10**4)
        axes.append(_Axis(Fraction(step).limit_denominator(10**6), start, m))
    return axes


def _has_units(source: Image) -> bool:
    return any(axis in source.units for axis in source.spatial_axes)


def _placing(source: Image, axis: str) -> tuple[float, float]:
    """A voxel's size and the first one's centre, in micrometres where the unit is known."""
    unit = MICROMETRES.get(source.units.get(axis, ""), 1.0)
    return source.scale.get(axis, 1.0) * unit, source.origin.get(axis, 0.0) * unit


def _refusal(mask: Image, image: Image, reason: str) -> InputError:
    return InputError(
        f"The shape of the mask ({mask.name}) is {mask.spatial_shape}, but that of {image.name} "
        f"is {image.spatial_shape}, and they cannot be taken for one field: {reason}. Give a "
        "mask of the same shape, or a coarser one of the same extent with its axes in that order."
    )
