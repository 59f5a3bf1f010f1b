"""One image of a TIFF as a table of pages, with what the file declares of its axes."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from sepdask.errors import InputError
from sepdask.geometry import Shape
from sepdask.io.readers.tiff.pages import Encoding, Page

MAX_PLANES = 10**7

SEPARATE_AXES = {
    "R": "position", "P": "position", "M": "tile", "J": "column", "K": "row", "A": "angle",
    "H": "lifetime", "L": "exposure", "V": "repeat",
}  # fmt: skip
"""tifffile's letters for the axes that count separate images, and their names."""


@dataclass(frozen=True)
class Calibration:
    """Spacing and origin by tifffile's axis letter, channel names, and the meaning of values."""

    spacing: Mapping[str, tuple[float, str | None]] = field(default_factory=dict)  # step and unit
    origin: Mapping[str, float] = field(default_factory=dict)
    channel_names: Sequence[str] | None = None
    polynomial: tuple[float, ...] = ()  # gives a stored value's true one; the constant comes first


@dataclass(frozen=True, eq=False)
class Stack:
    """``table`` holds a `Page`, or None if it is missing, for each index of the outer axes.

    ``axes`` has tifffile's letter for each of those, and then for each axis of ``page_shape``.
    """

    table: np.ndarray
    page_shape: Shape
    axes: str
    calibration: Calibration = field(default_factory=Calibration)
    damage: str | None = None  # why pages are missing, or that the file is cut short

    @property
    def shape(self) -> Shape:
        return (*self.table.shape, *self.page_shape)

    @property
    def present(self) -> np.ndarray:
        return np.asarray(self.table != None, bool)  # noqa: E711

    @property
    def first(self) -> Page:
        return next(filter(None, self.table.flat))

    def take(self, indices: Mapping[int, Sequence[int]]) -> Stack:
        """Keep these evenly spaced indices of some outer axes, and drop those left with one."""
        table, known = self.table, self.calibration
        spacing, origin, names = dict(known.spacing), dict(known.origin), known.channel_names
        for axis, kept in indices.items():
            table, letter = table.take(kept, axis), self.axes[axis]
            if letter == "C" and names and len(names) == self.shape[axis]:
                names = [names[i] for i in kept]
            if letter in spacing:
                step, unit = spacing[letter]
                origin[letter] = origin.get(letter, 0.0) + step * kept[0]
                spacing[letter] = (step * (kept[1] - kept[0] if len(kept) > 1 else 1), unit)
        dropped = tuple(axis for axis, kept in indices.items() if len(kept) == 1 < self.shape[axis])
        return replace(
            self,
            table=table.squeeze(dropped),
            axes="".join(letter for i, letter in enumerate(self.axes) if i not in dropped),
            calibration=replace(known, spacing=spacing, origin=origin, channel_names=names),
        )

    def split(self) -> list[Stack]:
        """Return a stack for each position, tile or other separate image."""
        axes = [i for i in range(self.table.ndim) if self.axes[i] in SEPARATE_AXES]
        parts = [
            self.take({axis: [at] for axis, at in zip(axes, index, strict=True)})
            for index in np.ndindex(*(self.shape[axis] for axis in axes))
        ]
        is_grid = bool(set("JK") & set(self.axes))  # of which any tiles may have been acquired
        return [part for part in parts if not is_grid or part.present.any()]

    def complete_part(self) -> Stack | None:
        """Return the largest box that starts at the first plane and lacks none, if there is one.

        Frames or slices are given up before channels are.
        """
        present = self.present
        if not present.flat[0]:
            return None
        boxes: list[Shape] = [] if present.ndim else [()]
        for axis in range(present.ndim):
            for kept in ("", "C", self.axes):  # the slower axes that stay whole
                box = [
                    n if i >= axis or self.axes[i] in kept else 1 for i, n in enumerate(self.shape)
                ]
                within = np.moveaxis(present[tuple(map(slice, box[: present.ndim]))], axis, 0)
                box[axis] = int(np.cumprod(within.reshape(len(within), -1).all(axis=1)).sum())
                boxes += [tuple(box[: present.ndim])] * bool(box[axis])
        channel = self.axes.find("C", 0, present.ndim)
        best = max(boxes, key=lambda box: (channel >= 0 and box[channel], math.prod(box)))
        return replace(self.take({i: range(n) for i, n in enumerate(best)}), damage=None)


def empty_table(shape: Sequence[int]) -> np.ndarray:
    """Return a table of this outer shape in which every page is missing."""
    if not 0 < math.prod(shape) <= MAX_PLANES:
        raise InputError(
            f"A TIFF declares {math.prod(shape):,} planes, but must have from 1 to "
            f"{MAX_PLANES:,}. Save it in smaller parts."
        )
    return np.full(shape, None, object)


def stack_of(
    pages: Sequence[Page | None],
    sizes: Sequence[tuple[str, int]],
    encoding: Encoding,
    calibration: Calibration | None = None,
) -> Stack:
    """Arrange ``pages`` along outer axes of these letters and sizes, the slowest first.

    Axes of length 1 are left out, and pages that the list is too short for are missing.
    """
    sizes = [(letter, size) for letter, size in sizes if size != 1]
    table = empty_table([size for _, size in sizes])
    table.reshape(-1)[: len(pages)] = pages
    axes = "".join(letter for letter, _ in sizes) + encoding.axes
    return Stack(table, encoding.shape, axes, calibration or Calibration())


def surplus_pages(path: object, found: int, declared: int) -> InputError:
    """Return the refusal of a file that has more pages than its metadata declares."""
    return InputError(
        f"{path} has {found} pages, but its metadata accounts for {declared}, so their axes are "
        f"not known. Save it again, or read the pages as a plain stack with {path}/pages."
    )
