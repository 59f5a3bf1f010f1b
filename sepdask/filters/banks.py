"""Filter banks, plain and separable."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from sepdask.display import card
from sepdask.errors import InputError
from sepdask.filters.archive import Archive, StrPath, frozen_array
from sepdask.filters.low_rank import outer_products
from sepdask.filters.mosaic import MAX_SHOWN, coloured_mosaic
from sepdask.geometry import Shape


@dataclass(frozen=True, eq=False, repr=False, init=False)
class FilterBank:
    """J filters of one size, as an array ``(J, *size)``.

    ``history`` is the objective at each iteration, for a bank that was learned. A bank is
    immutable and float32, and also has ``size``, ``ndim`` and ``len()``.
    """

    filters: np.ndarray
    history: tuple[float, ...]

    def __init__(self, filters: ArrayLike, *, history: Sequence[float] = ()) -> None:
        array = frozen_array("filters", filters)
        if array.ndim < 2:
            raise InputError(
                f"filters has shape {array.shape}, but must be (J, *size). "
                "For a single filter, pass filter[None]."
            )
        object.__setattr__(self, "filters", array)
        object.__setattr__(self, "history", tuple(float(value) for value in history))

    @property
    def size(self) -> Shape:
        return self.filters.shape[1:]

    @property
    def ndim(self) -> int:
        return len(self.size)

    def __len__(self) -> int:
        return len(self.filters)

    def __repr__(self) -> str:
        return f"<FilterBank: {len(self)} filters of {_size_text(self.size)}>"

    def _repr_html_(self) -> str:
        return _card(self)

    def save(self, path: StrPath) -> None:
        """Write the bank to a file that ``sepdask.load`` reads."""
        bank_to_archive(self).save(path)


@dataclass(frozen=True, eq=False, repr=False, init=False)
class SeparableBank:
    """K separable filters, and optionally the weights that combine them into J others.

    ``factors`` holds one ``(K, size_i)`` array per axis, and ``weights`` is ``(J, K)``.
    ``error`` is the relative Frobenius error, for a bank that approximates another.
    ``history`` is the objective at each iteration, for a bank that was learned.
    ``rank`` is K, and ``basis`` is the bank without its weights. ``size``, ``ndim`` and ``len()``
    are as for `FilterBank`.
    """

    factors: tuple[np.ndarray, ...]
    weights: np.ndarray | None
    error: float | None
    history: tuple[float, ...]

    def __init__(
        self,
        factors: Sequence[ArrayLike],
        weights: ArrayLike | None = None,
        *,
        error: float | None = None,
        history: Sequence[float] = (),
    ) -> None:
        arrays = tuple(frozen_array(f"factors[{i}]", f, ndim=2) for i, f in enumerate(factors))
        if len({len(array) for array in arrays}) != 1:
            raise InputError(
                f"factors have shapes {[array.shape for array in arrays]}, but must be one "
                "(K, size) array per axis, all with the same K."
            )
        mixing = None if weights is None else frozen_array("weights", weights, ndim=2)
        if mixing is not None and mixing.shape[1] != len(arrays[0]):
            raise InputError(
                f"weights has shape {mixing.shape}, but must be (J, {len(arrays[0])}): "
                "one column for each separable filter."
            )
        object.__setattr__(self, "factors", arrays)
        object.__setattr__(self, "weights", mixing)
        object.__setattr__(self, "error", None if error is None else float(error))
        object.__setattr__(self, "history", tuple(float(value) for value in history))

    @property
    def rank(self) -> int:
        return len(self.factors[0])

    @property
    def size(self) -> Shape:
        return tuple(factor.shape[1] for factor in self.factors)

    @property
    def ndim(self) -> int:
        return len(self.factors)

    @property
    def basis(self) -> SeparableBank:
        """The K separable filters alone."""
        return SeparableBank(self.factors)

    def reconstruct(self) -> FilterBank:
        """Return the J filters in full, as a `FilterBank`; without weights, the K filters."""
        filters = outer_products(self.factors)
        if self.weights is not None:
            filters = np.tensordot(self.weights, filters, axes=1)
        return FilterBank(filters)

    def __len__(self) -> int:
        return self.rank if self.weights is None else len(self.weights)

    def __repr__(self) -> str:
        combined = "" if self.weights is None else f", combined into {len(self)}"
        error = "" if self.error is None else f", error {self.error:.1%}"
        return f"<SeparableBank: {self.rank} filters of {_size_text(self.size)}{combined}{error}>"

    def _repr_html_(self) -> str:
        return _card(self)

    def save(self, path: StrPath) -> None:
        """Write the bank to a file that ``sepdask.load`` reads."""
        bank_to_archive(self).save(path)


Bank = FilterBank | SeparableBank


def full_filters(bank: Bank | ArrayLike) -> np.ndarray:
    """The (J, *size) filters of either kind of bank, or of an array, which is checked."""
    if isinstance(bank, SeparableBank):
        bank = bank.reconstruct()
    return (bank if isinstance(bank, FilterBank) else FilterBank(bank)).filters


def one_slice_deep(bank: Bank) -> Bank:
    """Return a 2D bank as a 3D one of depth 1, which filters each slice of a stack alone."""
    if isinstance(bank, FilterBank):
        return FilterBank(bank.filters[:, None])
    return SeparableBank([np.ones((bank.rank, 1)), *bank.factors], bank.weights)


def first_filters(bank: Bank) -> np.ndarray:
    """Return the first few filters in full, for a picture. All might not fit in memory."""
    if isinstance(bank, FilterBank):
        return bank.filters[:MAX_SHOWN]
    if bank.weights is None:
        return full_filters(SeparableBank([factor[:MAX_SHOWN] for factor in bank.factors]))
    return full_filters(SeparableBank(bank.factors, bank.weights[:MAX_SHOWN]))


def _card(bank: Bank) -> str:
    rows = {"shown": f"the first {MAX_SHOWN}"} if len(bank) > MAX_SHOWN else {}
    return card(repr(bank).strip("<>"), rows, coloured_mosaic(first_filters(bank)))


def _size_text(size: Shape) -> str:
    return "×".join(map(str, size))


def bank_to_archive(bank: Bank) -> Archive:
    """The contents of the bank's file."""
    if isinstance(bank, FilterBank):
        return Archive("filter_bank", {"history": bank.history}, {"filters": bank.filters})
    arrays = {f"factor{axis}": factor for axis, factor in enumerate(bank.factors)}
    if bank.weights is not None:
        arrays["weights"] = bank.weights
    meta: dict[str, object] = {"history": bank.history} if bank.history else {}
    meta |= {"ndim": bank.ndim, "combined": bank.weights is not None, "error": bank.error}
    return Archive("separable_bank", meta, arrays)


def bank_from_archive(archive: Archive) -> Bank:
    """The bank that a file holds."""
    meta, arrays = archive.meta, archive.arrays
    if archive.kind == "filter_bank":
        return FilterBank(arrays["filters"], history=meta["history"])
    if archive.kind == "separable_bank":
        factors = [arrays[f"factor{axis}"] for axis in range(meta["ndim"])]
        weights = arrays["weights"] if meta["combined"] else None
        return SeparableBank(factors, weights, error=meta["error"], history=meta.get("history", ()))
    raise InputError(f"it holds a {archive.kind!r}, which this sepdask does not know")
