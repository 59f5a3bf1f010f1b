"""Number the objects of a segmentation, and measure each."""

from __future__ import annotations

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from sepdask.cluster.stopping import stoppable
from sepdask.engine.job import Job
from sepdask.engine.packs import Packs
from sepdask.engine.prepared import PreparedJob
from sepdask.engine.run import JobReport
from sepdask.errors import InputError, whole_number
from sepdask.io.export.tables import TableFile
from sepdask.io.image.image import Image, stored_of
from sepdask.io.image.opening import as_image, find_image, fitting_axes
from sepdask.io.image.views import channel_indices, cropped, with_channels
from sepdask.jobs.measure.objects.pieces import rounds_for
from sepdask.jobs.measure.objects.spec import LabelObjects
from sepdask.jobs.measure.objects.stages import ObjectStages
from sepdask.jobs.measure.objects.table import ObjectTable
from sepdask.jobs.measure.selection import Selection


@dataclass(frozen=True)
class ObjectsReport(JobReport):
    """``objects`` is their number, over all frames. It and ``table`` are None after a part."""

    objects: int | None = None
    table: Path | str | None = None

    def description(self) -> dict[str, str]:
        found = {} if self.objects is None else {"objects": f"{self.objects:,}"}
        return found | super().description()


def prepare(spec: LabelObjects) -> PreparedJob[ObjectsReport]:
    """Open and check the segmentation, the intensity image and the table, and return the job."""
    out = spec.destination()
    folder = out.folder
    whole = Selection.open(
        spec.segmentation, label=spec.label, hysteresis=spec.hysteresis, **spec.reading
    )
    selection = replace(whole, source=cropped(whole.source, spec.region))
    source = selection.source
    connectivity = whole_number("connectivity", spec.connectivity, maximum=len(source.spatial_axes))
    min_size = whole_number("min_size", spec.min_size, minimum=0, maximum=2**62)
    if spec.fill_holes:
        _check_one_class(selection)
    light = _open_intensity(spec.intensity, spec.channel, whole.source, spec.axes, spec.level)
    light = light and cropped(light, spec.region)
    rows, file = ObjectTable(selection, light), None
    if spec.table is not None:
        places = [selection.segmented, source.location, light and light.location]
        file = TableFile.of(spec.table, rows.columns, folder, places, overwrite=spec.overwrite)
    fingerprint = {
        "kind": "objects",
        **selection.fingerprint(folder),
        "intensity": out.fingerprint(light, "intensity"),
        "connectivity": connectivity,
        "min_size": min_size,
        "hysteresis": selection.hysteresis,
        "fill_holes": spec.fill_holes,
    }
    if out.recorded_job is None:
        whole.check_values(may_touch=True)
    rounds = tuple(rounds_for(selection, connectivity, min_size, spec.fill_holes))
    stages = ObjectStages(selection, light, rounds, out.pyramid(source))

    def finish(report: JobReport) -> ObjectsReport:
        if not report.complete:
            return ObjectsReport(**vars(report))
        with stoppable(file.location if file else folder, lambda: False):
            pieces, merged = (Packs.of(folder, f"objects_{name}") for name in ("pieces", "merge"))
            firsts = (merged.of_frame(frame)[0] for frame in range(source.n_frames))
            count = sum(int(found["count"][0]) for found in merged.each(firsts))
            if file is not None:
                with file.scratch() as scratch:
                    file.write(rows.batches(pieces, merged, scratch))
        if not count:
            selection.warn_of_absent_label()
        return ObjectsReport(**vars(report), objects=count, table=file.location if file else None)

    job = Job(fingerprint, stages.work, stages.build, (source, light))
    return out.prepare_with(job, source, finish)


def _check_one_class(selection: Selection) -> None:
    """Any other label image is checked as it is read."""
    if selection.only is None and selection.segmented:
        raise InputError(
            f"Holes are filled for one class, but {selection.source.name} has several. "
            "Choose one (--label)."
        )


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
