"""Trace the centrelines of tubes, and measure their length, radius and branching."""

from __future__ import annotations

import math
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from numbers import Real
from pathlib import Path
from typing import Any

import numpy as np
from distributed import Client

from sepdask.cluster.stopping import stoppable
from sepdask.engine.estimates import EstimatedJob, Estimates
from sepdask.engine.job import Job
from sepdask.engine.packs import Packs
from sepdask.engine.prepared import Destination, PreparedJob, output_state
from sepdask.engine.run import JobReport
from sepdask.errors import InputError, OtherJobError, SepdaskWarning
from sepdask.io.export.files import ExportFile
from sepdask.io.export.tables import TableFile
from sepdask.io.image.image import stored_of
from sepdask.io.image.label_values import refuse_intensities
from sepdask.io.image.opening import find_image, holds_probabilities
from sepdask.io.image.views import cropped
from sepdask.io.output.folder import OutputFolder
from sepdask.jobs.measure.regions import NOT_AN_ANNOTATION, Structures, open_regions
from sepdask.jobs.measure.selection import Selection
from sepdask.jobs.measure.tubes.branches import BranchTable
from sepdask.jobs.measure.tubes.bridges import Bridging
from sepdask.jobs.measure.tubes.graph import Graph
from sepdask.jobs.measure.tubes.graph_files import SUFFIXES, is_swc, write_graph
from sepdask.jobs.measure.tubes.spec import MeasureTubes
from sepdask.jobs.measure.tubes.thickness import MAX_RADIUS, MIN_DERIVED_RADIUS, largest_radius
from sepdask.jobs.measure.tubes.totals import Totals, TubeMeasures, columns, described
from sepdask.jobs.measure.tubes.tracing import STAGE, Tracer, has_object_ids

_METHOD = 2  # raise it when the same job would give other segments
_MAX_GAP = 64  # voxels
_MAX_TANGLED, _MAX_LUMEN = 0.25, 0.1


@dataclass(frozen=True)
class TubesReport(JobReport):
    """``total`` and each of ``regions`` are over all frames, in ``unit``; None after a part.

    ``counts`` has the numbers of the graph's "nodes", "branches", "pieces" and "loops". ``table``,
    ``branches`` and ``graph`` are the files that were written.
    """

    unit: str
    max_radius: float
    total: TubeMeasures | None = None
    regions: dict[int, TubeMeasures] | None = None
    counts: dict[str, int] | None = None
    table: Path | str | None = None
    branches: Path | str | None = None
    graph: Path | str | None = None

    def description(self) -> dict[str, str]:
        return self.totals() | super().description()

    def totals(self) -> dict[str, str]:
        return {} if self.total is None else described(self.total, self.counts, self.unit)


def prepare(spec: MeasureTubes) -> PreparedJob[TubesReport]:
    """Open and check the segmentation, the atlas and the files to write, and return the job."""
    out = spec.destination()
    folder = out.folder
    whole = Selection.open(spec.segmentation, label=spec.label, **spec.reading)
    selection = replace(whole, source=cropped(whole.source, spec.region))
    source, radius = selection.source, _checked_radius(spec.max_radius, selection)
    structures = Structures.read(spec.region_names, has_atlas=spec.regions is not None)
    atlas = None
    if spec.regions is not None:
        atlas = open_regions(spec.regions, whole.source, spec.axes, spec.level)
        if out.recorded_job is None:
            refuse_intensities(atlas, NOT_AN_ANNOTATION)
        atlas = cropped(atlas, spec.region)
    bridging = _open_bridging(spec, whole)
    inputs = (source, atlas, bridging.image if bridging else None)
    has_graph = _keeps_graph(spec, out)
    rows = BranchTable(selection, atlas, structures)
    places = [selection.segmented, *(image and image.location for image in inputs)]
    files = _Files.of(spec, rows, folder, places)
    # The first release did not derive the radius, and recorded its default as if it were given.
    is_derived = spec.max_radius is None and (out.recorded_job or {}).get("max_radius") is None
    fingerprint = {
        "kind": "tubes",
        **selection.fingerprint(folder),
        "regions": out.fingerprint(atlas, "regions"),
        "max_radius": None if is_derived else radius,
        "hollow": spec.hollow,
        "method": _METHOD if has_graph else None,
        "bridge": bridging and bridging.longest,
        "probabilities": out.fingerprint(inputs[2], "probabilities"),
    }
    if out.recorded_job is None:
        whole.check_values(may_touch=False)

    def define(estimates: Estimates) -> Job:
        nonlocal radius
        radius = estimates[0]["max_radius"]
        tracer = Tracer(selection, atlas, radius, spec.hollow, bridging)
        return Job(fingerprint, tracer.work, partial(tracer.build, out.pyramid(source)), inputs)

    def derive(cluster: Callable[[], Client]) -> Estimates:
        found = largest_radius(cluster(), selection, hollow=spec.hollow, show=spec.progress)
        return [{"max_radius": found}]

    def finish(ran: JobReport) -> TubesReport:
        report = TubesReport(**vars(ran), unit=selection.unit, max_radius=radius)
        if not ran.complete:
            return report
        with stoppable(folder, lambda: False):
            graph = Graph.of(Packs.of(folder, STAGE), selection)
            totals = Totals.of(graph)
            files.write(graph, totals)
        total = totals.whole()
        if not total.tube_volume:
            selection.warn_of_absent_label()
        for doubt in _doubts(total, radius, 0 if spec.hollow else totals.lumen_share):
            warnings.warn(doubt, SepdaskWarning, stacklevel=2)
        return replace(
            report,
            total=total,
            regions=totals.by_region(structures) if atlas else {},
            counts=graph.counts() if has_graph else None,
            table=files.table.location if files.table else None,
            branches=files.branches.location if files.branches else None,
            graph=files.graph.location if files.graph else None,
        )

    given = [{"max_radius": radius}]
    derived = EstimatedJob(fingerprint, lambda: given, derive, define, inputs)
    job = derived if is_derived else define(given)
    return out.prepare_with(job, source, finish)


