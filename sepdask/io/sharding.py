"""Zarr's sharding and checksum codecs, for the writer of outputs and the readers of inputs.

A shard is a file of encoded chunks with an index, which holds each chunk's offset and length.
zarr's own codec is slower, and reads an empty file as zeros.
"""

import math
import operator
from collections.abc import Iterable
from typing import Any

import google_crc32c
import numpy as np
from imagecodecs import deflate_crc32
from numcodecs.compat import ensure_bytes

from sepdask.geometry import Shape

CHECKSUM_BYTES = 4
_ABSENT = 2**64 - 1


def encode_shard(chunks: Iterable[bytes]) -> list[bytes]:
    """Return the pieces of a shard's file: its encoded ``chunks`` in C order, then the index.

    An empty chunk is left out, and a shard of only those has no pieces.
    """
    pieces, index, offset = [], [], 0
    for chunk in chunks:
        index.append((offset, len(chunk)) if chunk else (_ABSENT, _ABSENT))
        pieces += [chunk] if chunk else []
        offset += len(chunk)
    return [*pieces, with_checksum(np.array(index, "<u8").tobytes())] if pieces else []


def trusted_index(shard: bytes, counts: Shape) -> np.ndarray:
    """Return the index of a file that `encode_shard` made, and that the caller has checked."""
    size = 2 * math.prod(counts)
    start = len(shard) - CHECKSUM_BYTES - 8 * size
    return np.frombuffer(shard, "<u8", size, start).reshape(*counts, 2)


def chunk_span(index: np.ndarray, cell: Shape) -> tuple[int, int] | None:
    """Return where a chunk starts and stops in its shard's file, or None if it is absent.

    ``cell`` is the chunk's position in the whole array.
    """
    offset, length = index[*map(operator.mod, cell, index.shape)].tolist()
    return None if offset == length == _ABSENT else (offset, offset + length)


def with_checksum(data: bytes) -> bytes:
    """Return ``data`` followed by its CRC-32C."""
    return data + google_crc32c.value(data).to_bytes(CHECKSUM_BYTES, "little")


def without_checksum(stored: Any) -> bytes:
    """Undo `with_checksum`. Raise ValueError if the checksum does not match."""
    stored = ensure_bytes(stored)
    data, checksum = stored[:-CHECKSUM_BYTES], stored[-CHECKSUM_BYTES:]
    if checksum != google_crc32c.value(data).to_bytes(CHECKSUM_BYTES, "little"):
        raise ValueError("its checksum does not match")
    return data


def crc32(data: bytes, so_far: int = 0) -> int:
    """Return ``zlib.crc32(data, so_far)``, computed with the CPU's instructions for it."""
    return deflate_crc32(data, so_far) if data else so_far
