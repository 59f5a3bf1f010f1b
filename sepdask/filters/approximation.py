"""Replace a bank of J filters by weighted sums of K separable ones."""

import math

import numpy as np
import tensorly
from numpy.typing import ArrayLike
from tensorly.decomposition import parafac
from tensorly.tenalg import khatri_rao, multi_mode_dot
from threadpoolctl import threadpool_limits

from sepdask.errors import one_of, whole_number
from sepdask.filters.banks import FilterBank, SeparableBank
from sepdask.geometry import Shape

METHODS = ("td",)

# The bank is scaled to norm 1. A strong ridge first steers the fit away from large components
# that cancel; weaker ones then remove its bias. Divided by the rank, to suit components' norms.
_RIDGES = np.geomspace(3e-2, 3e-6, 9)
_SWEEPS_PER_RIDGE = 80
# Directions of the basis that are weaker than this would need weights that float32 cannot apply.
_WEAKEST_DIRECTION = 1e-3
_ENERGY_DROPPED = 1e-6  # along each axis, before the decomposition
_NEGLIGIBLE = 1e-6


def approximate(
    bank: FilterBank | ArrayLike, *, rank: int | None = None, method: str = "td", seed: int = 0
) -> SeparableBank:
    """Approximate ``bank``, a FilterBank or a (J, *size) array, with ``rank`` separable filters.

    ``method="td"`` is a regularised CP decomposition of the stacked filters. The default rank
    is 25 in 2D and 16 in 3D, or less if that is enough for any bank of this shape.

    The result's factors have norm 1, its weights are least squares, and its ``error`` is the
    Frobenius norm of what is lost, relative to the bank's.
    """
    if isinstance(bank, SeparableBank):
        bank = bank.reconstruct()
    filters = (bank if isinstance(bank, FilterBank) else FilterBank(bank)).filters.astype(float)
    one_of("method", method, METHODS)
    rank = _default_rank(filters.shape) if rank is None else whole_number("rank", rank)
    rng = np.random.default_rng(whole_number("seed", seed, minimum=0))

    # The matrices are too small to gain from threads, and one thread gives one answer.
    with threadpool_limits(1), tensorly.backend_context("numpy", local_threadsafe=True):
        factors = _decompose(filters, rank, rng)
        weights, error = _fit_weights(filters, factors)
    strongest_first = np.argsort(-np.linalg.norm(weights, axis=0), kind="stable")
    return SeparableBank(
        [factor.T[strongest_first] for factor in factors], weights[:, strongest_first], error=error
    )


def _default_rank(shape: Shape) -> int:
    always_exact = math.prod(shape) // max(shape)
    return min(25 if len(shape) <= 3 else 16, always_exact)


def _decompose(filters: np.ndarray, rank: int, rng: np.random.Generator) -> list[np.ndarray]:
    """One (size_i, K) matrix of unit columns for each axis of the (J, *size) ``filters``."""
    if not filters.any():
        return [_unit_columns(rng.standard_normal((taps, rank))) for taps in filters.shape[1:]]
    core, bases = _compressed(filters / np.linalg.norm(filters), 2 * rank)
    factors = [np.zeros((length, rank)) for length in core.shape]
    for ridge in _RIDGES:
        start = (np.ones(rank), _revived(factors, rng))
        _, factors = parafac(
            core,
            rank,
            init=start,
            n_iter_max=_SWEEPS_PER_RIDGE,
            l2_reg=ridge / rank,
            linesearch=True,
        )
    pairs = zip(bases[1:], _revived(factors, rng)[1:], strict=True)
    return [_unit_columns(basis @ factor) for basis, factor in pairs]


def _compressed(tensor: np.ndarray, most: int) -> tuple[np.ndarray, list[np.ndarray]]:
    """A smaller tensor to decompose, and for each axis the orthonormal columns that expand it."""
    bases = []
    for axis in range(tensor.ndim):
        rows = tensorly.unfold(tensor, axis)
        energies, directions = np.linalg.eigh(rows @ rows.T)
        bases.append(directions[:, np.cumsum(energies) > _ENERGY_DROPPED][:, -most:])
    return multi_mode_dot(tensor, bases, transpose=True), bases


def _revived(factors: list[np.ndarray], rng: np.random.Generator) -> list[np.ndarray]:
    """Restart the components that the ridge has taken to zero, where they would stay."""
    dead = np.prod([np.linalg.norm(factor, axis=0) for factor in factors], axis=0) < _NEGLIGIBLE
    scale = len(dead) ** (-0.5 / len(factors))
    return [
        np.where(dead, scale * _unit_columns(rng.standard_normal(factor.shape)), factor)
        for factor in factors
    ]


def _unit_columns(matrix: np.ndarray) -> np.ndarray:
    return matrix / np.linalg.norm(matrix, axis=0)


def _fit_weights(filters: np.ndarray, factors: list[np.ndarray]) -> tuple[np.ndarray, float]:
    """The (J, K) weights that best rebuild ``filters`` from ``factors``, and the relative error."""
    basis = khatri_rao(factors)
    targets = filters.reshape(len(filters), -1).T
    weights = np.linalg.lstsq(basis, targets, rcond=_WEAKEST_DIRECTION)[0]
    lost, whole = np.linalg.norm(targets - basis @ weights), np.linalg.norm(targets)
    return weights.T, float(lost / whole) if whole else 0.0
