"""The workers' half of learning filters, as the client sees it."""

from __future__ import annotations

import functools
import operator
from collections.abc import Sequence

import numpy as np
from distributed import Client, Future

from sepdask.cluster.monitor import gather
from sepdask.learn.bank.descent import unit
from sepdask.learn.bank.sparse_coding import CodingStep, Partition, Sums, improve, propose_filters


class Coders:
    """The partitions, which stay on the workers. Only arrays the size of the bank come and go."""

    def __init__(self, client: Client, partitions: Sequence[Future]) -> None:
        self._client, self._partitions = client, partitions

    @classmethod
    def of_patches(cls, client: Client, patches: Sequence[Future]) -> Coders:
        """``patches`` has a list of them for each partition."""
        return cls(client, client.map(Partition.uncoded, patches, pure=False))

    @classmethod
    def restored(cls, client: Client, partitions: Sequence[Partition]) -> Coders:
        return cls(client, [_hold(client, partition) for partition in partitions])

    def fetch(self) -> list[Partition]:
        """Copy the patches and their codes to the client."""
        return gather(self._client, self._partitions)

    def improve(self, step: CodingStep) -> Sums:
        held = _hold(self._client, step)
        self._partitions = self._client.map(improve, self._partitions, step=held, pure=False)
        sums = self._client.map(operator.attrgetter("sums"), self._partitions, pure=False)
        # Summed in order, so that the result does not depend on the number of workers.
        return functools.reduce(operator.add, gather(self._client, sums))

    def propose(self, filters: np.ndarray, count: int, rng: np.random.Generator) -> np.ndarray:
        """``count`` new filters, cut from what ``filters`` leave unexplained."""
        held = _hold(self._client, filters)
        owners = rng.permutation(len(self._partitions))
        shares = np.bincount(np.resize(owners, count), minlength=len(owners)).tolist()
        futures = [
            self._client.submit(
                propose_filters, partition, held, share, int(rng.integers(2**63)), pure=False
            )
            for partition, share in zip(self._partitions, shares, strict=True)
            if share
        ]
        windows = np.concatenate(gather(self._client, futures))
        # A little noise tells apart filters that were cut from the same place.
        return unit(unit(windows) + 0.05 * unit(rng.standard_normal(windows.shape)))


def _hold(client: Client, value: object) -> Future:
    """Send ``value`` once. Unlike a scattered one, it outlives the death of a worker."""
    # Bound to a function, because Dask would search an argument's fields for tasks.
    return client.submit(_Constant(value), pure=False)


class _Constant:
    __name__ = "hold"

    def __init__(self, value: object) -> None:
        self._value = value

    def __call__(self) -> object:
        return self._value
