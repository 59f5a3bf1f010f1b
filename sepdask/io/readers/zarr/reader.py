"""A zarr array's pixels: straight from its files where its codecs allow, and else through zarr."""

from __future__ import annotations

import hashlib
import json
from typing import Any

import numpy as np
import zarr

from sepdask.errors import InputError
from sepdask.geometry import Grid, Region, Shape
from sepdask.io.readers.files import (
    cell_part,
    cells_in,
    damaged,
    unreadable,
)
from sepdask.io.readers.zarr.archive import ArchiveStore
from sepdask.io.readers.zarr.chunks import ChunkFiles, chunk_files
from sepdask.io.readers.zarr.nodes import folder_of, location_of, url_of
from sepdask.io.readers.zarr.remote_chunks import RemoteChunks, confirm_present
from sepdask.storage.locations import file_stamp

_MAX_FILES_STAMPED = 4096


class ZarrReader:
    def __init__(self, array: zarr.Array) -> None:
        self.array = array
        self.shape: Shape = array.shape
        self.dtype = array.dtype
        self.chunks: Shape = array.chunks
        self.folder = folder_of(array)
        self.url = url_of(array)
        place = self.folder or self.url
        kind = ChunkFiles if self.folder else RemoteChunks
        self.files = chunk_files(array, place, kind) if place else None

    def read(self, region: Region) -> np.ndarray:
        if self.files is not None:
            return self.files.read(region)
        try:
            values = np.asarray(self.array[region.slices])
        except MemoryError:
            raise
        except Exception:  # each store and codec has its own type, and none names the chunk
            values = self._read_file_by_file(region)
        if self.url is not None:
            confirm_present(self.url, self.array.metadata.zarr_format)
        return values

    def _read_file_by_file(self, region: Region) -> np.ndarray:
        out = np.empty(region.shape, self.dtype)
        file_shape = self.array.shards or self.chunks
        for cell in cells_in(region, file_shape):
            part = cell_part(cell, file_shape, region)
            try:
                out[part.relative_to(region).slices] = self.array[part.slices]
            except InputError:
                raise
            except Exception as error:
                name = f"The chunk {self.array.metadata.encode_chunk_key(cell)}"
                describe = damaged if isinstance(error, ValueError | RuntimeError) else unreadable
                raise describe(f"{name} of {location_of(self.array)}", error) from error
        return out

    def fingerprint(self) -> dict[str, Any]:
        """The metadata and, on a file system, the stamps of evenly spread chunk files."""
        metadata = self.array.metadata
        layout = {k: v for k, v in metadata.to_dict().items() if k != "attributes"}
        digest = hashlib.sha256(json.dumps(layout, sort_keys=True, default=str).encode())
        if isinstance(store := self.array.store, ArchiveStore):
            digest.update(repr(store.stamp).encode())
        if self.folder is not None:
            for key in self.spread_keys(_MAX_FILES_STAMPED):
                path = self.folder / key
                digest.update(repr(path.exists() and file_stamp(path)).encode())
        return {"array": location_of(self.array), "sha256": digest.hexdigest()}

    def spread_keys(self, most: int) -> list[str]:
        """The keys of evenly spread chunk files."""
        grid = Grid(self.shape, self.array.shards or self.chunks)
        numbers = range(0, len(grid), -(-len(grid) // most))
        cells = (tuple(map(int, np.unravel_index(number, grid.counts))) for number in numbers)
        return list(map(self.array.metadata.encode_chunk_key, cells))
