"""Measure labelled objects, and tune their splitting on the training images."""

from __future__ import annotations

import math
from dataclasses import replace

import numpy as np

from sepdask.geometry import Region
from sepdask.kernels.morphology.basins import Watershed
from sepdask.kernels.morphology.components import Pieces
from sepdask.kernels.morphology.distances import relative_spacing
from sepdask.learn.network.separation import numbered
from sepdask.learn.sampling.labels import LabelBlock
from sepdask.learn.sampling.readers import BlockReader
from sepdask.learn.sampling.sampler import Sampler
from sepdask.models.instances import Instances
from sepdask.models.model import Model

_DEPTHS = (4, 8, 14, 22, 32, 46, 64, 90)
_PEAKS = np.arange(0, 208, 8)
_SMALL = 0.02  # the share of labelled objects that may be slips of the brush
_MIN_REACH, _MAX_REACH = 4, {2: 512, 3: 64}
_MAX_SCORED_VOXELS = 2**24
_TOLERANCE = 0.004  # of F1, within which settings are about as good


def fit_instances(sampler: Sampler, model: Model) -> Instances:
    """Return the objects' sizes, and if the model has a separation, how to split by it."""
    places = list(sampler.chances)
    found = sampler.map("Measuring the objects", _measure, sampler.reader)
    sizes, lengths, is_cut = np.concatenate(found).T
    sizes = sizes[is_cut == is_cut.min()]
    ndim = len(model.axes)
    spacing = relative_spacing(
        model.voxel_size and np.multiply(model.voxel_size, model.downsampling or 1).tolist(), ndim
    )[-ndim:]
    radius = np.clip(np.quantile(lengths, 0.999) / 2, _MIN_REACH, _MAX_REACH[ndim])
    reach = tuple(math.ceil(radius / side) for side in spacing)
    instances = Instances(int(np.quantile(sizes, _SMALL) // 2), int(np.median(sizes)), reach)
    if not model.has_separation:
        return instances
    # Blocks that hold objects come first, so that some are scored.
    order = np.random.default_rng(0).permutation(len(places))
    order = np.roll(order, -np.argmax([len(found[i]) > 0 for i in order]))
    before = np.cumsum([0, *sampler.counts.sum(axis=1)[order[:-1]]])
    places = [places[i] for i in order[before < _MAX_SCORED_VOXELS]]
    model = replace(model, instances=instances)
    counts = sampler.map("Tuning the splitting", _count, sampler.reader, model, places=places)
    matched, total = np.tensordot([1 / sampler.chances[p] for p in places], counts, 1)
    f1 = 2 * matched / np.maximum(total, 1)
    # The middle of the good settings is the safest for other images.
    weights = np.exp((f1 - f1.max()) / _TOLERANCE)
    depth = np.exp(np.average(np.log(_DEPTHS), weights=weights.sum(axis=1)))
    peak = np.average(_PEAKS, weights=weights.sum(axis=0))
    best = round(float(f1.max()), 3)
    return replace(instances, depth=round(depth), min_peak=round(peak), f1=best)


def _labels(place: LabelBlock, reader: BlockReader) -> tuple[Region, np.ndarray, np.ndarray]:
    """Return the box around a block's labels, their ids as (z, y, x), and where they count."""
    block = reader.labelling.region(place)
    ids, labelled = reader.labelling.read_region(place.example, place.frame, block, as_ids=True)
    box = Region.around(labelled)
    shape = (1, *box.shape)[-3:]
    return box, ids[box.slices].reshape(shape), labelled[box.slices].reshape(shape)


def _measure(place: LabelBlock, reader: BlockReader) -> np.ndarray:
    """Return each object's voxels, its length in shortest sides, and whether it is at an edge."""
    box, ids, _ = _labels(place, reader)
    voxels, starts, stops, _ = Pieces(ids, 3).geometry()
    image = reader.labelling.examples[place.example].image
    lengths = (stops - starts) * relative_spacing(image.voxel_size, len(box.shape))
    is_cut = ((starts == 0) | (stops == ids.shape)) & np.greater(ids.shape, 1)
    return np.column_stack([voxels, lengths.max(axis=1), is_cut.any(axis=1)])


def _count(place: LabelBlock, reader: BlockReader, model: Model) -> np.ndarray:
    """Return, by depth and least peak, the matches, and the labelled and found objects together.

    Two objects match if each overlaps the other more than any else, which also suits tiny ones.
    """
    box, ids, labelled = _labels(place, reader)
    instances, truth = model.instances, numbered(ids)
    assert instances is not None
    if len(box.shape) > len(model.axes):
        model = model.one_slice_deep()
    heights = np.zeros(box.shape, np.uint8)
    with reader.around(place, box, model.halo) as (data, inner):
        origin = box.shifted(reader.labelling.region(place).start).relative_to(inner).start
        _, classes = model.classify(
            np.nan_to_num(data), inner, probabilities="none", origin=origin, separation=heights
        )
    mask = (classes != model.background).reshape(truth.shape)
    counts = np.zeros((2, len(_DEPTHS), len(_PEAKS)))
    for row, depth in enumerate(_DEPTHS):
        watershed = Watershed(depth, 0, instances.reach_in_3d, 3)
        found, _, peaks = watershed.basins(heights, mask, Region.whole(truth.shape))
        inside, known = found[mask], labelled[mask]
        sizes = np.bincount(inside, minlength=len(peaks) + 1)[1:]
        is_judged = np.bincount(inside[known], minlength=len(peaks) + 1)[1:] > 0
        kept = (peaks >= _PEAKS[:, None]) & (sizes >= instances.min_size) & is_judged
        counts[0, row] = kept[:, _mutual_best(inside, truth[mask]) - 1].sum(axis=1)
        counts[1, row] = kept.sum(axis=1) + int(truth.max())
    return counts


def _mutual_best(found: np.ndarray, truth: np.ndarray) -> np.ndarray:
    """Return the numbers in ``found`` whose best partner in ``truth`` has no better one."""
    pairs = found[truth != 0].astype(np.int64) << 32 | truth[truth != 0]
    pairs, overlaps = np.unique(pairs, return_counts=True)
    ours, theirs = np.divmod(pairs[np.argsort(-overlaps, kind="stable")], 2**32)
    our_best, their_best = (np.unique(side, return_index=True)[1] for side in (ours, theirs))
    return ours[np.intersect1d(our_best, their_best)]
