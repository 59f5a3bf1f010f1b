"""Dictionaries of patches: dense, of rank-one atoms, and Kronecker products."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
from numpy.typing import ArrayLike

from sepdask.errors import InputError
from sepdask.filters.archive import Archive, StrPath, frozen_array
from sepdask.geometry import Shape
from sepdask.kernels.sparse.factors import Factors, Rows, sum_atoms, three_factors
from sepdask.models.denoising.coding import Coder, Codes

__all__ = [
    "AnyDictionary",
    "Coder",
    "Codes",
    "Dictionary",
    "KroneckerDictionary",
    "RankOneDictionary",
    "dictionary_from_archive",
]

GRAM_ATOMS = 2048
"""The most atoms that are written out and given a Gram matrix, which then takes 16 MiB."""

EXPANDED_VALUES = 2**21
"""The most values that a structured dictionary is written out to, for coding."""

_NORM_TOLERANCE = 1e-6


class _Dictionary(ABC):
    method: ClassVar[str]
    history: tuple[float, ...]

    @property
    @abstractmethod
    def size(self) -> Shape:
        """The shape of a patch."""

    @property
    def ndim(self) -> int:
        return len(self.size)

    @abstractmethod
    def __len__(self) -> int: ...

    def __repr__(self) -> str:
        return f"<{type(self).__name__}: {len(self)} atoms of {'×'.join(map(str, self.size))}>"

    def code(
        self, patches: ArrayLike, *, sparsity: int | None = None, error: float | None = None
    ) -> Codes:
        """The codes of ``patches`` (n, *size), by orthogonal matching pursuit.

        It stops at ``sparsity`` atoms, when the squared norm of the residual is at most
        ``error``, or when the best atom no longer reduces it, whichever comes first.
        """
        return self.coder().code(patches, sparsity=sparsity, error=error)

    def decode(self, codes: Codes) -> np.ndarray:
        """The patches (n, *size) that ``codes`` stand for."""
        starts, indices, values = _checked_arrays(codes, len(self))
        rank_one = isinstance(self, RankOneDictionary)
        arrays = three_factors(self._factors(), rank_one)
        factors = Factors.of(arrays, rank_one)
        atom = np.empty(factors.n_values, np.float32)
        patches = np.zeros((len(starts) - 1, factors.n_values), np.float32)
        sum_atoms(factors, starts, indices, values, atom.ctypes.data, Rows.of(patches))
        return patches.reshape(len(patches), *self.size)

    def save(self, path: StrPath) -> None:
        """Write the dictionary to a file that ``sepdask.load`` reads."""
        self.to_archive().save(path)

    @abstractmethod
    def coder(self) -> Coder:
        """A coder for this dictionary, to reuse. ``code`` makes a new one at each call."""

    @abstractmethod
    def to_archive(self) -> Archive: ...

    @abstractmethod
    def _factors(self) -> Sequence[np.ndarray]: ...


@dataclass(frozen=True, eq=False, repr=False, init=False)
class Dictionary(_Dictionary):
    """N atoms of any form, as an array ``(N, *size)``. They are scaled to norm 1.

    ``history`` is the error at each iteration, for a dictionary that was learned.
    """

    method: ClassVar[str] = "ksvd"
    atoms: np.ndarray
    history: tuple[float, ...]

    def __init__(self, atoms: ArrayLike, *, history: Sequence[float] = ()) -> None:
        array = frozen_array("atoms", atoms)
        if array.ndim not in (3, 4):
            raise InputError(
                f"atoms has shape {array.shape}, but must be (N, *size) for 2D or 3D patches."
            )
        object.__setattr__(self, "atoms", _normalised("atoms", array))
        object.__setattr__(self, "history", tuple(float(value) for value in history))

    @property
    def size(self) -> Shape:
        return self.atoms.shape[1:]

    def __len__(self) -> int:
        return len(self.atoms)

    def coder(self) -> Coder:
        return Coder(self._factors(), self.size, rank_one=False, gram=len(self) <= GRAM_ATOMS)

    def to_archive(self) -> Archive:
        meta = {"method": self.method, "history": self.history}
        return Archive("dictionary", meta, {"atoms": self.atoms})

    def _factors(self) -> Sequence[np.ndarray]:
        return [self.atoms.reshape(len(self), -1)]


@dataclass(frozen=True, eq=False, repr=False, init=False)
class _FactoredDictionary(_Dictionary):
    factors: tuple[np.ndarray, ...]
    history: tuple[float, ...]

    def __init__(self, factors: Sequence[ArrayLike], *, history: Sequence[float] = ()) -> None:
        if len(factors) not in (2, 3):
            raise InputError(
                f"There are {len(factors)} factors, but there must be one for each axis of a "
                "2D or 3D patch."
            )
        named = {f"factors[{axis}]": factor for axis, factor in enumerate(factors)}
        arrays = tuple(_normalised(n, frozen_array(n, f, ndim=2)) for n, f in named.items())
        object.__setattr__(self, "factors", arrays)
        object.__setattr__(self, "history", tuple(float(value) for value in history))

    @property
    def size(self) -> Shape:
        return tuple(factor.shape[1] for factor in self.factors)

    @property
    def atoms(self) -> np.ndarray:
        """The atoms ``(N, *size)``, written out anew at each use."""
        atoms = self.factors[0]
        for factor in self.factors[1:]:
            atoms = self._extend(atoms, factor)
        atoms = atoms.reshape(len(self), *self.size)
        atoms.flags.writeable = False
        return atoms

    def coder(self) -> Coder:
        if len(self) <= GRAM_ATOMS and len(self) * math.prod(self.size) <= EXPANDED_VALUES:
            return Coder([self.atoms.reshape(len(self), -1)], self.size, rank_one=False, gram=True)
        rank_one = isinstance(self, RankOneDictionary)
        return Coder(self.factors, self.size, rank_one=rank_one, gram=False)

    def to_archive(self) -> Archive:
        meta = {"method": self.method, "ndim": self.ndim, "history": self.history}
        return Archive("dictionary", meta, {f"factor{i}": f for i, f in enumerate(self.factors)})

    def _factors(self) -> Sequence[np.ndarray]:
        return self.factors

    @staticmethod
    @abstractmethod
    def _extend(atoms: np.ndarray, factor: np.ndarray) -> np.ndarray:
        """Multiply flat ``atoms`` by the next axis's ``factor``."""


