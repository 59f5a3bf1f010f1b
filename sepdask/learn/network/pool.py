"""The labelled parts of the images, which every worker holds while a network is trained."""

from __future__ import annotations

import hashlib
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from sepdask.geometry import Grid, Region, Shape
from sepdask.learn.network.separation import separation_target
from sepdask.learn.sampling.labels import LabelBlock
from sepdask.learn.sampling.readers import BlockReader
from sepdask.learn.sampling.sampler import Sampler, block_chances
from sepdask.models.features import refuse_if_reached

POOL_BYTES = 240 * 2**20
UNLABELLED = -1

_ANCHORS = 20_000  # of each class, in the whole pool
_HELD_SHARE = 0.1
_MAX_HELD = 0.3  # of any one class
_MAX_SCORED_VOXELS = 2**24


class Crop(NamedTuple):
    """A labelled ``box`` of ``data`` (C, *spatial), which stands for ``weight`` such crops.

    ``targets`` cover the box. Each is the index of a class, UNLABELLED, or `held_out` of an index.
    So does the ``separation``, if the labels are instances.
    """

    data: np.ndarray
    box: Region
    targets: np.ndarray
    example: int
    weight: float = 1.0
    separation: np.ndarray | None = None


class Anchors(NamedTuple):
    """A sample of labelled voxels, around which patches are drawn, with a row for each."""

    crops: np.ndarray
    positions: np.ndarray  # in the crop's data
    classes: np.ndarray
    weights: np.ndarray  # how many labelled voxels each stands for
    values: np.ndarray  # (n, C)


@dataclass(frozen=True)
class Pool:
    """``counts`` (crops, classes) are of labelled voxels. ``object_size`` is the objects' mean
    chord in voxels, along y and x. ``scored`` are the crops on which the network is scored."""

    crops: list[Crop]
    counts: np.ndarray
    anchors: Anchors
    object_size: float
    scored: list[int]
    holds_out: bool = False
    is_guessed: bool = False  # so that a score on its labels would say nothing

    @property
    def extent(self) -> Shape:
        """The longest that any crop is along each axis."""
        return tuple(np.max([crop.data.shape[1:] for crop in self.crops], axis=0).tolist())

    def with_held_out_cells(self, largest: Shape, rng: np.random.Generator) -> Pool:
        """Mark a share of the scored crops' cells as held out, unless the labels are too few."""
        halves = np.max([crop.box.shape for crop in self.crops], axis=0) // 2
        cell, n_classes = tuple(np.clip(halves, 1, largest).tolist()), self.counts.shape[1]
        cells = [(i, box) for i in self.scored for box in Grid(self.crops[i].box.shape, cell)]
        counts = np.array(
            [_counts(self.crops[i].targets[box.slices], n_classes) for i, box in cells]
        )
        # Cells are drawn apart for each rarest class that they hold, so that none is left out.
        totals = self.counts.sum(axis=0)
        strata = np.where(counts.any(axis=1), np.where(counts, totals, np.inf).argmin(axis=1), -1)
        members = (np.flatnonzero(strata == k) for k in range(n_classes))
        held = np.concatenate([rng.permutation(m)[: round(_HELD_SHARE * len(m))] for m in members])
        shares = counts[held].sum(axis=0) / totals
        if shares.min() == 0 or shares.max() > _MAX_HELD:
            return self
        crops = [crop._replace(targets=crop.targets.copy()) for crop in self.crops]
        for index, box in (cells[i] for i in held):
            targets = crops[index].targets[box.slices]
            targets[...] = held_out(targets)
        return replace(self, crops=crops, holds_out=True)

    def relabelled(self, crops: list[Crop], rng: np.random.Generator) -> Pool:
        """The pool of these crops, whose further labels are guesses."""
        counts = np.array([_counts(crop.targets, self.counts.shape[1]) for crop in crops])
        anchors = _anchors(crops, counts, rng)
        return replace(self, crops=crops, counts=counts, anchors=anchors, is_guessed=True)

    def digest(self) -> str:
        digest = hashlib.sha256()
        for crop in self.crops:
            digest.update(f"{crop.box} {crop.data.shape}".encode())
            digest.update(crop.data.astype(np.float32, order="C").data)
            digest.update(crop.targets.tobytes())
            digest.update(b"" if crop.separation is None else crop.separation.tobytes())
        return digest.hexdigest()[:16]


def held_out(targets: np.ndarray) -> np.ndarray:
    """Mark classes as held out, or unmark them. UNLABELLED stays as it is."""
    return -2 - targets


