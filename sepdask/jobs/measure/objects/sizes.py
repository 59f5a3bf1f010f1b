"""A histogram of objects' sizes, which adds up over shards, and what it suggests."""

from __future__ import annotations

import numpy as np

EDGES = np.unique(np.ceil(2 ** (np.arange(4 * 48) / 4))).astype(np.int64)
"""The least voxels of each bin, with four bins to a doubling."""

_SPECK, _MIN_OBJECTS = 10, 3
_LARGE, _LARGE_SHARE = 3, 0.3


def size_histogram(sizes: np.ndarray) -> np.ndarray:
    """Return the objects in each bin, and their voxels."""
    bins = np.searchsorted(EDGES[1:], sizes, side="right")
    return np.array([np.bincount(bins, w, len(EDGES)) for w in (None, sizes)], np.int64)


def merging_advice(histogram: np.ndarray, split: str) -> str | None:
    """Say so if much of the volume lies in objects several times as large as is usual."""
    counts, voxels = histogram * (EDGES >= _SPECK)
    if counts.sum() < _MIN_OBJECTS:
        return None
    middle = np.searchsorted(counts.cumsum(), counts.sum() / 2)
    median = voxels[middle] / counts[middle]
    is_large = _LARGE * median <= EDGES
    if (share := voxels[is_large].sum() / voxels.sum()) < _LARGE_SHARE:
        return None
    remedy = {
        "none": "Try --split shape, or train with --zero instances",
        "shape": "Training with --zero instances splits better",
    }.get(split, "Label more objects that touch, and train again")
    return (
        f"The sizes suggest merged objects: {share:.0%} of the volume lies in "
        f"{counts[is_large].sum():,} of over {_LARGE} times the median size, which is about "
        f"{median:,.0f} voxels. {remedy}. If the small ones are specks, raise --min-size."
    )
