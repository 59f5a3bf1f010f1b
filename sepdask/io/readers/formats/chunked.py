"""Read N5 and precomputed arrays. sepdask fetches the chunk files, and TensorStore decodes them."""

import gzip
import hashlib
import json
import os
import zlib
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from sepdask.errors import InputError
from sepdask.geometry import Grid, Region, Shape
from sepdask.io.readers.files import cells_in, check_metadata_size, damaged, unreadable
from sepdask.io.readers.formats.gzipped import GZIP
from sepdask.io.readers.formats.libraries import parsing, require
from sepdask.io.readers.zarr.versions import MAX_FILES, probe_versions
from sepdask.storage.locations import Location, Url, file_stamp
from sepdask.storage.ranges import concurrently
from sepdask.storage.stores import AT_ONCE, is_refusal


def read_json(place: Location) -> dict[str, Any]:
    """Return the JSON object in a file, or an empty one if there is no such file."""
    try:
        check_metadata_size(place, file_stamp(place)[0])
        content = place.read_bytes()
    except (FileNotFoundError, NotADirectoryError, IsADirectoryError):
        return {}
    except OSError as error:
        if isinstance(place, Url) and is_refusal(error):  # as some stores answer for absent files
            return {}
        raise unreadable(place, error) from None
    with parsing(place):
        return dict(json.loads(_without_gzip(content)))


class ChunkedReader:
    """An array with its axes reversed, as these formats store x first.

    ``spec`` opens it in TensorStore, given a store that holds ``metadata``: a name and its JSON.
    """

    format_name: str
    prefix = ""  # of the chunks' keys in that store

    def __init__(self, folder: Location, spec: dict[str, Any], metadata: tuple[str, Any]) -> None:
        self.folder, self.spec, self.metadata = folder, spec, metadata
        try:
            array = self._open({})
        except InputError:
            raise
        except ValueError as error:
            raise InputError(
                f"{folder} is {self.format_name} that TensorStore does not read "
                f"({_reason(error)}). Save it again, with gzip or without compression."
            ) from None
        self.shape: Shape = array.shape
        self.dtype: np.dtype = array.dtype.numpy_dtype
        self.chunks: Shape = array.chunk_layout.read_chunk.shape

    def chunk_name(self, cell: Shape) -> str:
        """Return the path of a chunk's file within ``folder``."""
        raise NotImplementedError

    def read(self, region: Region) -> np.ndarray:
        names = [self.chunk_name(cell) for cell in cells_in(region, self.chunks)]
        each: Any = concurrently if isinstance(self.folder, Url) else map
        files = dict(zip(names, each(self._fetch, names), strict=True))
        if None in files.values() and isinstance(self.folder, Path):
            self.folder.parent.stat()  # an absent chunk is empty only while the array is there
        return self._decode(self._open(files), region)

    def _decode(self, array: Any, region: Region) -> np.ndarray:
        try:
            return array[region.slices].read().result()
        except ValueError as error:
            raise damaged(self.folder, _reason(error)) from None

    def _fetch(self, name: str) -> bytes | None:
        try:
            return _without_gzip((self.folder / name).read_bytes())
        except FileNotFoundError:
            return None

    def _open(self, files: dict[str, bytes | None], store: Any = "memory://") -> Any:
        tensorstore = require("tensorstore", self.folder, self.format_name)
        context = tensorstore.Context({"data_copy_concurrency": {"limit": 1}})
        memory = tensorstore.KvStore.open("memory://", context=context).result()
        memory[self.metadata[0]] = json.dumps(self.metadata[1])
        for name, content in files.items():
            if content is not None:
                memory[self.prefix + name] = content
        opening = tensorstore.open(self.spec | {"kvstore": store}, read=True, context=context)
        return opening.result().translate_to[0].T

    def fingerprint(self) -> dict[str, Any]:
        """Hash the metadata and the versions of the chunk files, or of a sample of them."""
        if isinstance(self.folder, Url):
            counts = Grid(self.shape, self.chunks).counts
            numbers = np.unique(np.linspace(0, np.prod(counts) - 1, AT_ONCE, dtype=int))
            cells = np.transpose(np.unravel_index(numbers, counts)).tolist()
            versions: Any = probe_versions(self.folder, [self.chunk_name(c) for c in cells])
        else:
            walk = os.walk(self.folder, followlinks=True)
            files = sorted(f"{top}/{n}" for top, _, names in walk for n in names if n[0] != ".")
            sample = files[:: len(files) // MAX_FILES + 1]
            versions = len(files), [(file, file_stamp(Path(file))) for file in sample]
        content = json.dumps([self.metadata, versions]).encode()
        return {"array": str(self.folder), "sha256": hashlib.sha256(content).hexdigest()}


def _without_gzip(content: bytes) -> bytes:
    """Undo the gzip that CloudVolume puts around a file. Raw pixels may begin alike by chance."""
    if content.startswith(GZIP):
        with suppress(OSError, EOFError, zlib.error):
            return gzip.decompress(content)
    return content


def _reason(error: Exception) -> str:
    """Return TensorStore's message without its source locations."""
    return str(error).partition(" [")[0].replace("memory://", "")
