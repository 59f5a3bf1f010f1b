"""The declaration of `label_objects`."""

from collections.abc import Sequence
from dataclasses import KW_ONLY
from typing import TYPE_CHECKING, Annotated, Any, Literal

from sepdask.jobs.declaration import values
from sepdask.jobs.declaration.base import Summary, declare
from sepdask.jobs.declaration.parameters import Option
from sepdask.jobs.declaration.types import (
    Box,
    Channels,
    ClassValue,
    ImageInput,
    StrPath,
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
    """Split a segmentation of any size into objects, and count and measure them.

    Ids run from 1 in each frame, in the order of the objects' first voxels, as SciPy's do.
    The result does not depend on the blocks or the cluster.
    """

    segmentation: ImageInput
    """An output of segment, or any label image."""
    out: ZarrOutput
    """The OME-Zarr of the objects' ids to write."""
    _: KW_ONLY
    label: ClassValue = None
    """The class to use. By default all but the background, and an object has one class."""
    split: Literal["learned", "shape", "none"] | None = None
    """How to separate touching objects: as the model learned, at their necks, or not at all.
    By default none, unless the model was trained on instances or points."""
    keep_ids: bool | None = None
    """Whether each value already is one object, and stays its id. By default, if it looks so."""
    connectivity: Annotated[int | None, Option("N")] = None
    """Voxels touch by 1: faces, 2: also edges, 3: also corners. By default by faces, or in every
    way when splitting."""
    min_size: Annotated[int | None, Option("N", minimum=0)] = None
    """Remove the objects of fewer voxels. By default, splitting removes what is far smaller than
    the objects that the model was trained on. 0 removes nothing."""
    hysteresis: Annotated[Sequence[float] | None, _HYSTERESIS] = None
    """In place of the labels, take what reaches the low probability, if part reaches the high."""
    fill_holes: bool = False
    """First fill all background that has no path to the image's edge."""
    table: TableOutput = None
    """A .csv or .parquet file to write, with a row for each object."""
    intensity: ImageInput = None
    """An image of the same shape, whose mean, sum, maximum and deviation go into the table."""
    channel: Channels = None
    """Only these channels of the intensity image, by name or by index from 0."""
    regions: Annotated[Any, Option("ATLAS", place="input")] = None
    """A label image of the same field, perhaps coarser. An object's region is at its centroid."""
    region_names: Annotated[StrPath | None, Option("FILE", place="input")] = None
    """The atlas's structure list, as Allen or BrainGlobe give it, or a CSV with id and name."""
    counts: TableOutput = None
    """A .csv or .parquet file to write, with the count and the density in each region."""
    region: Box = None
    """Only this box, in voxels, such as "10:20,100:200,:". Its faces cut the objects."""

    def prepare(self) -> "PreparedJob[ObjectsReport]":
        from sepdask.jobs.measure.objects.job import prepare

        return prepare(self)

    def report_image(self) -> Any:
        return self.intensity

    def numbers(self, result: "ObjectsReport") -> dict[str, Any]:
        return {"objects": result.objects}

    def summarise_results(self, report: "ObjectsReport") -> Summary:
        return Summary(
            {}, [f"{name.capitalize()}: {text}" for name, text in report.found().items()]
        )


label_objects = declare(LabelObjects, "label_objects", command="objects")
