"""Reader for TIFF in all its dialects. Only the strips or tiles that are needed are decoded."""

from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

import numpy as np
import tifffile

from sepdask.errors import InputError, MissingInputError, UnreadableError
from sepdask.geometry import Region, Shape
from sepdask.io.image.image import RawImage
from sepdask.io.readers.files import MAX_LISTED, SeveralImagesError, confirm_unchanged, damaged
from sepdask.io.readers.raw import read_raw
from sepdask.io.readers.series import PARTIAL, merge_channels
from sepdask.io.readers.tiff.dialects import CUT_SHORT, page_stack, stacks_in
from sepdask.io.readers.tiff.microscopes import NDTIFF_INDEX, is_ndtiff
from sepdask.io.readers.tiff.ome import OmeSet, is_companion, ome_set, set_naming
from sepdask.io.readers.tiff.pages import open_tiff, read_pages
from sepdask.io.readers.tiff.stack import SEPARATE_AXES, Stack
from sepdask.storage.locations import FileVersion, Location, file_stamp
from sepdask.storage.patterns import name_matches

PAGES = "pages"
_AXIS_NAMES: dict[str, str | None] = {
    **SEPARATE_AXES,
    **{"S": "sample", "E": "wavelength", "I": None, "Q": None},
}
_SIGNED_16_BITS = (-32768.0, 1.0)  # the calibration with which ImageJ stores int16 as uint16


@dataclass(frozen=True)
class _Request:
    """Which image of a file to read, and how."""

    path: Location
    number: int | None
    mode: str  # "", PARTIAL or PAGES
    pattern: str | None  # the files to take of an OME-TIFF
    alone: bool  # it is one of a folder of slices, which no other file describes

    def __str__(self) -> str:
        place = self.path.parents[0] / self.pattern if self.pattern else self.path
        parts = ("" if self.number is None else str(self.number), self.mode)
        return str(place / "/".join(filter(None, parts)) if any(parts) else place)


class TiffReader:
    """The pixels of one image. Each process that reads them parses the file's pages once."""

    def __init__(self, request: _Request, stack: Stack) -> None:
        self.request, first = request, stack.first
        self.shape, encoding = stack.shape, first.encoding
        self.stored_dtype = encoding.dtype.newbyteorder(encoding.byteorder)
        self.polynomial = stack.calibration.polynomial if encoding.dtype.kind == "u" else ()
        self.dtype = np.dtype(np.float32) if self.polynomial else encoding.dtype
        if self.polynomial == _SIGNED_16_BITS and encoding.dtype == np.uint16:
            self.dtype = np.dtype(np.int16)
        self.files = sorted({page.path for page in stack.table.flat})
        self.stamps = {path: file_stamp(path) for path in self.files}
        is_one_run = len(self.files) == 1 and all(
            page.is_raw and page.start == first.start + number * encoding.nbytes
            for number, page in enumerate(stack.table.flat)
        )
        self.offset = first.start if is_one_run else None
        self.chunks: Shape = (1,) * len(self.shape)
        if not is_one_run:
            axes = _page_axes(stack, request)
            inner = (1 if axis is None else encoding.segment[axis] for axis in axes)
            self.chunks = (*self.chunks[: stack.table.ndim], *inner)

    def read(self, region: Region) -> np.ndarray:
        if self.offset is None:
            values = self._decode(region)
        else:
            confirm_unchanged(self.files[0], self.stamps[self.files[0]])
            values = read_raw(self.files[0], self.offset, self.shape, self.stored_dtype, region)
        if self.dtype == np.int16 and self.polynomial:
            return (values ^ np.uint16(0x8000)).view(np.int16)
        if self.polynomial:
            levels = np.arange(int(values.max(initial=0)) + 1)
            return np.polyval(self.polynomial[::-1], levels).astype(self.dtype)[values]
        return values

    def _decode(self, region: Region) -> np.ndarray:
        confirm_unchanged(self.files[0], self.stamps[self.files[0]])
        stack = _cached_stack(self.request, tuple(self.stamps.values()))
        if stack.shape != self.shape:
            raise InputError(f"{self.request} has changed since it was opened. Open it again.")
        outer = stack.table.ndim
        pages = np.ravel(stack.table[region.slices[:outer]]).tolist()
        for path in {page.path for page in pages} - {self.files[0]}:
            confirm_unchanged(path, self.stamps[path])
        start, stop = [0] * 5, [1] * 5
        for axis, span in zip(_page_axes(stack, self.request), region.slices[outer:], strict=True):
            if axis is not None:
                start[axis], stop[axis] = span.start, span.stop
        within_page = Region(tuple(start), tuple(stop))
        out = np.zeros((len(pages), *within_page.shape), self.stored_dtype.newbyteorder("="))
        read_pages(pages, within_page, out)
        return out.reshape(region.shape)

    def fingerprint(self) -> dict[str, Any]:
        return {"files": [list(stamp) for stamp in self.stamps.values()]}


