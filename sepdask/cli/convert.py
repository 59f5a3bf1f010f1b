"""The ``convert`` command."""

from dataclasses import asdict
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


def convert(
    image: Annotated[str, Argument(metavar="IMAGE", help="Path or URL of the image.")],
    out: Annotated[
        str, Option(metavar="OUT.ome.zarr", help="The OME-Zarr to write, or OUT.ome.tif.")
    ],
    channel: Channel = None,
    region: RegionFlag = None,
    labels: Annotated[
        bool, Option("--labels", help="The values are labels, which the pyramid must not average.")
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
    as_json: Json = False,
) -> None:
    """Copy an image of any size to OME-Zarr with a pyramid, or a region to OME-TIFF."""
    with stoppable(out, lambda: overwrite):  # also while the libraries load
        report = sd.convert(
            image,
            out,
            channel=parse_channel(channel),
            region=region,
            labels=labels,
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
    if not out.lower().endswith((".tif", ".tiff")):
        show(*job_result(report), as_json=as_json)
    else:
        line = f"Wrote {report.output}: {report.voxels:,} voxels in {report.seconds:.1f} s"
        show(asdict(report), [line], as_json=as_json)
