"""Read-only zarr stores that use sepdask's settings, retries and errors."""

import asyncio
from collections.abc import AsyncIterator, Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

from zarr.abc.store import OffsetByteRequest, RangeByteRequest, Store
from zarr.storage import LocalStore

from sepdask.io.readers.files import check_metadata_size
from sepdask.storage.locations import Location, Url
from sepdask.storage.stores import filesystem

_DOCUMENTS = ("zarr.json", ".zarray", ".zgroup", ".zattrs", ".zmetadata")


def check_document(place: Location, size: int) -> None:
    if place.name in _DOCUMENTS:
        check_metadata_size(place, size)


def check_documents_in(folder: Path) -> None:
    for name in _DOCUMENTS:
        with suppress(OSError):  # whoever reads it reports that
            check_metadata_size(folder / name, (folder / name).stat().st_size)


class FolderStore(LocalStore):
    """A local store that refuses oversized metadata before reading it."""

    async def get(self, key: str, prototype: Any = None, byte_range: Any = None) -> Any:
        if (path := self.root / key).name in _DOCUMENTS:
            with suppress(OSError):
                check_metadata_size(path, path.stat().st_size)
        return await super().get(key, prototype, byte_range)


class ReadOnlyStore(Store):
    supports_writes = supports_deletes = False
    supports_listing = True

    async def get_partial_values(self, prototype: Any, key_ranges: Iterable[Any]) -> list[Any]:
        return await asyncio.gather(*(self.get(key, prototype, part) for key, part in key_ranges))

    def _unsupported(self, *_: Any, **__: Any) -> Any:
        raise NotImplementedError("An input is never changed, nor listed whole.")

    set = delete = list = list_prefix = _unsupported


class UrlStore(ReadOnlyStore):
    """A store at a URL, which takes a key for absent only if the server says so."""

    def __init__(self, url: Url) -> None:
        super().__init__(read_only=True)
        self.url = url
        fs = filesystem(url.text, url.access)
        # As fsspec spells it, which is what stored fingerprints hold.
        self.location = fs.unstrip_protocol(fs._strip_protocol(url.text))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, UrlStore) and other.url == self.url

    def __repr__(self) -> str:
        return repr(self.url)

    async def get(self, key: str, prototype: Any, byte_range: Any = None) -> Any:
        try:
            content = await asyncio.to_thread(_read, self.url / key, byte_range)
        except FileNotFoundError:
            return None
        check_document(self.url / key, len(content))
        return prototype.buffer.from_bytes(content)

    async def exists(self, key: str) -> bool:
        return await asyncio.to_thread((self.url / key).exists)

    async def list_dir(self, prefix: str) -> AsyncIterator[str]:
        for name in await asyncio.to_thread(_names, self.url / prefix):
            yield name


def _names(folder: Url) -> list[str]:
    if folder.is_web:  # only from the page that some servers make
        links = folder.request(lambda fs: fs.ls(f"{folder}/", detail=False))
        return sorted({link.rstrip("/").rpartition("/")[2] for link in links})
    return [url.name for url in folder.iterdir()]


def _read(url: Url, part: Any) -> bytes:
    if part is None:
        return url.read_bytes()
    if isinstance(part, RangeByteRequest):
        return url.read_range(part.start, part.end)
    if isinstance(part, OffsetByteRequest):
        return url.read_range(part.offset, url.stamp()[0])
    return url.read_end(part.suffix)
