"""The pages of a TIFF file: where their pixels lie, whether they are whole, and their decoding."""

from __future__ import annotations

import logging
import math
import struct
import threading
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import tifffile

from sepdask.errors import InputError
from sepdask.geometry import Region, Shape
from sepdask.io.readers.files import cells_in, check_metadata_size, damaged, paste
from sepdask.storage.locations import Location, Url, file_stamp
from sepdask.storage.ranges import Span, read_ranges

# The tags that declare axes and spacing: description, resolution, STK, LSM and ImageJ.
_METADATA_TAGS = {270, 282, 283, 33628, 33629, 34412, 50838, 50839}
_PARSER_ERRORS = (ValueError, IndexError, RuntimeError, TypeError, struct.error)


@dataclass(frozen=True, eq=False)
class Encoding:
    """How a page is stored. ``full_shape`` is (planar samples, depth, y, x, samples)."""

    shape: Shape
    axes: str
    dtype: np.dtype
    byteorder: Any
    full_shape: Shape
    segment: Shape  # a strip or a tile
    is_tiled: bool
    decode: Callable[..., tuple[np.ndarray | None, Any, Any]]

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    @property
    def segment_counts(self) -> list[int]:
        return [-(-n // side) for n, side in zip(self.full_shape, self.segment, strict=True)]

    def is_like(self, other: Encoding) -> bool:
        return (self.shape, self.dtype) == (other.shape, other.dtype)


@dataclass(frozen=True, eq=False, slots=True)
class Page:
    """The strips or tiles of a page. ``is_raw`` means that they are one uncompressed run."""

    path: Location
    encoding: Encoding
    offsets: tuple[int, ...]
    sizes: tuple[int, ...]
    is_raw: bool
    shift: int = 0  # added to every offset

    @property
    def start(self) -> int:
        return self.offsets[0] + self.shift


@contextmanager
def open_tiff(path: Location, encodings: dict[Any, Encoding] | None = None) -> Iterator[PageFile]:
    """Open ``path``. Files that are given the same ``encodings`` share their decoders."""
    thread = threading.get_ident()

    def is_from_elsewhere(record: logging.LogRecord) -> bool:
        return record.thread != thread  # we check for ourselves what tifffile would log

    logger = logging.getLogger("tifffile")
    logger.addFilter(is_from_elsewhere)
    try:
        with path.open() if isinstance(path, Url) else nullcontext(path) as stream:
            # tifffile extrapolates ScanImage's pages, as only files beyond 32-bit offsets need.
            is_large = file_stamp(path)[0] >= 2**31
            with tifffile.TiffFile(stream, is_scanimage=None if is_large else False) as tiff:
                check_metadata_size(f"The description in {path}", len(tiff.pages.first.description))
                yield PageFile(path, tiff, {} if encodings is None else encodings)
    except InputError:
        raise
    except Exception as error:  # a broken header can fail anywhere in the parser
        raise damaged(path, error) from error
    finally:
        logger.removeFilter(is_from_elsewhere)


class PageFile:
    """An open TIFF. Pages that are not wholly in the file are given as None."""

    def __init__(self, path: Location, tiff: tifffile.TiffFile, encodings: dict[Any, Encoding]):
        self.path, self.tiff, self.encodings = path, tiff, encodings
        self.first = tiff.pages.first
        self.encoding = self.encoding_of(self.first)

    def encoding_of(self, page: tifffile.TiffPage) -> Encoding:
        key = (page.hash, page.jpegtables, page.jpegheader)
        if key not in self.encodings:
            samples = page.shaped[4]
            if page.is_tiled:
                segment = (1, page.tiledepth, page.tilelength, page.tilewidth, samples)
            else:
                segment = (1, 1, min(page.rowsperstrip, page.imagelength), page.imagewidth, samples)
            if page.dtype is None or not math.prod(segment):
                raise ValueError("a page has no size, or an unknown type")
            decode = partial(page.decode, jpegtables=page.jpegtables, jpegheader=page.jpegheader)
            self.encodings[key] = Encoding(
                page.shape,
                page.axes,
                page.dtype,
                page.parent.byteorder,
                page.shaped,
                segment,
                page.is_tiled,
                decode,
            )
        return self.encodings[key]

    def locate(self, page: Any, path: Location | None = None) -> Page | None:
        """Convert one of tifffile's pages or frames, which lies in ``path`` if not in this file."""
        encoding = self.encoding_of(page.keyframe)
        offsets, sizes = page.dataoffsets, page.databytecounts
        if min(len(offsets), len(sizes)) < math.prod(encoding.segment_counts):
            return None
        # A sparse file leaves empty tiles out, but a strip without bytes was never written.
        if not encoding.is_tiled and not (all(offsets) and all(sizes)):
            return None
        if max(map(sum, zip(offsets, sizes, strict=False))) > page.parent.filehandle.size:
            return None
        return Page(path or self.path, encoding, offsets, sizes, page.is_final)

    def pages(self) -> list[Page | None]:
        """Return every page in the file's order."""
        return [page for page, _ in self._parsed()]

    def planes(self) -> list[Page | None]:
        """Return the pages that are not thumbnails or levels of a pyramid."""
        parsed = list(self._parsed())
        return [page for page, is_reduced in parsed if not is_reduced] or [p for p, _ in parsed]

    def _parsed(self) -> Iterator[tuple[Page | None, bool]]:
        self.tiff.pages.useframes = False  # a frame is assumed to be like the first page
        for index in range(len(self.tiff.pages)):
            try:
                page: Any = self.tiff.pages[index]
                yield self.locate(page), page.keyframe.is_reduced
            except _PARSER_ERRORS:
                yield None, False

    def stack_pages(self, declared: int) -> list[Page | None]:
        """Return `planes`, or the ``declared`` planes that follow the first without any gap.

        Large ImageJ stacks, and STK files, have tags for their first page only.
        """
        first, count = self.locate(self.first), len(self.tiff.pages)
        if first is None or not first.is_raw or declared <= 1 or count > declared:
            return self.planes()
        step, stop = first.encoding.nbytes, self.tiff.filehandle.size
        if (following := self._offset_at(self._end_of_tags())) > first.start:
            stop = min(stop, following)  # the next page's tags are no pixels
        whole = min(declared, (stop - first.start) // step)
        if whole < count:
            return self.planes()
        return [replace(first, shift=number * step) for number in range(whole)]

    def is_cut_short(self) -> bool:
        """Return whether the chain of pages leads out of the file instead of ending."""
        following = self._offset_at(self.tiff.pages.next_page_offset or 0)
        # ScanImage points at where the next frame would go.
        return following != 0 and not (
            self.first.is_scanimage and following == self.tiff.filehandle.size
        )

    def has_lost_metadata(self) -> bool:
        """Return whether a tag that declares the axes or the spacing points out of the file."""
        handle, layout = self.tiff.filehandle, self.tiff.tiff
        stop = self._end_of_tags()
        entries = handle.read(stop - handle.tell())
        codes = Counter(np.frombuffer(entries, f"{layout.byteorder}u2")[:: layout.tagsize // 2])
        found = Counter(tag.code for tag in self.first.tags)
        return bool(_METADATA_TAGS & set(codes - found))

    def _end_of_tags(self) -> int:
        """Return where the first page's tags end, and leave the file at their start."""
        handle, layout = self.tiff.filehandle, self.tiff.tiff
        handle.seek(self.first.offset)
        (count,) = struct.unpack(layout.tagnoformat, handle.read(layout.tagnosize))
        return handle.tell() + count * layout.tagsize

    def _offset_at(self, position: int) -> int:
        """Return the offset that is stored there, or -1 if the file ends before."""
        handle, layout = self.tiff.filehandle, self.tiff.tiff
        handle.seek(position)
        stored = handle.read(layout.offsetsize)
        is_whole = len(stored) == layout.offsetsize
        return struct.unpack(layout.offsetformat, stored)[0] if is_whole else -1


def read_pages(pages: Sequence[Page], region: Region, out: np.ndarray) -> None:
    """Decode ``region`` of each page's full shape into ``out``, from the segments it touches."""
    wanted = []
    for page, plane in zip(pages, out, strict=True):
        counts = page.encoding.segment_counts
        for cell in cells_in(region, page.encoding.segment):
            number = int(np.ravel_multi_index(cell, counts))
            if size := page.sizes[number]:
                start = page.offsets[number] + page.shift
                span = Span(page.path, start, start + size)
                wanted.append((span, page.encoding, number, cell, plane))
    pieces = read_ranges(span for span, *_ in wanted)
    for span, encoding, number, cell, plane in wanted:
        try:
            data = encoding.decode(next(pieces), number)[0]
        except Exception as error:  # each codec has its own type
            place = f"The strip or tile at byte {span.start} of {span.place}"
            raise damaged(place, error) from error
        paste(np.asarray(data)[None], cell, encoding.segment, region, plane)
