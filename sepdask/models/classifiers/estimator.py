"""Any fitted scikit-learn classifier. It can be applied, but not saved."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from sepdask.errors import InputError
from sepdask.filters.archive import Archive
from sepdask.geometry import Region
from sepdask.models.classifiers.projection import Projection
from sepdask.models.features import Features


@dataclass(frozen=True, eq=False)
class EstimatorClassifier:
    """``estimator`` knows the classes 0, 1, ..., and ``columns`` are those that are output."""

    projection: Projection
    estimator: Any
    columns: tuple[int, ...]

    @property
    def name(self) -> str:
        return type(self.estimator).__name__

    @property
    def n_inputs(self) -> int:
        return len(self.projection.weights)

    @property
    def n_outputs(self) -> int:
        return len(self.columns)

    def sweep(
        self, features: Features, data: np.ndarray, region: Region, keep: np.ndarray | None
    ) -> Iterator[tuple[Region, np.ndarray]]:
        return self.projection.sweep(features, data, region, keep, self._predict)

    def to_archive(self) -> Archive:
        raise InputError(
            f"This {self.name} cannot be saved: a model file holds only arrays, because loading "
            "a pickle can run any code. Use the model in this process, or train with a classifier "
            "that can be saved: a built-in one, or scikit-learn's LogisticRegression, "
            "MLPClassifier with ReLU, DecisionTreeClassifier, RandomForestClassifier or "
            "ExtraTreesClassifier."
        )

    def stand_in(self) -> Archive:
        """An archive that identifies this classifier for a fingerprint, but cannot be loaded."""
        import joblib

        arrays = {"weights": self.projection.weights, "biases": self.projection.biases}
        return Archive("estimator", {"hash": joblib.hash((self.estimator, self.columns))}, arrays)

    def _predict(self, projected: np.ndarray) -> np.ndarray:
        scores = probabilities_of(self.estimator, projected.T)
        return np.ascontiguousarray(scores.T[list(self.columns)], np.float32)


def probabilities_of(estimator: Any, rows: np.ndarray) -> np.ndarray:
    """Class probabilities (n, classes). Without predict_proba, margins go through a softmax."""
    from scipy.special import softmax

    n_classes = len(estimator.classes_)
    if hasattr(estimator, "predict_proba"):
        scores = estimator.predict_proba(rows)
    elif hasattr(estimator, "decision_function"):
        margins = estimator.decision_function(rows)
        scores = softmax(np.outer(margins, [0, 1]) if margins.ndim == 1 else margins, axis=1)
    else:
        scores = np.eye(n_classes)[estimator.predict(rows).astype(int)]
    if scores.shape != (len(rows), n_classes) or not np.isfinite(scores).all():
        raise InputError(
            f"{type(estimator).__name__} does not give one finite score for each class. "
            "Change its settings, or use another classifier."
        )
    return scores.clip(0, 1)
