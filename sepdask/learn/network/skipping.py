"""Fits the screen by which a network skips its finest scales where it is sure of background.

The screen imitates the network, so it needs no labels.
"""

from __future__ import annotations

import math
from collections.abc import Iterable

import numpy as np

from sepdask.kernels.classify.pointwise import to_probabilities
from sepdask.learn.network.task import TrainingTask

_MOST_VOXELS, _MIN_PATCHES = 9_000_000, 16
_FAINT = 0.1  # times the threshold: a probability that is still worth keeping
_FAINT_LOST = 0.01  # the share of such cells that may be skipped
_MIN_CELLS = 100  # with objects, and without
_MARGIN = 1.0  # of the logit, below that of any cell that held an object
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
    if min(holds.sum(), (~is_faint).sum()) < _MIN_CELLS:
        return None
    weights = _logistic_regression(features, is_faint)
    scores = features @ weights
    cut = min(scores[holds].min() - _MARGIN, np.quantile(scores[is_faint], _FAINT_LOST))
    weights[-1] -= cut
    return weights if (scores[~is_faint] < cut).mean() >= _MIN_SKIPPED else None


def _cells(
    task: TrainingTask, parameters: np.ndarray, patches: Iterable[np.ndarray]
) -> tuple[np.ndarray, np.ndarray]:
    """For each cell, what the screen reads followed by 1, and its highest chance of an object."""
    network, n_logits, run = task.network, task.loss.n_logits, task.backpropagation(parameters)
    features, highest = [], []
    for patch in patches:
        run.image[...] = patch.reshape(run.image.shape)
        run.forward()
        to_probabilities(chances := run.outputs[:n_logits].copy().reshape(n_logits, -1))
        objects = (chances[0] if n_logits == 1 else 1 - chances[0]).reshape(run.image.shape[1:])
        for step in network.cell(network.screened_scale):
            objects = np.moveaxis(objects.reshape(-1, step, *objects.shape[1:]).max(axis=1), 0, -1)
        inputs = run.inputs_of(network.screened_stage)
        features.append(np.vstack([inputs.reshape(len(inputs), -1), np.ones(objects.size, "f4")]).T)
        highest.append(objects.ravel())
    return np.concatenate(features), np.concatenate(highest)


def _logistic_regression(features: np.ndarray, targets: np.ndarray) -> np.ndarray:
    """By Newton's method, with both classes weighed alike."""
    shares = (0.5 / np.bincount(targets))[targets.astype(int)].astype(np.float32)
    ridge = _RIDGE * np.diag(shares @ np.square(features) + 1e-6)
    weights = np.zeros(features.shape[1], np.float32)
    for _ in range(_NEWTON_STEPS):
        to_probabilities((chances := features @ weights)[None])
        gradient = (shares * (chances - targets)) @ features + ridge @ weights
        curvature = features.T @ (features * (shares * chances * (1 - chances))[:, None])
        weights -= np.linalg.solve(curvature.astype(float) + ridge, gradient)
    return weights
