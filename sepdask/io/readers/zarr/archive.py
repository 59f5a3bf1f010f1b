"""A zarr store in a zip file, at a path or a URL, which does not hold the file open."""

import asyncio
import struct
import zipfile
import zlib
from collections.abc import AsyncIterator
from functools import lru_cache
from typing import Any

from zarr.abc.store import OffsetByteRequest, RangeByteRequest

from sepdask.errors import InputError
from sepdask.io.readers.files import confirm_unchanged, damaged
from sepdask.io.readers.zarr.store import ReadOnlyStore, check_document
from sepdask.storage.locations import FileVersion, Location, file_stamp
from sepdask.storage.patterns import ZARR_MARKS
from sepdask.storage.ranges import Span, read_ranges

_LOCAL_HEADER = struct.Struct("<26xHH")  # ends with the lengths of a name and an extra field


class ArchiveStore(ReadOnlyStore):
    def __init__(self, archive: Location) -> None:
        super().__init__(read_only=True)
        self.archive, self.stamp = archive, file_stamp(archive)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, ArchiveStore) and other.archive == self.archive

    def __repr__(self) -> str:
        return repr(self.archive)

    def roots(self) -> list[str]:
        """The outermost zarr nodes: many tools put a folder around what they zip."""
        parts = (name.rpartition("/") for name in self._members)
        nodes = {folder for folder, _, name in parts if name in ZARR_MARKS}
        depths = {node: node.count("/") + bool(node) for node in nodes}
        least = min(depths.values(), default=0)
        return sorted(node for node in nodes if depths[node] == least)

    @property
    def _members(self) -> dict[str, zipfile.ZipInfo]:
        return _members(self.archive, self.stamp)

    async def get(self, key: str, prototype: Any, byte_range: Any = None) -> Any:
        content = await asyncio.to_thread(self._read, key, byte_range)
        return None if content is None else prototype.buffer.from_bytes(content)

    async def exists(self, key: str) -> bool:
        return key in self._members

    def names_in(self, prefix: str) -> list[str]:
        """The files and folders directly in a folder."""
        start = f"{prefix.strip('/')}/".lstrip("/")
        inside = (name.removeprefix(start) for name in self._members if name.startswith(start))
        return sorted({name.partition("/")[0] for name in inside})

    async def list_dir(self, prefix: str) -> AsyncIterator[str]:
        for name in self.names_in(prefix):
            if not name.startswith(".") and name not in ("Thumbs.db", "mimetype"):
                yield name

    def _read(self, key: str, part: Any) -> bytes | None:
        confirm_unchanged(self.archive, self.stamp)
        if (member := self._members.get(key)) is None:
            return None
        size = member.file_size
        check_document(self.archive / key, size)
        if part is None:
            return _whole(self.archive, member)
        if isinstance(part, RangeByteRequest):
            start, stop = part.start, min(part.end, size)
        else:
            is_offset = isinstance(part, OffsetByteRequest)
            start, stop = part.offset if is_offset else max(size - part.suffix, 0), size
        if member.compress_type == zipfile.ZIP_STORED:
            return _stored_bytes(self.archive, member, start, stop)
        return _last_inflated(self.archive, member)[start:stop]


@lru_cache(maxsize=4)
def _members(archive: Location, stamp: FileVersion) -> dict[str, zipfile.ZipInfo]:
    """A zip file's members by key, cached. ``stamp`` makes a rewritten file miss the cache."""
    try:
        with archive.open("rb") as stream, zipfile.ZipFile(stream) as file:
            members = [member for member in file.infolist() if not member.is_dir()]
    except (zipfile.BadZipFile, EOFError) as error:
        raise damaged(archive, error) from None
    plain = (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED)
    if any(member.compress_type not in plain or member.flag_bits & 1 for member in members):
        raise InputError(f"{archive} is encrypted, or compressed in a rare way. Unzip it first.")
    # Windows' own tool has written backslashes, which would make every chunk look absent.
    return {member.filename.replace("\\", "/").removeprefix("./"): member for member in members}


def _stored_bytes(archive: Location, member: zipfile.ZipInfo, start: int, stop: int) -> bytes:
    base = member.header_offset + _LOCAL_HEADER.size
    (header,) = read_ranges([Span(archive, member.header_offset, base)])
    base += sum(_LOCAL_HEADER.unpack(header))
    (content,) = read_ranges([Span(archive, base + start, base + stop)])
    return content


def _whole(archive: Location, member: zipfile.ZipInfo) -> bytes:
    content = _stored_bytes(archive, member, 0, member.compress_size)
    try:
        if member.compress_type == zipfile.ZIP_DEFLATED:
            content = zlib.decompressobj(-zlib.MAX_WBITS).decompress(content, member.file_size + 1)
        if zlib.crc32(content) != member.CRC:
            raise zlib.error("its checksum does not match")
    except zlib.error as error:
        raise damaged(archive / member.filename, error) from None
    return content


_last_inflated = lru_cache(maxsize=1)(_whole)  # a shard is asked for once for each of its chunks
