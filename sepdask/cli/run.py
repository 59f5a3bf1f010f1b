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
from sepdask.errors import StoppedError, without_credentials
from sepdask.jobs.declaration.base import Summary
from sepdask.storage.local import expand_path

if TYPE_CHECKING:
    from sepdask.batch.runner import StepResult, Task

_STATES = ("done", "new", "unfinished", "finished", "waiting", "failed")


def run(
    job: Annotated[Path, Argument(metavar="JOB.toml", help="The job file.")],
    dry_run: Annotated[
        bool, Option("--dry-run", help="Check the file, list the inputs, and plan. Write nothing.")
    ] = False,
    part: Annotated[
        str | None,
        Option(metavar="I/N", help="Do part I (from 0) of N of each input's first step."),
    ] = None,
    as_json: Json = False,
) -> None:
    """Take the inputs of a job file through its steps, doing only what is not finished."""
    signals: list[signal.Signals] = []
    try:
        with interrupting(signals):  # also while the libraries load
            outcomes = _run(expand_path(job), signals, dry_run=dry_run, part=part)
            fields, lines = _fields(outcomes), list(_lines(outcomes, dry_run, part))
    except BaseException as error:
        # Compiled code that is interrupted may raise something else.
        if not (signals or isinstance(error, KeyboardInterrupt)):
            raise
        raise StoppedError(f"Stopped before {job} was finished. Run it again to resume.") from None
    show(Summary(fields, lines, fields["ok"]), as_json=as_json)


def _run(
    path: Path, signals: list[signal.Signals], *, dry_run: bool, part: str | None
) -> list["StepResult"]:
    from sepdask.batch.reading import read_job_file
    from sepdask.batch.runner import Batch
    from sepdask.engine.parts import Part

    if part is not None:
        Part.parse(part)
    job = read_job_file(path)
    with job.storage(), ExitStack() as opened:
        return Batch(job, opened, signals, dry_run, part).run()


def _fields(outcomes: list["StepResult"]) -> dict[str, Any]:
    counts = Counter(outcome.state for outcome in outcomes)
    inputs = [
        {
            "input": without_credentials(outcome.input),
            "state": outcome.state,
            "error": outcome.error and without_credentials(outcome.error),
            "steps": list(map(_task_fields, outcome.tasks)),
        }
        for outcome in outcomes
    ]
    return {"ok": not counts["failed"], "counts": {s: counts[s] for s in _STATES}, "inputs": inputs}


def _task_fields(task: "Task") -> dict[str, Any]:
    return {
        "run": task.run,
        "out": without_credentials(task.out),
        "found": task.found,
        "plan": task.plan and asdict(task.plan),
        "report": task.report and asdict(task.report),
    }


def _lines(outcomes: list["StepResult"], dry_run: bool, part: str | None) -> Iterator[str]:
    """Failures come last, and a real run only counts what it found finished."""
    for outcome in sorted(outcomes, key=lambda outcome: outcome.state == "failed"):
        if dry_run or outcome.state != "finished":
            yield from (printable(without_credentials(line)) for line in _described(outcome))
    counts = Counter(outcome.state for outcome in outcomes)
    words = {"finished": "finished before", "waiting": "waiting for min_age"}
    yield "Inputs: " + ", ".join(f"{counts[s]:,} {words.get(s, s)}" for s in _STATES if counts[s])
    plans = [task.plan for outcome in outcomes for task in outcome.tasks if task.plan]
    if plans:
        hours = sum(plan.core_hours or 0.0 for plan in plans)
        yield f"Steps planned: {len(plans):,}, about {hours:,.2f} core-hours in all"
    if part is not None and not dry_run and counts["unfinished"]:
        yield "After the parts, run the job once without --part to complete it."


def _described(outcome: "StepResult") -> Iterator[str]:
    yield f"{outcome.state:<10} {outcome.input}"
    if outcome.error is not None:
        yield from (f"  {line}" for line in outcome.error.split("\n"))
        return
    for task in outcome.tasks if outcome.state not in ("finished", "waiting") else []:
        report = task.report
        did = f"{report.voxels:,} voxels in {report.seconds:.1f} s" if report else task.found
        yield f"  {task.run} -> {task.out}: {did}"
        if task.plan is not None:
            yield from (f"    {line}" for line in str(task.plan).split("\n"))
