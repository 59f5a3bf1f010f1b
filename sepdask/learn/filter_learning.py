"""Learn a filter bank: workers code their patches, the client sums their statistics and updates."""

from __future__ import annotations

import functools
import math
import operator
import warnings
from collections.abc import Sequence

import numpy as np
from distributed import Client, Future
from scipy import ndimage

from sepdask.engine.progress import progress as progress_bar
from sepdask.errors import SepdaskWarning
from sepdask.filters.banks import FilterBank
from sepdask.geometry import Shape
from sepdask.io.source import Source
from sepdask.learn.patches import patch_shape, sample_patches
from sepdask.learn.preparation import squared_distances
from sepdask.learn.sparse_coding import Partition, Step, Sums, improve, propose_filters

# Fixed, and summed in order, so that the result does not depend on the number of workers.
_PARTITIONS = 8
_VOXELS_PER_TAP = 20
_FEWEST_PATCHES = 32
_ITERATIONS = 45
_SEARCH_EVERY = 3
_TIDY_EVERY = 9
_MOMENTUM = 0.7
_TOLERANCE = 1e-3
# A filter is dead if it is used this little, relative to the median filter.
_DEAD_USAGE = 0.01
# Where `focused` halves a tap, as a fraction of the filter's size.
_FOCUS_WIDTH = 0.1


