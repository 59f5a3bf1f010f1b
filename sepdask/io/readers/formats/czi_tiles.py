"""Decode one tile of a CZI file. Zeiss's library only composes, so overlaps hide a tile's edges."""

import struct
from collections.abc import Iterator
from typing import IO, NamedTuple

import numpy as np

from sepdask.geometry import Shape

_DIRECTORY_POSITION, _SEGMENT_HEADER, _MIN_TILE_HEADER, _DIMENSION_BYTES = 84, 32, 256, 20
_DIRECTORY_HEADER = "<32xi124x"  # the number of entries
_ENTRY = "<6xq4xi6xi"  # position, compression and number of dimensions
_SIZES = "<i4xq"  # of a subblock's metadata and pixels
_RAW, _JPEG_XR, _ZSTD, _ZSTD_WITH_HEADER = 0, 4, 5, 6


class Subblock(NamedTuple):
    """An entry of the file's directory."""

    position: int
    compression: int
    n_dimensions: int


def subblocks(file: IO[bytes]) -> Iterator[Subblock]:
    """Yield the directory's entries, in the order in which the library numbers them."""
    file.seek(_DIRECTORY_POSITION)
    file.seek(*_unpack(file, "<q"))
    for _ in range(*_unpack(file, _DIRECTORY_HEADER)):
        yield (entry := Subblock(*_unpack(file, _ENTRY)))
        file.seek(entry.n_dimensions * _DIMENSION_BYTES, 1)


def decode(file: IO[bytes], entry: Subblock, shape: Shape, dtype: np.dtype) -> np.ndarray:
    """Return a subblock as (y, x, samples), with colours as BGR."""
    import imagecodecs  # slow to import

    file.seek(start := entry.position + _SEGMENT_HEADER)
    metadata_size, size = _unpack(file, _SIZES)
    header = struct.calcsize(_SIZES) + struct.calcsize(_ENTRY)
    header = max(header + entry.n_dimensions * _DIMENSION_BYTES, _MIN_TILE_HEADER)
    file.seek(start + header + metadata_size)
    data: bytes | bytearray = file.read(size)
    if entry.compression == _JPEG_XR:
        return imagecodecs.jpegxr_decode(data).reshape(*shape, -1)[..., ::-1]
    if entry.compression in (_ZSTD, _ZSTD_WITH_HEADER):
        skipped = data[0] if entry.compression == _ZSTD_WITH_HEADER else 0
        has_low_bytes_first = skipped == 3 and data[2] & 1 and dtype.itemsize == 2
        data = imagecodecs.zstd_decode(data[skipped:])
        if has_low_bytes_first:
            data = np.frombuffer(data, "u1").reshape(2, -1).T.tobytes()
    elif entry.compression != _RAW:
        raise ValueError(f"a tile has the unknown compression {entry.compression}")
    return np.frombuffer(data, dtype.newbyteorder("<")).reshape(*shape, -1)


def _unpack(file: IO[bytes], layout: str) -> tuple[int, ...]:
    return struct.unpack(layout, file.read(struct.calcsize(layout)))
