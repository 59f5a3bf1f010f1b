"""Filters many small images at once, with the images side by side in the vectors.

An array is (channels, *spatial, images). A pass along any axis is then a weighted sum of long,
contiguous runs, however short the axis is.
"""

import math
from collections.abc import Sequence

import numpy as np

from sepdask.kernels.codegen.jit import kernel
from sepdask.kernels.codegen.native import call
from sepdask.kernels.codegen.vector import FLOAT_BYTES
from sepdask.kernels.separable import mixing


def filter_and_mix(
    values: np.ndarray, taps: Sequence[np.ndarray], dilations: Sequence[int], matrix: np.ndarray
) -> np.ndarray:
    """Correlate without padding along each axis in turn, then mix the channels.

    An axis's ``taps`` are (inputs, taps, outputs of each). ``matrix`` is (inputs + 1, outputs),
    with the biases last. All are contiguous float32.
    """
    rows, shape = _rows(len(values), values[0].size), list(values.shape[1:])
    rows[:, : values[0].size].reshape(values.shape)[...] = values
    for axis, (own, dilation) in enumerate(zip(taps, dilations, strict=True)):
        (_, n_taps, fan), inner, before = own.shape, math.prod(shape[axis + 1 :]), shape[axis]
        shape[axis] -= dilation * (n_taps - 1)
        source, rows = rows, _rows(len(rows) * fan, math.prod(shape))
        runs = math.prod(shape[:axis]), before * inner, shape[axis] * inner
        _sum_runs(mixing.compiled(n_taps, fan), source, own, n_taps, dilation * inner, *runs, rows)
    n_in, n_out, size = len(rows), matrix.shape[1], math.prod(shape)
    out, code = _rows(n_out, size), mixing.compiled(n_in, n_out, has_bias=True)
    _sum_runs(code, rows, matrix[None], n_in, rows.shape[1], 1, 0, size, out)
    return out[:, :size].reshape(n_out, *shape)


def _rows(count: int, length: int) -> np.ndarray:
    """With room for a run's last vector, which is cleared, as denormal floats would be slow."""
    rows = np.empty((count, length + mixing.LINE), np.float32)
    rows[:, length:] = 0
    return rows


@kernel
def _sum_runs(
    code: int,
    source: np.ndarray,
    weights: np.ndarray,
    n_taps: int,
    tap_step: int,
    n_runs: int,
    run_step: int,
    length: int,
    target: np.ndarray,
) -> None:
    """Runs are written in order, as each overruns into the next."""
    offsets, fan = np.arange(n_taps) * tap_step * FLOAT_BYTES, weights.shape[2]
    for channel in range(len(weights)):
        own = np.int64(weights[channel].ctypes.data)
        for run in range(n_runs):
            read = np.int64(source[channel, run * run_step :].ctypes.data)
            written = np.int64(target[channel * fan, run * length :].ctypes.data)
            table, stride = np.int64(offsets.ctypes.data), target.strides[0]
            call(code, (read, table, n_taps, own, fan, written, stride, length))
    offsets[0] = 0  # a last use: numba would free an array known only by its address
