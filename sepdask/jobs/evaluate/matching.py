"""Scores of objects, from the voxels that each pair shares or from their distances."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.sparse import csr_array
from scipy.sparse.csgraph import maximum_bipartite_matching
from scipy.spatial import KDTree

_IOUS = (0.0, 0.25, 0.5, 0.75, 0.9)


@dataclass(frozen=True, kw_only=True)
class ObjectScores:
    """Of as many pairs of a true and a predicted object as can be ``matched``, one to one.

    A pair must overlap and reach ``iou``; or against points, lie within ``distance``, in ``unit``.
    ``count_error`` is the predicted objects less the true ones. ``seg`` is the true objects' mean
    IoU with the one that covers most of each, or 0 if none does. ``splits`` are true objects that
    hold most of each of several predicted ones, and ``merges`` the reverse. Against points, those
    three and ``f1_by_iou`` are None. 0 / 0 counts as 0.
    """

    f1: float
    precision: float
    recall: float
    matched: int
    true_objects: int
    predicted_objects: int
    count_error: int
    iou: float | None = None
    f1_by_iou: dict[float, float] | None = None
    seg: float | None = None
    splits: int | None = None
    merges: int | None = None
    distance: float | None = None
    unit: str | None = None

    @classmethod
    def of(cls, matched: int, true: int, predicted: int, **more: Any) -> ObjectScores:
        return cls(
            f1=2 * matched / max(true + predicted, 1),
            precision=matched / max(predicted, 1),
            recall=matched / max(true, 1),
            matched=matched,
            true_objects=true,
            predicted_objects=predicted,
            count_error=predicted - true,
            **more,
        )

    def lines(self) -> list[str]:
        rule = f"IoU {self.iou:g}" if self.iou else "any overlap"
        if self.distance is not None:
            rule = f"a distance of {self.distance:.3g} ({self.unit})"
        share = f" ({self.count_error / self.true_objects:+.1%})" if self.true_objects else ""
        lines = [
            f"Objects at {rule}: F1 {self.f1:.4f}  precision {self.precision:.4f}  "
            f"recall {self.recall:.4f}",
            f"{self.predicted_objects:,} predicted, {self.true_objects:,} true, {self.matched:,} "
            f"matched; count error {self.count_error:+,}{share}",
        ]
        if self.f1_by_iou:
            scores = (f"{iou or 'any overlap'}: {f1:.4f}" for iou, f1 in self.f1_by_iou.items())
            lines += [f"SEG {self.seg:.4f}  splits {self.splits:,}  merges {self.merges:,}"]
            lines += [f"F1 by IoU  {'  '.join(scores)}"]
        return lines


def overlap_scores(
    true: np.ndarray, predicted: np.ndarray, voxels: np.ndarray, iou: float
) -> ObjectScores:
    """From the ``voxels`` of each pair of objects, which count from 1 with no gap. 0 is none."""
    true_sizes, sizes = (np.bincount(side, voxels, 1) for side in (true, predicted))
    counts, is_pair = (len(true_sizes) - 1, len(sizes) - 1), (true > 0) & (predicted > 0)
    true, predicted, voxels = true[is_pair], predicted[is_pair], voxels[is_pair]
    ious = voxels / (true_sizes[true] + sizes[predicted] - voxels)
    matched = {
        least: _matched(true[ious >= least], predicted[ious >= least])
        for least in sorted({*_IOUS, iou})
    }
    covers, lies_in = 2 * voxels > true_sizes[true], 2 * voxels > sizes[predicted]
    return ObjectScores.of(
        matched[iou],
        *counts,
        iou=iou,
        f1_by_iou={least: 2 * n / max(sum(counts), 1) for least, n in matched.items()},
        seg=float(ious[covers].sum() / max(counts[0], 1)),
        splits=int(np.sum(np.bincount(true[lies_in]) > 1)),
        merges=int(np.sum(np.bincount(predicted[covers]) > 1)),
    )


def matched_by_distance(points: np.ndarray, centres: np.ndarray, distance: float) -> int:
    near = KDTree(points).sparse_distance_matrix(KDTree(centres), distance, output_type="ndarray")
    return _matched(near["i"], near["j"])


def _matched(rows: np.ndarray, columns: np.ndarray) -> int:
    if not len(rows):
        return 0
    places = rows.astype(np.int32), columns.astype(np.int32)
    return int(np.sum(maximum_bipartite_matching(csr_array((np.ones(len(rows)), places))) >= 0))
