"""A random choice of blocks, for learners that need no labels."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from sepdask.errors import UnreadableError
from sepdask.geometry import Grid, Region, Shape, random_boxes
from sepdask.io.image.image import Image
from sepdask.io.image.sampling import occupied_boxes
from sepdask.kernels.constant import is_constant

_BLOCK_VOXELS = 2**21
MAX_BLOCKS = 256
_PROBES = 32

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
    """Choose distinct random blocks, from each image in turn so that none dominates."""
    turns: list[tuple[int, SampledBlock]] = []
    for image in rng.permutation(len(sources))[:MAX_BLOCKS].tolist():
        source = sources[image]
        grid = Grid(source.spatial_shape, _block_shape(source, patch))
        planes = source.n_frames * len(channels)
        boxes = random_boxes(grid, MAX_BLOCKS, n_frames=planes, seed=rng)
        if len(grid) > MAX_BLOCKS and _seem_empty(source, channels, boxes[:_PROBES], patch):
            occupied = occupied_boxes(source, grid.cell, MAX_BLOCKS)
            count = len(channels)
            boxes = [(t * count + c, box) for t, box in occupied for c in range(count)] or boxes
        for turn, (plane, region) in enumerate(boxes):
            frame, channel = divmod(plane, len(channels))
            turns.append((turn, SampledBlock(image, frame, channels[channel], region)))
    return [block for _, block in sorted(turns, key=lambda pair: pair[0])[:MAX_BLOCKS]]


def _seem_empty(
    image: Image, channels: Sequence[int], blocks: Sequence[tuple[int, Region]], patch: Shape
) -> bool:
    """Whether the first patch of each block is constant, so that a specimen would be missed."""
    try:
        for plane, block in blocks:
            frame, channel = divmod(plane, len(channels))
            corner = Grid(block.shape, patch)[0].shifted(block.start)
            if not is_constant(image.read(corner, channels=[channels[channel]], frame=frame)):
                return False
    except UnreadableError:  # which matters only if a block that is chosen holds it
        return False
    return True


def _block_shape(source: Image, patch: Shape) -> Shape:
    """A block shape of whole patches, grown first along the axes where chunks are long."""
    shape = list(patch)
    while math.prod(shape) < _BLOCK_VOXELS:
        short = [axis for axis, extent in enumerate(source.spatial_shape) if shape[axis] < extent]
        if not short:
            break
        shape[max(short, key=lambda axis: source.spatial_chunks[axis] / shape[axis])] *= 2
    return tuple(shape)
