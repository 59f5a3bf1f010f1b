"""Read clicked points: CSV as napari saves it, and the XML of Cell Counter and cellfinder."""

from __future__ import annotations

import os
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any
from xml.etree import ElementTree

import numpy as np

from sepdask.errors import InputError, counted
from sepdask.io.image.axes import MICROMETRES
from sepdask.io.image.image import Image
from sepdask.io.labels.columns import read_rows
from sepdask.io.labels.shapes import read_label_file
from sepdask.io.labels.traces import shift_of

_CELLFINDER_IMAGE, _CELLFINDER_CELL = "placeholder.tif", "2"
_MAX_OUTSIDE = 0.05  # of the points, which may be slips past the image's edge


@dataclass(frozen=True, eq=False)
class Points:
    """``places`` (n, spatial axes) are in voxels, whose centres are whole numbers.

    A point that is no object is a candidate that was looked at and rejected.
    """

    name: str
    frames: np.ndarray
    places: np.ndarray
    is_object: np.ndarray

    def __getitem__(self, which: np.ndarray) -> Points:
        return Points(self.name, self.frames[which], self.places[which], self.is_object[which])

    @property
    def voxels(self) -> np.ndarray:
        return np.floor(self.places + 0.5).astype(np.int64)


def is_points(item: Any) -> bool:
    """Return whether ``item`` is the path of a CSV file, or of Cell Counter's XML."""
    name = os.fspath(item) if isinstance(item, str | os.PathLike) else ""
    if name.lower().endswith(".xml"):  # which may also be BigDataViewer's
        return b"CellCounter_Marker_File" in read_label_file(name)
    return name.lower().endswith(".csv")


def read_points(
    item: Any, image: Image, offset: Any = None, *, units: str | None = None, whole: Any = None
) -> Points:
    """Read the points that were clicked in ``image``. ``offset`` shifts them, in voxels.

    If ``image`` is a preview, ``whole`` is the spatial shape of what was clicked in.
    """
    name, axes = os.fspath(item), image.spatial_axes
    sizes = image.sizes | dict(zip(axes, whole or image.spatial_shape, strict=True))
    is_xml = name.lower().endswith(".xml")
    found = _markers(name, sizes) if is_xml else _columns(name, image)
    places = np.column_stack([found[axis] for axis in axes])
    if units == "micrometres" and not is_xml:
        if image.voxel_size is None:
            raise InputError(
                f"{name} is in micrometres, but {image.name} declares no voxel size. "
                "Give it with voxel_size= (--voxel-size)."
            )
        origin = [image.origin.get(a, 0) * MICROMETRES.get(image.units.get(a, ""), 1) for a in axes]
        places = (places - origin) / image.voxel_size
    frames = np.rint(found.get("t", np.zeros(len(places)))).astype(np.int64)
    is_object = found.get("is_object", np.ones(len(places), bool))
    points = Points(name, frames, places + shift_of(offset, axes), is_object)
    inside = ((points.places >= -0.5) & (points.places + 0.5 < [sizes[a] for a in axes])).all(
        axis=1
    )
    inside &= (frames >= 0) & (frames < image.n_frames)
    if not is_object[inside].any() or (offset is None and 1 - inside.mean() > _MAX_OUTSIDE):
        raise InputError(
            f"{np.sum(~inside)} of the {len(inside)} points in {name} lie outside {image.name}, "
            f"{sizes}. Give the image and the level that they were clicked in. If they are in "
            "micrometres, say so (trace_units=, --trace-units). If the image is a part of that, "
            "shift them (--offset), by 0 if need be."
        )
    return points[inside]


def _columns(name: str, image: Image) -> dict[str, np.ndarray]:
    def is_header(headings: Collection[str]) -> bool:
        return any({*pair} <= {*headings} for pair in (("axis_0", "axis_1"), ("x", "y")))

    rows = read_rows(name, is_header, "axis-0, axis-1, ... as napari saves points, or z, y and x")
    if not rows:
        raise InputError(f"{name} holds no point. Click on the objects, and save it again.")
    headings, needed = rows[0].cells, image.axes.replace("c", "")
    if "shape_type" in headings:
        raise InputError(f"{name} holds napari's shapes, not points. Convert those to labels.")
    numbered = [f"axis_{n}" for n in range(5) if f"axis_{n}" in headings]
    columns = {axis: axis for axis in needed if axis in headings}
    if numbered:
        orders = (image.stored_axes.replace("c", ""), image.stored_axes)
        fitting = [order for order in orders if len(order) == len(numbered)]
        columns = dict(zip(fitting[0], numbered, strict=True)) if fitting else {}
    if not columns.keys() >= set(needed):
        raise InputError(
            f"The points in {name} have the columns {', '.join(headings)}, but {image.name} has "
            f"the axes {', '.join(needed)}. Give a column for each, or say the image's (--axes)."
        )
    return {axis: np.array([row.number(columns[axis]) for row in rows]) for axis in needed}


def _markers(name: str, sizes: dict[str, int]) -> dict[str, np.ndarray]:
    try:
        root = ElementTree.fromstring(read_label_file(name).lstrip())
        kinds = [
            ((kind.findtext("Type") or "").strip(), marker)
            for kind in root.iter("Marker_Type")
            for marker in kind.iter("Marker")
        ]
        found = [[float(m.findtext(f"Marker{axis}") or "") for axis in "ZYX"] for _, m in kinds]
    except (ElementTree.ParseError, ValueError) as error:
        raise InputError(f"{name} is not Cell Counter's XML ({error}). Save it again.") from None
    if not found:
        raise InputError(f"{name} holds no point. Click on the objects, and save it again.")
    plane, y, x = np.transpose(found)
    is_object, depth, channels = np.ones(len(x), bool), sizes.get("z", 1), sizes.get("c", 1)
    if (root.findtext(".//Image_Filename") or "").strip() == _CELLFINDER_IMAGE:
        is_object = np.array([kind == _CELLFINDER_CELL for kind, _ in kinds])
        if not is_object.any():
            raise InputError(
                f"{name} is cellfinder's, and has {counted(len(x), 'point')} but no cell, which "
                "is type 2. Give the classified cells. If these are cells, change their <Type>."
            )
    elif plane.min() >= 1:  # Fiji counts planes from 1, and in a hyperstack each channel's
        plane = plane - 1
        if not np.ptp(plane % channels) or plane.max() >= depth * sizes.get("t", 1):
            plane = plane // channels
    t, z = np.divmod(plane, depth)
    return {"t": t, "z": z, "y": y, "x": x, "is_object": is_object}
