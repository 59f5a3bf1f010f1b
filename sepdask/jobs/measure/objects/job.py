"""Number the objects of a segmentation, and measure each."""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from distributed import Client

from sepdask.cluster.stopping import stoppable
from sepdask.engine.fingerprints import input_fingerprint
from sepdask.engine.job import Job
from sepdask.engine.options import RunOptions
from sepdask.engine.packs import Packs
from sepdask.engine.planning.layout import LayoutOptions, ShapeLike
from sepdask.engine.planning.plan import Plan
from sepdask.engine.pyramid import Pyramid
from sepdask.engine.run import JobReport, run_job
from sepdask.errors import InputError, check_bool, whole_number
from sepdask.io.export.tables import TableFile
from sepdask.io.image.image import Image, stored_of
from sepdask.io.image.opening import as_image, find_image, fitting_axes
from sepdask.io.image.views import channel_indices, with_channels
from sepdask.io.output.folder import OutputFolder
from sepdask.io.output.state import holds_output
from sepdask.jobs.measure.objects.pieces import rounds_for
from sepdask.jobs.measure.objects.stages import ObjectStages
from sepdask.jobs.measure.objects.table import ObjectTable
from sepdask.jobs.measure.selection import Selection


@dataclass(frozen=True)
class ObjectsReport(JobReport):
    """``objects`` is their number, over all frames. It and ``table`` are None after a part."""

    objects: int | None = None
    table: Path | None = None

    def description(self) -> dict[str, str]:
        found = {} if self.objects is None else {"objects": f"{self.objects:,}"}
        return found | super().description()


def label_objects(
    segmentation: Any,
    out: str | os.PathLike[str],
    *,
    label: int | None = None,
    connectivity: int = 1,
    min_size: int = 0,
    hysteresis: Sequence[float] | None = None,
    fill_holes: bool = False,
    table: str | os.PathLike[str] | None = None,
    intensity: Any = None,
    channel: int | str | Sequence[int | str] | None = None,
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
    """Write the connected components of an image of any size to ``out``, as OME-Zarr.

    Ids run from 1 in each frame, in the order of the objects' first voxels, as SciPy's do.

    Parameters
    ----------
    segmentation
        An output of `segment`, or any label image: a path, a URL or an array.
    label
        The class to use. By default all but the background, and an object has one class.
    connectivity
        Along how many axes neighbours may differ: 1 for faces, 2 for edges, 3 for corners.
    min_size
        Objects with fewer voxels are removed.
    hysteresis
        A low and a high probability. In place of the labels, take the components that reach the
        low one everywhere and the high one somewhere.
    fill_holes
        First fill all background that has no path to the image's edge.
    table
        A .csv or .parquet file to write, with a row for each object.
    intensity, channel
        An image of the same shape, and those of its channels whose means go into the table.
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
        segmentation,
        label=label,
        hysteresis=hysteresis,
        axes=axes,
        level=level,
        voxel_size=voxel_size,
    )
    source = selection.source
    connectivity = whole_number("connectivity", connectivity, maximum=len(source.spatial_axes))
    min_size = whole_number("min_size", min_size, minimum=0, maximum=2**62)
    if check_bool("fill_holes", fill_holes):
        _check_one_class(selection)
    light = _open_intensity(intensity, channel, source, axes, level)
    rows, file = ObjectTable(selection, light), None
    if table is not None:
        places = [folder.location, selection.segmented, source.location, light and light.location]
        file = TableFile.at(
            table, rows.columns, places, overwrite=overwrite, is_rerun=holds_output(folder)
        )
    request = LayoutOptions.parse(
        source.spatial_axes, source.spatial_shape, chunk, shard, block, ome_version
    )
    fingerprint = {
        "kind": "objects",
        **selection.fingerprint(folder),
        "intensity": light and input_fingerprint(light, "intensity", folder),
        "connectivity": connectivity,
        "min_size": min_size,
        "hysteresis": selection.hysteresis,
        "fill_holes": bool(fill_holes),
    }
    rounds = tuple(rounds_for(selection, connectivity, min_size, fill_holes))
    stages = ObjectStages(selection, light, rounds, Pyramid.of(source, folder, overwrite=overwrite))
    report = run_job(
        Job(fingerprint, stages.work, stages.build, (source, light)), folder, request, options
    )
    if isinstance(report, Plan):
        return report
    if not report.complete:
        return ObjectsReport(**vars(report))
    with stoppable(file.path if file else folder, lambda: False):
        pieces, merged = (Packs.of(folder, f"objects_{name}") for name in ("pieces", "merge"))
        firsts = (merged.of_frame(frame)[0] for frame in range(source.n_frames))
        count = sum(int(found["count"][0]) for found in merged.each(firsts))
        if file is not None:
            file.write(rows.batches(pieces, merged, file.path.parent))
    if not count:
        selection.warn_of_absent_label()
    return ObjectsReport(**vars(report), objects=count, table=file.path if file else None)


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
