"""Find background that tubes enclose, up to the width of the widest tube."""

import numpy as np

from sepdask.kernels.morphology.components import Pieces

_LARGEST_PINHOLE = 4  # pixels


def cavities(mask: np.ndarray, spacing: np.ndarray, max_radius: float, ndim: int) -> np.ndarray:
    """Find closed cavities, around which thinning would keep a surface. In 2D, only pinholes."""
    most = _LARGEST_PINHOLE if ndim == 2 else mask.size
    return _enclosed((~mask).view(np.uint8), 2 * max_radius / spacing[-ndim:], most)


def lumens(mask: np.ndarray, spacing: np.ndarray, max_radius: float) -> np.ndarray:
    """Find the holes in every plane along the axes, which include the lumens of open tubes."""
    widest = 3 * max_radius / spacing  # a slanting tube's section is longer than it is wide
    if mask.ndim == 2:
        return _enclosed((~mask[None]).view(np.uint8), widest, mask.size)[0]
    found = np.zeros_like(mask)
    for axis in range(3):
        planes = np.ascontiguousarray(np.moveaxis(~mask, axis, 0)).view(np.uint8)
        planes[::2] *= 2  # so that no hole joins those of the next plane
        found |= np.moveaxis(_enclosed(planes, np.delete(widest, axis), mask.size), 0, axis)
    return found


def _enclosed(background: np.ndarray, widest: np.ndarray, most_voxels: int) -> np.ndarray:
    """Find the components that, along the last axes, touch no edge and fit in ``widest``."""
    holes = Pieces(background, 1)
    voxels, starts, stops, _ = holes.geometry()
    is_enclosed = ((starts > 0) & (stops < background.shape))[:, -len(widest) :]
    fits = (is_enclosed & ((stops - starts)[:, -len(widest) :] <= widest)).all(axis=1)
    return holes.paint((fits & (voxels <= most_voxels)).view(np.uint8)).view(bool)
