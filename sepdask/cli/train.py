"""The ``train`` command."""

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
    Seed,
    TraceUnits,
    VoxelSize,
    Workers,
    Zero,
    parse_channel,
    parse_offset,
    parse_size,
    parse_voxel_size,
)
from sepdask.cli.results import show


def train(
    image: Annotated[list[str], Option(metavar="PATH", help="An image. Repeat for more.")],
    labels: Annotated[
        list[str],
        Option(
            metavar="PATH",
            help="Labels, a crop, .ilp or .swc; one for each image, or several for one.",
        ),
    ],
    out: Annotated[str, Option(metavar="MODEL", help="The model file to write.")],
    mask: Annotated[
        list[str] | None,
        Option(metavar="PATH", help="Learn only where this is not zero; one for each image."),
    ] = None,
    classifier: Annotated[
        str, Option(metavar="mlp|logistic|forest|deep", help="The classifier.")
    ] = "mlp",
    filters: Annotated[int | None, Option(metavar="J", help="Filters to learn.")] = None,
    size: Annotated[
        str | None, Option(metavar="D", help="Filter size: one number, or Z,Y,X.")
    ] = None,
    rank: Annotated[
        int | None, Option(metavar="K", help="Separable filters that replace them.")
    ] = None,
    bank: Annotated[
        str | None, Option(metavar="FILE", help="A saved bank or model, whose filters are reused.")
    ] = None,
    samples: Annotated[int | None, Option(metavar="N", help="Labelled voxels to fit to.")] = None,
    steps: Annotated[int | None, Option(metavar="N", help="For deep: steps of training.")] = None,
    minutes: Annotated[
        float | None, Option(metavar="M", help="For deep: end training after this long.")
    ] = None,
    replicas: Annotated[
        int | None, Option(metavar="N", help="For deep: copies that train at once; by default 2.")
    ] = None,
    augment: Annotated[
        bool, Option(help="For deep: mirror the patches, and vary their brightness.")
    ] = True,
    channel: Annotated[
        list[str] | None,
        Option(
            metavar="C[,C...]",
            help="The channels to use, by name or by index from 0. Use commas, or repeat the flag.",
        ),
    ] = None,
    zero: Zero = None,
    background: Annotated[
        int | None,
        Option(
            metavar="V",
            help='The background class; by default one named "background" or "bg", or the lowest.',
        ),
    ] = None,
    names: Annotated[
        str | None,
        Option(metavar="V=NAME,...", help="Names of the classes, as 1=background,2=axon."),
    ] = None,
    offset: Annotated[
        list[str] | None,
        Option(metavar="Z,Y,X|auto", help="Where a crop begins, in voxels; one for each --labels."),
    ] = None,
    trace_units: TraceUnits = None,
    per_slice: Annotated[
        bool, Option("--per-slice", help="Train a 2D model on the slices of stacks.")
    ] = False,
    voxel_size: VoxelSize = None,
    seed: Seed = 0,
    checkpoint: Annotated[
        Path | None,
        Option(metavar="FILE", help="Keep the progress of learning here, and resume."),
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
        steps=steps,
        minutes=minutes,
        replicas=replicas,
        augment=augment,
        checkpoint=checkpoint,
        channel=parse_channel(",".join(channel)) if channel else None,
        zero=zero,
        background=background,
        names=None if names is None else _parse_names(names),
        offsets=[parse_offset(text) for text in offset] if offset else None,
        trace_units=trace_units,
        per_slice=per_slice,
        voxel_size=parse_voxel_size(voxel_size),
        seed=seed,
        axes=axes,
        level=level,
        workers=workers,
        scheduler=scheduler,
        memory=memory,
        progress=True,
    )
    model.save(out)
    shown = ("axes", "channels", "classes", "background", "threshold")
    fields = {"model": out} | {name: getattr(model, name) for name in shown}
    lines = [f"Saved {out}: classes {list(model.classes)}, threshold {model.threshold:.3f}"]
    if model.class_names:
        fields["class_names"] = {str(value): name for value, name in model.class_names.items()}
        listed = ", ".join(f"{value} is {name}" for value, name in model.class_names.items())
        lines.append(f"{listed}. The background is {model.background}.")
    show(fields, lines, as_json=as_json)


def _parse_names(text: str) -> dict[int, str] | list[str]:
    parts = [part.strip() for part in text.split(",")]
    if "=" not in text:
        return parts
    pairs = (part.partition("=") for part in parts)
    named = {int(value): name.strip() for value, _, name in pairs if value.strip().isdecimal()}
    if len(named) < len(parts):
        raise sd.InputError(
            f"--names is {text!r}, but must name each class once, as in 1=background,2=axon."
        )
    return named
