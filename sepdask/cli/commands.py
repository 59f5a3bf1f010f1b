"""The commands: each turns flags into the keywords of one job, and prints its result."""

from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

import sepdask as sd
from sepdask.cli.denoise import denoise
from sepdask.cli.destination import check_model_destination
from sepdask.cli.options import (
    Axes,
    Block,
    Chunk,
    DryRun,
    Json,
    Level,
    Memory,
    Part,
    Scheduler,
    Shard,
    Workers,
    parse_size,
)
from sepdask.cli.results import (
    check_curves_destination,
    job_result,
    say,
    score_lines,
    show,
    throughput,
)
from sepdask.cli.verify import info, verify
from sepdask.engine.stopping import stoppable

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


@app.command()
def train(
    image: Annotated[list[str], Option(metavar="PATH", help="An image. Repeat for more.")],
    labels: Annotated[list[str], Option(metavar="PATH", help="Labels, one for each image.")],
    out: Annotated[str, Option(metavar="MODEL", help="The model file to write.")],
    mask: Annotated[
        list[str] | None,
        Option(metavar="PATH", help="Learn only where this is not zero; one for each image."),
    ] = None,
    classifier: Annotated[
        str, Option(metavar="mlp|logistic|forest", help="The classifier.")
    ] = "mlp",
    filters: Annotated[int | None, Option(metavar="J", help="Filters to learn.")] = None,
    size: Annotated[
        str | None, Option(metavar="D", help="Filter size: one number, or Z,Y,X.")
    ] = None,
    rank: Annotated[
        int | None, Option(metavar="K", help="Separable filters that replace them.")
    ] = None,
    bank: Annotated[
        str | None, Option(metavar="FILE", help="A saved bank to use instead of learning one.")
    ] = None,
    samples: Annotated[int | None, Option(metavar="N", help="Labelled voxels to fit to.")] = None,
    channel: Annotated[
        list[int] | None, Option(metavar="C", help="A channel to use, from 0. Repeat for more.")
    ] = None,
    zero: Annotated[
        str | None,
        Option(metavar="background|unlabelled|instances", help="What 0 means in the labels."),
    ] = None,
    background: Annotated[
        int | None, Option(metavar="V", help="The background class; by default the lowest.")
    ] = None,
    seed: Annotated[int, Option(metavar="S", help="Seed of every random choice.")] = 0,
    checkpoint: Annotated[
        Path | None,
        Option(metavar="FILE", help="Keep filter learning's progress here, and resume."),
    ] = None,
    axes: Axes = None,
    level: Level = None,
    workers: Workers = None,
    scheduler: Scheduler = None,
    memory: Memory = None,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace an existing model.")] = False,
    as_json: Json = False,
) -> None:
    """Learn filters and a classifier from labelled images."""
    out = out if "://" in out else str(Path(out).expanduser())
    check_model_destination(out, [*image, *labels, *(mask or [])], overwrite=overwrite)
    if checkpoint is not None and checkpoint.expanduser().resolve() == Path(out).resolve():
        raise sd.InputError(f"--checkpoint and --out are both {out}. Give each its own file.")
    model = sd.train(
        image,
        labels,
        masks=mask or None,
        classifier=classifier,
        filters=filters,
        size=parse_size("--size", size),
        rank=rank,
        bank=bank,
        samples=samples,
        checkpoint=checkpoint,
        channel=channel or None,
        zero=zero,
        background=background,
        seed=seed,
        axes=axes,
        level=level,
        workers=workers,
        scheduler=scheduler,
        memory=memory,
        progress=True,
    )
    model.save(out)
    names = ("axes", "channels", "classes", "background", "threshold")
    fields = {"model": out} | {name: getattr(model, name) for name in names}
    line = f"Saved {out}: classes {list(model.classes)}, threshold {model.threshold:.3f}"
    show(fields, [line], as_json=as_json)


@app.command()
def segment(
    image: Annotated[str, Argument(metavar="IMAGE", help="Path or URL of the image.")],
    model: Annotated[str, Option(metavar="FILE", help="A model from 'sepdask train'.")],
    out: Annotated[str, Option(metavar="OUT.ome.zarr", help="The OME-Zarr to write.")],
    mask: Annotated[
        str | None, Option(metavar="PATH", help="Segment only where this is not zero.")
    ] = None,
    probabilities: Annotated[
        str, Option(metavar="uint8|float32|none", help="How to store probabilities.")
    ] = "uint8",
    axes: Axes = None,
    level: Level = None,
    chunk: Chunk = None,
    shard: Shard = None,
    block: Block = None,
    workers: Workers = None,
    scheduler: Scheduler = None,
    memory: Memory = None,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace a sepdask output.")] = False,
    dry_run: DryRun = False,
    part: Part = None,
    as_json: Json = False,
) -> None:
    """Apply a model to an image of any size, and write OME-Zarr."""
    with stoppable(out, lambda: overwrite):  # also while the libraries load
        report = sd.segment(
            image,
            model,
            out,
            mask=mask,
            probabilities=probabilities,
            axes=axes,
            level=level,
            chunk=parse_size("--chunk", chunk),
            shard=parse_size("--shard", shard),
            block=parse_size("--block", block),
            overwrite=overwrite,
            dry_run=dry_run,
            part=part,
            workers=workers,
            scheduler=scheduler,
            memory=memory,
            progress=True,
        )
    show(*job_result(report), as_json=as_json)


app.command()(denoise)
app.command()(verify)
app.command()(info)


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
