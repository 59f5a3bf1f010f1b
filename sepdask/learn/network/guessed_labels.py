"""Fills in around a handful of strokes, which a network would only learn by heart."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from scipy.ndimage import label

from sepdask.filters.designed import gaussian_bank
from sepdask.geometry import Region
from sepdask.learn.classifiers.fitting import fit_classifier
from sepdask.learn.network.pool import UNLABELLED, Pool
from sepdask.learn.sampling.sampler import Sampler
from sepdask.models.features import Features

_ENOUGH_STROKES, _ENOUGH_VOXELS = 10, 600  # of each class; either will do
_SIGMAS = (1, 2, 4)  # in shortest sides of a voxel


def has_few_strokes(pool: Pool) -> bool:
    """Whether some class has too few strokes, and those too small, to train a network on."""

    def count(index: int) -> int:
        return sum(label(c.targets == index, np.ones((3,) * c.targets.ndim))[1] for c in pool.crops)

    rare = np.flatnonzero(pool.counts.sum(axis=0) < _ENOUGH_VOXELS)
    return any(count(index) < _ENOUGH_STROKES for index in rare.tolist())


def with_guesses(
    pool: Pool, sampler: Sampler, spacing: Sequence[float], rng: np.random.Generator
) -> Pool:
    """Give each unpainted voxel the class that a perceptron on Gaussian filters finds."""
    bank = gaussian_bank(_SIGMAS, tuple(np.divide(spacing, min(spacing)).tolist()))
    features = Features(sampler.normalisation(), (bank,) * len(sampler.reader.channels))
    if len(spacing) < len(pool.extent):
        features = features.one_slice_deep()
    fitted = fit_classifier("mlp", sampler, features, None, int(rng.integers(2**31)))
    indices, crops = np.argsort(sampler.classes), []
    for crop in pool.crops:
        box = Region.whole(crop.data.shape[1:])
        targets = np.empty(box.shape, np.int8)
        for tile, scores in fitted.classifier.sweep(features, crop.data, box, None):
            is_binary = len(scores) == 1
            targets[tile.slices] = scores[0] >= 0.5 if is_binary else indices[scores.argmax(axis=0)]
        np.copyto(targets[crop.box.slices], crop.targets, where=crop.targets != UNLABELLED)
        crops.append(crop._replace(box=box, targets=targets))
    return pool.relabelled(crops, rng)
