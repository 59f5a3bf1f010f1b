"""Read regions of a gzipped array without holding the whole of it."""

import gzip
import threading
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import lru_cache
from typing import IO, Any, cast

import numpy as np

from sepdask.geometry import Region, Shape
from sepdask.io.readers.files import damaged
from sepdask.io.readers.raw import RawReader, read_rows
from sepdask.storage.locations import FileVersion, Location
from sepdask.storage.ranges import Span

GZIP = b"\x1f\x8b"
_SEGMENT = 4 * 2**20
_PIECE = 2**16


@contextmanager
def opened(path: Location) -> Iterator[IO[bytes]]:
    """Open a file, decompressing it if it is gzipped."""
    with path.open("rb") as file:
        is_gzipped = file.read(2) == GZIP
        file.seek(0)
        yield cast(IO[bytes], gzip.GzipFile(fileobj=file, mode="rb")) if is_gzipped else file


def array_in(
    path: Location, offset: int, shape: Shape, dtype: np.dtype, file: IO[bytes], *headers: Location
) -> RawReader:
    """Return a reader for the array in ``path``, which `opened` gave as ``file``."""
    kind = GzipReader if isinstance(file, gzip.GzipFile) else RawReader
    reader = kind(path, offset, shape, dtype, *headers)
    reader.check_length()
    return reader


class GzipReader(RawReader):
    """An array at ``offset`` in the gzip stream that begins at byte ``start`` of the file."""

    start = 0

    def check_length(self) -> None:
        """Compare the length in gzip's trailer, and decompress to the end only if that differs."""
        with self.path.open("rb") as file:
            file.seek(-4, 2)
            length = int.from_bytes(file.read(4), "little")
        if length != self.end % 2**32:  # also so in an intact stream of several members
            self.read(Region(tuple(n - 1 for n in self.shape), self.shape))

    def read(self, region: Region) -> np.ndarray:
        self.confirm_unchanged()
        try:
            return read_rows(self._fetch, self.path, self.offset, self.shape, self.dtype, region)
        except zlib.error as error:
            raise damaged(self.path, error) from None

    def _fetch(self, spans: Iterable[Span]) -> Iterator[bytes]:
        index = _index_of(self.path, self.stamps[self.path], self.start, self.end)
        with self.path.open("rb") as file:
            segment = lru_cache(2)(lambda number: index.segment(file, number))
            for _, start, stop in spans:
                numbers = range(start // _SEGMENT, (stop - 1) // _SEGMENT + 1)
                yield b"".join(
                    segment(n)[max(start - n * _SEGMENT, 0) : stop - n * _SEGMENT] for n in numbers
                )


class _Index:
    """The decompressor's state at the start of each segment, so that a read can begin there."""

    def __init__(self, start: int, length: int) -> None:
        self.states: list[tuple[int, Any]] = [(start, zlib.decompressobj(31))]
        self.length, self.lock = length, threading.Lock()

    def segment(self, file: IO[bytes], number: int) -> bytearray:
        with self.lock:
            while len(self.states) <= number:
                self.states.append(self._decompress(file, len(self.states) - 1)[1])
        content, state = self._decompress(file, number)
        with self.lock:
            if len(self.states) == number + 1:
                self.states.append(state)
        return content

    def _decompress(self, file: IO[bytes], number: int) -> tuple[bytearray, tuple[int, Any]]:
        position, saved = self.states[number]
        stream, content = saved.copy(), bytearray()
        size = min(_SEGMENT, self.length - number * _SEGMENT)
        is_last = (number + 1) * _SEGMENT >= self.length
        # The last segment goes on to the end of the stream, where zlib verifies the checksum.
        while len(content) < size or (is_last and not stream.eof):
            if stream.eof:
                stream = zlib.decompressobj(31)
            file.seek(position)
            piece = file.read(_PIECE)
            part = stream.decompress(piece, size - len(content) or 1)
            if not piece and not part:
                raise EOFError("it ends before its pixels do")
            position += len(piece) - len(stream.unused_data or stream.unconsumed_tail)
            content += part
            if len(content) > size:
                raise EOFError("it has more pixels than its header declares")
        return content, (position, stream)


@lru_cache(8)
def _index_of(path: Location, version: FileVersion, start: int, length: int) -> _Index:
    return _Index(start, length)
