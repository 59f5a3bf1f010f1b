"""The parameters from which training starts."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Sequence

import numpy as np
from scipy.ndimage import correlate1d

from sepdask.filters.banks import SeparableBank
from sepdask.geometry import Shape
from sepdask.kernels.network.architecture import Architecture
from sepdask.learn.whitening import Whitening

_SIGMAS = (0.24, 0.1, 0.16)  # of the Gaussians, as shares of the filters' length
_ORDERS = (0, 2, 1, 3, 4, 5, 6)  # of derivatives, the most useful first
_WHITENING_FLOOR = 5e-2
_BRANCH_GAIN = 0.3  # so that a new network is near the identity, however deep


def starting_bank(count: int, size: Shape) -> SeparableBank:
    """``count`` Gaussian derivatives of up to three widths, the lowest orders first."""

    def precedence(choice: tuple[int, Shape]) -> tuple[int, ...]:
        width, orders = choice
        rank = max(sum(orders), 2) + (width == 2)
        return rank, sum(map(bool, orders)), width * any(orders), _ORDERS.index(max(orders))

    orders = itertools.product(*(range(min(n, len(_ORDERS))) for n in size))
    choices = sorted(itertools.product(range(len(_SIGMAS)), orders), key=precedence)[:count]
    return SeparableBank(
        [
            np.array([_derivative(n, _SIGMAS[width] * n, own[axis]) for width, own in choices])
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


def bank_whitening(taps: Sequence[np.ndarray], images: Iterable[np.ndarray]) -> np.ndarray:
    """The matrix that turns a mixing of the bank's whitened responses into one of its responses.

    ``taps`` are (filters, length) for each axis, and ``images`` are small samples (C, *spatial).
    """
    stacked = np.stack(list(images), axis=1)
    responses = np.repeat(stacked, len(taps[0]) // len(stacked), axis=0)
    for axis, factor in enumerate(taps, 1):
        for response, own in zip(responses, factor, strict=True):
            response[...] = correlate1d(response, own, axis, mode="nearest")
    responses = responses.reshape(len(responses), -1).T
    spreads = responses.std(axis=0, dtype=np.float64)
    spreads = np.maximum(spreads, 1e-3 * spreads.max() + 1e-12)
    whitening = Whitening.of(responses / spreads, floor=_WHITENING_FLOOR)
    matrix = np.eye(len(spreads) + 1)
    matrix[:-1, :-1] = whitening.matrix / spreads[:, None]
    matrix[-1, :-1] = -whitening.mean @ whitening.matrix
    return matrix.astype(np.float32)


def random_parameters(
    network: Architecture,
    taps: Sequence[np.ndarray],
    whitening: np.ndarray,
    rng: np.random.Generator,
) -> np.ndarray:
    """The bank's ``taps``, and random parameters for the rest of the network."""
    parameters = np.zeros(network.size, np.float32)
    for k, stage in enumerate(network.stages):
        mixing = network.mixing(parameters, k)
        weights = rng.standard_normal(mixing[:-1].shape) / math.sqrt(len(mixing) - 1)
        if k == 0:
            mixing[...] = whitening[:, :-1] @ weights
        else:
            is_branch = stage.residual or not network.is_rectified(k)
            mixing[:-1] = weights * (_BRANCH_GAIN if is_branch else 1)
        for axis, factor in network.factors(parameters, k).items():
            random = rng.standard_normal(factor.shape)
            factor[...] = (
                random / np.linalg.norm(random, axis=1, keepdims=True) if k else taps[axis]
            )
    return parameters
