"""An image that can be read in pieces, whatever holds it."""

from __future__ import annotations

import copy
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Protocol

import numpy as np

from sepdask.errors import InputError, UnreadableError, without_credentials
from sepdask.geometry import Region, Shape
from sepdask.io.image.axes import CANONICAL, MICROMETRES, choose_axes
from sepdask.io.image.axis_names import refuse_series
from sepdask.io.readers.files import unreadable
from sepdask.storage.retries import with_retries


class ArrayReader(Protocol):
    """An array in its stored axis order. Picklable, thread-safe, and holds no open file."""

    shape: Shape
    dtype: np.dtype
    chunks: Shape  # the unit that is decoded

    def read(self, region: Region) -> np.ndarray: ...

    def fingerprint(self) -> dict[str, Any]: ...


@dataclass(frozen=True)
class RawImage:
    """An array and its metadata as a reader found them. Mappings are by stored axis number."""

    pixels: ArrayReader
    name: str
    location: str | None = None
    axis_names: Sequence[str | None] | None = None
    scale: Mapping[int, float] = field(default_factory=dict)
    origin: Mapping[int, float] = field(default_factory=dict)
    units: Mapping[int, str] = field(default_factory=dict)
    has_levels: bool = False
    provenance: Mapping[str, Any] | None = None  # the root attribute "sepdask" of our own outputs
    level: int = 0  # which one of a pyramid this is
    channel_names: Sequence[str] | None = None
    channel_colours: Sequence[str | None] | None = None  # as RRGGBB


