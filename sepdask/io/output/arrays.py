"""An output's arrays: their metadata, and the bytes of one shard.

Shards are encoded here, not by zarr, because each is written exactly once and whole: this
is several times faster, and gives the bytes that the record of finished shards must checksum.
Zarr 2 has no shards, so there a "shard" is one chunk, which holds every channel.
"""

import itertools
import math
import operator
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numcodecs import blosc

from sepdask.geometry import Grid, Region, Shape
from sepdask.io.output.formats import OME_05, Documents, Format
from sepdask.io.sharding import (
    CHECKSUM_BYTES,
    chunk_span,
    encode_shard,
    trusted_index,
    with_checksum,
)
from sepdask.kernels.boxes import copy_box

_LITTLE_ENDIAN = {"name": "bytes", "configuration": {"endian": "little"}}
CHECKED_BYTES = [_LITTLE_ENDIAN, {"name": "crc32c"}]
_LZ4_LEVEL = 5
ZARR2_COMPRESSOR = {
    "id": "blosc",
    "cname": "lz4",
    "clevel": _LZ4_LEVEL,
    "shuffle": blosc.BITSHUFFLE,
    "blocksize": 0,
}


@dataclass(frozen=True)
class ShardLayout:
    """The spatial shapes of an array's chunks, and of its shards, which are whole chunks.

    They are equal if the format, ``form``, has no shards.
    """

    chunk: Shape
    shard: Shape
    form: Format = OME_05


