"""Copies a box out of an image, continuing the image past its edges as SciPy does.

::

    reflect   d c b a | a b c d | d c b a
    mirror      d c b | a b c d | c b a
    nearest   a a a a | a b c d | d d d d
    wrap      a b c d | a b c d | a b c d
    constant  k k k k | a b c d | k k k k
"""

import itertools
from functools import lru_cache

import numpy as np

from sepdask.errors import one_of
from sepdask.geometry import Region

MODES = ("reflect", "constant", "nearest", "mirror", "wrap")
_SYNONYMS = {"grid-mirror": "reflect", "grid-constant": "constant", "grid-wrap": "wrap"}


def parse_mode(mode: object) -> str:
    return one_of("mode", _SYNONYMS.get(str(mode), mode), MODES)


def fold(indices: np.ndarray, length: int, mode: str) -> np.ndarray:
    """The index inside an axis that each of ``indices`` stands for (not for ``constant``)."""
    if mode == "nearest" or length == 1:
        return indices.clip(0, length - 1)
    if mode == "wrap":
        return indices % length
    repeated_edge = int(mode == "reflect")
    period = 2 * (length - 1 + repeated_edge)
    phase = indices % period
    return np.where(phase < length, phase, period - repeated_edge - phase)


@lru_cache(maxsize=1024)
def _runs(start: int, stop: int, length: int, mode: str) -> list[tuple[slice, slice | None]]:
    """Pairs of target and source slices that cover ``start:stop``; None stands for the constant."""
    if mode == "constant":
        low, high = max(start, 0), min(stop, length)
        inside = (slice(low - start, high - start), slice(low, high))
        return [(slice(low - start), None), inside, (slice(high - start, None), None)]
    sources = fold(np.arange(start, stop), length, mode).tolist()
    runs: list[tuple[slice, slice | None]] = []
    begin = 0
    while begin < len(sources):
        end = begin + 1
        step = sources[end] - sources[begin] if end < len(sources) else 0
        while end < len(sources) and abs(step) <= 1 and sources[end] - sources[end - 1] == step:
            end += 1
        first, last = sources[begin], sources[end - 1]
        if first <= last:  # a source of one element is broadcast
            runs.append((slice(begin, end), slice(first, last + 1)))
        else:
            runs.append((slice(begin, end), slice(first, last - 1 if last else None, -1)))
        begin = end
    return runs


def gather(
    image: np.ndarray, box: Region, out: np.ndarray, mode: str = "reflect", constant: float = 0.0
) -> None:
    """Fill ``out`` (C, *box.shape) from ``image`` (C, *shape), converting any real dtype."""
    axes = zip(box.start, box.stop, image.shape[1:], strict=True)
    with np.errstate(over="ignore"):  # what float32 cannot hold becomes infinite
        for runs in itertools.product(*(_runs(a, b, n, mode) for a, b, n in axes)):
            targets, sources = zip(*runs, strict=True)
            out[:, *targets] = constant if None in sources else image[:, *sources]
