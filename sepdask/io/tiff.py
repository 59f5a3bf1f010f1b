"""Reader for TIFF: plain, BigTIFF, ImageJ and OME. Only the strips or tiles needed are decoded."""

import itertools
import logging
import math
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import lru_cache, partial
from pathlib import Path
from typing import Any, NamedTuple
from xml.etree import ElementTree

import numpy as np
import tifffile

from sepdask.errors import InputError
from sepdask.geometry import Region, Shape
from sepdask.io.axes import standard_unit
from sepdask.io.files import cells_in, damaged, paste
from sepdask.io.source import Stored
from sepdask.storage.places import Place, Stamp, Url, file_stamp
from sepdask.storage.ranges import LONGEST_GAP, LONGEST_REQUEST, Span, read_ranges

_Spacing = dict[str, tuple[float, str | None]]  # by tifffile's axis letter: step and unit


class _Page(NamedTuple):
    path: Place
    offsets: tuple[int, ...]
    sizes: tuple[int, ...]


class _Layout(NamedTuple):
    """Where the pixels are. A page's ``shape`` is (planar samples, depth, y, x, samples)."""

    pages: list[_Page]
    shape: Shape
    segment: Shape
    decode: Callable[..., tuple[np.ndarray | None, Any, Any]]


class TiffPixels:
    def __init__(self, path: Place, series: tifffile.TiffPageSeries) -> None:
        self.path = path
        self.stamp = file_stamp(path)
        self.shape: Shape = tuple(series.shape)
        self.dtype = np.dtype(series.dtype)
        self.stored_dtype = self.dtype.newbyteorder(series.keyframe.parent.byteorder)
        self.offset = series.dataoffset  # None unless it is one uncompressed run of bytes
        self.page_axes = _page_axes(series)
        segment = _segment_shape(series.keyframe)
        self.chunks: Shape = (1,) * len(self.shape)
        if self.offset is None:
            self.chunks = tuple(1 if axis is None else segment[axis] for axis in self.page_axes)
        elif self.offset + series.nbytes > self.stamp[0]:
            raise damaged(path, "it ends before its pixels do")

    def read(self, region: Region) -> np.ndarray:
        if file_stamp(self.path) != self.stamp:
            raise InputError(f"{self.path} has changed since it was opened. Open it again.")
        if self.offset is not None:
            if isinstance(self.path, Url):
                return self._read_rows(region, self.offset)
            mapped = np.memmap(self.path, self.stored_dtype, "r", self.offset, self.shape)
            return np.array(mapped[region.slices], self.dtype)
        layout = _layout(self.path, self.stamp)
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

    def _read_rows(self, region: Region, offset: int) -> np.ndarray:
        """Of uncompressed pixels. Axes whose steps are too short to skip are fetched whole."""
        strides = [
            self.dtype.itemsize * math.prod(self.shape[i + 1 :]) for i in range(len(self.shape))
        ]
        axis = next(i for i, stride in enumerate(strides) if stride <= LONGEST_GAP)
        first, stop, stride = region.start[axis], region.stop[axis], strides[axis]
        runs = []
        for outer in itertools.product(*map(range, region.start[:axis], region.stop[:axis])):
            base = offset + sum(i * step for i, step in zip(outer, strides, strict=False))
            for start in range(first, stop, LONGEST_REQUEST // stride):
                end = min(start + LONGEST_REQUEST // stride, stop)
                runs.append(Span(self.path, base + start * stride, base + end * stride))
        out = np.empty((math.prod(region.shape[: axis + 1]), *region.shape[axis + 1 :]), self.dtype)
        filled = 0
        try:
            for content in read_ranges(runs):
                rows = np.frombuffer(content, self.stored_dtype).reshape(
                    -1, *self.shape[axis + 1 :]
                )
                out[filled : filled + len(rows)] = rows[:, *region.slices[axis + 1 :]]
                filled += len(rows)
        except EOFError as error:
            raise damaged(self.path, error) from None
        return out.reshape(region.shape)

    def fingerprint(self) -> dict[str, Any]:
        if self.offset is not None:
            return {"files": [list(self.stamp)]}
        paths = sorted({page.path for page in _layout(self.path, self.stamp).pages})
        return {"files": [list(file_stamp(path)) for path in paths]}


def read_tiff(path: Place) -> Stored:
    with _opened(path) as file:
        series = _only_series(file, path)
        pixels = TiffPixels(path, series)
        spacing = _ome_spacing(file) if file.is_ome else _imagej_spacing(file)
        letters, channels = series.axes, _channel_names(file)
    if pixels.offset is None:
        _layout(path, pixels.stamp)  # refuses missing and truncated pages before any work
    is_colour = "C" not in letters
    names = [{"S": "c" if is_colour else "s"}.get(letter, letter.lower()) for letter in letters]
    declared = {i: spacing[letter] for i, letter in enumerate(letters) if letter in spacing}
    scale = {i: step for i, (step, _) in declared.items()}
    units = {i: unit for i, (_, unit) in declared.items() if unit}
    return Stored(pixels, str(path), str(path), names, scale, units=units, channel_names=channels)


@contextmanager
def _opened(path: Place) -> Iterator[tifffile.TiffFile]:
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
        with (
            path.open() if isinstance(path, Url) else nullcontext(path) as stream,
            tifffile.TiffFile(stream) as file,
        ):
            yield file
    except InputError:
        raise
    except Exception as error:  # a broken header can fail anywhere in the parser
        raise damaged(path, error) from error
    finally:
        logger.removeFilter(note)
    if complaints:
        raise damaged(path, complaints[0])


def _only_series(file: tifffile.TiffFile, path: Place) -> tifffile.TiffPageSeries:
    images = [series for series in file.series if not series.keyframe.is_reduced] or file.series
    if len(images) == 1:
        return images[0]
    planes_alike = len({(series.shape, series.dtype) for series in images}) == 1
    if planes_alike and file.is_shaped and all(len(series) == 1 for series in images):
        pages = [series.keyframe for series in images]  # a stack written one plane at a time
        first = images[0]
        return tifffile.TiffPageSeries(
            pages, (len(pages), *first.shape), first.dtype, "I" + first.axes
        )
    shapes = ", ".join(str(series.shape) for series in images[:5])
    raise InputError(f"{path} holds {len(images)} images ({shapes}). Save one in its own file.")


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


@lru_cache(maxsize=16)
def _layout(path: Place, stamp: Stamp) -> _Layout:
    """Parsed once in each process. ``stamp`` keeps a rewritten file out of the cache."""
    with _opened(path) as file:
        series = _only_series(file, path)
        pages = []
        for number, page in enumerate(series):
            if page is None or (isinstance(path, Url) and page.parent is not file):
                raise damaged(path, f"plane {number} is missing")
            home = path if page.parent is file else Path(page.parent.filehandle.path)
            ends = map(sum, zip(page.dataoffsets, page.databytecounts, strict=True))
            if max(ends) > page.parent.filehandle.size:
                raise damaged(home, f"it ends before plane {number} does")
            pages.append(_Page(home, page.dataoffsets, page.databytecounts))
        key = series.keyframe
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


def _channel_names(file: tifffile.TiffFile) -> list[str] | None:
    if not file.is_ome:
        return None
    found = ElementTree.fromstring(file.ome_metadata or "").findall(".//{*}Channel")
    names = [channel.get("Name") for channel in found]
    return [name or str(i) for i, name in enumerate(names)] if any(names) else None


def _ome_spacing(file: tifffile.TiffFile) -> _Spacing:
    pixels = ElementTree.fromstring(file.ome_metadata or "").find(".//{*}Pixels")
    fields = {} if pixels is None else pixels.attrib
    keys = {axis: (f"PhysicalSize{axis}", "µm") for axis in "ZYX"} | {"T": ("TimeIncrement", "s")}
    return {
        axis: (float(fields[key]), standard_unit(fields.get(f"{key}Unit", default_unit)))
        for axis, (key, default_unit) in keys.items()
        if float(fields.get(key, 0)) > 0
    }


def _imagej_spacing(file: tifffile.TiffFile) -> _Spacing:
    """Other writers fill the resolution tags with a printer's 72 dpi, so only ImageJ's count."""
    fields = file.imagej_metadata or {}
    spacing: _Spacing = {}
    if fields.get("finterval", 0) > 0:
        spacing["T"] = (float(fields["finterval"]), standard_unit(fields.get("tunit", "s")))
    if "unit" not in fields and "spacing" not in fields:
        return spacing
    per_unit = dict(zip("XY", file.pages.first.resolution, strict=True))
    steps = {axis: 1 / count for axis, count in per_unit.items() if count > 0}
    steps["Z"] = abs(float(fields.get("spacing", 1.0))) or 1.0
    for axis, step in steps.items():
        spacing[axis] = (step, standard_unit(fields.get(f"{axis.lower()}unit", fields.get("unit"))))
    return spacing
