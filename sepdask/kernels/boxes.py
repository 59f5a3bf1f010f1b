"""Copies between a chunk and a box of a larger array."""

import numpy as np

_LONG_ROW, _FAR_PLANES = 1024, 2**16  # in bytes


def copy_box(source: np.ndarray, target: np.ndarray) -> None:
    """``target[...] = source``, several times as fast if the rows are short and contiguous."""
    is_alike = source.dtype == target.dtype and source.shape == target.shape
    if is_alike and source.size and source.strides[-1] == target.strides[-1] == source.itemsize:
        row_bytes = source.shape[-1] * source.itemsize
        if row_bytes < _LONG_ROW and target.flags.writeable and _is_in_large_volume(source, target):
            from sepdask.kernels.rows import copy_rows  # small reads should not wait for numba

            copy_rows(*(array.reshape(array.shape[-3:]) for array in (source, target)))
            return
        # NumPy starts its inner loop anew for each row, unless a whole row is one item.
        row = np.dtype((np.void, row_bytes))
        source, target = source.view(row), target.view(row)
    target[...] = source


def _is_in_large_volume(source: np.ndarray, target: np.ndarray) -> bool:
    is_volume = source.ndim >= 3 and all(n == 1 for n in source.shape[:-3])
    return is_volume and max(source.strides[-3], target.strides[-3]) >= _FAR_PLANES
