"""Copies short rows that lie far apart, fetching the later ones meanwhile.

The CPU's own prefetcher does not follow rows of a cache line or two, so each would wait for memory.
"""

import ctypes
from collections.abc import Callable
from functools import cache

import numpy as np
from llvmlite import ir
from numba.core import cgutils

from sepdask.kernels.codegen.native import address_of
from sepdask.kernels.codegen.vector import LINE_BYTES, Emitter, Value

_ROWS_AHEAD = 16


def copy_rows(source: np.ndarray, target: np.ndarray) -> None:
    """For separate 3D arrays of one shape and type, whose rows are contiguous."""
    places = (n for array in (source, target) for n in (array.ctypes.data, *array.strides[:2]))
    _compiled()(source.shape[2] * source.itemsize, *source.shape[:2], *places)


@cache
def _compiled() -> Callable[..., None]:
    return ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * 9)(address_of(_copy))


def _copy(
    e: Emitter,
    row_bytes: Value,
    n_planes: Value,
    n_rows: Value,
    source: Value,
    source_plane: Value,
    source_row: Value,
    target: Value,
    target_plane: Value,
    target_row: Value,
) -> None:
    builder, byte = e.builder, ir.IntType(8).as_pointer()
    sides = (target, target_plane, target_row), (source, source_plane, source_row)
    with e.loop(0, n_planes) as z, e.loop(0, n_rows) as y:
        here = [e.at(e.at(first, z, plane), y, row) for first, plane, row in sides]
        wraps = builder.icmp_signed(">=", e.at(y, _ROWS_AHEAD), n_rows)
        with e.loop(0, e.at(row_bytes, LINE_BYTES - 1), LINE_BYTES) as offset:
            for at, (_, plane, row) in zip(here, sides, strict=True):
                later = builder.select(wraps, e.at(e.at(at, plane), builder.neg(n_rows), row), at)
                e.prefetch(e.at(e.at(later, _ROWS_AHEAD, row), offset))
        written, read = (builder.inttoptr(at, byte) for at in here)
        cgutils.raw_memcpy(builder, written, read, row_bytes, 1)
