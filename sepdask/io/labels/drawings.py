"""Labels that were drawn in Fiji, QuPath or Labkit, placed in their image as crops."""

from __future__ import annotations

import itertools
import math
import os
import re
import zipfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from sepdask.errors import InputError
from sepdask.geometry import Shape
from sepdask.io.image.image import Image, RawImage
from sepdask.io.image.opening import as_image
from sepdask.io.labels.crops import Crop
from sepdask.io.labels.fiji import is_roi_member, read_rois
from sepdask.io.labels.json_labels import read_geojson, read_labkit
from sepdask.io.labels.shapes import DrawnShape, ShapeReader
from sepdask.io.labels.traces import shift_of
from sepdask.storage.locations import locate

BACKGROUND_NAMES = ("background", "bg", "ignore*")  # the last is QuPath's
_GEOJSON = (".geojson", ".geojson.gz", ".json")
_OVERLAY = re.compile(r".*\.tiff?/overlay", re.IGNORECASE)
_UNNAMED = "unclassified"


@dataclass(frozen=True)
class Drawing:
    """The shapes of one file, in the voxels of an image whose (t, z, y, x) are ``extent``."""

    name: str
    shapes: Sequence[DrawnShape]
    extent: tuple[int, int, int, int]
    axes: str
    classes: Sequence[str] = ()  # in the file's own order, if it has one
    group_names: Mapping[int, str] = field(default_factory=dict)

    def name_of(self, label: str | int) -> str:
        return label if isinstance(label, str) else self.group_names.get(label, "")

    def is_background(self, label: str | int) -> bool:
        return self.name_of(label).lower() in BACKGROUND_NAMES

    @property
    def is_strokes(self) -> bool:
        """Whether undrawn voxels are unlabelled: if it has no areas, or a background class."""
        shapes = self.shapes
        return all(s.kind != "area" for s in shapes) or any(
            self.is_background(s.label) for s in shapes
        )

    def label_image(self, values: Sequence[int], fill: int = 0) -> Image:
        """Return an image in which each shape has its own of ``values``, and the rest ``fill``."""
        names = [axis if axis in self.axes else None for axis in "tzyx"]
        pixels = ShapeReader(self.shapes, values, self.extent, fill)
        return Image(RawImage(pixels, self.name, axis_names=names))

    def crops(self, numbers: Mapping[str | int, int], zero: str | None) -> list[Crop]:
        """Return the drawing as labels, with the ``numbers`` of `number_classes`.

        Without ``zero``, or with "instances", only the planes that were drawn on are labelled.
        """
        labels = [shape.label for shape in self.shapes]
        values = [numbers[label] for label in labels]
        if zero == "instances":
            values = [0 if self.is_background(x) else n for n, x in enumerate(labels, start=1)]
        names = {numbers[label]: self.name_of(label) for label in labels if self.name_of(label)}
        if "" in labels and len(numbers) > 1:
            names[numbers[""]] = _UNNAMED
        corner = (0,) * len(self.axes.lstrip("t"))
        if zero in ("background", "unlabelled") or self.extent[:2] == (1, 1):
            return [Crop(self.label_image(values), corner, 0, names, zero == "unlabelled")]
        planes: dict[tuple[int, int], list[tuple[DrawnShape, int]]] = {}
        for shape, value in zip(self.shapes, values, strict=True):
            flat = replace(shape, z=0, t=0)
            planes.setdefault((shape.t or 0, shape.z or 0), []).append((flat, value))
        crops = []
        for (t, z), pairs in planes.items():
            shapes, own = zip(*pairs, strict=True)
            plane = Drawing(self.name, shapes, (1, 1, *self.extent[2:]), "yx")
            crops.append(Crop(plane.label_image(own), (z, 0, 0)[-len(corner) :], t, names))
        return crops


def is_drawing(item: Any) -> bool:
    """Return whether ``item`` is the path of Fiji ROIs, GeoJSON or a Labkit labeling."""
    if not isinstance(item, str | os.PathLike):
        return False
    name = os.fspath(item).lower()
    if not name.endswith(".zip"):
        is_metadata = name.endswith(("zarr.json", "attributes.json"))
        is_shapes = name.endswith((".roi", ".labeling", *_GEOJSON)) and not is_metadata
        return is_shapes or bool(_OVERLAY.fullmatch(name))
    try:  # or it is a zipped zarr
        with locate(os.fspath(item)).open("rb") as file, zipfile.ZipFile(file) as archive:
            return any(map(is_roi_member, archive.namelist()))
    except (OSError, zipfile.BadZipFile):
        return False


def overlay_if_own(item: Any, image: Image) -> Any:
    """Return the path of the overlay if ``item`` is ``image``'s own TIFF, and that has one."""
    if isinstance(item, str | os.PathLike) and _OVERLAY.fullmatch(path := f"{item}/overlay"):
        is_own = os.path.realpath(item) == image.location
        return path if is_own and read_rois(path, image.sizes)[0] else item
    return item


def merged(drawings: Sequence[Drawing]) -> Drawing:
    """Return the drawings of one image as one, in which later shapes cover earlier ones."""
    return replace(
        drawings[0],
        name=", ".join(each.name for each in drawings),
        shapes=[shape for each in drawings for shape in each.shapes],
        group_names={n: name for each in drawings for n, name in each.group_names.items()},
    )


def open_drawn_mask(item: Any, image: Image) -> Image:
    """Return an image that holds each shape's class, and 0 outside them and in any background."""
    drawing = open_drawing(item, image, fills_stack=True)
    numbers = number_classes([drawing], {}, background=0)
    return drawing.label_image([numbers[shape.label] for shape in drawing.shapes])


