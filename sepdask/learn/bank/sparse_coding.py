"""Convolutional sparse coding of one partition of patches, and the sums that update the filters.

The objective is  ½ ‖valid · (patch - Σ filter_j * map_j)‖² + Σ ‖map_j‖₁,  summed over patches.
Maps are almost all zero, so a map is kept as a list of atoms: a filter, a place and an amplitude.
"""

from __future__ import annotations

import math
import sys
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy import fft, ndimage

from sepdask.geometry import Shape
from sepdask.kernels.sparse import atoms as kernels
from sepdask.learn.bank.preparation import Patch, local_energy, squared_distances

_SWEEPS = 2
_SWEEPS_AFTER_SEARCH = 3
_PROPOSAL_WIDTH = 1 / 6  # of the Gaussian that fades a new filter, as a fraction of its size
_BATCH_BYTES = 2**19  # of spectra transformed at once: few calls, yet inside the cache


@dataclass(frozen=True)
class Code:
    """The atoms of one patch. An atom's tap ``size // 2`` lies at its place."""

    filters: np.ndarray  # (n,) indices into the bank
    places: np.ndarray  # (n, ndim)
    amplitudes: np.ndarray  # (n,)

    @classmethod
    def empty(cls, ndim: int) -> Code:
        return cls(np.zeros(0, np.int64), np.zeros((0, ndim), np.int64), np.zeros(0, np.float32))

    def where(self, keep: np.ndarray) -> Code:
        return Code(self.filters[keep], self.places[keep], self.amplitudes[keep])


@dataclass(frozen=True)
class Sums:
    """The statistics of the patches from which the filters are updated."""

    objective: float
    descent: np.ndarray  # (J, *size): minus the objective's gradient
    usage: np.ndarray  # (J,): the sum of squared amplitudes

    def __add__(self, other: Sums) -> Sums:
        return Sums(
            self.objective + other.objective, self.descent + other.descent, self.usage + other.usage
        )


@dataclass(frozen=True)
class CodingStep:
    """The filters and settings that the partitions get for one iteration."""

    filters: np.ndarray  # (J, *size) float32, each of norm 1
    shifts: np.ndarray  # (J, ndim): how far each filter's taps have been moved since the last step
    restarted: np.ndarray  # (J,) bool: filters that are new, and whose atoms are void
    search: bool  # whether to look for new atoms, which costs more than all the rest


@dataclass(frozen=True)
class Partition:
    """Patches and their codes. Never modified, so that Dask may run any step again."""

    patches: Sequence[Patch]
    codes: Sequence[Code]
    sums: Sums | None = None

    def __sizeof__(self) -> int:
        """The size in bytes, from which Dask knows to run tasks where the partition is."""
        return sum(map(sys.getsizeof, self.patches))

    @classmethod
    def uncoded(cls, patches: Sequence[Patch]) -> Partition:
        return cls(patches, [Code.empty(patch.values.ndim) for patch in patches])


def improve(partition: Partition, step: CodingStep) -> Partition:
    """Improve the codes for ``step.filters``, and compute the statistics for the update."""
    bank = _Bank(step.filters)
    shape = partition.patches[0].values.shape
    correlator = _Correlator(step.filters, shape) if step.search else None
    descent, usage = np.zeros_like(bank.taps), np.zeros(len(step.filters))
    objective = 0.0
    codes = []
    for patch, previous in zip(partition.patches, partition.codes, strict=True):
        fit = _Fit(patch, _carried_over(previous, step, shape), bank)
        fit.descend(_SWEEPS)
        if correlator is not None:
            fit.add(correlator.candidate_atoms(fit.residual))
            fit.descend(_SWEEPS_AFTER_SEARCH)
        fit.add_descent_to(descent)
        usage += np.bincount(fit.code.filters, fit.code.amplitudes**2, len(usage))
        objective += fit.objective
        codes.append(fit.code)
    return Partition(partition.patches, codes, Sums(objective, bank.unpadded(descent), usage))


def propose_filters(partition: Partition, filters: np.ndarray, count: int, seed: int) -> np.ndarray:
    """Return (count, *size) new filters: windows on the residual, faded at their edges."""
    rng = np.random.default_rng(seed)
    size, bank = filters.shape[1:], _Bank(filters)
    fade = np.exp(-0.5 * squared_distances(size, _PROPOSAL_WIDTH))
    owners = rng.integers(len(partition.patches), size=count)
    windows = []
    for owner, repeats in zip(*np.unique(owners, return_counts=True), strict=True):
        fit = _Fit(partition.patches[owner], partition.codes[owner], bank)
        odds = local_energy(fit.residual, size) * np.square(fit.residual) + np.finfo(float).tiny
        padded = np.pad(fit.residual, _overhang(size))
        views = np.lib.stride_tricks.sliding_window_view(padded, size)
        chosen = rng.choice(odds.size, repeats, p=odds.ravel() / odds.sum())
        windows.append(views[np.unravel_index(chosen, odds.shape)] * fade)
    return np.concatenate(windows)