def split_request(inner: str) -> tuple[int | None, str] | None:
    """Split a path such as ``2/partial`` into an image's number and a mode; None if it is not."""
    parts = sorted(inner.split("/")) if inner else []  # the number may also come last
    number = int(parts.pop(0)) if parts and parts[0].isdecimal() else None
    return (number, "".join(parts)) if parts in ([], [PARTIAL], [PAGES]) else None


def read_tiff(
    path: Location, inner: str = "", *, pattern: str | None = None, alone: bool = False
) -> RawImage:
    """Open a TIFF, or an OME-TIFF by any of its files or by its companion file.

    ``inner`` may number one of several images, and may end in ``partial`` for the complete part
    of an acquisition that stopped early, or ``pages`` for the pages as a plain stack.
    ``pattern`` picks some files of an OME-TIFF. ``alone`` says that it is a separate slice.
    """
    if (parts := split_request(inner)) is None:
        raise MissingInputError(
            f"{path} has no image {inner}. A TIFF's images are numbered from 0, as in {path}/0."
        )
    request = _Request(path, *parts, pattern, alone)
    stack = _find_stack(request)
    known, letters = stack.calibration, stack.axes
    spacing = {i: known.spacing[a] for i, a in enumerate(letters) if a in known.spacing}
    origin = {i: known.origin[a] for i, a in enumerate(letters) if a in known.origin}
    stored = RawImage(
        TiffReader(request, stack),
        str(request),
        str(request),
        [_AXIS_NAMES.get(letter, letter.lower()) for letter in letters],
        scale={i: step for i, (step, _) in spacing.items()},
        origin=origin if any(origin.values()) else {},
        units={i: unit for i, (_, unit) in spacing.items() if unit},
        channel_names=known.channel_names,
    )
    return merge_channels(stored)


def linked_files(path: Location) -> set[str]:
    """Return the names of all files of the acquisition that ``path`` says it belongs to."""
    with nullcontext() if is_companion(path) else open_tiff(path) as file:
        if found := ome_set(path, file) or set_naming(path, file):
            return {found.holder.name, *found.files()}
        if file and is_ndtiff(file):
            stacks_in(file)  # refuses one without its index
            entries = tifffile.read_ndtiff_index(str(path.parents[0] / NDTIFF_INDEX))
            return {NDTIFF_INDEX, *(entry[1] for entry in entries)}
        if file and file.tiff.is_mmstack:
            pages = (page for stack in stacks_in(file) for page in stack.table.flat)
            return {page.path.name for page in pages if page}
    return {path.name}


@lru_cache(maxsize=64)
def _cached_stack(request: _Request, stamps: tuple[FileVersion, ...]) -> Stack:
    """Parse the image once in each process. ``stamps`` keep rewritten files out of the cache."""
    return _find_stack(request)


def _find_stack(request: _Request) -> Stack:
    path = request.path
    with nullcontext() if is_companion(path) else open_tiff(path) as file:
        if file and request.mode == PAGES:
            return _complete(_chosen([page_stack(file)], request), request)
        if file and file.has_lost_metadata() and not file.tiff.is_mmstack:  # which has an index
            raise UnreadableError(
                f"{path} is damaged or incomplete: {CUT_SHORT}, and has lost the metadata that "
                f"names its axes. Restore it, or read its whole pages as a plain stack with "
                f"{path}/{PAGES}."
            )
        try:
            if found := ome_set(path, file) or (None if request.alone else set_naming(path, file)):
                return _complete(_chosen_ome(found, request), request)
            return _complete(_chosen(stacks_in(file) if file else [], request), request)
        except (KeyError, ValueError, ZeroDivisionError) as error:
            if isinstance(error, InputError):
                raise
            raise damaged(path, f"its metadata is invalid: {error!r}") from error


