"""The ``segment`` command."""

from typing import Annotated

from typer import Option

import sepdask as sd
from sepdask.cli.flag_groups import ImageFlags, JobFlags
from sepdask.cli.options import Channel, Image, Json, Out, RegionFlag, parse_channel
from sepdask.cli.report import ReportFile, check_report_file, report_on_job
from sepdask.cli.results import job_result, show
from sepdask.cluster.stopping import stoppable


def segment(
    image: Image,
    model: Annotated[str, Option(metavar="FILE", help="A model from 'sepdask train'.")],
    out: Out,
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
    *,
    reading: ImageFlags,
    job: JobFlags,
    report_file: ReportFile = None,
    as_json: Json = False,
) -> None:
    """Apply a model to an image of any size, and write OME-Zarr."""
    with stoppable(out, lambda: job.overwrite):  # also while the libraries load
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
            **reading.keywords(),
            **job.keywords(),
        )
    show(*job_result(report), as_json=as_json)
    if not job.dry_run:
        report_on_job(report, report_file, image, reading)
