"""Expand glob patterns of paths and URLs, without descending into zarr stores."""

import json
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from fnmatch import fnmatchcase
from pathlib import Path
from unicodedata import normalize

from sepdask.errors import InputError
from sepdask.storage.access import WRITABLE
from sepdask.storage.locations import Url, locate

ZARR_MARKS = ("zarr.json", ".zarray", ".zgroup")
WILDCARD = re.compile(r"[*?]|\[.+\]")


def glob_paths(folder: Path, parts: Sequence[str]) -> Iterator[str]:
    """Yield the matching paths. Unlike glob, skip zarr stores and fail on unreadable folders."""
    if not parts:
        yield folder.as_posix()
        return
    part, *rest = parts
    try:
        if not WILDCARD.search(part):
            (folder / part).lstat()
            yield from glob_paths(folder / part, rest)
            return
        paths = [path for path in folder.iterdir() if part[0] == "." or path.name[0] != "."]
    except (FileNotFoundError, NotADirectoryError):
        return
    if part != "**":
        for path in paths:
            if name_matches(path.name, part):
                yield from glob_paths(path, rest)
        return
    yield from glob_paths(folder, rest or ["*"])
    for path in paths:
        if path.is_dir() and not path.is_symlink() and not _is_zarr(path):
            yield from glob_paths(path, parts)


def _is_zarr(folder: Path) -> bool:
    # napari-ome-zarr leaves a group with no attributes in ordinary folders above a label image.
    with suppress(OSError, ValueError, KeyError, TypeError):
        node = json.loads((folder / "zarr.json").read_bytes())
        if node["node_type"] == "group" and not node["attributes"]:
            return folder.suffix == ".zarr"
    return folder.suffix == ".zarr" or any((folder / mark).exists() for mark in ZARR_MARKS)


def glob_urls(pattern_url: str) -> list[str]:
    """Return the files and folders that match, in order. ``**`` stands for any number of folders.

    It lists a folder at a time, and ``**`` enters no zarr store. fsspec's own would list every
    chunk of every image.
    """
    scheme, _, path = pattern_url.partition("://")
    bucket, *parts = path.rstrip("/").split("/")
    if scheme.lower() not in WRITABLE or not bucket or WILDCARD.search(bucket):
        raise InputError(
            f"{pattern_url} cannot be listed. A pattern begins with s3://, gs:// or az:// and "
            "the full name of a bucket."
        )
    try:
        return sorted(set(_urls_under(f"{scheme}://{bucket}", parts)))
    except OSError as error:
        raise InputError(f"{pattern_url} cannot be listed: {error.strerror}.") from None


def name_matches(name: str, pattern: str) -> bool:
    # Files that come from a Mac may spell an accent as a character of its own.
    name, pattern = normalize("NFC", name), normalize("NFC", pattern)
    return name == pattern or fnmatchcase(name, pattern)


def _urls_under(folder: str, parts: list[str], *, unless_zarr: bool = False) -> list[str]:
    if parts and not WILDCARD.search(parts[0]):
        return _urls_under(f"{folder}/{parts[0]}", parts[1:])
    url = locate(folder)
    assert isinstance(url, Url)
    if not parts:
        return [folder] if url.exists() else []
    first, *rest = parts
    entries = url.entries()
    if not entries and not (url.parents or [url])[-1].exists():
        raise InputError(f"The bucket of {folder} does not exist. Check its name and the endpoint.")
    if unless_zarr and any(entry["name"].rpartition("/")[2] in ZARR_MARKS for entry in entries):
        return []
    found = _urls_under(folder, rest or ["*"]) if first == "**" else []
    for entry in entries:
        name, is_folder = entry["name"].rpartition("/")[2], entry["type"] == "directory"
        is_hidden = name.startswith(".") and not first.startswith(".")
        if is_hidden or entry["name"] == url.path:
            continue
        if first == "**":
            if is_folder and not name.endswith(".zarr"):
                found += _urls_under(f"{folder}/{name}", parts, unless_zarr=True)
        elif name_matches(name, first) and (is_folder or not rest):
            found += _urls_under(f"{folder}/{name}", rest) if rest else [f"{folder}/{name}"]
    return found
