"""Replace a bank of J filters by weighted sums of K separable ones."""

import math
import warnings
from collections.abc import Callable, Sequence
from functools import partial
from numbers import Real

import numpy as np
from numpy.typing import ArrayLike
from threadpoolctl import threadpool_limits

from sepdask.errors import InputError, SepdaskWarning, one_of, whole_number
from sepdask.filters.banks import Bank, FilterBank, SeparableBank, full_filters
from sepdask.filters.decompositions import nuclear_norm_descent, tensor_decomposition, unit_rows
from sepdask.filters.low_rank import outer_products, rank_one_factors
from sepdask.geometry import Shape

SEARCHES = {"td": tensor_decomposition, "comb": nuclear_norm_descent}
METHODS = (*SEARCHES, "svd")

# Directions of the basis that are weaker than this would need weights that float32 cannot apply.
_WEAKEST_DIRECTION = 1e-3
_MIN_TOLERANCE = 1e-3  # the searches drop about this much before they start


def approximate(
    bank: Bank | ArrayLike,
    *,
    rank: int | None = None,
    method: str = "td",
    tolerance: float | None = None,
    basis: SeparableBank | None = None,
    seed: int = 0,
) -> SeparableBank:
    """Approximate ``bank``, or a (J, *size) array, with separable filters.

    ``method="td"`` (a CP decomposition of the stacked filters) and ``"comb"`` (a nuclear-norm
    penalty) find K shared filters with factors of norm 1, and least-squares weights. ``"svd"``
    replaces each filter by the nearest separable one, and needs no weights.

    Give at most one of ``rank``, which is K; ``tolerance``, the error for which the least K is
    sought; and ``basis``, separable filters to keep while only the weights are fitted. The default
    rank is 25 in 2D and 16 in 3D, or less if that is enough for any bank of this shape.

    The result's ``error`` is the Frobenius norm of what is lost, relative to the bank's.
    """
    filters = full_filters(bank).astype(float)
    one_of("method", method, METHODS)
    seed = whole_number("seed", seed, minimum=0)
    _check_one_choice(method, rank=rank, tolerance=tolerance, basis=basis)

    # The matrices are too small to gain from threads, and one thread gives one answer.
    with threadpool_limits(1):
        if method == "svd":
            factors = rank_one_factors(filters)
            return SeparableBank(factors, error=_relative_error(filters, outer_products(factors)))
        if basis is not None:
            _check_basis(basis, filters.shape[1:])
            weights, error = fit_weights(filters, basis.factors)
            return SeparableBank(basis.factors, weights, error=error)
        at_rank = partial(_at_rank, filters, method, seed)
        if tolerance is not None:
            least = _smallest_rank(filters, at_rank, tolerance)
            _warn_of_lost_filters(filters, least, tolerance)
            return least
        if rank is None:
            own = bank.rank if isinstance(bank, SeparableBank) else math.inf
            rank = int(min(_default_rank(filters.shape), own))
        return at_rank(whole_number("rank", rank))


def with_unit_norms(bank: Bank) -> FilterBank:
    """Scale each filter to norm 1, so that faint ones count as much in a fit as strong ones."""
    filters = full_filters(bank)
    norms = np.sqrt(
        np.square(filters, dtype=float).sum(tuple(range(1, filters.ndim)), keepdims=True)
    )
    already = np.isclose(norms, 1) | (norms == 0)
    return FilterBank(np.where(already, filters, filters / np.where(already, 1, norms)))


def _warn_of_lost_filters(filters: np.ndarray, result: SeparableBank, tolerance: float) -> None:
    errors = np.array(list(map(_relative_error, filters, result.reconstruct().filters)))
    if (lost := errors > max(0.5, 5 * tolerance)).any():
        warnings.warn(
            f"The bank as a whole is within the tolerance, but {lost.sum()} of its fainter filters "
            f"have errors of up to {errors.max():.0%}. If they matter, scale each to norm 1.",
            SepdaskWarning,
            stacklevel=3,
        )


