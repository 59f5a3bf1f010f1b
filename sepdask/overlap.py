"""Applies a NumPy function that needs a halo to dask and xarray arrays."""

from __future__ import annotations

import sys
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from sepdask.errors import InputError
from sepdask.geometry import Region, Shape


@dataclass(frozen=True)
class Stencil:
    """A computation in which each output voxel depends on the input within ``halo``.

    ``fill(data, region, out)`` takes ``data`` (C, *spatial) and writes ``out``, which is float32
    (n_outputs, *region.shape). It continues ``data`` past its edges by itself, so dask only has
    to supply the neighbours, and SciPy's modes that dask lacks work too. Any ``arguments``
    are passed to it first. With a dask array, they may be delayed. If ``is_located``, it also
    gets ``origin=``, the index in the whole array of the first voxel of ``data``.
    """

    name: str
    fill: Callable[..., None]
    halo: Shape
    n_outputs: int
    periodic: bool = False
    is_located: bool = False

    def __call__(self, array: Any, *arguments: Any, out: np.ndarray | None = None) -> Any:
        """Map (C, *batch, *spatial) to (n_outputs, *batch, *spatial), lazily for dask."""
        if not is_dask(array):
            return self._on_region(
                array, Region.whole(array.shape[-len(self.halo) :]), out, arguments
            )
        return map_located(
            self._on_block,
            array,
            (0,) * (array.ndim - len(self.halo)) + self.halo,
            dtype=np.dtype(np.float32),
            name=self.name,
            n_outputs=self.n_outputs,
            periodic=self.periodic,
            arguments=arguments,
        )

    def _on_region(
        self,
        data: np.ndarray,
        region: Region,
        out: np.ndarray | None,
        arguments: Sequence[Any],
        origin: Shape | None = None,
    ) -> np.ndarray:
        batch = data.shape[1 : -len(self.halo)]
        if out is None:
            out = np.empty((self.n_outputs, *batch, *region.shape), np.float32)
        located = {"origin": origin or (0,) * len(self.halo)} if self.is_located else {}
        if region.size:
            for index in np.ndindex(batch):
                self.fill(*arguments, data[:, *index], region, out[:, *index], **located)
        return out

    def _on_block(
        self, data: np.ndarray, box: Region, region: Region, *arguments: Any
    ) -> np.ndarray:
        inner, ndim = region.relative_to(box), len(self.halo)
        inner = Region(inner.start[-ndim:], inner.stop[-ndim:])
        return self._on_region(data, inner, None, arguments, box.start[-ndim:])


def map_located(
    function: Callable[..., np.ndarray],
    array: Any,
    halo: Shape,
    *,
    dtype: np.dtype,
    name: str,
    n_outputs: int | None = None,
    periodic: bool = False,
    arguments: Sequence[Any] = (),
) -> Any:
    """Lazily map a dask array to one of the same shape, by a function that knows where it is.

    ``function(data, box, region)`` returns the result in ``region``, given the ``data`` in ``box``,
    which is that region and its halo. Both are over every axis of the whole array. With
    ``n_outputs``, the function gets all of the first axis and returns that many along it. If
    ``periodic``, the halo wraps around on each axis that has several chunks. Any ``arguments``,
    which may be delayed, are passed last.
    """
    import dask.array as da

    chunks, depth = _chunks_and_depth(array.chunks, halo)
    if n_outputs is not None:
        chunks = ((array.shape[0],), *chunks[1:])
    return da.map_overlap(
        _LocatedFunction(function, chunks, depth, periodic),
        array.rechunk(chunks),
        depth=depth,
        boundary="periodic" if periodic else "none",
        trim=False,
        chunks=chunks if n_outputs is None else ((n_outputs,), *chunks[1:]),
        meta=np.empty((0,) * array.ndim, dtype),
        token=name,
        arguments=arguments,
    )


@dataclass(frozen=True)
class _LocatedFunction:
    function: Callable[..., np.ndarray]
    chunks: tuple[Shape, ...]
    depth: Shape
    periodic: bool

    def __call__(
        self, data: np.ndarray, arguments: Sequence[Any], block_id: Shape = ()
    ) -> np.ndarray:
        start = tuple(sum(c[:i]) for c, i in zip(self.chunks, block_id, strict=True))
        stop = tuple(a + c[i] for a, c, i in zip(start, self.chunks, block_id, strict=True))
        region = Region(start, stop)
        shape = [sum(c) for c in self.chunks]
        box = region.padded(self.depth) if self.periodic else region.grown(self.depth, shape)
        return self.function(np.asarray(data), box, region, *arguments)


def _chunks_and_depth(chunks: Sequence[Shape], halo: Shape) -> tuple[tuple[Shape, ...], Shape]:
    merged = tuple(_at_least(c, h) for c, h in zip(chunks, halo, strict=True))
    # An axis in one piece has no neighbours, and dask refuses a depth above its length.
    return merged, tuple(h if len(c) > 1 else 0 for c, h in zip(merged, halo, strict=True))


def _at_least(chunks: Shape, minimum: int) -> Shape:
    """Merge neighbouring chunks until each can supply a whole halo."""
    merged = [0]
    for chunk in chunks:
        if merged[-1] >= max(minimum, 1):
            merged.append(0)
        merged[-1] += chunk
    if len(merged) > 1 and merged[-1] < max(minimum, 1):
        merged[-2:] = [merged[-2] + merged[-1]]
    return tuple(merged)


def is_dask(array: Any) -> bool:
    # Importing it takes a second, and whoever holds such an array has done so already.
    return isinstance(array, getattr(sys.modules.get("dask.array"), "Array", ()))


def is_xarray(array: Any) -> bool:
    return isinstance(array, getattr(sys.modules.get("xarray"), "DataArray", ()))


def real_array(array: Any) -> Any:
    """Return the NumPy or dask array in ``array``. A chunked array on disk becomes lazy."""
    if is_xarray(array):
        array = array.data
    if isinstance(array, np.ma.MaskedArray):
        raise InputError("The array is masked, which filters cannot honour. Pass array.filled(0).")
    if not is_dask(array) and getattr(array, "chunks", None):
        import dask.array as da

        array = da.from_array(array)
    if not is_dask(array):
        array = np.asarray(array)
    if array.dtype.kind in "USO":
        raise InputError("Expected an array of numbers. To read a file, use sepdask.open_image.")
    if array.dtype.kind not in "biuf":
        raise InputError(f"The array holds {array.dtype}, but must hold real numbers.")
    if any(np.isnan(n) for n in array.shape):
        raise InputError("The array's shape is unknown. Call compute_chunk_sizes() on it first.")
    return array


def like(
    original: Any, result: Any, dim: str, labels: Sequence[int], dims: Sequence[Hashable]
) -> Any:
    """Return ``result`` (dim, *dims), with the coordinates of ``original`` if it is a DataArray."""
    if not is_xarray(original):
        return result
    coords = {name: c for name, c in original.coords.items() if set(c.dims) <= set(dims)}
    return type(original)(result, dims=(dim, *dims), coords={**coords, dim: list(labels)})
