"""Errors, size checks and grid arithmetic that the readers of files share."""

import itertools
from collections.abc import Iterable, Iterator
from xml.etree import ElementTree

import numpy as np

from sepdask.errors import InputError, UnreachableError, UnreadableError
from sepdask.geometry import Region, Shape
from sepdask.kernels.boxes import copy_box
from sepdask.storage.locations import FileVersion, Location, file_stamp
from sepdask.storage.retries import StoreError
from sepdask.storage.stores import UNREACHABLE

LARGEST_METADATA = 64 * 2**20
"""The size limit of one JSON or XML document. Parsing takes many times its size in memory."""

MAX_LISTED = 20


def check_metadata_size(what: object, size: int) -> None:
    """Refuse metadata that is too large to parse."""
    if size > LARGEST_METADATA:
        raise InputError(
            f"{what} is {size / 2**20:,.0f} MiB of metadata, but the limit is "
            f"{LARGEST_METADATA // 2**20} MiB. Save the image again without its bulk."
        )


def read_xml(place: Location) -> ElementTree.Element:
    """Parse an XML file, and refuse one that is too large or malformed."""
    check_metadata_size(place, file_stamp(place)[0])
    try:
        return ElementTree.fromstring(place.read_bytes())
    except ElementTree.ParseError as error:
        raise damaged(place, error) from None


class SeveralImagesError(InputError):
    """A path holds several images, whose paths within it are ``names``."""

    names: Iterable[str] = ()


def several_images(location: object, names: Iterable[str], hint: str = "") -> InputError:
    """Return the refusal of a path that does not hold exactly one image.

    ``names`` may be slow to go through, so the message takes only the first few.
    """
    if not (first := list(itertools.islice(names, MAX_LISTED + 1))):
        return InputError(f"{location} holds no image.")
    listed = ", ".join(first[:MAX_LISTED]) + (" and more" if len(first) > MAX_LISTED else "")
    error = SeveralImagesError(
        f"{location} is not one image: it holds {listed}. "
        f"Add the one you mean to the path, as in {location}/{first[0]}.{hint}"
    )
    error.names = names
    return error


def no_level(location: object, level: int, present: Iterable[int]) -> InputError:
    """Return the refusal of a pyramid level that is not among those ``present``."""
    return InputError(
        f"{location} has no level {level}. Its levels are: "
        f"{', '.join(map(str, present)) or 'none'}. Choose one with level= or --level."
    )


def confirm_unchanged(place: Location, stamp: FileVersion) -> None:
    """Refuse a file that has been rewritten since ``stamp`` was taken."""
    if file_stamp(place) != stamp:
        raise InputError(f"{place} has changed since it was opened. Open it again.")


def damaged(what: object, cause: object) -> UnreadableError:
    """Return the error for contents that cannot be parsed or decoded."""
    if isinstance(cause, OSError) and cause.errno:
        return unreadable(what, cause)
    return UnreadableError(
        f"{what} is damaged or incomplete ({cause}). Restore it, or write it again."
    )


def unreadable(what: object, cause: Exception) -> UnreadableError:
    """Return the error for a failure of the storage itself."""
    if isinstance(cause, StoreError):
        kind = UnreachableError if cause.errno == UNREACHABLE else UnreadableError
        return kind(f"{what} cannot be read: {cause.strerror}.")
    reason = str(cause) or type(cause).__name__
    return UnreadableError(f"{what} cannot be read ({reason}). Check its storage and permissions.")


def cells_in(region: Region, cell: Shape) -> Iterator[Shape]:
    """Yield the grid indices of the cells of shape ``cell`` that ``region`` touches."""
    spans = zip(region.start, region.stop, cell, strict=True)
    return itertools.product(*(range(a // c, -(-b // c)) for a, b, c in spans))


def cell_part(index: Shape, cell: Shape, region: Region) -> Region:
    """Return the part of ``region`` that lies in the cell at ``index``."""
    return Region(
        tuple(max(i * c, a) for i, c, a in zip(index, cell, region.start, strict=True)),
        tuple(min(i * c + c, b) for i, c, b in zip(index, cell, region.stop, strict=True)),
    )


def paste(data: np.ndarray, index: Shape, cell: Shape, region: Region, out: np.ndarray) -> None:
    """Copy what ``region`` needs from the cell's ``data`` to ``out``, which holds ``region``."""
    source, target = [], []
    for i, length, start, stop in zip(index, cell, region.start, region.stop, strict=True):
        corner = i * length
        first, last = max(corner, start), min(corner + length, stop)
        source.append(slice(first - corner, last - corner))
        target.append(slice(first - start, last - start))
    copy_box(data[*source], out[*target])
