"""Counts of a network's hits at every threshold, and the threshold and score that they give."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

THRESHOLDS = 1 / (1 + np.exp(-np.linspace(-8, 8, 161)))


class Counts(NamedTuple):
    """Voxels by foreground class, and by the number of THRESHOLDS that they reach."""

    hits: np.ndarray  # given their own class
    found: np.ndarray  # by the class that they are given
    labelled: np.ndarray  # by their own class

    @classmethod
    def of(cls, probabilities: np.ndarray, targets: np.ndarray, weights: np.ndarray) -> Counts:
        """From ``probabilities`` (n_logits, n), and a weight for each class of the ``targets``."""
        if len(probabilities) == 1:
            foreground, given = probabilities[0], np.ones(len(targets), np.int8)
        else:
            foreground, given = 1 - probabilities[0], probabilities[1:].argmax(axis=0) + 1
        matters = (foreground >= THRESHOLDS[0]) | (targets > 0)
        given, targets = given[matters].astype(int), targets[matters].astype(int)
        reached = np.searchsorted(THRESHOLDS, foreground[matters], side="right")
        shape = (len(weights), len(THRESHOLDS) + 1)

        def count(classes: np.ndarray) -> np.ndarray:
            totals = np.bincount(classes * shape[1] + reached, weights[targets], np.prod(shape))
            return totals.reshape(shape)[1:]

        return cls(count(given * (given == targets)), count(given), count(targets))

    def best_threshold(self) -> float:
        """The threshold with the best F1 over all the foreground."""
        hits, found = (_reaching(counts).sum(axis=0) for counts in (self.hits, self.found))
        f1 = 2 * hits / np.maximum(found + self.labelled.sum(), 1e-9)
        # Well separated labels leave a wide plateau, whose point nearest to 0.5 is the safest.
        plateau = THRESHOLDS[f1 >= f1.max() * (1 - 1e-3)]
        return float(plateau[np.abs(plateau - 0.5).argmin()])

    def precision_and_recall(self, threshold: float) -> tuple[float, float]:
        """Over all the foreground, at the nearest of THRESHOLDS."""
        at = np.abs(THRESHOLDS - threshold).argmin()
        hits, found = (_reaching(counts)[:, at].sum() for counts in (self.hits, self.found))
        return _share(hits, found), _share(hits, self.labelled.sum())


def _share(part: float, whole: float) -> float:
    return round(float(part / whole), 6) if whole else 0.0


def _reaching(counts: np.ndarray) -> np.ndarray:
    """(classes, thresholds): the voxels that reach each threshold."""
    return counts[:, ::-1].cumsum(axis=1)[:, -2::-1]
