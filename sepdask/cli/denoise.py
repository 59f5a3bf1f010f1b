"""The ``denoise`` command."""

from typing import Annotated

from typer import Option

import sepdask as sd
from sepdask.cli.flag_groups import ImageFlags, JobFlags
from sepdask.cli.options import (
    Channel,
    Image,
    Json,
    Out,
    RegionFlag,
    Seed,
    parse_channel,
    parse_size,
)
from sepdask.cli.report import ReportFile, check_report_file, report_on_job
from sepdask.cli.results import job_result, show
from sepdask.cluster.stopping import stoppable
from sepdask.engine.worker import own_attributes


def denoise(
    image: Image,
    out: Out,
    sigma: Annotated[
        list[float] | None,
        Option(metavar="S", help="The noise; estimated by default. Repeat for each channel."),
    ] = None,
    method: Annotated[
        str | None, Option(metavar="ksvd|rank1|kronecker", help="How to learn the dictionary.")
    ] = None,
    dictionary: Annotated[
        str | None, Option(metavar="FILE", help="A saved dictionary to use instead.")
    ] = None,
    stride: Annotated[
        str | None, Option(metavar="N", help="Step between patches: one number, or Z,Y,X.")
    ] = None,
    noise: Annotated[
        str, Option(metavar="gaussian|poisson", help="Whether it grows with brightness.")
    ] = "gaussian",
    gain: Annotated[
        list[float] | None, Option(metavar="G", help="Photon noise: levels for each photon.")
    ] = None,
    offset: Annotated[
        list[float] | None, Option(metavar="V", help="Photon noise: the level with no variance.")
    ] = None,
    mask: Annotated[
        str | None, Option(metavar="PATH", help="Denoise only where this is not zero.")
    ] = None,
    skip_nan: Annotated[bool, Option("--skip-nan", help="Take NaN as outside the mask.")] = False,
    region: RegionFlag = None,
    channel: Channel = None,
    dtype: Annotated[
        str | None, Option(metavar="TYPE", help="The output's type, if not the image's.")
    ] = None,
    seed: Seed = 0,
    *,
    reading: ImageFlags,
    job: JobFlags,
    report_file: ReportFile = None,
    as_json: Json = False,
) -> None:
    """Denoise an image of any size, and write OME-Zarr."""
    with stoppable(out, lambda: job.overwrite):  # also while the libraries load
        check_report_file(report_file, image, mask, out)
        report = sd.denoise(
            image,
            out=out,
            sigma=sigma or None,
            method=method,
            dictionary=dictionary,
            stride=parse_size("--stride", stride),
            noise=noise,
            gain=gain or None,
            offset=offset or None,
            mask=mask,
            region=region,
            channel=parse_channel(channel),
            skip_nan=skip_nan,
            dtype=dtype,
            seed=seed,
            **reading.keywords(),
            **job.keywords(),
        )
    fields, lines = job_result(report)
    if not job.dry_run:
        fields["noise"] = own_attributes(report.output)["noise"]
    for number, found in enumerate(fields.get("noise", [])):
        described = ", ".join(f"{name} {value:.5g}" for name, value in found.items())
        lines.append(f"Noise in channel {number}: {described}")
    show(fields, lines, as_json=as_json)
    if not job.dry_run:
        report_on_job(report, report_file, image, reading)
