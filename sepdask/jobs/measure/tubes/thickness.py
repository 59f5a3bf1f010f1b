"""Find the radius of the thickest tube in a mask, which decides the halo of `measure_tubes`."""

import math

import numpy as np
from distributed import Client

from sepdask.cluster.executor import map_unordered
from sepdask.cluster.progress import progress
from sepdask.errors import InputError
from sepdask.geometry import Grid, Region
from sepdask.io.image.lazy import grouped_chunks
from sepdask.jobs.measure.selection import Selection
from sepdask.jobs.measure.tubes.holes import fill_cavities, lumens
from sepdask.kernels.downsample import highest
from sepdask.kernels.morphology.components import Pieces
from sepdask.kernels.morphology.depths import depths_of

# In units of the voxel's shortest side.
MIN_DERIVED_RADIUS, MAX_RADIUS = 10, 200
_MAX_RADIUS_IN_A_LARGE_VOLUME, _LARGE_VOLUME = 64, 2**26  # beyond it, a halo takes gigabytes
_BLOCK_VOXELS = 2**24


def largest_radius(client: Client, selection: Selection, *, hollow: bool, show: bool) -> float:
    """Read the whole mask, and return a ``max_radius`` that leaves no tube out."""
    source, finest = selection.source, float(np.abs(selection.spacing).min())
    is_large = len(source.spatial_shape) == 3 and math.prod(source.spatial_shape) > _LARGE_VOLUME
    limit = _MAX_RADIUS_IN_A_LARGE_VOLUME if is_large else MAX_RADIUS
    grid = Grid(source.spatial_shape, grouped_chunks([source], _BLOCK_VOXELS))
    radius = MIN_DERIVED_RADIUS
    while True:
        needed, count = radius, source.n_frames * len(grid)
        blocks = ((frame, box) for frame in range(source.n_frames) for box in grid)
        shared = selection, hollow, radius, limit
        with progress("Finding the thickest tube", count, show=show) as advance:
            for (_, box), found in map_unordered(client, _radius_in, blocks, *shared):
                if found > limit:
                    raise InputError(
                        f"Within {box}, {source.name} is solid for more than {limit} voxels from "
                        "any background, which is too thick to trace. Check that the tubes are the "
                        "foreground (--label). If so, use a coarser --level, or give --max-radius "
                        "(max_radius=) to leave out what is thicker than that."
                    )
                needed = max(needed, found)
                advance(1)
        # A larger radius lets wider lumens be filled, which can make tubes thicker still.
        if needed == radius or not hollow:
            return needed * finest
        radius = needed


def _radius_in(
    block: tuple[int, Region], selection: Selection, hollow: bool, radius: int, limit: int
) -> int:
    """The radius that a block needs, or more than ``limit``. Holes are filled up to ``radius``."""
    frame, box = block
    spacing = np.abs(selection.spacing)
    spacing = spacing / spacing.min()
    reach = radius + 2
    if not hollow and _is_thin(selection.objects(selection.read(box, frame)), spacing, radius):
        return radius
    while True:
        halo = np.ceil((reach + 3 * radius * hollow) / spacing).astype(int).tolist()
        context = box.grown(halo, selection.source.spatial_shape)
        mask = selection.objects(selection.read(context, frame)) != 0
        if not mask.any():
            return radius
        if hollow:
            mask |= lumens(mask, spacing, radius)
        volume, steps = mask[(None,) * (3 - mask.ndim)], np.append(1.0, spacing)[-3:]
        volume = np.ascontiguousarray(volume)
        fill_cavities(volume, steps, radius, mask.ndim)
        depths = np.zeros(mask.shape, np.float32)
        depths[volume.reshape(mask.shape)] = depths_of(volume, steps, reach)
        # A depth runs to the centre of a voxel outside, so it exceeds the radius by up to one.
        deepest = float(depths[box.relative_to(context).slices].max())
        if deepest < reach or reach > limit:
            return radius if deepest < radius + 1 else math.ceil(deepest)
        reach = min(2 * reach, limit + 1)


def _is_thin(objects: np.ndarray, spacing: np.ndarray, radius: int) -> bool:
    """Whether a block alone, on a coarser grid, shows that it is nowhere deeper than ``radius``.

    Each step errs towards deeper: widening the mask to that grid, taking all outside the block for
    foreground, and filling any background that could be a part of a cavity.
    """
    factors = np.where(spacing < 2, 2, 1)
    coarse = highest(objects != 0, tuple(factors))
    coarse = np.ascontiguousarray(coarse[(None,) * (3 - coarse.ndim)])
    steps, holes = np.append(1.0, factors * spacing)[-3:], Pieces(coarse, 1, of_zeros=True)
    _, starts, stops, _ = holes.geometry()
    is_small = ((stops - starts - 1) * steps <= 2 * radius).all(axis=1)
    holes.paint_into(coarse.view(np.uint8), (0, 0, 0), is_small.view(np.uint8))
    return bool(depths_of(coarse, steps, radius + 2).max(initial=0) < radius + 1)
