"""The images that OME-XML describes, whose planes may be spread over many TIFF files."""

from __future__ import annotations

import math
import os
from collections.abc import Iterator
from contextlib import nullcontext, suppress
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any
from xml.etree import ElementTree
from xml.etree.ElementTree import Element

import numpy as np
import tifffile

from sepdask.errors import InputError, UnreachableError, UnreadableError
from sepdask.geometry import Shape
from sepdask.io.image.axes import MICROMETRES, UNIT_SYMBOLS, standard_unit
from sepdask.io.readers.files import damaged, read_xml
from sepdask.io.readers.numbering import any_numbers, numbers_in
from sepdask.io.readers.tiff.pages import Encoding, Page, PageFile, open_tiff
from sepdask.io.readers.tiff.stack import Calibration, Stack, empty_table, stack_of, surplus_pages
from sepdask.storage.locations import Location, Url
from sepdask.storage.patterns import name_matches

# OME-XML's units that OME-Zarr lacks, as multiples of one that it has.
_CONVERTED_UNITS = {
    "dam": (10.0, "meter"),
    "das": (10.0, "second"),
    "thou": (1 / 1000, "inch"),
    "li": (1 / 12, "inch"),
    "pt": (1 / 72, "inch"),
    "ua": (149597870700.0, "meter"),
    "ly": (9460730472580800.0, "meter"),
}


def is_companion(path: Location) -> bool:
    """Return whether ``path`` is named as a file of OME-XML without pixels is."""
    return path.name.lower().endswith((".ome", ".ome.xml"))


def ome_set(path: Location, file: PageFile | None) -> OmeSet | None:
    """Return what the OME-XML of a TIFF, or of a companion file, describes; None if nothing."""
    if file is None:
        return OmeSet(path, read_xml(path))
    if not file.tiff.is_ome:
        return None
    try:
        root = ElementTree.fromstring(file.tiff.ome_metadata or "")
    except ElementTree.ParseError:
        if file.tiff.is_imagej or file.tiff.is_micromanager:  # these describe it once more
            return None
        raise
    if (link := root.find("{*}BinaryOnly")) is None:
        if root.find(".//{*}TiffData") is None and len(pixels := root.findall(".//{*}Pixels")) == 1:
            ElementTree.SubElement(pixels[0], "TiffData")  # all pages, in order
        found = OmeSet(path, root, file)
        return found if found.images else None
    holder = _sibling(path, link.attrib["MetadataFile"])
    if isinstance(path, Url):
        raise _on_a_server(path)
    if not holder.exists():
        raise UnreadableError(
            f"{path} is one file of an OME-TIFF whose metadata is in {holder.name}, which is "
            f"missing. Restore it, or read this file's pages alone with {path}/pages."
        )
    if is_companion(holder):
        return ome_set(holder, None)
    with open_tiff(holder) as master:
        return OmeSet(holder, ElementTree.fromstring(master.tiff.ome_metadata or ""))


def set_naming(path: Location, file: PageFile | None) -> OmeSet | None:
    """Return the set that lists an ``.ome.tif`` which has no XML of its own, if there is one.

    Some light-sheet microscopes describe the whole set in its first file alone.
    """
    if file is None or not isinstance(path, Path) or ".ome." not in path.name.lower():
        return None
    first = min(path.parent.glob(any_numbers(path)), key=numbers_in, default=path)
    for holder in (first, *path.parent.glob("[!.]*.companion.ome")):
        with (
            suppress(UnreadableError),
            nullcontext() if is_companion(holder) else open_tiff(holder) as master,
        ):
            if (found := ome_set(holder, master)) and path.name in found.files():
                return OmeSet(found.holder, found.root)
    return None


