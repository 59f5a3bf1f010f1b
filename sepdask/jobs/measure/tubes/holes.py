"""Find background that tubes enclose, up to the width of the widest tube."""

import numpy as np

from sepdask.kernels.morphology.components import Pieces

_LARGEST_PINHOLE = 4  # pixels
_SAMPLED_PLANES = 24


def fill_cavities(mask: np.ndarray, spacing: np.ndarray, max_radius: float, ndim: int) -> None:
    """Fill closed cavities, around which thinning would keep a surface. In 2D, only pinholes."""
    holes, most = Pieces(mask, 1, of_zeros=True), _LARGEST_PINHOLE if ndim == 2 else mask.size
    is_cavity = _is_enclosed(holes, 2 * max_radius / spacing[-ndim:], most)
    holes.paint_into(mask.view(np.uint8), (0, 0, 0), is_cavity)


def lumens(mask: np.ndarray, spacing: np.ndarray, max_radius: float) -> np.ndarray:
    """Find the holes in every plane along the axes, which include the lumens of open tubes."""
    widest = 3 * max_radius / spacing  # a slanting tube's section is longer than it is wide
    if mask.ndim == 2:
        return _in_planes(mask[None], widest)[0]
    found = np.zeros_like(mask)
    for axis in range(3):
        holes = _in_planes(np.moveaxis(mask, axis, 0), np.delete(widest, axis))
        found |= np.moveaxis(holes, 0, axis)
    return found


def lumen_voxels(mask: np.ndarray, spacing: np.ndarray, max_radius: float) -> int:
    """Estimate the voxels of the `lumens`, in 3D from some of the planes."""
    widest = 3 * max_radius / spacing
    if mask.ndim == 2:
        return int(np.count_nonzero(_in_planes(mask[None], widest)))
    counts = []
    for axis, length in enumerate(mask.shape):
        step = -(-length // _SAMPLED_PLANES) | 1  # odd, so that it follows no usual period
        planes = np.moveaxis(mask, axis, 0)[step // 2 :: step]
        counts.append(step * int(np.count_nonzero(_in_planes(planes, np.delete(widest, axis)))))
    return max(counts)


def _in_planes(planes: np.ndarray, widest: np.ndarray) -> np.ndarray:
    background = np.ascontiguousarray(~planes).view(np.uint8)
    background[::2] *= 2  # so that no hole joins those of the next plane
    holes = Pieces(background, 1)
    return holes.paint(_is_enclosed(holes, widest, planes.size)).view(bool)


def _is_enclosed(holes: Pieces, widest: np.ndarray, most_voxels: int) -> np.ndarray:
    """Return 1 for each hole that, along the last axes, touches no edge and fits in ``widest``."""
    voxels, starts, stops, _ = holes.geometry()
    is_enclosed = ((starts > 0) & (stops < holes.shape))[:, -len(widest) :]
    fits = (is_enclosed & ((stops - starts)[:, -len(widest) :] <= widest)).all(axis=1)
    return (fits & (voxels <= most_voxels)).view(np.uint8)
