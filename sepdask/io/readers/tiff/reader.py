"""Reader for TIFF: plain, BigTIFF, ImageJ and OME. Only the strips or tiles needed are decoded."""

import logging
import math
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from functools import lru_cache, partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import tifffile

from sepdask.errors import InputError, MissingInputError
from sepdask.geometry import Region, Shape
from sepdask.io.image.image import RawImage
from sepdask.io.readers.files import (
    MAX_LISTED,
    cells_in,
    check_metadata_size,
    confirm_unchanged,
    damaged,
    paste,
)
from sepdask.io.readers.raw import read_raw
from sepdask.io.readers.tiff.metadata import calibration, files_named
from sepdask.storage.locations import FileVersion, Location, Url, file_stamp
from sepdask.storage.ranges import Span, read_ranges


class _Page(NamedTuple):
    path: Location
    offsets: tuple[int, ...]
    sizes: tuple[int, ...]


class _Layout(NamedTuple):
    """Where the pixels are. A page's ``shape`` is (planar samples, depth, y, x, samples)."""

    pages: list[_Page]
    shape: Shape
    segment: Shape
    decode: Callable[..., tuple[np.ndarray | None, Any, Any]]


class TiffReader:
    def __init__(self, path: Location, inner: str, series: tifffile.TiffPageSeries) -> None:
        self.path, self.inner = path, inner
        self.stamp = file_stamp(path)
        self.shape: Shape = tuple(series.shape)
        self.dtype = np.dtype(series.dtype)
        self.stored_dtype = self.dtype.newbyteorder(series.keyframe.parent.byteorder)
        is_elsewhere = _is_companion(path) or series.is_multifile
        # None unless it is one uncompressed run of bytes.
        self.offset = None if is_elsewhere else series.dataoffset
        self.files = [path]  # those that hold its planes
        self.page_axes = _page_axes(series)
        segment = _segment_shape(series.keyframe)
        self.chunks: Shape = (1,) * len(self.shape)
        if self.offset is None:
            self.chunks = tuple(1 if axis is None else segment[axis] for axis in self.page_axes)
            # This also refuses missing and truncated pages before any work.
            self.files = sorted({page.path for page in _layout(path, self.stamp, inner).pages})
        elif self.offset + series.nbytes > self.stamp[0]:
            raise damaged(path, "it ends before its pixels do")

    def read(self, region: Region) -> np.ndarray:
        confirm_unchanged(self.path, self.stamp)
        if self.offset is not None:
            return read_raw(self.path, self.offset, self.shape, self.stored_dtype, region)
        layout = _layout(self.path, self.stamp, self.inner)
        outer = [i for i, axis in enumerate(self.page_axes) if axis is None]
        start, stop = [0] * 5, [1] * 5
        for axis, first, end in zip(self.page_axes, region.start, region.stop, strict=True):
            if axis is not None:
                start[axis], stop[axis] = first, end
        within_page = Region(tuple(start), tuple(stop))
        numbers = np.arange(len(layout.pages)).reshape([self.shape[i] for i in outer])
        numbers = np.ravel(numbers[tuple(region.slices[i] for i in outer)])
        out = np.zeros((len(numbers), *within_page.shape), self.dtype)
        _read_pages(layout, [layout.pages[number] for number in numbers], within_page, out)
        return out.reshape(region.shape)

    def fingerprint(self) -> dict[str, Any]:
        if self.files == [self.path]:
            return {"files": [list(self.stamp)]}
        return {"files": [list(file_stamp(path)) for path in self.files]}


def read_tiff(path: Location, inner: str = "") -> RawImage:
    """``inner`` numbers one of several images. ``path`` may be an OME-TIFF's companion file."""
    with _opened(path) as file:
        series = _chosen_series(file, path, inner)
        pixels = TiffReader(path, inner, series)
        found, letters = calibration(file, int(inner or 0)), series.axes
    is_colour = "C" not in letters
    names = [{"S": "c" if is_colour else "s"}.get(letter, letter.lower()) for letter in letters]
    declared = {i: found.spacing[a] for i, a in enumerate(letters) if a in found.spacing}
    scale = {i: step for i, (step, _) in declared.items()}
    units = {i: unit for i, (_, unit) in declared.items() if unit}
    location = str(path / inner if inner else path)
    stored = RawImage(
        pixels, location, location, names, scale, units=units, channel_names=found.channel_names
    )
    origin = {i: found.origin[a] for i, a in enumerate(letters) if a in found.origin}
    return replace(stored, origin=origin) if any(origin.values()) else stored


def _is_companion(path: Location) -> bool:
    return path.name.lower().endswith(".companion.ome") and not isinstance(path, Url)


@contextmanager
def _tiff_file(path: Location) -> Iterator[tifffile.TiffFile]:
    omexml = None
    if _is_companion(path):
        check_metadata_size(path, file_stamp(path)[0])
        omexml = path.read_bytes().decode("utf-8-sig")
        path = path.parents[0] / files_named(omexml)[0]
    with (
        path.open() if isinstance(path, Url) else nullcontext(path) as stream,
        tifffile.TiffFile(stream, omexml=omexml) as file,
    ):
        check_metadata_size(f"The description in {path}", len(file.pages.first.description))
        yield file


def _lacking(path: Location, file: tifffile.TiffFile, plane: int) -> InputError:
    names = files_named(file.ome_metadata or "") if file.is_ome else []
    if len(names) > 1 and isinstance(path, Url):
        return InputError(f"{path} is an OME-TIFF of several files. Copy them all to a disk.")
    lost = (name for name in names if len(names) > 1 and not (path.parents[0] / name).exists())
    name = next(lost, None)
    return damaged(path, f"its part {name} is missing" if name else f"plane {plane} is missing")


