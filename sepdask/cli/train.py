"""The train command."""

from pathlib import Path
from typing import Annotated

from typer import Option

import sepdask as sd
from sepdask.cli.destination import check_model_destination
from sepdask.cli.options import (
    Axes,
    Json,
    Level,
    Memory,
    Scheduler,
    Workers,
    parse_size,
)
from sepdask.cli.results import (
    show,
)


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
