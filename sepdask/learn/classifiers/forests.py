"""Fit a forest of extremely randomised trees, one tree in each task."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from distributed import Client

from sepdask.cluster.executor import map_unordered
from sepdask.cluster.progress import progress
from sepdask.learn.classifiers.networks import Network
from sepdask.learn.sampling.samples import Samples
from sepdask.models.classifiers.forest import Trees

N_TREES = 100
_NORMALS, _SAMPLES_FOR_NORMALS = 32, 20_000
_SAMPLES_IN_A_LEAF, _MAX_LEAVES = 4, 30_000


def split_directions(network: Network, features: np.ndarray) -> np.ndarray:
    """Return the (features, directions) projections on which the trees split.

    They are a fitted perceptron's first layer, and typical normals of its decision boundary.
    A split along the local normal does the work of many along single responses.
    """
    from sklearn.cluster import KMeans

    slopes, doubt = network.margin_slopes(features[:: -(-len(features) // _SAMPLES_FOR_NORMALS)])
    units = slopes / (np.linalg.norm(slopes, axis=1, keepdims=True) + 1e-12)
    normals, which = np.unique(units.round(2), axis=0, return_inverse=True)
    if len(normals) > _NORMALS:
        clusters = KMeans(_NORMALS, n_init=1, random_state=0)
        weights = np.bincount(which, doubt + 1e-4)
        normals = clusters.fit(normals, sample_weight=weights).cluster_centers_
    return np.hstack([normals.T, network.layers()[0][:-1]])


def fit_forest(
    client: Client, samples: Samples, columns: Sequence[int], seed: int, *, show: bool
) -> tuple[Trees, np.ndarray]:
    """Return the trees, and the samples' out-of-bag probabilities as (n, classes).

    The trees output the classes in ``columns``.
    """
    n_classes = int(samples.targets.max()) + 1
    votes = np.zeros((len(samples), n_classes), np.int64)  # whole numbers add up in any order
    trees = {}
    with progress("Growing trees", N_TREES, show=show) as advance:
        grown = map_unordered(client, _grow, range(N_TREES), samples, tuple(columns), seed)
        for number, (tree, unseen, shares) in grown:
            trees[number] = tree
            votes[unseen] += shares
            advance(1)
    always_seen = ~votes.any(axis=1)
    votes[always_seen, samples.targets[always_seen]] = 1
    forest = Trees.joined([trees[number] for number in range(N_TREES)])
    return forest, votes / votes.sum(axis=1, keepdims=True)


def _grow(
    number: int, samples: Samples, columns: tuple[int, ...], seed: int
) -> tuple[Trees, np.ndarray, np.ndarray]:
    from sklearn.tree import ExtraTreeClassifier

    rng = np.random.default_rng([seed, number])
    repeats = np.bincount(rng.integers(len(samples), size=len(samples)), minlength=len(samples))
    estimator: Any = ExtraTreeClassifier(
        criterion="entropy",
        max_features=0.25,
        min_samples_leaf=max(
            min(_SAMPLES_IN_A_LEAF, len(samples) // 1000), len(samples) // _MAX_LEAVES, 1
        ),
        random_state=int(rng.integers(2**32)),
    )
    estimator.fit(samples.features, samples.targets, sample_weight=repeats * samples.weights)
    shares = np.rint(estimator.predict_proba(samples.features)[repeats == 0] * 65535)
    return Trees.from_sklearn(estimator.tree_, columns), repeats == 0, shares.astype(np.uint16)
