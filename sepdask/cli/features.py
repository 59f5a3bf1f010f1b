"""The ``features`` command."""

from typing import Annotated

from typer import Option

import sepdask as sd
from sepdask.cli.flag_groups import ImageFlags, JobFlags
from sepdask.cli.options import Channel, Image, Json, Out, RegionFlag, parse_channel
from sepdask.cli.results import job_result, show
from sepdask.cluster.stopping import stoppable


def features(
    image: Image,
    bank: Annotated[str, Option(metavar="FILE", help="A saved bank, or a model.")],
    out: Out,
    channel: Channel = None,
    region: RegionFlag = None,
    *,
    reading: ImageFlags,
    job: JobFlags,
    as_json: Json = False,
) -> None:
    """Write the responses of an image of any size to a bank, as OME-Zarr."""
    with stoppable(out, lambda: job.overwrite):  # also while the libraries load
        report = sd.write_features(
            image,
            bank,
            out,
            channel=parse_channel(channel),
            region=region,
            **reading.keywords(),
            **job.keywords(),
        )
    show(*job_result(report), as_json=as_json)
