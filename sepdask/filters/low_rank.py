"""Lower the rank of each filter of a (J, *size) stack, in any dimension."""

from collections.abc import Sequence

import numpy as np

_MAX_SWEEPS = 200
_CONVERGED = 1e-9


def shrink(filters: np.ndarray, amount: float) -> np.ndarray:
    """The nuclear norm's proximal operator: each filter's singular values lose ``amount``.

    Above 2D, the unfolding along each axis takes its share in turn. A filter is separable exactly
    when they all have rank one, and its norm then falls by ``amount``, as in 2D.
    """
    axes = (1,) if filters.ndim <= 3 else range(1, filters.ndim)
    result = filters.astype(float)
    for axis in axes:
        rows = _unfolded(result, axis)
        energies, directions = np.linalg.eigh(rows @ rows.mT)
        values = np.sqrt(energies.clip(np.finfo(float).tiny))
        kept = (values - amount / len(axes)).clip(0) / values
        rows = (directions * kept[:, None]) @ directions.mT @ rows
        result = np.moveaxis(rows.reshape(np.moveaxis(result, axis, 1).shape), 1, axis)
    return np.ascontiguousarray(result, np.result_type(filters, np.float32))


def rank_one_factors(filters: np.ndarray) -> list[np.ndarray]:
    """The separable filter nearest to each filter, as one (J, size_i) array for each axis.

    The first axis carries the scale, and the others have norm 1. In 2D this is the SVD's first
    term. Above 2D it is the better of two local optima of the rank-one CP decomposition.
    """
    filters = np.asarray(filters, float)
    size = filters.shape[1:]
    unfoldings = [_unfolded(filters, axis) for axis in range(1, filters.ndim)]
    best = _refined(filters, [np.linalg.eigh(rows @ rows.mT)[1][..., -1] for rows in unfoldings])
    if len(size) <= 2:
        return best
    # A symmetric filter can be orthogonal to the first start, but never to its own largest tap.
    peaks = np.unravel_index(np.abs(filters).reshape(len(filters), -1).argmax(axis=1), size)
    other = _refined(filters, [np.eye(taps)[peak] for taps, peak in zip(size, peaks, strict=True)])
    better = np.linalg.norm(other[0], axis=1) > np.linalg.norm(best[0], axis=1)
    return [np.where(better[:, None], *pair) for pair in zip(other, best, strict=True)]


def outer_products(factors: Sequence[np.ndarray]) -> np.ndarray:
    """The (K, *size) filters of one (K, size_i) array for each axis, in float64."""
    filters = np.ones(len(factors[0]))
    for factor in factors:
        filters = np.einsum("k...,ki->k...i", filters, factor)
    return filters


def _unfolded(filters: np.ndarray, axis: int) -> np.ndarray:
    return np.moveaxis(filters, axis, 1).reshape(len(filters), filters.shape[axis], -1)


def _refined(filters: np.ndarray, factors: list[np.ndarray]) -> list[np.ndarray]:
    """Improve rank-one ``factors`` of norm 1 by alternating least squares."""
    if len(factors) == 1:
        return [filters.copy()]
    unfoldings = [_unfolded(filters, axis) for axis in range(1, filters.ndim)]
    scales = np.zeros((len(filters), 1))
    for _ in range(_MAX_SWEEPS):
        before = scales
        for axis, rows in enumerate(unfoldings):
            others = outer_products(factors[:axis] + factors[axis + 1 :])
            factor = (rows @ others.reshape(len(filters), -1, 1))[..., 0]
            scales = np.linalg.norm(factor, axis=1, keepdims=True)
            factors[axis] = np.divide(factor, scales, out=factors[axis].copy(), where=scales > 0)
        if (scales - before <= _CONVERGED * scales).all():
            break
    return [factors[0] * scales, *factors[1:]]
