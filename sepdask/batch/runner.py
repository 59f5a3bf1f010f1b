"""Taking each input of a job file through its steps."""

import signal
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from distributed import Client

from sepdask.batch.inputs import find_inputs, seconds_unchanged
from sepdask.batch.reading import JobFile
from sepdask.batch.steps import IMAGE, main_input
from sepdask.display import printable, say
from sepdask.engine.planning.plan import Plan
from sepdask.engine.prepared import output_state
from sepdask.engine.run import JobReport
from sepdask.errors import (
    InputError,
    JobError,
    OutputExistsError,
    SepdaskError,
    StoppedError,
    collect_doubts,
    without_credentials,
)
from sepdask.io.output.folder import OutputFolder
from sepdask.jobs.declaration.writing import WritingJob

_READING = ("image", "axes", "level")
_REMAKE = "To have it made again, delete it and the outputs made from it."


@dataclass
class Task:
    """One step for one input. ``found`` is what its output was when the run reached it."""

    spec: Any
    keywords: dict[str, Any]
    found: str = "new"
    plan: Plan | None = None
    report: JobReport | None = None

    @property
    def run(self) -> str:
        return self.spec.command

    @property
    def out(self) -> str:
        return self.keywords["out"]

    def reads(self, other: "Task") -> list[str]:
        """The keys by which it reads the output of ``other``."""
        return [
            key
            for key, value in self.keywords.items()
            if key != "out" and isinstance(value, str) and f"{value}/".startswith(f"{other.out}/")
        ]

    def declared(self, **changes: Any) -> WritingJob[Any]:
        keywords = self.keywords | changes
        keywords[main_input(self.spec)] = keywords.pop(IMAGE)
        return self.spec(**keywords)

    def call(self, **changes: Any) -> Any:
        with collect_doubts():
            return self.declared(**changes).execute()


@dataclass
class StepResult:
    """``state`` is new, unfinished, finished, waiting, done or failed."""

    input: str
    state: str = "new"
    error: str | None = None
    tasks: list[Task] = field(default_factory=list)


class _ClusterError(Exception):
    """No input is to blame, so the run ends. Its cause is the real error."""


@dataclass
class Batch:
    """``signals`` are those received so far. The cluster is left for ``opened`` to close."""

    job: JobFile
    opened: ExitStack
    signals: Sequence[signal.Signals]
    dry_run: bool
    part: str | None
    client: Client | None = None

    def run(self) -> list[StepResult]:
        if self.job.cluster.is_mpi and not self.dry_run:
            self.client = self.opened.enter_context(self.job.cluster.started())
        inputs = find_inputs(self.job)
        outcomes = [StepResult(location, error=problem) for location, problem in inputs.items()]
        no_cluster = None
        for outcome in outcomes:
            try:
                if outcome.error is None and self._survey(outcome):
                    outcome.error = no_cluster
                    if no_cluster is None:
                        self._take(outcome)
            except StoppedError:
                raise KeyboardInterrupt from None
            except _ClusterError as error:
                raise error.__cause__ or error from None
            except Exception as error:  # whatever a file does to its reader, the others go on
                outcome.error = _explained(error)
                if isinstance(error, JobError) and not self.signals and self._has_lost_cluster():
                    no_cluster = "It was not tried, as the cluster has no workers. Run again."
            if self.signals:  # compiled code may turn a stop into another error, or into none
                raise KeyboardInterrupt
            if outcome.error is not None:
                outcome.state = "failed"
        return outcomes

    def _survey(self, outcome: StepResult) -> bool:
        """Find an input's state without a cluster, and return whether there is work to do."""
        tasks = [Task(step.spec, step.keywords(outcome.input)) for step in self.job.steps]
        for task in tasks:
            task.found = output_state(OutputFolder.at(task.out))
        outcome.tasks = tasks
        found = {task.found for task in tasks}
        outcome.state = found.pop() if len(found) == 1 else "unfinished"
        min_age = self.job.min_age
        if min_age and outcome.state != "finished" and seconds_unchanged(outcome.input) < min_age:
            outcome.state = "waiting"
            return False
        for task in tasks:
            awaited = [t for t in tasks if t.found != "finished" and task.reads(t)]
            gone = [t.out for t in awaited if t.found == "new"]
            if gone and task.found != "new":
                raise InputError(
                    f"{task.out} was made from {gone[0]}, which is gone, so it cannot be known to "
                    "be up to date. Restore that, or delete this too, or move the input away."
                )
            if task.found == "finished" and not awaited:
                task.call()  # which only compares its inputs and settings with those recorded
        return outcome.state != "finished" and (self.part is None or tasks[0].found != "finished")

    def _take(self, outcome: StepResult) -> None:
        if self.client is None:
            # Before anything is computed or submitted, each step gets its say on a real input.
            self._plan(outcome.tasks)
        if self.dry_run:
            return
        for task in outcome.tasks if self.part is None else outcome.tasks[:1]:
            if task.found == "finished":
                task.call()
                continue
            client = self._client()
            say(printable(without_credentials(f"{task.run}: {outcome.input} -> {task.out}")))
            task.report = task.call(client=client, part=self.part, progress=True)
            if self.part is None:
                task.call()  # the input may have changed while it was read
        outcome.state = "done" if self.part is None else "unfinished"

    def _plan(self, tasks: list[Task]) -> None:
        for number, task in enumerate(tasks):
            instead = None if task.found == "finished" else _stand_in(task, tasks[:number])
            if instead is not None:
                part = self.part if number == 0 else None
                plan = task.call(**instead, **self._planning, dry_run=True, part=part)
                task.plan = plan if self.dry_run else None

    @cached_property
    def _planning(self) -> dict[str, Any]:
        try:
            return self.job.cluster.planning  # which may have to ask a scheduler
        except Exception as error:
            raise _ClusterError from error

    def _client(self) -> Client:
        if self.client is None:
            try:
                self.client = self.opened.enter_context(self.job.cluster.started())
            except Exception as error:
                raise _ClusterError from error
        return self.client

    def _has_lost_cluster(self) -> bool:
        """If so, each remaining input would only wait for workers in its turn."""
        try:
            return self.client is not None and not self.client.nthreads()
        except (OSError, RuntimeError, AttributeError):  # a closed client has no scheduler
            return True


def _stand_in(task: Task, earlier: list[Task]) -> dict[str, Any] | None:
    """Keywords that replace an image not made yet by one like it. None if there is no such."""
    awaited = [other for other in earlier if other.found != "finished" and task.reads(other)]
    if not awaited:
        return {}
    maker = awaited[0]
    is_like = maker.spec.keeps_shape and task.keywords["image"] == maker.out and task.found == "new"
    if not is_like or len(awaited) > 1 or task.reads(maker) != ["image"]:
        return None
    if maker.keywords.keys() & {"region", "channel"}:  # its output is only a part of its input
        return None
    if (before := _stand_in(maker, earlier[: earlier.index(maker)])) is None:
        return None
    instead = {key: maker.keywords[key] for key in _READING if key in maker.keywords} | before
    # Axes and level are the step's own to choose, and would apply to its mask too.
    own = task.keywords.keys() & {"axes", "level"}
    return None if own or (len(instead) > 1 and "mask" in task.keywords) else instead


def _explained(error: Exception) -> str:
    text = without_credentials(str(error))
    if isinstance(error, OutputExistsError) and "overwrite=True" in text:
        return f"{text.rpartition('. ')[0]}. {_REMAKE}"  # the remedy is a flag that run lacks
    return text if isinstance(error, SepdaskError | OSError) else f"{type(error).__name__}: {text}"
