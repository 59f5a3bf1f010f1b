"""Checks the files of a sepdask output against its record, so a lost one is not read as zeros."""

import json
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from sepdask.io.output.formats import DEEPEST_NESTING, Documents, Format
from sepdask.io.output.metadata_copy import COPY_GROUP, copied_documents
from sepdask.io.output.record import decode_entry
from sepdask.io.sharding import crc32
from sepdask.storage.locations import Location, Url
from sepdask.storage.ranges import concurrently
from sepdask.storage.stores import is_refusal


@dataclass(frozen=True)
class RecordedShards:
    """The record in ``folder`` of an array's shards. The array is its number ``column``."""

    folder: Location
    column: int
    form: Format

    @classmethod
    def of(cls, array: Location, form: Format) -> "RecordedShards | None":
        if not isinstance(array, Path):
            return cls._at_url(array, form)
        for root in array.parents[:DEEPEST_NESTING]:
            path = array.relative_to(root).as_posix()
            with suppress(OSError):
                for metadata in sorted((root / "sepdask").glob(form.key("*"))):
                    with suppress(ValueError, KeyError, TypeError, AttributeError):
                        paths = form.attributes(json.loads(metadata.read_bytes()))["arrays"]
                        return cls(metadata.parent, paths.index(path), form)
        return None

    @classmethod
    def _at_url(cls, array: Url, form: Format) -> "RecordedShards | None":
        """Find a remote array's record through the copy of the metadata, which needs no listing."""
        roots, path = array.parents[:DEEPEST_NESTING], array.name
        copies = concurrently(partial(_copy_in, form=form), roots)
        for root, documents in zip(roots, copies, strict=True):
            for key, document in documents.items():
                if path in (paths := form.attributes(document).get("arrays", ())):
                    return cls(root / key.rpartition("/")[0], paths.index(path), form)
            path = f"{root.name}/{path}"
        return None

    def is_empty(self, number: int) -> bool:
        """Whether the shard is known to have been all zeros."""
        with suppress(ValueError):  # a damaged entry
            return self._entry(number) == (0, 0)
        return False

    def contradicts(self, number: int, content: bytes) -> bool:
        """Whether the shard is known to have been written with another ``content``."""
        return self._entry(number) not in (None, (len(content), crc32(content)))

    def _entry(self, number: int) -> tuple[int, int] | None:
        try:
            entry = (self.folder / self.form.entry_name.format(number)).read_bytes()
        except FileNotFoundError:
            return None
        return decode_entry(entry)[self.column]


def _copy_in(root: Url, form: Format) -> Documents:
    try:
        return copied_documents(json.loads((root / form.key(COPY_GROUP)).read_bytes()), form) or {}
    except (OSError, ValueError) as error:
        if not is_refusal(error):
            raise
        return {}
