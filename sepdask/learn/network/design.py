"""The default stacks, and the numbers from which their training starts."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from sepdask.filters.banks import SeparableBank
from sepdask.geometry import Shape
from sepdask.kernels.network.stack_program import Stack, StageShape
from sepdask.learn.whitening import Whitening
from sepdask.models.classifiers.deep import bank_taps
from sepdask.models.features import Features

BANK_SIZE = 13
_SCALES = (0.12, 0.055, 0.25)  # Gaussians' standard deviations, as shares of the filters' length
_ORDERS = (0, 2, 1, 3, 4, 5, 6)  # of derivatives, by how much they tell
_WHITENING_FLOOR = 5e-2
_BRANCH_GAIN = 0.3  # so that a new stack is near the identity, however deep


@dataclass(frozen=True)
class Design:
    """A residual stage of three taps and ``width`` channels for each of ``dilations``.

    A step is taken on ``batch`` patches. The wide dilations come first, where the halo that
    later stages need is paid for only once.
    """

    width: int
    dilations: tuple[int, ...]
    patch: Shape
    batch: int
    rate: float
    steps_per_root: float  # of the number of labelled voxels
    most_steps: int

    def shapes(self, taps: Shape, spacing: Sequence[float], n_outputs: int) -> list[StageShape]:
        """Each stage reaches about as far along every axis, and skips those that are too coarse."""
        shapes = [StageShape.undilated(self.width, taps)]
        for dilation in self.dilations:
            steps = [math.floor(dilation * min(spacing) / length + 0.5) for length in spacing]
            lengths = tuple(3 if step else 1 for step in steps)
            shapes.append(StageShape(self.width, lengths, tuple(max(n, 1) for n in steps), True))
        return [*shapes, StageShape.undilated(n_outputs, (1,) * len(taps))]

    def steps(self, n_labelled: float) -> int:
        return int(np.clip(self.steps_per_root * math.sqrt(n_labelled), 300, self.most_steps))


DESIGNS = {
    2: Design(32, (1, 2, 3, 1, 2, 3, 1, 1), (64, 64), 2, 1.2e-2, 8, 16_000),
    3: Design(16, (4, 3, 2, 2, 1, 1), (24, 32, 32), 2, 1.5e-2, 0.5, 1200),
}


def starting_bank(count: int, size: Shape) -> SeparableBank:
    """Up to ``count`` Gaussian derivatives at three scales, the plainest first."""

    def precedence(choice: tuple[int, Shape]) -> tuple[int, ...]:
        scale, orders = choice
        return max(sum(orders), 2), sum(map(bool, orders)), _ORDERS.index(max(orders)), scale

    orders = itertools.product(*(range(min(n, len(_ORDERS))) for n in size))
    choices = sorted(itertools.product(range(len(_SCALES)), orders), key=precedence)[:count]
    return SeparableBank(
        [
            np.array([_derivative(n, _SCALES[scale] * n, own[axis]) for scale, own in choices])
            for axis, n in enumerate(size)
        ]
    )


def _derivative(length: int, sigma: float, order: int) -> np.ndarray:
    """A Gaussian times an orthogonal polynomial, so that it sums to 0 exactly, however short."""
    x = (np.arange(length) - length // 2) / max(sigma, 0.5)
    root = np.exp(-(x**2) / 4)
    basis, triangle = np.linalg.qr(root[:, None] * np.vander(x, order + 1, increasing=True))
    taps = root * basis[:, -1] * np.sign(triangle[-1, -1])
    return taps / np.abs(taps).sum()


def entry_whitening(responses: np.ndarray) -> np.ndarray:
    """Turns weights and biases for whitened ``responses`` into those for the responses."""
    spreads = responses.std(axis=0, dtype=np.float64)
    spreads = np.maximum(spreads, 1e-3 * spreads.max() + 1e-12)
    whitening = Whitening.of(responses / spreads, floor=_WHITENING_FLOOR)
    entry = np.eye(len(spreads) + 1)
    entry[:-1, :-1] = whitening.matrix / spreads[:, None]
    entry[-1, :-1] = -whitening.mean @ whitening.matrix
    return entry.astype(np.float32)


def starting_numbers(
    stack: Stack, features: Features, entry: np.ndarray, rng: np.random.Generator
) -> np.ndarray:
    numbers = stack.zeros()
    for k, shape in enumerate(stack.shapes):
        inputs, mixing = stack.inputs(k), stack.mixing(numbers, k)[:, : shape.width]
        weights = rng.standard_normal((len(inputs), shape.width)) / math.sqrt(len(inputs))
        if k:
            is_last = k == len(stack.shapes) - 1
            mixing[inputs] = weights * (_BRANCH_GAIN if shape.residual or is_last else 1)
            random = (rng.standard_normal((len(inputs), n)) for n in shape.taps)
            factors = [f / np.linalg.norm(f, axis=1, keepdims=True) for f in random]
            factors = [f if f.shape[1] > 1 else np.ones_like(f) for f in factors]
        else:
            mixing[[*inputs, -1]], factors = entry[:, :-1] @ weights, bank_taps(features)
        for view, factor in zip(stack.factors(numbers, k), factors, strict=True):
            view[:, inputs] = factor.T
    return numbers
