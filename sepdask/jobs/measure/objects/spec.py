"""The declaration of `label_objects`."""

from collections.abc import Sequence
from dataclasses import KW_ONLY
from typing import TYPE_CHECKING, Annotated, Any

from sepdask.jobs.declaration import values
from sepdask.jobs.declaration.base import Summary, declare
from sepdask.jobs.declaration.parameters import Option
from sepdask.jobs.declaration.types import (
    Box,
    Channels,
    ClassValue,
    ImageInput,
    TableOutput,
    ZarrOutput,
)
from sepdask.jobs.declaration.writing import WritingJob

if TYPE_CHECKING:
    from sepdask.engine.prepared import PreparedJob
    from sepdask.jobs.measure.objects.job import ObjectsReport


def _parse_hysteresis(flag: str, text: str) -> list[float]:
    return values.parse_numbers(flag, text, float, "two probabilities, as in 0.3,0.8")


_HYSTERESIS = Option(
    "LOW,HIGH", parse=_parse_hysteresis, toml=values.one_or_list(values.check_threshold)
)


class LabelObjects(WritingJob["ObjectsReport"]):
    """Number the connected objects of a segmentation of any size, and measure each.

    Ids run from 1 in each frame, in the order of the objects' first voxels, as SciPy's do.
    """

    segmentation: ImageInput
    """An output of segment, or any label image."""
    out: ZarrOutput
    """The OME-Zarr of the objects' ids to write."""
    _: KW_ONLY
    label: ClassValue = None
    """The class to use. By default all but the background, and an object has one class."""
    connectivity: Annotated[int, Option("N")] = 1
    """Voxels touch by 1: faces, 2: also edges, 3: also corners."""
    min_size: Annotated[int, Option("N", minimum=0)] = 0
    """Remove the objects of fewer voxels."""
    hysteresis: Annotated[Sequence[float] | None, _HYSTERESIS] = None
    """In place of the labels, take what reaches the low probability, if part reaches the high."""
    fill_holes: bool = False
    """First fill all background that has no path to the image's edge."""
    table: TableOutput = None
    """A .csv or .parquet file to write, with a row for each object."""
    intensity: ImageInput = None
    """An image of the same shape, whose means go into the table."""
    channel: Channels = None
    """Only these channels of the intensity image, by name or by index from 0."""
    region: Box = None
    """Only this box, in voxels, such as "10:20,100:200,:". Its faces cut the objects."""

    def prepare(self) -> "PreparedJob[ObjectsReport]":
        from sepdask.jobs.measure.objects.job import prepare

        return prepare(self)

    def numbers(self, result: "ObjectsReport") -> dict[str, Any]:
        return {"objects": result.objects}

    def findings(self, report: "ObjectsReport") -> Summary:
        lines = [] if report.objects is None else [f"Objects: {report.objects:,}"]
        return Summary({}, lines + [f"Table: {report.table}"] * bool(report.table))


label_objects = declare(LabelObjects, "label_objects", command="objects")
