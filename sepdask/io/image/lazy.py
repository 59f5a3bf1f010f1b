"""Convert an Image to a lazy xarray array, and recognise such an array again.

xarray and dask.array take over a second to import, which a job on files need not spend.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from dask.base import tokenize

from sepdask.geometry import Region, Shape
from sepdask.io.image.image import Image

if TYPE_CHECKING:
    import xarray as xr

_CHUNK_VOXELS = 2**23
_ENCODING_KEY = "sepdask_source"


def to_xarray(source: Image) -> xr.DataArray:
    import dask.array as da
    import xarray as xr

    chunk = dict(zip(source.spatial_axes, grouped_chunks([source], _CHUNK_VOXELS), strict=True))
    chunk |= {"t": 1, "c": source.n_channels}
    data = da.from_array(
        _Sliceable(source),
        chunks=tuple(chunk[axis] for axis in source.axes),
        name=f"open-image-{tokenize(source.fingerprint())}",
        fancy=True,  # without which dask reads a whole chunk for any slice of it
        meta=np.empty((0,) * len(source.axes), source.dtype),
    )
    array = xr.DataArray(data, dims=tuple(source.axes), coords=_coordinates(source))
    array.name = None  # xarray would take dask's token
    array.encoding[_ENCODING_KEY] = (source, data.name)
    return array


def unmodified_source(array: xr.DataArray) -> Image | None:
    """Return the Image that ``array`` was made from, or None if it has been modified."""
    import xarray as xr

    source, dask_name = array.encoding.get(_ENCODING_KEY, (None, None))
    if source is None or array.chunks is None or array.data.name != dask_name:
        return None
    same_coordinates = xr.Coordinates(_coordinates(source)).identical(array.coords)
    return source if same_coordinates and array.dims == tuple(source.axes) else None


def _coordinates(source: Image) -> dict[str, xr.Variable]:
    import xarray as xr

    return {
        axis: xr.Variable(
            axis,
            source.origin.get(axis, 0.0) + step * np.arange(source.sizes[axis]),
            {"units": source.units[axis]} if axis in source.units else {},
        )
        for axis, step in source.scale.items()
        if axis != "c"
    }


def grouped_chunks(sources: Sequence[Image], voxels: int) -> Shape:
    """Return a box of whole stored chunks, close to a cube, of at most about ``voxels``.

    The sources have one shape. If no such box covers a chunk of each, the largest chunk decides.
    """
    stored, shape = [source.spatial_chunks for source in sources], sources[0].spatial_shape
    chunk = np.max(stored, axis=0).tolist()
    if math.prod(chunk) > voxels:
        chunk = list(max(stored, key=math.prod))
    while math.prod(chunk) * 2 <= voxels and chunk != list(shape):
        axis = min((i for i, n in enumerate(shape) if chunk[i] < n), key=chunk.__getitem__)
        chunk[axis] = min(2 * chunk[axis], shape[axis])
    return tuple(chunk)


class _Sliceable:
    """An Image with the interface that ``dask.array.from_array`` needs, steps included."""

    def __init__(self, source: Image) -> None:
        self.source = source
        self.shape = tuple(source.sizes.values())
        self.ndim = len(self.shape)
        self.dtype = source.dtype

    def __getitem__(self, key: tuple[Any, ...]) -> np.ndarray:
        if any(np.ndim(k) for k in key):  # lists of indices, taken from the whole of their axes
            values = self[tuple(slice(None) if np.ndim(k) else k for k in key)]
            kept = [k for k in key if np.ndim(k) or isinstance(k, slice)]
            for axis, k in enumerate(kept):
                values = values.take(k, axis) if np.ndim(k) else values
            return values
        key = (*key, *[slice(None)] * (self.ndim - len(key)))
        picks = [range(size)[k] for k, size in zip(key, self.shape, strict=True)]
        spans = [range(p, p + 1) if isinstance(p, int) else p for p in picks]
        shape = [len(p) for p in picks if isinstance(p, range)]
        if 0 in shape:
            return np.empty(shape, self.dtype)
        by_axis = dict(zip(self.source.axes, spans, strict=True))
        spatial = [by_axis[axis] for axis in self.source.spatial_axes]
        box = Region(tuple(min(s) for s in spatial), tuple(max(s) + 1 for s in spatial))
        steps = (slice(None), *(slice(None, None, s.step) for s in spatial))
        frames = [
            self.source.read(box, channels=by_axis.get("c"), frame=frame)[steps]
            for frame in by_axis.get("t", [0])
        ]
        return np.stack(frames).reshape(shape)
