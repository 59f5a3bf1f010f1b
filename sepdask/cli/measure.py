"""The ``objects`` and ``tubes`` commands."""

from typing import Annotated

from typer import Argument, Option

import sepdask as sd
from sepdask.cli.flag_groups import ImageFlags, JobFlags
from sepdask.cli.options import Channel, Json, Out, parse_channel, parse_numbers
from sepdask.cli.results import job_result, show
from sepdask.cluster.stopping import stoppable
from sepdask.display import printable

Segmentation = Annotated[
    str, Argument(metavar="SEGMENTATION", help="An output of 'sepdask segment', or a label image.")
]
Label = Annotated[
    int | None, Option(metavar="V", help="The class; by default all but the background.")
]
Table = Annotated[str | None, Option(metavar="FILE", help="A .csv or .parquet table to write.")]


def objects(
    segmentation: Segmentation,
    out: Out,
    label: Label = None,
    connectivity: Annotated[
        int, Option(metavar="N", help="Voxels touch by 1: faces, 2: also edges, 3: also corners.")
    ] = 1,
    min_size: Annotated[int, Option(metavar="N", help="Remove objects of fewer voxels.")] = 0,
    hysteresis: Annotated[
        str | None,
        Option(metavar="LOW,HIGH", help="Take what reaches LOW probability, if part reaches HIGH."),
    ] = None,
    fill_holes: Annotated[bool, Option("--fill-holes", help="Fill enclosed holes first.")] = False,
    table: Table = None,
    intensity: Annotated[
        str | None, Option(metavar="IMAGE", help="The image whose means go into the table.")
    ] = None,
    channel: Channel = None,
    *,
    reading: ImageFlags,
    job: JobFlags,
    as_json: Json = False,
) -> None:
    """Number the connected objects of a segmentation, and measure each."""
    with stoppable(out, lambda: job.overwrite):  # also while the libraries load
        report = sd.label_objects(
            segmentation,
            out,
            label=label,
            connectivity=connectivity,
            min_size=min_size,
            hysteresis=_parse_hysteresis(hysteresis),
            fill_holes=fill_holes,
            table=table,
            intensity=intensity,
            channel=parse_channel(channel),
            **reading.keywords(),
            **job.keywords(),
        )
    fields, lines = job_result(report)
    if fields.get("objects") is not None:
        lines += [f"Objects: {report.objects:,}", *_table_line(report.table)]
    show(fields, lines, as_json=as_json)


def tubes(
    segmentation: Segmentation,
    out: Out,
    label: Label = None,
    max_radius: Annotated[
        float | None,
        Option(metavar="R", help="The largest radius, in micrometres; by default 10 voxels."),
    ] = None,
    hollow: Annotated[bool, Option("--hollow", help="Fill the tubes' insides first.")] = False,
    regions: Annotated[
        str | None, Option(metavar="ATLAS", help="A label image, for figures by region.")
    ] = None,
    table: Table = None,
    *,
    reading: ImageFlags,
    job: JobFlags,
    as_json: Json = False,
) -> None:
    """Trace the centrelines of tubes, and measure length, radius and branching."""
    with stoppable(out, lambda: job.overwrite):  # also while the libraries load
        report = sd.measure_tubes(
            segmentation,
            out,
            label=label,
            max_radius=max_radius,
            hollow=hollow,
            regions=regions,
            table=table,
            **reading.keywords(),
            **job.keywords(),
        )
    fields, lines = job_result(report)
    if fields.get("total") is not None:
        lines += [f"{name.capitalize()}: {text}" for name, text in report.estimates().items()]
        if report.regions and not report.table:
            lines.append(f"For each of {len(report.regions):,} regions, add --table or --json.")
        lines += _table_line(report.table)
    show(fields, lines, as_json=as_json)


def _table_line(table: object) -> list[str]:
    return [printable(f"Table: {table}")] if table else []


def _parse_hysteresis(text: str | None) -> list[float] | None:
    rule = "two probabilities, as in 0.3,0.8"
    return None if text is None else parse_numbers("--hysteresis", text, float, rule)
