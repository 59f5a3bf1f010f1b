"""Find patches with structure in images of any size, reading only a sample of their blocks."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from distributed import Client

from sepdask.cluster.executor import Partitions
from sepdask.geometry import Grid, Shape
from sepdask.io.image.image import Image, read_mask
from sepdask.learn.bank.preparation import Patch, prepare
from sepdask.learn.sampling.blocks import MAX_BLOCKS, Area, MaskedImage, SampledBlock, choose_blocks

_BLOCKS_PER_ROUND = 32
_CANDIDATES_PER_PATCH = 4


@dataclass(frozen=True)
class _Candidate:
    """Item ``index`` of a list of patches that a worker holds."""

    harvest: Partitions
    index: int
    structure: float


def patch_shape(size: Shape, sources: Sequence[Image]) -> Shape:
    """Return a patch shape a few filters wide, in powers of two to tile common chunks."""
    filters_across = 3 if len(size) == 2 else 2
    extents = np.max([source.spatial_shape for source in sources], axis=0)
    sides = (max(16, 1 << (filters_across * taps - 1).bit_length()) for taps in size)
    return tuple(min(side, int(extent)) for side, extent in zip(sides, extents, strict=True))


def sample_patches(
    client: Client,
    sources: Sequence[Image],
    masks: Sequence[Image | None],
    *,
    channels: Sequence[int],
    size: Shape,
    shape: Shape,
    count: int,
    partitions: int,
    rng: np.random.Generator,
    within: Sequence[Area] | None = None,
) -> Partitions:
    """Choose up to ``count`` patches of ``shape``, prepared for filters of ``size``.

    Returns at most ``partitions`` lists of patches, which stay on the workers;
    none if all that was read is constant. Further blocks are read only while structure is scarce.
    """
    if within:
        every = [SampledBlock(i, frame, c, box) for i, frame, box in within for c in channels]
        blocks = [every[i] for i in rng.permutation(len(every))[:MAX_BLOCKS]]
    else:
        blocks = choose_blocks(sources, channels, shape, rng)
    quota = math.ceil(_CANDIDATES_PER_PATCH * count / min(len(blocks), _BLOCKS_PER_ROUND))
    used = sorted({block.image for block in blocks})
    images = Partitions.scatter(client, [MaskedImage(sources[i], masks[i]) for i in used])
    candidates: list[_Candidate] = []
    for first in range(0, len(blocks), _BLOCKS_PER_ROUND):
        batch = blocks[first : first + _BLOCKS_PER_ROUND]
        seeds = [int(rng.integers(2**63)) for _ in batch]
        harvests = images.take(used.index(block.image) for block in batch).apply(
            _patches_of_block, batch, seeds, spread=True, size=size, shape=shape, quota=quota
        )
        for number, structures in enumerate(harvests.map(_structure)):
            harvest = harvests.take([number])
            candidates += [_Candidate(harvest, i, value) for i, value in enumerate(structures)]
        candidates = _draw(candidates, count, rng)
        if sum(candidate.structure > 0 for candidate in candidates) == count:
            break
    groups = [range(i, len(candidates), partitions) for i in range(len(candidates))[:partitions]]
    chosen = sum((candidate.harvest for candidate in candidates), Partitions(client, []))
    indices = [[candidates[i].index for i in group] for group in groups]
    return chosen.take(groups).apply(_pick, indices, spread=True)


def _patches_of_block(
    image: MaskedImage, block: SampledBlock, seed: int, size: Shape, shape: Shape, quota: int
) -> list[Patch]:
    """Return up to ``quota`` random patches of one block, preferring those with structure."""
    inside = read_mask(image.mask, block.region, block.frame)
    if not inside.any():
        return []
    data = image.source.read(block.region, channels=[block.channel], frame=block.frame)[0]

    grid = Grid(block.region.shape, shape)
    structured: list[Patch] = []
    plain: list[Patch] = []
    for number in np.random.default_rng(seed).permutation(len(grid)).tolist():
        cell = grid[number].slices
        patch = prepare(data[cell], inside[cell], size, shape)
        if patch is not None:
            (structured if patch.structure > 0 else plain).append(patch)
        if len(structured) == quota:
            break
    return (structured + plain)[:quota]


def _structure(patches: list[Patch]) -> list[float]:
    return [patch.structure for patch in patches]


def _draw(candidates: list[_Candidate], count: int, rng: np.random.Generator) -> list[_Candidate]:
    """Sample without replacement, in proportion to structure; patches with none come last."""
    luck = rng.exponential(size=len(candidates))
    structure = np.array([candidate.structure for candidate in candidates])
    return [candidates[i] for i in np.lexsort((luck, -structure / luck))[:count]]


def _pick(harvests: list[list[Patch]], indices: list[int]) -> list[Patch]:
    return [harvest[index] for harvest, index in zip(harvests, indices, strict=True)]
