"""Fits dense classifiers to weighted samples: L1 logistic regression, and a small perceptron."""

from __future__ import annotations

import copy
import itertools
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from distributed import Client
from scipy.optimize import Bounds, minimize

from sepdask.cluster.executor import Partitions
from sepdask.learn.sampling.samples import Samples

_L1_PENALTY = 1e-4
_BATCH = 512
_LEARNING_RATE = 1e-2
_WARM_UP_STEPS = 100
_WEIGHT_DECAY = 2e-2
_STEPS_APART = 500
# The fewest samples that are worth a round trip to a worker.
_LOGISTIC_PARTITION, _PERCEPTRON_PARTITION = 250_000, 500_000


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

    def margin_slopes(self, features: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return each sample's gradient of the margin between its two likeliest classes.

        Also returns the product of those two probabilities.
        """
        *inputs, logits = self.activations(features)
        logs = log_probabilities(logits)
        rivals = np.sort(np.argsort(logs, axis=0)[-2:], axis=0)
        unit = np.eye(len(logs), dtype=logits.dtype)[:, 1:]
        slopes = unit[rivals[1]] - unit[rivals[0]]
        for values, layer in zip(inputs[::-1], self.layers()[::-1], strict=True):
            slopes = (slopes @ layer[:-1].T) * (values is inputs[0] or values > 0)
        return slopes, np.exp(np.take_along_axis(logs, rivals, axis=0).sum(axis=0))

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


def _partition(samples: Samples, each: int, client: Client | None) -> Partitions:
    """Split the samples into partitions of at least ``each``. A single one stays in this process.

    The partitions follow from the samples alone, so the result does not depend on the workers.
    """
    count = 1 if client is None else max(len(samples) // each, 1)
    parts = [samples[np.arange(i, len(samples), count)] for i in range(count)]
    return Partitions.scatter(client if count > 1 else None, parts)


def _loss(samples: Samples, network: Network) -> tuple[float, np.ndarray]:
    return network.loss(samples)


def fit_logistic(
    samples: Samples, n_classes: int, penalty: float = _L1_PENALTY, *, client: Client | None = None
) -> Network:
    """Minimise the mean cross-entropy plus ``penalty`` times the weights' L1 norm."""
    widths = (samples.features.shape[1], n_classes - 1)
    shares = samples.weights / samples.weights.sum()
    data = Samples(samples.features.astype(np.float64), samples.targets, shares)
    partitions = _partition(data, _LOGISTIC_PARTITION, client)
    prices = np.repeat([penalty, 0], [widths[0] * widths[1], widths[1]])

    # A weight is the difference of two non-negative parts, which makes the L1 norm smooth.
    def objective(parts: np.ndarray) -> tuple[float, np.ndarray]:
        plus, minus = np.split(parts, 2)
        loss, gradient = partitions.sum(_loss, network=Network(widths, plus - minus))
        return loss + prices @ (plus + minus), np.append(prices + gradient, prices - gradient)

    options = {"maxiter": 300, "ftol": 1e-10, "gtol": 1e-7}
    start = np.zeros(2 * len(prices))
    best = minimize(
        objective, start, jac=True, method="L-BFGS-B", bounds=Bounds(0), options=options
    )
    return Network(widths, np.subtract(*np.split(best.x, 2)))


def fit_perceptron(
    samples: Samples,
    start: Network,
    steps: int,
    rng: np.random.Generator,
    *,
    client: Client | None = None,
) -> Network:
    """Adam with weight decay, and a rate that rises and then falls linearly to zero.

    Each partition takes ``steps`` on its own samples, and now and then all take their mean.
    """
    shares = (samples.weights / samples.weights.mean() / _BATCH).astype(np.float32)
    partitions = _partition(replace(samples, weights=shares), _PERCEPTRON_PARTITION, client)
    state = np.stack([start.parameters, *np.zeros((2, len(start.parameters)), np.float32)])
    for first in range(1, steps + 1, _STEPS_APART):
        these = range(first, min(first + _STEPS_APART, steps + 1))
        runs = [
            _LocalSteps(start.widths, state, these, steps, r) for r in rng.spawn(len(partitions))
        ]
        state = np.mean(partitions.map(_descend, runs), axis=0)
    return Network(start.widths, state[0])


@dataclass(frozen=True)
class _LocalSteps:
    """A round of ``steps`` out of ``total``. ``state`` is the parameters and Adam's moments."""

    widths: tuple[int, ...]
    state: np.ndarray
    steps: range
    total: int
    rng: np.random.Generator


def _descend(samples: Samples, run: _LocalSteps) -> np.ndarray:
    parameters, mean, square = state = run.state.copy()
    network, rng = Network(run.widths, parameters), copy.deepcopy(run.rng)  # a task may be rerun
    for step in run.steps:
        _, gradient = network.loss(samples[rng.integers(len(samples), size=_BATCH)])
        mean += 0.1 * (gradient + 1e-20 - mean)  # a dead unit's averages would turn denormal
        square += 0.01 * (gradient**2 + 1e-20 - square)
        rate = _LEARNING_RATE * min(step / _WARM_UP_STEPS, 1) * (1 - step / run.total)
        direction = mean / (np.sqrt(square / (1 - 0.99**step)) + 1e-8)
        parameters -= rate * (direction + _WEIGHT_DECAY * parameters)
    return state
