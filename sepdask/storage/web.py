"""Read files and byte ranges over HTTP.

fsspec's own reader takes a failure for a missing file, and a whole file for a range of it.
"""

import errno
import re
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

_LARGEST_WITHOUT_RANGES = 64 * 2**20
_RANGE = re.compile(r"bytes (\d+)-\d+/(\d+|\*)")
_PAST_THE_END = 416
_PARTIAL = 206


async def read(fs: Any, url: str, start: int | None, stop: int | None) -> bytes:
    """Return the whole file, or as much of a range as it holds."""
    async with _get(fs, url, start, stop) as response:
        if response.status == _PAST_THE_END:
            return b""
        if start is None:
            return await response.read()
        if response.status == _PARTIAL:
            found = _RANGE.fullmatch(response.headers.get("Content-Range", ""))
            if found is None or int(found[1]) != start:
                raise OSError(errno.EINVAL, "the server sent another range than was asked for")
            return await response.read()
        if (response.content_length or 0) > _LARGEST_WITHOUT_RANGES:
            raise OSError(errno.EINVAL, "the server ignores ranges; download the file instead")
        return (await response.read())[start:stop]


async def stamp(fs: Any, url: str) -> tuple[int, str]:
    """Return the size and the version. It uses GET, as a URL may be signed for nothing else."""
    async with _get(fs, url, 0, 1) as response:
        version = response.headers.get("Last-Modified") or response.headers.get("ETag", "")
        if response.status == _PAST_THE_END:
            return 0, version
        if response.status != _PARTIAL:
            return response.content_length or len(await response.read()), version
        await response.read()  # which keeps the connection open
        return int(response.headers.get("Content-Range", "").rpartition("/")[2]), version


@asynccontextmanager
async def _get(fs: Any, url: str, start: int | None, stop: int | None) -> AsyncIterator[Any]:
    from aiohttp import ClientTimeout

    options = {"timeout": ClientTimeout(sock_connect=10, sock_read=30)} | fs.kwargs
    if start is not None and stop is not None:
        wanted = {"Range": f"bytes={start}-{stop - 1}", "Accept-Encoding": "identity"}
        options["headers"] = options.get("headers", {}) | wanted
    session = await fs.set_session()
    async with session.get(fs.encode_url(url), **options) as response:
        if start is None or response.status != _PAST_THE_END:
            response.raise_for_status()
            if response.status not in ((200,) if start is None else (200, _PARTIAL)):
                raise OSError(errno.EINVAL, f"the server answered with status {response.status}")
        yield response
