"""Sample overlapping patches that rise above the noise, from a few blocks of any images."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import islice

import numpy as np
from distributed import Client
from numpy.lib.stride_tricks import sliding_window_view

from sepdask.cluster.executor import Partitions
from sepdask.geometry import Region, Shape
from sepdask.io.image.image import Image, read_mask
from sepdask.io.image.sampling import sample_boxes
from sepdask.kernels.constant import is_constant
from sepdask.learn.sampling.blocks import MAX_BLOCKS, MaskedImage, SampledBlock, choose_blocks

Transform = Callable[[np.ndarray], np.ndarray]

_BLOCKS_PER_ROUND = 16
_CANDIDATES_PER_PATCH = 4
_SEARCH_BOXES = {2: (512, 512), 3: (64, 64, 64)}
# Partitions follow from the sample alone, so that the result does not depend on the cluster.
_PARTITION_VOXELS = 2**21
_MIN_PARTITION = 2048
_MIN_PARTITIONS = 4
# A patch is clear of the noise if its energy is this many standard deviations above the noise's.
_CLEAR = 4.0
# Pursuit squares values in float32, where less than this vanishes.
_MIN_ENERGY = 1e-30


@dataclass(frozen=True)
class PatchCriteria:
    """Selects the patches of ``size`` whose energy about their mean exceeds ``error``."""

    size: Shape
    sigma: float
    error: float
    transform: Transform | None


def sample_partitions(
    client: Client | None,
    sources: Sequence[Image],
    masks: Sequence[Image | None],
    *,
    channels: Sequence[int],
    criteria: PatchCriteria,
    count: int,
    rng: np.random.Generator,
) -> Partitions:
    """Sample up to ``count`` patches less their means, as arrays spread over the workers.

    Patches that noise alone could have made are taken only if clear ones are too few, and
    further blocks are read only while they are.
    """
    blocks = choose_blocks(sources, channels, criteria.size, rng)
    quota = math.ceil(count * min(_CANDIDATES_PER_PATCH / min(len(blocks), _BLOCKS_PER_ROUND), 1))
    used = sorted({block.image for block in blocks})
    images = Partitions.scatter(client, [MaskedImage(sources[i], masks[i]) for i in used])
    samples = Partitions(client, [])
    found = np.zeros((0, 2), int)  # clear and faint patches in each sample
    while len(samples) < len(blocks) and found[:, 0].sum() < count:
        batch = blocks[len(samples) :][:_BLOCKS_PER_ROUND]
        faint = min(quota, max(count - found.sum(), 0))
        seeds = [int(rng.integers(2**63)) for _ in batch]
        new = images.take(used.index(block.image) for block in batch).apply(
            _sample_block, batch, seeds, spread=True, criteria=criteria, quotas=(quota, faint)
        )
        samples += new
        found = np.vstack([found, new.map(_count)])
        if len(samples) == len(blocks) == MAX_BLOCKS and not found.any():
            blocks += _search_for_specimen(sources[used[0]], masks[used[0]], used[0], channels)

    taken = np.zeros_like(found)
    for kind in range(2):
        number = min(count - taken.sum(), found[:, kind].sum())
        taken[:, kind] = rng.multivariate_hypergeometric(found[:, kind], number)
    runs = _split_evenly(taken, _count_partitions(int(taken.sum()), math.prod(criteria.size)))
    needed = samples.take([sample for sample, _, _ in run] for run in runs)
    return needed.apply(_collect, runs, spread=True)


def _search_for_specimen(
    source: Image, mask: Image | None, number: int, channels: Sequence[int]
) -> list[SampledBlock]:
    """Find non-empty blocks in an image so sparse that all random ones were empty."""
    shape = _SEARCH_BOXES[len(source.spatial_shape)]
    boxes = sample_boxes(source, shape, mask=mask, channels=channels, tries=MAX_BLOCKS)
    found = islice(boxes, _BLOCKS_PER_ROUND)
    return [SampledBlock(number, box.frame, c, box.region) for box in found for c in channels]


def _count_partitions(patches: int, voxels: int) -> int:
    few = min(_MIN_PARTITIONS, math.ceil(patches / _MIN_PARTITION))
    return min(few * math.ceil(patches * voxels / (_MIN_PARTITIONS * _PARTITION_VOXELS)), patches)


def _split_evenly(taken: np.ndarray, partitions: int) -> list[list[tuple[int, int, slice]]]:
    """For each of some equal partitions, the (sample, kind, rows) that make it up."""
    stops = np.cumsum(taken)
    starts = stops - taken.ravel()
    runs = []
    for number in range(partitions):
        low, high = (stops[-1] * n // partitions for n in (number, number + 1))
        first, last = np.maximum(starts, low) - starts, np.minimum(stops, high) - starts
        pieces = np.flatnonzero(first < last).tolist()
        runs.append([(*divmod(i, 2), slice(first[i], last[i])) for i in pieces])
    return runs


def _count(sample: list[np.ndarray]) -> list[int]:
    return [len(patches) for patches in sample]


def _collect(samples: list[list[np.ndarray]], run: list[tuple[int, int, slice]]) -> np.ndarray:
    return np.concatenate([h[kind][rows] for (_, kind, rows), h in zip(run, samples, strict=True)])


def _sample_block(
    image: MaskedImage,
    block: SampledBlock,
    seed: int,
    criteria: PatchCriteria,
    quotas: tuple[int, int],
) -> list[np.ndarray]:
    """Random patches that start in one block: the clear ones, and the faint ones."""
    size, voxels = criteria.size, math.prod(criteria.size)
    stop = np.minimum(np.add(block.region.stop, size) - 1, image.source.spatial_shape)
    region = Region(block.region.start, tuple(stop.tolist()))
    nothing = [np.empty((0, *size), np.float32)] * 2
    if np.less(region.shape, size).any():
        return nothing
    usable = read_mask(image.mask, region, block.frame)
    if not usable.any():
        return nothing
    data = image.source.read(region, channels=[block.channel], frame=block.frame)[0]
    if is_constant(data):
        return nothing
    data = data.astype(float)
    if criteria.transform is not None:
        data = np.array(criteria.transform(data), float)
    usable = usable & (np.abs(data) < 1e15)  # larger ones mark missing data, or would overflow
    if not usable.any():
        return nothing
    data[~usable] = data.flat[usable.argmax()]
    data -= data.flat[0]  # so that a large offset costs the energies no precision

    squares = _window_sums(np.square(data), size)
    energy = squares - np.square(_window_sums(data, size)) / voxels
    coded = energy > np.maximum(max(criteria.error, _MIN_ENERGY), 1e-13 * squares)
    if not usable.all():
        coded &= ~_window_sums(~usable, size)
    clear = coded & (energy > criteria.sigma**2 * (voxels + _CLEAR * math.sqrt(2 * voxels)))

    rng, windows = np.random.default_rng(seed), sliding_window_view(data, size)
    sample: list[np.ndarray] = []
    for kind, quota in zip((clear, coded & ~clear), quotas, strict=True):
        places = np.flatnonzero(kind)
        room = min(quota, len(places), quotas[0] - sum(map(len, sample)))
        patches = windows[np.unravel_index(rng.choice(places, room, replace=False), kind.shape)]
        patches -= patches.mean(axis=tuple(range(1, patches.ndim)), keepdims=True)
        sample.append(patches.astype(np.float32, order="C"))
    return sample


def _window_sums(values: np.ndarray, size: Shape) -> np.ndarray:
    """The sum of each whole window. Not a running sum, which one huge value would spoil."""
    for axis, side in enumerate(size):
        shifted = np.moveaxis(sliding_window_view(values, side, axis), -1, 0)
        values = shifted[0].copy()
        for more in shifted[1:]:
            values += more
    return values
