"""The runs of equal values along the rows of an array, of which masks have few."""

import numpy as np

from sepdask.kernels.codegen.jit import kernel


def as_bits(values: np.ndarray) -> np.ndarray:
    """Return ``values`` as unsigned integers, so that kernels are compiled for few types."""
    return np.require(values, requirements=["C", "W"]).view(f"u{values.itemsize}")


def find_runs(values: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Find the runs of each value but 0 along the last axis.

    Return the number of runs before each row, with their total last; each run's start and stop;
    and its value's bits.
    """
    lines = as_bits(values).reshape(-1, values.shape[-1])
    rows = _row_starts(lines)
    return rows, *_spans(lines, rows)


@kernel
def _row_starts(values: np.ndarray) -> np.ndarray:
    starts = np.zeros(len(values) + 1, np.int64)
    for row in range(len(values)):
        before, here = values[row, :-1], values[row, 1:]
        count = np.int32(values[row, 0] != 0)
        for x in range(np.uint64(len(here))):
            count += np.int32((here[x] != before[x]) & (here[x] != 0))
        starts[row + 1] = starts[row] + count
    return starts


@kernel
def _spans(values: np.ndarray, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    spans, found = np.empty((rows[-1], 2), np.int32), np.empty(rows[-1], values.dtype)
    length = values.shape[1]
    # Whether each voxel differs from the one before, so that eight can be skipped at once.
    words = np.zeros(length // 8 + 1, np.uint64)
    changes = words.view(np.uint8)
    later = changes[1:]
    for row in range(len(values)):
        run, line = rows[row], values[row]
        if run == rows[row + 1]:
            continue
        before, here = line[:-1], line[1:]
        for x in range(np.uint64(len(here))):
            later[x] = here[x] != before[x]
        changes[0], changes[length], is_open = 1, 1, False
        for word in range(len(words)):
            left = words[word]
            while left:
                lowest = left & (~left + np.uint64(1))
                left ^= lowest
                at = 8 * word + np.int64(lowest * np.uint64(0x0001020304050607) >> np.uint64(56))
                if is_open:
                    spans[run, 1] = at
                    run += 1
                is_open = at < length and line[at] != 0
                if is_open:
                    spans[run, 0], found[run] = at, line[at]
    return spans, found


@kernel
def runs_between(rows: np.ndarray, spans: np.ndarray, length: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the rows and spans of the runs of 0, given those of the rest."""
    starts, gaps = np.zeros_like(rows), np.empty((len(spans) + len(rows), 2), np.int32)
    count = 0
    for row in range(len(rows) - 1):
        start = 0
        for run in range(rows[row], rows[row + 1]):
            gaps[count, 0], gaps[count, 1] = start, spans[run, 0]
            count += spans[run, 0] > start
            start = spans[run, 1]
        gaps[count, 0], gaps[count, 1] = start, length
        count += length > start
        starts[row + 1] = count
    return starts, gaps[:count]
