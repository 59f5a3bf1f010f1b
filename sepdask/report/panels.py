"""The pictures in a report."""

import colorsys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from sepdask.display import png_uri
from sepdask.geometry import Region, Shape
from sepdask.io.image.axes import MICROMETRES
from sepdask.io.image.image import Image

# Okabe and Ito's colours, which people with any colour vision tell apart.
_PALETTE = ("e69f00", "56b4e9", "009e73", "cc79a7", "f0e442", "d55e00", "0072b2")
_BACKGROUND = "7b6fd0"
MAX_CHANNELS = 4
_SIDE = 256
_MAX_STRETCH = 8

Colours = Mapping[int, np.ndarray]


@dataclass(frozen=True)
class Panel:
    """One picture. ``aspect`` is its physical width over its height."""

    caption: str
    uri: str
    aspect: float
    bar: "ScaleBar | None" = None

    @classmethod
    def of(
        cls,
        caption: str,
        pixels: np.ndarray,
        spacing: Sequence[float] = (1, 1),
        bar: "ScaleBar | None" = None,
    ) -> "Panel":
        aspect = pixels.shape[1] * spacing[1] / (pixels.shape[0] * spacing[0])
        return cls(caption, png_uri(pixels), float(aspect), bar)


class ScaleBar(NamedTuple):
    share: float  # of the picture's width
    label: str


def unit_of(source: Image) -> str:
    is_known = all(source.units.get(axis) in MICROMETRES for axis in source.spatial_axes)
    return "µm" if is_known and source.voxel_size else "pixels"


def scale_bar(source: Image, length: int, axis: int = -1) -> ScaleBar | None:
    """Return a bar of a round length, for a picture that is ``length`` voxels along ``axis``."""
    unit = unit_of(source)
    width = length * (abs(source.voxel_size[axis]) if source.voxel_size and unit == "µm" else 1)
    if not width or (unit == "pixels" and source.stored.level):
        return None
    power = 10.0 ** np.floor(np.log10(width / 4))
    size = max(n * power for n in (1, 2, 5) if n == 1 or n * power <= width / 4)
    return ScaleBar(size / width, f"{size:,g} {unit}")


@dataclass(frozen=True)
class Row:
    title: str
    panels: Sequence[Panel]


@dataclass(frozen=True)
class Legend:
    """The classes, in order, with the names that they have."""

    classes: Sequence[int]
    background: int
    names: Mapping[int, str]

    def name(self, value: int) -> str:
        return f"{self.names[value]} ({value})" if value in self.names else f"class {value}"

    def hex(self, value: int) -> str:
        if value == self.background:
            return _BACKGROUND
        index = self.objects.index(value)
        if index < len(_PALETTE):
            return _PALETTE[index]
        return bytes(round(255 * c) for c in colorsys.hsv_to_rgb(index * 0.618 % 1, 0.7, 1)).hex()

    @property
    def objects(self) -> list[int]:
        return [value for value in self.classes if value != self.background]

    def colours(self, values: Sequence[int]) -> Colours:
        return {v: np.frombuffer(bytes.fromhex(self.hex(v)), np.uint8) / 255 for v in values}


def limits_of(plane: np.ndarray) -> tuple[float, float]:
    finite = plane[np.isfinite(plane)].astype(float)
    low, high = np.percentile(finite, (0.5, 99.8)) if finite.size else (0, 1)
    return (low, high) if high > low else (low, max(finite.max(initial=low), low + 1))


def grey(plane: np.ndarray, limits: tuple[float, float] | None = None) -> np.ndarray:
    low, high = limits or limits_of(plane)
    values = np.nan_to_num((plane.astype(float) - low) / (high - low)).clip(0, 1)
    return np.repeat(values[..., None], 3, axis=-1)


def merged(planes: Sequence[np.ndarray], channels: Sequence[int]) -> tuple[np.ndarray, str]:
    """Return the channels as one grey picture, leaving colour for classes, and its caption."""
    listed = ", ".join(map(str, channels))
    caption = f"image: the mean of channels {listed}" if len(channels) > 1 else "image"
    return np.mean([grey(plane) for plane in planes], axis=0), caption


def tinted(picture: np.ndarray, classes: np.ndarray, colours: Colours) -> np.ndarray:
    picture = 0.8 * picture
    for value, colour in colours.items():
        picture[classes == value] = 0.3 * picture[classes == value] + 0.75 * colour
    return picture


def class_projection(classes: np.ndarray, axis: int, colours: Colours) -> np.ndarray:
    """Project classes by their share of each ray, as a maximum would hide dense objects."""
    picture = np.zeros((*np.delete(classes.shape, axis), 3))
    for value, colour in colours.items():
        depth = np.count_nonzero(classes == value, axis=axis)
        brightness = (depth > 0) * (0.35 + 0.65 * np.sqrt(depth / max(depth.max(), 1)))
        picture = np.maximum(picture, brightness[..., None] * colour)
    return picture


def plane_around(centre: Sequence[int], within: Region) -> Region:
    """Return a region of one plane, as nearly centred as ``within`` allows."""
    return box_around(centre, (1, _SIDE, _SIDE)[-len(centre) :], within)


def box_around(centre: Sequence[int], shape: Shape, within: Region) -> Region:
    sizes = np.minimum(shape, within.shape)
    start = np.clip(np.subtract(centre, sizes // 2), within.start, np.subtract(within.stop, sizes))
    return Region(tuple(start.tolist()), tuple((start + sizes).tolist()))


def read_plane(source: Image, plane: Region, frame: int, channel: int = 0) -> np.ndarray:
    return source.read(plane, channels=[channel], frame=frame).reshape(plane.shape[-2:])


def spacing_of(source: Image) -> list[float]:
    """Return the proportions to draw with: to scale, unless one axis would dwarf the others."""
    steps = np.abs([source.scale.get(axis) or 1.0 for axis in source.spatial_axes])
    return np.minimum(steps / steps.min(), _MAX_STRETCH).tolist()


def place_of(source: Image, region: Region, frame: int) -> str:
    spans = zip(source.spatial_axes, region.start, region.stop, strict=True)
    words = [f"{axis} {a}" if b == a + 1 else f"{axis} {a}:{b}" for axis, a, b in spans]
    return ", ".join([f"t {frame}", *words] if source.n_frames > 1 else words)
