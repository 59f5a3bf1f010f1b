"""Read pixels that are one run of bytes in a file, as those of .npy, MRC and NIfTI are."""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np

from sepdask.geometry import Region, Shape
from sepdask.io.image.image import RawImage
from sepdask.io.readers.files import confirm_unchanged, damaged
from sepdask.storage.locations import Location, Url, file_stamp
from sepdask.storage.ranges import LONGEST_GAP, LONGEST_REQUEST, Span, read_ranges


class FileReader:
    """The base of readers that must notice when their files change."""

    def __init__(self, path: Location, *others: Location) -> None:
        self.path = path
        self.stamps = {file: file_stamp(file) for file in (path, *others)}

    def confirm_unchanged(self) -> None:
        for file, stamp in self.stamps.items():
            confirm_unchanged(file, stamp)

    def fingerprint(self) -> dict[str, Any]:
        return {"files": [list(stamp) for stamp in self.stamps.values()]}


class RawReader(FileReader):
    """An array in C order at ``offset``. ``headers`` are other files that describe it."""

    def __init__(
        self, path: Location, offset: int, shape: Shape, dtype: np.dtype, *headers: Location
    ) -> None:
        super().__init__(path, *headers)
        self.offset, self.dtype = int(offset), dtype
        self.shape: Shape = tuple(map(int, shape))
        self.chunks: Shape = (1,) * len(shape)
        self.end = self.offset + math.prod(self.shape) * dtype.itemsize

    def check_length(self) -> None:
        """Refuse a file that is cut short, or that has more planes than it declares."""
        surplus = self.stamps[self.path][0] - self.end
        if surplus < 0:
            raise damaged(self.path, "it ends before its pixels do")
        if surplus >= max(math.prod(self.shape[-2:]) * self.dtype.itemsize, 1):
            raise damaged(self.path, f"it has {surplus:,} bytes more than its header declares")

    def read(self, region: Region) -> np.ndarray:
        self.confirm_unchanged()
        return read_raw(self.path, self.offset, self.shape, self.dtype, region)


class NpyReader(RawReader):
    def __init__(self, path: Location) -> None:
        npy = np.lib.format
        try:
            with path.open("rb") as file:
                is_first = npy.read_magic(file) == (1, 0)
                header = npy.read_array_header_1_0 if is_first else npy.read_array_header_2_0
                shape, self.is_transposed, dtype = header(file)
                offset = file.tell()
        except Exception as error:  # the header is parsed as Python
            raise damaged(path, error) from None
        super().__init__(path, offset, shape, dtype)
        if not dtype.hasobject:
            self.check_length()

    def read(self, region: Region) -> np.ndarray:
        if not self.is_transposed:
            return super().read(region)
        self.confirm_unchanged()
        turned = Region(region.start[::-1], region.stop[::-1])
        return read_raw(self.path, self.offset, self.shape[::-1], self.dtype, turned).T

    def fingerprint(self) -> dict[str, Any]:
        return {"file": list(self.stamps[self.path])}


def read_npy(path: Location) -> RawImage:
    return RawImage(NpyReader(path), str(path), str(path))


def read_raw(
    path: Location, offset: int, shape: Shape, dtype: np.dtype, region: Region
) -> np.ndarray:
    """Return ``region`` of the C-ordered array at ``offset``, in native byte order."""
    if isinstance(path, Url):
        return read_rows(read_ranges, path, offset, shape, dtype, region)
    mapped = np.memmap(path, dtype, "r", offset, shape)
    return np.array(mapped[region.slices], dtype.newbyteorder("="))


def read_rows(
    fetch: Callable[[Iterable[Span]], Iterator[bytes]],
    path: Location,
    offset: int,
    shape: Shape,
    dtype: np.dtype,
    region: Region,
) -> np.ndarray:
    """Return ``region`` from the byte ranges that ``fetch`` gives.

    Axes whose steps are too short to be worth skipping are fetched whole.
    """
    strides = [dtype.itemsize * math.prod(shape[i + 1 :]) for i in range(len(shape))]
    axis = next(i for i, stride in enumerate(strides) if stride <= LONGEST_GAP)
    first, stop, stride = region.start[axis], region.stop[axis], strides[axis]
    runs = []
    for outer in itertools.product(*map(range, region.start[:axis], region.stop[:axis])):
        base = offset + sum(i * step for i, step in zip(outer, strides, strict=False))
        for start in range(first, stop, LONGEST_REQUEST // stride):
            end = min(start + LONGEST_REQUEST // stride, stop)
            runs.append(Span(path, base + start * stride, base + end * stride))
    n_rows = math.prod(region.shape[: axis + 1])
    out = np.empty((n_rows, *region.shape[axis + 1 :]), dtype.newbyteorder("="))
    filled = 0
    try:
        for content in fetch(runs):
            rows = np.frombuffer(content, dtype).reshape(-1, *shape[axis + 1 :])
            out[filled : filled + len(rows)] = rows[:, *region.slices[axis + 1 :]]
            filled += len(rows)
    except EOFError as error:
        raise damaged(path, error) from None
    return out.reshape(region.shape)
