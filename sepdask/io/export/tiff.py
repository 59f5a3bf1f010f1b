"""An image as one uncompressed OME-TIFF, written a box at a time and published whole."""

import itertools
import math
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import tifffile

from sepdask._version import __version__
from sepdask.errors import InputError, JobError, OutputExistsError
from sepdask.geometry import Grid, Shape
from sepdask.io.image.axes import MICROMETRES, UNIT_SYMBOLS
from sepdask.io.image.image import Image
from sepdask.storage.local import atomic_write

_SOFTWARE = "sepdask"
_BOX_BYTES = 64 * 2**20
_STRIP_BYTES = 2**18
_PAGE_BYTES = 1024  # its tags, and its element of the XML
# What Fiji or the OME model lacks, with the nearest type that both have.
_STORED_AS = {"bool": "uint8", "float16": "float32", "int64": "int32", "uint64": "uint32"}
_NO_UNIT = "reference frame"  # left out, OME's unit would be micrometres
_TIME_SYMBOLS = {name: symbol for symbol, name in UNIT_SYMBOLS.items() if name not in MICROMETRES}


def check_replaceable(path: Path, *, overwrite: bool) -> None:
    """Refuse an existing file, unless sepdask wrote it and ``overwrite`` is given."""
    if not os.path.lexists(path):
        return
    if not _is_ours(path):
        raise OutputExistsError(
            f"{path} exists and is not a sepdask output, so it is never replaced, even with "
            "--overwrite. Choose another output, or remove it yourself."
        )
    if not overwrite:
        raise OutputExistsError(
            f"{path} exists. Choose another output, or replace this one with --overwrite "
            "(overwrite=True)."
        )


def _is_ours(path: Path) -> bool:
    if not path.is_file():
        return False
    try:
        with tifffile.TiffFile(path) as file:
            return file.pages.first.software.startswith(f"{_SOFTWARE} ")
    except Exception:  # a broken header can fail anywhere in the parser
        return False


def reading_boxes(image: Image) -> Grid:
    """Return boxes of whole stored chunks, so that each chunk is decoded once."""
    box = list(image.spatial_chunks)
    voxels = _BOX_BYTES // (image.n_channels * image.dtype.itemsize)
    for axis in reversed(range(len(box))):
        box[axis] = min(box[axis] * max(voxels // math.prod(box), 1), image.spatial_shape[axis])
    return Grid(image.spatial_shape, tuple(box))


def write_ome_tiff(
    image: Image, path: Path, advance: Callable[[int], object], *, overwrite: bool
) -> None:
    """Write the file, calling ``advance(1)`` after each of the `reading_boxes` of each frame."""
    dtype = np.dtype(_STORED_AS.get(image.dtype.name, image.dtype)).newbyteorder("<")
    shape = (image.n_frames, image.n_channels, *(1, *image.spatial_shape)[-3:])
    try:
        with atomic_write(path) as draft:
            offset = _write_empty(draft, image, shape, dtype)
            with draft.open("r+b") as file:
                for frame, box in itertools.product(range(image.n_frames), reading_boxes(image)):
                    values = _as_stored(image.read(box, frame=frame), dtype, image.name)
                    corner = (frame, 0, *(0, *box.start)[-3:])
                    size = (1, image.n_channels, *(1, *box.shape)[-3:])
                    _write_box(file, offset, shape, corner, values.reshape(size))
                    del values  # or it would be held while the next is read
                    advance(1)
            check_replaceable(path, overwrite=overwrite)  # one may have come meanwhile
    except InputError:
        raise
    except OSError as error:
        raise JobError(
            f"Writing {path} failed: {error.strerror or error}. "
            "Put that right and run the job again."
        ) from error


def _write_empty(path: Path, image: Image, shape: Shape, dtype: np.dtype) -> int:
    """Write the file without its pixels, and return the offset at which they begin."""
    size = math.prod(shape) * dtype.itemsize
    tags = math.prod(shape[:3]) * _PAGE_BYTES + 32 * size // _STRIP_BYTES
    with tifffile.TiffWriter(path, bigtiff=size + tags >= 2**32, byteorder="<", ome=True) as file:
        place = file.write(
            shape=shape,
            dtype=dtype,
            photometric="minisblack",
            rowsperstrip=max(_STRIP_BYTES // (shape[-1] * dtype.itemsize), 1),
            software=f"{_SOFTWARE} {__version__}",
            metadata=_metadata(image, shape),
            returnoffset=True,
        )
    assert place is not None
    return place[0]


def _metadata(image: Image, shape: Shape) -> dict[str, Any]:
    fields: dict[str, Any] = {"axes": "TCZYX"}
    if image.channel_names:
        fields["Channel"] = {"Name": list(image.channel_names)}
    if (unit := _TIME_SYMBOLS.get(image.units.get("t", ""))) and image.scale.get("t", 0) > 0:
        fields |= {"TimeIncrement": image.scale["t"], "TimeIncrementUnit": unit}
    depths = np.tile(np.arange(shape[2]), shape[0] * shape[1])
    planes: dict[str, list[Any]] = {}
    for axis in image.spatial_axes:
        name, factor = axis.upper(), MICROMETRES.get(image.units.get(axis, ""))
        unit = "µm" if factor else _NO_UNIT
        size = image.scale.get(axis, 1.0) * (factor or 1.0)
        # OME-Zarr requires a scale, so a 1 without a unit stands for none.
        if size and axis in image.scale and (factor or size != 1):
            fields |= {f"PhysicalSize{name}": abs(size), f"PhysicalSize{name}Unit": unit}
        if image.origin:
            origin = image.origin.get(axis, 0.0) * (factor or 1.0)
            planes[f"Position{name}"] = (origin + depths * size * (axis == "z")).tolist()
            planes[f"Position{name}Unit"] = [unit] * len(depths)
    return fields | ({"Plane": planes} if planes else {})


def _as_stored(values: np.ndarray, dtype: np.dtype, name: str) -> np.ndarray:
    stored = np.ascontiguousarray(values, dtype)
    if dtype.itemsize < values.dtype.itemsize and not np.array_equal(stored, values):
        raise InputError(
            f"{name} holds {values.dtype} values that do not fit {dtype.name}, and OME-TIFF has "
            "no longer integers. Convert it to OME-Zarr instead."
        )
    return stored


def _write_box(
    file: BinaryIO, offset: int, shape: Shape, corner: Shape, values: np.ndarray
) -> None:
    """Write ``values`` in place. A memory map would crash the process on a full disk."""
    strides = [values.itemsize * math.prod(shape[i + 1 :]) for i in range(len(shape))]
    start = offset + sum(map(math.prod, zip(corner, strides, strict=True)))
    outer = len(shape) - (2 if values.shape[-1] == shape[-1] else 1)
    for index in np.ndindex(values.shape[:outer]):
        file.seek(start + sum(map(math.prod, zip(index, strides, strict=False))))
        file.write(values[index].data)
