"""The ``convert`` command."""

from typing import Annotated

from typer import Option

import sepdask as sd
from sepdask.cli.flag_groups import ImageFlags, JobFlags
from sepdask.cli.options import Channel, Image, Json, RegionFlag, parse_channel
from sepdask.cli.results import job_result, report_fields, show
from sepdask.cluster.stopping import stoppable


def convert(
    image: Image,
    out: Annotated[
        str, Option(metavar="OUT.ome.zarr", help="The OME-Zarr to write, or OUT.ome.tif.")
    ],
    channel: Channel = None,
    region: RegionFlag = None,
    labels: Annotated[
        bool, Option("--labels", help="The values are labels, which the pyramid must not average.")
    ] = False,
    *,
    reading: ImageFlags,
    job: JobFlags,
    as_json: Json = False,
) -> None:
    """Copy an image of any size to OME-Zarr with a pyramid, or a region to OME-TIFF."""
    with stoppable(out, lambda: job.overwrite):  # also while the libraries load
        report = sd.convert(
            image,
            out,
            channel=parse_channel(channel),
            region=region,
            labels=labels,
            **reading.keywords(),
            **job.keywords(),
        )
    if not out.lower().endswith((".tif", ".tiff")):
        show(*job_result(report), as_json=as_json)
    else:
        line = f"Wrote {report.output}: {report.voxels:,} voxels in {report.seconds:.1f} s"
        show(report_fields(report), [line], as_json=as_json)
