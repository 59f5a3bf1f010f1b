"""Regions, grids and halos. Nothing here touches data."""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import numpy as np
    from numpy.random import Generator

Shape = tuple[int, ...]

_AXIS_SPELLINGS = {"time": "t", "channel": "c", "class": "c"} | {a: a for a in "tczyx"}


def axis_letter(name: object) -> str | None:
    """The letter of ``tczyx`` that an axis called ``name`` stands for, if any."""
    return _AXIS_SPELLINGS.get(str(name).lower())


@dataclass(frozen=True, slots=True)
class Region:
    """The box ``start <= index < stop``."""

    start: Shape
    stop: Shape

    @classmethod
    def whole(cls, shape: Sequence[int]) -> Region:
        return cls((0,) * len(shape), tuple(shape))

    @classmethod
    def around(cls, wanted: np.ndarray) -> Region:
        """The bounding box of the true elements of ``wanted``, of which there must be one."""
        axes = range(wanted.ndim)
        profiles: list[Any] = [wanted.any(axis=(*axes[:a], *axes[a + 1 :])) for a in axes]
        hits = [profile.nonzero()[0] for profile in profiles]
        return cls(tuple(int(h[0]) for h in hits), tuple(int(h[-1]) + 1 for h in hits))

    @property
    def shape(self) -> Shape:
        return tuple(map(operator.sub, self.stop, self.start))

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def slices(self) -> tuple[slice, ...]:
        return tuple(map(slice, self.start, self.stop))

    def grown(self, halo: Sequence[int], within: Sequence[int]) -> Region:
        """Add ``halo`` on both sides, but stay inside an image of shape ``within``.

        ::

            image   |----------------------|
            region   [#####]      [#####]
            grown   [.#####...][...#####...]
        """
        return Region(
            tuple(max(a - h, 0) for a, h in zip(self.start, halo, strict=True)),
            tuple(min(b + h, n) for b, h, n in zip(self.stop, halo, within, strict=True)),
        )

    def padded(self, halo: Sequence[int]) -> Region:
        """Add ``halo`` on both sides, also past the image's edges."""
        return Region(
            tuple(a - h for a, h in zip(self.start, halo, strict=True)),
            tuple(b + h for b, h in zip(self.stop, halo, strict=True)),
        )

    def shifted(self, offset: Sequence[int]) -> Region:
        return Region(
            tuple(a + o for a, o in zip(self.start, offset, strict=True)),
            tuple(b + o for b, o in zip(self.stop, offset, strict=True)),
        )

    def relative_to(self, outer: Region) -> Region:
        """The same box, as indices into an array that holds ``outer``."""
        return self.shifted([-a for a in outer.start])

    def cells(self, cell: Shape) -> Iterator[Region]:
        """Cut the box into cells from its start, in C order. The last on an axis may be short."""
        starts = list(map(range, self.start, self.stop, cell))
        stops = [[*along[1:], along.stop][: len(along)] for along in starts]
        return map(Region, itertools.product(*starts), itertools.product(*stops))

    def __str__(self) -> str:
        return ",".join(f"{a}:{b}" for a, b in zip(self.start, self.stop, strict=True))


@dataclass(frozen=True, slots=True)
class Grid:
    """An image of ``shape`` cut into cells from its origin; the last on each axis may be short.

    Cells are numbered in C order and made on demand, so a grid of any size costs nothing.
    """

    shape: Shape
    cell: Shape

    @property
    def counts(self) -> Shape:
        return tuple(-(-n // c) for n, c in zip(self.shape, self.cell, strict=True))

    def __len__(self) -> int:
        return math.prod(self.counts)

    def __getitem__(self, number: int) -> Region:
        if not 0 <= number < len(self):
            raise IndexError(f"cell {number} of a grid of {len(self)}")
        start: Shape = ()
        for count, cell in zip(self.counts[::-1], self.cell[::-1], strict=True):
            number, index = divmod(number, count)
            start = (index * cell, *start)
        stop = (min(a + c, n) for a, c, n in zip(start, self.cell, self.shape, strict=True))
        return Region(start, tuple(stop))

    def __iter__(self) -> Iterator[Region]:
        return (self[number] for number in range(len(self)))


def round_up(value: int, multiple: int) -> int:
    return -(-value // multiple) * multiple


def random_boxes(
    grid: Grid, count: int, *, n_frames: int = 1, seed: int | Generator = 0
) -> list[tuple[int, Region]]:
    """Up to ``count`` distinct (frame, cell) pairs, in an order that only the arguments decide."""
    from numpy.random import default_rng  # NumPy is too slow to import for --help

    total = n_frames * len(grid)
    numbers = default_rng(seed).choice(total, min(total, count), replace=False).tolist()
    return [(number // len(grid), grid[number % len(grid)]) for number in numbers]
