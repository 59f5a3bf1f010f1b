"""Tell tissue from empty space, in the means of an image's cells.

Empty space is the darkest peak of the histogram, and tissue is all that is measurably brighter.
A split of the histogram, such as Otsu's, would fall between dim and bright tissue.
"""

import numpy as np
from scipy import ndimage

_WEAK, _STRONG = 3, 6  # spreads above the background: to be in a piece of tissue, and to found one
_MAX_SPREAD = 0.25  # of one voxel's noise; what varies more from place to place is not empty
_MIN_CONTRAST = 8  # spreads, from the background to the median of the rest
_MAX_NOISE = 1.5  # of the tissue's; what is noisier is stained tissue on a bright background
_FIRST_SHARE, _MAX_ROUNDS = 0.02, 100


def find_in_channel(means: np.ndarray, noise: np.ndarray, threshold: float | None) -> np.ndarray:
    """Return the cells with tissue, which is bright; or all, if the darkest do not look empty.

    ``noise`` is that of one voxel of the finest level, in each cell.
    """
    smooth = ndimage.uniform_filter(means, 3, mode="mirror")
    if threshold is not None:
        return (means > threshold) | (smooth > threshold)
    order = np.argsort(smooth, axis=None, kind="stable")
    values, noises = smooth.ravel()[order], noise.ravel()[order].cumsum(dtype=float)
    rounding = 1e-6 * float(np.abs(values[[0, -1]]).max())
    count = int(_FIRST_SHARE * len(values)) + 1
    for _ in range(_MAX_ROUNDS):  # widen the darkest cells to the whole of their peak
        level, spread = values[count // 2], values[count // 2] - values[int(0.16 * count)]
        step = min(spread, _MAX_SPREAD * noises[count - 1] / count) + rounding
        before, count = count, max(count, int(values.searchsorted(level + _WEAK * step, "right")))
        if count == before:
            break
    seeds = smooth > level + _STRONG * step
    tissue = ndimage.binary_propagation(seeds, mask=smooth > values[count - 1])
    if tissue.any():
        is_distinct = np.median(smooth[tissue]) >= level + _MIN_CONTRAST * spread
        is_quiet = noises[count - 1] / count <= _MAX_NOISE * noise[tissue].mean() + rounding
        tissue |= not (is_distinct and is_quiet)
    return tissue


def with_margin(tissue: np.ndarray, margin: int) -> np.ndarray:
    """Widen the tissue, and fill what it encloses in each plane, which may be tissue too."""
    wide = ndimage.maximum_filter(tissue, 2 * min(margin, max(tissue.shape)) + 1)
    planes = wide.reshape(-1, *wide.shape[-2:])
    return np.reshape([ndimage.binary_fill_holes(plane) for plane in planes], wide.shape)
