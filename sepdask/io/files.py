"""What the readers of files share."""

import itertools
from collections.abc import Iterator

import numpy as np

from sepdask.errors import UnreachableError, UnreadableError
from sepdask.geometry import Region, Shape
from sepdask.storage.retries import StoreError
from sepdask.storage.stores import UNREACHABLE


def damaged(what: object, cause: object) -> UnreadableError:
    if isinstance(cause, OSError) and cause.errno:
        return unreadable(what, cause)
    return UnreadableError(
        f"{what} is damaged or incomplete ({cause}). Restore it, or write it again."
    )


def unreadable(what: object, cause: Exception) -> UnreadableError:
    if isinstance(cause, StoreError):
        kind = UnreachableError if cause.errno == UNREACHABLE else UnreadableError
        return kind(f"{what} cannot be read: {cause.strerror}.")
    reason = str(cause) or type(cause).__name__
    return UnreadableError(f"{what} cannot be read ({reason}). Check its storage and permissions.")


def cells_in(region: Region, cell: Shape) -> Iterator[Shape]:
    """Grid indices of the cells of shape ``cell`` that ``region`` touches."""
    spans = zip(region.start, region.stop, cell, strict=True)
    return itertools.product(*(range(a // c, -(-b // c)) for a, b, c in spans))


def cell_part(index: Shape, cell: Shape, region: Region) -> Region:
    """The part of ``region`` that lies in the cell at ``index``."""
    return Region(
        tuple(max(i * c, a) for i, c, a in zip(index, cell, region.start, strict=True)),
        tuple(min(i * c + c, b) for i, c, b in zip(index, cell, region.stop, strict=True)),
    )


def paste(data: np.ndarray, index: Shape, cell: Shape, region: Region, out: np.ndarray) -> None:
    """Copy what ``region`` needs from the cell's ``data`` to ``out``, which holds ``region``."""
    part = cell_part(index, cell, region)
    corner = tuple(i * c for i, c in zip(index, cell, strict=True))
    out[part.relative_to(region).slices] = data[part.relative_to(Region(corner, corner)).slices]