def open_drawing(
    item: Any,
    image: Image,
    offset: Any = None,
    whole: Shape | None = None,
    *,
    fills_stack: bool = False,
) -> Drawing:
    """Read the shapes that were drawn on ``image``. ``offset`` shifts them, in voxels.

    If ``image`` is a preview, ``whole`` is the spatial shape of what was drawn on. With
    ``fills_stack``, a shape that names no plane is on all of them, as Fiji shows it.
    """
    name = os.fspath(item)
    sizes = image.sizes | dict(zip(image.spatial_axes, whole or image.spatial_shape, strict=True))
    classes: list[str] = []
    groups: dict[int, str] = {}
    scale = np.ones(3)
    if name.lower().endswith(".labeling"):
        shapes, classes = read_labkit(name, sizes)
    elif name.lower().endswith(_GEOJSON):
        shapes, scale = read_geojson(name), _per_finest_voxel(image)
    else:
        shapes, groups = read_rois(name, sizes)
    if not shapes:
        raise InputError(f"{name} holds no outline, line or point. Draw some, and save it again.")
    shift = np.concatenate([[0], shift_of(offset, image.spatial_axes)])[-3:]
    extent = (image.n_frames, sizes.get("z", 1), sizes["y"], sizes["x"])
    if extent[:2] == (1, 1) and len({(shape.z or 0, shape.t or 0) for shape in shapes}) == 1:
        shapes = [replace(shape, z=0, t=0) for shape in shapes]  # that plane, saved on its own
    if fills_stack:
        shapes = [
            replace(shape, z=z, t=t)
            for shape in shapes
            for t in (range(extent[0]) if shape.t is None else [shape.t])
            for z in (range(extent[1]) if shape.z is None else [shape.z])
        ]
    placed = []
    for shape in shapes:
        z, t = _plane(shape, name, extent, has_offset=offset is not None)
        paths = [path * scale[1:] + shift[1:] for path in shape.paths]
        placed.append(
            replace(shape, paths=paths, z=math.floor((z + 0.5) * scale[0] + shift[0]), t=t)
        )
    inside = [shape for shape in placed if _touches(shape, extent)]
    if not inside or (offset is None and len(inside) < len(placed)):
        raise InputError(
            f"{len(placed) - len(inside)} of the {len(placed)} shapes in {name} lie outside "
            f"{image.name}, {sizes}. Give the image and the level that they were drawn on. "
            "If the image is a part of that, shift them with offsets= (--offset), by 0 if need be."
        )
    return Drawing(name, inside, extent, image.axes.replace("c", ""), classes, groups)


def _plane(shape: DrawnShape, name: str, extent: Shape, *, has_offset: bool) -> tuple[int, int]:
    z, t, frames, depth = shape.z, shape.t, *extent[:2]
    if (depth == 1 < frames and z and not t) or (frames == 1 < depth and t and not z):
        z, t = t, z  # programs take a plain stack for slices or for frames
    if (z is None and depth > 1 and not has_offset) or (t is None and frames > 1):
        raise InputError(
            f"A ROI in {name} does not say which plane of the stack it is on. Set its position "
            "in Fiji's ROI Manager; or, for a slice, give offsets=(z, 0, 0) (--offset z,0,0)."
        )
    return z or 0, t or 0


def _touches(shape: DrawnShape, extent: Sequence[int]) -> bool:
    start, stop = shape.bounds()
    is_in_plane = bool(((stop > 0) & (start < extent[2:])).all())
    return is_in_plane and 0 <= (shape.t or 0) < extent[0] and 0 <= (shape.z or 0) < extent[1]


def _per_finest_voxel(image: Image) -> np.ndarray:
    """Return the size of the finest level's voxels along z, y and x, in those of ``image``."""
    if not image.stored.level or image.location is None:
        return np.ones(3)
    finest = as_image(image.location)
    return np.array([_ratio(finest, image, axis) for axis in "zyx"])


def _ratio(finest: Image, image: Image, axis: str) -> float:
    shrunk = image.sizes.get(axis, 1) / finest.sizes.get(axis, 1)
    declared = finest.scale.get(axis, 0) / (image.scale.get(axis) or 1)
    # Shapes are rounded, so the spacing is more exact, unless it has been overridden.
    return declared if abs(declared - shrunk) * finest.sizes.get(axis, 1) < 1 else shrunk


def number_classes(
    drawings: Sequence[Drawing], names: Mapping[int, str], *, background: int | None
) -> dict[str | int, int]:
    """Give each class of the drawings a value, which is the same in all of them.

    A class that ``names`` has takes its value there, and a Fiji group keeps its number. The rest
    count from 1: in Labkit's order, or else by name with the background first. If ``background``
    is given, a class of that name has this value.
    """
    known = {name.casefold(): value for value, name in names.items()}
    called = {shape.label: each.name_of(shape.label) for each in drawings for shape in each.shapes}
    listed = [label for each in drawings for label in each.classes]
    numbers: dict[str | int, int] = {}
    for label, name in ({label: label for label in listed} | called).items():
        if name.casefold() in known:
            numbers[label] = known[name.casefold()]
        elif name.lower() in BACKGROUND_NAMES and background is not None:
            numbers[label] = background
        elif isinstance(label, int):
            numbers[label] = label
    by_name = sorted(
        (label for label in called if isinstance(label, str)),
        key=lambda label: (label.lower() not in BACKGROUND_NAMES, not label, label.casefold()),
    )
    taken = {*numbers.values(), *(known.values() if numbers else ()), background}
    free = (value for value in itertools.count(1) if value not in taken)
    for label in (*listed, *by_name):
        if label not in numbers:
            numbers[label] = next(free)
    return numbers
