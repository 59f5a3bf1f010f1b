"""The record of a stage's finished shards.

It is a Zarr array, ``sepdask/STAGE``, of shape (shards, arrays, 2), with one file a shard.
An entry holds the length and the CRC-32 of the shard's file in each array that the stage
writes (0 and 0 where all is zero, and there is no file). Entries are written after the data
is safe and never changed, so that writers need no lock.
"""

import re
import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from sepdask.io.output_arrays import (
    CHECKED_BYTES,
    OutputArray,
    ShardGrid,
    array_metadata,
    with_checksum,
)
from sepdask.io.output_folder import OutputFolder

RECORDS_GROUP = "sepdask"
_ENTRY_NAME = re.compile(r"c\.(\d+)\.0\.0")


@dataclass(frozen=True)
class Record:
    """For a stage that writes ``arrays``, all on one grid of shards."""

    stage: str
    arrays: tuple[OutputArray, ...]

    @property
    def path(self) -> str:
        return f"{RECORDS_GROUP}/{self.stage}"

    @property
    def shards(self) -> ShardGrid:
        return self.arrays[0].shards

    def metadata(self) -> dict[str, Any]:
        entry = [len(self.arrays), 2]
        document = array_metadata(
            [len(self.shards), *entry],
            [1, *entry],
            np.dtype(np.uint64),
            CHECKED_BYTES,
            ["shard", "array", "field"],
            separator=".",
        )
        names = {"arrays": [array.path for array in self.arrays], "fields": ["bytes", "crc32"]}
        return document | {"attributes": names}

    def finished(self, folder: OutputFolder) -> np.ndarray:
        """One bool for each shard."""
        done = np.zeros(len(self.shards), bool)
        entry_size = 16 * len(self.arrays) + 4
        for name, size in folder.sizes(self.path):
            match = _ENTRY_NAME.fullmatch(name)
            if match and size == entry_size and int(match[1]) < len(done):
                done[int(match[1])] = True
        return done

    def commit(self, folder: OutputFolder, number: int, encoded: Sequence[list[bytes]]) -> None:
        """Write one encoded shard of each array, and then its entry."""
        entry = []
        for array, pieces in zip(self.arrays, encoded, strict=True):
            if pieces:
                folder.write(array.key(number), pieces)
            else:
                folder.delete(array.key(number))
            entry.append((sum(map(len, pieces)), _crc32(pieces)))
        # An entry that a power cut loses or cuts short only costs its shard again.
        stored = with_checksum(np.array(entry, "<u8").tobytes())
        folder.write(f"{self.path}/c.{number}.0.0", [stored], durable=False)


def _crc32(pieces: Sequence[bytes]) -> int:
    # Not CRC-32C: each piece ends in its own, which would make the total blind to the data.
    crc = 0
    for piece in pieces:
        crc = zlib.crc32(piece, crc)
    return crc
