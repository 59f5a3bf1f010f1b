"""Reader for Leica's LIF, whose images are uncompressed blocks of one file."""

import math
from typing import Any
from xml.etree.ElementTree import Element

import numpy as np

from sepdask.errors import InputError
from sepdask.geometry import Region, Shape
from sepdask.io.image.axes import MICROMETRES, standard_unit
from sepdask.io.image.image import RawImage
from sepdask.io.readers.formats.libraries import parsing, require
from sepdask.io.readers.raw import FileReader, read_raw
from sepdask.io.readers.series import Axis, choose_series, completed, image_with_axes, is_partial
from sepdask.storage.locations import Location

# The library's letter for each DimID.
_LETTERS = dict(enumerate("XYZTλANQΛML", 1))
_NAMES = {"λ": "emission", "Λ": "excitation", "S": "sample", "A": "angle", "M": "tile", "L": "loop"}
_NAMES |= {letter: letter.lower() for letter in "TCZYX"}
_BLUE = "3"  # a ChannelTag


class LifReader(FileReader):
    """An image whose rows may be padded, and whose colour samples may be stored as BGR."""

    def __init__(self, path: Location, image: Any, dimensions: dict[str, Element]) -> None:
        super().__init__(path)
        self.shape: Shape = image.shape
        self.dtype: np.dtype = image.dtype
        self.chunks: Shape = tuple(n if name == "S" else 1 for name, n in image.sizes.items())
        self.offset, self.x_axis = image.memory_block.offset, image.dims.index("X")
        channels = image.xml_element.iterfind("Data/Image/ImageDescription/Channels/*")
        first = min(channels, key=lambda channel: int(channel.get("BytesInc")))
        self.is_bgr = image.sizes.get("S") == 3 and first.get("ChannelTag") == _BLUE
        strides = {name: int(found.attrib["BytesInc"]) for name, found in dimensions.items()}
        row = math.prod(self.shape[self.x_axis :]) * self.dtype.itemsize
        self.row_bytes = strides.get(image.dims[self.x_axis - 1], row) if self.x_axis else row
        for i, name in enumerate(image.dims[: self.x_axis]):
            stride = self.row_bytes * math.prod(self.shape[i + 1 : self.x_axis])
            if strides.get(name, stride) != stride:
                raise _unsupported(path, f"a layout with gaps along {name}")
        self.stored: Shape = (*self.shape[: self.x_axis], self.row_bytes)

    def keep_complete(self, place: Location, length: int, *, is_asked: bool) -> None:
        """Refuse an image whose block of ``length`` bytes lacks planes, or else leave those out."""
        outer = max(self.x_axis - 1, 0)
        n_done = min(length, self.stamps[self.path][0] - self.offset) // math.prod(
            self.stored[outer:]
        )
        done = completed(place, self.shape[:outer], n_done, is_asked=is_asked)
        self.shape, self.stored = (*done, *self.shape[outer:]), (*done, *self.stored[outer:])

    def read(self, region: Region) -> np.ndarray:
        self.confirm_unchanged()
        x, samples = self.x_axis, self.shape[self.x_axis + 1 :]
        size = math.prod(samples) * self.dtype.itemsize
        box = Region(
            (*region.start[:x], region.start[x] * size), (*region.stop[:x], region.stop[x] * size)
        )
        rows = read_raw(self.path, self.offset, self.stored, np.dtype("u1"), box)
        values = rows.view(self.dtype).reshape(*region.shape[: x + 1], *samples)
        values = values[..., ::-1] if self.is_bgr else values
        return values[..., region.slices[-1]] if samples else values


def read_lif(path: Location, inner: str) -> RawImage:
    liffile = require("liffile", path, "Leica LIF")
    with parsing(path), path.open("rb") as stream, liffile.LifFile(stream) as file:
        # Not file.images, which keeps only one of the images that share a name.
        elements = [each for each in file.xml_element.iter("Element") if _is_image(each)]
        number, place = choose_series(path, inner, len(elements))
        element = elements[number]
        if element.find("Data/SingleMoleculeDetection") is not None:
            raise _unsupported(place, "raw FLIM data")
        image = liffile.LifImage(file, element, element.get("Name"))
        dimensions = {
            _LETTERS.get(int(found.get("DimID")), "?"): found
            for found in element.iterfind("Data/Image/ImageDescription/Dimensions/*")
        }
        axes = [_axis(name, dimensions.get(name)) for name in image.dims]
        pixels = LifReader(path, image, dimensions)
        pixels.keep_complete(place, image.memory_block.size, is_asked=is_partial(inner))
    return image_with_axes(pixels, place, axes)


def _is_image(element: Element) -> bool:
    kinds = ("Data/Image", "Data/SingleMoleculeDetection[@IsImage='true']")
    return any(element.find(kind) is not None for kind in kinds)


def _axis(letter: str, dimension: Element | None) -> Axis:
    """Describe an axis. Its Length runs from the first voxel to the last, maybe backwards."""
    name = "component" if letter[0] == "C" and letter != "C" else _NAMES.get(letter, "series")
    if dimension is None or letter not in "TZYX":
        return Axis(name)
    length, origin = float(dimension.attrib["Length"]), float(dimension.attrib["Origin"])
    step = abs(length) / max(int(dimension.attrib["NumberOfElements"]) - 1, 1)
    unit = standard_unit(dimension.get("Unit"))
    if unit is None:
        return Axis(name)
    if unit in MICROMETRES:
        step, origin, unit = step * MICROMETRES[unit], origin * MICROMETRES[unit], "micrometer"
    return Axis(name, float(f"{step:.9g}"), unit, round(origin, 9) if length > 0 else None)


def _unsupported(place: Location, what: str) -> InputError:
    return InputError(
        f"{place} holds {what}, which sepdask does not read. Export the image from LAS X as TIFF."
    )
