"""The distance of a mask's voxels from its background, up to a limit.

Only runs of the foreground are visited, a vector at a time, and only a ring of planes is held.
"""

import numpy as np

from sepdask.kernels.codegen.jit import LANES, helper, kernel
from sepdask.kernels.codegen.vector import FLOAT_BYTES, Emitter, Value, emitted
from sepdask.kernels.morphology.runs import find_runs


def depths_of(mask: np.ndarray, spacing: np.ndarray, deepest: float) -> np.ndarray:
    """Each foreground voxel's distance from the background, up to ``deepest``, in C order.

    ``mask`` is (z, y, x). What is outside it does not count as background.
    """
    return depths_of_runs(*find_runs(mask)[:2], mask.shape, spacing, deepest)


def depths_of_runs(
    rows: np.ndarray, spans: np.ndarray, shape: tuple[int, ...], spacing: np.ndarray, deepest: float
) -> np.ndarray:
    """As `depths_of`, for what `find_runs` found in a mask of this ``shape``."""
    squares = _squares(rows, spans, shape, np.array(spacing, float), float(deepest))
    return np.sqrt(squares, out=squares)


@emitted
def _least(
    emit: Emitter, out: Value, at: Value, offsets: Value, costs: Value, count: Value
) -> None:
    """Store the least of ``count`` vectors, each at an offset from ``at`` and with a cost added."""
    best = emit.accumulator(emit.load(at, emit.integer(offsets, 0)))
    with emit.loop(1, count) as i:
        other = emit.builder.fadd(emit.load(at, emit.integer(offsets, i)), emit.splat(costs, i))
        emit.builder.store(emit.at_most(emit.total(best), other), best)
    emit.store(emit.total(best), out)


@helper
def _moves(step: float, length: int, deepest: float) -> tuple[np.ndarray, np.ndarray]:
    """The moves along an axis that may matter, nearest first, and their squared lengths."""
    order = np.arange(2 * min(int(deepest / step), length - 1) + 1)
    moves = (order + 1) // 2 * (order % 2 * 2 - 1)
    return moves, ((moves * step) ** 2).astype(np.float32)


@helper
def _along_run(line: np.ndarray, start: int, stop: int, step: float, deepest: float) -> None:
    length = len(line) - LANES
    before = start - 1 if start else -(2**40)
    after = stop if stop < length else 2**40
    for x in range(start, stop):
        line[x] = min(min(x - before, after - x) * step, deepest) ** 2


@kernel
def _squares(
    rows: np.ndarray, spans: np.ndarray, shape: tuple[int, ...], steps: np.ndarray, deepest: float
) -> np.ndarray:
    """The squared depths. A vector overshoots its run, into zeros or what is written later."""
    nz, ny, nx = shape
    z_moves, z_costs = _moves(steps[0], nz, deepest)
    y_moves, y_costs = _moves(steps[1], ny, deepest)
    width, lag, slots = nx + LANES, len(z_moves) // 2, min(len(z_moves), nz)
    plane, ring = np.zeros((ny, width), np.float32), np.zeros((slots, ny, width), np.float32)
    y_offsets, z_offsets = np.empty((ny, len(y_moves)), np.int64), np.empty_like(z_moves)
    for y in range(ny):
        for i, move in enumerate(y_moves):
            y_offsets[y, i] = min(max(y + move, 0), ny - 1) * width
    total = 0
    for run in range(len(spans)):
        total += spans[run, 1] - spans[run, 0]
    out, done = np.empty(total + LANES, np.float32), 0
    for z in range(nz + lag):
        if z < nz:
            plane.fill(0)
            ring[z % slots].fill(0)
            for y in range(ny):
                for run in range(rows[z * ny + y], rows[z * ny + y + 1]):
                    _along_run(plane[y], spans[run, 0], spans[run, 1], steps[2], deepest)
            for y in range(ny):
                target = np.int64(ring.ctypes.data) + FLOAT_BYTES * (z % slots * ny + y) * width
                offsets = np.int64(y_offsets.ctypes.data) + y * y_offsets.strides[0]
                for run in range(rows[z * ny + y], rows[z * ny + y + 1]):
                    for x in range(spans[run, 0], spans[run, 1], LANES):
                        at = np.int64(plane.ctypes.data) + FLOAT_BYTES * x
                        costs = np.int64(y_costs.ctypes.data)
                        _least(target + FLOAT_BYTES * x, at, offsets, costs, len(y_costs))
        ready = z - lag
        if ready < 0:
            continue
        for i, move in enumerate(z_moves):
            z_offsets[i] = min(max(ready + move, 0), nz - 1) % slots * ny * width
        for y in range(ny):
            for run in range(rows[ready * ny + y], rows[ready * ny + y + 1]):
                start, stop = spans[run, 0], spans[run, 1]
                widest = np.float32(0)
                for x in range(start, stop):
                    widest = max(widest, ring[ready % slots, y, x])
                count = min(2 * int(np.sqrt(widest) / steps[0]) + 1, len(z_costs))
                for x in range(start, stop, LANES):
                    target = np.int64(out.ctypes.data) + FLOAT_BYTES * (done + x - start)
                    at = np.int64(ring.ctypes.data) + FLOAT_BYTES * (y * width + x)
                    offsets, costs = np.int64(z_offsets.ctypes.data), np.int64(z_costs.ctypes.data)
                    _least(target, at, offsets, costs, count)
                done += stop - start
    return out[:total]
