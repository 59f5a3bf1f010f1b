"""How each kind of classifier is trained, and how its decision threshold is chosen."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np
from threadpoolctl import threadpool_limits

from sepdask.errors import InputError
from sepdask.learn.networks import Network, fit_logistic, fit_perceptron, log_probabilities
from sepdask.learn.samples import Sampler, Samples
from sepdask.models.dense import DenseClassifier
from sepdask.models.features import Features
from sepdask.models.model import Classifier

CLASSIFIERS = ("mlp", "logistic")
_HIDDEN = (32, 16)
_FIRST_SAMPLES, _FINAL_SAMPLES = 100_000, 600_000
_FIRST_STEPS, _FINAL_STEPS = 3_000, 30_000
_EPOCHS = 40


@dataclass(frozen=True)
class Fitted:
    """A classifier, its threshold, and the precision of that on the training labels."""

    classifier: Classifier
    threshold: float
    precision: float


@dataclass(frozen=True)
class Whitening:
    """``(features - mean) @ matrix`` are uncorrelated; separable responses are far from it."""

    mean: np.ndarray
    matrix: np.ndarray

    @classmethod
    def of(cls, features: np.ndarray) -> Whitening:
        mean = features.mean(axis=0, dtype=np.float64)
        variances, axes = np.linalg.eigh((features - mean).T @ (features - mean) / len(features))
        if variances[-1] <= 1e-12 * (mean @ mean) + 1e-30:
            raise InputError(
                "The image looks the same at every labelled voxel, so there is nothing to learn. "
                "Check that the image and the channel are the ones that were labelled."
            )
        # The floor keeps float32 rounding from being amplified into a feature.
        return cls(mean, axes / np.sqrt(np.abs(variances) + 1e-6 * variances[-1]) @ axes.T)

    def __call__(self, features: np.ndarray) -> np.ndarray:
        return (features - self.mean.astype(np.float32)) @ self.matrix.astype(np.float32)


def fit_classifier(kind: str, sampler: Sampler, features: Features, seed: int) -> Fitted:
    """Fit to even samples of each class, then again to samples of what that fit got wrong."""
    rng, n_classes = np.random.default_rng(seed), len(sampler.classes)

    def draw(count: int, judge: Classifier | None) -> Samples:
        return sampler.draw(features, np.full(n_classes, count / n_classes), judge)

    def fit(samples: Samples, start: Network, most_steps: int) -> Network:
        # Rare classes count for more than their share, or they would hardly shape the fit.
        boost = np.sqrt(priors[0] / priors)[samples.targets]
        data = Samples(whitening(samples.features), samples.targets, samples.weights * boost)
        if kind == "logistic":
            return fit_logistic(data, n_classes)
        steps = int(np.clip(_EPOCHS * len(data) // 512, 500, most_steps))
        return fit_perceptron(data, start, steps, rng)

    samples = draw(_FIRST_SAMPLES, None)
    priors = samples.class_totals
    with threadpool_limits(1):  # the products are small, and the result must not follow the cores
        whitening = Whitening.of(samples.features)
        network = fit(
            samples, Network.random((len(features), *_HIDDEN, n_classes - 1), rng), _FIRST_STEPS
        )
        samples = draw(_FINAL_SAMPLES, _as_classifier(network, whitening, sampler.classes))
        network = fit(samples, network, _FINAL_STEPS)
        network.layers()[-1][-1] += 0.5 * np.log(priors[1:] / priors[0])  # undoes the boost
        logs = log_probabilities(network.activations(whitening(samples.features))[-1])
    threshold, precision = best_threshold(replace(samples, features=np.exp(logs.T)))
    return Fitted(_as_classifier(network, whitening, sampler.classes), threshold, precision)


def best_threshold(scored: Samples) -> tuple[float, float]:
    """The threshold with the best F1, and its precision. The features are class probabilities.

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
    return float(candidates[best]), float(hits[best] / max(called[best], 1e-9))


def _as_classifier(
    network: Network, whitening: Whitening, classes: tuple[int, ...]
) -> DenseClassifier:
    """Fold the whitening into the first layer, and put the logits in the classes' own order."""
    layers = [layer.astype(np.float64) for layer in network.layers()]
    first = whitening.matrix @ layers[0][:-1]
    layers[0] = np.vstack([first, layers[0][-1] - whitening.mean @ first])
    if len(classes) > 2:
        layers[-1] = np.pad(layers[-1], [(0, 0), (1, 0)])[:, np.argsort(classes)]
    return DenseClassifier(tuple(a[:-1] for a in layers), tuple(a[-1] for a in layers))
