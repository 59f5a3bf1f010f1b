"""Reader for N5: single arrays, pyramids, and the views of BigDataViewer and BigStitcher."""

import re
from collections.abc import Iterator, Sequence
from itertools import count, takewhile
from typing import Any
from xml.etree.ElementTree import Element

import numpy as np

from sepdask.errors import MissingInputError
from sepdask.geometry import Shape
from sepdask.io.image.axis_names import standard_names
from sepdask.io.image.image import ArrayReader, RawImage
from sepdask.io.readers.bigdataviewer import Views, description_beside, read_views
from sepdask.io.readers.files import damaged, no_level, several_images
from sepdask.io.readers.formats.chunked import ChunkedReader, read_json
from sepdask.io.readers.formats.libraries import parsing
from sepdask.io.readers.series import Axis, StackedReader, image_with_axes
from sepdask.storage.locations import Location

_LAYOUT = ("dimensions", "blockSize", "dataType", "compression")
_MAX_DEPTH = 6


class N5Reader(ChunkedReader):
    format_name = "N5"

    def __init__(self, folder: Location) -> None:
        found = attributes_of(folder)
        if "dimensions" not in found:
            raise damaged(folder, "it has no array's attributes.json")
        # Before version 1.0, N5 only named the compression.
        found.setdefault("compression", {"type": found.get("compressionType")})
        found["compression"].pop("nthreads", None)  # n5-blosc writes it; TensorStore refuses it
        layout = {key: found[key] for key in _LAYOUT}
        super().__init__(folder, {"driver": "n5"}, ("attributes.json", layout))

    def chunk_name(self, cell: Shape) -> str:
        return "/".join(map(str, reversed(cell)))


def attributes_of(folder: Location) -> dict[str, Any]:
    return read_json(folder / "attributes.json")


def is_n5(folder: Location) -> bool:
    """Whether ``folder`` is an N5 array or group. A group need not have attributes."""
    if any(place.name.endswith(".n5") for place in (folder, *folder.parents)) and folder.is_dir():
        return True
    return "n5" in attributes_of(folder) or is_n5_image(folder)


def is_n5_image(folder: Location) -> bool:
    """Whether ``folder`` is an array or a pyramid."""
    return _is_array(folder) or _is_array(folder / "s0")


def read_n5(folder: Location, level: int | None) -> RawImage:
    with parsing(folder):
        if _is_array(folder):
            return _read_array(folder, folder)
        if _is_array(folder / "s0"):
            if not _is_array(folder / f"s{level or 0}"):
                present = takewhile(lambda n: _is_array(folder / f"s{n}"), count())
                raise no_level(folder, level or 0, present)
            array = folder / f"s{level or 0}"
            return _read_array(array, folder, has_levels=True, level=level or 0)
        if _numbers(folder, "setup"):
            return read_n5_views(folder, description_beside(folder), folder, "", level or 0)
        if re.fullmatch(r"setup\d+", folder.name):
            top = folder.parents[0]
            return read_n5_views(top, description_beside(top), top, folder.name, level or 0)
        names = list(_images_in(folder, _MAX_DEPTH))
    if not names:
        raise MissingInputError(f"{folder} holds no N5 array.")
    if len(names) > 1:
        raise several_images(folder, names)
    return read_n5(folder / names[0], level)


def read_n5_views(
    folder: Location, root: Element | None, place: Location, inner: str, level: int
) -> RawImage:
    """Read BigDataViewer's layout. ``root`` is its XML, and ``place`` the path that was given."""

    def pixels(frames: Sequence[int], setups: Sequence[int], level: int) -> ArrayReader:
        arrays = (folder / f"setup{s}/timepoint{t}/s{level}" for t in frames for s in setups)
        return StackedReader(list(map(N5Reader, arrays)), (len(frames), len(setups)), folder)

    def factors(setup: int) -> Any:
        return attributes_of(folder / f"setup{setup}").get("downsamplingFactors", [[1, 1, 1]])

    if root is None:
        setups = _numbers(folder, "setup")
        frames = sorted({t for s in setups for t in _numbers(folder / f"setup{s}", "timepoint")})
    else:
        setups = [int(found.text or "") for found in root.iterfind(".//ViewSetup/id")]
        frames = []  # those that the XML declares
    with parsing(folder):
        views = Views({f"setup{s}": s for s in setups}, frames, factors, pixels)
        return read_views(views, root, place, inner, level)


