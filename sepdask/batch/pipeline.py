"""One input's way through a job file's steps: what is done, what is stale, and doing the rest."""

from __future__ import annotations

import logging
import uuid
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, Literal

from sepdask.batch.paths import Input
from sepdask.batch.receipts import Entry, Receipt, source_state
from sepdask.batch.steps import Step
from sepdask.batch.tasks import Task
from sepdask.display import printable, say
from sepdask.engine.prepared import PreparedJob
from sepdask.engine.replacement import remove_output
from sepdask.engine.run import JobReport
from sepdask.engine.worker import on_output
from sepdask.errors import (
    JobError,
    MissingInputError,
    OtherJobError,
    collect_doubts,
    without_credentials,
)
from sepdask.jobs.declaration.writing import WritingJob
from sepdask.report.thumbnail import thumbnail_of

logger = logging.getLogger(__name__)

State = Literal["done", "new", "unfinished", "finished", "waiting", "stale", "failed"]


@dataclass(frozen=True)
class Mode:
    """The flags of `sepdask run`, and whether the job has a summary."""

    dry_run: bool = False
    part: str | None = None
    redo: bool = False
    has_summary: bool = False


class StaleError(Exception):
    """An input's results are out of date, and may not be replaced."""


@dataclass
class Pipeline:
    """``error`` says why the input failed, or why it is stale."""

    input: Input
    mode: Mode
    tasks: list[Task]
    receipt: Receipt
    state: State = "new"
    error: str | None = None
    _sources: dict[str, Any] = field(default_factory=dict)

    @classmethod
    def of(cls, item: Input, steps: Sequence[Step], mode: Mode) -> Pipeline:
        tasks, seen = [], Counter[str]()
        for step in steps:
            keywords, name = step.keywords(item), str(step.spec.command)
            seen[name] += 1
            key = without_credentials(keywords.get("out") or f"{name} {seen[name]}")
            tasks.append(Task(step, keywords, key))
        return cls(item, mode, tasks, Receipt(without_credentials(item.location)))

    @property
    def pending(self) -> list[Task]:
        """The tasks to do: those not finished, and the removed ones that they need."""
        needed: list[Task] = []
        for task in reversed(self.tasks):
            is_wanted = not task.is_stored and any(self._needs(later, task) for later in needed)
            if is_wanted or not task.is_finished:
                needed.insert(0, task)
        return needed if self.mode.part is None else [t for t in needed if t is self.tasks[0]]

    @property
    def outside_images(self) -> list[str]:
        """The locations of the images that pending tasks read, and that no step makes."""
        return list(
            {
                task.keywords[key]: None
                for task in self.pending
                for key in task.step.input_keys
                if not (self._maker(task, key) or task.step.is_saved_value(key))
            }
        )

    def survey(self) -> None:
        """Find the state of each task, and of the input. Starts no cluster."""
        writing = [task for task in self.tasks if task.step.writes]
        for task in writing:
            task.found = task.output_state()
        begun = (task.folder for task in writing if task.found != "new")
        self.receipt = Receipt.newest_in(begun) or self.receipt
        for task in reversed(self.tasks):
            if not task.step.writes and task.key in self.receipt.entries:
                task.found = "finished" if task.out is None or Path(task.out).exists() else "new"
            elif self._was_removed(task):
                task.found = "removed"
        for task in self.tasks:
            if task.is_finished:
                self._compare(task)
        self._refuse_stale()
        is_new = all(task.found == "new" for task in self.tasks)
        is_finished = all(task.is_finished for task in self.tasks)
        self.state = "finished" if is_finished else "new" if is_new else "unfinished"

    def plan(self, cluster: dict[str, Any]) -> None:
        """Let each pending step check its input and the cluster, before anything is computed."""
        for task in (task for task in self.pending if task.step.writes):
            instead = task.stand_in(self.tasks[: self.tasks.index(task)])
            if instead is not None:
                plan = self._with_job(task, lambda job: job.plan(**cluster), **instead)
                task.plan = plan if self.mode.dry_run else None
                task.prepared = None if instead else task.prepared

    def run(self, client: Any, *, progress: bool) -> None:
        """Do the pending tasks, and remove each intermediate as soon as nothing needs it."""
        for task in self.pending:
            if progress:
                target = f" -> {task.out}" if task.out else ""
                say(printable(without_credentials(f"{task.run}: {self.input.location}{target}")))
            basis = self._basis(task)  # beforehand, so that a change meanwhile is seen later
            with collect_doubts() as doubts:
                result = self._execute(task, client, progress)
            if self.mode.part is not None:
                self.state = "unfinished"
                return
            task.is_done = True
            self._note(task, basis, result, doubts)
            self.tidy(has_news=True)
        self.state = "done"

    def tidy(self, *, has_news: bool = False) -> None:
        """Store the receipt, and then remove the intermediates that nothing needs any longer."""
        pending = self.pending
        spent = [
            task
            for task in self.tasks
            if not task.step.keep and task.is_finished
            if not any(self._needs(later, task) for later in pending)
            if task.output_state() != "new"
        ]
        homes = [t for t in self.tasks if t.is_stored and t not in spent]
        homes = [t for t in homes if t.step.keep or t.output_state() == "finished"]
        lacks_picture = self.mode.has_summary and not (pending or self.receipt.thumbnail)
        if not homes or not (has_news or spent or lacks_picture):
            return
        if self.mode.has_summary and not pending:
            self.receipt.thumbnail = thumbnail_of(str(homes[-1].out))
        self.receipt.placeholders = self.input.image_names
        self.receipt.write(homes[-1].folder)
        for task in spent:
            logger.info("Removing the intermediate %s", task.label)
            on_output(task.folder, partial(remove_output, task.folder))

    def _needs(self, task: Task, other: Task) -> bool:
        """Whether it reads the output of ``other``. A report also shows its subject's inputs."""
        subjects = [t for t in self.tasks if task.run == "report" and task.reads(t)]
        return any(reader.reads(other) for reader in (task, *subjects))

    def _maker(self, task: Task, key: str) -> Task | None:
        return next((other for other in self.tasks if key in task.reads(other)), None)

    def _was_removed(self, task: Task) -> bool:
        """Whether its output is gone, or partly gone, after all that reads it was finished."""
        is_partial = task.found == "unfinished" and task.key in self.receipt.entries
        if not (task.found == "new" or (is_partial and not task.step.keep)):
            return False
        readers = [later for later in self.tasks if later.step.writes and later.reads(task)]
        is_noted = not task.step.keep and task.key in self.receipt.entries
        return is_noted or (bool(readers) and all(later.is_finished for later in readers))

    def _compare(self, task: Task) -> None:
        """Find whether a finished task would still be done in the same way."""
        makers = [other for other in self.tasks if task.reads(other)]
        entry = self.receipt.entries.get(task.key)
        if stale := next((other for other in makers if other.stale), None):
            task.stale = f"{task.label} was made from {stale.label}, which is stale."
            return
        # An intermediate that was made again is another file, though it holds the same.
        is_renewable = entry is not None and not all(other.step.keep for other in makers)
        if task.is_stored and all(other.is_stored for other in makers) and not is_renewable:
            try:
                with collect_doubts() as doubts:
                    report = self._prepare(task).run()  # which only compares a finished output
                self._note(task, self._basis(task), report, doubts)
                return
            except OtherJobError as error:
                task.stale = error.reason
                return
            except MissingInputError:
                logger.info("An input of %s is gone, so it stays as it is", task.label)
        if entry is None:
            return
        added = (key for key in task.step.output_keys if key not in entry.files)
        if changes := entry.changes(self._basis(task)) + [f"its {key} is new" for key in added]:
            if task.step.writes:
                task.stale = f"{task.label} is out of date: {'; '.join(changes)}."
            else:  # nothing would be lost
                task.found = "new"

    def _refuse_stale(self) -> None:
        if not self.mode.redo and (reasons := [task.stale for task in self.tasks if task.stale]):
            raise StaleError(f"{reasons[0]} To replace the results, run with --redo.")

    def _basis(self, task: Task) -> dict[str, Any]:
        """The settings and the inputs that decide its result. One that is gone has not changed."""
        entry = self.receipt.entries.get(task.key)
        basis = dict(task.step.deciding_settings)
        for key in task.step.input_keys:
            location = task.keywords[key]
            if maker := self._maker(task, key):
                made = self.receipt.entries.get(maker.key)
                state = made and made.id
            elif (state := self._sources.get(location)) is None:
                state = source_state(location, is_saved_value=task.step.is_saved_value(key))
                self._sources[location] = state
            basis[key] = state or (entry and entry.basis.get(key))
        return basis

    def _note(self, task: Task, basis: dict[str, Any], result: Any, doubts: list[str]) -> None:
        before = self.receipt.entries.get(task.key)
        identity = before.id if before and not before.changes(basis) else uuid.uuid4().hex
        doubts = sorted({*doubts, *getattr(result, "doubts", ())})
        numbers, files = task.spec().numbers(result), task.step.output_keys
        self.receipt.entries[task.key] = Entry(identity, basis, numbers, doubts, files)

    def _execute(self, task: Task, client: Any, progress: bool) -> Any:
        if not task.step.writes:
            spec = task.spec(client=client, progress=progress)
            result = spec.execute()
            if not (summary := spec.summarise(result)).ok:
                raise JobError("\n".join(summary.lines))
            return result
        writer = task.spec(progress=progress)
        assert isinstance(writer, WritingJob)
        writer.check_report_file()
        report: JobReport = self._with_job(task, lambda job: job.run(client), progress=progress)
        task.report, task.prepared = report, None
        if report.complete:
            writer.write_report_file(report)
        return report

    def _with_job(
        self, task: Task, action: Callable[[PreparedJob[Any]], Any], **changes: Any
    ) -> Any:
        """Plan or run the task's job, which is prepared once. With --redo it replaces another's."""
        changes = {"progress": True, "part": self._part(task)} | changes
        with self._stale_if_other(task):
            task.prepared = task.prepared or self._prepare(task, **changes)
            return action(task.prepared)
        task.prepared = self._prepare(task, overwrite=True, **changes)
        return action(task.prepared)

    @contextmanager
    def _stale_if_other(self, task: Task) -> Iterator[None]:
        try:
            yield
        except OtherJobError as error:
            if task.found != "removed":  # what is left of that is nothing to keep
                task.stale = task.stale or error.reason
                self._refuse_stale()

    def _part(self, task: Task) -> str | None:
        return self.mode.part if task is self.tasks[0] else None

    def _prepare(self, task: Task, **changes: Any) -> PreparedJob[Any]:
        spec = task.spec(dry_run=self.mode.dry_run, **changes)
        assert isinstance(spec, WritingJob)
        return spec.prepare()
