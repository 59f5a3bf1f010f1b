"""One way to open, stat and list a path or a URL.

`locate` gives a Path or a `Url`. Both have ``/``, ``name``, ``parents``, ``open("rb")``,
``read_bytes``, ``is_dir`` and ``iterdir``, and both suit `file_stamp` and `ranges.read_ranges`.
"""

import errno
import io
import os
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import lru_cache
from pathlib import Path
from typing import Any, BinaryIO, TypeVar, cast

from fsspec.asyn import sync

from sepdask.errors import InputError, without_credentials
from sepdask.storage import web
from sepdask.storage.access import Access, object_path, store_of
from sepdask.storage.local import expand_path
from sepdask.storage.retries import StoreError
from sepdask.storage.stores import expect_answers, request

Result = TypeVar("Result")
FileVersion = tuple[int, int | str]

_PAGE = 128 * 2**10
_PAGES_KEPT = 32


@dataclass(frozen=True, order=True, repr=False)
class Url:
    """A picklable URL. Its methods retry, and then raise FileNotFoundError or `StoreError`."""

    text: str
    access: Access

    def __str__(self) -> str:
        return self.text

    def __repr__(self) -> str:
        return f"Url({without_credentials(self.text)!r})"

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        expect_answers(self.text, self.access)

    def __truediv__(self, key: str) -> "Url":
        path, query = self._path_and_query
        return replace(self, text=f"{path}/{key}".rstrip("/") + query)

    @property
    def name(self) -> str:
        return self._path_and_query[0].rpartition("/")[2]

    @property
    def path(self) -> str:
        """The bucket and the key, as the names in `entries` begin."""
        return object_path(self.text)

    @property
    def parents(self) -> list["Url"]:
        """The folders above it, nearest first, up to the bucket or the host."""
        path, query = self._path_and_query
        parts = path.split("/")
        ends = range(len(parts) - 1, 2, -1)
        return [replace(self, text="/".join(parts[:end]) + query) for end in ends]

    @property
    def is_web(self) -> bool:
        """Whether it is on a web server, and so can be neither written nor listed."""
        return store_of(self.text) == "http"

    @property
    def _path_and_query(self) -> tuple[str, str]:
        path, mark, query = self.text.partition("?")
        return (path.rstrip("/"), mark + query) if self.is_web else (self.text, "")

    def request(self, action: Callable[[Any], Result]) -> Result:
        """Return ``action(filesystem)``, with retries, so it must be safe to repeat."""
        return request(self.text, self.access, action)

    def stamp(self) -> FileVersion:
        """Return the file's size and version."""
        if self.is_web:
            return self.request(lambda fs: sync(fs.loop, web.stamp, fs, self.text))
        found = self.request(lambda fs: fs.info(self.text))
        if found["type"] != "file":
            raise FileNotFoundError(errno.ENOENT, "it is a folder")
        # Hashes of the content first, which stay the same when a file is restored.
        versions = map(found.get, ("ETag", "crc32c", "etag", "last_modified"))
        return found["size"], str(next(filter(None, versions), ""))

    def exists(self) -> bool:
        # Not fsspec's exists, which in some stores takes any failure for absence.
        with suppress(FileNotFoundError):
            self.stamp() if self.is_web else self.request(lambda fs: fs.info(self.text))
            return True
        return False

    def is_dir(self) -> bool:
        with suppress(FileNotFoundError):
            return not self.is_web and self.request(lambda fs: fs.info(self.text))["type"] != "file"
        return False

    def entries(self) -> list[dict[str, Any]]:
        """Return fsspec's details of what lies directly under it. A file lists itself."""
        if self.is_web:
            raise InputError(f"{self} cannot be listed over HTTP. Name the file or the image.")
        with suppress(FileNotFoundError):
            found = self.request(lambda fs: fs.ls(self.text, detail=True))
            return [entry | {"name": entry["name"].rstrip("/")} for entry in found]
        return []

    def iterdir(self) -> Iterator["Url"]:
        names = sorted({entry["name"] for entry in self.entries()} - {self.path})
        return (self / name.rpartition("/")[2] for name in names)

    def files(self) -> dict[str, dict[str, Any]]:
        """Return fsspec's details of every file under it, by the file's path relative to it."""
        found, prefix = self.request(lambda fs: fs.find(self.text, detail=True)), f"{self.path}/"
        names = (name for name in found if name.startswith(prefix) and not name.endswith("/"))
        return {name.removeprefix(prefix): found[name] for name in names}

    def read_bytes(self) -> bytes:
        return self._read(None, None)

    def read_range(self, start: int, stop: int) -> bytes:
        """Return exactly these bytes, or raise EOFError."""
        content = self._read(start, stop) if stop > start else b""
        if len(content) > stop - start:
            raise StoreError(errno.EINVAL, "the server ignores ranges")
        if len(content) < stop - start:
            raise EOFError("it is cut short")
        return content

    def read_end(self, length: int) -> bytes:
        """Return the last ``length`` bytes, or raise EOFError."""
        if store_of(self.text) == "s3":  # which needs no request for the size
            with suppress(_EmptyRangeError):
                if len(content := self._read(-length, None)) == length:
                    return content
        size = self.stamp()[0]
        if size < length:
            raise EOFError("it is cut short")
        return self.read_range(size - length, size)

    def _read(self, start: int | None, stop: int | None) -> bytes:
        if self.is_web:
            return self.request(lambda fs: sync(fs.loop, web.read, fs, self.text, start, stop))
        try:
            return self.request(lambda fs: fs.cat_file(self.text, start=start, end=stop))
        except StoreError as error:
            if start is not None and error.errno == errno.EINVAL and self.stamp()[0] <= abs(start):
                raise _EmptyRangeError("it is cut short") from None
            raise

    def write_bytes(self, content: bytes) -> None:
        """Write the object atomically."""
        self.request(lambda fs: fs.pipe_file(self.text, content))

    def write_if_absent(self, content: bytes) -> None:
        """Write the object with a conditional put, which leaves an existing one as it is."""
        try:
            self.request(lambda fs: fs.pipe_file(self.text, content, mode="create"))
        except OSError as error:
            if error.errno == errno.ENOSYS:
                raise InputError(
                    f"The store of {self.parents[0]} does not support conditional puts "
                    "(If-None-Match), which keep two runs from creating one output. Upgrade the "
                    "server, or write the output to a folder and upload it when it is finished."
                ) from None
            if not self.exists():  # stores differ in how they say that the condition failed
                raise

    def open(self, mode: str = "rb") -> BinaryIO:
        return cast(BinaryIO, _RangedFile(self))


