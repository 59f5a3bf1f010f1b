"""Reader for Zeiss's CZI. A scene is an image, with its mosaic's tiles where the file puts them."""

import itertools
import math
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple
from xml.etree import ElementTree

import numpy as np

from sepdask.errors import InputError
from sepdask.geometry import Region, Shape
from sepdask.io.image.image import RawImage
from sepdask.io.readers.formats.libraries import parsing, require
from sepdask.io.readers.raw import FileReader
from sepdask.io.readers.series import Axis, choose_series, completed, image_with_axes, is_partial
from sepdask.storage.locations import Location, Url

_NAMES = {  # in the usual order of acquisition, slowest first
    "B": "block",
    "T": "t",
    "V": "view",
    "R": "rotation",
    "I": "illumination",
    "Z": "z",
    "C": "c",
    "H": "phase",
}
_TYPES = {"Gray8": "u1", "Gray16": "u2", "Gray32Float": "f4"}
_TYPES |= {"Bgr24": "u1", "Bgr48": "u2", "Bgr96Float": "f4"}


class _Tile(NamedTuple):
    plane: dict[str, int]
    box: Region
    pixel_type: str


class CziReader(FileReader):
    """One scene: the axes that tell its planes apart, then y, x and any colour samples."""

    def __init__(self, path: Location, scene: int | None, tiles: list[_Tile]) -> None:
        super().__init__(path)
        self.scene = scene
        used = {name: sorted({tile.plane.get(name, 0) for tile in tiles}) for name in _NAMES}
        self.first_plane = {name: values[0] for name, values in used.items()}
        # A gap in z or t is a lost plane; elsewhere, a channel or view that was not exported.
        self.indices = {
            name: list(range(values[0], values[-1] + 1)) if name in "ZT" else values
            for name, values in used.items()
            if len(values) > 1
        }
        self.corner: Shape = tuple(np.min([tile.box.start for tile in tiles], axis=0).tolist())
        end = tuple(np.max([tile.box.stop for tile in tiles], axis=0).tolist())
        types = {tile.pixel_type for tile in tiles}
        self.dtype: np.dtype = np.result_type(*(_TYPES[name] for name in types))
        samples = (3,) if any(name.startswith("Bgr") for name in types) else ()
        planes = tuple(map(len, self.indices.values()))
        self.shape: Shape = (*planes, *Region(self.corner, end).shape, *samples)
        largest = np.max([tile.box.shape for tile in tiles], axis=0).tolist()
        self.chunks: Shape = (*[1] * len(planes), *largest, *samples)

    def read(self, region: Region) -> np.ndarray:
        self.confirm_unchanged()
        out, outer = np.empty(region.shape, self.dtype), len(self.indices)
        if not out.size:
            return out
        y, x = (a + b for a, b in zip(self.corner, region.start[outer:], strict=False))
        roi = (x, y, region.shape[outer + 1], region.shape[outer])
        samples = region.slices[outer + 2] if len(self.shape) > outer + 2 else 0
        with _opened(self.path) as file:
            for index in np.ndindex(region.shape[:outer]):
                places = zip(self.indices.items(), region.start, index, strict=False)
                plane = {name: values[start + i] for (name, values), start, i in places}
                bgr = file.read(roi=roi, plane=self.first_plane | plane, scene=self.scene)
                out[index] = np.broadcast_to(bgr[..., ::-1], (*bgr.shape[:2], 3))[..., samples]
        return out


def read_czi(path: Location, inner: str) -> RawImage:
    with _opened(path) as file:
        scenes, metadata = _tiles_by_scene(file), ElementTree.fromstring(file.raw_metadata)
    number, place = choose_series(path, inner, len(scenes))
    scene, tiles = sorted(scenes.items())[number]
    if unknown := {tile.pixel_type for tile in tiles} - _TYPES.keys():
        raise InputError(
            f"{path} has pixels of the type {min(unknown)}, which sepdask does not read. "
            "Export it from ZEN as OME-TIFF."
        )
    if len({(*sorted(tile.plane.items()), tile.box) for tile in tiles}) < len(tiles):
        raise InputError(
            f"{place} has several tiles at one place, of which only the last would be seen. "
            "Split it into tiles, or stitch it, in ZEN."
        )
    pixels = CziReader(path, scene, tiles)
    loops = pixels.shape[: len(pixels.indices)]
    done = completed(place, loops, _count_planes(pixels, tiles), is_asked=is_partial(inner))
    pixels.shape = (*done, *pixels.shape[len(done) :])

    def axis(name: str, first: int) -> Axis:
        metres = metadata.findtext(f".//Scaling/Items/Distance[@Id='{name}']/Value") or "0"
        step = float(f"{float(metres) * 1e6:.12g}")
        return Axis(_NAMES.get(name, name.lower()), step, "micrometer", first * step)

    axes = [axis(name, values[0]) for name, values in pixels.indices.items()]
    axes += [axis("Y", pixels.corner[0]), axis("X", pixels.corner[1]), Axis("sample")]
    channels = metadata.iterfind(".//Information/Image/Dimensions/Channels/Channel")
    labels = dict(enumerate(channel.get("Name") for channel in channels))
    names = [labels.get(c) for c in pixels.indices.get("C", [pixels.first_plane["C"]])]
    return image_with_axes(
        pixels, place, axes[: len(pixels.shape)], channel_names=names if all(names) else None
    )


@contextmanager
def _opened(path: Location) -> Iterator[Any]:
    czi = require("pylibCZIrw.czi", path, "Zeiss CZI")
    if isinstance(path, Url):
        raise InputError(f"{path} is a CZI file, which is read only from a disk. Copy it to one.")
    with parsing(path), czi.open_czi(str(path)) as file:
        yield file


def _tiles_by_scene(file: Any) -> dict[int | None, list[_Tile]]:
    """Return the subblocks at full resolution. The scene is None in a file that has none."""
    scenes = defaultdict(list)

    def note(_: int, block: Any) -> bool:
        plane, rect = block.coordinate.to_dict(), block.logicalRect
        if (block.physicalSize.w, block.physicalSize.h) == (rect.w, rect.h):
            box = Region((rect.y, rect.x), (rect.y + rect.h, rect.x + rect.w))
            scenes[plane.get("S")].append(_Tile(plane, box, block.pixelType.name))
        return True

    file.enumerate_subblocks(note)
    return scenes


def _count_planes(pixels: CziReader, tiles: list[_Tile]) -> int:
    """Return how many planes come before the first that lacks tiles, which would read as zeros."""
    areas = defaultdict(list)
    for tile in tiles:
        plane = tuple(tile.plane.get(name, 0) for name in pixels.indices)
        areas[plane].append(math.prod(tile.box.shape))
    fullest = max(areas.values(), key=sum)
    planes = (areas[plane] for plane in itertools.product(*pixels.indices.values()))
    is_whole = (len(each) >= len(fullest) or sum(each) >= sum(fullest) for each in planes)
    return sum(itertools.takewhile(bool, is_whole))
