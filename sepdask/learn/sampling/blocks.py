"""A random choice of blocks, for learners that need no labels."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from sepdask.geometry import Grid, Region, Shape, random_boxes
from sepdask.io.image.image import Image

_BLOCK_VOXELS = 2**21
MAX_BLOCKS = 256

Area = tuple[int, int, Region]  # an image, a frame of it, and a region of that


@dataclass(frozen=True)
class MaskedImage:
    source: Image
    mask: Image | None


@dataclass(frozen=True)
class SampledBlock:
    """A region of one channel of one frame of one image."""

    image: int
    frame: int
    channel: int
    region: Region


def choose_blocks(
    sources: Sequence[Image], channels: Sequence[int], patch: Shape, rng: np.random.Generator
) -> list[SampledBlock]:
    """Distinct random blocks. Images take turns, so that a large one does not hide the rest."""
    turns: list[tuple[int, SampledBlock]] = []
    for image in rng.permutation(len(sources))[:MAX_BLOCKS].tolist():
        source = sources[image]
        grid = Grid(source.spatial_shape, _block_shape(source, patch))
        planes = source.n_frames * len(channels)
        boxes = random_boxes(grid, MAX_BLOCKS, n_frames=planes, seed=rng)
        for turn, (plane, region) in enumerate(boxes):
            frame, channel = divmod(plane, len(channels))
            turns.append((turn, SampledBlock(image, frame, channels[channel], region)))
    return [block for _, block in sorted(turns, key=lambda pair: pair[0])[:MAX_BLOCKS]]


def _block_shape(source: Image, patch: Shape) -> Shape:
    """Whole patches, added first along the axes where the chunks are decoded anyway."""
    shape = list(patch)
    while math.prod(shape) < _BLOCK_VOXELS:
        short = [axis for axis, extent in enumerate(source.spatial_shape) if shape[axis] < extent]
        if not short:
            break
        shape[max(short, key=lambda axis: source.spatial_chunks[axis] / shape[axis])] *= 2
    return tuple(shape)
