"""The ``run`` command."""

import signal
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from sepdask.cli.printing import Json, show
from sepdask.cluster.stopping import interrupting
from sepdask.display import printable
from sepdask.errors import InputError, StoppedError, without_credentials
from sepdask.jobs.declaration.base import Summary
from sepdask.storage.local import expand_path

if TYPE_CHECKING:
    from sepdask.batch.pipeline import Pipeline
    from sepdask.batch.tasks import Task

_STATES = ("done", "new", "unfinished", "finished", "waiting", "stale", "failed")


def run(
    job: Annotated[Path, Argument(metavar="JOB.toml", help="The job file.")],
    dry_run: Annotated[
        bool, Option("--dry-run", help="Check the file, list the inputs, and plan. Write nothing.")
    ] = False,
    part: Annotated[
        str | None,
        Option(metavar="I/N", help="Do part I (from 0) of N of each input's first step."),
    ] = None,
    redo: Annotated[
        bool, Option("--redo", help="Replace the results of inputs that are stale.")
    ] = False,
    as_json: Json = False,
) -> None:
    """Take the inputs of a job file through its steps, doing only what is not finished."""
    signals: list[signal.Signals] = []
    try:
        with interrupting(signals):  # also while the libraries load
            pipelines = _run(expand_path(job), signals, dry_run=dry_run, part=part, redo=redo)
            fields, lines = _fields(pipelines), list(_lines(pipelines, dry_run, part))
    except BaseException as error:
        # Compiled code that is interrupted may raise something else.
        if not (signals or isinstance(error, KeyboardInterrupt)):
            raise
        raise StoppedError(f"Stopped before {job} was finished. Run it again to resume.") from None
    show(Summary(fields, lines, fields["ok"]), as_json=as_json)


def _run(
    path: Path, signals: list[signal.Signals], *, dry_run: bool, part: str | None, redo: bool
) -> list["Pipeline"]:
    from sepdask.batch.pipeline import Mode
    from sepdask.batch.reading import read_job_file
    from sepdask.batch.runner import Batch
    from sepdask.engine.parts import Part

    if part is not None:
        Part.parse(part)
        if redo:
            raise InputError("--redo cannot be used with --part. Run once without --part.")
    job = read_job_file(path)
    with job.storage(), ExitStack() as opened:
        return Batch(job, Mode(dry_run, part, redo, bool(job.summary)), opened, signals).run()


def _fields(pipelines: list["Pipeline"]) -> dict[str, Any]:
    counts = Counter[str](pipeline.state for pipeline in pipelines)
    inputs = [
        {
            "input": without_credentials(pipeline.input.location),
            "state": pipeline.state,
            "error": pipeline.error and without_credentials(pipeline.error),
            "steps": [_task_fields(task, pipeline) for task in pipeline.tasks],
        }
        for pipeline in pipelines
    ]
    return {
        "ok": not (counts["failed"] or counts["stale"]),
        "counts": {s: counts[s] for s in _STATES},
        "inputs": inputs,
    }


def _task_fields(task: "Task", pipeline: "Pipeline") -> dict[str, Any]:
    entry = pipeline.receipt.entries.get(task.key) if task.is_finished else None
    return {
        "run": task.run,
        "out": task.out and without_credentials(task.out),
        "found": "stale" if task.stale else task.found,
        "plan": task.plan and asdict(task.plan),
        "report": task.report and asdict(task.report),
        "numbers": entry.numbers if entry else {},
        "doubts": entry.doubts if entry else [],
    }


def _lines(pipelines: list["Pipeline"], dry_run: bool, part: str | None) -> Iterator[str]:
    """Yield the lines to print, failures last. Only a dry run lists finished inputs."""
    for pipeline in sorted(pipelines, key=lambda pipeline: pipeline.error is not None):
        if dry_run or pipeline.state != "finished":
            yield from (printable(without_credentials(line)) for line in _described(pipeline))
    counts = Counter[str](pipeline.state for pipeline in pipelines)
    words = {"finished": "finished before", "waiting": "may still be arriving"}
    listed = ", ".join(f"{counts[s]:,} {words.get(s, s)}" for s in _STATES if counts[s])
    yield f"Inputs: {listed or 'none, as all have been archived'}"
    plans = [task.plan for pipeline in pipelines for task in pipeline.tasks if task.plan]
    if plans:
        hours = sum(plan.core_hours or 0.0 for plan in plans)
        yield f"Steps planned: {len(plans):,}, about {hours:,.2f} core-hours in all"
    if part is not None and not dry_run and counts["unfinished"]:
        yield "After the parts, run the job once without --part to complete it."


def _described(pipeline: "Pipeline") -> Iterator[str]:
    yield f"{pipeline.state:<10} {pipeline.input.location}"
    if pipeline.error is not None:
        yield from (f"  {line}" for line in pipeline.error.split("\n"))
        return
    for task in pipeline.tasks if pipeline.state not in ("finished", "waiting") else []:
        report = task.report
        did = f"{report.voxels:,} voxels in {report.seconds:.1f} s" if report else task.found
        did = "done" if task.is_done and not report else did
        yield f"  {task.run}{f' -> {task.out}' if task.out else ''}: {did}"
        if task.plan is not None:
            yield from (f"    {line}" for line in str(task.plan).split("\n"))
