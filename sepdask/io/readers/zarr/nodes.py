"""Where a zarr array or group lies, and which groups are around it."""

from __future__ import annotations

from contextlib import suppress
from pathlib import Path, PurePosixPath

import zarr
from zarr.storage import FsspecStore, LocalStore

from sepdask.io.output.formats import DEEPEST_NESTING
from sepdask.io.readers.zarr.archive import ArchiveStore
from sepdask.io.readers.zarr.store import FolderStore, UrlStore
from sepdask.storage.locations import Url, locate
from sepdask.storage.stores import is_refusal


def ancestors_of(node: zarr.Array | zarr.Group) -> list[zarr.Group]:
    """The groups that enclose ``node``, nearest first."""
    groups: list[zarr.Group] = []
    location = location_of(node)
    if url := url_of(node):
        return _remote_ancestors(url)
    if isinstance(node.store, ArchiveStore):
        with suppress(FileNotFoundError):
            for parent in PurePosixPath(node.path).parents[:DEEPEST_NESTING]:
                groups.append(zarr.open_group(node.store, path="/".join(parent.parts), mode="r"))
    if not isinstance(node.store, LocalStore | FsspecStore):
        return groups
    for _ in range(DEEPEST_NESTING):
        if location.endswith(".zarr"):
            break
        location = location.rpartition("/")[0]
        try:
            groups.append(
                zarr.open_group(
                    location if "://" in location else store_at(location or "/"), mode="r"
                )
            )
        except (OSError, ValueError, TypeError):
            break
    return groups


def _remote_ancestors(url: Url) -> list[zarr.Group]:
    groups: list[zarr.Group] = []
    for parent in url.parents[:DEEPEST_NESTING]:
        if url.name.endswith(".zarr"):
            break
        try:
            groups.append(zarr.open_group(UrlStore(url := parent), mode="r"))
        except (OSError, ValueError, TypeError) as error:
            if not is_refusal(error):  # the group might have said that it is unfinished
                raise
            break
    return groups


def store_at(location: str) -> UrlStore | FolderStore | str:
    """fsspec's other protocols are left to zarr."""
    if isinstance(place := locate(location), Url):
        return UrlStore(place)
    return location if "://" in location else FolderStore(place, read_only=True)


def url_of(node: zarr.Array | zarr.Group) -> Url | None:
    return node.store.url / node.path if isinstance(node.store, UrlStore) else None


def folder_of(node: zarr.Array | zarr.Group) -> Path | None:
    return (node.store.root / node.path).resolve() if isinstance(node.store, LocalStore) else None


def path_of(node: zarr.Array | zarr.Group) -> str:
    return location_of(node).partition("?")[0] if url_of(node) else location_of(node)


def location_of(node: zarr.Array | zarr.Group) -> str:
    if folder := folder_of(node):
        return str(folder)
    if isinstance(node.store, UrlStore):
        path, mark, query = node.store.location.partition("?")
        return f"{path}/{node.path}".rstrip("/") + mark + query
    if isinstance(node.store, ArchiveStore):
        return str(node.store.archive / node.path)
    if isinstance(node.store, FsspecStore):
        return f"{node.store.fs.unstrip_protocol(node.store.path)}/{node.path}".rstrip("/")
    return str(node.store_path)
