"""The client's half of training a stack: replicas take some steps apart, then take their mean."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from time import monotonic
from typing import Any, NamedTuple

import numpy as np
from distributed import Client

from sepdask.cluster.executor import mapper
from sepdask.cluster.progress import progress
from sepdask.errors import JobError
from sepdask.learn.network.state import DeepCheckpoint, State
from sepdask.learn.network.task import LocalSteps, TrainingTask
from sepdask.learn.sampling.samples import Samples

_MAX_STEPS_APART, _MIN_ROUNDS = 25, 20
_N_CHECKS = 16
# The last steps see the images as they are, as optics and labels are never quite symmetric.
_TURNED_SHARE = 0.7
# A held-out loss counts as worse only beyond its own noise.
_CLEARLY_WORSE, _MAX_STRIKES = 1.1, 5
_SECONDS_BETWEEN_SAVES = 10


class Schedule(NamedTuple):
    """The rate falls linearly to 0, by the end of ``steps`` or of ``seconds``."""

    steps: int
    seconds: float | None
    rate: float
    replicas: int
    seed: int


@dataclass(frozen=True)
class Trainer:
    """``run(method, calls)`` calls a method of the workers' lesson once for each of ``calls``."""

    lesson: TrainingTask
    schedule: Schedule
    run: Callable[[Callable[..., Any], Sequence[tuple[Any, ...]]], list[Any]]

    def train(self, checkpoint: DeepCheckpoint | None, label: str, *, show: bool) -> State:
        optimiser, steps = self.lesson.optimiser, self.schedule.steps
        memories = [optimiser.new_memory()] * self.schedule.replicas
        state = (checkpoint and checkpoint.load()) or State(
            optimiser.start, optimiser.start, memories
        )
        saved, shown = -math.inf, round(state.done * steps)
        with progress(label, steps - shown, show=show, unit="steps") as advance:
            while state.done < 1:
                before = state.done
                self._round(state)
                if int(state.done * _N_CHECKS) > int(before * _N_CHECKS):
                    self._check(state)
                if checkpoint and (state.done == 1 or monotonic() > saved + _SECONDS_BETWEEN_SAVES):
                    checkpoint.save(state)
                    saved = monotonic()
                advance(round(state.done * steps) - round(before * steps))
        return state

    def scores(self, numbers: np.ndarray) -> Samples:
        """The classes' probabilities in the cells that are checked."""
        return Samples.joined(self._on_checks(TrainingTask.samples, numbers))

    def _round(self, state: State) -> None:
        plan, started = self.schedule, monotonic()
        count = min(-(-plan.steps // _MIN_ROUNDS), _MAX_STEPS_APART)
        steps = range(state.step, min(state.step + count, plan.steps))
        rate = plan.rate * max(1 - state.done - len(steps) / plan.steps / 2, 0)
        turn = state.done < _TURNED_SHARE
        calls = [
            (state.numbers, memory, LocalSteps(steps, rate, turn, (plan.seed, state.step, replica)))
            for replica, memory in enumerate(state.memories)
        ]
        numbers, memories = zip(*self.run(TrainingTask.descend, calls), strict=True)
        state.numbers, state.memories = np.mean(numbers, axis=0), list(memories)
        if not np.isfinite(state.numbers).all():
            raise JobError("Training diverged. Look for extreme values in the images.")
        if state.step:  # the first round may have had to compile
            state.seconds += monotonic() - started
        state.step = steps.stop
        state.done = min(
            max(state.step / plan.steps, state.seconds / (plan.seconds or math.inf)), 1
        )

    def _check(self, state: State) -> None:
        if not self.lesson.patches.pool.holds_out:
            state.kept = state.numbers
            return
        started = monotonic()
        errors, weights = np.sum(self._on_checks(TrainingTask.loss, state.numbers), axis=0)
        state.seconds += monotonic() - started
        state.best_loss = min(state.best_loss, loss := float(errors / weights))
        if loss <= _CLEARLY_WORSE * state.best_loss:
            state.kept, state.strikes = state.numbers, 0
        else:
            state.strikes += 1
        if state.strikes == _MAX_STRIKES:
            state.done = 1

    def _on_checks(self, method: Callable[..., Any], numbers: np.ndarray) -> list[Any]:
        every, parts = range(len(self.lesson.patches.pool.checks)), self.schedule.replicas
        return self.run(method, [(numbers, every[i::parts]) for i in every[:parts]])


@contextmanager
def trainer(client: Client, lesson: TrainingTask, schedule: Schedule) -> Iterator[Trainer]:
    with mapper(client, _teach, lesson) as map_over:

        def run(method: Callable[..., Any], calls: Sequence[tuple[Any, ...]]) -> list[Any]:
            tasks = [(index, method, arguments) for index, arguments in enumerate(calls)]
            results = {task[0]: result for task, result in map_over(tasks)}
            return [results[index] for index in range(len(calls))]

        yield Trainer(lesson, schedule, run)


def _teach(task: tuple[int, Callable[..., Any], tuple[Any, ...]], lesson: TrainingTask) -> Any:
    _, method, arguments = task
    return method(lesson, *arguments)
