"""The segment command."""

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
    Part,
    Scheduler,
    Shard,
    Workers,
    parse_size,
)
from sepdask.cli.results import (
    job_result,
    show,
)
from sepdask.engine.stopping import stoppable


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
