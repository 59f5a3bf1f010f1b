"""Tells a shard that one of our outputs has lost from one that was all zeros, and has no file."""

import json
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from sepdask.io.output_copy import COPY_KEY, Documents, copied_documents
from sepdask.storage.places import Place, Url
from sepdask.storage.ranges import concurrently
from sepdask.storage.stores import is_refusal

_DEEPEST_ROOT = 3  # OUTPUT/labels/segmentation/0
_ENTRY_BYTES = 16  # for each array: the file's length, and its checksum


@dataclass(frozen=True)
class RecordedShards:
    """The entries in ``folder``, in which this array is number ``column``."""

    folder: Place
    column: int

    @classmethod
    def of(cls, array: Place) -> "RecordedShards | None":
        if not isinstance(array, Path):
            return cls._at_url(array)
        for root in array.parents[:_DEEPEST_ROOT]:
            with suppress(OSError):
                for metadata in sorted((root / "sepdask").glob("*/zarr.json")):
                    with suppress(ValueError, KeyError, TypeError, AttributeError):
                        paths = json.loads(metadata.read_bytes())["attributes"]["arrays"]
                        return cls(metadata.parent, paths.index(array.relative_to(root).as_posix()))
        return None

    @classmethod
    def _at_url(cls, array: Url) -> "RecordedShards | None":
        """From the copy of the metadata, which needs no listing."""
        roots, path = array.parents[:_DEEPEST_ROOT], array.name
        for root, documents in zip(roots, concurrently(_copy_in, roots), strict=True):
            for key, document in documents.items():
                if path in (paths := document["attributes"].get("arrays", ())):
                    return cls(root / key.removesuffix("/zarr.json"), paths.index(path))
            path = f"{root.name}/{path}"
        return None

    def is_empty(self, number: int) -> bool:
        """Whether the shard is known to have been all zeros."""
        try:
            entry = (self.folder / f"c.{number}.0.0").read_bytes()
        except FileNotFoundError:
            return False
        return entry[self.column * _ENTRY_BYTES :][:_ENTRY_BYTES] == bytes(_ENTRY_BYTES)


def _copy_in(root: Url) -> Documents:
    try:
        return copied_documents(json.loads((root / COPY_KEY).read_bytes())) or {}
    except (OSError, ValueError) as error:
        if not is_refusal(error):
            raise
        return {}
