"""A dictionary's initial atoms (an overcomplete DCT), and the replacement of unused ones."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Sequence

import numpy as np

from sepdask.errors import InputError
from sepdask.geometry import Shape
from sepdask.learn.dictionary.updates import Factors, assemble, unit_rows
from sepdask.models.denoising.dictionaries import AnyDictionary

# By the number of axes: the default side of a patch, and the factors for each voxel of a side.
_SIDE = {2: 8, 3: 5}
_REDUNDANCY = {2: 2.0, 3: 1.4}
_DUPLICATE_COSINE = 0.99
_MAX_COMPARED = 4096


def default_size(shapes: Sequence[Shape]) -> Shape:
    """The default patch size, cut to fit in every one of the images."""
    return tuple(min(_SIDE[len(shapes[0])], *extents) for extents in zip(*shapes, strict=True))


def count_atoms(method: str, size: Shape, n_atoms: int | None) -> int:
    """Return ``n_atoms`` or its default. Refuse a number that ``method`` cannot make."""
    counts = _counts(method, size, n_atoms)
    return n_atoms or math.prod(counts)


def _counts(method: str, size: Shape, n_atoms: int | None) -> Shape:
    """The number of cosines on each axis."""
    if n_atoms is None:
        return _spread(size, _REDUNDANCY[len(size)])
    if method == "kronecker":
        return _kronecker_counts(size, n_atoms)
    return _spread(size, _ratio(size, n_atoms))


def _kronecker_counts(size: Shape, n_atoms: int) -> Shape:
    """The factors on each axis that make ``n_atoms``, most nearly in proportion to ``size``."""
    ratio = _ratio(size, n_atoms)
    ideal = [side * ratio if side > 1 else 1 for side in size]
    divisors = [n for n in range(1, n_atoms + 1) if n_atoms % n == 0]
    heads = itertools.product(divisors, repeat=len(size) - 1)
    splits = [(*h, n_atoms // math.prod(h)) for h in heads if n_atoms % math.prod(h) == 0]

    def unevenness(counts: Shape) -> float:
        return max(max(n / best, best / n) for n, best in zip(counts, ideal, strict=True))

    counts = min(splits, key=unevenness)
    if unevenness(counts) > 2:
        near = _spread(size, ratio)
        raise InputError(
            f"n_atoms is {n_atoms}, but a Kronecker dictionary has a product of similar counts, "
            f"one for each axis. Try {math.prod(near)}, which is {' × '.join(map(str, near))}."
        )
    return counts


def first_dictionary(method: str, size: Shape, n_atoms: int | None) -> AnyDictionary:
    """Elad and Aharon's overcomplete DCT, less its highest frequencies if ``n_atoms`` needs it."""
    counts = _counts(method, size, n_atoms)
    factors = [_cosines(count, side) for count, side in zip(counts, size, strict=True)]
    if method == "kronecker":
        return assemble(method, size, factors)
    picks = np.indices(counts).reshape(len(size), -1)
    frequency = np.square(picks.T / counts).sum(axis=1)
    kept = np.sort(np.argsort(frequency, kind="stable")[:n_atoms])
    if method == "ksvd":
        return assemble(method, size, [functools.reduce(np.kron, factors)[kept]])
    return assemble(method, size, [f[p[kept]] for f, p in zip(factors, picks, strict=True)])


def replace_idle(method: str, factors: Factors, usage: np.ndarray, spares: np.ndarray) -> Factors:
    """Replace unused and duplicated atoms by the patches ``spares``, while any are left.

    ``usage`` is a count for each atom. In a Kronecker dictionary it is factors that are replaced.
    """
    factors = [unit_rows(factor) for factor in factors]
    unspent = iter(spares.astype(float))
    if method == "kronecker":
        grid = usage.reshape([len(factor) for factor in factors])
        for axis, factor in enumerate(factors):
            uses = np.moveaxis(grid, axis, 0).reshape(len(factor), -1).sum(axis=1)
            for j, spare in zip(_idle([factor], uses), unspent, strict=False):
                factor[j] = _main_direction(spare, axis)
        return factors
    for j, spare in zip(_idle(factors, usage), unspent, strict=False):
        for axis, factor in enumerate(factors):
            factor[j] = spare.ravel() if method == "ksvd" else _main_direction(spare, axis)
    return factors


def _idle(factors: Factors, usage: np.ndarray) -> np.ndarray:
    """The rows that are unused, or nearly equal to one that is used more."""
    busy = np.argsort(-usage, kind="stable")[:_MAX_COMPARED]
    cosines = math.prod(np.einsum("ip,jp->ij", f[busy], f[busy]) for f in factors)
    duplicates = busy[np.tril(np.abs(cosines) > _DUPLICATE_COSINE, -1).any(axis=1)]
    return np.union1d(np.flatnonzero(usage == 0), duplicates)


def _main_direction(patch: np.ndarray, axis: int) -> np.ndarray:
    lines = np.moveaxis(patch, axis, 0).reshape(patch.shape[axis], -1)
    return np.linalg.svd(lines, full_matrices=False)[0][:, 0]


def _ratio(size: Shape, n_atoms: int) -> float:
    return (n_atoms / math.prod(size)) ** (1 / max(sum(side > 1 for side in size), 1))


def _spread(size: Shape, ratio: float) -> Shape:
    return tuple(math.ceil(side * ratio - 1e-9) if side > 1 else 1 for side in size)


def _cosines(count: int, side: int) -> np.ndarray:
    waves = np.cos(np.outer(np.arange(count), np.arange(side)) * np.pi / count)
    waves[1:] -= waves[1:].mean(axis=1, keepdims=True)
    return waves
