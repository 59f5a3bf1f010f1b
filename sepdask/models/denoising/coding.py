"""Sparse codes of patches, and the coder that finds them."""

from __future__ import annotations

import math
import threading
from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Real
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from sepdask.errors import InputError, whole_number
from sepdask.geometry import Shape
from sepdask.kernels.sparse.factors import Factors, Rows, search_space, three_factors, transposed
from sepdask.kernels.sparse.pursuit import BATCH, Responses, Space, Tables, gram_matrix, pursue
from sepdask.kernels.sparse.rows import PRODUCT_ROWS, padded_rows

_ABSENT = Rows(0, 0)
_NO_RESPONSES = Responses(
    np.zeros((0, 0), "f4"), np.zeros(0, np.int64), np.zeros((0, 0), "f4"), np.zeros(0), np.zeros(0)
)
_ENTRIES = 2**18  # the most coefficients that one call of the kernel may write


@dataclass(frozen=True, eq=False)
class Codes:
    """Patch i is ``values[starts[i]:starts[i + 1]]`` times the atoms of the same ``indices``.

    These are the arrays of a CSR matrix. Each patch's atoms are in the order of their choice.
    """

    starts: np.ndarray
    indices: np.ndarray
    values: np.ndarray

    def __len__(self) -> int:
        return len(self.starts) - 1


