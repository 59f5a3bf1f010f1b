"""A file that keeps a learner's progress, and belongs to one run."""

from __future__ import annotations

import json
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, TypeVar

from sepdask.errors import InputError
from sepdask.filters.archive import Archive, StrPath, may_be_replaced, open_archive
from sepdask.storage.local import file_destination

Contents = TypeVar("Contents")

_INPUTS = ("images", "masks")


def checkpoint_path(path: StrPath) -> Path:
    """Return the path of a checkpoint, or refuse one that cannot be written."""
    return file_destination(path, "checkpoint")


class CheckpointFile:
    """The file at ``path``, which belongs to the run that the JSON ``fingerprint`` describes."""

    kind: str

    def __init__(self, path: StrPath, fingerprint: Mapping[str, Any]) -> None:
        self._path = checkpoint_path(path)
        self._fingerprint = json.loads(json.dumps(fingerprint))

    def read(self, contents: Callable[[Archive], Contents]) -> Contents | None:
        """What was last saved, or None if nothing was. Another run's file is refused."""
        if not self._path.exists() or not self._path.stat().st_size:
            return None
        if not may_be_replaced(self._path):
            raise InputError(
                f"{self._path} is not a sepdask file. Give the checkpoint another name."
            )
        with open_archive(self._path) as archive:
            objection = self._objection(archive)
            if objection is None:
                return contents(archive)
        raise InputError(objection)

    def write(self, meta: dict[str, Any], parts: dict[str, Archive]) -> None:
        Archive.of_parts(self.kind, {"fingerprint": self._fingerprint, **meta}, parts).save(
            self._path
        )

    def _objection(self, archive: Archive) -> str | None:
        if archive.kind != self.kind:
            return (
                f"{self._path} holds a {archive.kind}, not a checkpoint of this kind of "
                "learning. Choose another name."
            )
        saved = archive.meta["fingerprint"]
        changes = [
            _change(name, saved[name], value)
            for name, value in self._fingerprint.items()
            if saved[name] != value
        ]
        if not changes:
            return None
        return (
            f"{self._path} is the checkpoint of another run: {'; '.join(changes)}. "
            "Repeat that run's arguments to resume it, or delete the file to start again."
        )


def _change(name: str, before: Any, now: Any) -> str:
    if name not in _INPUTS:
        return f"{name} was {before} and is now {now}"
    if len(before) != len(now):
        return f"the number of {name} was {len(before)} and is now {len(now)}"
    index = next(i for i in range(len(now)) if before[i] != now[i])
    old, new = before[index], now[index]
    if old is None or new is None:
        return f"{name}[{index}] was {'added' if old is None else 'removed'}"
    return f"{name}[{index}] differs in its {', '.join(k for k in new if old.get(k) != new[k])}"
