"""Refuses labels of 0 and one other value in which only some of the objects are labelled.

A small classifier ranks voxels by how much they look like the labelled objects. If it is merely
weak, the labelled share falls steadily down the ranking. If objects were left out, the share
stays level and low, or is high only in the part of the image that was labelled.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from scipy.ndimage import maximum_filter
from threadpoolctl import threadpool_limits

from sepdask.errors import InputError
from sepdask.filters.designed import gaussian_bank
from sepdask.geometry import Region
from sepdask.learn.classifiers.networks import Network, fit_perceptron, log_probabilities
from sepdask.learn.sampling.labels import LabelBlock
from sepdask.learn.sampling.readers import FeatureReader
from sepdask.learn.sampling.sampler import Sampler, block_chances
from sepdask.learn.sampling.samples import Samples
from sepdask.models.features import Features

_SIGMAS = (1.0, 2.5)
_MAX_BLOCKS, _SAMPLES, _MIN_OBJECT_SAMPLES = 32, (40_000, 8_000), 50
_HIDDEN, _STEPS = 12, 400
# Of what looks like an object, the labelled share below which labels are partial: if they are
# confined to a part; if the share is level down to the faintest objects; and if to most.
_MAX_SHARE, _MAX_LEVEL_SHARES = 0.5, (0.45, 0.2)
_MIN_LEVELNESS, _MIN_LIFT, _MAX_CONFINED = 0.75, 2.5, 0.6
_EDGE = 2  # voxels around an object, which may look like it however well it is labelled


def refuse_partial_labels(sampler: Sampler, seed: int) -> None:
    """Raise if much that looks just like the labelled objects is labelled 0."""
    samples, inside = _draw_samples(sampler, seed)
    is_object, weights = samples.targets == 1, samples.weights
    if min(is_object[inside].sum(), (~is_object).sum()) < _MIN_OBJECT_SAMPLES:
        return
    scores = _scores(samples, np.ones_like(inside), seed)
    top, most, nearly_all = (
        _precision(samples, scores >= _cut(samples, scores, recall)) for recall in (0.25, 0.7, 0.9)
    )
    least = max(_MIN_LEVELNESS * top, _MIN_LIFT * _precision(samples, np.ones_like(inside)))
    pairs = zip((nearly_all, most), _MAX_LEVEL_SHARES, strict=True)
    share = most if any(lower > least and top < limit for lower, limit in pairs) else None
    is_confined = weights[inside].sum() < _MAX_CONFINED * weights.sum() and most < _MAX_SHARE
    if share is None and is_confined and (~is_object[inside]).sum() >= _MIN_OBJECT_SAMPLES:
        share = _share_inside(samples, inside, _scores(samples, inside, seed))
    if share is not None:
        raise InputError(
            f"Only about {max(share, 0.01):.0%} of what looks like the labelled objects is "
            "labelled, so it is unclear what 0 means. If only a part was labelled, give a mask of "
            "that part (masks=, --mask); or paint some background with another value, and say "
            "zero='unlabelled' (--zero unlabelled). If all the rest is background, say "
            "zero='background' (--zero background)."
        )


def _share_inside(samples: Samples, inside: np.ndarray, scores: np.ndarray) -> float | None:
    """The share of the best-ranked voxels that lie in the labelled part, if it is low."""
    best, found = (scores >= _cut(samples, scores, recall) for recall in (0.2, 0.5))
    if _precision(samples, found & inside) < max(0.7, (1 + _precision(samples, inside)) / 2):
        return None  # the classifier cannot even tell the objects where they are labelled
    shares = [np.average(inside[part], weights=samples.weights[part]) for part in (best, found)]
    return float(shares[1]) if max(shares) < _MAX_SHARE else None


def _cut(samples: Samples, scores: np.ndarray, recall: float) -> float:
    return float(np.quantile(scores[samples.targets == 1], 1 - recall))


def _precision(samples: Samples, found: np.ndarray) -> float:
    return float(np.average(samples.targets[found] == 1, weights=samples.weights[found]))


def _scores(samples: Samples, fitted: np.ndarray, seed: int) -> np.ndarray:
    """Each sample's log odds of being an object, by a classifier of those that are ``fitted``."""
    values, some = samples.features, samples[fitted]
    values = (values - some.features.mean(axis=0)) / (some.features.std(axis=0) + 1e-6)
    weights = some.weights / some.class_totals[some.targets]
    rng = np.random.default_rng(seed)
    with threadpool_limits(1):
        start = Network.random((values.shape[1], _HIDDEN, 1), rng)
        network = fit_perceptron(Samples(values[fitted], some.targets, weights), start, _STEPS, rng)
        logs = log_probabilities(network.activations(values)[-1])
    return logs[1] - logs[0]


