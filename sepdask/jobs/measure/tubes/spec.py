"""The declaration of `measure_tubes`."""

from dataclasses import KW_ONLY
from os import PathLike
from typing import TYPE_CHECKING, Annotated, Any

from sepdask.jobs.declaration.base import Summary, declare
from sepdask.jobs.declaration.parameters import Option
from sepdask.jobs.declaration.types import (
    Box,
    ClassValue,
    ImageInput,
    StrPath,
    TableOutput,
    ZarrOutput,
)
from sepdask.jobs.declaration.writing import WritingJob

if TYPE_CHECKING:
    from sepdask.engine.prepared import PreparedJob
    from sepdask.jobs.measure.tubes.job import TubesReport


class MeasureTubes(WritingJob["TubesReport"]):
    """Trace tubes into a graph, and measure their length, radius and branching.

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
    bridge: Annotated[float | None, Option("GAP")] = None
    """Bridge gaps up to this long ahead of free ends: micrometres, or voxels if unknown."""
    probabilities: ImageInput = None
    """An output of segment, to guide bridges. By default the segmentation's own, if it has any."""
    regions: Annotated[Any, Option("ATLAS", place="input")] = None
    """A label image of the same field, perhaps coarser, for figures by region."""
    region_names: Annotated[StrPath | None, Option("FILE", place="input")] = None
    """The atlas's structure list (JSON or CSV), for names, and for totals of parent regions."""
    table: TableOutput = None
    """A .csv or .parquet file to write, with a row for the whole and for each region."""
    branches: TableOutput = None
    """A .csv or .parquet file to write, with a row for each branch."""
    graph: Annotated[StrPath | None, Option("FILE", place="output")] = None
    """A file to write, in physical units: .graphml keeps loops, and .swc says where it cut them."""
    region: Box = None
    """Only this box, in voxels, such as "10:20,100:200,:". Its faces cut the tubes."""

    def prepare(self) -> "PreparedJob[TubesReport]":
        from sepdask.jobs.measure.tubes.job import prepare

        return prepare(self)

    def report_image(self) -> Any:
        is_local = isinstance(self.segmentation, str | PathLike) and "://" not in str(
            self.segmentation
        )
        return None if is_local else self.segmentation

    def numbers(self, result: "TubesReport") -> dict[str, Any]:
        names = ("length", "mean_radius", "branch_points", "volume_fraction")
        totals = {name: getattr(result.total, name) for name in names}
        counts = {name: (result.counts or {}).get(name) for name in ("branches", "pieces", "loops")}
        return totals | counts | {"unit": result.unit}

    def summarise_results(self, report: "TubesReport") -> Summary:
        lines = [f"{name.capitalize()}: {text}" for name, text in report.totals().items()]
        if report.regions and not report.table:
            lines.append(f"For each of {len(report.regions):,} regions, add --table or --json.")
        files = {"Table": report.table, "Branch table": report.branches, "Graph": report.graph}
        lines += [f"{name}: {file}" for name, file in files.items() if file]
        if str(report.graph).lower().endswith(".swc") and report.counts and report.counts["loops"]:
            lines.append("SWC holds only trees, so each loop was cut. Its header says where.")
        return Summary({}, lines)


measure_tubes = declare(MeasureTubes, "measure_tubes", command="tubes")
