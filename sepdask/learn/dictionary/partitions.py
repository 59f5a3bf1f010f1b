"""The workers' half of learning a dictionary: coding the patches that they hold."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from distributed import Client

from sepdask.cluster.executor import hold, map_held
from sepdask.learn.dictionary.updates import Factors, Products, exact_update, summed_update
from sepdask.models.denoising.dictionaries import AnyDictionary, Codes

# The most atoms that one iteration replaces.
_SPARES = 32


class Team:
    """Runs functions on a cluster's workers, or with no client at once and in this process."""

    def __init__(self, client: Client | None) -> None:
        self._client = client

    def hold(self, values: Sequence[Any]) -> list[Any]:
        return list(values) if self._client is None else hold(self._client, values)

    def keep(
        self,
        function: Callable[..., Any],
        items: Sequence[Any],
        held: Sequence[Any],
        *,
        spread: bool = False,
    ) -> list[Any]:
        """``function(item, value)`` for each pair, left where it is made.

        That is where ``value`` is, unless the results are to be ``spread`` over all the workers.
        """
        if self._client is None:
            return self.fetch(function, items, held)
        workers = sorted(self._client.nthreads()) if spread else []
        return [
            self._client.submit(
                _Bound(function, item),
                value,
                pure=False,
                workers=[workers[n % len(workers)]] if workers else None,
                allow_other_workers=bool(workers),
            )
            for n, (item, value) in enumerate(zip(items, held, strict=True))
        ]

    def fetch(
        self, function: Callable[..., Any], items: Sequence[Any], held: Sequence[Any]
    ) -> list[Any]:
        """``function(item, value)`` for each pair, brought here."""
        if self._client is None:
            return [function(item, value) for item, value in zip(items, held, strict=True)]
        return map_held(self._client, function, items, held)


class _Bound:
    """A function with its first argument, in which Dask must not look for tasks."""

    def __init__(self, function: Callable[..., Any], item: Any) -> None:
        self._function, self._item = function, item
        self.__name__ = function.__name__.strip("_")

    def __call__(self, value: Any) -> Any:
        return self._function(self._item, value)


@dataclass(frozen=True)
class Coding:
    """A dictionary, and when to stop adding its atoms to a patch."""

    dictionary: AnyDictionary
    sparsity: int | None
    error: float | None


@dataclass(frozen=True)
class Survey:
    """How well some patches were coded. ``spares`` would make good atoms, the neediest first."""

    n_patches: int
    squared_error: float
    usage: np.ndarray
    spares: np.ndarray
    needs: np.ndarray

    def __add__(self, other: Survey) -> Survey:
        needs = np.concatenate([self.needs, other.needs])
        kept = np.argsort(-needs, kind="stable")[:_SPARES]
        return Survey(
            self.n_patches + other.n_patches,
            self.squared_error + other.squared_error,
            self.usage + other.usage,
            np.concatenate([self.spares, other.spares])[kept],
            needs[kept],
        )


class SummedRounds:
    """One round trip an iteration: each partition sends back sums the size of the dictionary."""

    def __init__(self, team: Team, partitions: Sequence[Any]) -> None:
        self._team, self._partitions = team, partitions

    def improve(self, coding: Coding) -> tuple[Factors, Survey]:
        results = self._team.fetch(_summarise, [coding] * len(self._partitions), self._partitions)
        # Summed in order, so that the result does not depend on the number of workers.
        products, survey = (functools.reduce(operator.add, r) for r in zip(*results, strict=True))
        return summed_update(coding.dictionary, products), survey


class ExactRounds:
    """All workers code. Each atom's update needs the one before, so one worker makes them all."""

    def __init__(self, team: Team, partitions: Sequence[Any]) -> None:
        self._team, self._partitions = team, partitions
        self._patches = team.keep(_join, [None], [list(partitions)])[0]

    def improve(self, coding: Coding) -> tuple[Factors, Survey]:
        codes = self._team.keep(_code, [coding] * len(self._partitions), self._partitions)
        return self._team.fetch(_sweep, [coding], [[self._patches, *codes]])[0]


def _join(_: None, partitions: list[np.ndarray]) -> np.ndarray:
    return np.concatenate(partitions)


def _code(coding: Coding, patches: np.ndarray) -> Codes:
    return coding.dictionary.code(patches, sparsity=coding.sparsity, error=coding.error)


def _summarise(coding: Coding, patches: np.ndarray) -> tuple[Products, Survey]:
    patches = np.require(patches, requirements=["C", "A", "W"])
    codes = _code(coding, patches)
    residuals = patches - coding.dictionary.decode(codes)
    products = Products.of(patches, codes, len(coding.dictionary))
    return products, _survey(coding, patches, codes, residuals)


def _sweep(coding: Coding, held: list[Any]) -> tuple[Factors, Survey]:
    patches, *parts = held
    lengths = np.concatenate([[0], *(np.diff(part.starts) for part in parts)])
    codes = Codes(
        np.cumsum(lengths),
        np.concatenate([part.indices for part in parts]),
        np.concatenate([part.values for part in parts]),
    )
    residuals = patches - coding.dictionary.decode(codes)
    survey = _survey(coding, patches, codes, residuals)
    flat = residuals.reshape(len(patches), -1).astype(float)
    return exact_update(coding.dictionary, codes, flat)[0], survey


def _survey(coding: Coding, patches: np.ndarray, codes: Codes, residuals: np.ndarray) -> Survey:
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
    return Survey(len(patches), float(errors.sum()), usage, spares[neediest], needs[neediest])
