"""Scores from histograms, which can be made block by block and added up."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass, field

import numpy as np

# Of float32's 23 mantissa bits, 13 are kept: a bin is 0.01% of its distance from 0 or 1.
_DROPPED_BITS = 10
_HALF = int(np.float32(0.5).view(np.int32)) >> _DROPPED_BITS


@dataclass(frozen=True)
class Histogram:
    """How often each integer occurs. ``values`` ascend, and every count is positive."""

    values: np.ndarray = field(default_factory=lambda: np.empty(0, np.int64))
    counts: np.ndarray = field(default_factory=lambda: np.empty(0, np.int64))

    @classmethod
    def of(cls, samples: np.ndarray) -> Histogram:
        if samples.dtype in (np.bool_, np.uint8, np.uint16):
            counts = np.bincount(samples.ravel())
            return cls(np.flatnonzero(counts), counts[counts > 0])
        values, counts = np.unique(samples, return_counts=True)
        return cls(values.astype(np.int64), counts)

    @classmethod
    def merged(cls, parts: Iterable[Histogram]) -> Histogram:
        parts = [cls(), *parts]
        values, places = np.unique(np.concatenate([p.values for p in parts]), return_inverse=True)
        counts = np.zeros(len(values), np.int64)
        np.add.at(counts, places, np.concatenate([p.counts for p in parts]))
        return cls(values, counts)

    @property
    def total(self) -> int:
        return int(self.counts.sum())

    def count(self, value: int) -> int:
        return int(self.counts[self.values == value].sum())


def probability_bins(probabilities: np.ndarray) -> np.ndarray:
    """Integers in the order of the probabilities.

    Bins narrow towards both 0 and 1, where a confident classifier puts nearly every voxel.
    """
    if probabilities.dtype.kind != "f":
        return probabilities
    is_high = probabilities > 0.5
    distance = np.abs(np.where(is_high, 1 - probabilities, probabilities)).astype(np.float32)
    bins = distance.view(np.int32) >> _DROPPED_BITS
    return np.where(is_high, 2 * _HALF + 1 - bins, bins)


def area_under_roc(positives: Histogram, negatives: Histogram) -> float | None:
    """The chance that a positive outscores a negative, ties counting half; None without both."""
    if not positives.total or not negatives.total:
        return None
    cumulative = np.concatenate([[0], np.cumsum(negatives.counts)]) / negatives.total
    below = cumulative[np.searchsorted(negatives.values, positives.values, "left")]
    not_above = cumulative[np.searchsorted(negatives.values, positives.values, "right")]
    return float(np.average((below + not_above) / 2, weights=positives.counts))


@dataclass(frozen=True)
class ClassScores:
    """One class against all the others. A ratio of nothing to nothing counts as 0."""

    auc: float | None
    f1: float
    precision: float
    recall: float
    voxels: int  # of this class, in the truth

    @classmethod
    def from_counts(cls, hits: int, predicted: int, actual: int, auc: float | None) -> ClassScores:
        return cls(
            auc=auc,
            f1=2 * hits / max(predicted + actual, 1),
            precision=hits / max(predicted, 1),
            recall=hits / max(actual, 1),
            voxels=actual,
        )


@dataclass(frozen=True)
class Scores:
    """Plain means over ``classes``, which holds every class but the background, by truth value.

    ``auc`` is None without probabilities, or if the truth has only one class. ``voxels`` is how
    many were compared.
    """

    auc: float | None
    f1: float
    precision: float
    recall: float
    voxels: int
    classes: dict[int, ClassScores]

    @classmethod
    def from_classes(cls, classes: dict[int, ClassScores], voxels: int) -> Scores:
        scores = classes.values()
        aucs = [score.auc for score in scores if score.auc is not None]
        return cls(
            auc=math.fsum(aucs) / len(aucs) if aucs else None,
            f1=math.fsum(score.f1 for score in scores) / len(scores),
            precision=math.fsum(score.precision for score in scores) / len(scores),
            recall=math.fsum(score.recall for score in scores) / len(scores),
            voxels=voxels,
            classes=classes,
        )
