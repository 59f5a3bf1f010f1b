"""Fits the screen by which a network skips its finest scales where it is sure of background.

The screen imitates the network, so it needs no labels.
"""

from __future__ import annotations

import math
from collections.abc import Iterable
from functools import reduce

import numpy as np

from sepdask.kernels.classify.pointwise import to_probabilities
from sepdask.learn.network.task import TrainingTask

_MOST_VOXELS, _MIN_PATCHES = 9_000_000, 16
_FAINT = 0.1  # times the threshold: a probability that is still worth keeping
_OBJECTS_LOST, _FAINT_LOST = 0.001, 0.01  # the shares of such cells that score below the cut
_MARGIN = 0.5  # of the logit, by which the cut is lower still
_MIN_CELLS = 100  # with objects, and without
_OBJECT_WEIGHT = 0.97  # in the fit, since a miss is worse than needless work
_MIN_SKIPPED = 0.25  # or the tiles would be too ragged to gain
_NEWTON_STEPS, _RIDGE = 12, 1e-5


def fit_screen(
    task: TrainingTask,
    parameters: np.ndarray,
    threshold: float,
    n_steps: int,
    rng: np.random.Generator,
) -> np.ndarray | None:
    """The weights of a `Screen`, or None if none is safe and worth having.

    It takes a small share of the time of ``n_steps`` of training.
    """
    network, patches = task.network, task.patches
    if not network.pooling:
        return None
    count = min(n_steps * task.batch // 2, _MOST_VOXELS // math.prod(patches.shape))
    images = (
        patches.anywhere(rng) if k % 2 else patches.draw(rng, is_final=False)[0]
        for k in range(max(count, _MIN_PATCHES))
    )
    features, highest = _cells(task, parameters, images)
    holds, is_faint = highest >= threshold, highest >= _FAINT * threshold
    is_empty = highest.max(axis=0) < _FAINT * threshold
    if min(*holds.sum(axis=1), is_empty.sum()) < _MIN_CELLS:
        return None
    screen = np.stack(
        [_probe(features, holds[k], is_faint[k], is_empty) for k in range(len(holds))]
    )
    is_skipped = (features[is_empty] @ screen.T < 0).all(axis=1)
    return screen if is_skipped.mean() >= _MIN_SKIPPED else None


def _probe(
    features: np.ndarray, holds: np.ndarray, is_faint: np.ndarray, is_empty: np.ndarray
) -> np.ndarray:
    """Weights that score nearly all the cells of one class above 0."""
    weights = _logistic_regression(features[is_faint | is_empty], is_faint[is_faint | is_empty])
    scores = features @ weights
    cuts = np.quantile(scores[holds], _OBJECTS_LOST), np.quantile(scores[is_faint], _FAINT_LOST)
    weights[-1] -= min(cuts) - _MARGIN
    return weights


def _cells(
    task: TrainingTask, parameters: np.ndarray, patches: Iterable[np.ndarray]
) -> tuple[np.ndarray, np.ndarray]:
    """For each cell, what the screen reads followed by 1. And for each class, the cell's highest
    chance of an object among the voxels that would get that class."""
    network, n_logits, run = task.network, task.loss.n_logits, task.backpropagation(parameters)
    features, highest = [], []
    for patch in patches:
        run.image[...] = patch.reshape(run.image.shape)
        run.forward()
        to_probabilities(chances := run.outputs[:n_logits].copy().reshape(n_logits, -1))
        if n_logits > 1:
            chances = (1 - chances[0]) * (chances[1:] == chances[1:].max(axis=0))
        cells = chances.reshape(-1, *run.image.shape[1:])
        for axis, step in enumerate(network.cell(network.screened_scale), 1):
            along = cells.swapaxes(0, axis)
            cells = reduce(np.maximum, (along[k::step] for k in range(step))).swapaxes(0, axis)
        inputs = run.inputs_of(network.screened_stage)
        inputs = inputs.reshape(len(inputs), -1)
        features.append(np.vstack([inputs, np.ones_like(inputs[0])]).T)
        highest.append(cells.reshape(len(cells), -1))
    return np.concatenate(features), np.hstack(highest)


def _logistic_regression(features: np.ndarray, targets: np.ndarray) -> np.ndarray:
    """By Newton's method."""
    shares = (np.array([1 - _OBJECT_WEIGHT, _OBJECT_WEIGHT]) / np.bincount(targets))[
        targets.astype(int)
    ].astype(np.float32)
    ridge = _RIDGE * np.diag(shares @ np.square(features) + 1e-6)
    weights = np.zeros(features.shape[1], np.float32)
    for _ in range(_NEWTON_STEPS):
        to_probabilities((chances := features @ weights)[None])
        gradient = (shares * (chances - targets)) @ features + ridge @ weights
        curvature = features.T @ (features * (shares * chances * (1 - chances))[:, None])
        weights -= np.linalg.solve(curvature.astype(float) + ridge, gradient)
    return weights
