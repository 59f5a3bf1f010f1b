"""An S3 server in memory that waits before each answer, and takes little CPU: it checks nothing."""

import asyncio
import socket
from pathlib import Path

from aiohttp import web


def serve(listener: socket.socket, folder: Path, delay: float, requests) -> None:
    """One bucket, which starts with ``folder``/inputs. ``requests`` is a shared counter."""
    files = (path for path in (folder / "inputs").rglob("*") if path.is_file())
    objects = {path.relative_to(folder).as_posix(): path.read_bytes() for path in files}

    async def answer(request):
        body = b"".join([piece async for piece in request.content.iter_any()])
        requests.value += 1
        await asyncio.sleep(delay)
        key = request.path[1:].partition("/")[2]
        if not key:
            return _listing(objects, request.query)
        if request.method == "PUT":
            if "If-None-Match" in request.headers and key in objects:
                return _error(412, "PreconditionFailed")
            objects[key] = body
            return web.Response(headers={"ETag": '"0"'})
        if request.method == "DELETE":
            objects.pop(key, None)
            return web.Response(status=204)
        if key not in objects:
            return _error(404, "NoSuchKey")
        content = memoryview(objects[key])
        if "Range" not in request.headers:
            return web.Response(body=content, headers={"ETag": '"0"'})
        start, stop, _ = request.http_range.indices(len(content))
        headers = {"Content-Range": f"bytes {start}-{stop - 1}/{len(content)}"}
        return web.Response(status=206, body=content[start:stop], headers=headers)

    app = web.Application()
    app.router.add_route("*", "/{path:.*}", answer)
    web.run_app(app, sock=listener, print=None, access_log=None)


def _listing(objects, query):
    prefix, entries = query.get("prefix", ""), set()
    for key in (key for key in objects if key.startswith(prefix)):
        name, slash, _ = key[len(prefix) :].partition("/")
        if slash and query.get("delimiter"):
            entries.add(f"<CommonPrefixes><Prefix>{prefix}{name}/</Prefix></CommonPrefixes>")
        else:
            entries.add(f"<Contents><Key>{key}</Key><Size>{len(objects[key])}</Size></Contents>")
    count = f"<KeyCount>{len(entries)}</KeyCount>"
    return web.Response(text=f"<ListBucketResult>{count}{''.join(entries)}</ListBucketResult>")


def _error(status, code):
    return web.Response(status=status, text=f"<Error><Code>{code}</Code></Error>")