class OmeSet:
    """The OME-XML ``root``, which is kept in ``holder``. ``file`` is that TIFF, if it is open."""

    def __init__(self, holder: Location, root: Element, file: PageFile | None = None) -> None:
        self.holder, self.root, self.file = holder, root, file
        self.images = [
            image for image in root.iterfind("{*}Image") if image.find(".//{*}TiffData") is not None
        ]
        self._encodings: dict[Any, Encoding] = file.encodings if file else {}
        self._pages: dict[str, list[Page | None]] = {}
        self._damage: dict[str, str] = {}

    @cached_property
    def _own_name(self) -> str | None:
        """The name that the XML gives to its holder, which may have been renamed since."""
        links = self.root.findall(".//{*}TiffData/{*}UUID")
        names = {link.get("FileName") for link in links}
        if len(names) > 1 and (own := self.root.get("UUID")):
            names = {link.get("FileName") for link in links if link.text == own}
        return names.pop() if len(names) == 1 and not is_companion(self.holder) else None

    def _name(self, data: Element) -> str:
        link = data.find("{*}UUID")
        name = None if link is None else link.get("FileName")
        return self.holder.name if name is None or name == self._own_name else name

    def files(self, image: Element | None = None) -> list[str]:
        """Return the names of the files that hold an image's planes, or those of all images."""
        found = (self.root if image is None else image).iterfind(".//{*}TiffData")
        return list(dict.fromkeys(map(self._name, found)))

    def is_stored(self, image: Element) -> bool:
        """Return whether any file of ``image`` is there."""
        paths = (_sibling(self.holder, name) for name in self.files(image))
        return any(isinstance(path, Url) or os.path.lexists(path) for path in paths)

    def count_parts(self, image: Element) -> int:
        """Return into how many separate images its angles, tiles and the like split ``image``."""
        return math.prod(size for letter, size in self._sizes(image) if letter not in "TCZE")

    def part_shape(self, image: Element) -> Shape:
        """Return the shape of each of those images."""
        outer = [size for letter, size in self._sizes(image) if letter in "TCZE" and size > 1]
        return (*outer, *(int(_pixels(image).attrib[key]) for key in ("SizeY", "SizeX")))

    def stack(self, image: Element, pattern: str | None = None) -> Stack:
        """Return ``image``, or its planes in the files that match ``pattern``."""
        pixels = _pixels(image)
        letters, shape = zip(*_plane_counts(pixels), strict=True)
        table = empty_table(shape).reshape(-1)
        is_picked = np.zeros(table.shape, bool)
        names = [n for n in self.files(image) if pattern is None or name_matches(n, pattern)]
        wanted = set(names)
        for data in pixels.iterfind("{*}TiffData"):
            if (name := self._name(data)) not in wanted:
                continue
            index = [int(data.get(f"First{letter}", 0)) for letter in letters]
            if any(at >= size for at, size in zip(index, shape, strict=True)):
                continue  # then its pages count as surplus
            first, pages = int(np.ravel_multi_index(index, shape)), self._pages_of(name)
            start, stop = _page_span(data, len(pages))
            stop = min(stop, start + len(table) - first)
            is_picked[first : first + max(stop - start, 1)] = True
            table[first : first + len(pages[start:stop])] = pages[start:stop]
        damage = next((self._damage[name] for name in names if name in self._damage), None)
        if (found := next(filter(None, table), None)) is None:
            raise damaged(self.holder, damage or "it has none of its planes")
        self._check_surplus(names, found.encoding)
        sizes = self._sizes(image)
        stack = stack_of(list(table), sizes, found.encoding, _calibration(pixels))
        stack = replace(stack, damage=damage)
        if len(names) == len(self.files(image)):
            return stack
        return _picked(stack, is_picked.reshape(stack.table.shape), self.holder, pattern)

    def _pages_of(self, name: str) -> list[Page | None]:
        if name in self._pages:
            return self._pages[name]
        path, self._pages[name] = _sibling(self.holder, name), []
        part = "it" if name == self.holder.name else f"its part {name}"
        if name != self.holder.name and isinstance(path, Url):
            raise _on_a_server(self.holder)
        if isinstance(path, Path) and not os.path.lexists(path):
            self._damage[name] = f"{part} is missing"
            return []
        try:
            if self.file and name == self.holder.name:
                pages, is_cut = self.file.pages(), self.file.is_cut_short()
            else:
                with open_tiff(path, self._encodings) as file:
                    pages, is_cut = file.pages(), file.is_cut_short()
        except UnreadableError as error:
            if isinstance(error, UnreachableError) or isinstance(error.__cause__, OSError):
                raise
            pages, is_cut = [], True
        if is_cut or None in pages:
            self._damage[name] = f"{part} is cut short"
        self._pages[name] = pages
        return pages

    def _check_surplus(self, names: list[str], like: Encoding) -> None:
        """Refuse a file with planes that no image accounts for."""
        unused = {name: set(range(len(self._pages[name]))) for name in names}
        for image in self.images:
            limit = math.prod(size for _, size in _plane_counts(_pixels(image)))
            for data in image.iterfind(".//{*}TiffData"):
                if (name := self._name(data)) in unused:
                    start, stop = _page_span(data, len(self._pages[name]))
                    unused[name] -= set(range(start, min(stop, start + limit)))
        for name, numbers in unused.items():
            pages = self._pages[name]
            if count := sum(bool((p := pages[i]) and p.encoding.is_like(like)) for i in numbers):
                raise surplus_pages(_sibling(self.holder, name), len(pages), len(pages) - count)

    def _sizes(self, image: Element) -> list[tuple[str, int]]:
        """Return the outer axes, with those that "modulo" annotations fold into z, c and t."""
        used = {link.get("ID") for link in image.iterfind(".//{*}AnnotationRef")}
        folded = {
            along.tag[-1]: along
            for note in self.root.iterfind("{*}StructuredAnnotations/*")
            if note.get("ID") in used
            for along in note.iterfind(".//{*}Modulo/*")
        }
        return [
            axis
            for letter, size in _plane_counts(_pixels(image))
            for axis in _unfolded(letter, size, folded.get(letter))
        ]


