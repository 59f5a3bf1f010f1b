"""A file from which learning filters goes on exactly as if it had never stopped."""

from __future__ import annotations

import json
import math
import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from sepdask.errors import InputError
from sepdask.filters.archive import Archive, StrPath, may_be_replaced, open_archive
from sepdask.learn.descent import Descent
from sepdask.learn.preparation import Patch
from sepdask.learn.sparse_coding import Code, Partition

_KIND = "filter_checkpoint"
_DESCENT_ARRAYS = ("filters", "velocity", "shifts", "restarted")
_CODE_ARRAYS = ("filters", "places", "amplitudes")
_INPUTS = ("images", "masks")


@dataclass
class State:
    """All that the client knows between two iterations."""

    descent: Descent
    rng: np.random.Generator
    history: list[float]
    usage: np.ndarray
    finished: bool = False


class Checkpoint:
    """The file at ``path``, which belongs to the run that the JSON ``fingerprint`` describes."""

    def __init__(self, path: StrPath, fingerprint: Mapping[str, Any]) -> None:
        if not isinstance(path, str | os.PathLike):
            raise InputError(f"checkpoint is {path!r}, but must be the path of a file.")
        self._path = Path(path).expanduser()
        if self._path.is_dir() or not self._path.parent.is_dir():
            raise InputError(
                f"checkpoint is {str(path)!r}, but must name a file in a folder that exists."
            )
        self._fingerprint = json.loads(json.dumps(fingerprint))

    def load(self) -> tuple[State, list[Partition]] | None:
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
                parts = (archive.part(f"partition{i}") for i in range(archive.meta["n_partitions"]))
                return _state_from(archive.part("state")), [_partition_from(p) for p in parts]
        raise InputError(objection)

    def save(self, state: State, partitions: Sequence[Partition]) -> None:
        parts = {f"partition{i}": _partition_archive(p) for i, p in enumerate(partitions)}
        meta = {"fingerprint": self._fingerprint, "n_partitions": len(partitions)}
        Archive.of_parts(_KIND, meta, {"state": _state_archive(state), **parts}).save(self._path)

    def _objection(self, archive: Archive) -> str | None:
        if archive.kind != _KIND:
            return f"{self._path} holds a {archive.kind}, not a checkpoint. Choose another name."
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


def size_in_checkpoint(path: StrPath | None) -> tuple[int, ...] | None:
    """The size of the filters that are being learned there, if any are."""
    if not isinstance(path, str | os.PathLike) or "://" in os.fspath(path):
        return None
    # What is wrong with the file is for `Checkpoint` to say.
    with suppress(InputError), open_archive(path) as archive:
        return tuple(archive.meta["fingerprint"]["size"])
    return None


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


def _state_archive(state: State) -> Archive:
    descent = state.descent
    meta = {
        "history": state.history,
        "finished": state.finished,
        "random": state.rng.bit_generator.state,
        "rate": descent.rate,
        "ceiling": None if math.isinf(descent.ceiling) else descent.ceiling,
    }
    arrays = {name: getattr(descent, name) for name in _DESCENT_ARRAYS}
    return Archive("state", meta, {**arrays, "usage": state.usage})


def _state_from(archive: Archive) -> State:
    meta, arrays = archive.meta, archive.arrays
    ceiling = math.inf if meta["ceiling"] is None else meta["ceiling"]
    stored = {name: arrays[name] for name in _DESCENT_ARRAYS}
    descent = Descent(**stored, rate=meta["rate"], ceiling=ceiling)
    generator = np.random.PCG64()
    generator.state = meta["random"]
    rng = np.random.Generator(generator)
    return State(descent, rng, meta["history"], arrays["usage"], meta["finished"])


def _partition_archive(partition: Partition) -> Archive:
    patches, codes = partition.patches, partition.codes
    arrays = {name: np.concatenate([getattr(c, name) for c in codes]) for name in _CODE_ARRAYS}
    arrays["n_atoms"] = np.array([len(code.filters) for code in codes])
    for name in ("values", "valid", "structure"):
        arrays[name] = np.stack([getattr(patch, name) for patch in patches])
    return Archive("partition", {}, arrays)


def _partition_from(archive: Archive) -> Partition:
    arrays = archive.arrays
    ends = np.cumsum(arrays["n_atoms"])[:-1]
    codes = zip(*(np.split(arrays[name], ends) for name in _CODE_ARRAYS), strict=True)
    patches = zip(arrays["values"], arrays["valid"], arrays["structure"].tolist(), strict=True)
    return Partition([Patch(*fields) for fields in patches], [Code(*fields) for fields in codes])
