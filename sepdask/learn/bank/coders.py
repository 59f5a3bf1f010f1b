"""Sparse coding of a filter bank's training patches, on the workers."""

from __future__ import annotations

import numpy as np

from sepdask.cluster.executor import Partitions
from sepdask.learn.bank.descent import unit
from sepdask.learn.bank.sparse_coding import CodingStep, Partition, Sums, improve, propose_filters


class Coders:
    """Patches and their codes, which stay on the workers. Only bank-sized arrays come and go."""

    def __init__(self, partitions: Partitions) -> None:
        self._partitions = partitions

    @classmethod
    def of_patches(cls, patches: Partitions) -> Coders:
        """Start with no codes. Each partition of ``patches`` is a list of them."""
        return cls(patches.apply(Partition.uncoded))

    def fetch(self) -> list[Partition]:
        """Copy the patches and their codes to the client."""
        return self._partitions.gather()

    def improve(self, step: CodingStep) -> Sums:
        """Improve the codes, and return the sums that update the filters."""
        self._partitions = self._partitions.apply(improve, step=step)
        return self._partitions.sum(_sums)

    def propose(self, filters: np.ndarray, count: int, rng: np.random.Generator) -> np.ndarray:
        """Return ``count`` new filters, cut from what ``filters`` leave unexplained."""
        owners = rng.permutation(len(self._partitions))
        shares = np.bincount(np.resize(owners, count))
        used = np.flatnonzero(shares)
        seeds = [int(rng.integers(2**63)) for _ in used]
        chosen = self._partitions.take(used)
        windows = np.concatenate(
            chosen.map(_propose, shares[used].tolist(), seeds, filters=filters)
        )
        # A little noise tells apart filters that were cut from the same place.
        return unit(unit(windows) + 0.05 * unit(rng.standard_normal(windows.shape)))


def _sums(partition: Partition) -> Sums | None:
    return partition.sums


def _propose(partition: Partition, count: int, seed: int, filters: np.ndarray) -> np.ndarray:
    return propose_filters(partition, filters, count, seed)
