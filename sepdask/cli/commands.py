"""The commands: each turns flags into the keywords of one job, and prints its result."""

from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

import sepdask as sd
from sepdask.cli.convert import convert
from sepdask.cli.denoise import denoise
from sepdask.cli.features import features
from sepdask.cli.measure import objects, tubes
from sepdask.cli.options import (
    Axes,
    Json,
    Level,
    Memory,
    Scheduler,
    Workers,
)
from sepdask.cli.report import report
from sepdask.cli.results import (
    check_curves_destination,
    say,
    score_lines,
    show,
    throughput,
)
from sepdask.cli.segment import segment, threshold
from sepdask.cli.train import train
from sepdask.cli.verify import info, verify

app = typer.Typer(
    help="Segment and denoise very large microscopy images with learned separable filters.",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"sepdask {sd.__version__}")
        raise typer.Exit


@app.callback()
def _before_any_command(
    version: Annotated[
        bool, Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    pass


@app.command()
def demo(
    folder: Annotated[Path, Argument(metavar="[DIR]", help="Where its files go.")] = Path(
        "sepdask-demo"
    ),
    workers: Workers = None,
    as_json: Json = False,
) -> None:
    """Train on synthetic vessels, segment others, and save a picture."""
    from sepdask.jobs.demo import run_demo

    result = run_demo(folder.expanduser(), workers=workers, say=say)
    lines = [
        "Synthetic vessels, not seen in training:",
        *score_lines(result.scores),
        f"Throughput: {throughput(result.voxels_per_second)} (workers: {result.workers})",
        f"Model:      {result.model}",
        f"Output:     {result.output}",
        f"Picture:    {result.picture}",
    ]
    show(asdict(result), lines, as_json=as_json)


app.command()(train)
app.command()(segment)
app.command()(threshold)
app.command()(denoise)
app.command()(convert)
app.command()(features)
app.command()(objects)
app.command()(tubes)
app.command()(verify)
app.command()(info)
app.command()(report)


@app.command()
def evaluate(
    prediction: Annotated[
        str, Argument(metavar="PREDICTION", help="A sepdask output, labels or probabilities.")
    ],
    truth: Annotated[str, Option(metavar="PATH", help="The true labels.")],
    mask: Annotated[
        str | None, Option(metavar="PATH", help="Compare only where this is not zero.")
    ] = None,
    label: Annotated[
        int | None, Option(metavar="V", help="Score only this class, against the rest.")
    ] = None,
    threshold: Annotated[
        float | None, Option(metavar="P", help="Score the probabilities cut here, from 0 to 1.")
    ] = None,
    cl_dice: Annotated[bool, Option("--cl-dice", help="Also score connectivity (slow).")] = False,
    curves: Annotated[
        Path | None, Option(metavar="FILE.png", help="Draw ROC and precision-recall curves.")
    ] = None,
    axes: Axes = None,
    level: Level = None,
    workers: Workers = None,
    scheduler: Scheduler = None,
    memory: Memory = None,
    as_json: Json = False,
) -> None:
    """Score a prediction against true labels."""
    if curves is not None:
        curves = curves.expanduser()
        check_curves_destination(curves)
    scores = sd.evaluate(
        prediction,
        truth,
        mask=mask,
        label=label,
        threshold=threshold,
        cl_dice=cl_dice,
        axes=axes,
        level=level,
        workers=workers,
        scheduler=scheduler,
        memory=memory,
        progress=True,
    )
    show(asdict(scores), score_lines(scores), as_json=as_json)
    if curves is not None:
        sd.plot_curves(scores).savefig(curves, dpi=110)
