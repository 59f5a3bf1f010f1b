"""Fits a user's scikit-learn classifier, and turns it into arrays where that is possible."""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np
from sklearn.base import clone, is_classifier
from sklearn.ensemble import ExtraTreesClassifier, RandomForestClassifier
from sklearn.linear_model import LogisticRegression
from sklearn.neural_network import MLPClassifier
from sklearn.tree import DecisionTreeClassifier
from sklearn.utils.validation import has_fit_parameter

from sepdask.errors import InputError
from sepdask.learn.sampling.samples import Samples
from sepdask.models.classifiers.dense import MAX_LAYERS, DenseClassifier
from sepdask.models.classifiers.estimator import EstimatorClassifier, probabilities_of
from sepdask.models.classifiers.forest import ForestClassifier, Trees
from sepdask.models.classifiers.projection import Projection
from sepdask.models.model import Classifier

_HOLD_OUT_EVERY = 5


def check_estimator(estimator: Any) -> None:
    if isinstance(estimator, type) or not (
        hasattr(estimator, "__sklearn_tags__") and is_classifier(estimator)
    ):
        raise InputError(
            f"classifier is {estimator!r}, but must be the name of a built-in one, or a "
            "scikit-learn classifier such as RandomForestClassifier()."
        )
    trial = np.random.default_rng(0).standard_normal((40, 64))
    try:
        with warnings.catch_warnings(action="ignore"):
            clone(estimator).fit(trial, np.arange(len(trial)) % 2)
    except ValueError as error:
        # Other failures may come from the trial's own shape, and are left to the real fit.
        if type(error).__name__ == "InvalidParameterError" or "Negative values" in str(error):
            raise InputError(
                f"{estimator!r} cannot be fitted to filter responses: {error}"
            ) from error


def takes_weights(estimator: Any) -> bool:
    return bool(has_fit_parameter(estimator, "sample_weight"))


def fit_estimator(
    estimator: Any, samples: Samples, seed: int
) -> tuple[Any, np.ndarray, np.ndarray]:
    """Return a fitted copy, the held-out samples, and its (n, classes) probabilities there."""
    held = np.zeros(len(samples), bool)
    for target in np.unique(samples.targets):
        held[np.flatnonzero(samples.targets == target)[1::_HOLD_OUT_EVERY]] = True
    fitted = clone(estimator)
    unseeded = [
        k for k, v in fitted.get_params().items() if k.endswith("random_state") and v is None
    ]
    fitted.set_params(**dict.fromkeys(unseeded, seed % 2**32))
    options = {"sample_weight": samples.weights[~held]} if takes_weights(fitted) else {}
    fitted.fit(samples.features[~held], samples.targets[~held], **options)
    held |= not held.any()
    return fitted, held, probabilities_of(fitted, samples.features[held])


def as_classifier(fitted: Any, projection: Projection, columns: Sequence[int]) -> Classifier:
    """Convert a fitted estimator to arrays if its exact type is known, or else wrap it."""
    kind = type(fitted)
    if kind in (DecisionTreeClassifier, RandomForestClassifier, ExtraTreesClassifier):
        trees = [member.tree_ for member in getattr(fitted, "estimators_", [fitted])]
        parts = [Trees.from_sklearn(tree, columns) for tree in trees]
        return ForestClassifier(projection, Trees.joined(parts))
    if kind is LogisticRegression:
        return _dense([fitted.coef_.T], [fitted.intercept_], projection, columns)
    if kind is MLPClassifier and fitted.activation == "relu" and len(fitted.coefs_) <= MAX_LAYERS:
        return _dense(list(fitted.coefs_), list(fitted.intercepts_), projection, columns)
    return EstimatorClassifier(projection, fitted, tuple(columns))


def _dense(
    weights: list[np.ndarray], biases: list[np.ndarray], first: Projection, columns: Sequence[int]
) -> DenseClassifier:
    weights[0], biases[0] = first.weights @ weights[0], first.biases @ weights[0] + biases[0]
    if len(columns) > 1:
        weights[-1], biases[-1] = weights[-1][:, list(columns)], biases[-1][list(columns)]
    return DenseClassifier(tuple(weights), tuple(biases))
