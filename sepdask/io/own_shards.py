"""Tells a shard that one of our outputs has lost from one that was all zeros, and has no file."""

import json
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

_DEEPEST_ROOT = 3  # OUTPUT/labels/segmentation/0
_ENTRY_BYTES = 16  # for each array: the file's length, and its checksum


@dataclass(frozen=True)
class RecordedShards:
    """The entries in ``folder``, in which this array is number ``column``."""

    folder: Path
    column: int

    @classmethod
    def of(cls, array: Path) -> "RecordedShards | None":
        for root in array.parents[:_DEEPEST_ROOT]:
            with suppress(OSError):
                for metadata in sorted((root / "sepdask").glob("*/zarr.json")):
                    with suppress(ValueError, KeyError, TypeError, AttributeError):
                        paths = json.loads(metadata.read_bytes())["attributes"]["arrays"]
                        return cls(metadata.parent, paths.index(array.relative_to(root).as_posix()))
        return None

    def is_empty(self, number: int) -> bool:
        """Whether the shard is known to have been all zeros."""
        try:
            entry = (self.folder / f"c.{number}.0.0").read_bytes()
        except FileNotFoundError:
            return False
        return entry[self.column * _ENTRY_BYTES :][:_ENTRY_BYTES] == bytes(_ENTRY_BYTES)