def _unfolded(letter: str, size: int, along: Element | None) -> Iterator[tuple[str, int]]:
    if along is None:
        yield letter, size
        return
    count = len(along.findall("{*}Label"))
    if "Start" in along.attrib:
        span = float(along.attrib["End"]) - float(along.attrib["Start"])
        count = round(span / float(along.get("Step", 1))) + 1
    inner = tifffile.TIFF.AXES_CODES.get(along.get("Type", "other"), "Q")
    yield letter, size // count
    yield inner.replace("Q", "V"), count


def _picked(stack: Stack, is_picked: np.ndarray, holder: Location, pattern: str | None) -> Stack:
    indices = {axis: np.unique(at).tolist() for axis, at in enumerate(np.nonzero(is_picked))}
    is_even = all(len(set(np.diff(at))) <= 1 or stack.axes[i] == "C" for i, at in indices.items())
    if not is_even or math.prod(map(len, indices.values())) != is_picked.sum():
        raise InputError(
            f"'{pattern}' picks planes that form no even stack from the OME-TIFF {holder}. "
            "Pick whole channels, or give that file for the whole image."
        )
    return stack.take(indices)


def _pixels(image: Element) -> Element:
    return image.findall("{*}Pixels")[0]


def _plane_counts(pixels: Element) -> list[tuple[str, int]]:
    """Return the letter and the number of planes of z, c and t, the slowest first."""
    channel = pixels.find("{*}Channel")
    samples = 1 if channel is None else int(channel.get("SamplesPerPixel", 1))
    return [
        (letter, max(int(pixels.attrib[f"Size{letter}"]) // (samples if letter == "C" else 1), 1))
        for letter in pixels.attrib["DimensionOrder"][:1:-1]
    ]


def _page_span(data: Element, in_file: int) -> tuple[int, int]:
    start, count = int(data.get("IFD", 0)), int(data.get("PlaneCount", data.get("NumPlanes", 0)))
    return start, start + (count or (1 if "IFD" in data.attrib else in_file))


def _sibling(path: Location, name: str) -> Any:
    return path if name == path.name else path.parents[0] / name.replace("\\", "/")


def _on_a_server(path: Location) -> InputError:
    return InputError(f"{path} is an OME-TIFF of several files. Copy them all to a disk.")


def _quantity(element: Element, key: str, default_unit: str | None) -> tuple[float, str | None]:
    symbol = element.get(f"{key}Unit", default_unit) or ""
    factor, unit = _CONVERTED_UNITS.get(symbol, (1.0, UNIT_SYMBOLS.get(symbol)))
    return float(element.get(key) or 0) * factor, unit or standard_unit(symbol)


def _calibration(pixels: Element) -> Calibration:
    keys = {axis: (f"PhysicalSize{axis}", "µm") for axis in "ZYX"} | {"T": ("TimeIncrement", "s")}
    steps = {axis: _quantity(pixels, *key) for axis, key in keys.items()}
    spacing = {axis: step for axis, step in steps.items() if 0 < step[0] < math.inf}
    planes = pixels.iterfind("{*}Plane")
    first = next((plane for plane in planes if plane.get("TheZ", "0") == "0"), Element("Plane"))
    origin = {}
    for axis in "ZYX":
        key, unit = f"Position{axis}", spacing.get(axis, (1.0, None))[1]
        position, own_unit = _quantity(first, key, None)
        if own_unit in MICROMETRES and unit in MICROMETRES:
            origin[axis] = position * (MICROMETRES[own_unit] / MICROMETRES[unit])
        elif first.get(f"{key}Unit") == "reference frame" and unit is None:
            origin[axis] = position  # as sepdask writes an image that has no unit
    names = [channel.get("Name") for channel in pixels.iterfind("{*}Channel")]
    named = [name or str(i) for i, name in enumerate(names)] if any(names) else None
    return Calibration(spacing, origin, named)
