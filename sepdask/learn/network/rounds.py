"""The driver's side of training: replicas take some steps apart, then continue from their mean."""

from __future__ import annotations

import math
from dataclasses import dataclass
from time import monotonic
from typing import NamedTuple

import numpy as np

from sepdask.cluster.executor import Executor
from sepdask.cluster.progress import progress
from sepdask.errors import JobError
from sepdask.filters.archive import Archive
from sepdask.learn.checkpoint import CheckpointFile
from sepdask.learn.network.optimiser import OptimiserState, new_state
from sepdask.learn.network.scoring import Counts
from sepdask.learn.network.task import LocalSteps, TrainingTask, count_hits, descend

_MAX_STEPS_APART, _MIN_ROUNDS = 16, 7
_MAX_WARM_UP_STEPS = 50
_FINAL_SHARE = 0.15  # of the schedule, for which the held-out labels are trained on too
_SECONDS_BETWEEN_SAVES = 10
_SAVED_FIELDS = ("step", "seconds", "done", "held_out")


class Schedule(NamedTuple):
    """The learning rate falls linearly to 0, by the end of ``steps`` or of ``seconds``."""

    steps: int
    seconds: float | None
    learning_rate: float
    replicas: int
    seed: int


@dataclass
class TrainingState:
    """All that the driver knows between two rounds."""

    parameters: np.ndarray
    replicas: list[OptimiserState]
    step: int = 0
    seconds: float = 0.0
    done: float = 0.0  # the share of the schedule
    held_out: tuple[float, float] | None = None  # precision and recall


class NetworkCheckpoint(CheckpointFile):
    kind = "network_checkpoint"

    def load(self) -> TrainingState | None:
        return self.read(_state_from)

    def save(self, state: TrainingState) -> None:
        fields = {name: getattr(state, name) for name in _SAVED_FIELDS}
        parts = {"state": Archive("network", fields, {"parameters": state.parameters})}
        parts |= {
            f"replica{i}": Archive("replica", {}, own) for i, own in enumerate(state.replicas)
        }
        self.write({"n_replicas": len(state.replicas)}, parts)

    def _objection(self, archive: Archive) -> str | None:
        if archive.kind == "deep_checkpoint":
            return (
                f"{self._path} is a checkpoint of the one-scale network of sepdask 0.1. Finish "
                "that run with that version, or delete the file to train today's network."
            )
        return super()._objection(archive)


def _state_from(archive: Archive) -> TrainingState:
    replicas = [dict(archive.part(f"replica{i}").arrays) for i in range(archive.meta["n_replicas"])]
    state = archive.part("state")
    return TrainingState(state.arrays["parameters"], replicas, *map(state.meta.get, _SAVED_FIELDS))  # type: ignore[arg-type]


@dataclass(frozen=True)
class Trainer:
    """``executor`` has ``task`` on its workers. ``threshold`` is None if it is to be fitted."""

    executor: Executor
    task: TrainingTask
    schedule: Schedule
    threshold: float | None

    def train(
        self, parameters: np.ndarray, checkpoint: NetworkCheckpoint | None, *, show: bool
    ) -> TrainingState:
        """Train from ``parameters``, or from the checkpoint if it has been saved."""
        fresh = new_state(self.task.network) | {"loss": self.task.loss.new_state()}
        state = checkpoint and checkpoint.load()
        state = state or TrainingState(parameters, [fresh] * self.schedule.replicas)
        saved, steps = -math.inf, self.schedule.steps
        left = steps - round(state.done * steps)
        with progress("Training", left, show=show, unit="steps") as advance:
            while state.done < 1:
                before = state.done
                self._round(state)
                if before < 1 - _FINAL_SHARE <= state.done and self.task.patches.pool.holds_out:
                    trained, held = self.counts(state.parameters, self.threshold is not None)
                    threshold = self.threshold or trained.best_threshold()
                    state.held_out = held.precision_and_recall(threshold)
                if checkpoint and (state.done == 1 or monotonic() > saved + _SECONDS_BETWEEN_SAVES):
                    checkpoint.save(state)
                    saved = monotonic()
                advance(round(state.done * steps) - round(before * steps))
        return state

    def counts(self, parameters: np.ndarray, only_held_out: bool = False) -> list[Counts]:
        """The network's hits on the scored crops' trained voxels, and on their held-out ones."""
        items = [(index, parameters, only_held_out) for index in self.task.patches.pool.scored]
        return [Counts(*own) for own in np.sum(self.executor.map(count_hits, items), axis=0)]

    def _round(self, state: TrainingState) -> None:
        plan, started = self.schedule, monotonic()
        count = min(-(-plan.steps // _MIN_ROUNDS), _MAX_STEPS_APART, plan.steps - state.step)
        warm_up = min(plan.steps / 8, _MAX_WARM_UP_STEPS)
        rates = [
            plan.learning_rate
            * min((state.step + k + 1) / warm_up, 1)
            * max(1 - state.done - k / plan.steps, 0)
            for k in range(count)
        ]
        is_final = state.done >= 1 - _FINAL_SHARE
        items = [
            LocalSteps(
                state.parameters, own, state.step, rates, is_final, (plan.seed, state.step, i)
            )
            for i, own in enumerate(state.replicas)
        ]
        parameters, replicas = zip(*self.executor.map(descend, items), strict=True)
        state.parameters, state.replicas = np.mean(parameters, axis=0), list(replicas)
        if not np.isfinite(state.parameters).all():
            raise JobError("Training diverged. Look for extreme values in the images.")
        if state.step:  # the first round may have had to compile
            state.seconds += monotonic() - started
        state.step += count
        state.done = min(
            max(state.step / plan.steps, state.seconds / (plan.seconds or math.inf)), 1
        )