def fit_weights(filters: np.ndarray, factors: Sequence[np.ndarray]) -> tuple[np.ndarray, float]:
    """The (J, K) weights that best rebuild ``filters`` from ``factors``, and the relative error."""
    basis = outer_products(factors).reshape(len(factors[0]), -1).T
    norms = np.linalg.norm(basis, axis=0)
    norms[norms == 0] = 1
    targets = filters.reshape(len(filters), -1).T
    weights = np.linalg.lstsq(basis / norms, targets, rcond=_WEAKEST_DIRECTION)[0].T / norms
    return weights, _relative_error(targets, basis @ weights.T)


def _relative_error(filters: np.ndarray, rebuilt: np.ndarray) -> float:
    whole = np.linalg.norm(filters)
    return float(np.linalg.norm(filters - rebuilt) / whole) if whole else 0.0


def _check_one_choice(method: str, **choices: object) -> None:
    given = [name for name, value in choices.items() if value is not None]
    if len(given) > 1:
        raise InputError(f"{' and '.join(given)} each set the number of filters. Give only one.")
    if given and method == "svd":
        raise InputError(
            f"method 'svd' gives one separable filter for each filter, so it takes no {given[0]}. "
            "Leave that out, or use method 'td'."
        )


def _check_basis(basis: object, size: Shape) -> None:
    if not isinstance(basis, SeparableBank):
        raise InputError(
            f"basis is a {type(basis).__name__}, but must be a SeparableBank, such as an earlier "
            "result of approximate."
        )
    if basis.size != size:
        raise InputError(f"basis has filters of size {basis.size}, but needs the bank's, {size}.")


def _sufficient_rank(shape: Shape) -> int:
    """Return a rank at which any bank of this (J, *size) shape is matched exactly."""
    return math.prod(shape) // max(shape)


def _default_rank(shape: Shape) -> int:
    return min(25 if len(shape) <= 3 else 16, _sufficient_rank(shape))


def _at_rank(filters: np.ndarray, method: str, seed: int, rank: int) -> SeparableBank:
    """The best approximation found with ``rank`` separable filters, the strongest first."""
    rng = np.random.default_rng(seed)
    if filters.any():
        *_, factors = SEARCHES[method](filters / np.linalg.norm(filters), rank, rng)
    else:
        factors = [unit_rows(rng.standard_normal((taps, rank)).T) for taps in filters.shape[1:]]
    weights, error = fit_weights(filters, factors)
    strongest_first = np.argsort(-np.linalg.norm(weights, axis=0), kind="stable")
    return SeparableBank(
        [factor[strongest_first] for factor in factors], weights[:, strongest_first], error=error
    )


def error_floors(filters: np.ndarray) -> np.ndarray:
    """Return the least error that any K filters can reach, for K = 0, 1, and so on."""
    energies = np.linalg.svd(filters.reshape(len(filters), -1), compute_uv=False) ** 2
    lost = np.append(np.cumsum(energies[::-1])[::-1], 0)
    return np.sqrt(lost / (lost[0] or 1))


def _smallest_rank(
    filters: np.ndarray, at_rank: Callable[[int], SeparableBank], tolerance: object
) -> SeparableBank:
    """Double the rank until the error is within ``tolerance``, then bisect."""
    if not isinstance(tolerance, Real) or not _MIN_TOLERANCE <= float(tolerance) < 1:
        raise InputError(
            f"tolerance is {tolerance!r}, but must be a relative error of at least "
            f"{_MIN_TOLERANCE} and below 1. For 5%, give 0.05."
        )
    allowed, most = float(tolerance), _sufficient_rank(filters.shape)
    too_few = max(int((error_floors(filters) > allowed).sum()) - 1, 0)
    best, earlier_error = at_rank(too_few + 1), math.inf
    while (error := best.error or 0.0) > allowed:
        if best.rank >= 2 * most or error >= earlier_error:
            raise InputError(
                f"tolerance is {allowed}, but the error stops falling: it is {error:.2g} at rank "
                f"{best.rank}. Give a larger tolerance, or use the bank as it is."
            )
        too_few, earlier_error = best.rank, error
        best = at_rank(min(2 * too_few, most) if too_few < most else 2 * most)
    while best.rank - too_few > 1:
        trial = at_rank((too_few + best.rank) // 2)
        if (trial.error or 0.0) <= allowed:
            best = trial
        else:
            too_few = trial.rank
    return best