def gather_pool(sampler: Sampler, margin: Shape, rng: np.random.Generator) -> Pool:
    """Read the sampler's blocks with a ``margin``, or as many of them as fill about POOL_BYTES."""
    surveys = sampler.map("Surveying the labels", _survey, sampler.reader, margin)
    sizes, counts, edges = (np.array(column) for column in zip(*surveys, strict=True))
    most = len(sizes) * POOL_BYTES / sizes.sum()
    while sizes @ (chances := block_chances(counts, most)) > POOL_BYTES and most > 1:
        most *= 0.9  # the blocks with the most labels are the likeliest, and the largest
    chosen = np.flatnonzero(rng.random(len(chances)) < chances)
    places = [list(sampler.chances)[index] for index in chosen]
    read = sampler.map("Reading the labelled parts", _read, sampler.reader, margin, places=places)
    crops = [
        crop._replace(weight=1 / (sampler.chances[place] * chance))
        for crop, place, chance in zip(read, places, chances[chosen], strict=True)
    ]
    # The crops that hold the most of each class are always scored, so that no class is missed.
    order = np.array(
        [*dict.fromkeys([*counts[chosen].argmax(axis=0), *rng.permutation(len(crops))])]
    )
    before = np.cumsum([0, *(crops[index].box.size for index in order[:-1])])
    scored = order[(before < _MAX_SCORED_VOXELS) | (np.arange(len(order)) < counts.shape[1])]
    size = 4 * counts[:, 1:].sum() / max(edges.sum(), 1)
    anchors = _anchors(crops, counts[chosen], rng)
    return Pool(crops, counts[chosen], anchors, float(size), sorted(scored.tolist()))


def _anchors(crops: list[Crop], counts: np.ndarray, rng: np.random.Generator) -> Anchors:
    weighted = counts * np.array([crop.weight for crop in crops])[:, None]
    quotas = np.minimum(np.ceil(_ANCHORS * weighted / weighted.sum(axis=0)), counts).astype(int)
    parts = []
    for index, kind in np.argwhere(quotas):
        crop, n = crops[index], quotas[index, kind]
        drawn = rng.choice(np.flatnonzero(crop.targets == kind), n, replace=False)
        positions = np.transpose(np.unravel_index(drawn, crop.box.shape)) + crop.box.start
        values, weight = crop.data[:, *positions.T].T.astype(float), weighted[index, kind] / n
        parts.append((np.full(n, index), positions, np.full(n, kind), np.full(n, weight), values))
    return Anchors(*map(np.concatenate, zip(*parts, strict=True)))


def _survey(place: LabelBlock, reader: BlockReader, margin: Shape) -> tuple[int, np.ndarray, int]:
    """The bytes of a block's crop, its voxels of each class, and their edges along y and x."""
    targets = reader.targets(place)
    box, image = Region.around(targets >= 0), reader.labelling.examples[place.example].image
    outer = box.shifted(reader.labelling.region(place).start).grown(margin, image.spatial_shape)
    n_bytes = outer.size * len(reader.channels) * min(image.dtype.itemsize, 4) + box.size
    n_bytes += box.size * (reader.labelling.zero == "instances")
    objects = np.maximum(targets := targets[box.slices], 0)
    edges = sum(np.count_nonzero(np.diff(objects, axis=axis)) for axis in (-2, -1))
    return n_bytes, _counts(targets, len(reader.classes)), int(edges)


def _read(place: LabelBlock, reader: BlockReader, margin: Shape) -> Crop:
    targets = reader.targets(place)
    box = Region.around(targets >= 0)
    targets = targets[box.slices].copy()
    with reader.around(place, box, margin) as (data, inner):
        if data.dtype.kind == "f" and not np.isfinite(data).all():
            size = tuple(2 * reach + 1 for reach in margin)
            refuse_if_reached(data, inner.padded(margin), size, targets >= 0)
    if data.dtype.itemsize > 4 or data.dtype.kind == "f":
        with np.errstate(over="ignore"):  # what is not finite here lies far from any label
            data = np.nan_to_num(data.astype(np.float32))
    separation, labelling = None, reader.labelling
    if labelling.zero == "instances":
        box = box.shifted(labelling.region(place).start)
        separation = separation_target(labelling, place.example, place.frame, box)
    return Crop(np.ascontiguousarray(data), inner, targets, place.example, separation=separation)


def _counts(targets: np.ndarray, n_classes: int) -> np.ndarray:
    return np.bincount(targets[targets >= 0], minlength=n_classes)
