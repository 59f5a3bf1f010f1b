"""Where a zarr array or group lies, and which groups are around it."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from itertools import islice, pairwise
from pathlib import Path, PurePosixPath
from typing import Any

import zarr
from zarr.errors import ContainsArrayError
from zarr.storage import FsspecStore, LocalStore

from sepdask.errors import UnreadableError
from sepdask.io.output.formats import DEEPEST_NESTING
from sepdask.io.readers.zarr.archive import ArchiveStore
from sepdask.io.readers.zarr.store import FolderStore, UrlStore
from sepdask.storage.locations import Url, locate
from sepdask.storage.retries import is_transient, with_retries
from sepdask.storage.stores import is_refusal


def ancestors_of(node: zarr.Array | zarr.Group) -> list[zarr.Group]:
    """Return the groups that enclose ``node``, nearest first.

    One of them may say that ``node`` is unfinished, so a failure to read one is raised. Only a
    refusal from outside the image is not, as permission may end at the image.
    """
    groups: list[zarr.Group] = []
    if isinstance(node.store, ArchiveStore):
        with suppress(FileNotFoundError):
            for above in PurePosixPath(node.path).parents[:DEEPEST_NESTING]:
                groups.append(zarr.open_group(node.store, path="/".join(above.parts), mode="r"))
        return groups
    for child, parent, store in islice(_steps_up(node), DEEPEST_NESTING):
        if child.endswith(".zarr"):
            break
        try:
            groups.append(with_retries(partial(zarr.open_group, store, mode="r")))
        except (FileNotFoundError, ContainsArrayError):
            break
        except (OSError, ValueError, TypeError) as error:
            is_level = child.isdecimal()  # of a pyramid, so that the parent is the image
            if is_level or is_transient(error) or not is_refusal(error):
                raise UnreadableError(
                    f"{location_of(node)} cannot be opened, as the folder {parent} around it, "
                    "which says whether it is finished, cannot be read: "
                    f"{getattr(error, 'strerror', None) or error}."
                ) from None
            break
    return groups


def _steps_up(node: zarr.Array | zarr.Group) -> Iterator[tuple[str, str, Any]]:
    """Yield a child's name, its parent's name and its parent's store, from ``node`` upwards."""
    if url := url_of(node):
        yield from ((a.name, b.name, UrlStore(b)) for a, b in pairwise([url, *url.parents]))
    elif folder := folder_of(node):
        steps = pairwise([folder, *folder.parents])
        yield from ((a.name, b.name, FolderStore(b, read_only=True)) for a, b in steps)
    elif isinstance(node.store, FsspecStore):
        inner = PurePosixPath(node.store.path, node.path)
        for child, parent in pairwise([inner, *inner.parents[:-1]]):
            yield child.name, parent.name, FsspecStore(node.store.fs, True, str(parent))


def store_at(location: str) -> UrlStore | FolderStore | str:
    """Return a read-only store, or the location itself if only zarr knows its protocol."""
    if isinstance(place := locate(location), Url):
        return UrlStore(place)
    return location if "://" in location else FolderStore(place, read_only=True)


def url_of(node: zarr.Array | zarr.Group) -> Url | None:
    """Return the URL of a node in an object store or on a web server."""
    return node.store.url / node.path if isinstance(node.store, UrlStore) else None


def folder_of(node: zarr.Array | zarr.Group) -> Path | None:
    """Return the folder of a node on a disk."""
    return (node.store.root / node.path).resolve() if isinstance(node.store, LocalStore) else None


def path_of(node: zarr.Array | zarr.Group) -> str:
    """Return the location of a node, without the query of its URL."""
    return location_of(node).partition("?")[0] if url_of(node) else location_of(node)


def location_of(node: zarr.Array | zarr.Group) -> str:
    """Return the path or URL of a node, in any kind of store."""
    if folder := folder_of(node):
        return folder.as_posix()
    if isinstance(node.store, UrlStore):
        path, mark, query = node.store.location.partition("?")
        return f"{path}/{node.path}".rstrip("/") + mark + query
    if isinstance(node.store, ArchiveStore):
        return str(node.store.archive / node.path)
    if isinstance(node.store, FsspecStore):
        return f"{node.store.fs.unstrip_protocol(node.store.path)}/{node.path}".rstrip("/")
    return str(node.store_path)
