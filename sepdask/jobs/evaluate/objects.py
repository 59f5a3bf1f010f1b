"""Compare numbered objects with true ones or with points, block by block.

The driver holds a row for each object in each block, and never the voxels.
"""

from __future__ import annotations

import math
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from numbers import Real
from pathlib import Path
from typing import Any

import numpy as np
from distributed import Client

from sepdask.cluster.executor import map_unordered
from sepdask.cluster.progress import progress
from sepdask.engine.output_region import OutputRegion
from sepdask.errors import InputError
from sepdask.geometry import Grid, Region
from sepdask.io.image.image import Image, read_mask
from sepdask.io.image.lazy import grouped_chunks
from sepdask.io.image.opening import as_image, open_aligned
from sepdask.io.image.views import cropped
from sepdask.io.labels.points import Points, is_points, read_points
from sepdask.io.labels.traces import is_trace
from sepdask.jobs.evaluate.comparison import open_comparison
from sepdask.jobs.evaluate.matching import ObjectScores, matched_by_distance, overlap_scores
from sepdask.jobs.evaluate.spec import Evaluate
from sepdask.jobs.measure.objects.spec import LabelObjects
from sepdask.jobs.measure.selection import Selection, whole_values

_BLOCK_VOXELS = 2**22


def score_objects(spec: Evaluate) -> ObjectScores:
    """A segmentation or a plain mask is first numbered, into a temporary folder."""
    _check_options(spec, against_points := is_points(spec.truth))
    selection = Selection.open(spec.prediction, label=spec.label, **spec.reading)
    selection.check_values(may_touch=True)
    whole, mask = selection.source, None
    truth: Image | Points
    if against_points:
        truth = _points_in(spec, whole)
        if spec.mask is not None:
            mask = open_aligned(spec.mask, whole, "mask", axes=spec.axes, level=spec.level)
            mask = cropped(mask, spec.region)
    else:
        inputs = open_comparison(
            spec.prediction, spec.truth, spec.mask, **spec.reading, as_ids=True
        )
        truth, mask = (inputs := inputs.within(spec.region)).truth, inputs.mask
    read = [whole, mask, truth if isinstance(truth, Image) else None]
    with spec.connect(read) as client, tempfile.TemporaryDirectory() as scratch:
        run, predicted = _Run(client, Path(scratch), spec.progress), cropped(whole, spec.region)
        if selection.segmented or selection.threshold or selection.only is not None:
            options = {"label": spec.label, "region": spec.region, **spec.reading}
            predicted = run.numbered(spec.prediction, "predicted", **options)
        if isinstance(truth, Image):
            return run.against_objects(
                predicted, truth, mask, 0.5 if spec.iou is None else spec.iou
            )
        frames, centres, sizes = run.centres(predicted)
    if mask is not None:
        inside, truth = (
            _in_mask(mask, frames, centres),
            truth[_in_mask(mask, truth.frames, truth.places)],
        )
        frames, centres = frames[inside], centres[inside]
    spacing = np.abs(selection.spacing)
    distance = float(spec.distance or _usual_radius(sizes, spacing))
    pairs = ((truth.places[truth.frames == t], centres[frames == t]) for t in np.unique(frames))
    matched = sum(matched_by_distance(a * spacing, b * spacing, distance) for a, b in pairs)
    return ObjectScores.of(
        matched, len(truth.frames), len(frames), distance=distance, unit=selection.unit
    )


def _points_in(spec: Evaluate, whole: Image) -> Points:
    """Return the true points in the box that is scored, counted from its corner."""
    preview, box = OutputRegion.recorded_in(whole), OutputRegion.of(whole, spec.region).box
    box, shape = (box.shifted(preview.box.start), preview.whole) if preview else (box, None)
    points = read_points(spec.truth, whole, spec.shift, units=spec.trace_units, whole=shape)
    is_inside = ((points.voxels >= box.start) & (points.voxels < box.stop)).all(axis=1)
    return replace(points, places=points.places - box.start)[is_inside & points.is_object]


def _check_options(spec: Evaluate, against_points: bool) -> None:
    if is_trace(spec.truth):
        raise InputError("An SWC trace is scored by its voxels. Leave --objects (objects=) out.")
    others = {"threshold": spec.threshold, "cl_dice": spec.cl_dice or None, "curves": spec.curves}
    for_points = {name: getattr(spec, name) for name in ("distance", "offset", "trace_units")}
    others |= {"iou": spec.iou} if against_points else for_points
    if given := [name for name, value in others.items() if value is not None]:
        kind = "points" if against_points else "labelled objects"
        raise InputError(f"{given[0]} is not for scoring objects against {kind}. Leave it out.")
    if spec.iou is not None and not (_is_number(spec.iou) and 0 <= spec.iou <= 1):
        raise InputError(f"iou is {spec.iou!r}, but must be a number from 0 to 1.")
    if spec.distance is not None and not (_is_number(spec.distance) and spec.distance > 0):
        raise InputError(f"distance is {spec.distance!r}, but must be a number above 0.")


def _is_number(value: object) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool) and math.isfinite(value)


