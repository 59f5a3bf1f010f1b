"""Which files in an output's folder sepdask wrote. No others are ever deleted or replaced."""

import re
from collections.abc import Iterable, Sequence
from pathlib import PurePosixPath

from sepdask.io.output.arrays import OutputArray
from sepdask.io.output.folder import CLAIM, OutputFolder
from sepdask.io.output.formats import Format
from sepdask.io.output.inventory import take_inventory
from sepdask.io.output.notes import DOUBTS_FOLDER
from sepdask.io.output.record import RECORDS_GROUP, Record
from sepdask.io.output.state import SWAP_JOURNAL
from sepdask.storage.local import DRAFT_SUFFIX

RECEIPT = "sepdask/receipt.json"
"""What a job file notes about an output. `verify` ignores it, and overwriting drops it."""

_NUMBER = re.compile(r"(?<![^/.])(0|[1-9][0-9]*)(?![^/.])")
_DOUBT = re.compile(rf"{DOUBTS_FOLDER}/[0-9a-f]{{16}}")


class OwnFiles:
    """The keys that an output with these ``metadata`` files and ``records`` can have."""

    def __init__(self, metadata: Iterable[str], records: Sequence[Record]) -> None:
        self.metadata = frozenset(metadata)
        # For each pattern of key: how many of its numbers belong to the node's path, and so must
        # match, followed by the numbers of the last shard's key, which are the highest.
        self._limits: dict[str, list[list[int]]] = {}
        for record in records:
            for numbered in _nodes(record):
                shape, limits = _split(numbered.key(len(record.shards) - 1))
                prefix = _split(numbered.path)[1]
                self._limits.setdefault(shape, []).append([len(prefix), *limits])

    @classmethod
    def of(cls, folder: OutputFolder) -> "OwnFiles":
        """Return the own files of the output in ``folder``, going by its metadata."""
        inventory = take_inventory(folder)
        if inventory is None:
            return cls((), ())
        form, records = inventory.form, inventory.records
        described = inventory.intact or _metadata_keys(form, records)
        return cls([*described, *form.group(RECORDS_GROUP, {}), *form.group("", {})], records)

    def __contains__(self, key: str) -> bool:
        key = DRAFT_SUFFIX.sub("", key)
        if key in self.metadata or key in (SWAP_JOURNAL, CLAIM, RECEIPT) or _DOUBT.fullmatch(key):
            return True
        shape, numbers = _split(key)
        return any(
            numbers[:fixed] == limits[:fixed] and all(map(int.__le__, numbers, limits))
            for fixed, *limits in self._limits.get(shape, ())
        )

    def is_obstructed_by(self, key: str) -> bool:
        """Whether a file at ``key`` is where this output needs a file or a folder."""
        if any(str(path) in self for path in (key, *PurePosixPath(key).parents)):
            return True
        if any(name.startswith(f"{key}/") for name in self.metadata):
            return True
        shape = f"{_split(key)[0]}/"
        return "/" in key and any(own.startswith(shape) for own in self._limits)


def _nodes(record: Record) -> list[Record | OutputArray]:
    return [record, *record.arrays]


def _split(key: str) -> tuple[str, list[int]]:
    """Return a key with a placeholder for each number in it, and those numbers."""
    return _NUMBER.sub("\0", key), [int(number) for number in _NUMBER.findall(key)]


def _metadata_keys(form: Format, records: Sequence[Record]) -> set[str]:
    """Return the keys of the metadata, for an output that has no intact copy of it."""
    nodes = [node for record in records for node in _nodes(record)]
    groups = {"/".join(group.parts) for n in nodes for group in PurePosixPath(n.path).parents}
    keys = {key for node in nodes for key in node.documents()}
    return keys.union(*(form.group(group, {}) for group in {*groups, f"{RECORDS_GROUP}/findings"}))