@dataclass(frozen=True)
class _Plan:
    block_chances: dict[LabelBlock, float]
    rates: np.ndarray  # at which voxels are drawn, by class
    seed: int


def _draw_samples(sampler: Sampler, seed: int) -> tuple[Samples, np.ndarray]:
    """Samples, and whether each lies in the box around the objects of its slice of its block."""
    bank = gaussian_bank(_SIGMAS, (1, 1))
    features = Features(sampler.normalisation(), (bank,) * len(sampler.reader.channels))
    if sampler.reader.labelling.examples[0].image.spatial_axes == "zyx":
        features = features.one_slice_deep()
    first = np.array(list(sampler.chances.values()))
    then = block_chances(sampler.counts / first[:, None], _MAX_BLOCKS)
    drawn = zip(
        sampler.chances,
        first * then,
        np.random.default_rng(seed).random(len(then)) < then,
        strict=True,
    )
    chances = {place: float(chance) for place, chance, is_drawn in drawn if is_drawn}
    plan = _Plan(chances, np.array(_SAMPLES) / sampler.totals, seed)
    reader = FeatureReader(**vars(sampler.reader), features=features, judge=None)
    parts = sampler.map("Checking the labels", _draw, reader, plan, places=list(chances))
    return Samples.joined([part for part, _ in parts]), np.concatenate([i for _, i in parts])


def _draw(place: LabelBlock, reader: FeatureReader, plan: _Plan) -> tuple[Samples, np.ndarray]:
    targets, block_chance = reader.targets(place), plan.block_chances[place]
    inside = _between(targets == 1, -1) & _between(targets == 1, -2)
    # The labelled part's background is drawn at least as often as its objects are.
    ground, objects = np.minimum(plan.rates / block_chance, 1)
    n_near = max(np.count_nonzero(inside & (targets == 0)), 1)
    near = min(max(ground, objects * np.count_nonzero(targets == 1) / n_near), 1)
    chances = np.array([ground, near, objects, objects, 0, 0], np.float32)[2 * targets + inside]
    rng = np.random.default_rng([plan.seed, place.example, place.frame, place.number])
    is_edge = maximum_filter(targets == 1, 2 * _EDGE + 1) & (targets == 0)
    drawn = (rng.random(targets.shape, np.float32) < chances) & ~is_edge
    box = Region.around(targets >= 0)
    # With no halo, so that no more of the image is read than training reads.
    with reader.around(place, box, (0,) * targets.ndim) as (data, region):
        data = np.nan_to_num(data, posinf=0, neginf=0) if data.dtype.kind == "f" else data
        responses = reader.features.at(data, region, drawn[box.slices])
    weights = 1 / (block_chance * chances[drawn].astype(float))
    return Samples(_invariants(responses), targets[drawn], weights), inside[drawn]


def _between(objects: np.ndarray, across: int) -> np.ndarray:
    """In each slice, the rows or columns from the first to the last that hold an object."""
    hits, along = objects.any(axis=across, keepdims=True), -3 - across
    after = np.flip(np.flip(hits, along).cumsum(along), along)
    return (hits.cumsum(along) > 0) & (after > 0)


def _invariants(responses: np.ndarray) -> np.ndarray:
    """Features that ignore direction, so that a few objects cannot be learned by heart."""
    by_scale = responses.reshape(len(responses), responses.shape[1] // 6, 6)
    value, y, x, yy, yx, xx = np.moveaxis(by_scale, -1, 0)
    return np.hstack([value, np.hypot(y, x), yy + xx, np.hypot(yy - xx, 2 * yx)])
