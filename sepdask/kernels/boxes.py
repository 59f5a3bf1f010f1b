"""Copies between a chunk and a box of a larger array."""

import numpy as np


def copy_box(source: np.ndarray, target: np.ndarray) -> None:
    """``target[...] = source``, at twice the speed if the rows are short and contiguous."""
    is_alike = source.dtype == target.dtype and source.shape == target.shape
    if is_alike and source.size and source.strides[-1] == target.strides[-1] == source.itemsize:
        # NumPy starts its inner loop anew for each row, unless a whole row is one item.
        row = np.dtype((np.void, source.shape[-1] * source.itemsize))
        source, target = source.view(row), target.view(row)
    target[...] = source