class Coder:
    """Orthogonal matching pursuit with one dictionary. Threads may share it.

    ``factors`` are a Kronecker dictionary's, or if ``rank_one`` a rank-one dictionary's. Dense
    atoms are one factor, and only they can have a ``gram`` matrix.
    """

    def __init__(
        self, factors: Sequence[np.ndarray], size: Shape, *, rank_one: bool, gram: bool
    ) -> None:
        self._arguments = (factors, size, rank_one, gram)
        self.size, self._thread = size, threading.local()
        arrays = three_factors(factors, rank_one)
        layout = Factors.of(arrays, rank_one)
        columns, gram_rows = [transposed(factor) for factor in arrays], _ABSENT
        self._arrays = arrays + columns  # the tables hold only their addresses
        if gram:
            n_rows = layout.n_atoms + PRODUCT_ROWS
            atoms, matrix = (
                padded_rows(n_rows, layout.n_values),
                padded_rows(n_rows, len(arrays[2])),
            )
            atoms[: layout.n_atoms, : layout.n_values] = arrays[2]
            self._arrays += [atoms, matrix]
            layout = layout._replace(rows=(*layout.rows[:2], Rows.of(atoms)))
            gram_rows = Rows.of(matrix)
        self._tables = Tables(layout, tuple(map(Rows.of, columns)), gram_rows)
        if gram:
            gram_matrix(self._tables)

    def __getstate__(self) -> tuple[Any, ...]:
        return self._arguments  # addresses mean nothing to a copy

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        factors, size, rank_one, gram = state
        Coder.__init__(self, factors, size, rank_one=rank_one, gram=gram)

    def code(
        self, patches: ArrayLike, *, sparsity: int | None = None, error: float | None = None
    ) -> Codes:
        """The sparse codes of ``patches``; see ``Dictionary.code``."""
        limit, error = self._stopping_rule(sparsity, error)
        rows = self._rows(patches)
        starts = np.zeros(len(rows) + 1, np.int64)
        indices, values = [np.empty(0, np.int64)], [np.empty(0, np.float32)]
        step = max(1, _ENTRIES // limit)
        for first in range(0, len(rows), step):
            part, counts = slice(first, first + step), starts[first + 1 : first + step + 1]
            found = self._pursue(rows, part, limit, error, counts=counts)
            indices.append(found[0][: counts.sum()].copy())
            values.append(found[1][: counts.sum()].copy())
        return Codes(np.cumsum(starts), np.concatenate(indices), np.concatenate(values))

    def approximate(
        self,
        patches: ArrayLike,
        *,
        error: float | None,
        sparsity: int | None = None,
        responses: Responses = _NO_RESPONSES,
    ) -> np.ndarray:
        """The decoded codes of ``patches``, to within rounding, without forming the codes.

        ``responses`` give the patches' products with the atoms, if the caller has them.
        A dictionary that is too large for a Gram matrix has no use for them.
        """
        limit, error = self._stopping_rule(sparsity, error)
        rows, n_atoms = self._rows(patches), self._tables.factors.n_atoms
        expected = len(rows), n_atoms, (len(responses.values), padded_rows(0, n_atoms).shape[1])
        found = len(responses.places), len(responses.sums), responses.weights.shape
        if len(responses.values) and found != expected:  # the kernel would read past them
            raise ValueError(f"the responses have the sizes {found}, not {expected}")
        result = np.zeros(rows.shape, np.float32)
        self._pursue(rows, slice(0, len(rows)), limit, error, responses, target=Rows.of(result))
        return result.reshape(len(rows), *self.size)

    def _pursue(
        self,
        rows: np.ndarray,
        part: slice,
        limit: int,
        error: float,
        given: Responses = _NO_RESPONSES,
        *,
        target: Rows = _ABSENT,
        counts: np.ndarray | None = None,
    ) -> tuple[np.ndarray, np.ndarray]:
        """Fill ``target`` or ``counts``. With the second, returns the codes' indices and values."""
        space = self._space(limit)
        counts = np.zeros(1, np.int64) if counts is None else counts
        indices, values = (np.empty(len(counts) * limit, kind) for kind in (np.int64, np.float32))
        source = Rows.of(rows[part]), len(rows[part]), given
        bad = pursue(self._tables, space, *source, limit, error, target, counts, indices, values)
        if bad >= 0:
            self._thread.limit = None  # NaN may have reached the buffers' padding
            raise InputError(
                f"Patch {part.start + bad} holds NaN or infinity, or values so large that their "
                "squares overflow float32. Leave it out, or scale the patches."
            )
        return indices, values

    def _space(self, limit: int) -> Space:
        """This thread's buffers. Making them costs as much as coding a hundred patches."""
        thread, factors = self._thread, self._tables.factors
        if getattr(thread, "limit", None) != limit:
            n_products = factors.n_atoms if self._tables.gram.address else 0
            search = [] if n_products else search_space(factors)
            buffers = [
                padded_rows(BATCH + 1, factors.n_values),  # a search reads a block past a patch
                padded_rows(BATCH, n_products),
                padded_rows(2, limit),
                padded_rows(limit, factors.n_values),
                padded_rows(limit, n_products),
                padded_rows(limit, limit),
            ]
            space = Space(tuple(map(Rows.of, search)) or (_ABSENT,) * 3, *map(Rows.of, buffers))
            vars(thread).update(limit=limit, arrays=search + buffers, space=space)
        return thread.space

    def _rows(self, patches: ArrayLike) -> np.ndarray:
        array = np.asarray(patches)
        if array.dtype.kind not in "biuf":
            raise InputError(f"patches must hold real numbers, not {array.dtype}.")
        if array.shape[1:] != self.size:
            raise InputError(
                f"patches has shape {array.shape}, but must be (n, "
                f"{', '.join(map(str, self.size))}). For a single patch, pass patch[None]."
            )
        with np.errstate(over="ignore"):
            return np.ascontiguousarray(array, np.float32).reshape(-1, math.prod(self.size))

    def _stopping_rule(self, sparsity: int | None, error: float | None) -> tuple[int, float]:
        if sparsity is None and error is None:
            raise InputError("Give sparsity, error or both: they say when the pursuit stops.")
        if error is not None and not (isinstance(error, Real) and error >= 0):
            raise InputError(f"error is {error!r}, but must be a number of at least 0.")
        limit = min(self._tables.factors.n_values, self._tables.factors.n_atoms)
        if sparsity is not None:
            limit = min(limit, whole_number("sparsity", sparsity))
        return limit, float(error or 0)
