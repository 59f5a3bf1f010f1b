"""What a job file's steps did for one input, kept inside one of its outputs.

An output knows its own job. The receipt adds what no output holds: what a removed intermediate
was made from, which checks have been done, and the numbers for the summary.
"""

from __future__ import annotations

import hashlib
import json
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from sepdask.engine.fingerprints import snapshot
from sepdask.engine.worker import on_output
from sepdask.errors import InputError, without_credentials
from sepdask.io.image.differences import differences
from sepdask.io.output.folder import OutputFolder
from sepdask.io.output.ownership import RECEIPT
from sepdask.storage.locations import file_stamp, locate

FORMAT_VERSION = 1


@dataclass
class Entry:
    """One finished step. ``basis`` has its settings, and a `source_state` of each input.

    For an input that an earlier step made, ``basis`` has that step's ``id``. A step gets a new
    ``id`` whenever it is done on another basis.
    """

    id: str
    basis: dict[str, Any]
    numbers: dict[str, Any] = field(default_factory=dict)
    doubts: list[str] = field(default_factory=list)
    files: list[str] = field(default_factory=list)
    """The keys, such as ``table``, of what the step wrote."""

    def changes(self, basis: dict[str, Any]) -> list[str]:
        """How ``basis`` differs from this entry's, in words."""
        return differences(self.basis, basis, finished=True)


@dataclass
class Receipt:
    """``input`` is the input's location, and ``placeholders`` are its values for those."""

    input: str
    placeholders: dict[str, str] = field(default_factory=dict)
    entries: dict[str, Entry] = field(default_factory=dict)
    thumbnail: str | None = None
    revision: int = 0

    @classmethod
    def newest_in(cls, folders: Iterable[OutputFolder]) -> Receipt | None:
        return max(cls._read_each(folders), key=lambda receipt: receipt.revision, default=None)

    @classmethod
    def _read_each(cls, folders: Iterable[OutputFolder]) -> Iterator[Receipt]:
        for folder in folders:
            found = on_output(folder, partial(folder.read_json, RECEIPT))
            if isinstance(found, dict) and found.pop("format_version", None) == FORMAT_VERSION:
                with suppress(TypeError, KeyError):  # a damaged one is no worse than none
                    found["entries"] = {key: Entry(**e) for key, e in found["entries"].items()}
                    yield cls(**found)

    def write(self, folder: OutputFolder) -> None:
        self.revision += 1
        document = {"format_version": FORMAT_VERSION} | asdict(self)
        on_output(folder, lambda: folder.write_json(RECEIPT, document))


def source_state(location: str, *, is_saved_value: bool) -> Any:
    """JSON that changes when the image or file at ``location`` does. None if it is not there."""
    place = locate(location)
    if not is_saved_value:
        with suppress(InputError):
            return snapshot(location)
    if not place.exists() or place.is_dir():
        return None
    if is_saved_value and isinstance(place, Path):  # a model may be copied, or saved again
        return hashlib.sha256(place.read_bytes()).hexdigest()
    version = json.dumps([without_credentials(location), file_stamp(place)])
    return hashlib.sha256(version.encode()).hexdigest()
