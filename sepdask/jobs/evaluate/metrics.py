"""Scores from histograms, which can be made block by block and added up."""

from __future__ import annotations

import math
from bisect import bisect_left
from collections.abc import Iterable
from dataclasses import InitVar, dataclass, field
from typing import Any

import numpy as np

from sepdask.errors import InputError

# Of float64's 52 mantissa bits, 13 are kept: a bin is 0.01% of its distance from 0 or 1.
_DROPPED_BITS = 39
_HALF = int(np.float64(0.5).view(np.int64)) >> _DROPPED_BITS
_CURVE_STEP = 1e-3  # how far a drawn curve may stray from the whole one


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
        if len(values) and values[-1] >= 2**63:
            raise InputError(
                f"A class has the value {values[-1]}, but those that are scored must be below "
                "2**63. Renumber the classes."
            )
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
    """Return an integer bin for each probability, in the same order.

    Bins narrow towards both 0 and 1, where a confident classifier puts nearly every voxel.
    """
    if probabilities.dtype.kind != "f":
        return probabilities
    is_high = probabilities > 0.5
    distance = np.abs(np.where(is_high, 1 - probabilities, probabilities)).astype(np.float64)
    bins = distance.view(np.int64) >> _DROPPED_BITS
    return np.where(is_high, 2 * _HALF + 1 - bins, bins)


def area_under_roc(positives: Histogram, negatives: Histogram) -> float | None:
    """The chance that a positive outscores a negative, ties counting half; None without both."""
    if not positives.total or not negatives.total:
        return None
    cumulative = np.concatenate([[0], np.cumsum(negatives.counts)]) / negatives.total
    below = cumulative[np.searchsorted(negatives.values, positives.values, "left")]
    not_above = cumulative[np.searchsorted(negatives.values, positives.values, "right")]
    return float(np.average((below + not_above) / 2, weights=positives.counts))


def reaches(probabilities: np.ndarray, threshold: float) -> np.ndarray:
    """Where the probability is at least ``threshold``. Integers run from 0 to 255."""
    return (probabilities if probabilities.dtype.kind == "f" else probabilities / 255) >= threshold


def lowest_probability(number: int, dtype: np.dtype) -> float:
    """The threshold that `reaches` exactly the bins from ``number`` up."""
    if dtype.kind != "f":
        return number / 255

    def value(bits: int) -> np.ndarray:  # positive floats are in the order of their bits
        return np.array([bits], f"i{dtype.itemsize}").view(dtype)

    candidates = range(int(np.ones((), dtype).view(f"i{dtype.itemsize}")))
    first = bisect_left(candidates, number, key=lambda bits: probability_bins(value(bits))[0])
    return float(value(first)[0])


@dataclass(frozen=True, eq=False)
class Curve:
    """The points of ROC and precision-recall curves, from the highest threshold down."""

    false_positive_rate: np.ndarray
    recall: np.ndarray
    precision: np.ndarray


def threshold_scores(positives: Histogram, negatives: Histogram, dtype: np.dtype) -> dict[str, Any]:
    """The arguments of ClassScores that come from trying every threshold."""
    if not positives.total or not negatives.total:
        return {}
    bins = np.union1d(positives.values, negatives.values)[::-1]
    hits, false_alarms = _at_least(positives, bins), _at_least(negatives, bins)
    recall, precision = hits / positives.total, hits / (hits + false_alarms)
    f1 = 2 * hits / (hits + false_alarms + positives.total)
    points = np.stack([false_alarms / negatives.total, recall, precision])
    return {
        "auc": area_under_roc(positives, negatives),
        "pr_auc": float(np.sum(np.diff(recall, prepend=0) * precision)),
        "best_threshold": lowest_probability(int(bins[f1.argmax()]), dtype),
        "best_f1": float(f1.max()),
        "traced": Curve(*_thinned(np.column_stack([(0, 0, precision[0]), points]))),
    }


