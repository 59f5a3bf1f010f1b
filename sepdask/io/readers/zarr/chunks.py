"""Read a zarr array's chunk files directly, in the calling thread.

zarr's own pipeline goes through one event loop per process, and reads an empty shard as fill and
a truncated blosc chunk as whatever follows it in memory. This is faster, and raises on both.
"""

from __future__ import annotations

import math
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, BinaryIO

import numcodecs
import numpy as np
import zarr
from numcodecs import blosc
from numcodecs.compat import ensure_bytes, ensure_contiguous_ndarray

from sepdask.geometry import Grid, Region, Shape
from sepdask.io.output.arrays import ZARR2_COMPRESSOR
from sepdask.io.output.formats import OME_04, OME_05
from sepdask.io.readers.files import cell_part, cells_in, damaged, paste
from sepdask.io.readers.zarr.own_shards import RecordedShards
from sepdask.io.sharding import chunk_span, without_checksum
from sepdask.kernels import buffers
from sepdask.storage.locations import Location

_BLOSC_HEADER = 16
_Decoder = Callable[[Any], Any]


def _decode_blosc(data: Any) -> Any:
    data = ensure_bytes(data)
    if len(data) < _BLOSC_HEADER or int.from_bytes(data[12:16], "little") > len(data):
        raise ValueError("it is cut short")
    return blosc.decompress(data)


_DECODERS: dict[str, _Decoder] = {
    "blosc": _decode_blosc,
    "crc32c": without_checksum,
    "gzip": numcodecs.GZip().decode,
    "zstd": numcodecs.Zstd().decode,
}


@dataclass(frozen=True)
class _Encoding:
    """How one chunk, or a shard's index, becomes an array."""

    shape: Shape
    dtype: np.dtype
    decoders: Sequence[_Decoder]
    order: Any = "C"

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    @property
    def checked_size(self) -> int:
        """The stored size in bytes, if its only codecs are checksums, as for a shard's index."""
        return self.nbytes + 4 * len(self.decoders)

    def decode(self, data: Any) -> np.ndarray:
        for decoder in self.decoders:
            data = decoder(data)
        values = ensure_contiguous_ndarray(data).view(self.dtype)
        if values.size != math.prod(self.shape):
            raise ValueError(f"it holds {values.size} of {math.prod(self.shape)} values")
        return values.reshape(self.shape, order=self.order)


@dataclass(frozen=True)
class ChunkFiles:
    folder: Location
    metadata: Any
    file_shape: Shape  # of a shard, or of a chunk if there are no shards
    chunk: _Encoding
    index: _Encoding | None = None
    index_at_start: bool = False
    recorded: RecordedShards | None = None

    def read(self, region: Region) -> np.ndarray:
        out = buffers.empty(region.shape, self.chunk.dtype.newbyteorder("="))
        for cell in cells_in(region, self.file_shape):
            part = cell_part(cell, self.file_shape, region)
            path = self.folder / self.metadata.encode_chunk_key(cell)
            try:
                with path.open("rb", buffering=0) as file:
                    if self.index is None:
                        values = self.chunk.decode(self._checked(cell, file.read()))
                        paste(values, cell, self.file_shape, region, out)
                    else:
                        view = out[part.relative_to(region).slices]
                        self._read_shard(file, self.index, part, view)
            except FileNotFoundError:
                if not self.folder.is_dir():
                    raise damaged(self.folder, "it has gone") from None
                self._refuse_if_lost(cell, path)
                out[part.relative_to(region).slices] = self._fill
            except MemoryError:
                raise
            except Exception as error:  # each codec has its own type
                raise damaged(f"The chunk {path}", error) from error
        return out

    def _refuse_if_lost(self, cell: Shape, file: Location) -> None:
        if self.recorded and not self.recorded.is_empty(self._number(cell)):
            cause = "it is missing; run `sepdask verify --repair`, then rerun its job"
            raise damaged(f"The {'shard' if self.index else 'chunk'} {file}", cause) from None

    def _checked(self, cell: Shape, content: bytes) -> bytes:
        """Return ``content`` after checking it against the record of one of our 0.4 outputs."""
        if self.recorded and self.recorded.contradicts(self._number(cell), content):
            raise ValueError(
                "it is not what sepdask wrote; run `sepdask verify --repair`, then rerun its job. "
                "To keep an edit instead, delete the folder 'sepdask' in the output"
            )
        return content

    def _number(self, cell: Shape) -> int:
        return int(np.ravel_multi_index(cell, Grid(self.metadata.shape, self.file_shape).counts))

    @property
    def _fill(self) -> Any:
        return self.metadata.fill_value or 0

    def _read_shard(self, file: BinaryIO, index: _Encoding, part: Region, out: np.ndarray) -> None:
        size = os.fstat(file.fileno()).st_size
        index_size = index.checked_size
        if size < index_size:
            raise ValueError("it is cut short")
        file.seek(0 if self.index_at_start else size - index_size)
        places = index.decode(file.read(index_size))
        for cell in cells_in(part, self.chunk.shape):
            if (span := chunk_span(places, cell)) is None:
                out[cell_part(cell, self.chunk.shape, part).relative_to(part).slices] = self._fill
            elif span[1] > size:
                raise ValueError("its index points past its end")
            else:
                file.seek(span[0])
                stored = file.read(span[1] - span[0])
                paste(self.chunk.decode(stored), cell, self.chunk.shape, part, out)


def chunk_files(array: zarr.Array, folder: Location, kind: type[ChunkFiles]) -> ChunkFiles | None:
    """A direct reader for ``array``, or None if its codecs are ones to leave to zarr."""
    metadata: Any = array.metadata
    if metadata.zarr_format == 2:
        stages = [metadata.compressor, *reversed(metadata.filters or ())]
        decoders = [_DECODERS.get(codec.codec_id, codec.decode) for codec in stages if codec]
        if any(codec and codec.codec_id == "crc32c" for codec in stages):
            return None  # numcodecs' version may put the checksum first
        encoding = _Encoding(array.chunks, array.dtype, decoders, metadata.order)
        may_be_ours = metadata.compressor and metadata.compressor.get_config() == ZARR2_COMPRESSOR
        recorded = RecordedShards.of(folder, OME_04) if may_be_ours else None
        return kind(folder, metadata, array.chunks, encoding, recorded=recorded)
    codecs = [codec.to_dict() for codec in metadata.codecs]
    if [codec["name"] for codec in codecs] != ["sharding_indexed"] or array.shards is None:
        chunk = _encoding(codecs, array.chunks, array.dtype)
        return kind(folder, metadata, array.chunks, chunk) if chunk else None
    sharding = codecs[0]["configuration"]
    counts = tuple(s // c for s, c in zip(array.shards, array.chunks, strict=True))
    chunk = _encoding(sharding["codecs"], array.chunks, array.dtype)
    index = _encoding(sharding["index_codecs"], (*counts, 2), np.dtype(np.uint64))
    if chunk is None or index is None:
        return None
    at_start = sharding["index_location"] == "start"
    recorded = RecordedShards.of(folder, OME_05)
    return kind(folder, metadata, array.shards, chunk, index, at_start, recorded)


def _encoding(codecs: Sequence[dict[str, Any]], shape: Shape, dtype: np.dtype) -> _Encoding | None:
    first, *others = codecs
    if first["name"] != "bytes" or any(codec["name"] not in _DECODERS for codec in others):
        return None
    is_big = first.get("configuration", {}).get("endian") == "big"
    decoders = [_DECODERS[codec["name"]] for codec in reversed(others)]
    return _Encoding(shape, dtype.newbyteorder(">" if is_big else "<"), decoders)