class _EmptyRangeError(EOFError):
    pass


Location = Path | Url


def locate(location: str | os.PathLike[str] | Url) -> Location:
    """Return a Path, or a `Url` with the settings that are in force now."""
    if isinstance(location, Url):
        return location
    text = os.fspath(location).removeprefix("file://")
    if store := store_of(text):
        scheme, _, rest = text.partition("://")
        text = f"{scheme.lower()}://{rest if store == 'http' and '?' in rest else rest.rstrip('/')}"
        return Url(text, Access.to(text))
    return expand_path(text)


def file_stamp(place: Location) -> FileVersion:
    """Return the size, and the time of change or the version, which show a rewritten file."""
    if isinstance(place, Url):
        return place.stamp()
    status = place.stat()
    return status.st_size, status.st_mtime_ns


class _RangedFile(io.RawIOBase):
    """A remote file with a cache of pages, for parsers, which read a few bytes at a time.

    They may also take a failed read for a bad field and go on, so leaving raises it again.
    """

    def __init__(self, url: Url) -> None:
        self.name = without_credentials(url.text)
        self._url, self._size, self._position = url, url.stamp()[0], 0
        self._failure: Exception | None = None
        self._page = lru_cache(_PAGES_KEPT)(
            lambda n, size=self._size: url.read_range(n * _PAGE, min((n + 1) * _PAGE, size))
        )

    def __exit__(self, *details: Any) -> None:
        self.close()
        if self._failure is not None:
            raise self._failure

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        position = offset + (0, self._position, self._size)[whence]
        if position < 0:
            raise OSError(errno.EINVAL, "Seek before the start of the file")
        self._position = position
        return position

    def readall(self) -> bytes:
        return self.read(max(self._size - self._position, 0)) or b""

    def readinto(self, buffer: Any) -> int:
        view = memoryview(buffer).cast("B")
        start = self._position
        length = max(min(len(view), self._size - start), 0)
        try:
            if length > _PAGE:
                view[:length] = self._url.read_range(start, start + length)
            elif length:
                pages = map(self._page, range(start // _PAGE, (start + length - 1) // _PAGE + 1))
                view[:length] = memoryview(b"".join(pages))[start % _PAGE :][:length]
        except (OSError, EOFError) as error:
            self._failure = error
            raise
        self._position += length
        return length
