"""What a job file needs of object stores: their settings, and patterns of URLs."""

import re
from fnmatch import fnmatchcase
from unicodedata import normalize

from sepdask.errors import InputError
from sepdask.storage.access import WRITABLE, configured
from sepdask.storage.places import Url, locate

__all__ = ["ZARR_MARKS", "configured", "glob", "name_matches"]

ZARR_MARKS = ("zarr.json", ".zarray", ".zgroup")
_WILDCARD = re.compile(r"[*?[]")


def glob(pattern_url: str) -> list[str]:
    """The files and folders that match, in order. ``**`` stands for any number of folders.

    It lists a folder at a time, and ``**`` enters no zarr store. fsspec's own would list every
    chunk of every image.
    """
    scheme, _, path = pattern_url.partition("://")
    bucket, *parts = path.rstrip("/").split("/")
    if scheme.lower() not in WRITABLE or not bucket or _WILDCARD.search(bucket):
        raise InputError(
            f"{pattern_url} cannot be listed. A pattern begins with s3://, gs:// or az:// and "
            "the full name of a bucket."
        )
    try:
        return sorted(set(_matches(f"{scheme}://{bucket}", parts)))
    except OSError as error:
        raise InputError(f"{pattern_url} cannot be listed: {error.strerror}.") from None


def name_matches(name: str, pattern: str) -> bool:
    # Files that come from a Mac may spell an accent as a character of its own.
    name, pattern = normalize("NFC", name), normalize("NFC", pattern)
    return name == pattern or fnmatchcase(name, pattern)


def _matches(folder: str, parts: list[str], *, unless_zarr: bool = False) -> list[str]:
    if parts and not _WILDCARD.search(parts[0]):
        return _matches(f"{folder}/{parts[0]}", parts[1:])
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
    found = _matches(folder, rest or ["*"]) if first == "**" else []
    for entry in entries:
        name, is_folder = entry["name"].rpartition("/")[2], entry["type"] == "directory"
        is_hidden = name.startswith(".") and not first.startswith(".")
        if is_hidden or entry["name"] == folder.partition("://")[2]:
            continue
        if first == "**":
            if is_folder and not name.endswith(".zarr"):
                found += _matches(f"{folder}/{name}", parts, unless_zarr=True)
        elif name_matches(name, first) and (is_folder or not rest):
            found += _matches(f"{folder}/{name}", rest) if rest else [f"{folder}/{name}"]
    return found