@dataclass(frozen=True)
class ShardGrid:
    """Shards numbered frame by frame, and in C order within a frame."""

    n_frames: int
    space: Grid

    def __len__(self) -> int:
        return self.n_frames * len(self.space)

    def locate(self, number: int) -> tuple[int, Region]:
        """The frame and the region of a shard."""
        frame, cell = divmod(number, len(self.space))
        return frame, self.space[cell]

    def index(self, region: Region) -> Shape:
        """Return the position in the grid of the shard in which ``region`` starts."""
        return tuple(a // n for a, n in zip(region.start, self.space.cell, strict=True))

    def number(self, frame: int, index: Shape) -> int:
        cell = 0
        for i, count in zip(index, self.space.counts, strict=True):
            cell = cell * count + i
        return frame * len(self.space) + cell


@dataclass(frozen=True)
class OutputArray:
    """An array at ``path`` in an output. A shard holds one frame and every channel."""

    path: str
    dtype: np.dtype
    axes: str
    n_frames: int
    n_channels: int
    spatial_shape: Shape
    layout: ShardLayout
    is_sparse: bool = False
    """Mostly runs of one value, which compress faster if the bits in a shard are not shuffled."""

    @property
    def shards(self) -> ShardGrid:
        return ShardGrid(self.n_frames, Grid(self.spatial_shape, self.layout.shard))

    def _on_axes(self, t: int, c: int, space: Shape) -> list[int]:
        return [n for axis, n in (("t", t), ("c", c)) if axis in self.axes] + list(space)

    def documents(self) -> Documents:
        form = self.layout.form
        if form.has_shards:
            return {form.key(self.path): self._sharded_metadata()}
        shape = self._on_axes(self.n_frames, self.n_channels, self.spatial_shape)
        chunk = self._on_axes(1, self.n_channels, self.layout.chunk)
        metadata = zarr2_metadata(shape, chunk, self.dtype, ZARR2_COMPRESSOR, "/")
        return {
            f"{self.path}/{form.array_file}": metadata,
            form.key(self.path): {"_ARRAY_DIMENSIONS": list(self.axes)},
        }

    def _sharded_metadata(self) -> dict[str, Any]:
        compression = {
            "cname": "lz4",
            "clevel": _LZ4_LEVEL,
            "shuffle": "noshuffle" if self.is_sparse else "bitshuffle",
            "typesize": self.dtype.itemsize,
            "blocksize": 0,
        }
        sharding = {
            "chunk_shape": self._on_axes(1, 1, self.layout.chunk),
            "codecs": [
                _LITTLE_ENDIAN,
                {"name": "blosc", "configuration": compression},
                {"name": "crc32c"},
            ],
            "index_codecs": CHECKED_BYTES,
            "index_location": "end",
        }
        return array_metadata(
            self._on_axes(self.n_frames, self.n_channels, self.spatial_shape),
            self._on_axes(1, self.n_channels, self.layout.shard),
            self.dtype,
            [{"name": "sharding_indexed", "configuration": sharding}],
            list(self.axes),
        )

    def shuffled_as(self, document: Any) -> "OutputArray":
        """Return this array with the shuffling in its stored metadata, if that gives one."""
        try:
            codecs = document["codecs"][0]["configuration"]["codecs"]
            return replace(self, is_sparse=codecs[1]["configuration"]["shuffle"] == "noshuffle")
        except (TypeError, KeyError, IndexError):
            return self

    def key(self, number: int) -> str:
        """Return the key of a shard's file."""
        frame, region = self.shards.locate(number)
        index = self._on_axes(frame, 0, self.shards.index(region))
        folder = f"{self.path}/c" if self.layout.form.has_shards else self.path
        return "/".join([folder, *map(str, index)])

    def encode(self, number: int, values: np.ndarray) -> list[bytes]:
        """Return the pieces of a shard's file, given its (C, *region.shape) ``values``.

        Chunks that are all zero are left out, and a shard of zeros has no pieces.
        """
        expected = (self.n_channels, *self.shards.locate(number)[1].shape)
        if values.shape != expected or values.dtype != self.dtype:
            raise ValueError(
                f"Shard {number} of {self.path} is {self.dtype} {expected}, "
                f"but got {values.dtype} {values.shape}."
            )
        if not self.layout.form.has_shards:
            whole = np.empty((self.n_channels, *self.layout.chunk), self.dtype.newbyteorder("<"))
            return [piece] if (piece := _compressed(values, whole)) else []
        return encode_shard(self._encoded_chunks(values))

    def _encoded_chunks(self, values: np.ndarray) -> Iterator[bytes]:
        buffer = np.empty(self.layout.chunk, self.dtype.newbyteorder("<"))
        sides = zip(self.layout.shard, self.layout.chunk, strict=True)
        cuts = [[slice(at, at + n) for at in range(0, length, n)] for length, n in sides]
        for plane in values:
            # One value that is broadcast, as for a constant shard, makes the same chunks again.
            is_repeated = not any(plane.strides)
            encoded: dict[Shape, bytes] = {}
            for box in itertools.product(*cuts):
                part = plane[box]
                if not is_repeated or part.shape not in encoded:
                    compressed = _compressed(part, buffer, is_sparse=self.is_sparse)
                    encoded[part.shape] = compressed and with_checksum(compressed)
                yield encoded[part.shape]


class StoredChunks:
    """Decodes boxes of one frame from an array's ``files``, by number, which have been checked."""

    def __init__(self, array: OutputArray, files: Mapping[int, bytes], frame: int) -> None:
        self._array, self._files, self._frame = array, files, frame
        self._chunk, self._dtype = array.layout.chunk, array.dtype.newbyteorder("<")
        self._per_shard = Grid(array.layout.shard, self._chunk).counts
        self._opened: dict[Shape, tuple[memoryview, np.ndarray | None]] = {}

    def values(self, channel: int, region: Region) -> np.ndarray | None:
        """Return a channel's values in ``region``, which starts at a chunk, or None for zeros."""
        chunk, shape = self._chunk, region.shape
        first = tuple(map(operator.floordiv, region.start, chunk))
        if shape == chunk:
            return self._chunk_at(channel, first)
        counts, values = Grid(shape, chunk).counts, None
        for step in itertools.product(*map(range, counts)):
            found = self._chunk_at(channel, tuple(map(operator.add, first, step)))
            if found is None or math.prod(counts) == 1:
                values = values if found is None else found
                continue
            if values is None:
                values = np.zeros(np.multiply(counts, chunk), self._array.dtype)
            values[*(slice(i * n, (i + 1) * n) for i, n in zip(step, chunk, strict=True))] = found
        return None if values is None else values[*map(slice, shape)]

    def _chunk_at(self, channel: int, place: Shape) -> np.ndarray | None:
        shard = tuple(map(operator.floordiv, place, self._per_shard))
        if shard not in self._opened:
            self._opened[shard] = self._open(shard)
        file, table = self._opened[shard]
        if table is None:
            return None
        if not self._array.layout.form.has_shards:
            return table[channel]
        if (span := chunk_span(table, (channel, *place))) is None:
            return None
        return self._decompressed(file[span[0] : span[1] - CHECKSUM_BYTES])[0]

    def _open(self, shard: Shape) -> tuple[memoryview, np.ndarray | None]:
        """A file, with its index; or where there are no shards, with all its channels."""
        array = self._array
        file = self._files[array.shards.number(self._frame, shard)]
        if not file:
            return memoryview(file), None
        if array.layout.form.has_shards:
            return memoryview(file), trusted_index(file, (array.n_channels, *self._per_shard))
        return memoryview(file), self._decompressed(file)

    def _decompressed(self, stored: bytes | memoryview) -> np.ndarray:
        return np.frombuffer(blosc.decompress(stored), self._dtype).reshape(-1, *self._chunk)


def _compressed(values: np.ndarray, chunk: np.ndarray, *, is_sparse: bool = False) -> bytes:
    """Return ``values`` compressed, after padding them in ``chunk``. All zeros give no bytes."""
    if values.size < chunk.size:
        chunk[...] = 0
    copy_box(values, chunk[*map(slice, values.shape)])
    if not chunk.view(np.uint8).max():
        return b""
    return blosc.compress(
        chunk, b"lz4", _LZ4_LEVEL, blosc.NOSHUFFLE if is_sparse else blosc.BITSHUFFLE
    )


def array_metadata(
    shape: list[int],
    stored_shape: list[int],
    dtype: np.dtype,
    codecs: list[Any],
    dimensions: list[str],
    *,
    separator: str = "/",
) -> dict[str, Any]:
    """The zarr.json of an array with one file for each box of ``stored_shape``."""
    return {
        "zarr_format": 3,
        "node_type": "array",
        "shape": shape,
        "data_type": dtype.name,
        "chunk_grid": {"name": "regular", "configuration": {"chunk_shape": stored_shape}},
        "chunk_key_encoding": {"name": "default", "configuration": {"separator": separator}},
        "fill_value": False if dtype.kind == "b" else 0,
        "codecs": codecs,
        "dimension_names": dimensions,
        "attributes": {},
    }


def zarr2_metadata(
    shape: list[int], chunk: list[int], dtype: np.dtype, compressor: Any, separator: str
) -> dict[str, Any]:
    """The .zarray of an array."""
    return {
        "zarr_format": 2,
        "shape": shape,
        "chunks": chunk,
        "dtype": dtype.newbyteorder("<").str,
        "compressor": compressor,
        "filters": None,
        "fill_value": dtype.type(0).item(),
        "order": "C",
        "dimension_separator": separator,
    }
