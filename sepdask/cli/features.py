"""The ``features`` command."""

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
from sepdask.cli.results import job_result, show
from sepdask.engine.stopping import stoppable


def features(
    image: Annotated[str, Argument(metavar="IMAGE", help="Path or URL of the image.")],
    bank: Annotated[str, Option(metavar="FILE", help="A saved bank, or a model.")],
    out: Annotated[str, Option(metavar="OUT.ome.zarr", help="The OME-Zarr to write.")],
    channel: Channel = None,
    region: RegionFlag = None,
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
    as_json: Json = False,
) -> None:
    """Write the responses of an image of any size to a bank, as OME-Zarr."""
    with stoppable(out, lambda: overwrite):  # also while the libraries load
        report = sd.write_features(
            image,
            bank,
            out,
            channel=parse_channel(channel),
            region=region,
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