def _overhang(size: Shape) -> list[tuple[int, int]]:
    """How far an atom can reach past each end of each axis of its patch."""
    return [(taps // 2, (taps - 1) // 2) for taps in size]


def _carried_over(code: Code, step: CodingStep, shape: Shape) -> Code:
    """Move atoms against their filters' shifts, so that the reconstruction is unchanged."""
    places = code.places - step.shifts[code.filters]
    keep = ((places >= 0) & (places < shape)).all(axis=1) & ~step.restarted[code.filters]
    return Code(code.filters, places, code.amplitudes).where(keep)


class _Bank:
    """Filters as the kernels want them: (J, rows, width), each row a whole number of vectors."""

    def __init__(self, filters: np.ndarray) -> None:
        self.size = filters.shape[1:]
        self.spare = -self.size[-1] % kernels.ROW_MULTIPLE
        rows = filters.reshape(len(filters), -1, self.size[-1])
        self.taps = np.ascontiguousarray(np.pad(rows, [(0, 0), (0, 0), (0, self.spare)]), "f4")

    def unpadded(self, taps: np.ndarray) -> np.ndarray:
        return np.ascontiguousarray(taps[..., : self.size[-1]]).reshape(-1, *self.size)


class _Fit:
    """A patch, a code, and the residual between them on a canvas with room for overhang."""

    def __init__(self, patch: Patch, code: Code, bank: _Bank) -> None:
        self.code, self._taps = code, bank.taps
        margins = _overhang(bank.size)
        margins[-1] = (margins[-1][0], margins[-1][1] + bank.spare)
        shape = patch.values.shape
        self._shape = tuple(n + a + b for n, (a, b) in zip(shape, margins, strict=True))
        interior = tuple(slice(a, a + n) for n, (a, _) in zip(shape, margins, strict=True))
        self._canvas, self._valid = np.zeros((2, math.prod(self._shape)), np.float32)
        self._valid.reshape(self._shape)[interior] = patch.valid
        self.residual = self._canvas.reshape(self._shape)[interior]
        self.residual[...] = patch.values
        self._rows = self._flat(np.indices((*bank.size[:-1], 1)).reshape(len(shape), -1).T)
        self._layout = (self._canvas, self._valid, self._rows, self._taps)
        filters, starts, amplitudes = self._atoms()
        kernels.draw(*self._layout, filters, starts, -amplitudes)

    @property
    def objective(self) -> float:
        misfit = np.square(self.residual).sum(dtype=float)
        return float(misfit / 2 + np.abs(self.code.amplitudes).sum(dtype=float))

    def descend(self, sweeps: int) -> None:
        """Coordinate descent on the amplitudes; atoms that end at zero are dropped."""
        filters, starts, amplitudes = self._atoms()
        amplitudes = amplitudes.copy()
        scratch = np.empty(kernels.ROW_MULTIPLE, np.float32)
        for _ in range(sweeps):
            kernels.sweep(*self._layout, filters, starts, amplitudes, scratch)
        self.code = Code(filters, self.code.places, amplitudes).where(amplitudes != 0)

    def add(self, new: Code) -> None:
        """Add the atoms of ``new`` with amplitude zero, unless they are present already."""
        ours, theirs = (
            self._flat(c.places) * len(self._taps) + c.filters for c in (self.code, new)
        )
        new = new.where(~np.isin(theirs, ours))
        self.code = Code(
            np.concatenate([new.filters, self.code.filters]),
            np.concatenate([new.places, self.code.places]),
            np.concatenate([new.amplitudes, self.code.amplitudes]),
        )

    def add_descent_to(self, descent: np.ndarray) -> None:
        kernels.accumulate(self._canvas, self._rows, descent, *self._atoms())

    def _atoms(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        return self.code.filters, self._flat(self.code.places), self.code.amplitudes

    def _flat(self, places: np.ndarray) -> np.ndarray:
        return np.ravel_multi_index(tuple(places.T), self._shape)


class _Correlator:
    """Correlates residuals of one shape with every filter, by FFT."""

    def __init__(self, filters: np.ndarray, shape: Shape) -> None:
        self._shape, self._size = shape, filters.shape[1:]
        # Half a filter of zeros is enough: both ends of an axis overhang into the same gap.
        self._period = [
            fft.next_fast_len(max(n + taps // 2, taps), real=True)
            for n, taps in zip(shape, self._size, strict=True)
        ]
        self._spectra = fft.rfftn(filters, self._period).conj()
        self._batch = max(1, _BATCH_BYTES // self._spectra[0].nbytes)

    def candidate_atoms(self, residual: np.ndarray) -> Code:
        """Return the atoms that lower the objective more than their neighbours, best first."""
        padded = np.pad(residual, [(taps // 2, 0) for taps in self._size])
        spectrum = fft.rfftn(padded, self._period)
        strength, best = np.zeros(residual.size, np.float32), np.zeros(residual.size, np.int32)
        rows = (-1, self._shape[-1])
        for first in range(0, len(self._spectra), self._batch):
            responses = self._inverse(spectrum * self._spectra[first : first + self._batch])
            kernels.keep_strongest(responses, first, strength.reshape(rows), best.reshape(rows))
        peaks = ndimage.maximum_filter(strength.reshape(self._shape), size=3).ravel()
        found = np.flatnonzero((strength == peaks) & (strength > 1))
        found = found[np.argsort(-strength[found], kind="stable")]
        places = np.stack(np.unravel_index(found, self._shape), axis=1)
        return Code(best[found].astype(np.int64), places, np.zeros(len(found), np.float32))

    def _inverse(self, spectra: np.ndarray) -> np.ndarray:
        """Return the inverse FFT as (filters, rows, period), cropping each axis to save work."""
        for axis, length in enumerate(self._shape[:-1], start=1):
            spectra = fft.ifft(spectra, axis=axis, overwrite_x=True)
            spectra = spectra[(slice(None),) * axis + (slice(length),)]
        return fft.irfft(spectra, self._period[-1]).reshape(len(spectra), -1, self._period[-1])
