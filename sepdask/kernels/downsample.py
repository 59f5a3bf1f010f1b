"""Downsample an array by two along the axes whose factor is 2.

An odd axis keeps its last voxel, which stands alone. Each rule takes zeros to zeros, and has one
order of operations, so pieces that start at even indices give the same bits as the whole.
"""

import math
from collections.abc import Callable

import numpy as np

Factors = tuple[int, ...]
Rule = Callable[[np.ndarray, Factors], np.ndarray]

_CHOICES: dict[str, Callable[[np.ndarray, np.ndarray], np.ndarray]] = {
    "highest": np.maximum,
    "lowest": np.minimum,
    "first": lambda first, second: np.where(first != 0, first, second),
}


def highest(values: np.ndarray, factors: Factors) -> np.ndarray:
    return _choose("highest", values, factors)


def lowest(values: np.ndarray, factors: Factors) -> np.ndarray:
    return _choose("lowest", values, factors)


def objects_first(
    labels: np.ndarray, factors: Factors, *, background: int, zero_is_object: bool
) -> np.ndarray:
    """Downsample to the highest class that is not background; else background; else 0."""
    if background == 0:
        return highest(labels, factors)
    is_object = labels != background
    objects = highest(labels * is_object, factors)
    if zero_is_object:
        return np.where(highest(is_object, factors), objects, labels.dtype.type(background))
    return np.where(objects, objects, highest(labels, factors))


def first_object(labels: np.ndarray, factors: Factors) -> np.ndarray:
    """Downsample to the first value that is not 0, which invents and favours no label."""
    return _choose("first", labels, factors)


def mean(values: np.ndarray, factors: Factors) -> np.ndarray:
    """Downsample by the mean of the finite values. Integers round to nearest, ties to even."""
    count = math.prod(factors)
    if values.dtype.kind == "f":
        finite = np.isfinite(values)
        shares = np.divide(values, count, out=np.zeros(values.shape), where=finite, dtype=float)
        weights = _in_pairs(np.add, finite.view(np.uint8), factors) / count
        result = np.full(weights.shape, np.nan)
        np.divide(_in_pairs(np.add, shares, factors), weights, out=result, where=weights > 0)
        return result.astype(values.dtype)
    # Quotients and remainders are summed apart, so that no type overflows.
    shift = count.bit_length() - 1
    rest = _in_pairs(np.add, values & (count - 1), factors)
    floor = _in_pairs(np.add, values >> shift, factors) + (rest >> shift)
    return floor + (2 * (rest & (count - 1)) + (floor & 1) > count)


def _choose(rule: str, values: np.ndarray, factors: Factors) -> np.ndarray:
    is_plain = values.dtype.kind == "u" and values.dtype.isnative and values.ndim in (2, 3)
    if not is_plain or factors[-1] == 1 or values.shape[-1] % 2:
        return _in_pairs(_CHOICES[rule], values, factors)
    from sepdask.kernels.halving import halved  # numba is slow to import, and `mean` needs none

    return halved(values, factors, rule)


def _in_pairs(
    combine: Callable[[np.ndarray, np.ndarray], np.ndarray], values: np.ndarray, factors: Factors
) -> np.ndarray:
    """Combine neighbours along each halved axis; the slow last axis last, when least is left."""
    for axis, factor in enumerate(factors):
        if factor == 2:
            if values.shape[axis] % 2:
                values = np.concatenate([values, values.take([-1], axis)], axis)
            before = (slice(None),) * axis
            values = combine(values[*before, 0::2], values[*before, 1::2])
    return values
