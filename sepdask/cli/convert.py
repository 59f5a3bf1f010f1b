"""The ``convert`` command."""

from typing import Annotated

from typer import Argument, Option

import sepdask as sd
from sepdask.cli.options import (
    Axes,
    Block,
    Chunk,
    DryRun,
    Json,
    Level,
    Memory,
    OmeVersion,
    Part,
    Scheduler,
    Shard,
    Workers,
    parse_size,
)
from sepdask.cli.results import job_result, show
from sepdask.engine.stopping import stoppable


def convert(
    image: Annotated[str, Argument(metavar="IMAGE", help="Path or URL of the image.")],
    out: Annotated[
        str, Option(metavar="OUT.ome.zarr", help="The OME-Zarr to write, or OUT.ome.tif.")
    ],
    labels: Annotated[
        bool, Option("--labels", help="The values are labels, which the pyramid must not average.")
    ] = False,
    axes: Axes = None,
    level: Level = None,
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
    """Copy an image of any size to OME-Zarr with a pyramid, or a region to OME-TIFF."""
    with stoppable(out, lambda: overwrite):  # also while the libraries load
        report = sd.convert(
            image,
            out,
            labels=labels,
            axes=axes,
            level=level,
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
