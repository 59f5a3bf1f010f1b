"""Two algorithms that find K separable filters whose weighted sums approximate a bank.

Each takes (J, *size) filters of total norm 1. After each of its stages it yields the filters so
far, as one (K, size_i) array of unit rows for each axis.
"""

import copy
from collections.abc import Iterator

import numpy as np
import tensorly
from tensorly.decomposition import parafac
from tensorly.tenalg import multi_mode_dot

from sepdask.filters.low_rank import outer_products, rank_one_factors, shrink

Stages = Iterator[list[np.ndarray]]

# A strong ridge first steers the fit away from large components that cancel; weaker ones then
# remove its bias. Divided by the rank, to suit components' norms.
_RIDGES = np.geomspace(3e-2, 3e-6, 9)
_SWEEPS_PER_RIDGE = 80
_ENERGY_DROPPED = 1e-6  # along each axis, before the decomposition
_NEGLIGIBLE = 1e-6

# For each stage of Eq. 7: what a step takes off the singular values of a filter of norm 1, and
# the ridge on the weights, without which the filters could escape the penalty by cancelling.
_SHRINKAGES = np.geomspace(1e-2, 2e-1, 9)
_WEIGHT_RIDGES = np.geomspace(1e-1, 1e-5, 9)
_STEPS_PER_SHRINKAGE = 80
_MOMENTUM = 0.97


def tensor_decomposition(filters: np.ndarray, rank: int, rng: np.random.Generator) -> Stages:
    """SEP-TD, Eq. 9: a CP decomposition of the stacked filters."""
    core, bases = _compressed(filters, 2 * rank)
    factors = [np.zeros((length, rank)) for length in core.shape]
    for ridge in _RIDGES:
        with tensorly.backend_context("numpy", local_threadsafe=True):
            _, factors = parafac(
                core,
                rank,
                init=(np.ones(rank), _restart_dead(factors, rng)),
                n_iter_max=_SWEEPS_PER_RIDGE,
                l2_reg=ridge / rank,
                linesearch=True,
            )
        pairs = zip(bases[1:], _restart_dead(factors, copy.deepcopy(rng))[1:], strict=True)
        yield [unit_rows((basis @ factor).T) for basis, factor in pairs]


def nuclear_norm_descent(filters: np.ndarray, rank: int, rng: np.random.Generator) -> Stages:
    """SEP-COMB, Eq. 7: proximal gradient steps on full filters, as the penalty rises."""
    shape = (rank, *filters.shape[1:])
    targets = filters.reshape(len(filters), -1)
    basis = unit_rows(rng.standard_normal((rank, targets.shape[1])))
    for shrinkage, ridge in zip(_SHRINKAGES, _WEIGHT_RIDGES, strict=True):
        basis = previous = _replace_idle(basis, filters)
        for _ in range(_STEPS_PER_SHRINKAGE):
            ahead = unit_rows(basis + _MOMENTUM * (basis - previous))
            weights = np.linalg.solve(ahead @ ahead.T + ridge * np.eye(rank), ahead @ targets.T)
            moved = unit_rows(ahead + _descent(ahead, weights, targets))
            lowered = shrink(moved.reshape(shape), shrinkage).reshape(rank, -1)
            vanished = ~lowered.any(axis=1, keepdims=True)
            basis, previous = unit_rows(np.where(vanished, moved, lowered)), basis
        yield [unit_rows(factor) for factor in rank_one_factors(basis.reshape(shape))]


def unit_rows(matrix: np.ndarray) -> np.ndarray:
    """Scale each row to norm 1."""
    return matrix / np.linalg.norm(matrix, axis=1, keepdims=True)


def _descent(basis: np.ndarray, weights: np.ndarray, targets: np.ndarray) -> np.ndarray:
    """A gradient step on ‖targets − weightsᵀ basis‖², of a safe length for each filter."""
    gram = weights @ weights.T
    usage = np.sqrt(gram.diagonal()[:, None]) + _NEGLIGIBLE**2
    coupling = max(np.linalg.eigvalsh(gram / usage / usage.T)[-1], 1)
    return (weights @ targets - gram @ basis) / (coupling * usage**2)


def _replace_idle(basis: np.ndarray, filters: np.ndarray) -> np.ndarray:
    """Swap the least useful filters for separable terms of the residual that explain more."""
    targets, basis = filters.reshape(len(filters), -1), basis.copy()
    for _ in range(len(basis) // 4 + 1):
        inverse = np.linalg.inv(basis @ basis.T + _NEGLIGIBLE * np.eye(len(basis)))
        weights = inverse @ (basis @ targets.T)
        losses = (weights**2).sum(axis=1) / inverse.diagonal()
        residual = targets - weights.T @ basis
        worst = residual[[np.linalg.norm(residual, axis=1).argmax()]]
        term = outer_products(rank_one_factors(worst.reshape(1, *filters.shape[1:]))).ravel()
        if ((residual @ term) ** 2).sum() <= max(losses.min(), _NEGLIGIBLE**2) * (term @ term):
            break
        basis[losses.argmin()] = term / np.linalg.norm(term)
    return basis


def _compressed(tensor: np.ndarray, most: int) -> tuple[np.ndarray, list[np.ndarray]]:
    """A smaller tensor to decompose, and for each axis the orthonormal columns that expand it."""
    bases = []
    with tensorly.backend_context("numpy", local_threadsafe=True):
        for axis in range(tensor.ndim):
            rows = tensorly.unfold(tensor, axis)
            energies, directions = np.linalg.eigh(rows @ rows.T)
            bases.append(directions[:, np.cumsum(energies) > _ENERGY_DROPPED][:, -most:])
        return multi_mode_dot(tensor, bases, transpose=True), bases


def _restart_dead(factors: list[np.ndarray], rng: np.random.Generator) -> list[np.ndarray]:
    """Restart the components that the ridge has taken to zero, where they would stay."""
    dead = np.prod([np.linalg.norm(factor, axis=0) for factor in factors], axis=0) < _NEGLIGIBLE
    scale = len(dead) ** (-0.5 / len(factors))
    return [
        np.where(dead, scale * unit_rows(rng.standard_normal(factor.shape).T).T, factor)
        for factor in factors
    ]
