"""The checkpoint of filter learning, from which it resumes with the same result."""

from __future__ import annotations

import math
import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass

import numpy as np

from sepdask.errors import InputError
from sepdask.filters.archive import Archive, StrPath, open_archive
from sepdask.learn.bank.descent import Descent
from sepdask.learn.bank.preparation import Patch
from sepdask.learn.bank.sparse_coding import Code, Partition
from sepdask.learn.checkpoint import CheckpointFile

_DESCENT_ARRAYS = ("filters", "velocity", "shifts", "restarted")
_CODE_ARRAYS = ("filters", "places", "amplitudes")


@dataclass
class BankState:
    """The state of filter learning between two iterations."""

    descent: Descent
    rng: np.random.Generator
    history: list[float]
    usage: np.ndarray
    finished: bool = False


class Checkpoint(CheckpointFile):
    kind = "filter_checkpoint"

    def load(self) -> tuple[BankState, list[Partition]] | None:
        """Return the saved state, or None if there is none. Refuse another run's file."""

        def contents(archive: Archive) -> tuple[BankState, list[Partition]]:
            parts = (archive.part(f"partition{i}") for i in range(archive.meta["n_partitions"]))
            return _state_from(archive.part("state")), [_partition_from(p) for p in parts]

        return self.read(contents)

    def save(self, state: BankState, partitions: Sequence[Partition]) -> None:
        parts = {f"partition{i}": _partition_archive(p) for i, p in enumerate(partitions)}
        self.write({"n_partitions": len(partitions)}, {"state": _state_archive(state), **parts})


def size_in_checkpoint(path: StrPath | None) -> tuple[int, ...] | None:
    """Return the size of the filters in the checkpoint, or None if there are none."""
    if not isinstance(path, str | os.PathLike) or "://" in os.fspath(path):
        return None
    # `Checkpoint` reports a bad file later.
    with suppress(InputError), open_archive(path) as archive:
        return tuple(archive.meta["fingerprint"]["size"])
    return None


def _state_archive(state: BankState) -> Archive:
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


def _state_from(archive: Archive) -> BankState:
    meta, arrays = archive.meta, archive.arrays
    ceiling = math.inf if meta["ceiling"] is None else meta["ceiling"]
    stored = {name: arrays[name] for name in _DESCENT_ARRAYS}
    descent = Descent(**stored, rate=meta["rate"], ceiling=ceiling)
    generator = np.random.PCG64()
    generator.state = meta["random"]
    rng = np.random.Generator(generator)
    return BankState(descent, rng, meta["history"], arrays["usage"], meta["finished"])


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
