"""The stored images that a lazy array is computed from."""

import io
import pickle
from contextlib import suppress
from typing import Any

import cloudpickle
import numpy as np
import zarr
from zarr.storage import MemoryStore

from sepdask.io.image.image import Image, RawImage
from sepdask.io.readers.zarr.images import read_zarr, read_zarr_node


def stored_behind(source: Image) -> list[RawImage]:
    """The zarr arrays and opened images in a lazy ``source``'s graph, in a fixed order.

    Files that the user's own functions open cannot be seen.
    """
    if source.location is not None:
        return []
    finder = _Finder()
    # Pickling visits every object, whatever the layout of this Dask version's graphs.
    with suppress(pickle.PicklingError, TypeError):
        finder.dump(source.stored.pixels)
    return sorted(finder.found.values(), key=lambda stored: stored.name)


class _Finder(cloudpickle.Pickler):
    def __init__(self) -> None:
        super().__init__(io.BytesIO())
        self.found: dict[int, RawImage] = {}

    def persistent_id(self, value: Any) -> int | None:
        if isinstance(value, RawImage) and value.location is not None:
            self.found[id(value)] = value
        elif isinstance(value, zarr.Array):
            if id(value) not in self.found and not isinstance(value.store, MemoryStore):
                self.found[id(value)] = _read(value)
        elif not isinstance(value, np.ndarray):
            return None
        return 0


def _read(array: zarr.Array) -> RawImage:
    stored = read_zarr_node(array, None)
    # Dask opens local paths through fsspec, which hides when the files changed.
    if stored.name.startswith("file://"):
        return read_zarr(stored.name.removeprefix("file://"), None)
    return stored
