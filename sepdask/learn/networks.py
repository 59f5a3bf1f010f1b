"""Fits dense classifiers to weighted samples: L1 logistic regression, and a small perceptron."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy.optimize import Bounds, minimize

from sepdask.learn.samples import Samples

_L1_PENALTY = 1e-4
_BATCH = 512
_LEARNING_RATE = 1e-2
_WARM_UP_STEPS = 100
_WEIGHT_DECAY = 2e-2


@dataclass(frozen=True)
class Network:
    """Layers of these ``widths``, with a ReLU between them, in one flat vector of parameters.

    It gives a logit for each class but the first, whose logit is 0.
    """

    widths: tuple[int, ...]
    parameters: np.ndarray

    @classmethod
    def random(cls, widths: Sequence[int], rng: np.random.Generator) -> Network:
        parts = [
            np.append(rng.standard_normal(n_in * n_out) / np.sqrt(n_in), np.zeros(n_out))
            for n_in, n_out in itertools.pairwise(widths)
        ]
        return cls(tuple(widths), np.concatenate(parts, dtype=np.float32))

    def layers(self, flat: np.ndarray | None = None) -> list[np.ndarray]:
        """Views (n_in + 1, n_out) of the parameters or a gradient; the last row is the biases."""
        rest, layers = self.parameters if flat is None else flat, []
        for n_in, n_out in itertools.pairwise(self.widths):
            layers.append(rest[: (n_in + 1) * n_out].reshape(n_in + 1, n_out))
            rest = rest[(n_in + 1) * n_out :]
        return layers

    def activations(self, features: np.ndarray) -> list[np.ndarray]:
        """The input of each layer, and then the logits."""
        values, layers = [features], self.layers()
        for layer in layers:
            out = values[-1] @ layer[:-1] + layer[-1]
            values.append(out if layer is layers[-1] else np.maximum(out, 0, out=out))
        return values

    def loss(self, samples: Samples) -> tuple[float, np.ndarray]:
        """The weighted sum of the cross-entropy, and its gradient."""
        *inputs, logits = self.activations(samples.features)
        logs = log_probabilities(logits)
        truth = samples.targets == np.arange(len(logs))[:, None]
        delta = ((np.exp(np.maximum(logs[1:], -30)) - truth[1:]) * samples.weights).T
        gradient = np.empty_like(self.parameters)
        steps = list(zip(inputs, self.layers(), self.layers(gradient), strict=True))
        for values, layer, slope in reversed(steps):
            slope[:-1], slope[-1] = values.T @ delta, delta.sum(axis=0)
            if values is not inputs[0]:
                delta = (delta @ layer[:-1].T) * (values > 0)
        return -float((logs * truth).sum(axis=0) @ samples.weights), gradient


def log_probabilities(logits: np.ndarray) -> np.ndarray:
    """(classes, n) from the logits (n, classes - 1)."""
    scores = np.concatenate([np.zeros((1, len(logits)), logits.dtype), logits.T])
    scores -= scores.max(axis=0)
    return scores - np.log(np.exp(np.maximum(scores, -30)).sum(axis=0))


def fit_logistic(samples: Samples, n_classes: int, penalty: float = _L1_PENALTY) -> Network:
    """Minimise the mean cross-entropy plus ``penalty`` times the weights' L1 norm."""
    widths = (samples.features.shape[1], n_classes - 1)
    shares = samples.weights / samples.weights.sum()
    data = Samples(samples.features.astype(np.float64), samples.targets, shares)
    prices = np.repeat([penalty, 0], [widths[0] * widths[1], widths[1]])

    # A weight is the difference of two non-negative parts, which makes the L1 norm smooth.
    def objective(parts: np.ndarray) -> tuple[float, np.ndarray]:
        plus, minus = np.split(parts, 2)
        loss, gradient = Network(widths, plus - minus).loss(data)
        return loss + prices @ (plus + minus), np.append(prices + gradient, prices - gradient)

    options = {"maxiter": 300, "ftol": 1e-10, "gtol": 1e-7}
    start = np.zeros(2 * len(prices))
    best = minimize(
        objective, start, jac=True, method="L-BFGS-B", bounds=Bounds(0), options=options
    )
    return Network(widths, np.subtract(*np.split(best.x, 2)))


def fit_perceptron(
    samples: Samples, start: Network, steps: int, rng: np.random.Generator
) -> Network:
    """Adam with weight decay, and a rate that rises and then falls linearly to zero."""
    network = Network(start.widths, start.parameters.copy())
    parameters = network.parameters
    shares = (samples.weights / samples.weights.mean() / _BATCH).astype(np.float32)
    mean, square = np.zeros((2, len(parameters)), np.float32)
    for step in range(1, steps + 1):
        rows = rng.integers(len(samples), size=_BATCH)
        batch = Samples(samples.features.take(rows, axis=0), samples.targets[rows], shares[rows])
        _, gradient = network.loss(batch)
        mean += 0.1 * (gradient + 1e-20 - mean)  # a dead unit's averages would turn denormal
        square += 0.01 * (gradient**2 + 1e-20 - square)
        rate = _LEARNING_RATE * min(step / _WARM_UP_STEPS, 1) * (1 - step / steps)
        direction = mean / (np.sqrt(square / (1 - 0.99**step)) + 1e-8)
        parameters -= rate * (direction + _WEIGHT_DECAY * parameters)
    return network
