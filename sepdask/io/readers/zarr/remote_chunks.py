"""Read a zarr array's chunks at a URL: all the shards' indices at once, then all the ranges."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass

import numpy as np

from sepdask.errors import InputError
from sepdask.geometry import Region, Shape
from sepdask.io.output.arrays import ABSENT
from sepdask.io.readers.files import cell_part, cells_in, damaged, paste
from sepdask.io.readers.zarr.chunks import ChunkFiles
from sepdask.storage.locations import Url
from sepdask.storage.ranges import Span, concurrently, read_ranges


@dataclass(frozen=True)
class RemoteChunks(ChunkFiles):
    folder: Url

    def read(self, region: Region) -> np.ndarray:
        out = np.full(region.shape, self._fill, self.chunk.dtype.newbyteorder("="))
        cells = list(cells_in(region, self.file_shape))
        size = (self.index or self.chunk).nbytes
        fetched = concurrently(self._chunk_or_index, cells, lambda _: size)
        wanted: list[tuple[Span, Shape]] = []
        is_any_absent = False
        for cell, content in zip(cells, fetched, strict=True):
            with _naming(self._file(cell)):
                if content is None:
                    is_any_absent = True
                elif self.index is None:
                    paste(self.chunk.decode(content), cell, self.file_shape, region, out)
                else:
                    wanted += sorted(self._spans(self.index.decode(content), cell, region))
        pieces = read_ranges(span for span, _ in wanted)
        for span, cell in wanted:
            with _naming(span.place):
                paste(self.chunk.decode(next(pieces)), cell, self.chunk.shape, region, out)
        if is_any_absent:
            confirm_present(self.folder, self.metadata.zarr_format)
        return out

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
        return None

    def _spans(
        self, places: np.ndarray, shard: Shape, region: Region
    ) -> Iterator[tuple[Span, Shape]]:
        file = self._file(shard)
        for cell in cells_in(cell_part(shard, self.file_shape, region), self.chunk.shape):
            within = tuple(i % n for i, n in zip(cell, places.shape, strict=False))
            offset, length = places[within].tolist()
            if not offset == length == ABSENT:
                yield Span(file, offset, offset + length), cell


def confirm_present(array: Url, zarr_format: int) -> None:
    """A store says the same of a chunk that was never written as of a bucket that has gone."""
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
