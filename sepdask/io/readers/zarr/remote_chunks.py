"""Read a zarr array's chunks at a URL: all the shards' indices at once, then all the ranges."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace

import numpy as np

from sepdask.errors import InputError
from sepdask.geometry import Region, Shape
from sepdask.io.image.differences import changed
from sepdask.io.readers.files import cell_part, cells_in, damaged, paste
from sepdask.io.readers.zarr.chunks import ChunkFiles
from sepdask.io.readers.zarr.separators import with_other_separator
from sepdask.io.readers.zarr.versions import ChunkListing
from sepdask.io.sharding import chunk_span
from sepdask.storage.locations import Url
from sepdask.storage.ranges import Span, concurrently, read_ranges


@dataclass(frozen=True)
class RemoteChunks(ChunkFiles):
    folder: Url
    listing: ChunkListing | None = None

    def read(self, region: Region) -> np.ndarray:
        out, has_files = self._read(region)
        # Only zarr 2 lets a writer leave the separator out, and a URL may not allow a listing.
        if not has_files and self.metadata.zarr_format == 2 and not self.recorded:
            return replace(self, metadata=with_other_separator(self.metadata))._read(region)[0]
        return out

    def _read(self, region: Region) -> tuple[np.ndarray, bool]:
        """Return the values, and whether any of their files exists."""
        out = np.full(region.shape, self._fill, self.chunk.dtype.newbyteorder("="))
        cells = list(cells_in(region, self.file_shape))
        size = (self.index or self.chunk).nbytes
        fetched = concurrently(self._chunk_or_index, cells, lambda _: size)
        wanted: list[tuple[Span, Shape]] = []
        n_absent = 0
        for cell, content in zip(cells, fetched, strict=True):
            with _naming(self._file(cell)):
                if content is None:
                    n_absent += 1
                elif self.index is None:
                    paste(self.chunk.decode(content), cell, self.file_shape, region, out)
                else:
                    wanted += sorted(self._spans(self.index.decode(content), cell, region))
        pieces = read_ranges(span for span, _ in wanted)
        for span, cell in wanted:
            with _naming(span.place):
                paste(self.chunk.decode(next(pieces)), cell, self.chunk.shape, region, out)
        if n_absent:
            confirm_present(self.folder, self.metadata.zarr_format)
        return out, n_absent < len(cells)

    def _file(self, cell: Shape) -> Url:
        return self.folder / self.metadata.encode_chunk_key(cell)

    def _chunk_or_index(self, cell: Shape) -> bytes | None:
        file = self._file(cell)
        with _naming(file):
            with suppress(FileNotFoundError):
                if self.index is None:
                    return self._checked(cell, file.read_bytes())
                if self.index_at_start:
                    return file.read_range(0, self.index.checked_size)
                return file.read_end(self.index.checked_size)
            self._refuse_if_lost(cell, file)
        key = self.metadata.encode_chunk_key(cell)
        if self.listing is not None and self.listing.version_of(key) is not None:
            is_suspect = not self.listing.is_complete
            raise changed(self.folder, f"the chunk {key} was deleted", is_suspect=is_suspect)
        return None

    def _spans(
        self, places: np.ndarray, shard: Shape, region: Region
    ) -> Iterator[tuple[Span, Shape]]:
        file = self._file(shard)
        for cell in cells_in(cell_part(shard, self.file_shape, region), self.chunk.shape):
            if span := chunk_span(places, cell):
                yield Span(file, *span), cell


def confirm_present(array: Url, zarr_format: int) -> None:
    """Fail if the array's metadata is gone: a deleted array would otherwise read as zeros."""
    if not (array / ("zarr.json" if zarr_format == 3 else ".zarray")).exists():
        raise damaged(array, "it has gone")


@contextmanager
def _naming(file: object) -> Iterator[None]:
    try:
        yield
    except (InputError, MemoryError):
        raise
    except Exception as error:  # each codec has its own type
        raise damaged(f"The chunk {file}", error) from None
