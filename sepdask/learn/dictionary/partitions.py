"""Sparse coding of a dictionary's training patches, on the workers."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from sepdask.cluster.executor import Partitions
from sepdask.learn.dictionary.updates import Factors, Products, exact_update, summed_update
from sepdask.models.denoising.dictionaries import AnyDictionary, Codes

# The most atoms that one iteration replaces.
_SPARES = 32


@dataclass(frozen=True)
class Coding:
    """A dictionary, with the stopping rule for coding a patch."""

    dictionary: AnyDictionary
    sparsity: int | None
    error: float | None


@dataclass(frozen=True)
class CodingStats:
    """Statistics of coded patches. ``spares`` are candidate atoms, by descending ``needs``."""

    n_patches: int
    squared_error: float
    usage: np.ndarray
    spares: np.ndarray
    needs: np.ndarray

    def __add__(self, other: CodingStats) -> CodingStats:
        needs = np.concatenate([self.needs, other.needs])
        kept = np.argsort(-needs, kind="stable")[:_SPARES]
        return CodingStats(
            self.n_patches + other.n_patches,
            self.squared_error + other.squared_error,
            self.usage + other.usage,
            np.concatenate([self.spares, other.spares])[kept],
            needs[kept],
        )


class SummedRounds:
    """Updates all atoms at once, from sums the size of the dictionary that partitions return."""

    def __init__(self, partitions: Partitions) -> None:
        self._partitions = partitions

    def improve(self, coding: Coding) -> tuple[Factors, CodingStats]:
        products, stats = self._partitions.sum(_summarise, coding=coding)
        return summed_update(coding.dictionary, products), stats


class ExactRounds:
    """Codes on all workers, and updates the atoms on one, as each update needs the one before."""

    def __init__(self, partitions: Partitions) -> None:
        self._partitions = partitions
        self._patches = partitions.take([range(len(partitions))]).apply(np.concatenate)

    def improve(self, coding: Coding) -> tuple[Factors, CodingStats]:
        inputs = self._patches + self._partitions.apply(_code, coding=coding)
        return inputs.take([range(len(inputs))]).map(_sweep, coding=coding)[0]


def _code(patches: np.ndarray, coding: Coding) -> Codes:
    return coding.dictionary.code(patches, sparsity=coding.sparsity, error=coding.error)


def _summarise(patches: np.ndarray, coding: Coding) -> tuple[Products, CodingStats]:
    patches = np.require(patches, requirements=["C", "A", "W"])
    codes = _code(patches, coding)
    residuals = patches - coding.dictionary.decode(codes)
    products = Products.of(patches, codes, len(coding.dictionary))
    return products, _coding_stats(coding, patches, codes, residuals)


def _sweep(inputs: list[Any], coding: Coding) -> tuple[Factors, CodingStats]:
    patches, *parts = inputs
    lengths = np.concatenate([[0], *(np.diff(part.starts) for part in parts)])
    codes = Codes(
        np.cumsum(lengths),
        np.concatenate([part.indices for part in parts]),
        np.concatenate([part.values for part in parts]),
    )
    residuals = patches - coding.dictionary.decode(codes)
    stats = _coding_stats(coding, patches, codes, residuals)
    flat = residuals.reshape(len(patches), -1).astype(float)
    return exact_update(coding.dictionary, codes, flat)[0], stats


def _coding_stats(
    coding: Coding, patches: np.ndarray, codes: Codes, residuals: np.ndarray
) -> CodingStats:
    flat = residuals.reshape(len(patches), -1)
    errors = np.einsum("ip,ip->i", flat, flat, dtype=float)
    if coding.error:
        # All residuals are then mere noise, and a patch's cost is the atoms beyond its first.
        needs, spares = np.diff(codes.starts) - 1.0, patches
    else:
        needs, spares = errors, residuals
    neediest = np.argsort(-needs, kind="stable")[:_SPARES]
    neediest = neediest[needs[neediest] > 0]
    usage = np.bincount(codes.indices, minlength=len(coding.dictionary))
    return CodingStats(len(patches), float(errors.sum()), usage, spares[neediest], needs[neediest])