def _at_least(histogram: Histogram, values: np.ndarray) -> np.ndarray:
    below = np.concatenate([[0], np.cumsum(histogram.counts)])
    return histogram.total - below[np.searchsorted(histogram.values, values)]


def _thinned(points: np.ndarray) -> np.ndarray:
    travelled = np.cumsum(np.abs(np.diff(points)).sum(axis=0)) // _CURVE_STEP
    moves = np.flatnonzero(np.diff(travelled, prepend=0))
    return points[:, np.unique(np.r_[0, moves, moves + 1, len(travelled)])]


def contingency(rows: Iterable[Histogram]) -> np.ndarray:
    """The (row, column, count) of each cell that is not empty; a histogram is a row."""
    cells = [Histogram.merged([row]) for row in rows]
    return np.hstack([[np.full_like(c.values, i), c.values, c.counts] for i, c in enumerate(cells)])


def partition_scores(cells: np.ndarray) -> tuple[float, float]:
    """The variation of information in bits, and the Rand index, of a `contingency` table."""
    *sides, counts = cells[:, cells[2] > 0].astype(float)
    total = counts.sum()
    information = disagreements = 0.0
    for side in sides:
        groups = np.unique(side, return_inverse=True)[1]
        sizes = np.bincount(groups, counts)[groups]
        information += math.fsum(counts * np.log2(sizes / counts))
        disagreements += math.fsum(counts * (sizes - counts))
    return float(information / total), float(1 - disagreements / max(total * (total - 1), 1))


@dataclass(frozen=True, kw_only=True)
class ClassScores:
    """The scores of one class against all the others. 0 / 0 counts as 0."""

    auc: float | None = None
    f1: float
    precision: float
    recall: float
    false_positive_rate: float
    pr_auc: float | None = None
    best_threshold: float | None = None
    best_f1: float | None = None
    cl_dice: float | None = None
    voxels: int  # of this class, in the truth
    traced: InitVar[Curve | None] = None  # not a field, so that asdict gives small, plain JSON

    def __post_init__(self, traced: Curve | None) -> None:
        object.__setattr__(self, "curve", traced)

    @classmethod
    def from_counts(
        cls, hits: int, false_alarms: int, size: int, others: int, **more: Any
    ) -> ClassScores:
        return cls(
            f1=2 * hits / max(hits + false_alarms + size, 1),
            precision=hits / max(hits + false_alarms, 1),
            recall=hits / max(size, 1),
            false_positive_rate=false_alarms / max(others, 1),
            voxels=size,
            **more,
        )


@dataclass(frozen=True)
class Scores:
    """Plain means over ``classes``, which holds every class but the background, by truth value.

    ``auc``, ``pr_auc`` and the best threshold and F1 are None without probabilities, or if the
    truth has only one class; ``best_threshold`` also if several classes are scored.
    ``variation_of_information`` (bits) and ``rand_index`` compare the labellings as wholes.
    ``voxels`` is how many were compared.
    """

    auc: float | None
    f1: float
    precision: float
    recall: float
    pr_auc: float | None
    best_threshold: float | None
    best_f1: float | None
    cl_dice: float | None
    variation_of_information: float
    rand_index: float
    voxels: int
    classes: dict[int, ClassScores]

    @classmethod
    def from_classes(cls, classes: dict[int, ClassScores], cells: np.ndarray) -> Scores:
        """Average the classes' scores. ``cells`` is the `contingency` table."""

        def mean(name: str) -> Any:
            known = [v for score in classes.values() if (v := getattr(score, name)) is not None]
            return math.fsum(known) / len(known) if known else None

        averaged = ("auc", "f1", "precision", "recall", "pr_auc", "best_f1", "cl_dice")
        information, rand_index = partition_scores(cells)
        return cls(
            **{name: mean(name) for name in averaged},
            best_threshold=mean("best_threshold") if len(classes) == 1 else None,
            variation_of_information=information,
            rand_index=rand_index,
            voxels=int(cells[2].sum()),
            classes=classes,
        )
