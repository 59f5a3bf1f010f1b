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

from sepdask.engine.estimates import EstimatedJob, Estimates
from sepdask.engine.job import Job
from sepdask.engine.packs import Packs
from sepdask.engine.prepared import PreparedJob
from sepdask.engine.run import JobReport
from sepdask.errors import InputError, SepdaskWarning
from sepdask.io.export.tables import TableFile
from sepdask.io.image.coarse_masks import with_values
from sepdask.io.image.image import Image
from sepdask.io.image.label_values import refuse_intensities
from sepdask.io.image.opening import open_aligned
from sepdask.io.image.views import cropped
from sepdask.jobs.measure.selection import Selection
from sepdask.jobs.measure.tubes.spec import MeasureTubes
from sepdask.jobs.measure.tubes.thickness import MAX_RADIUS, MIN_DERIVED_RADIUS, largest_radius
from sepdask.jobs.measure.tubes.totals import Totals, TubeMeasures, columns
from sepdask.jobs.measure.tubes.tracing import STAGE, Tracer

_MAX_TANGLED, _MAX_LUMEN = 0.25, 0.1


@dataclass(frozen=True)
class TubesReport(JobReport):
    """``total`` and each of ``regions`` are over all frames, in ``unit``; None after a part."""

    unit: str
    max_radius: float
    total: TubeMeasures | None = None
    regions: dict[int, TubeMeasures] | None = None
    table: Path | None = None

    def description(self) -> dict[str, str]:
        return self.totals() | super().description()

    def totals(self) -> dict[str, str]:
        if self.total is None:
            return {}
        unit = {"micrometer": "µm", "voxel": "voxels"}.get(self.unit, "units of the voxel size")
        radius = self.total.mean_radius
        return {
            "length": f"{self.total.length:,.1f} {unit}",
            "mean radius": "none" if radius is None else f"{radius:.3g} {unit}",
            "branch points": f"{self.total.branch_points:,}",
            "volume fraction": f"{100 * self.total.volume_fraction:.3g}%",
        }


def prepare(spec: MeasureTubes) -> PreparedJob[TubesReport]:
    """Open and check the segmentation, the atlas and the table, and return the job."""
    out = spec.destination()
    folder = out.folder
    whole = Selection.open(spec.segmentation, label=spec.label, **spec.reading)
    selection = replace(whole, source=cropped(whole.source, spec.region))
    source, radius = selection.source, _checked_radius(spec.max_radius, selection)
    atlas = file = None
    if spec.regions is not None:
        atlas = _open_regions(spec.regions, whole.source, spec.axes, spec.level)
        if out.recorded_job is None:
            refuse_intensities(
                atlas, "Give the atlas's annotation, resampled by nearest neighbours."
            )
        atlas = cropped(atlas, spec.region)
    if spec.table is not None:
        places = [selection.segmented, source.location, atlas and atlas.location]
        file = TableFile.of(
            spec.table, columns(selection), folder, places, overwrite=spec.overwrite
        )
    # The first release did not derive the radius, and recorded its default as if it were given.
    is_derived = spec.max_radius is None and (out.recorded_job or {}).get("max_radius") is None
    fingerprint = {
        "kind": "tubes",
        **selection.fingerprint(folder),
        "regions": out.fingerprint(atlas, "regions"),
        "max_radius": None if is_derived else radius,
        "hollow": spec.hollow,
    }
    if out.recorded_job is None:
        whole.check_values(may_touch=False)

    def define(estimates: Estimates) -> Job:
        nonlocal radius
        radius = estimates[0]["max_radius"]
        tracer = Tracer(selection, atlas, radius, spec.hollow)
        build = partial(tracer.build, out.pyramid(source))
        return Job(fingerprint, tracer.work, build, (source, atlas))

    def derive(cluster: Callable[[], Client]) -> Estimates:
        found = largest_radius(cluster(), selection, hollow=spec.hollow, show=spec.progress)
        return [{"max_radius": found}]

    def finish(ran: JobReport) -> TubesReport:
        report = TubesReport(**vars(ran), unit=selection.unit, max_radius=radius)
        if not ran.complete:
            return report
        totals = Totals.of(Packs.of(folder, STAGE), selection)
        if file is not None:
            file.write([totals.batch(with_regions=atlas is not None)])
        total = totals.whole()
        if not total.tube_volume:
            selection.warn_of_absent_label()
        for doubt in _doubts(total, radius, 0 if spec.hollow else totals.lumen_share):
            warnings.warn(doubt, SepdaskWarning, stacklevel=2)
        regions = totals.by("region") if atlas else {}
        return replace(report, total=total, regions=regions, table=file.path if file else None)

    given = [{"max_radius": radius}]
    derived = EstimatedJob(fingerprint, lambda: given, derive, define, (source, atlas))
    job = derived if is_derived else define(given)
    return out.prepare_with(job, source, finish)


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
            f"{total.tangled_length / total.length:.0%} of the centrelines are tangles, as in "
            "ragged tubes, so the length is too high. Try --hollow (hollow=True), or smooth them."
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
    is_number = isinstance(given, Real) and not isinstance(given, bool)
    if not (is_number and finest <= given <= MAX_RADIUS * finest):
        raise InputError(
            f"max_radius is {given!r}, but must be from {finest:.4g} to {MAX_RADIUS * finest:.4g}, "
            f"which is 1 to {MAX_RADIUS} voxels. For wider tubes, use a coarser level."
        )
    return float(given)


def _open_regions(item: Any, like: Image, axes: str | None, level: int | None) -> Image:
    try:
        return with_values(open_aligned(item, like, "mask", axes=axes, level=level))
    except InputError as error:
        raise InputError(f"regions are placed as a mask is, and that fails. {error}") from None