class Image:
    """An image with axes in canonical order: a subsequence of ``tczyx``.

    ``scale``, ``origin`` and ``units`` are by axis, and hold only what the file declares.
    """

    def __init__(self, stored: RawImage, *, axes: str | None = None) -> None:
        self.stored = stored
        self.opened = stored  # which views of this image keep
        self.has_given_voxel_size = False
        self.name = without_credentials(stored.name)
        self.location = stored.location
        shape, dtype = stored.pixels.shape, stored.pixels.dtype
        if dtype.kind not in "buif":
            raise InputError(f"{self.name} holds {dtype}, but an image holds real numbers.")
        self.dtype = dtype.newbyteorder("=")
        if 0 in shape:
            raise InputError(f"{self.name} is empty: its shape is {shape}.")
        if axes is None:
            refuse_series(self.name, stored.axis_names or (), shape, self.location is not None)
        self.positions = choose_axes(shape, stored.axis_names, axes, self.name)
        if axes is None and self._is_a_padded_plane():
            del self.positions["z"]
        self._describe(stored)

    def like(self, stored: RawImage) -> Image:
        """Return an image of other pixels or metadata, with the same meaning for its axes."""
        other = copy.copy(self)
        other._describe(stored)
        return other

    def with_voxel_size(self, voxel_size: Any) -> Image:
        """Return the image with this spacing, in micrometres. A unitless origin counts voxels."""
        stored = self.stored
        scale, origin, units = dict(stored.scale), dict(stored.origin), dict(stored.units)
        for axis, step in zip(self.spatial_axes, self._checked_size(voxel_size), strict=True):
            i = self.positions[axis]
            if i in origin:
                origin[i] *= MICROMETRES.get(units.get(i, "")) or step / (scale.get(i) or 1.0)
            scale[i], units[i] = step, "micrometer"
        resized = self.like(replace(stored, scale=scale, origin=origin, units=units))
        resized.has_given_voxel_size = True
        return resized

    def _checked_size(self, voxel_size: Any) -> list[float]:
        try:
            steps = [] if isinstance(voxel_size, str) else list(map(float, voxel_size))
        except (TypeError, ValueError):
            steps = []
        if len(steps) != len(self.spatial_axes) or not all(0 < step < math.inf for step in steps):
            raise InputError(
                f"voxel_size is {voxel_size!r}, but must be a positive number of micrometres for "
                f"each of the axes {', '.join(self.spatial_axes)} of {self.name}."
            )
        return steps

    def _describe(self, stored: RawImage) -> None:
        self.stored, shape = stored, stored.pixels.shape
        self.axes = "".join(axis for axis in CANONICAL if axis in self.positions)
        self.stored_axes = "".join(sorted(self.axes, key=self.positions.__getitem__))
        self.sizes = {axis: shape[self.positions[axis]] for axis in self.axes}
        self.spatial_axes = "zyx" if "z" in self.axes else "yx"
        self.spatial_shape: Shape = tuple(self.sizes[axis] for axis in self.spatial_axes)
        self.spatial_chunks: Shape = tuple(
            min(stored.pixels.chunks[self.positions[axis]], self.sizes[axis])
            for axis in self.spatial_axes
        )
        self.n_channels = self.sizes.get("c", 1)
        self.n_frames = self.sizes.get("t", 1)
        self.scale: dict[str, float] = self._by_axis(stored.scale)
        self.origin: dict[str, float] = self._by_axis(stored.origin)
        self.units: dict[str, str] = self._by_axis(stored.units)
        names = tuple(stored.channel_names or ())
        self.channel_names = names if len(names) == self.n_channels else None

    def __repr__(self) -> str:
        return f"Image({self.name!r}, {self.sizes}, {self.dtype})"

    @property
    def voxel_size(self) -> tuple[float, ...] | None:
        """The spacing along the spatial axes, in micrometres if the units are known; or None."""
        if not all(axis in self.scale for axis in self.spatial_axes):
            return None
        size = tuple(
            self.scale[axis] * MICROMETRES.get(self.units.get(axis, ""), 1.0)
            for axis in self.spatial_axes
        )
        # OME-Zarr requires a scale, so writers that know none put ones without a unit.
        has_units = any(axis in self.units for axis in self.spatial_axes)
        return size if has_units or set(size) != {1.0} else None

    def read(
        self, region: Region, *, channels: Sequence[int] | None = None, frame: int = 0
    ) -> np.ndarray:
        """Return (channels, *region.shape). It may be a view of the user's array: do not write."""
        wanted = list(range(self.n_channels) if channels is None else channels)
        self._check_bounds(region, wanted, frame)
        first, last = min(wanted), max(wanted)
        if wanted == list(range(first, last + 1)):
            return self._read_box(region, first, last + 1, frame)
        if self.stored.pixels.chunks[self.positions["c"]] == 1:
            return np.concatenate([self._read_box(region, c, c + 1, frame) for c in wanted])
        return self._read_box(region, first, last + 1, frame)[[c - first for c in wanted]]

    def fingerprint(self) -> dict[str, Any]:
        """JSON that is equal when a rerun sees the same input."""
        return {
            "location": self.location,
            "axes": {axis: self.positions[axis] for axis in self.axes},
            "shape": list(self.sizes.values()),
            "dtype": self.dtype.name,
            "scale": self.scale,
            "origin": self.origin,
            "units": self.units,
            "pixels": self.stored.pixels.fingerprint(),
        }

    def _is_a_padded_plane(self) -> bool:
        """Whether a z axis of length 1 is only there because the writer always adds one."""
        return (
            "z" in self.positions
            and self.stored.pixels.shape[self.positions["z"]] == 1
            and self.stored.axis_names is not None
            and self.location is not None
            and self.stored.provenance is None
        )

    def _by_axis(self, values: Mapping[int, Any]) -> dict[str, Any]:
        return {a: values[self.positions[a]] for a in self.axes if self.positions[a] in values}

    def _check_bounds(self, region: Region, channels: list[int], frame: int) -> None:
        limits = zip(region.start, region.stop, self.spatial_shape, strict=True)
        if not all(0 <= start <= stop <= size for start, stop, size in limits):
            raise InputError(f"Region {region} is outside {self.name}, {self.spatial_shape}.")
        if not channels or not all(0 <= channel < self.n_channels for channel in channels):
            raise InputError(
                f"Channels {channels} were asked for, but those of {self.name} "
                f"are numbered from 0 to {self.n_channels - 1}."
            )
        if not 0 <= frame < self.n_frames:
            raise InputError(f"{self.name} has {self.n_frames} frames, so no frame {frame}.")

    def _read_stored(self, region: Region) -> np.ndarray:
        try:
            return with_retries(lambda: self.stored.pixels.read(region))
        except UnreadableError as error:
            raise error from None  # a store's own message may hold a secret
        except OSError as error:
            raise unreadable(f"Region {region} of {self.name}", error) from None

    def _read_box(self, region: Region, first: int, stop: int, frame: int) -> np.ndarray:
        spans = dict(zip(self.spatial_axes, region.slices, strict=True))
        spans |= {"c": slice(first, stop), "t": slice(frame, frame + 1)}
        box = [slice(0, 1)] * len(self.stored.pixels.shape)
        for axis, position in self.positions.items():
            box[position] = spans[axis]
        data = self._read_stored(
            Region(tuple(span.start for span in box), tuple(span.stop for span in box))
        )
        data = np.moveaxis(data, [self.positions[a] for a in self.axes], range(len(self.axes)))
        return data.reshape(stop - first, *region.shape).astype(self.dtype, copy=False)


def stored_of(found: Image | RawImage) -> RawImage:
    """Return the RawImage of an Image, or the RawImage itself."""
    return found.stored if isinstance(found, Image) else found


def read_mask(mask: Image | None, region: Region, frame: int) -> np.ndarray:
    """Return where ``region`` is inside the mask, or all True for no mask. One frame serves all."""
    if mask is None:
        return np.ones(region.shape, bool)
    values = mask.read(region, frame=frame if mask.n_frames > 1 else 0)[0]
    legend = mask.stored.provenance or {}
    if legend.get("background"):  # our own segmentation, whose background need not be 0
        return (values != legend["background"]) & ((values != 0) | (0 in legend["classes"]))
    return values != 0
