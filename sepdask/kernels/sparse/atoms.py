"""Loops over the atoms of a sparse convolutional code.

``canvas`` is a flat float32 residual, and ``valid`` is 1 or 0 for each of its elements. ``taps``
is (J, rows, width), with a width of whole vectors. Atom ``i`` is ``amplitudes[i]`` times filter
``filters[i]``, and its row ``r`` lies at ``starts[i] + rows[r]`` on the canvas.
"""

import numpy as np

from sepdask.kernels.codegen.jit import LANES, helper, kernel
from sepdask.kernels.codegen.vector import Emitter, Value, emitted

ROW_MULTIPLE = LANES


@emitted
def _dot(
    e: Emitter, canvas: Value, taps: Value, rows: Value, height: Value, width: Value, out: Value
) -> None:
    total = e.accumulator(e.zero)
    with e.loop(0, width, LANES) as column, e.loop(0, height) as row:
        under = e.load(canvas, e.at(column, e.integer(rows, row)))
        e.add_product(total, under, e.load(taps, e.at(column, row, width)))
    e.store(e.total(total), out)


@emitted
def _add_filter(
    e: Emitter,
    canvas: Value,
    valid: Value,
    taps: Value,
    rows: Value,
    height: Value,
    width: Value,
    scale: Value,
) -> None:
    factor = e.splat(scale)
    with e.loop(0, width, LANES) as column, e.loop(0, height) as row:
        place = e.at(column, e.integer(rows, row))
        total = e.accumulator(e.load(canvas, place))
        weight = e.builder.fmul(factor, e.load(valid, place))
        e.add_product(total, weight, e.load(taps, e.at(column, row, width)))
        e.store(e.total(total), canvas, place)


@emitted
def _add_window(
    e: Emitter, canvas: Value, taps: Value, rows: Value, height: Value, width: Value, scale: Value
) -> None:
    factor = e.splat(scale)
    with e.loop(0, width, LANES) as column, e.loop(0, height) as row:
        place = e.at(column, row, width)
        total = e.accumulator(e.load(taps, place))
        e.add_product(total, factor, e.load(canvas, e.at(column, e.integer(rows, row))))
        e.store(e.total(total), taps, place)


@helper
def _at(array: np.ndarray, index: int) -> np.int64:
    """The address of ``array[index]``."""
    return np.int64(array.ctypes.data) + index * array.strides[0]


@kernel
def draw(
    canvas: np.ndarray,
    valid: np.ndarray,
    rows: np.ndarray,
    taps: np.ndarray,
    filters: np.ndarray,
    starts: np.ndarray,
    scales: np.ndarray,
) -> None:
    """Add the atoms, with amplitudes ``scales``, to the valid part of the canvas."""
    _, height, width = taps.shape
    for i in range(len(scales)):
        under, inside = _at(canvas, starts[i]), _at(valid, starts[i])
        atom = _at(taps, filters[i])
        _add_filter(under, inside, atom, _at(rows, 0), height, width, _at(scales, i))


@kernel
def sweep(
    canvas: np.ndarray,
    valid: np.ndarray,
    rows: np.ndarray,
    taps: np.ndarray,
    filters: np.ndarray,
    starts: np.ndarray,
    amplitudes: np.ndarray,
    scratch: np.ndarray,
) -> None:
    """Soft-threshold each amplitude in turn, keeping the canvas up to date.

    Filters have norm 1, so a step of 1 is exact, or cautious where part of an atom is not valid.
    ``scratch`` is one vector.
    """
    _, height, width = taps.shape
    for i in range(len(amplitudes)):
        under, inside = _at(canvas, starts[i]), _at(valid, starts[i])
        atom = _at(taps, filters[i])
        _dot(under, atom, _at(rows, 0), height, width, _at(scratch, 0))
        free = amplitudes[i] + scratch.sum()
        best = np.float32(free - min(max(free, -1), 1))
        if best != amplitudes[i]:
            scratch[0] = amplitudes[i] - best
            amplitudes[i] = best
            _add_filter(under, inside, atom, _at(rows, 0), height, width, _at(scratch, 0))


@kernel
def accumulate(
    canvas: np.ndarray,
    rows: np.ndarray,
    sums: np.ndarray,
    filters: np.ndarray,
    starts: np.ndarray,
    amplitudes: np.ndarray,
) -> None:
    """Add the canvas under each atom, times its amplitude, to ``sums``, laid out like ``taps``."""
    _, height, width = sums.shape
    for i in range(len(amplitudes)):
        under, total = _at(canvas, starts[i]), _at(sums, filters[i])
        _add_window(under, total, _at(rows, 0), height, width, _at(amplitudes, i))


@kernel
def keep_strongest(
    responses: np.ndarray, first: int, strength: np.ndarray, strongest: np.ndarray
) -> None:
    """Where a filter responds more than all before it, record its number and the magnitude.

    ``responses`` is (filters from number ``first``, rows, at least the width of the other two).
    """
    for offset in range(len(responses)):
        number = np.int32(first + offset)
        for row in range(len(strength)):
            new, top, owner = responses[offset, row], strength[row], strongest[row]
            for i in range(len(top)):
                magnitude, record, holder = abs(new[i]), top[i], owner[i]
                owner[i] = number if magnitude > record else holder
                top[i] = magnitude if magnitude > record else record
