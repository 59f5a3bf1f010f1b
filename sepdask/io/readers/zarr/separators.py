"""Find chunks that are stored as ``0/1/2`` where the metadata says ``0.1.2``, or the reverse.

Early OME-Zarr writers nested their chunks without saying so, and zarr reads those as all zeros.
"""

import os
import re
from contextlib import suppress
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any

import zarr

from sepdask.errors import InputError
from sepdask.io.readers.zarr.archive import ArchiveStore
from sepdask.io.readers.zarr.nodes import location_of

_MAX_NAMES_SEEN = 1000
_NAMES = {"/": re.compile(r"c|\d+"), ".": re.compile(r"(c|\d+)(\.\d+)+")}


def separator_of(metadata: Any) -> str:
    """The separator that an array's metadata declares."""
    if metadata.zarr_format == 2:
        return metadata.dimension_separator
    return getattr(metadata.chunk_key_encoding, "separator", "/")


def with_other_separator(metadata: Any) -> Any:
    """The same metadata, with "." in place of "/" or the reverse."""
    other = "." if separator_of(metadata) == "/" else "/"
    if metadata.zarr_format == 2:
        return replace(metadata, dimension_separator=other)
    encoding = replace(metadata.chunk_key_encoding, separator=other)
    return replace(metadata, chunk_key_encoding=encoding)


def as_stored(array: zarr.Array, folder: Path | None) -> zarr.Array:
    """Return ``array`` with the separator that the files in its ``folder`` or zip really use."""
    names = array.store.names_in(array.path) if isinstance(array.store, ArchiveStore) else []
    if folder:
        with suppress(OSError), os.scandir(folder) as entries:
            names = [entry.name for entry in islice(entries, _MAX_NAMES_SEEN)]
    used = {mark for mark, pattern in _NAMES.items() if any(map(pattern.fullmatch, names))}
    if array.ndim < 2 or used <= {separator_of(array.metadata)}:
        return array
    if len(used) > 1:
        raise InputError(
            f"{location_of(array)} holds chunks both in nested folders (0/0) and under dotted "
            "names (0.0), so it is not clear which are the image. Move away those that are stale."
        )
    return zarr.Array(zarr.AsyncArray(with_other_separator(array.metadata), array.store_path))
