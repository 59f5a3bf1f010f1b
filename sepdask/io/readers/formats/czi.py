"""Reader for Zeiss's CZI. Each scene is an image, or each of its tiles if they are a mosaic."""

import itertools
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple
from xml.etree import ElementTree

import numpy as np

from sepdask.errors import InputError
from sepdask.geometry import Region, Shape
from sepdask.io.image.image import RawImage
from sepdask.io.readers.files import several_images
from sepdask.io.readers.formats.czi_tiles import Subblock, decode, subblocks
from sepdask.io.readers.formats.libraries import parsing, require
from sepdask.io.readers.raw import FileReader
from sepdask.io.readers.series import Axis, choose_series, completed, image_with_axes, is_partial
from sepdask.storage.locations import Location, Url

_MOSAIC = "mosaic"  # in a path, asks for the tiles at their recorded places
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
    number: int  # in the mosaic
    subblock: Subblock


class _Part(NamedTuple):
    """A scene or, if it ``is_one_tile``, one tile's planes. A file may have no scenes."""

    scene: int | None
    tiles: list[_Tile]
    is_one_tile: bool


class CziReader(FileReader):
    """One image: the axes that tell its planes apart, then y, x and any colour samples."""

    def __init__(self, path: Location, part: _Part) -> None:
        super().__init__(path)
        self.scene, tiles = part.scene, part.tiles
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
        self.single_tiles = {self.plane_of(tile): tile for tile in tiles if part.is_one_tile}

    def plane_of(self, tile: _Tile) -> Shape:
        return tuple(tile.plane.get(name, 0) for name in self.indices)

    def read(self, region: Region) -> np.ndarray:
        self.confirm_unchanged()
        out, outer = np.empty(region.shape, self.dtype), len(self.indices)
        if not out.size:
            return out
        box = Region(region.start[outer : outer + 2], region.stop[outer : outer + 2])
        samples = region.slices[outer + 2] if len(self.shape) > outer + 2 else 0
        spans = zip(self.indices.values(), region.slices, strict=False)
        planes = itertools.product(*(values[span] for values, span in spans))
        read = self._decoded if self.single_tiles else self._composed
        for bgr, index in zip(read(planes, box), np.ndindex(region.shape[:outer]), strict=True):
            out[index] = np.broadcast_to(bgr[..., ::-1], (*bgr.shape[:2], 3))[..., samples]
        return out

    def _composed(self, planes: Iterable[Shape], box: Region) -> Iterator[np.ndarray]:
        roi = (*box.shifted(self.corner).start[::-1], *box.shape[::-1])
        with _opened(self.path) as file:
            for place in planes:
                plane = self.first_plane | dict(zip(self.indices, place, strict=True))
                yield file.read(roi=roi, plane=plane, scene=self.scene)

    def _decoded(self, planes: Iterable[Shape], box: Region) -> Iterator[np.ndarray]:
        with parsing(self.path), self.path.open("rb") as file:
            for tile in map(self.single_tiles.__getitem__, planes):
                dtype = np.dtype(_TYPES[tile.pixel_type])
                yield decode(file, tile.subblock, tile.box.shape, dtype)[box.slices]


def read_czi(path: Location, inner: str) -> RawImage:
    with _opened(path) as file:
        scenes, metadata = _tiles_by_scene(path, file), ElementTree.fromstring(file.raw_metadata)
    if inner.partition("/")[0] == _MOSAIC:
        parts = [_Part(scene, tiles, False) for scene, tiles in scenes]
        number, place = choose_series(path / _MOSAIC, inner.partition("/")[2], len(parts))
    else:
        parts = [part for scene, tiles in scenes for part in _split(scene, tiles)]
        if not inner and len(parts) > len(scenes):
            hint = f" For the tiles side by side, unstitched, give {path / _MOSAIC}."
            raise several_images(path, [str(n) for n in range(len(parts))], hint)
        number, place = choose_series(path, inner, len(parts))
    tiles = parts[number].tiles
    if unknown := {tile.pixel_type for tile in tiles} - _TYPES.keys():
        raise InputError(
            f"{path} has pixels of the type {min(unknown)}, which sepdask does not read. "
            "Export it from ZEN as OME-TIFF."
        )
    if len({(*sorted(tile.plane.items()), tile.box) for tile in tiles}) < len(tiles):
        raise InputError(
            f"{place} has several tiles at one place, of which only the last would be seen. "
            "Give the number of one, or stitch it in ZEN."
        )
    if parts[number].is_one_tile and len({tile.box for tile in tiles}) > 1:
        raise InputError(f"The planes of {place} differ in size. Give {path / _MOSAIC} instead.")
    pixels = CziReader(path, parts[number])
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


def _tiles_by_scene(path: Location, file: Any) -> list[tuple[int | None, list[_Tile]]]:
    """Return the subblocks at full resolution."""
    scenes = defaultdict(list)
    with path.open("rb") as stream:
        entries = list(subblocks(stream))

    def note(index: int, block: Any) -> bool:
        plane, rect = block.coordinate.to_dict(), block.logicalRect
        if (block.physicalSize.w, block.physicalSize.h) == (rect.w, rect.h):
            box = Region((rect.y, rect.x), (rect.y + rect.h, rect.x + rect.w))
            tile = _Tile(plane, box, block.pixelType.name, block.mIndex, entries[index])
            scenes[plane.get("S")].append(tile)
        return True

    file.enumerate_subblocks(note)
    return sorted(scenes.items())


def _split(scene: int | None, tiles: list[_Tile]) -> list[_Part]:
    """Return a scene's tiles one by one, unless they fill a rectangle as mere chunks do."""
    by_plane, by_number = defaultdict(list), defaultdict(list)
    for tile in tiles:
        by_plane[*sorted(tile.plane.items())].append(tile.box)
        by_number[tile.number].append(tile)
    boxes = max(by_plane.values(), key=len)
    sides = np.ptp([corner for box in boxes for corner in (box.start, box.stop)], axis=0)
    if sum(box.size for box in boxes) == math.prod(sides.tolist()):
        return [_Part(scene, tiles, False)]
    parts = []
    for _, own in sorted(by_number.items()):
        # Stitching may have moved a tile a little from plane to plane.
        placed = [t._replace(box=Region.whole(t.box.shape).shifted(own[0].box.start)) for t in own]
        parts.append(_Part(scene, placed, True))
    return parts


def _count_planes(pixels: CziReader, tiles: list[_Tile]) -> int:
    """Return how many planes come before the first that lacks tiles, which would read as zeros."""
    areas = defaultdict(list)
    for tile in tiles:
        areas[pixels.plane_of(tile)].append(tile.box.size)
    fullest = max(areas.values(), key=sum)
    planes = (areas[plane] for plane in itertools.product(*pixels.indices.values()))
    is_whole = (len(each) >= len(fullest) or sum(each) >= sum(fullest) for each in planes)
    return sum(itertools.takewhile(bool, is_whole))
