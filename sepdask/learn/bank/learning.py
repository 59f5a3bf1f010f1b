"""Learn a filter bank: workers code their patches, the client sums their statistics and updates."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np
from distributed import Client

from sepdask.cluster.executor import Partitions
from sepdask.cluster.progress import progress as progress_bar
from sepdask.errors import InputError
from sepdask.filters.archive import StrPath
from sepdask.filters.banks import FilterBank
from sepdask.geometry import Shape
from sepdask.io.image.image import Image
from sepdask.learn.bank.checkpoint import BankState, Checkpoint
from sepdask.learn.bank.coders import Coders
from sepdask.learn.bank.descent import Descent, unit
from sepdask.learn.bank.patches import patch_shape, sample_patches
from sepdask.learn.bank.preparation import squared_distances
from sepdask.learn.sampling.blocks import Area

# Partitions follow from the bank alone, so that the result does not depend on the cluster.
_MIN_PARTITIONS = 8
_VOXELS_PER_PARTITION = 2**18
_VOXELS_PER_TAP = 20
_MIN_PATCHES = 32
_ITERATIONS = 45
_SEARCH_EVERY = 3
_TIDY_EVERY = 9
_TOLERANCE = 1e-3
# The nuclear norm's weight in each iteration of Eq. 2. Filters have rank one in those after.
_NUCLEAR_WEIGHTS = np.geomspace(0.02, 2, _ITERATIONS - _TIDY_EVERY).tolist()
# A filter is dead if it is used this little, relative to the median filter.
_DEAD_USAGE = 0.01
# Where `fade_edges` halves a tap, as a fraction of the filter's size.
_FOCUS_WIDTH = 0.1


def learn_bank(
    client: Client,
    sources: Sequence[Image],
    masks: Sequence[Image | None],
    *,
    channels: Sequence[int],
    n_filters: int,
    size: Shape,
    seed: int,
    separable: bool = False,
    within: Sequence[Area] | None = None,
    checkpoint: StrPath | None = None,
    progress: bool = False,
) -> FilterBank:
    """Learn ``n_filters`` of ``size`` from checked sources, with one mask or None for each.

    Only the areas ``within`` are read, if there are any.
    If ``separable``, the filters have rank one, though they are written out in full.
    For a classifier's features, pass the result through `fade_edges` before approximating it.
    """
    file = None
    if checkpoint is not None:
        fingerprint = {
            "images": [source.fingerprint() for source in sources],
            "masks": [None if mask is None else mask.fingerprint() for mask in masks],
            "channel": list(channels),
            "n_filters": n_filters,
            "size": size,
            "seed": seed,
            "separable": separable,
        }
        file = Checkpoint(checkpoint, fingerprint)

    if file is not None and (saved := file.load()) is not None:
        state, partitions = saved
        coders = Coders(Partitions.scatter(client, partitions))
    else:
        rng = np.random.default_rng(seed)
        patches = _sample(client, sources, masks, channels, n_filters, size, rng, within)
        if not patches:
            raise InputError(
                "Every patch that was sampled is constant, masked or not finite, so no filters "
                "can be learned. Check the channel and the masks, or give a crop that holds the "
                "specimen."
            )
        coders = Coders.of_patches(patches)
        state = first_state(coders, n_filters, size, rng)
        if file is not None:
            file.save(state, coders.fetch())

    with progress_bar("Learning filters", _ITERATIONS, show=progress) as advance:
        advance(len(state.history))
        while not state.finished:
            iterate(state, coders, separable=separable)
            if file is not None and len(state.history) % _TIDY_EVERY == 0:
                file.save(state, coders.fetch())
            advance(1)
        advance(_ITERATIONS - len(state.history))
    most_used_first = np.argsort(-state.usage, kind="stable")
    return FilterBank(state.descent.filters[most_used_first], history=state.history)


def first_state(coders: Coders, n_filters: int, size: Shape, rng: np.random.Generator) -> BankState:
    filters = coders.propose(np.zeros((1, *size), np.float32), n_filters, rng)
    return BankState(Descent.starting_at(filters), rng, [], np.zeros(n_filters))


def iterate(state: BankState, coders: Coders, *, separable: bool = False) -> None:
    """Improve the codes and then the filters, and bring ``state`` up to date."""
    descent, iteration = state.descent, len(state.history) + 1
    step = descent.next_step(search=iteration % _SEARCH_EVERY == 1)
    sums = coders.improve(step)
    state.history.append(sums.objective)
    state.usage = sums.usage
    descent.update(sums, nuclear_weight=_nuclear_weight(iteration) if separable else 0.0)
    if iteration % _TIDY_EVERY:
        return
    descent.recentre()
    # While the nuclear norm's weight rises, a flat objective does not mean that all is done.
    state.finished = iteration >= _ITERATIONS or (not separable and _has_converged(state.history))
    dead = sums.usage <= _DEAD_USAGE * np.median(sums.usage)
    if dead.any() and not state.finished:
        descent.restart(dead, coders.propose(step.filters, int(dead.sum()), state.rng))


def fade_edges(bank: FilterBank) -> FilterBank:
    """Fade each filter away from its middle, to make features for classifying that one voxel.

    A separable basis of low rank then spends itself on fine detail near the voxel, and keeps only
    coarse context further out.
    """
    spread = squared_distances(bank.size, _FOCUS_WIDTH)
    return FilterBank(unit(bank.filters / (1 + spread)), history=bank.history)


def _sample(
    client: Client,
    sources: Sequence[Image],
    masks: Sequence[Image | None],
    channels: Sequence[int],
    n_filters: int,
    size: Shape,
    rng: np.random.Generator,
    within: Sequence[Area] | None = None,
) -> Partitions:
    """Sample enough patches for the bank, as a list for each partition."""
    shape = patch_shape(size, sources)
    voxels = _VOXELS_PER_TAP * n_filters * math.prod(size)
    return sample_patches(
        client,
        sources,
        masks,
        channels=channels,
        size=size,
        shape=shape,
        count=max(_MIN_PATCHES, voxels // math.prod(shape)),
        partitions=max(_MIN_PARTITIONS, voxels // _VOXELS_PER_PARTITION),
        rng=rng,
        within=within,
    )


def _nuclear_weight(iteration: int) -> float:
    return _NUCLEAR_WEIGHTS[iteration - 1] if iteration <= len(_NUCLEAR_WEIGHTS) else math.inf


def _has_converged(history: list[float]) -> bool:
    before = min(history[:-_TIDY_EVERY], default=math.inf)
    return before - history[-1] <= _TOLERANCE * history[-1]
