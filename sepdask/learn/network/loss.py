"""The gradient of the loss: cross-entropy, plus a soft Dice loss where labels are dense."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from sepdask.kernels.classify.pointwise import to_probabilities

_DICE_MOMENTUM = 0.98
_SEPARATION_WEIGHT = 4
_NEGLIGIBLE = 1e-6  # smaller errors would turn denormal on their way back


@dataclass(frozen=True)
class Loss:
    """Classes are in the order of the targets, with the background first.

    The Dice loss makes thin and rare objects count. Its sums are running means over the patches,
    since one patch may hold no object at all.
    """

    class_weights: np.ndarray
    dice_weight: float

    @property
    def n_logits(self) -> int:
        return len(self.class_weights) if len(self.class_weights) > 2 else 1

    def new_state(self) -> np.ndarray:
        """For each foreground class: its overlap, its total size, and the labelled voxels."""
        return np.zeros((3, len(self.class_weights) - 1), np.float32)

    def gradient(
        self, logits: np.ndarray, targets: np.ndarray, state: np.ndarray
    ) -> tuple[np.ndarray, float]:
        """The gradient for ``logits`` (n_logits, n), and the targets' total weight.

        It overwrites ``logits`` with probabilities, and updates ``state``.
        """
        to_probabilities(probabilities := logits)
        classes = np.arange(len(logits), dtype=np.int8) + (len(logits) == 1)
        truth = (targets == classes[:, None]).astype(np.float32)
        weights = (targets >= 0).astype(np.float32)
        errors = probabilities - truth
        if self.dice_weight:
            errors += self._dice_gradient(probabilities, truth, weights, state)
        if (self.class_weights != 1).any():
            weights *= self.class_weights[targets]
        errors *= weights
        errors *= np.abs(errors) > _NEGLIGIBLE
        return errors, float(weights.sum())

    def _dice_gradient(
        self, probabilities: np.ndarray, truth: np.ndarray, labelled: np.ndarray, state: np.ndarray
    ) -> np.ndarray:
        count = state.shape[1]
        found, truth = probabilities[-count:], truth[-count:]
        now = np.vecdot(found, truth), found @ labelled + truth @ labelled, [labelled.sum()] * count
        state += (1 - _DICE_MOMENTUM if state.any() else 1) * (np.array(now) - state)
        overlap, size, voxels = state[:, :, None]
        slopes = (overlap / (size + 1) - truth) * found
        slopes *= 2 * self.dice_weight / count * voxels / (size + 1)
        gradient = probabilities * -slopes.sum(axis=0)
        gradient[-count:] += slopes
        return gradient


def separation_gradient(logits: np.ndarray, wanted: np.ndarray, targets: np.ndarray) -> np.ndarray:
    """The gradient of the cross-entropy between ``logits`` (1, n) and ``wanted``, from 0 to 255."""
    to_probabilities(errors := logits)
    errors -= wanted * np.float32(1 / 255)
    errors *= ((targets >= 0) & (np.abs(errors) > _NEGLIGIBLE)) * np.float32(_SEPARATION_WEIGHT)
    return errors
