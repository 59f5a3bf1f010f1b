"""Read a zarr array: straight from its files where its codecs allow, and else through zarr."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import numpy as np
import zarr

from sepdask.errors import InputError
from sepdask.geometry import Grid, Region, Shape
from sepdask.io.image.differences import changed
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
from sepdask.io.readers.zarr.separators import as_stored, separator_of
from sepdask.io.readers.zarr.versions import ChunkListing, list_chunks, probe_versions
from sepdask.storage.locations import file_stamp

# Evenly spaced samples, which the fingerprints in stored outputs depend on.
_LOCAL_SAMPLE, _REMOTE_SAMPLE = 4096, 32
_RANDOM_PROBES = 64


class ZarrReader:
    def __init__(self, array: zarr.Array) -> None:
        self.folder = folder_of(array)
        self.array = array = as_stored(array, self.folder)
        self.listing: ChunkListing | None = None
        self.shape: Shape = array.shape
        self.dtype = array.dtype
        self.chunks: Shape = array.chunks
        self.grid = Grid(self.shape, array.shards or self.chunks)  # of files
        self.url = url_of(array)
        place = self.folder or self.url
        kind = ChunkFiles if self.folder else RemoteChunks
        self.files = chunk_files(array, place, kind) if place else None

    def read(self, region: Region) -> np.ndarray:
        values = self._read(region)
        if self.listing is not None and self.folder is not None:
            for key in map(self.array.metadata.encode_chunk_key, cells_in(region, self.grid.cell)):
                if change := self.listing.change_of(self.folder, key):
                    reason = f"the chunk {key} was {change}"
                    raise changed(self.folder, reason, is_suspect=not self.checks_every_read)
        return values

    def _read(self, region: Region) -> np.ndarray:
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
        file_shape = self.grid.cell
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
        """A quick hash of the metadata and of some local chunk files. `list_chunks` sees more."""
        metadata = self.array.metadata
        layout = {k: v for k, v in metadata.to_dict().items() if k != "attributes"}
        digest = hashlib.sha256(json.dumps(layout, sort_keys=True, default=str).encode())
        if isinstance(store := self.array.store, ArchiveStore):
            digest.update(repr(store.stamp).encode())
        if self.folder is not None:
            for key in self._keys(self._evenly_spaced(_LOCAL_SAMPLE)):
                path = self.folder / key
                digest.update(repr(path.exists() and file_stamp(path)).encode())
        return {"array": location_of(self.array), "sha256": digest.hexdigest()}

    def list_chunks(self) -> ChunkListing | None:
        """The chunk files that exist now, or None if the store cannot be listed."""
        if (place := self.folder or self.url) is None:
            return None
        is_flat = separator_of(self.array.metadata) == "."
        try:
            return list_chunks(place, self.grid.counts, is_flat=is_flat)
        except OSError as error:
            raise unreadable(place, error) from None

    def expect(self, listing: ChunkListing | None) -> None:
        """Make later reads fail where they meet a chunk that is no longer as it was listed."""
        self.listing = listing
        if isinstance(self.files, RemoteChunks):
            self.files = replace(self.files, listing=listing)

    @property
    def checks_every_read(self) -> bool:
        """Whether every read is checked against the listing of chunks."""
        return self.folder is not None and self.listing is not None and self.listing.is_complete

    @property
    def is_callers_store(self) -> bool:
        """Whether the caller opened the store, which can then be neither listed nor reopened."""
        return not (self.folder or self.url or isinstance(self.array.store, ArchiveStore))

    def probe_chunks(self) -> dict[str, str]:
        """The versions of a few remote chunks; more if the store could not be listed."""
        if self.url is None and not self.is_callers_store:
            return {}
        numbers = list(self._evenly_spaced(_REMOTE_SAMPLE))
        if self.listing is None:
            # Specimens lie in the middle more often than at the edges.
            spots = np.random.default_rng(0).triangular(
                0, 0.5, 1, (_RANDOM_PROBES, len(self.shape))
            )
            cells = (spots * self.grid.counts).astype(int)
            numbers += np.ravel_multi_index(tuple(cells.T), self.grid.counts).tolist()
        return probe_versions(self.url or self.array.store_path, self._keys(sorted(set(numbers))))

    def _evenly_spaced(self, most: int) -> range:
        return range(0, len(self.grid), -(-len(self.grid) // most))

    def _keys(self, numbers: Iterable[int]) -> list[str]:
        cells = (tuple(map(int, np.unravel_index(n, self.grid.counts))) for n in numbers)
        return list(map(self.array.metadata.encode_chunk_key, cells))