def learn_bank(
    client: Client,
    sources: Sequence[Source],
    masks: Sequence[Source | None],
    *,
    channels: Sequence[int],
    n_filters: int,
    size: Shape,
    seed: int,
    progress: bool = False,
) -> FilterBank:
    """Learn ``n_filters`` of ``size`` from checked sources, with one mask or None for each.

    For a classifier's features, pass the result through `focused` before approximating it.
    """
    rng = np.random.default_rng(seed)
    shape = patch_shape(size, sources)
    voxels = _VOXELS_PER_TAP * n_filters * math.prod(size)
    patches = sample_patches(
        client,
        sources,
        masks,
        channels=channels,
        size=size,
        shape=shape,
        count=max(_FEWEST_PATCHES, voxels // math.prod(shape)),
        partitions=_PARTITIONS,
        rng=rng,
    )
    if not patches:
        warnings.warn(
            "Every patch that was sampled is constant, masked or not finite, so the filters are "
            "random. Check the channel and the masks, or give a crop that holds the specimen.",
            SepdaskWarning,
            stacklevel=2,
        )
        return FilterBank(_unit(rng.standard_normal((n_filters, *size))))
    return fit_filters(client, patches, n_filters, size, rng, progress=progress)


def fit_filters(
    client: Client,
    patches: Sequence[Future],
    n_filters: int,
    size: Shape,
    rng: np.random.Generator,
    *,
    progress: bool = False,
) -> FilterBank:
    """Minimise the sparse coding objective over ``patches``: a list of them for each partition."""
    coders = _Coders(client, patches, rng)
    descent = _Descent(coders.propose(np.zeros((1, *size), np.float32), n_filters))
    history: list[float] = []
    with progress_bar("Learning filters", _ITERATIONS, show=progress) as advance:
        for iteration in range(1, _ITERATIONS + 1):
            step = descent.next_step(search=iteration % _SEARCH_EVERY == 1)
            sums = coders.improve(step)
            history.append(sums.objective)
            descent.update(sums)
            advance(1)
            if iteration % _TIDY_EVERY:
                continue
            if iteration == _ITERATIONS or _has_converged(history):
                advance(_ITERATIONS - iteration)
                break
            descent.recentre()
            dead = sums.usage <= _DEAD_USAGE * np.median(sums.usage)
            if dead.any():
                descent.restart(dead, coders.propose(step.filters, int(dead.sum())))
    descent.recentre()
    most_used_first = np.argsort(-sums.usage, kind="stable")
    return FilterBank(descent.filters[most_used_first], history=history)


def focused(bank: FilterBank) -> FilterBank:
    """Fade each filter away from its middle, to make features for classifying that one voxel.

    A separable basis of low rank then spends itself on fine detail near the voxel, and keeps only
    coarse context further out.
    """
    spread = squared_distances(bank.size, _FOCUS_WIDTH)
    return FilterBank(_unit(bank.filters / (1 + spread)), history=bank.history)


def _has_converged(history: list[float]) -> bool:
    before = min(history[:-_TIDY_EVERY], default=math.inf)
    return before - history[-1] <= _TOLERANCE * history[-1]


class _Coders:
    """The partitions, which stay on the workers. Only arrays the size of the bank come and go."""

    def __init__(self, client: Client, patches: Sequence[Future], rng: np.random.Generator) -> None:
        self._client, self._rng = client, rng
        self._partitions = client.map(Partition.uncoded, patches, pure=False)

    def improve(self, step: Step) -> Sums:
        held = self._hold(step)
        self._partitions = self._client.map(improve, self._partitions, step=held, pure=False)
        sums = self._client.map(operator.attrgetter("sums"), self._partitions, pure=False)
        return functools.reduce(operator.add, self._client.gather(sums))

    def propose(self, filters: np.ndarray, count: int) -> np.ndarray:
        """``count`` new filters, cut from what ``filters`` leave unexplained."""
        held = self._hold(filters)
        owners = self._rng.permutation(len(self._partitions))
        shares = np.bincount(np.resize(owners, count), minlength=len(owners)).tolist()
        futures = [
            self._client.submit(
                propose_filters, partition, held, share, int(self._rng.integers(2**63)), pure=False
            )
            for partition, share in zip(self._partitions, shares, strict=True)
            if share
        ]
        windows = np.concatenate(self._client.gather(futures))
        # A little noise tells apart filters that were cut from the same place.
        return _unit(_unit(windows) + 0.05 * _unit(self._rng.standard_normal(windows.shape)))

    def _hold(self, value: object) -> Future:
        """Send ``value`` once. Unlike a scattered one, it outlives the death of a worker."""
        return self._client.submit(_identity, value, pure=False)


def _identity(value: object) -> object:
    return value


class _Descent:
    """Projected gradient descent with momentum, on filters of norm 1."""

    def __init__(self, filters: np.ndarray) -> None:
        self.filters = filters
        self._velocity = np.zeros_like(filters)
        self._rate = 0.5
        self._objective = math.inf
        self._forget_changes()

    def next_step(self, *, search: bool) -> Step:
        step = Step(self.filters, self._shifts, self._restarted, search)
        self._forget_changes()
        return step

    def update(self, sums: Sums) -> None:
        if sums.objective > self._objective:
            self._rate /= 2
            self._velocity[...] = 0
        else:
            self._rate = min(1.1 * self._rate, 1.0)
        self._objective = sums.objective
        # Usage is the curvature along each tap, exactly so if a filter's atoms do not overlap.
        curvature = np.where(sums.usage > 0, sums.usage, np.inf)
        pull = sums.descent / curvature.reshape(-1, *[1] * (self.filters.ndim - 1))
        moved = _unit(self.filters + self._rate * pull + _MOMENTUM * self._velocity)
        self.filters, self._velocity = moved, moved - self.filters

    def recentre(self) -> None:
        """Shift each filter by whole taps to bring the centre of its energy to the middle."""
        middle = (np.array(self.filters.shape[1:]) - 1) / 2
        centres = np.array([ndimage.center_of_mass(np.square(taps)) for taps in self.filters])
        # A filter that sits half-way between two taps must not hop to and fro.
        shifts = np.where(np.abs(middle - centres) > 0.75, np.rint(middle - centres), 0).astype(int)
        if shifts.any():
            pairs = zip(self.filters, shifts, strict=True)
            self.filters = _unit(np.stack([ndimage.shift(f, by, order=0) for f, by in pairs]))
            self._shifts += shifts
            self._disturb(np.unique(np.nonzero(shifts)[0]))

    def restart(self, dead: np.ndarray, replacements: np.ndarray) -> None:
        self.filters = self.filters.copy()
        self.filters[dead] = replacements
        self._restarted |= dead
        self._disturb(dead)

    def _disturb(self, which: np.ndarray) -> None:
        """The next objective may rise, and it will not be the rate's fault."""
        self._velocity[which] = 0
        self._objective = math.inf

    def _forget_changes(self) -> None:
        self._shifts = np.zeros((len(self.filters), self.filters.ndim - 1), np.int64)
        self._restarted = np.zeros(len(self.filters), bool)


def _unit(filters: np.ndarray) -> np.ndarray:
    norms = np.sqrt(np.square(filters).sum(axis=tuple(range(1, filters.ndim)), keepdims=True))
    return (filters / np.where(norms > 0, norms, 1)).astype(np.float32)
