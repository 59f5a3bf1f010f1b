"""Reader for NumPy, dask and xarray arrays."""

from __future__ import annotations

import hashlib
import itertools
import math
from collections.abc import Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np

from sepdask.errors import InputError
from sepdask.geometry import Region, Shape, axis_letter
from sepdask.io.image.axes import standard_unit
from sepdask.io.image.axis_names import standard_names
from sepdask.io.image.image import RawImage
from sepdask.io.readers.dask_cache import ChunkCache
from sepdask.overlap import is_dask

if TYPE_CHECKING:
    import dask.array as da
    import xarray as xr

_MAX_CACHED_CHUNK_BYTES = 2**30


class MemoryReader:
    """Reads a NumPy array."""

    def __init__(self, array: np.ndarray) -> None:
        self.array = array
        self.shape: Shape = array.shape
        self.dtype = array.dtype
        self.chunks: Shape = (1,) * array.ndim

    def read(self, region: Region) -> np.ndarray:
        return self.array[region.slices]

    def fingerprint(self) -> dict[str, Any]:
        digest = hashlib.sha256(self.dtype.str.encode())
        for index in np.ndindex(self.shape[:-2]):  # by planes, so that a view is never copied whole
            digest.update(np.ascontiguousarray(self.array[index]).view(np.uint8).data)
        return {"sha256": digest.hexdigest()}


class DaskReader:
    """Computes the chunks of a dask array as they are read, and caches them."""

    def __init__(self, array: da.Array) -> None:
        if any(np.isnan(size) for size in array.shape):
            raise InputError("The dask array's shape is unknown. Call compute_chunk_sizes() on it.")
        self.array = array
        self.shape: Shape = array.shape
        self.dtype = array.dtype
        self.chunks: Shape = tuple(max(sizes) for sizes in array.chunks)
        self._edges = [np.cumsum([0, *sizes]) for sizes in array.chunks]
        self._cache = ChunkCache(array)

    def read(self, region: Region) -> np.ndarray:
        if math.prod(self.chunks) * self.dtype.itemsize > _MAX_CACHED_CHUNK_BYTES:
            # Dask may be able to compute only the part that is asked for.
            return np.asarray(self.array[region.slices].compute(scheduler="sync"))
        out = np.empty(region.shape, self.dtype)
        spans = [
            range(edges.searchsorted(start, "right") - 1, edges.searchsorted(stop))
            for edges, start, stop in zip(self._edges, region.start, region.stop, strict=True)
        ]
        for index, values in self._cache.chunks(list(itertools.product(*spans))):
            corner = [int(edges[i]) for edges, i in zip(self._edges, index, strict=True)]
            shape = tuple(sizes[i] for sizes, i in zip(self.array.chunks, index, strict=True))
            if values.shape != shape or not np.can_cast(values.dtype, self.dtype, "same_kind"):
                raise InputError(
                    f"A chunk of the dask array is {values.shape} {values.dtype}, but is declared "
                    f"as {shape} {self.dtype}. Give map_blocks the right chunks and dtype."
                )
            chunk = Region.whole(shape).shifted(corner)
            part = Region(
                tuple(map(max, chunk.start, region.start)), tuple(map(min, chunk.stop, region.stop))
            )
            out[part.relative_to(region).slices] = values[part.relative_to(chunk).slices]
        return out

    def fingerprint(self) -> dict[str, Any]:
        return {"dask_name": self.array.name}


def read_array(array: Any) -> RawImage:
    if is_dask(array):
        return RawImage(DaskReader(array), "the dask array")
    if isinstance(array, np.ma.MaskedArray):
        raise InputError("A masked array was given. Pass array.filled(0), and its mask separately.")
    return RawImage(MemoryReader(np.asarray(array)), "the array")


def read_xarray(array: xr.DataArray) -> RawImage:
    """Read an xarray array: axes from its dimensions, and geometry from even coordinates."""
    names = standard_names(array.dims, array.shape)
    stored = RawImage(read_array(array.data).pixels, "the xarray array", None, names)
    given = {i: array.coords[dim] for i, dim in enumerate(array.dims) if dim in array.coords}
    coordinates = {i: (found.to_numpy(), found.attrs.get("units")) for i, found in given.items()}
    return with_coordinates(stored, coordinates)


def with_coordinates(
    stored: RawImage, coordinates: Mapping[int, tuple[np.ndarray, Any]]
) -> RawImage:
    """Add the spacing, origin and channel names given by (values, unit) for each axis."""
    scale, origin, units, channels = {}, {}, {}, None
    for position, (coordinate, named_unit) in coordinates.items():
        letter = axis_letter((stored.axis_names or ())[position])
        if letter == "c":
            if coordinate.dtype.kind in "OSUT":
                channels = [text_of(name) for name in coordinate]
        elif letter and (step := _even_step(coordinate)) is not None:
            scale[position], origin[position] = step, float(coordinate[0])
            if unit := standard_unit(named_unit):
                units[position] = unit
    return replace(stored, scale=scale, origin=origin, units=units, channel_names=channels)


def text_of(value: object) -> str:
    return value.decode(errors="replace") if isinstance(value, bytes) else str(value)


def _even_step(coordinate: np.ndarray) -> float | None:
    if coordinate.dtype.kind not in "uif" or coordinate.size < 2:
        return None
    steps = np.diff(coordinate.astype(np.float64))
    step = float(f"{steps.mean():.12g}")  # 0.33, not 0.33000000000000007
    return step if step > 0 and np.allclose(steps, step, rtol=1e-3, atol=0) else None
