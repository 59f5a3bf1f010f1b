"""List a zarr array's chunk files with their versions, to notice when any of them changes.

Zarr reads a missing chunk as the fill value, so only a listing can tell a lost chunk from one
that was never written.
"""

import hashlib
import heapq
import os
import re
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from zarr.core.sync import sync
from zarr.storage import StorePath

from sepdask.geometry import Shape
from sepdask.storage.locations import Location, Url, file_stamp
from sepdask.storage.ranges import concurrently
from sepdask.storage.stores import is_refusal

MAX_FILES = 2**16
"""A larger store is known by a sample of this many of the files that it has."""

_MAX_REMOTE_FOLDERS = 1024  # at each depth, as each costs a request
_MAX_REMOTE_FLAT_CELLS = 2**18  # a listing of one remote folder cannot be cut short
_CHUNK_NAME = re.compile(r"c|(?:c\.)?\d+(?:\.\d+)*", re.ASCII)
_HOUR_NS = 3600 * 10**9


@dataclass(frozen=True)
class ChunkListing:
    """Hashes of the chunk files' keys, in ascending order, and of each file's version.

    Unless ``is_complete``, these are a sample. No other file was newer than ``latest_ns``.
    """

    keys: np.ndarray
    versions: np.ndarray
    is_complete: bool
    latest_ns: int

    def summary(self) -> dict[str, Any]:
        """JSON for a fingerprint."""
        digest = hashlib.sha256(self.keys.tobytes() + self.versions.tobytes()).hexdigest()
        return {"count": len(self.keys), "is_sample": not self.is_complete, "sha256": digest}

    def version_of(self, key: str) -> int | None:
        """The hash of a file's version, or None if the file was not listed."""
        wanted = np.uint64(_hash(key))
        i = int(self.keys.searchsorted(wanted))
        return int(self.versions[i]) if i < len(self.keys) and self.keys[i] == wanted else None

    def change_of(self, folder: Path, key: str) -> str | None:
        """Describe how a local chunk file changed since the listing, or return None."""
        listed = self.version_of(key)
        try:
            version = file_stamp(folder / key)
        except FileNotFoundError:
            if listed is not None:
                return "deleted"
            if self.is_complete:
                return None
            # Deleting a file, or a folder of them, changes the time of the folder above.
            above = next(parent for parent in (folder / key).parents if parent.exists())
            return "possibly deleted" if above.stat().st_mtime_ns > self.latest_ns else None
        if listed is not None:
            return None if listed == _hash(version) else "rewritten"
        if self.is_complete:
            return "added"
        return "written" if int(version[1]) > self.latest_ns else None


def list_chunks(folder: Location, counts: Shape, *, is_flat: bool) -> ChunkListing | None:
    """List the files of a grid of ``counts`` chunks, or return None if the store does not allow it.

    Folders are visited in the order of their keys' hashes, so a sample is the same in every run
    and favours no part of the image.
    """
    if isinstance(folder, Url) and (
        folder.is_web or (is_flat and np.prod(counts, dtype=float) > _MAX_REMOTE_FLAT_CELLS)
    ):
        return None
    try:
        found, is_complete = _walk(folder, len(counts))
        latest = 0
        if isinstance(folder, Path):
            found = dict(_local_versions(folder, found))
            now, newest = time.time_ns(), max((v[1] for v in found.values()), default=0)
            latest = now if newest <= now else newest + _HOUR_NS  # the server's clock is ahead
    except OSError as error:
        if is_refusal(error):  # permission to read need not include permission to list
            return None
        raise
    pairs = sorted((_hash(key), _hash(version)) for key, version in found.items())
    keys, versions = np.array(pairs, "<u8").reshape(-1, 2).T.copy()
    return ChunkListing(keys, versions, is_complete, latest)


def _walk(root: Location, ndim: int) -> tuple[dict[str, Any], bool]:
    """Return the chunk files by key, with versions if remote, and whether that is all."""
    is_remote = isinstance(root, Url)
    each: Any = concurrently if is_remote else map
    max_folders = _MAX_REMOTE_FOLDERS if is_remote else MAX_FILES
    files: dict[str, Any] = {}
    folders, is_complete = [""], True
    while folders:
        is_complete &= len(folders) <= max_folders
        folders, deeper = heapq.nsmallest(max_folders, folders, key=_hash), []
        for entries in each(lambda prefix: _entries(root, prefix), folders):
            for key, version in entries:
                depth = 1 + key.count("/") + key.count(".") - key.startswith("c")
                if depth < ndim:
                    deeper.append(f"{key}/")
                elif depth == ndim and not (is_remote and version[0] in ("0", "None")):  # a folder
                    files[key] = version
            if max(len(files), len(deeper)) > MAX_FILES:
                is_complete = False
                break
        folders = deeper
    return {key: files[key] for key in heapq.nsmallest(MAX_FILES, files, key=_hash)}, is_complete


def _entries(root: Location, prefix: str) -> list[tuple[str, Any]]:
    """The keys in one folder that may be or hold chunks, and the versions that a store lists."""
    if isinstance(root, Url):
        fields = ("size", "ETag", "crc32c", "etag")
        entries = (root / prefix).entries()
        named = [(e["name"].rpartition("/")[2], [str(e.get(f)) for f in fields]) for e in entries]
        return [(prefix + name, v) for name, v in named if _CHUNK_NAME.fullmatch(name)]
    with suppress(FileNotFoundError, NotADirectoryError), os.scandir(root / prefix) as found:
        names = (entry.name for entry in found if _CHUNK_NAME.fullmatch(entry.name))
        keys = heapq.nsmallest(MAX_FILES + 1, (prefix + name for name in names), key=_hash)
        return [(key, None) for key in keys]
    return []


def _local_versions(folder: Path, keys: Any) -> Iterator[tuple[str, tuple[int, int]]]:
    for key in keys:
        with suppress(FileNotFoundError):
            status = os.stat(f"{folder}/{key}")  # noqa: PTH116 (a Path would triple the time)
            yield key, (status.st_size, status.st_mtime_ns)


def probe_versions(folder: Url | StorePath, keys: list[str]) -> dict[str, str]:
    """The versions of some remote chunks, by key, which takes no listing.

    A chunk that cannot be reached is left out, and is reported when it is read.
    """
    versions = concurrently(_probe, (folder / key for key in keys))
    return {key: version for key, version in zip(keys, versions, strict=True) if version}


def _probe(file: Url | StorePath) -> str | None:
    try:
        version = file.stamp() if isinstance(file, Url) else sync(file.store.getsize(file.path))
        return hashlib.sha256(repr(version).encode()).hexdigest()[:8]
    except FileNotFoundError:
        return "absent"
    except Exception:  # each store has its own types
        return None


def _hash(value: object) -> int:
    return int.from_bytes(hashlib.blake2b(repr(value).encode(), digest_size=8).digest())
