"""Improves on sparse coding, with coarser scales and then Wiener filters.

Small patches leave the noise at low frequencies. So the image is also coded at half the
resolution, and that result supplies the low frequencies. The estimate then tells a Wiener filter
on larger patches how much signal each frequency holds, and that filter's result guides the next.

Values are stabilised, with NaN where they do not count. Every step returns the change to them.
Grids start at the image's origin and sums have a fixed order, so tiles do not show.
"""

from __future__ import annotations

import math
from functools import cache, reduce
from itertools import pairwise

import numpy as np

from sepdask.geometry import Region, Shape, round_up
from sepdask.kernels.sparse.rows import PRODUCT_ROWS
from sepdask.kernels.sparse.wiener import add_wiener_patches
from sepdask.models.denoising.patch_coding import PatchCoder
from sepdask.models.denoising.patches import PatchGrid, as_volume, corners_of

# By the number of axes. At the coarsest scale, a default patch spans about 1,000 voxels in both.
_COARSER_SCALES = {2: 2, 3: 1}
_WIENER_PASSES = {2: ((32, 8), (16, 4)), 3: ((8, 4),)}  # the side and stride of each one's patches
# Sparse coding is better on texture. It makes up half of the result where the last filter keeps
# this many coefficients of a patch, and never more than the share.
_TEXTURED, _MAX_CODED_SHARE = {2: 25, 3: 100}, 0.6
_UPSAMPLING_REACH = 2  # in coarse voxels
_FLAT_SIDE = 16


def refinement_halo(size: Shape) -> Shape:
    """How far the result can depend on the image, for atoms of ``size``."""
    reach = [side - 1 for side in size]
    for _ in range(_COARSER_SCALES[len(size)]):
        reach = [2 * (coarse + _UPSAMPLING_REACH) + 1 for coarse in reach]
    filters = sum(side - 1 for side, _ in _WIENER_PASSES[len(size)])
    return tuple(max(n + filters, _FLAT_SIDE - 1) for n in reach)


def refined_change(
    coder: PatchCoder, stride: Shape, values: np.ndarray, box: Region, shape: Shape, tile: Region
) -> np.ndarray:
    """The change in ``tile``, from the ``values`` in ``box`` of an image of ``shape``."""
    ndim = len(shape)
    grids = [
        PatchGrid(shape, tuple(min(side, length) for length in shape), (step,) * ndim)
        for side, step in _WIENER_PASSES[ndim]
    ]
    regions = [tile]  # each step needs the one before in a larger region
    for grid in reversed(grids):
        regions.insert(0, grid.extent(regions[0]))
    coded = _multiscale(coder, stride, values, box, shape, regions[0], _COARSER_SCALES[ndim])
    change = coded
    for grid, (extent, region) in zip(grids, pairwise(regions), strict=True):
        change, kept = _wiener(values[extent.relative_to(box).slices], change, grid, region)
    share = np.minimum(kept / (kept + _TEXTURED[ndim]), _MAX_CODED_SHARE)
    change += share * (coded[tile.relative_to(regions[0]).slices] - change)
    around = tile.grown((0, _FLAT_SIDE - 1, _FLAT_SIDE - 1)[-ndim:], shape)
    flat = _flat_areas(values[around.relative_to(box).slices])
    change[flat[tile.relative_to(around).slices]] = 0
    return change


