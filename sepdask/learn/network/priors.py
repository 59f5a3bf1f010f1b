"""Shifts a network that was trained on strokes to the classes' shares of the image."""

from __future__ import annotations

from dataclasses import replace

import numpy as np
from scipy.special import log_softmax

from sepdask.learn.classifiers.strokes import class_shares, limit_shifts
from sepdask.learn.network.task import TrainingTask
from sepdask.learn.sampling.samples import Samples

_PATCHES, _PATCHES_OF_A_CLASS, _VOXELS_OF_A_PATCH = 40, 10, 500
_MAX_LOGIT = 30


def prior_shifts(
    task: TrainingTask, parameters: np.ndarray, rng: np.random.Generator
) -> np.ndarray:
    """What to add to each logit, as training weighed all classes alike."""
    patches, n_logits = replace(task.patches, augmentation=None), task.loss.n_logits
    run = task.backpropagation(parameters)

    def logs(image: np.ndarray, voxels: np.ndarray) -> np.ndarray:
        run.image[...] = image.reshape(run.image.shape)
        run.forward()
        logits = run.outputs[:n_logits].reshape(n_logits, -1)[:, voxels]
        logits = np.vstack([np.zeros((int(n_logits == 1), len(voxels))), logits])
        return log_softmax(logits, axis=0).clip(-_MAX_LOGIT)

    anywhere, painted, classes = [], [], []
    for _ in range(max(_PATCHES, _PATCHES_OF_A_CLASS * n_logits)):
        image = patches.anywhere(rng)
        anywhere.append(logs(image, rng.integers(image[0].size, size=_VOXELS_OF_A_PATCH)))
        image, targets, *_ = patches.draw(rng, is_final=True)
        painted.append(logs(image, voxels := np.flatnonzero(targets >= 0)))
        classes.append(targets.ravel()[voxels])
    shifts, targets = np.log(class_shares(np.exp(np.hstack(anywhere)))), np.concatenate(classes)
    if len(np.unique(targets)) < len(shifts):  # so a shift might silence a class
        return np.zeros(n_logits)
    shifts = limit_shifts(shifts, Samples(np.hstack(painted).T, targets, np.ones(len(targets))))
    return (shifts - shifts[0])[-n_logits:]