class RankOneDictionary(_FactoredDictionary):
    """N atoms, each the outer product of its own vectors, which are scaled to norm 1.

    ``factors`` holds one ``(N, size_i)`` array per axis. ``history`` is as for ``Dictionary``.
    """

    method: ClassVar[str] = "rank1"

    def __init__(self, factors: Sequence[ArrayLike], *, history: Sequence[float] = ()) -> None:
        super().__init__(factors, history=history)
        if len({len(factor) for factor in self.factors}) != 1:
            raise InputError(
                f"factors have shapes {[factor.shape for factor in self.factors]}, but must be "
                "one (N, size) array per axis, all with the same N."
            )

    def __len__(self) -> int:
        return len(self.factors[0])

    @staticmethod
    def _extend(atoms: np.ndarray, factor: np.ndarray) -> np.ndarray:
        return (atoms[:, :, None] * factor[:, None, :]).reshape(len(atoms), -1)


class KroneckerDictionary(_FactoredDictionary):
    """The outer products of one vector from each axis's set, numbered in C order.

    ``factors`` holds one ``(n_i, size_i)`` array per axis, whose rows are scaled to norm 1.
    ``history`` is as for ``Dictionary``.
    """

    method: ClassVar[str] = "kronecker"

    def __len__(self) -> int:
        return math.prod(len(factor) for factor in self.factors)

    @staticmethod
    def _extend(atoms: np.ndarray, factor: np.ndarray) -> np.ndarray:
        return np.kron(atoms, factor)


AnyDictionary = Dictionary | RankOneDictionary | KroneckerDictionary


def dictionary_from_archive(archive: Archive) -> AnyDictionary:
    meta, arrays = archive.meta, archive.arrays
    if meta["method"] == Dictionary.method:
        return Dictionary(arrays["atoms"], history=meta["history"])
    for kind in RankOneDictionary, KroneckerDictionary:
        if meta["method"] == kind.method:
            factors = [arrays[f"factor{axis}"] for axis in range(meta["ndim"])]
            return kind(factors, history=meta["history"])
    raise InputError(f"its method, {meta['method']!r}, is unknown to this sepdask")


def _normalised(name: str, array: np.ndarray) -> np.ndarray:
    """Scale rows to norm 1. Those already so keep their bits, so that loading changes nothing."""
    rows = array.reshape(len(array), -1)
    squares = np.zeros(len(rows))
    for column in rows.T:  # in a fixed order, and without a float64 copy of it all
        squares += np.square(column, dtype=np.float64)
    if not squares.all():
        raise InputError(f"{name}[{squares.argmin()}] is zero, so it has no direction. Remove it.")
    norms = np.sqrt(squares, out=squares)
    norms[abs(norms - 1) <= _NORM_TOLERANCE] = 1
    array.flags.writeable = True
    np.divide(array, norms.reshape(-1, *[1] * (array.ndim - 1)), out=array, casting="same_kind")
    array.flags.writeable = False
    return array


def _checked_arrays(codes: Codes, n_atoms: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The arrays of ``codes``, checked because the kernel uses them as addresses."""
    if not isinstance(codes, Codes):
        raise InputError(f"codes is a {type(codes).__name__}. Give what code returned.")
    starts, indices = (np.ascontiguousarray(a, np.int64) for a in (codes.starts, codes.indices))
    values = np.ascontiguousarray(codes.values, np.float32)
    if (
        starts.ndim != 1
        or starts[:1].tolist() != [0]
        or (np.diff(starts) < 0).any()
        or not indices.shape == values.shape == (starts[-1],)
    ):
        raise InputError("codes.starts must rise from 0 to the number of indices and of values.")
    if len(indices) and not 0 <= indices.min() <= indices.max() < n_atoms:
        raise InputError(
            f"codes uses atoms {indices.min()} to {indices.max()}, but the dictionary has "
            f"{n_atoms}. Decode with the dictionary that made the codes."
        )
    return starts, indices, values