@contextmanager
def _opened(path: Location) -> Iterator[tifffile.TiffFile]:
    """tifffile logs damage and goes on with the pages that it has; we must not."""
    complaints: list[str] = []
    thread = threading.get_ident()

    def note(record: logging.LogRecord) -> bool:
        if record.thread != thread:
            return True
        message = record.getMessage()
        is_serious = record.levelno >= logging.ERROR or "corrupted file" in message
        if is_serious and "TiffTag" not in message:  # a bad private tag does not harm pixels
            complaints.append(message)
        return False

    logger = logging.getLogger("tifffile")
    logger.addFilter(note)
    try:
        with _tiff_file(path) as file:
            yield file
    except InputError:
        raise
    except Exception as error:  # a broken header can fail anywhere in the parser
        raise damaged(path, error) from error
    finally:
        logger.removeFilter(note)
    if complaints:
        raise damaged(path, complaints[0])


def _chosen_series(file: tifffile.TiffFile, path: Location, inner: str) -> tifffile.TiffPageSeries:
    images = [series for series in file.series if not series.keyframe.is_reduced] or file.series
    if inner:
        if not inner.isdecimal() or int(inner) >= len(images):
            raise MissingInputError(
                f"{path} has no image {inner}. Its images are numbered from 0 to {len(images) - 1}."
            )
        return images[int(inner)]
    if len(images) == 1:
        return images[0]
    planes_alike = len({(series.shape, series.dtype) for series in images}) == 1
    if planes_alike and file.is_shaped and all(len(series) == 1 for series in images):
        pages = [series.keyframe for series in images]  # a stack written one plane at a time
        first = images[0]
        return tifffile.TiffPageSeries(
            pages, (len(pages), *first.shape), first.dtype, "I" + first.axes
        )
    listed = ", ".join(f"{i} {series.shape}" for i, series in enumerate(images[:MAX_LISTED]))
    raise InputError(
        f"{path} holds {len(images)} images: {listed}. "
        f"Add the one you mean to the path, as in {path}/0."
    )


def _page_axes(series: tifffile.TiffPageSeries) -> list[int | None]:
    """For each axis of the series, the axis of a page that it is; None for the others."""
    page_shape = series.keyframe.shaped
    unmatched = [axis for axis in range(5) if page_shape[axis] > 1]
    axes: list[int | None] = []
    for size in reversed(series.shape):
        if unmatched and size == page_shape[unmatched[-1]]:
            axes.append(unmatched.pop())
        else:
            axes.append(None)
    if unmatched and series.dataoffset is None:
        raise InputError(f"The shape {series.shape} does not fit the TIFF's pages, {page_shape}.")
    return axes[::-1]


def _segment_shape(page: tifffile.TiffPage) -> Shape:
    if page.is_tiled:
        return (1, page.tiledepth, page.tilelength, page.tilewidth, page.shaped[4])
    return (1, 1, min(page.rowsperstrip, page.imagelength), page.imagewidth, page.shaped[4])


@lru_cache(maxsize=64)
def _layout(path: Location, stamp: FileVersion, inner: str) -> _Layout:
    """Parsed once in each process. ``stamp`` keeps a rewritten file out of the cache."""
    with _opened(path) as file:
        series = _chosen_series(file, path, inner)
        pages, key, is_companion = [], series.keyframe, _is_companion(path)
        for number, page in enumerate(series):
            if page is None or (isinstance(path, Url) and page.parent is not file):
                raise _lacking(path, file, number)
            is_own = page.parent is file and not is_companion
            home = path if is_own else Path(page.parent.filehandle.path)
            if page.parent is not file and page.hash != key.hash:
                raise damaged(home, f"its planes are not stored like those of {path.name}")
            ends = map(sum, zip(page.dataoffsets, page.databytecounts, strict=True))
            if max(ends) > page.parent.filehandle.size:
                raise damaged(home, f"it ends before plane {number} does")
            pages.append(_Page(home, page.dataoffsets, page.databytecounts))
        if len(pages) * key.size != math.prod(series.shape):
            raise damaged(path, f"it has {len(pages)} planes for a shape of {series.shape}")
        decode = partial(key.decode, jpegtables=key.jpegtables, jpegheader=key.jpegheader)
        return _Layout(pages, key.shaped, _segment_shape(key), decode)


def _read_pages(layout: _Layout, pages: list[_Page], region: Region, out: np.ndarray) -> None:
    counts = [-(-n // c) for n, c in zip(layout.shape, layout.segment, strict=True)]
    cells = {int(np.ravel_multi_index(c, counts)): c for c in cells_in(region, layout.segment)}

    def segments() -> Iterator[tuple[Span, int, np.ndarray]]:
        for page, plane in zip(pages, out, strict=True):
            for number in cells:
                try:
                    offset, size = page.offsets[number], page.sizes[number]
                except IndexError:
                    raise damaged(page.path, f"it lists no strip or tile {number}") from None
                if size:  # a sparse file leaves empty tiles out
                    yield Span(page.path, offset, offset + size), number, plane

    pieces = read_ranges(span for span, _, _ in segments())
    for span, number, plane in segments():
        try:
            data = layout.decode(next(pieces), number)[0]
        except Exception as error:  # each codec has its own type
            place = f"The strip or tile at byte {span.start} of {span.place}"
            raise damaged(place, error) from error
        paste(np.asarray(data)[None], cells[number], layout.segment, region, plane)
