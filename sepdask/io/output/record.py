"""The record of a stage's finished shards.

It is a Zarr array, ``sepdask/STAGE``, of shape (shards, arrays, 2), with one file a shard.
An entry holds the length and the CRC-32 of the shard's file in each array that the stage
writes (0 and 0 where all is zero, and there is no file). Entries are written after the data
is safe and never changed, so that writers need no lock. Zarr 2 has no checksum codec that
every reader knows, so there the same files make an array of bytes.
"""

import re
import struct
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np

from sepdask.errors import InputError
from sepdask.geometry import Shape
from sepdask.io.output.arrays import (
    CHECKED_BYTES,
    OutputArray,
    ShardGrid,
    ShardLayout,
    array_metadata,
    zarr2_metadata,
)
from sepdask.io.output.folder import OutputFolder
from sepdask.io.output.formats import Documents, Format
from sepdask.io.output.packs import PACKS_GROUP, PackArray
from sepdask.io.sharding import CHECKSUM_BYTES, crc32, with_checksum, without_checksum

RECORDS_GROUP = "sepdask"
_FILE = struct.Struct("<QQ")


@dataclass(frozen=True)
class Record:
    """The record of a stage that writes ``arrays``, all on one grid of shards.

    A pyramid level is the stage ``source``, downsampled by ``factors``.
    """

    stage: str
    arrays: tuple[OutputArray, ...]
    source: str | None = None
    factors: Shape | None = None

    @classmethod
    def from_metadata(
        cls,
        folder: OutputFolder,
        form: Format,
        stage: str,
        read: Callable[[str], Any] | None = None,
    ) -> "Record":
        """Return a stored record. ``read`` fetches a metadata file, by default from ``folder``."""
        read = read or folder.read_json
        key = form.key(f"{RECORDS_GROUP}/{stage}")
        try:
            attributes = form.attributes(read(key))
            arrays = []
            for path in attributes["arrays"]:
                key = f"{path}/{form.array_file}"
                arrays.append(_stored_array(path, form, read))
        except (TypeError, KeyError, IndexError, ValueError) as error:
            raise InputError(
                f"{folder}/{key} is missing or damaged. Restore it, or run the job into "
                "a new output."
            ) from error
        factors = attributes.get("factors")
        return cls(stage, tuple(arrays), attributes.get("source"), factors and tuple(factors))

    @property
    def path(self) -> str:
        return f"{RECORDS_GROUP}/{self.stage}"

    @property
    def shards(self) -> ShardGrid:
        return self.arrays[0].shards

    @property
    def form(self) -> Format:
        return self.arrays[0].layout.form

    def documents(self) -> Documents:
        names = {"arrays": [array.path for array in self.arrays], "fields": ["bytes", "crc32"]}
        origin = {} if self.source is None else {"source": self.source, "factors": self.factors}
        attributes, key = names | origin, self.form.key(self.path)
        if not self.form.has_shards:
            size = self._entry_size
            plain = zarr2_metadata([len(self.shards), size], [1, size], np.dtype("u1"), None, ".")
            return {f"{self.path}/{self.form.array_file}": plain, key: attributes}
        entry = [len(self.arrays), 2]
        document = array_metadata(
            [len(self.shards), *entry],
            [1, *entry],
            np.dtype(np.uint64),
            CHECKED_BYTES,
            ["shard", "array", "field"],
            separator=".",
        )
        return {key: document | {"attributes": attributes}}

    def key(self, number: int) -> str:
        """Return the key of a shard's entry. Deleting that marks the shard as unfinished."""
        return f"{self.path}/{self.form.entry_name.format(number)}"

    def entry(self, folder: OutputFolder, number: int) -> list[tuple[int, int]] | None:
        """Return a shard's entry, or None if that is missing or damaged."""
        stored = folder.read(self.key(number)) or b""
        with suppress(ValueError):
            return decode_entry(stored) if len(stored) == self._entry_size else None
        return None

    @property
    def _entry_size(self) -> int:
        return _FILE.size * len(self.arrays) + CHECKSUM_BYTES

    def listed(self, folder: OutputFolder) -> Iterator[tuple[int, bool]]:
        """Yield each shard that has an entry's file, and whether that has the right size."""
        entry_name = re.compile(self.form.entry_name.replace(".", r"\.").format(r"(0|[1-9]\d*)"))
        count = len(self.shards)
        for name, size in folder.sizes(self.path):
            if (match := entry_name.fullmatch(name)) and int(match[1]) < count:
                yield int(match[1]), size == self._entry_size

    def finished(self, folder: OutputFolder) -> np.ndarray:
        """Return one bool for each shard."""
        done = np.zeros(len(self.shards), bool)
        for number, is_whole in self.listed(folder):
            done[number] = is_whole
        return done

    def commit(self, folder: OutputFolder, number: int, encoded: Sequence[list[bytes]]) -> None:
        """Write one encoded shard of each array, and then its entry."""

        def store(which: int) -> tuple[int, int]:
            key, pieces = self.arrays[which].key(number), encoded[which]
            if pieces:
                folder.write(key, pieces)
            else:
                folder.delete(key)
            return sum(map(len, pieces)), _crc32(pieces)

        entry = list(folder.each(store, range(len(self.arrays))))
        # Synced too: a power cut can leave a file of the right length that holds only zeros.
        stored = with_checksum(b"".join(_FILE.pack(*file) for file in entry))
        folder.write(self.key(number), [stored])


def decode_entry(stored: bytes) -> list[tuple[int, int]]:
    """Return the length and CRC-32 of a shard's file in each array. Damage raises ValueError."""
    return list(_FILE.iter_unpack(without_checksum(stored)))


def _stored_array(path: str, form: Format, read: Callable[[str], Any]) -> OutputArray:
    if path.startswith(PACKS_GROUP):
        return PackArray.stored(path, form, read(form.key(path)))
    document = read(f"{path}/{form.array_file}")
    if form.has_shards:
        names, dtype = document["dimension_names"], document["data_type"]
        chunk = document["codecs"][0]["configuration"]["chunk_shape"]
        shard = document["chunk_grid"]["configuration"]["chunk_shape"]
    else:
        names, dtype = read(form.key(path))["_ARRAY_DIMENSIONS"], document["dtype"]
        chunk = shard = document["chunks"]
    axes = "".join(names)
    sizes = dict(zip(axes, document["shape"], strict=True))
    first = len(axes) - len(axes.lstrip("tc"))
    return OutputArray(
        path,
        np.dtype(dtype),
        axes,
        sizes.get("t", 1),
        sizes.get("c", 1),
        tuple(document["shape"][first:]),
        ShardLayout(tuple(chunk[first:]), tuple(shard[first:]), form),
    ).shuffled_as(document)


def _crc32(pieces: Sequence[bytes]) -> int:
    # Not CRC-32C: each piece ends in its own, which would make the total blind to the data.
    crc = 0
    for piece in pieces:
        crc = crc32(piece, crc)
    return crc
