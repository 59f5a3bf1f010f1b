"""Number the objects of a segmentation, measure each, and count them by region."""

from __future__ import annotations

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from sepdask.cluster.stopping import stoppable
from sepdask.engine.job import Job
from sepdask.engine.output_region import OutputRegion
from sepdask.engine.prepared import PreparedJob, output_state
from sepdask.engine.run import JobReport
from sepdask.errors import InputError
from sepdask.io.export.tables import TableFile
from sepdask.io.image.coarse_masks import unstretched
from sepdask.io.image.image import Image, stored_of
from sepdask.io.image.label_values import refuse_intensities
from sepdask.io.image.opening import as_image, find_image, fitting_axes
from sepdask.io.image.views import channel_indices, cropped, with_channels
from sepdask.jobs.measure.objects.counts import RegionCounts
from sepdask.jobs.measure.objects.settings import choose_rounds
from sepdask.jobs.measure.objects.sizes import merging_advice
from sepdask.jobs.measure.objects.spec import LabelObjects
from sepdask.jobs.measure.objects.stages import ObjectStages
from sepdask.jobs.measure.objects.survey import Survey
from sepdask.jobs.measure.objects.table import ObjectTable
from sepdask.jobs.measure.objects.totals import Totals
from sepdask.jobs.measure.regions import NOT_AN_ANNOTATION, Structures, open_regions
from sepdask.jobs.measure.selection import Selection

_METHODS = {
    "learned": "split as the model learned",
    "shape": "split by shape",
    "none": "connected components",
    None: "under their own ids",
}


@dataclass(frozen=True)
class ObjectsReport(JobReport):
    """``objects`` is their number over all frames, and ``regions`` that in each region with any.

    ``split`` is the method that was used, or None if the objects kept their own ids. ``table`` and
    ``counts`` are the files. ``advice`` says when sizes suggest merged objects. After a part, all
    of these are None.
    """

    objects: int | None = None
    table: Path | str | None = None
    counts: Path | str | None = None
    regions: dict[int, int] | None = None
    split: str | None = None
    advice: str | None = None

    def found(self) -> dict[str, str]:
        """Return labelled lines of text about the objects."""
        if self.objects is None:
            return {}
        lines = {"objects": f"{self.objects:,}", "method": _METHODS[self.split]}
        if self.regions and not self.counts:
            lines["regions"] = f"{len(self.regions):,} hold objects. For each, add --counts FILE."
        files = {"table": self.table, "counts": self.counts, "advice": self.advice}
        return lines | {name: str(value) for name, value in files.items() if value}

    def description(self) -> dict[str, str]:
        return self.found() | super().description()


def prepare(spec: LabelObjects) -> PreparedJob[ObjectsReport]:
    """Open and check the segmentation, the other images and the tables, and return the job."""
    out = spec.destination()
    folder, recorded = out.folder, out.recorded_job
    whole = Selection.open(
        spec.segmentation, label=spec.label, hysteresis=spec.hysteresis, **spec.reading
    )
    selection = replace(whole, source=cropped(whole.source, spec.region))
    source, survey = selection.source, Survey(selection)
    light = _open_intensity(spec.intensity, spec.channel, whole.source, spec.axes, spec.level)
    light = light and cropped(light, spec.region)
    regions = _open_regions(spec, whole.source, selection)
    if recorded is None:
        whole.check_values(may_touch=True)
    rounds, settings = choose_rounds(spec, whole, survey, recorded)
    fingerprint = {
        "kind": "objects",
        **selection.fingerprint(folder),
        "intensity": out.fingerprint(light, "intensity"),
        **settings,
    }
    is_finished = recorded is not None and output_state(folder) == "finished"
    is_basic = (
        is_finished and (recorded or {}).get("kind") == "objects" and Totals.of(folder).is_basic
    )
    rows = ObjectTable(selection, light, regions, is_basic, has_own_ids=not rounds)
    places: list[object] = [selection.segmented, source.location, light and light.location]
    places += [spec.regions, spec.region_names]
    table = counts = None
    if spec.table is not None:
        table = TableFile.of(spec.table, rows.columns, folder, places, overwrite=spec.overwrite)
    if regions and spec.counts is not None:
        counts = TableFile.of(
            spec.counts, regions.columns, folder, places, overwrite=spec.overwrite, role="counts"
        )
        if table and table.location == counts.location:
            raise InputError(f"table and counts are both {spec.counts}. Give each its own file.")
    densities = (0.0, 0.0) if is_finished else survey.densities
    stages = ObjectStages(selection, light, rounds, out.pyramid(source), densities)

    def finish(report: JobReport) -> ObjectsReport:
        if not report.complete:
            return ObjectsReport(**vars(report))
        with stoppable(table.location if table else folder, lambda: False):
            totals = Totals.of(folder)
            count, sizes = totals.count_and_sizes()
            by_region = _write_tables(totals, rows, table, counts)
        if not count:
            selection.warn_of_absent_label()
        split = settings.get("split", "none") if rounds else None
        advice = merging_advice(sizes, split) if split and sizes is not None else None
        return ObjectsReport(
            **vars(report),
            objects=count,
            table=table.location if table else None,
            counts=counts.location if counts else None,
            regions=by_region,
            split=split,
            advice=advice,
        )

    separations = (rule.splitting.separation for rule in rounds if rule.splitting)
    job = Job(fingerprint, stages.work, stages.build, (source, light, *separations))
    return out.prepare_with(job, source, finish)


def _write_tables(
    totals: Totals, rows: ObjectTable, table: TableFile | None, counts: TableFile | None
) -> dict[int, int] | None:
    """Return the number of objects in each region, if there is an atlas."""
    if regions := rows.regions:
        regions.clear()
    if table is not None:
        with table.scratch() as scratch:
            table.write(rows.batch(b, t) for t in totals.frames for b in totals.batches(t, scratch))
    elif regions:
        for frame in totals.frames:
            for batch in totals.batches(frame, fields=["weight", "moments"]):
                regions.add(batch, frame)
    if regions and counts:
        counts.write(regions.batches())
    return regions.by_region if regions else None


def _open_regions(spec: LabelObjects, whole: Image, selection: Selection) -> RegionCounts | None:
    structures = Structures.read(spec.region_names, has_atlas=spec.regions is not None)
    if spec.regions is None:
        if spec.counts is not None:
            raise InputError("counts has a row for each region of an atlas, so give regions too.")
        return None
    atlas = open_regions(spec.regions, whole, spec.axes, spec.level)
    refuse_intensities(unstretched(atlas), NOT_AN_ANNOTATION)
    return RegionCounts(selection, atlas, OutputRegion.of(whole, spec.region).box, structures)


def _open_intensity(
    item: Any, channel: Any, like: Image, axes: str | None, level: int | None
) -> Image | None:
    if item is None:
        if channel is not None:
            raise InputError("channel chooses among those of intensity, so give that image too.")
        return None
    found = find_image(item, None)
    stored = stored_of(found)
    named = None if isinstance(found, Image) or stored.axis_names else fitting_axes(stored, axes)
    image = as_image(item, axes=named, level=level if stored.has_levels else None)
    if (image.spatial_shape, image.n_frames) != (like.spatial_shape, like.n_frames):
        raise InputError(
            f"The intensity image {image.name} is {image.sizes}, but the segmentation is "
            f"{like.sizes}. Give the image that was segmented, at the same level and region."
        )
    return image if channel is None else with_channels(image, channel_indices(image, channel))