@dataclass(frozen=True)
class _Files:
    """The files that are written beside the output."""

    rows: BranchTable
    table: TableFile | None
    branches: TableFile | None
    graph: ExportFile | None

    @classmethod
    def of(
        cls, spec: MeasureTubes, rows: BranchTable, output: OutputFolder, inputs: list
    ) -> _Files:
        """Refuse, before any work, a file that could not be written."""
        beside: Any = {"output": output, "inputs": inputs, "overwrite": spec.overwrite}
        table = branches = graph = None
        if spec.table is not None:
            table = TableFile.of(spec.table, columns(rows.selection, rows.structures), **beside)
        if spec.branches is not None:
            branches = TableFile.of(spec.branches, rows.columns, role="branch table", **beside)
            if table and table.location == branches.location:
                raise InputError(f"table and branches are both {table.path}. Give each its own.")
        if spec.graph is not None:
            graph = ExportFile.at(spec.graph, "graph", SUFFIXES, **beside)
            if is_swc(graph) and (source := rows.selection.source).n_frames > 1:
                raise InputError(
                    f"SWC has no time, but {source.name} has {source.n_frames} frames. "
                    "Write a .graphml, whose nodes and branches have t."
                )
        return cls(rows, table, branches, graph)

    def write(self, graph: Graph, totals: Totals) -> None:
        if self.table:
            self.table.write([totals.batch(self.rows.structures if self.rows.atlas else None)])
        if self.branches:
            self.branches.write(self.rows.batches(graph))
        if self.graph:
            write_graph(self.graph, graph, self.rows)


def _keeps_graph(spec: MeasureTubes, out: Destination) -> bool:
    """False for a finished output of the first release, which has only totals."""
    recorded = out.recorded_job or {}
    if recorded.get("kind") != "tubes" or "method" in recorded:
        return True
    if spec.graph or spec.branches or output_state(out.folder) != "finished":
        raise OtherJobError(
            f"{out.folder} was begun by an earlier version of sepdask, which kept no graph.",
            "Trace it again with --overwrite (overwrite=True).",
        )
    return False


def _open_bridging(spec: MeasureTubes, whole: Selection) -> Bridging | None:
    """Check ``bridge``, and open the probabilities that are given or stored with the labels."""
    if spec.bridge is None:
        if spec.probabilities is not None:
            raise InputError("probabilities only guide bridges, so give bridge (--bridge) too.")
        return None
    longest = _checked_length("bridge", spec.bridge, whole, _MAX_GAP, "gaps")
    item = spec.probabilities
    if item is None:
        stored = stored_of(find_image(spec.segmentation, spec.level))
        if not (holds_probabilities(stored) or whole.threshold):
            return Bridging(longest, None)
        item = spec.segmentation
    legend: Any = whole.source.stored.provenance  # objects know the class that they are of
    label = legend["job"].get("label") if has_object_ids(whole) else spec.label
    try:
        found = Selection.open(item, label=label, hysteresis=(0.5, 0.5), **spec.reading)
    except InputError as error:
        reason = str(error).replace("hysteresis", "probabilities")
        raise InputError(f"The probabilities that guide bridges cannot be used. {reason}") from None
    image, like = found.source, whole.source
    if (image.spatial_shape, image.n_frames) != (like.spatial_shape, like.n_frames):
        raise InputError(
            f"The probabilities {image.name} are {image.sizes}, but the segmentation is "
            f"{like.sizes}. Give those that it was made from, at the same level."
        )
    return Bridging(longest, cropped(image, spec.region), found.channel)


def _doubts(total: TubeMeasures, radius: float, lumen_share: float) -> Iterator[str]:
    if total.too_thick:
        yield (
            f"Some tubes have a radius over {radius:.4g}, so {total.too_thick:,} voxels of their "
            "centrelines are left out of length and radius. Raise max_radius (--max-radius)."
        )
    if lumen_share > _MAX_LUMEN:
        yield (
            "The tubes look hollow, and their walls would add length. "
            "If so, give hollow=True (--hollow)."
        )
    elif total.tangled_length > _MAX_TANGLED * total.length:
        yield (
            "Many of the centrelines are tangles, as in ragged tubes, so the length is too high. "
            "Try --hollow (hollow=True), or smooth them."
        )


def _checked_radius(given: Any, selection: Selection) -> float:
    finest = float(np.abs(selection.spacing).min())
    if not 0 < finest < math.inf:
        raise InputError(
            f"{selection.source.name} declares the voxel size {selection.source.voxel_size}. "
            "Give the right one (--voxel-size, voxel_size=)."
        )
    if given is None:
        return MIN_DERIVED_RADIUS * finest
    return _checked_length("max_radius", given, selection, MAX_RADIUS, "tubes")


def _checked_length(name: str, given: Any, selection: Selection, most: int, what: str) -> float:
    finest = float(np.abs(selection.spacing).min())
    is_number = isinstance(given, Real) and not isinstance(given, bool)
    if not (is_number and finest <= given <= most * finest):
        raise InputError(
            f"{name} is {given!r}, but must be from {finest:.4g} to {most * finest:.4g}, "
            f"which is 1 to {most} voxels. For wider {what}, use a coarser level."
        )
    return float(given)
