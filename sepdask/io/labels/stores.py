"""Find a label image's class names and non-empty boxes, without reading its voxels."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from sepdask.geometry import Grid, Region
from sepdask.io.image.image import Image
from sepdask.io.labels.shapes import ShapeReader
from sepdask.io.readers.zarr.reader import ZarrReader
from sepdask.storage.locations import Location

_CHUNK_KEY = re.compile(r"(?:c[./])?(\d+(?:[./]\d+)*)")
_NAME_KEYS = ("name", "label-name", "class")  # the specification leaves the key to the writer


def declared_names(labels: Image) -> dict[int, str]:
    """Return the names in an OME label image's ``properties``."""
    folder = _folder(labels)
    if folder is None or not labels.scale:
        return {}
    group = folder.parents[0]
    for file in ("zarr.json", ".zattrs"):
        with suppress(OSError, ValueError, LookupError, TypeError, AttributeError):
            found = json.loads((group / file).read_bytes())
            found = found.get("attributes", found)
            return {
                int(row["label-value"]): row[key]
                for row in found.get("ome", found)["image-label"]["properties"]
                for key in reversed(_NAME_KEYS)
                if isinstance(row.get(key), str)
            }
    return {}


def stored_boxes(labels: Image, *, exact: bool = True) -> list[tuple[int, Region]] | None:
    """Return the frame and box of each chunk file or shape, if it is known that all else is 0.

    Unless ``exact``, it is enough that all else is probably constant.
    """
    pixels, folder = labels.stored.pixels, _folder(labels)
    if isinstance(pixels, ShapeReader):
        return pixels.boxes(len(labels.spatial_axes))
    if not isinstance(pixels, ZarrReader) or folder is None:
        return None
    # In our own output a missing file may be a lost one, which only reading it would tell.
    if exact and (pixels.array.fill_value or labels.stored.provenance is not None):
        return None
    try:
        keys = list(_keys(folder))
    except OSError:  # not every server allows a listing
        return None
    grid = Grid(pixels.shape, pixels.array.shards or pixels.chunks)
    spatial, boxes = [labels.positions[axis] for axis in labels.spatial_axes], []
    for match in filter(None, map(_CHUNK_KEY.fullmatch, keys)):
        cell = [int(index) for index in re.split("[./]", match[1])]
        if len(cell) != len(grid.shape):
            continue
        start = [index * side for index, side in zip(cell, grid.cell, strict=True)]
        stop = [min(a + side, n) for a, side, n in zip(start, grid.cell, grid.shape, strict=True)]
        box = Region(tuple(start[i] for i in spatial), tuple(stop[i] for i in spatial))
        time = labels.positions.get("t")
        frames = range(1) if time is None else range(start[time], stop[time])
        boxes += [(frame, box) for frame in frames if min(box.shape) > 0]
    return boxes


def _folder(labels: Image) -> Location | None:
    pixels = labels.stored.pixels
    return (pixels.folder or pixels.url) if isinstance(pixels, ZarrReader) else None


def _keys(folder: Location) -> Iterator[str]:
    if isinstance(folder, Path):
        for top, _, names in os.walk(folder, onerror=_fail, followlinks=True):
            yield from (Path(top, name).relative_to(folder).as_posix() for name in names)
    elif folder.is_web:
        raise OSError("a web server lists no files")
    else:
        yield from folder.files()


def _fail(error: OSError) -> None:
    raise error
