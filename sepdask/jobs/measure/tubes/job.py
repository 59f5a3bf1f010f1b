"""Trace the centrelines of tubes, and measure their length, radius and branching."""

from __future__ import annotations

import math
import os
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from numbers import Real
from pathlib import Path
from typing import Any

import numpy as np
from distributed import Client

from sepdask.engine.fingerprints import input_fingerprint
from sepdask.engine.job import Job
from sepdask.engine.options import RunOptions
from sepdask.engine.packs import Packs
from sepdask.engine.planning.layout import LayoutOptions, ShapeLike
from sepdask.engine.planning.plan import Plan
from sepdask.engine.pyramid import Pyramid
from sepdask.engine.run import JobReport, run_job
from sepdask.errors import InputError, SepdaskWarning, check_bool
from sepdask.io.export.tables import TableFile
from sepdask.io.image.coarse_masks import with_values
from sepdask.io.image.image import Image
from sepdask.io.image.opening import open_aligned
from sepdask.io.output.folder import OutputFolder
from sepdask.io.output.state import holds_output
from sepdask.jobs.measure.selection import Selection
from sepdask.jobs.measure.tubes.totals import Totals, TubeMeasures, columns
from sepdask.jobs.measure.tubes.tracing import STAGE, Tracer

_DEFAULT_RADIUS, MAX_RADIUS = 10, 200  # in the voxel's shortest sides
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
        return self.estimates() | super().description()

    def estimates(self) -> dict[str, str]:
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


def measure_tubes(
    segmentation: Any,
    out: str | os.PathLike[str],
    *,
    label: int | None = None,
    max_radius: float | None = None,
    hollow: bool = False,
    regions: Any = None,
    table: str | os.PathLike[str] | None = None,
    axes: str | None = None,
    level: int | None = None,
    voxel_size: Sequence[float] | None = None,
    chunk: ShapeLike = None,
    shard: ShapeLike = None,
    block: ShapeLike = None,
    ome_version: str | None = None,
    overwrite: bool = False,
    dry_run: bool = False,
    part: str | None = None,
    client: Client | None = None,
    workers: int | None = None,
    scheduler: str | None = None,
    memory: str | int | None = None,
    progress: bool = False,
) -> Any:
    """Measure the tubes in an image of any size, and write their centrelines to ``out``.

    The output is OME-Zarr that holds the radius on each centreline, and 0 elsewhere.

    Parameters
    ----------
    segmentation
        An output of `segment` or `label_objects`, or any label image: a path, a URL or an array.
    label
        The class to use. By default all but the background, together.
    max_radius
        In micrometres, or in voxels if their size is unknown. By default it is ten times the
        voxel's shortest side. Wider tubes are left out of length and radius, with a warning.
    hollow
        First fill what the tubes enclose in any plane along the axes, up to the widest tube.
    regions
        A label image of the same field, such as an atlas, for each of whose values there are
        separate figures. It may be coarser.
    table
        A .csv or .parquet file to write, with a row for the whole and for each region.
    axes, level, voxel_size, chunk, shard, block, ome_version, overwrite, dry_run, part
        As for `segment`, and so are the rest.
    """
    options = RunOptions.parse(
        overwrite=overwrite,
        dry_run=dry_run,
        part=part,
        progress=progress,
        client=client,
        workers=workers,
        scheduler=scheduler,
        memory=memory,
    )
    folder = OutputFolder.at(out)
    selection = Selection.open(
        segmentation, label=label, axes=axes, level=level, voxel_size=voxel_size
    )
    source, radius = selection.source, _checked_radius(max_radius, selection)
    atlas = None if regions is None else _open_regions(regions, source, axes, level)
    file = None
    if table is not None:
        places = [folder.location, selection.segmented, source.location, atlas and atlas.location]
        file = TableFile.at(
            table, columns(selection), places, overwrite=overwrite, is_rerun=holds_output(folder)
        )
    request = LayoutOptions.parse(
        source.spatial_axes, source.spatial_shape, chunk, shard, block, ome_version
    )
    fingerprint = {
        "kind": "tubes",
        **selection.fingerprint(folder),
        "regions": atlas and input_fingerprint(atlas, "regions", folder),
        "max_radius": radius,
        "hollow": check_bool("hollow", hollow),
    }
    tracer = Tracer(selection, atlas, radius, bool(hollow))
    build = partial(tracer.build, Pyramid.of(source, folder, overwrite=overwrite))
    ran = run_job(Job(fingerprint, tracer.work, build, (source, atlas)), folder, request, options)
    if isinstance(ran, Plan):
        return ran
    report = partial(TubesReport, **vars(ran), unit=selection.unit, max_radius=radius)
    if not ran.complete:
        return report()
    totals = Totals.of(Packs.of(folder, STAGE), selection)
    if file is not None:
        file.write([totals.batch(with_regions=atlas is not None)])
    total = totals.whole()
    if not total.tube_volume:
        selection.warn_of_absent_label()
    for doubt in _doubts(total, radius, 0 if hollow else totals.lumen_share):
        warnings.warn(doubt, SepdaskWarning, stacklevel=2)
    return report(
        total=total, regions=totals.by("region") if atlas else {}, table=file.path if file else None
    )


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
        return _DEFAULT_RADIUS * finest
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
