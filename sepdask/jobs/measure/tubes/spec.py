"""The declaration of `measure_tubes`."""

from dataclasses import KW_ONLY
from typing import TYPE_CHECKING, Annotated, Any

from sepdask.jobs.declaration.base import Summary, declare
from sepdask.jobs.declaration.parameters import Option
from sepdask.jobs.declaration.types import Box, ClassValue, ImageInput, TableOutput, ZarrOutput
from sepdask.jobs.declaration.writing import WritingJob

if TYPE_CHECKING:
    from sepdask.engine.prepared import PreparedJob
    from sepdask.jobs.measure.tubes.job import TubesReport


class MeasureTubes(WritingJob["TubesReport"]):
    """Trace the centrelines of tubes, and measure their length, radius and branching.

    The output is OME-Zarr that holds the radius on each centreline, and 0 elsewhere.
    """

    segmentation: ImageInput
    """An output of segment or of objects, or any label image."""
    out: ZarrOutput
    """The OME-Zarr of the centrelines to write."""
    _: KW_ONLY
    label: ClassValue = None
    """The class to use. By default all but the background, together."""
    max_radius: Annotated[float | None, Option("R")] = None
    """Leave out thicker tubes: micrometres, or voxels if unknown. By default none is left out."""
    hollow: bool = False
    """First fill what the tubes enclose in any plane along the axes, up to the widest tube."""
    regions: Annotated[Any, Option("ATLAS", place="input")] = None
    """A label image of the same field, perhaps coarser, for figures by region."""
    table: TableOutput = None
    """A .csv or .parquet file to write, with a row for the whole and for each region."""
    region: Box = None
    """Only this box, in voxels, such as "10:20,100:200,:". Its faces cut the tubes."""

    def prepare(self) -> "PreparedJob[TubesReport]":
        from sepdask.jobs.measure.tubes.job import prepare

        return prepare(self)

    def numbers(self, result: "TubesReport") -> dict[str, Any]:
        names = ("length", "mean_radius", "branch_points", "volume_fraction")
        return {name: getattr(result.total, name) for name in names} | {"unit": result.unit}

    def findings(self, report: "TubesReport") -> Summary:
        lines = [f"{name.capitalize()}: {text}" for name, text in report.totals().items()]
        if report.regions and not report.table:
            lines.append(f"For each of {len(report.regions):,} regions, add --table or --json.")
        return Summary({}, lines + [f"Table: {report.table}"] * bool(report.table))


measure_tubes = declare(MeasureTubes, "measure_tubes", command="tubes")
