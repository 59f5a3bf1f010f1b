"""How each kind of classifier is trained, and how its decision threshold is chosen."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from threadpoolctl import threadpool_limits

from sepdask.errors import InputError, one_of
from sepdask.learn.classifiers.forests import fit_forest, split_directions
from sepdask.learn.classifiers.networks import (
    Network,
    fit_logistic,
    fit_perceptron,
    log_probabilities,
)
from sepdask.learn.classifiers.strokes import STROKE_SAMPLES, fit_to_strokes
from sepdask.learn.sampling.sampler import Sampler
from sepdask.learn.sampling.samples import Samples
from sepdask.learn.whitening import Whitening
from sepdask.models.classifiers.dense import DenseClassifier
from sepdask.models.classifiers.forest import ForestClassifier
from sepdask.models.features import Features
from sepdask.models.held_out_score import HeldOutScore
from sepdask.models.model import Classifier

CLASSIFIERS = ("multiscale", "deep", "mlp", "logistic", "forest")
HIDDEN = (32, 16)
_FIRST_SAMPLES, _DENSE_SAMPLES = 100_000, 600_000
_FIRST_STEPS, _PROJECTION_STEPS, _FINAL_STEPS = 3_000, 8_000, 30_000
_RARE = 30  # times fewer voxels than the commonest class
_EPOCHS = 40


@dataclass(frozen=True)
class Fitted:
    """A classifier, its threshold, and its score on held-out labels if it has one."""

    classifier: Classifier
    threshold: float
    held_out: HeldOutScore | None = None


def check_classifier(kind: Any) -> None:
    if isinstance(kind, str):
        one_of("classifier", kind, CLASSIFIERS)
    else:
        from sepdask.learn.classifiers.estimators import check_estimator

        check_estimator(kind)


def fit_classifier(
    kind: Any, sampler: Sampler, features: Features, n_samples: int | None, seed: int
) -> Fitted:
    """Fit a classifier to the features of sampled voxels, and choose its threshold.

    ``kind`` is "mlp", "logistic", "forest", or a scikit-learn classifier.
    """
    is_mlp = isinstance(kind, str) and kind == "mlp"
    if is_mlp and sampler.has_strokes():
        return _fitted_to_strokes(sampler, features, n_samples or STROKE_SAMPLES, seed)
    is_dense = isinstance(kind, str) and kind != "forest"
    n_samples = n_samples or (_DENSE_SAMPLES if is_dense else _FIRST_SAMPLES)
    with threadpool_limits(1):  # the products are small, and the result must not follow the cores
        fitter = _Fitter(sampler, features, min(n_samples, _FIRST_SAMPLES), seed, damped=is_mlp)
        if is_dense:
            classifier, scored = fitter.dense(kind, n_samples)
        elif isinstance(kind, str):
            classifier, scored = fitter.forest(n_samples)
        else:
            classifier, scored = fitter.estimator(kind, n_samples)
    return Fitted(classifier, best_threshold(scored))


def _fitted_to_strokes(sampler: Sampler, features: Features, count: int, seed: int) -> Fitted:
    """Fit a perceptron to strokes, with the threshold 0.5.

    A fitted threshold would suit the painter's habits, not the image.
    """
    with threadpool_limits(1):
        network, whitening = fit_to_strokes(sampler, features, HIDDEN, count, seed)
    return Fitted(as_dense(network, whitening, sampler.classes), 0.5)


class _Fitter:
    """Fits each kind. A method returns the classifier, and samples of its probabilities."""

    def __init__(
        self, sampler: Sampler, features: Features, n_first: int, seed: int, *, damped: bool
    ) -> None:
        self._sampler, self._features, self._seed = sampler, features, seed
        self._rng, self._n_classes = np.random.default_rng(seed), len(sampler.classes)
        self._n_first, self._first = n_first, self._draw(n_first, None, "first")
        self._priors = self._first.class_totals
        self._whitening = Whitening.of(self._first.features, damped=damped)
        self._columns = [1] if self._n_classes == 2 else np.argsort(sampler.classes).tolist()

    def dense(self, kind: str, count: int) -> tuple[Classifier, Samples]:
        """Fit to even samples of each class, then again to samples of what that fit got wrong."""
        network = self._fit_network(kind, self._first, None, _FIRST_STEPS)
        samples = self._draw(count, network)
        network = self._fit_network(kind, samples, network, _FINAL_STEPS)
        network.layers()[-1][-1] += 0.5 * np.log(self._priors[1:] / self._priors[0])  # unboosted
        logs = log_probabilities(network.activations(self._whitening(samples.features))[-1])
        return self._as_dense(network), replace(samples, features=np.exp(logs.T))

    def forest(self, count: int) -> tuple[Classifier, Samples]:
        network = self._fit_network("mlp", self._first, None, _PROJECTION_STEPS)
        samples = self._draw_for_rare_classes(count, network)
        directions = split_directions(network, self._whitening(samples.features))
        projection = self._whitening.onto(directions)
        data, sampler = self._boosted(samples, projection), self._sampler
        trees, scores = fit_forest(
            sampler.client, data, self._columns, self._seed, show=sampler.show
        )
        return ForestClassifier(projection, trees), replace(samples, features=scores)

    def estimator(self, estimator: Any, count: int) -> tuple[Classifier, Samples]:
        from sepdask.learn.classifiers.estimators import as_classifier, fit_estimator, takes_weights

        network = None
        if self._has_rare_class and takes_weights(estimator):
            network = self._fit_network("mlp", self._first, None, _FIRST_STEPS)
        samples = self._draw_for_rare_classes(count, network)
        projection = self._whitening.onto(np.eye(len(self._features)))
        fitted, held, scores = fit_estimator(
            estimator, self._boosted(samples, projection), self._seed
        )
        classifier = as_classifier(fitted, projection, self._columns)
        return classifier, replace(samples[held], features=scores)

    @property
    def _has_rare_class(self) -> bool:
        return bool(self._priors.max() > _RARE * self._priors.min())

    def _draw_for_rare_classes(self, count: int, judge: Network | None) -> Samples:
        """Draw samples, favouring the errors of ``judge`` if some class is rare.

        Uniform samples of a vast background would hardly ever fall beside a rare class.
        """
        if self._has_rare_class and judge is not None:
            return self._draw(count, judge)
        return self._first if count == self._n_first else self._draw(count, None)

    def _draw(self, count: int, judge: Network | None, which: str = "second") -> Samples:
        quotas = np.full(self._n_classes, count / self._n_classes)
        label = f"Computing features of a {which} sample"
        samples = self._sampler.draw(
            self._features, quotas, None if judge is None else self._as_dense(judge), label
        )
        if len(np.unique(samples.targets)) < self._n_classes:
            raise InputError(f"{count} samples left a class without any. Ask for more samples.")
        return samples

    def _boosted(self, samples: Samples, project: Callable[[np.ndarray], np.ndarray]) -> Samples:
        """Project the samples, and raise the weights of rare classes so that they shape the fit."""
        weights = samples.weights * np.sqrt(self._priors[0] / self._priors)[samples.targets]
        return Samples(project(samples.features), samples.targets, weights / weights.mean())

    def _fit_network(
        self, kind: str, samples: Samples, start: Network | None, most_steps: int
    ) -> Network:
        data, client = self._boosted(samples, self._whitening), self._sampler.client
        if kind == "logistic":
            return fit_logistic(data, self._n_classes, client=client)
        widths = (len(self._features), *HIDDEN, self._n_classes - 1)
        steps = int(np.clip(_EPOCHS * len(data) // 512, 500, most_steps))
        start = start or Network.random(widths, self._rng)
        return fit_perceptron(data, start, steps, self._rng, client=client)

    def _as_dense(self, network: Network) -> DenseClassifier:
        return as_dense(network, self._whitening, self._sampler.classes)


def best_threshold(scored: Samples) -> float:
    """The threshold with the best F1. The features are class probabilities.

    A foreground voxel is a hit if it passes the threshold and gets its own class.
    """
    foreground = 1 - scored.features[:, 0]
    correct = scored.features[:, 1:].argmax(axis=1) + 1 == scored.targets
    candidates = 1 / (1 + np.exp(-np.linspace(-12, 12, 481)))
    passed = np.searchsorted(candidates, foreground, side="right")

    def reaching_each(weights: np.ndarray) -> np.ndarray:
        return np.bincount(passed, weights, len(candidates) + 1)[::-1].cumsum()[::-1][1:]

    hits, called = reaching_each(scored.weights * correct), reaching_each(scored.weights)
    f1 = 2 * hits / (called + scored.class_totals[1:].sum())
    # Well separated labels leave a wide plateau, of which the point nearest to 0.5 is the safest.
    plateau = np.flatnonzero(f1 >= f1.max() * (1 - 2e-4))
    best = plateau[np.abs(candidates[plateau] - 0.5).argmin()]
    return float(candidates[best])


def as_dense(network: Network, whitening: Whitening, classes: tuple[int, ...]) -> DenseClassifier:
    """Fold the whitening into the first layer, and put the logits in the classes' own order."""
    layers = [layer.astype(np.float64) for layer in network.layers()]
    first = whitening.matrix @ layers[0][:-1]
    layers[0] = np.vstack([first, layers[0][-1] - whitening.mean @ first])
    if len(classes) > 2:
        layers[-1] = np.pad(layers[-1], [(0, 0), (1, 0)])[:, np.argsort(classes)]
    return DenseClassifier(tuple(a[:-1] for a in layers), tuple(a[-1] for a in layers))