def _multiscale(
    coder: PatchCoder,
    stride: Shape,
    values: np.ndarray,
    box: Region,
    shape: Shape,
    region: Region,
    coarser_scales: int,
) -> np.ndarray:
    """The change in ``region`` by sparse coding, with low frequencies from coarser scales."""
    factors = [2 if n >= 2 * side else 1 for n, side in zip(shape, coder.size, strict=True)]
    if not coarser_scales or max(factors) == 1:
        return coder.change(values, box, shape, region, stride)
    # An odd last row has no coarse voxel, and takes after its neighbour.
    small = tuple(length // f for length, f in zip(shape, factors, strict=True))
    reach = [_UPSAMPLING_REACH * (f - 1) for f in factors]
    last = _coarse(region.shifted([-1] * len(shape)), factors).stop
    coarse = Region(_coarse(region, factors).start, tuple(n + 1 for n in last)).grown(reach, small)
    covered = _fine(coarse, factors)
    wanted = Region(covered.start, tuple(map(max, covered.stop, region.stop)))
    change = coder.change(values, box, shape, wanted, stride)

    small_box = _coarse(box.shifted([f - 1 for f in factors]), factors)
    small_box = Region(small_box.start, _coarse(box, factors).stop)
    root = math.sqrt(math.prod(factors))  # a sum over this has noise of standard deviation 1
    sums = _summed(values[_fine(small_box, factors).relative_to(box).slices], factors)
    better = _multiscale(coder, stride, sums / root, small_box, small, coarse, coarser_scales - 1)
    so_far = _summed(change[covered.relative_to(wanted).slices], factors)
    missing = better / np.float32(root) - so_far / np.float32(math.prod(factors))
    missing[np.isnan(missing)] = 0
    for axis in np.flatnonzero(np.equal(factors, 2)):
        missing = _upsampled(missing, int(axis))
    return change[region.relative_to(wanted).slices] + missing[region.relative_to(covered).slices]


def _coarse(region: Region, factors: list[int]) -> Region:
    start, stop = (np.floor_divide(ends, factors).tolist() for ends in (region.start, region.stop))
    return Region(tuple(start), tuple(stop))


def _fine(region: Region, factors: list[int]) -> Region:
    start, stop = (np.multiply(ends, factors).tolist() for ends in (region.start, region.stop))
    return Region(tuple(start), tuple(stop))


def _summed(values: np.ndarray, factors: list[int]) -> np.ndarray:
    """Sum neighbouring pairs along each axis whose factor is 2."""
    for axis in np.flatnonzero(np.equal(factors, 2)):
        rows = values.swapaxes(0, axis)
        values = (rows[::2] + rows[1::2]).swapaxes(0, axis)
    return values


def _upsampled(values: np.ndarray, axis: int) -> np.ndarray:
    """Smooth along ``axis``, and interpolate its n values linearly to 2n + 1."""
    rows = values.swapaxes(0, axis)
    rows = np.concatenate([rows[:1], rows[:1], rows, rows[-1:], rows[-1:]])
    smooth = (rows[:-2] + rows[2:] + 2 * rows[1:-1]) / 4
    result = np.empty((2 * len(smooth) - 3, *smooth.shape[1:]), np.float32)
    result[::2] = (smooth[:-1] + 3 * smooth[1:]) / 4
    result[1::2] = (smooth[2:] + 3 * smooth[1:-1]) / 4
    return result.swapaxes(0, axis)


def _wiener(
    values: np.ndarray, guide: np.ndarray, grid: PatchGrid, region: Region
) -> tuple[np.ndarray, np.ndarray]:
    """The filter's change in ``region``, and about how many coefficients its patches keep there.

    ``values`` and the change that is its ``guide`` cover the patches that overlap ``region``.
    """
    starts = [along - along[0] for along in grid.starts(region)]
    inputs = [as_volume(np.ascontiguousarray(array)) for array in (values, guide)]
    changes, weights = np.zeros((2, *values.shape), np.float32)
    cosines, sines = _wiener_tables((1, *grid.size)[-3:])
    window, sums = reduce(np.multiply.outer, sines), map(as_volume, (changes, weights))
    add_wiener_patches(*inputs, corners_of(starts), cosines, window, *sums)
    # A patch's weight is its window over the number that it keeps.
    own, covers = region.relative_to(grid.extent(region)).slices, []
    for along, sine, span in zip(starts, sines[-len(starts) :], own, strict=True):
        cover = np.bincount(np.add.outer(along, range(len(sine))).flat, np.tile(sine, len(along)))
        covers.append(cover[span].astype(np.float32))
    return changes[own] / weights[own], reduce(np.multiply.outer, covers) / weights[own]


@cache
def _wiener_tables(size: Shape) -> tuple[np.ndarray, list[np.ndarray]]:
    """For each axis, the orthonormal cosine transform with its inverse, and a sine window.

    They are rounded, so that maths libraries which differ in the last digit give the same bits.
    """
    padded = round_up(max(size), PRODUCT_ROWS)
    cosines, sines = np.zeros((3, 2, padded, padded), np.float32), []
    for axis, side in enumerate(size):
        angles = np.pi * (np.arange(side) + 0.5) / side
        matrix = np.cos(np.outer(np.arange(side), angles)) * math.sqrt(2 / side)
        matrix[0] = math.sqrt(1 / side)
        cosines[axis, :, :side, :side] = np.round([matrix, matrix.T], 7)
        sines.append(np.sin(angles).round(7).astype(np.float32))
    return cosines, sines


def _flat_areas(values: np.ndarray) -> np.ndarray:
    """Which voxels lie in a constant square, as in padding or saturation, and so have no noise."""
    across = values[..., 1:] == values[..., :-1]
    flat = across[..., 1:, :] & across[..., :-1, :] & (values[..., 1:, 1:] == values[..., :-1, 1:])
    steps = (1, 2, 4, _FLAT_SIDE - 9)  # from squares of side 2 to those of _FLAT_SIDE
    for step in steps:
        flat = flat[..., step:] & flat[..., :-step]
        flat = flat[..., step:, :] & flat[..., :-step, :]
    result = np.zeros(values.shape, bool)
    if flat.any():
        result[..., : flat.shape[-2], : flat.shape[-1]] = flat
        for step in (1, *steps):
            result[..., step:] |= result[..., :-step]
            result[..., step:, :] |= result[..., :-step, :]
    return result
