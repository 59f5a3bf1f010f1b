"""Pixels that are one uncompressed run of bytes, and the reader for .npy, which always is."""

import itertools
import math
from typing import Any

import numpy as np

from sepdask.geometry import Region, Shape
from sepdask.io.image.image import RawImage
from sepdask.io.readers.files import confirm_unchanged, damaged
from sepdask.storage.locations import Location, Url, file_stamp
from sepdask.storage.ranges import LONGEST_GAP, LONGEST_REQUEST, Span, read_ranges


class NpyReader:
    def __init__(self, path: Location) -> None:
        self.path, self.stamp = path, file_stamp(path)
        npy = np.lib.format
        try:
            with path.open("rb") as file:
                is_first = npy.read_magic(file) == (1, 0)
                header = npy.read_array_header_1_0 if is_first else npy.read_array_header_2_0
                shape, self.is_transposed, dtype = header(file)
                self.offset = file.tell()
        except Exception as error:  # the header is parsed as Python
            raise damaged(path, error) from None
        self.shape: Shape = shape
        self.dtype: np.dtype = dtype
        self.chunks: Shape = (1,) * len(shape)
        if not dtype.hasobject and self.offset + math.prod(shape) * dtype.itemsize > self.stamp[0]:
            raise damaged(path, "it ends before its pixels do")

    def read(self, region: Region) -> np.ndarray:
        confirm_unchanged(self.path, self.stamp)
        if not self.is_transposed:
            return read_raw(self.path, self.offset, self.shape, self.dtype, region)
        turned = Region(region.start[::-1], region.stop[::-1])
        return read_raw(self.path, self.offset, self.shape[::-1], self.dtype, turned).T

    def fingerprint(self) -> dict[str, Any]:
        return {"file": list(self.stamp)}


def read_npy(path: Location) -> RawImage:
    return RawImage(NpyReader(path), str(path), str(path))


def read_raw(
    path: Location, offset: int, shape: Shape, dtype: np.dtype, region: Region
) -> np.ndarray:
    """In native byte order. At a URL, axes whose steps are too short to skip are fetched whole."""
    native = dtype.newbyteorder("=")
    if not isinstance(path, Url):
        return np.array(np.memmap(path, dtype, "r", offset, shape)[region.slices], native)
    strides = [dtype.itemsize * math.prod(shape[i + 1 :]) for i in range(len(shape))]
    axis = next(i for i, stride in enumerate(strides) if stride <= LONGEST_GAP)
    first, stop, stride = region.start[axis], region.stop[axis], strides[axis]
    runs = []
    for outer in itertools.product(*map(range, region.start[:axis], region.stop[:axis])):
        base = offset + sum(i * step for i, step in zip(outer, strides, strict=False))
        for start in range(first, stop, LONGEST_REQUEST // stride):
            end = min(start + LONGEST_REQUEST // stride, stop)
            runs.append(Span(path, base + start * stride, base + end * stride))
    out = np.empty((math.prod(region.shape[: axis + 1]), *region.shape[axis + 1 :]), native)
    filled = 0
    try:
        for content in read_ranges(runs):
            rows = np.frombuffer(content, dtype).reshape(-1, *shape[axis + 1 :])
            out[filled : filled + len(rows)] = rows[:, *region.slices[axis + 1 :]]
            filled += len(rows)
    except EOFError as error:
        raise damaged(path, error) from None
    return out.reshape(region.shape)
