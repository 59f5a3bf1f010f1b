"""The ``segment`` and ``threshold`` commands."""

from typing import Annotated

from typer import Argument, Option

import sepdask as sd
from sepdask.cli.options import (
    Axes,
    Block,
    Channel,
    Chunk,
    DryRun,
    Json,
    Level,
    Memory,
    OmeVersion,
    Part,
    RegionFlag,
    Scheduler,
    Shard,
    VoxelSize,
    Workers,
    parse_channel,
    parse_size,
    parse_voxel_size,
)
from sepdask.cli.report import ReportFile, check_report_file, report_on_job
from sepdask.cli.results import job_result, show
from sepdask.engine.stopping import stoppable


def segment(
    image: Annotated[str, Argument(metavar="IMAGE", help="Path or URL of the image.")],
    model: Annotated[str, Option(metavar="FILE", help="A model from 'sepdask train'.")],
    out: Annotated[str, Option(metavar="OUT.ome.zarr", help="The OME-Zarr to write.")],
    mask: Annotated[
        str | None, Option(metavar="PATH", help="Segment only where this is not zero.")
    ] = None,
    region: RegionFlag = None,
    channel: Channel = None,
    threshold: Annotated[
        float | None, Option(metavar="P", help="In place of the model's, from 0 to 1.")
    ] = None,
    probabilities: Annotated[
        str, Option(metavar="uint8|float32|none", help="How to store probabilities.")
    ] = "uint8",
    uncertainty: Annotated[
        bool, Option("--uncertainty", help="Add a channel that shows where to label next.")
    ] = False,
    renormalise: Annotated[
        bool, Option("--renormalise", help="Match the intensities to the training images'.")
    ] = False,
    skip_nan: Annotated[
        bool, Option("--skip-nan", help="Take NaN and its surroundings as outside the mask.")
    ] = False,
    axes: Axes = None,
    level: Level = None,
    voxel_size: VoxelSize = None,
    chunk: Chunk = None,
    shard: Shard = None,
    block: Block = None,
    ome_version: OmeVersion = None,
    workers: Workers = None,
    scheduler: Scheduler = None,
    memory: Memory = None,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace a sepdask output.")] = False,
    dry_run: DryRun = False,
    part: Part = None,
    report_file: ReportFile = None,
    as_json: Json = False,
) -> None:
    """Apply a model to an image of any size, and write OME-Zarr."""
    with stoppable(out, lambda: overwrite):  # also while the libraries load
        check_report_file(report_file, image, mask, out)
        report = sd.segment(
            image,
            model,
            out,
            mask=mask,
            region=region,
            channel=parse_channel(channel),
            skip_nan=skip_nan,
            threshold=threshold,
            probabilities=probabilities,
            uncertainty=uncertainty,
            renormalise=renormalise,
            axes=axes,
            level=level,
            voxel_size=parse_voxel_size(voxel_size),
            chunk=parse_size("--chunk", chunk),
            shard=parse_size("--shard", shard),
            block=parse_size("--block", block),
            ome_version=ome_version,
            overwrite=overwrite,
            dry_run=dry_run,
            part=part,
            workers=workers,
            scheduler=scheduler,
            memory=memory,
            progress=True,
        )
    show(*job_result(report), as_json=as_json)
    if not dry_run:
        report_on_job(report, report_file, image, axes, level)


def threshold(
    image: Annotated[str, Argument(metavar="SEGMENTED", help="An output of 'sepdask segment'.")],
    threshold: Annotated[float, Option(metavar="P", help="The new threshold, from 0 to 1.")],
    out: Annotated[str, Option(metavar="OUT.ome.zarr", help="The OME-Zarr to write.")],
    labels_only: Annotated[
        bool, Option("--labels-only", help="Do not copy the probabilities.")
    ] = False,
    chunk: Chunk = None,
    shard: Shard = None,
    block: Block = None,
    ome_version: OmeVersion = None,
    workers: Workers = None,
    scheduler: Scheduler = None,
    memory: Memory = None,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace a sepdask output.")] = False,
    dry_run: DryRun = False,
    part: Part = None,
    as_json: Json = False,
) -> None:
    """Label stored probabilities again at another threshold."""
    with stoppable(out, lambda: overwrite):  # also while the libraries load
        report = sd.threshold(
            image,
            threshold,
            out,
            labels_only=labels_only,
            chunk=parse_size("--chunk", chunk),
            shard=parse_size("--shard", shard),
            block=parse_size("--block", block),
            ome_version=ome_version,
            overwrite=overwrite,
            dry_run=dry_run,
            part=part,
            workers=workers,
            scheduler=scheduler,
            memory=memory,
            progress=True,
        )
    show(*job_result(report), as_json=as_json)