def _is_array(folder: Location) -> bool:
    return "blockSize" in (found := attributes_of(folder)) and "dimensions" in found


def _numbers(folder: Location, prefix: str) -> list[int]:
    found = (re.fullmatch(rf"{prefix}(\d+)", entry.name) for entry in folder.iterdir())
    return sorted(int(match[1]) for match in found if match)


def _images_in(group: Location, depth: int) -> Iterator[str]:
    entries: list[Location] = list(group.iterdir()) if depth else []
    for entry in sorted(entries, key=lambda entry: entry.name):
        if entry.name.startswith(".") or not entry.is_dir():
            continue
        if is_n5_image(entry):
            yield entry.name
        else:
            yield from (f"{entry.name}/{name}" for name in _images_in(entry, depth - 1))


def _read_array(array: Location, place: Location, **fields: Any) -> RawImage:
    """Read the array, whose pyramid and channel groups may hold part of its description."""
    pixels, own = N5Reader(array), attributes_of(array)
    inherited: dict[str, Any] = {}
    if is_level := re.fullmatch(r"s(\d+)", array.name):
        group = array.parents[0]
        if re.fullmatch(r"c\d+", group.name):
            inherited = attributes_of(group.parents[0])
        inherited |= attributes_of(group)
        if table := inherited.get("downsamplingFactors") or inherited.get("scales"):
            own.setdefault("downsamplingFactors", table[int(is_level[1])])
        elif "downsamplingFactors" not in own and int(is_level[1]):
            inherited = {"axes": inherited.get("axes")}  # the finest level's spacing is not its own
        inherited.pop("downsamplingFactors", None)
    axes = _axes(own, inherited, len(pixels.shape))
    names = standard_names([axis.name for axis in axes], pixels.shape)
    axes = [axis._replace(name=name) for axis, name in zip(axes, names, strict=True)]
    return image_with_axes(pixels, place, axes, **fields)


def _axes(own: dict[str, Any], inherited: dict[str, Any], ndim: int) -> list[Axis]:
    """Return the axes, slowest first, by the conventions of COSEM, N5 Viewer or Neuroglancer."""
    if cosem := own.get("transform"):
        origins = cosem.get("translate", [None] * ndim)
        fields = zip(cosem["axes"], cosem["scale"], cosem["units"], origins, strict=True)
        return [Axis(*each) for each in fields]
    found = inherited | own
    factors = np.array(own.get("downsamplingFactors", [1] * ndim), float)
    names, units = found.get("axes") or [None] * ndim, found.get("units") or [None] * ndim
    if "pixelWidth" in found:  # from Fiji, which leaves out the axes of length 1
        return _fiji_axes(found, ndim)
    steps = found.get("pixelResolution", found.get("resolution"))
    if isinstance(steps, dict):
        steps, units = steps["dimensions"], [steps.get("unit")] * ndim
    if steps is None or np.shape(steps) != (ndim,):
        return [Axis(name) for name in reversed(names)]
    if "pixelResolution" not in found and "resolution" in own:  # which is that of this level
        steps = steps / factors
    origins = np.add(found.get("offset", 0), steps * (factors - 1) / 2)
    names = names if any(names) or ndim > 3 else list("xyz"[:ndim])
    return [Axis(*each) for each in zip(names, steps * factors, units, origins, strict=True)][::-1]


def _fiji_axes(found: dict[str, Any], ndim: int) -> list[Axis]:
    unit = found.get("unit", found.get("pixelUnit"))
    axes = [Axis("x", found["pixelWidth"], unit), Axis("y", found.get("pixelHeight"), unit)]
    further = {
        "numChannels": Axis("c"),
        "numSlices": Axis("z", found.get("pixelDepth"), unit),
        "numFrames": Axis("t", found.get("frameInterval"), "second"),
    }
    axes += [axis for key, axis in further.items() if found.get(key, 1) > 1 or ndim == 5]
    return axes[::-1] if len(axes) == ndim else [*[Axis(None)] * (ndim - 2), *axes[1::-1]]
