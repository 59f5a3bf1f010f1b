"""Reader for NRRD, with its pixels in the same file or in one other."""

import io
import math
from typing import IO, Any

import numpy as np

from sepdask.errors import InputError, MissingInputError
from sepdask.geometry import axis_letter
from sepdask.io.image.axis_names import standard_names
from sepdask.io.image.image import ArrayReader, RawImage
from sepdask.io.readers.arrays import MemoryReader
from sepdask.io.readers.files import check_metadata_size
from sepdask.io.readers.formats.gzipped import GzipReader
from sepdask.io.readers.formats.libraries import parsing, require
from sepdask.io.readers.raw import RawReader
from sepdask.io.readers.series import Axis, image_with_axes
from sepdask.storage.locations import Location, file_stamp

_UNKNOWN_KINDS = ("???", "none")


def read_nrrd(path: Location) -> RawImage:
    nrrd = require("nrrd", path, "NRRD")
    with parsing(path):
        with path.open("rb") as file:
            # Given bytes, the library drops all but ASCII, which turns µm into m.
            header, start = nrrd.read_header(_header_lines(path, file)), file.tell()
        for field in ("data file", "line skip", "byte skip"):
            if (short := field.replace(" ", "")) in header:
                header[field] = header.pop(short)
        data = path
        if name := header.pop("data file", None):
            data, start = _data_file(path, name), 0
        return image_with_axes(_pixels(nrrd, header, path, data, start), path, _axes(header)[::-1])


def _header_lines(path: Location, file: IO[bytes]) -> list[str]:
    lines = []
    while line := file.readline().strip():
        check_metadata_size(path, file.tell())
        lines.append(line.decode(errors="replace"))
        if line.replace(b" ", b"").startswith(b"datafile:LIST"):  # file names follow
            break
    return lines


def _data_file(path: Location, name: str) -> Location:
    if name.startswith("LIST") or ("%" in name and " " in name):
        raise InputError(
            f"{path} keeps its pixels in several files, which sepdask does not read. "
            "Save it as one .nrrd file."
        )
    data = path.parents[0] / name.removeprefix("./")
    if not data.exists():
        raise MissingInputError(f"{data} does not exist, but {path} keeps its pixels there.")
    return data


def _pixels(
    nrrd: Any, header: dict[str, Any], path: Location, data: Location, start: int
) -> ArrayReader:
    shape, encoding = tuple(map(int, header["sizes"][::-1])), header["encoding"].lower()
    skip = header.get("byte skip", 0)
    with data.open("rb") as file:
        file.seek(start)
        for _ in range(header.pop("line skip", 0)):
            file.readline()
        start = file.tell()
        if encoding != "raw" and (encoding not in ("gzip", "gz") or skip < 0):
            return MemoryReader(nrrd.read_data(header, io.BytesIO(file.read()), index_order="C"))
    # The library tells the type only by reading: give it one voxel.
    voxel = {"dimension": 1, "sizes": np.ones(1, int), "encoding": "raw", "byte skip": 0}
    dtype = nrrd.read_data(header | voxel, io.BytesIO(bytes(8))).dtype
    if encoding == "raw":
        from_end = max(file_stamp(data)[0] - math.prod(shape) * dtype.itemsize, start)
        pixels = RawReader(data, from_end if skip < 0 else start + skip, shape, dtype, path)
    else:
        pixels = GzipReader(data, skip, shape, dtype, path)
        pixels.start = start
    pixels.check_length()
    return pixels


def _axes(header: dict[str, Any]) -> list[Axis]:
    """Return the axes, fastest first. They have an origin only if they are not turned."""
    n = header["dimension"]
    directions = [
        None if row is None or np.isnan(row).any() else np.asarray(row)
        for row in header.get("space directions", [None] * n)
    ]
    steps, units = list(header.get("spacings", [None] * n)), list(header.get("units", [None] * n))
    origins = [None] * n
    in_space = [(i, row) for i, row in enumerate(directions) if row is not None]
    for number, (i, direction) in enumerate(in_space):
        along = int(np.abs(direction).argmax())
        steps[i] = float(np.linalg.norm(direction))
        units[i] = header["space units"][along] if "space units" in header else units[i]
        if "space origin" in header and along == number and direction[along] == steps[i]:
            origins[i] = header["space origin"][along]
    names = _names(header, [row is not None for row in directions])
    fields = zip(names, steps, units, origins, strict=True)
    return [Axis(name, step and abs(step), unit, origin) for name, step, unit, origin in fields]


def _names(header: dict[str, Any], has_direction: list[bool]) -> list[str | None]:
    kinds = [kind.lower() for kind in header.get("kinds", ["none"] * len(has_direction))]
    labels = header.get("labels", [None] * len(kinds))
    vague = {*_UNKNOWN_KINDS, *["domain"] * ({"x", "y"} <= set(map(axis_letter, labels)))}
    if not any(has_direction) and set(kinds) <= vague:
        return standard_names(labels[::-1], tuple(header["sizes"][::-1]))[::-1]
    letters = iter("xyzt")
    names: list[str | None] = []
    for kind, is_in_space in zip(kinds, has_direction, strict=True):
        if kind == "time":
            names.append("t")
        elif is_in_space or (
            kind in ("domain", "space", *_UNKNOWN_KINDS) and not any(has_direction)
        ):
            names.append(next(letters, "series"))
        else:  # colours, vectors and lists
            names.append("t" if kind == "domain" else "component")
    return names
