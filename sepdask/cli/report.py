"""The ``report`` command, and the flag with which a job ends in a report."""

from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

import sepdask as sd
from sepdask.cli.flag_groups import ImageFlags
from sepdask.cli.options import (
    Json,
    Memory,
    Scheduler,
    Seed,
    TraceUnits,
    Workers,
    Zero,
    parse_offset,
)
from sepdask.cli.results import show
from sepdask.display import say

if TYPE_CHECKING:
    from sepdask.engine.run import JobReport

ReportFile = Annotated[
    str | None, Option("--report", metavar="FILE.html", help="Write a report at the end.")
]


def report(
    subject: Annotated[str, Argument(metavar="MODEL|OUTPUT", help="What to report on.")],
    out: Annotated[str, Option(metavar="FILE.html", help="The report to write.")],
    image: Annotated[
        list[str] | None,
        Option(metavar="PATH", help="A model's labelled image (repeat for more), or a job's."),
    ] = None,
    labels: Annotated[
        list[str] | None, Option(metavar="PATH", help="Labels, one for each image.")
    ] = None,
    mask: Annotated[
        list[str] | None,
        Option(metavar="PATH", help="Use labels only where this is not zero; one for each image."),
    ] = None,
    zero: Zero = None,
    offset: Annotated[
        list[str] | None, Option(metavar="Z,Y,X|auto", help="Where each crop of labels begins.")
    ] = None,
    trace_units: TraceUnits = None,
    held_out: Annotated[
        bool, Option("--held-out", help="The model was not trained on these labels.")
    ] = False,
    run: Annotated[
        str | None, Option(metavar="FILE.json", help="What the job printed with --json.")
    ] = None,
    seed: Seed = 0,
    *,
    reading: ImageFlags,
    workers: Workers = None,
    scheduler: Scheduler = None,
    memory: Memory = None,
    as_json: Json = False,
) -> None:
    """Describe a model or a job's output in one HTML file."""
    path = sd.write_report(
        subject,
        out,
        images=image or None,
        labels=labels or None,
        masks=mask or None,
        zero=zero,
        offsets=[parse_offset(text) for text in offset] if offset else None,
        trace_units=trace_units,
        held_out=held_out,
        run=run,
        **reading.keywords(),
        seed=seed,
        workers=workers,
        scheduler=scheduler,
        memory=memory,
        progress=True,
    )
    show({"report": path}, [f"Wrote {path}"], as_json=as_json)


def check_report_file(file: str | None, *inputs: str | None) -> None:
    """Refuse before the job, not after it."""
    from sepdask.report.page import report_destination

    if file is not None:
        report_destination(file, inputs)


def report_on_job(done: "JobReport", file: str | None, image: str, reading: ImageFlags) -> None:
    if file is not None:
        path = sd.write_report(done, file, images=image, axes=reading.axes, level=reading.level)
        say(f"Wrote {path}")