@dataclass(frozen=True)
class _Run:
    client: Client
    scratch: Path
    show: bool

    def numbered(self, item: Any, name: str, **options: Any) -> Image:
        job = LabelObjects(item, self.scratch / name, progress=self.show, **options).prepare()
        return as_image(job.run(self.client).output)

    def against_objects(
        self, predicted: Image, truth: Image, mask: Image | None, iou: float
    ) -> ObjectScores:
        keys, voxels = self._summed(_overlaps, [truth, predicted], mask)
        are_masks = _is_mask(truth, keys[:, 1]), _is_mask(predicted, keys[:, 2])
        if are_masks[0]:
            truth = self.numbered(truth, "true", connectivity=len(truth.spatial_shape))
        if are_masks[1]:
            predicted = self.numbered(predicted, "mask")
        if any(are_masks):
            keys, voxels = self._summed(_overlaps, [truth, predicted], mask)
        sides = []
        for ids in keys.T[1:]:
            sides.append(np.zeros(len(ids), np.int64))
            sides[-1][ids != 0] = _groups(np.column_stack([keys[:, 0], ids])[ids != 0])[1] + 1
        return overlap_scores(sides[0], sides[1], voxels[:, 0], float(iou))

    def centres(self, predicted: Image) -> tuple[np.ndarray, ...]:
        """Return each object's frame, its centroid in voxels, and its size."""
        keys, sums = self._summed(_moments, [predicted], None)
        if _is_mask(predicted, keys[:, 1]):
            keys, sums = self._summed(_moments, [self.numbered(predicted, "mask")], None)
        return keys[:, 0].astype(np.int64), sums[:, 1:] / sums[:, :1], sums[:, 0]

    def _summed(
        self, measure: Callable[..., Any], images: Sequence[Image], mask: Image | None
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return rows of a frame and an id of each image, and the sums of what was measured."""
        grid = Grid(images[0].spatial_shape, grouped_chunks(images, _BLOCK_VOXELS))
        blocks = ((frame, region) for frame in range(images[0].n_frames) for region in grid)
        parts = []
        with progress("Scoring", len(grid) * images[0].n_frames, show=self.show) as advance:
            for _, part in map_unordered(self.client, _block, blocks, measure, images, mask):
                parts.append(part)
                advance(1)
        return _added(*map(np.concatenate, zip(*parts, strict=True)))


def _block(
    block: tuple[int, Region],
    measure: Callable[..., Any],
    images: Sequence[Image],
    mask: Image | None,
) -> tuple[np.ndarray, np.ndarray]:
    """Measure the runs along x in which no image changes, and add them up by their ids."""
    frame, region = block
    lines = []
    for image in images:
        values = image.read(region, frame=frame)[0]
        if values.dtype.kind == "f":
            values = whole_values(values, image, "Number the objects first (sepdask objects).")
        lines.append((values if mask is None else values * read_mask(mask, region, frame)).ravel())
    is_start = np.zeros(region.size, bool)
    is_start[:: region.shape[-1]] = True
    for line in lines:
        is_start[1:] |= line[1:] != line[:-1]
    starts = np.flatnonzero(is_start)
    keys = np.full((len(starts), 1 + len(lines)), frame, np.uint64)
    keys[:, 1:] = np.column_stack([line[starts].astype(np.uint64) for line in lines])
    kept, lengths = keys[:, 1:].any(axis=1), np.diff(starts, append=region.size)
    return _added(keys[kept], measure(starts[kept], lengths[kept, None], region))


def _overlaps(starts: np.ndarray, lengths: np.ndarray, region: Region) -> np.ndarray:
    return lengths


def _moments(starts: np.ndarray, lengths: np.ndarray, region: Region) -> np.ndarray:
    sums = lengths * (np.column_stack(np.unravel_index(starts, region.shape)) + region.start)
    sums[:, -1:] += lengths * (lengths - 1) // 2
    return np.hstack([lengths, sums])


def _groups(keys: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """As np.unique of rows with their inverse, which is many times slower."""
    order = np.lexsort(keys.T)
    is_new = np.ones(len(keys), bool)
    is_new[1:] = (keys[order[1:]] != keys[order[:-1]]).any(axis=1)
    inverse = np.empty(len(keys), np.int64)
    inverse[order] = is_new.cumsum() - 1
    return keys[order[is_new]], inverse


def _added(keys: np.ndarray, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    distinct, inverse = _groups(keys)
    sums = np.zeros((len(distinct), values.shape[1]), np.int64)
    np.add.at(sums, inverse, values)
    return distinct, sums


def _is_mask(image: Image, ids: np.ndarray) -> bool:
    kind = (image.stored.provenance or {}).get("job", {}).get("kind")
    return kind != "objects" and len(np.unique(ids[ids != 0])) == 1


def _in_mask(mask: Image, frames: np.ndarray, places: np.ndarray) -> np.ndarray:
    grid = Grid(mask.spatial_shape, grouped_chunks([mask], _BLOCK_VOXELS))
    cells, voxels = np.divmod(np.floor(places + 0.5).astype(np.int64), grid.cell)
    numbers = frames * len(grid) + np.ravel_multi_index(tuple(cells.T), grid.counts)
    inside = np.zeros(len(frames), bool)
    for number in np.unique(numbers).tolist():
        frame, cell = divmod(number, len(grid))
        inside[numbers == number] = read_mask(mask, grid[cell], frame)[*voxels[numbers == number].T]
    return inside


def _usual_radius(sizes: np.ndarray, spacing: np.ndarray) -> float:
    """That of a ball of the median size, but at least a voxel's diagonal, by which clicks err."""
    volume = np.median(sizes) * spacing.prod() if len(sizes) else 0
    radius = (volume / (np.pi * (len(spacing) + 1) / 3)) ** (1 / len(spacing))
    return float(max(radius, np.linalg.norm(spacing)))
