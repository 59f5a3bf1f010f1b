"""The labelled parts of the images, which every worker holds while a stack is trained."""

from __future__ import annotations

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from sepdask.geometry import Grid, Region, Shape
from sepdask.learn.sampling.labels import LabelBlock
from sepdask.learn.sampling.readers import BlockReader, bounding_box
from sepdask.learn.sampling.sampler import Sampler, block_chances
from sepdask.models.features import refuse_if_reached

POOL_BYTES = 240 * 2**20
_HELD_SHARE, _MAX_HELD_VOXELS = 0.1, 2**20
_MAX_LOST = 0.3  # of a class, to the held-out cells


class Crop(NamedTuple):
    """``targets`` index the classes or are -1, for ``box`` of ``data`` (C, *spatial).

    ``data`` reaches a halo beyond the box, or to the image's edge.
    """

    data: np.ndarray
    box: Region
    targets: np.ndarray


class Cell(NamedTuple):
    """``region`` of a crop's targets, which stands for ``weight`` such cells."""

    crop: int
    region: Region
    counts: np.ndarray  # of each class
    contrast: float
    weight: float


class Check(NamedTuple):
    """A cell on which the stack is scored, with its targets."""

    cell: Cell
    targets: np.ndarray


@dataclass(frozen=True)
class Pool:
    """``cells`` are trained on. So are the ``checks``, if too few labels can be spared."""

    crops: list[Crop]
    cells: list[Cell]
    checks: list[Check]
    holds_out: bool

    @property
    def class_counts(self) -> np.ndarray:
        return np.sum([cell.counts for cell in self.cells], axis=0)

    def digest(self) -> str:
        digest = hashlib.sha256()
        for crop in self.crops:
            digest.update(f"{crop.box} {crop.data.shape}".encode())
            digest.update(crop.data.astype(np.float32, order="C").data)
            digest.update(crop.targets.tobytes())
        return digest.hexdigest()[:16]


def gather_pool(sampler: Sampler, halo: Shape, cell: Shape, rng: np.random.Generator) -> Pool:
    """Of all the sampler's blocks, or of as many as fill about POOL_BYTES."""
    surveys = sampler.map("Surveying the labels for patches", _survey, sampler.reader, halo)
    sizes, counts = (np.array(column) for column in zip(*surveys, strict=True))
    most = len(sizes) * POOL_BYTES / sizes.sum()
    while sizes @ (chances := block_chances(counts, most)) > POOL_BYTES and most > 1:
        most *= 0.9  # the blocks with the most labels are the likeliest, and the largest
    every = zip(sampler.chances.items(), chances, rng.random(len(chances)), strict=True)
    weights = {place: 1 / (first * then) for (place, first), then, draw in every if draw < then}
    found = sampler.map(
        "Reading the labelled parts", _read, sampler.reader, halo, cell, places=list(weights)
    )
    cells = [
        one._replace(crop=index, weight=weight)
        for index, ((_, own), weight) in enumerate(zip(found, weights.values(), strict=True))
        for one in own
    ]
    return _with_checks(Pool([crop for crop, _ in found], cells, [], holds_out=False), rng)


def _with_checks(pool: Pool, rng: np.random.Generator) -> Pool:
    totals = pool.class_counts
    held = _stratified(pool.cells, totals, _HELD_SHARE, rng)
    shares = sum((cell.counts for cell in held.values()), np.zeros(len(totals))) / totals
    holds_out = bool(shares.min() > 0 and shares.max() <= _MAX_LOST)
    if not holds_out:
        held = _stratified(pool.cells, totals, 1, rng)
    checks = [Check(c, pool.crops[c.crop].targets[c.region.slices].copy()) for c in held.values()]
    if not holds_out:
        return replace(pool, checks=checks)
    crops = [crop._replace(targets=crop.targets.copy()) for crop in pool.crops]
    for cell in held.values():
        crops[cell.crop].targets[cell.region.slices] = -1
    return Pool(crops, [c for i, c in enumerate(pool.cells) if i not in held], checks, holds_out)


def _stratified(
    cells: Sequence[Cell], totals: np.ndarray, share: float, rng: np.random.Generator
) -> dict[int, Cell]:
    """A ``share`` of the cells, by index, drawn apart for each rarest class that a cell holds."""
    present = np.array([cell.counts for cell in cells]) > 0
    strata = np.where(present, totals, np.inf).argmin(axis=1)
    most = _MAX_HELD_VOXELS // max(cell.region.size for cell in cells) // len(totals)
    chosen = {}
    for members in (np.flatnonzero(strata == k) for k in np.unique(strata)):
        count = min(round(share * len(members)), max(most, 4))
        for index in rng.choice(members, count, replace=False).tolist():
            weight = cells[index].weight * len(members) / count
            chosen[index] = cells[index]._replace(weight=weight)
    return chosen


def _survey(place: LabelBlock, reader: BlockReader, halo: Shape) -> tuple[int, np.ndarray]:
    """The bytes of a block's crop, and its voxels of each class."""
    targets = reader.targets(place)
    box, image = bounding_box(targets >= 0), reader.labelling.examples[place.example].image
    outer = box.shifted(reader.labelling.region(place).start).grown(halo, image.spatial_shape)
    voxel_bytes = len(reader.channels) * min(image.dtype.itemsize, 4)
    return outer.size * voxel_bytes + box.size, _class_counts(targets, len(reader.classes))


def _read(
    place: LabelBlock, reader: BlockReader, halo: Shape, cell: Shape
) -> tuple[Crop, list[Cell]]:
    targets = reader.targets(place)
    box = bounding_box(targets >= 0)
    targets = targets[box.slices].copy()
    with reader.around(place, box, halo) as (data, inner):
        if data.dtype.kind == "f" and not np.isfinite(data).all():
            size = tuple(2 * reach + 1 for reach in halo)
            refuse_if_reached(data, inner.padded(halo), size, targets >= 0)
    if data.dtype.itemsize > 4:
        with np.errstate(over="ignore"):
            data = data.astype(np.float32)
    cells = []
    for region in Grid(targets.shape, cell):
        if (labelled := targets[region.slices] >= 0).any():
            values = data[:, *region.shifted(inner.start).slices][:, labelled]
            contrast = float(np.nan_to_num(values.std(axis=1, dtype=np.float64).sum(), posinf=0))
            counts = _class_counts(targets[region.slices], len(reader.classes))
            cells.append(Cell(0, region, counts, contrast, 1.0))
    return Crop(np.ascontiguousarray(data), inner, targets), cells


def _class_counts(targets: np.ndarray, n_classes: int) -> np.ndarray:
    return np.bincount(targets.ravel() + 1, minlength=n_classes + 1)[1:]