def _chosen(stacks: list[Stack], request: _Request) -> Stack:
    if len(stacks) == 1 and request.number is None and stacks[0].present.all():
        return stacks[0]  # any positions are then named as such, so that axes= can rename them
    parts = [part for stack in stacks for part in stack.split()]
    if len(parts) == 1 and request.number == 0 and SEPARATE_AXES.keys() & set(parts[0].axes[-3:]):
        raise MissingInputError(f"{request} lies within the pages.")  # the caller picks it then
    return parts[_number([part.shape for part in parts], request)]


def _chosen_ome(found: OmeSet, request: _Request) -> Stack:
    images, pattern = found.images, request.pattern
    if pattern:
        images = [i for i in images if any(name_matches(n, pattern) for n in found.files(i))]
    if request.number is None and len(images) > 1:
        stored = list(filter(found.is_stored, images))
        images = stored if len(stored) == 1 else images  # one position, copied without the others
    if len(images) == 1:
        return _chosen([found.stack(images[0], pattern)], request)
    parts = [(image, part) for image in images for part in range(found.count_parts(image))]
    image, part = parts[_number([found.part_shape(image) for image, _ in parts], request)]
    return found.stack(image, pattern).split()[part]


def _number(shapes: list[Shape], request: _Request) -> int:
    """Return the number of the image that is asked for, among those of these shapes."""
    count = len(shapes)
    whole = replace(request, number=None, mode="")
    if request.number is None and count != 1:
        listed = ", ".join(f"{i} {shape}" for i, shape in enumerate(shapes[:MAX_LISTED]))
        error = SeveralImagesError(
            f"{whole} holds {count} images: {listed}. "
            f"Add the one you mean to the path, as in {replace(request, number=0)}."
        )
        error.names = [str(number) for number in range(count)]
        raise error
    if (request.number or 0) >= count:
        raise MissingInputError(
            f"{whole} has no image {request.number}. Its images are numbered from 0 to {count - 1}."
        )
    return request.number or 0


def _complete(stack: Stack, request: _Request) -> Stack:
    """Return ``stack`` if it is whole, or its complete part if that was asked for."""
    present = stack.present
    if stack.damage or not present.all():
        part = stack.complete_part()
        # Programs that split a stack into slices may copy its description into each.
        is_slice = request.alone and not stack.damage and present.sum() == 1
        if part is None or not (request.mode == PARTIAL or is_slice):
            missing = f"{(~present).sum()} of its {present.size} planes are missing"
            cause = "; ".join(filter(None, [stack.damage, "" if present.all() else missing]))
            if part is None:
                raise damaged(request, cause)
            raise UnreadableError(
                f"{request} is damaged or incomplete ({cause}). Restore it, or, if the acquisition "
                f"stopped early, read the complete part, of shape {part.shape}, with "
                f"{replace(request, mode=PARTIAL)}."
            )
        stack = part
    first = stack.first.encoding
    for page in stack.table.flat:
        if not page.encoding.is_like(first):
            raise damaged(
                page.path,
                f"a plane is {page.encoding.shape} {page.encoding.dtype}, but the first of "
                f"{request.path.name} is {first.shape} {first.dtype}",
            )
    return stack


def _page_axes(stack: Stack, request: _Request) -> list[int | None]:
    """For each axis of the stack's ``page_shape``, return its place in a page's full shape."""
    full = stack.first.encoding.full_shape
    if [n for n in stack.page_shape if n > 1] != [n for n in full if n > 1]:
        raise InputError(f"{request} declares the shape {stack.shape}, but its pages are {full}.")
    longer = (axis for axis, size in enumerate(full) if size > 1)
    return [next(longer) if size > 1 else None for size in stack.page_shape]
