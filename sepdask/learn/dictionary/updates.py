"""Update a dictionary's atoms for given codes.

Every method's atoms are handled as a list of 2D arrays, its factors. Free atoms have just one.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from sepdask.geometry import Shape
from sepdask.kernels.sparse.atom_updates import (
    fit_atoms,
    sum_products,
    update_atoms,
    update_kronecker,
)
from sepdask.models.denoising.dictionaries import (
    AnyDictionary,
    Codes,
    Dictionary,
    KroneckerDictionary,
    RankOneDictionary,
)

Factors = list[np.ndarray]

_SWEEPS = 3


def factors_of(dictionary: AnyDictionary) -> Factors:
    """Copies of the dictionary's factors, in float64."""
    if isinstance(dictionary, Dictionary):
        return [dictionary.atoms.reshape(len(dictionary), -1).astype(float)]
    return [factor.astype(float) for factor in dictionary.factors]


def unit_rows(rows: np.ndarray) -> np.ndarray:
    """Scale each row to norm 1. A row of zeros becomes constant."""
    rows = np.where(rows.any(axis=1, keepdims=True), rows, 1.0)
    return rows / np.sqrt(np.square(rows).sum(axis=1, keepdims=True))


def assemble(
    method: str, size: Shape, factors: Factors, history: Sequence[float] = ()
) -> AnyDictionary:
    """The dictionary of this ``method`` with these factors."""
    units = [unit_rows(factor) for factor in factors]
    if method == "ksvd":
        return Dictionary(units[0].reshape(-1, *size), history=history)
    return (RankOneDictionary if method == "rank1" else KroneckerDictionary)(units, history=history)


def exact_update(
    dictionary: AnyDictionary, codes: Codes, residuals: np.ndarray
) -> tuple[Factors, np.ndarray]:
    """Refit each atom with its coefficients. Returns new factors and new ``codes.values``.

    ``residuals`` are flat and float64, and are brought up to date.
    """
    factors = factors_of(dictionary)
    users = np.repeat(np.arange(len(residuals)), np.diff(codes.starts))
    values = codes.values.astype(float)
    if dictionary.method == "kronecker":
        packed = _pack(factors)
        picks = np.unravel_index(codes.indices, [len(factor) for factor in factors])
        starts, uses = map(np.stack, zip(*(_group(p, packed.shape[1]) for p in picks), strict=True))
        by_use = np.zeros((len(values), 3), int)
        by_use[:, : len(picks)] = np.transpose(picks)
        update_kronecker(packed, _places(factors), residuals, starts, uses, users, by_use, values)
        return _unpack(packed, factors), values
    packed = _pack(factors).swapaxes(0, 1).copy()
    starts, uses = _group(codes.indices, len(dictionary))
    by_atom = values[uses]
    update_atoms(packed, _places(factors), residuals, starts, users[uses], by_atom)
    values[uses] = by_atom
    return _unpack(packed.swapaxes(0, 1), factors), values


@dataclass(frozen=True)
class Products:
    """XᵀX and XᵀY for the codes X of patches Y, which are enough for least squares."""

    gram: np.ndarray
    cross: np.ndarray

    @classmethod
    def of(cls, patches: np.ndarray, codes: Codes, n_atoms: int) -> Products:
        flat = patches.reshape(len(patches), -1)
        gram, cross = np.zeros((n_atoms, n_atoms)), np.zeros((n_atoms, flat.shape[1]))
        sum_products(flat, codes.starts, codes.indices, codes.values, gram, cross)
        return cls(gram, cross)

    def __add__(self, other: Products) -> Products:
        return Products(self.gram + other.gram, self.cross + other.cross)


def summed_update(dictionary: AnyDictionary, products: Products) -> Factors:
    """Factors, no longer of norm 1, that fit the patches better with the same codes."""
    factors = factors_of(dictionary)
    gram, cross = products.gram.copy(), products.cross.copy()  # they can arrive misaligned
    if dictionary.method == "kronecker":
        for axis in list(range(len(factors))) * _SWEEPS:
            _fit_axis(factors, axis, gram, cross)
        return factors
    packed = _pack(factors).swapaxes(0, 1).copy()
    fit_atoms(packed, _places(factors), gram, cross, _SWEEPS)
    return _unpack(packed.swapaxes(0, 1), factors)


def _fit_axis(factors: Factors, axis: int, gram: np.ndarray, cross: np.ndarray) -> None:
    """Refit each factor of one axis of a Kronecker dictionary. No BLAS: its rounding varies."""
    own = factors[axis]
    others = functools.reduce(np.kron, factors[:axis] + factors[axis + 1 :])
    counts, size = zip(*(factor.shape for factor in factors), strict=True)

    def split(matrix: np.ndarray, columns: Shape) -> np.ndarray:
        """Split both rows and columns into (this axis, the others)."""
        tensor = np.moveaxis(
            matrix.reshape(*counts, *columns), (axis, len(size) + axis), (0, len(size))
        )
        return tensor.reshape(len(own), len(others), columns[axis], -1)

    overlap = np.einsum("irjs,rs->ij", split(gram, counts), np.einsum("rq,sq->rs", others, others))
    target = np.einsum("irpq,rq->ip", split(cross, size), others)
    for j in np.flatnonzero(overlap.diagonal() > 0):
        own[j] += (target[j] - np.einsum("i,ip->p", overlap[j], own)) / overlap[j, j]


def _group(keys: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
    """Sort by key. Returns where each key's run starts, and the sorted positions."""
    starts = np.concatenate([[0], np.cumsum(np.bincount(keys, minlength=count))])
    # NumPy sorts 16-bit keys by radix, which is far quicker.
    return starts, np.argsort(keys.astype(np.min_scalar_type(count)), kind="stable")


def _places(factors: Factors) -> np.ndarray:
    """For each axis, the position along it of each element of a flat patch."""
    return np.indices([factor.shape[1] for factor in factors]).reshape(len(factors), -1)


def _pack(factors: Factors) -> np.ndarray:
    """Stack the factors into one zero-padded array for the kernels, with rows of norm 1."""
    packed = np.zeros((len(factors), *np.max([factor.shape for factor in factors], axis=0)))
    for room, factor in zip(packed, factors, strict=True):
        room[: len(factor), : factor.shape[1]] = unit_rows(factor)
    return packed


def _unpack(packed: np.ndarray, like: Factors) -> Factors:
    return [room[: len(f), : f.shape[1]].copy() for room, f in zip(packed, like, strict=True)]
