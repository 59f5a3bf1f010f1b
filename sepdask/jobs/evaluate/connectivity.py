"""clDice: how much of each mask's skeleton lies inside the other mask."""

from __future__ import annotations

import warnings
from dataclasses import dataclass

import numpy as np
from distributed import Client
from scipy.ndimage import minimum_filter
from skimage.morphology import skeletonize

from sepdask.cluster.executor import map_unordered
from sepdask.cluster.progress import progress as progress_bar
from sepdask.errors import SepdaskWarning
from sepdask.geometry import Grid, Region
from sepdask.io.image.image import read_mask
from sepdask.jobs.evaluate.comparison import Comparison

# By number of axes. Fixed, so that the skeleton does not depend on how the images are stored.
_BLOCK_SIDE = {2: 2048, 3: 192}
_HALO = 32


@dataclass(frozen=True)
class _Task:
    inputs: Comparison
    pairs: dict[int, int]


def centreline_dice(
    cluster: Client, inputs: Comparison, pairs: dict[int, int], *, progress: bool
) -> dict[int, float | None]:
    """The clDice of each class in ``pairs``, which maps true values to predicted ones."""
    shape = inputs.truth.spatial_shape
    grid = Grid(shape, (_BLOCK_SIDE[len(shape)],) * len(shape))
    frames = range(inputs.truth.n_frames)
    blocks = ((region, frame) for frame in frames for region in grid)
    counts = np.zeros((len(pairs), 2, 3), np.int64)
    too_thick = False
    with progress_bar("Thinning", len(grid) * len(frames), show=progress) as advance:
        for _, (part, thick) in map_unordered(cluster, _count_block, blocks, _Task(inputs, pairs)):
            counts += part
            too_thick |= thick
            advance(1)
    if too_thick:
        _warn(
            f"Some structures are more than {_HALO} voxels thick, so their skeletons are "
            "approximate where blocks meet. clDice is meant for thin ones: try a coarser level."
        )
    return {value: _dice(value, *rows.T) for value, rows in zip(pairs, counts, strict=True)}


def _count_block(block: tuple[Region, int], task: _Task) -> tuple[np.ndarray, bool]:
    """Count, by class and mask: voxels, skeleton voxels, and those inside the other mask."""
    (region, frame), inputs = block, task.inputs
    shape = inputs.truth.spatial_shape
    padded = region.grown([_HALO] * len(shape), shape)
    core = region.relative_to(padded).slices
    inside = read_mask(inputs.mask, padded, frame)
    truth = inputs.truth.read(padded, frame=frame)[0]
    members = inputs.prediction.members(padded, frame, task.pairs.values(), inputs.threshold)
    counts, too_thick = [], False
    for value, member in zip(task.pairs, members, strict=True):
        found, actual = member & inside, (truth == value) & inside
        for mask, other in ((found, actual), (actual, found)):
            skeleton = (skeletonize(mask) if mask.any() else mask)[core]
            counts.append([mask[core].sum(), skeleton.sum(), (skeleton & other[core]).sum()])
            too_thick |= padded.shape != shape and _is_thick(mask)
    return np.reshape(counts, (-1, 2, 3)), too_thick


def _is_thick(mask: np.ndarray) -> bool:
    """Whether thinning may reach further than the halo."""
    cube = [min(_HALO + 1, length) for length in mask.shape]
    return bool(mask.sum() >= np.prod(cube) and minimum_filter(mask, _HALO + 1).any())


def _dice(value: int, sizes: np.ndarray, lengths: np.ndarray, covered: np.ndarray) -> float | None:
    if not sizes.all():
        return 0.0
    if not lengths.all():  # scikit-image's 3D thinning erases some shapes of even width
        _warn(f"Thinning left no skeleton of class {value}, so it has no clDice.")
        return None
    precision, sensitivity = covered / lengths
    return float(2 * precision * sensitivity / (precision + sensitivity)) if covered.any() else 0.0


def _warn(message: str) -> None:
    warnings.warn(message, SepdaskWarning, stacklevel=4)
