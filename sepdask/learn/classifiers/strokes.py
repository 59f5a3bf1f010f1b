"""Fits a perceptron to brush strokes: few voxels, which say nothing of how common each class is."""

from __future__ import annotations

import itertools
from dataclasses import replace

import numpy as np

from sepdask.errors import InputError
from sepdask.filters.banks import FilterBank, full_filters
from sepdask.learn.classifiers.networks import Network, fit_perceptron, log_probabilities
from sepdask.learn.sampling.sampler import Sampler
from sepdask.learn.sampling.samples import Samples
from sepdask.learn.whitening import Whitening
from sepdask.models.features import Features

STROKE_SAMPLES = 30_000
_MAX_FLIPPED_SAMPLES, _UNLABELLED_SAMPLES = 500_000, 50_000
# Whitening leaves alone the directions whose variance is below about this over the sample count.
_FLOOR_TIMES_SAMPLES, _FLOORS = 50, (1e-3, 1e-1)
_SAMPLES_PER_STEP, _STEPS = 10, (300, 3000)
_MAX_ACCURACY_LOST = 0.1
_RAREST_SHARE, _SHARE_ROUNDS = 1e-3, 50
_MAX_RECALL_LOST, _SHIFT_STEP = 0.08, 0.05


def fit_to_strokes(
    sampler: Sampler, features: Features, hidden: tuple[int, ...], count: int, seed: int
) -> tuple[Network, Whitening]:
    """Fit a network to strokes, shifted to the image's class priors, and its whitening."""
    turned = _flipped_samples(sampler, features, count)
    return fit_to_flipped(turned, sampler.draw_around(features, _UNLABELLED_SAMPLES), hidden, seed)


def fit_to_flipped(
    turned: list[Samples], around: np.ndarray, hidden: tuple[int, ...], seed: int
) -> tuple[Network, Whitening]:
    """As `fit_to_strokes`, from the samples in each mirror image and the features ``around``."""
    n_classes, rng = len(turned[0].class_totals), np.random.default_rng(seed)
    plain = turned[0]
    whitening = Whitening.of(
        np.concatenate([samples.features for samples in turned]),
        floor=float(np.clip(_FLOOR_TIMES_SAMPLES / len(plain), *_FLOORS)),
    )
    turned = [replace(samples, features=whitening(samples.features)) for samples in turned]
    steps = int(np.clip(len(plain) // _SAMPLES_PER_STEP, *_STEPS))
    start = Network.random((plain.features.shape[1], *hidden, n_classes - 1), rng)
    network, upright = (
        fit_perceptron(samples, start, steps, rng)
        for samples in (Samples.joined(turned), turned[0])
    )
    if _accuracy(upright, turned[0]) > _accuracy(network, turned[0]) + _MAX_ACCURACY_LOST:
        network = upright  # direction is what tells these classes apart
    if len(around):
        shares = class_shares(np.exp(_logs(network, whitening(around))))
        painted = replace(turned[0], features=_logs(network, turned[0].features).T)
        shifts = limit_shifts(np.log(shares), painted)
        network.layers()[-1][-1] += shifts[1:] - shifts[0]
    return network, whitening


def class_shares(likelihoods: np.ndarray) -> np.ndarray:
    """Estimate the class priors by expectation maximisation.

    ``likelihoods`` (classes, n) are a random sample's probabilities if all were equally common.
    """
    shares = np.full(len(likelihoods), 1 / len(likelihoods))
    for _ in range(_SHARE_ROUNDS):
        joint = likelihoods * shares[:, None]
        shares = np.maximum((joint / joint.sum(axis=0)).mean(axis=1), _RAREST_SHARE)
    return shares


def limit_shifts(shifts: np.ndarray, painted: Samples) -> np.ndarray:
    """Limit the logits' ``shifts``, so that no class loses too many painted voxels.

    Shifting by the log shares is right only if strokes are typical of their class. Those at edges
    and in doubtful places are not: they already fix the boundary, and the shift would push it deep
    into the rarer class. The features of ``painted`` are log probabilities.
    """

    def recalls(by: np.ndarray) -> np.ndarray:
        kept = (painted.features + by).argmax(axis=1) == painted.targets
        return np.bincount(painted.targets, painted.weights * kept) / painted.class_totals

    least = recalls(np.full_like(shifts, shifts.max())) - _MAX_RECALL_LOST
    # This ends, because the class with the highest shift loses nothing.
    while (short := recalls(shifts) < least).any():
        shifts = np.minimum(shifts + _SHIFT_STEP * short, shifts.max())
    return shifts


def _flipped_samples(sampler: Sampler, features: Features, count: int) -> list[Samples]:
    """Return the same voxels under each flip, the unflipped first, with classes balanced."""
    n_classes, drawn = len(sampler.classes), min(count, sampler.n_labelled)
    most = max(int(_MAX_FLIPPED_SAMPLES // drawn), 1)
    turns = [_flips(full_filters(bank))[:most] for bank in features.banks]
    n_turns = len(turns[0])
    every = replace(features, banks=tuple(FilterBank(np.concatenate(own)) for own in turns))
    samples = sampler.draw(every, np.full(n_classes, count / n_classes), None)
    if len(np.unique(samples.targets)) < n_classes:
        raise InputError(f"{count} samples left a class without any. Ask for more samples.")
    weights = samples.weights / samples.class_totals[samples.targets]
    values = samples.features.reshape(len(samples), len(features.banks), n_turns, -1)
    return [
        Samples(values[:, :, turn].reshape(len(samples), -1), samples.targets, weights)
        for turn in range(n_turns)
    ]


def _flips(filters: np.ndarray) -> list[np.ndarray]:
    """Return the flips: along axes with a middle tap, and y with x swapped if they match."""
    signs = [(1, -1) if n % 2 and n > 1 else (1,) for n in filters.shape[1:]]
    turns = [filters[:, *(slice(None, None, s) for s in ss)] for ss in itertools.product(*signs)]
    if filters.shape[-2] == filters.shape[-1]:
        turns += [turn.swapaxes(-1, -2) for turn in turns]
    return turns


def _logs(network: Network, features: np.ndarray) -> np.ndarray:
    return log_probabilities(network.activations(features)[-1])


def _accuracy(network: Network, samples: Samples) -> float:
    found = _logs(network, samples.features).argmax(axis=0)
    return float(np.average(found == samples.targets, weights=samples.weights))
