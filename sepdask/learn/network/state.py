"""All that the client knows between two rounds of training a stack, and its checkpoint."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from sepdask.filters.archive import Archive
from sepdask.learn.checkpoint import CheckpointFile
from sepdask.learn.network.optimiser import OptimizerState

_FIELDS = ("step", "seconds", "done", "best_loss", "strikes")


@dataclass
class State:
    numbers: np.ndarray
    kept: np.ndarray  # the numbers that the held-out cells have last approved of
    memories: list[OptimizerState]  # one for each replica
    step: int = 0
    seconds: float = 0.0
    done: float = 0.0  # the share of the schedule
    best_loss: float = 2.0  # no squared error of probabilities is larger
    strikes: int = 0  # checks in a row that were clearly worse than the best


class DeepCheckpoint(CheckpointFile):
    kind = "deep_checkpoint"

    def load(self) -> State | None:
        return self.read(_state_from)

    def save(self, state: State) -> None:
        arrays = {"numbers": state.numbers, "kept": state.kept}
        parts = {"state": Archive("stack", {f: getattr(state, f) for f in _FIELDS}, arrays)}
        parts |= {f"replica{i}": Archive("replica", {}, m) for i, m in enumerate(state.memories)}
        self.write({"n_replicas": len(state.memories)}, parts)


def _state_from(archive: Archive) -> State:
    replicas = (archive.part(f"replica{i}") for i in range(archive.meta["n_replicas"]))
    state = archive.part("state")
    return State(
        state.arrays["numbers"],
        state.arrays["kept"],
        [dict(replica.arrays) for replica in replicas],
        **{field: state.meta[field] for field in _FIELDS},
    )
