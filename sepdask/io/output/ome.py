"""The attributes of an output's groups, as in OME-Zarr 0.5. A `Format` makes them 0.4."""

import colorsys
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np

from sepdask.geometry import Shape
from sepdask.io.image.image import Image
from sepdask.io.output.arrays import OutputArray

_AXIS_TYPES = {"t": "time", "c": "channel", "z": "space", "y": "space", "x": "space"}
_GOLDEN_RATIO = 0.618034


def image_attributes(
    array: OutputArray,
    like: Image,
    steps: Sequence[Shape],
    name: str,
    channel_names: Sequence[str] = (),
    shown: Collection[int] = (),
) -> dict[str, Any]:
    """Return the attributes of the image that holds ``array``, placed as ``like`` is.

    ``steps`` are the factors along the spatial axes from each level of its pyramid to the next.
    Of the named channels, viewers at first hide all but those in ``shown``.
    """
    ome = _multiscales(array, like, steps, name)
    if channel_names:
        top = 1 if array.dtype.kind == "f" else int(np.iinfo(array.dtype).max)
        window = {"min": 0, "max": top, "start": 0, "end": top}
        channels = [
            {"label": label, "color": bytes(class_colour(i)).hex().upper(), "window": window}
            for i, label in enumerate(channel_names)
        ]
        ome["omero"] = {
            "channels": [own | {"active": i in shown} for i, own in enumerate(channels)]
        }
    return {"ome": ome}


def label_list_attributes(names: Sequence[str]) -> dict[str, Any]:
    """Return the attributes of the group ``labels``."""
    return {"ome": {"version": "0.5", "labels": list(names)}}


def label_attributes(
    array: OutputArray,
    like: Image,
    steps: Sequence[Shape],
    name: str,
    values: Sequence[int] = (),
    names: Mapping[int, str] | None = None,
) -> dict[str, Any]:
    """Return the attributes of a label image, in which ``values`` get a colour."""
    colours = [{"label-value": v, "rgba": [*class_colour(i), 255]} for i, v in enumerate(values)]
    label: dict[str, Any] = {"colors": colours} if colours else {}
    if array.path.startswith("labels/"):
        label["source"] = {"image": "../../"}
    if named := [{"label-value": v, "name": names[v]} for v in values if names and v in names]:
        label["properties"] = named
    return {"ome": _multiscales(array, like, steps, name) | {"image-label": label}}


def _multiscales(
    array: OutputArray, like: Image, steps: Sequence[Shape], name: str
) -> dict[str, Any]:
    axes = [
        {"name": axis, "type": _AXIS_TYPES[axis]}
        | ({"unit": like.units[axis]} if axis != "c" and axis in like.units else {})
        for axis in array.axes
    ]
    scale = [1.0 if a == "c" else float(like.scale.get(a, 1)) for a in array.axes]
    origin = [0.0 if a == "c" else float(like.origin.get(a, 0)) for a in array.axes]
    leading = (1,) * (len(axes) - len(array.spatial_shape))
    spans = np.cumprod([(1,) * len(axes), *((*leading, *step) for step in steps)], axis=0)
    levels = []
    for level, span in enumerate(spans):
        # A translation is the first voxel's centre, which lies amid those that it stands for.
        transforms = [
            {"type": "scale", "scale": (span * scale).tolist()},
            {"type": "translation", "translation": (origin + (span - 1) / 2 * scale).tolist()},
        ]
        levels.append({"path": str(level), "coordinateTransformations": transforms})
    return {"version": "0.5", "multiscales": [{"name": name, "axes": axes, "datasets": levels}]}


def class_colour(index: int) -> list[int]:
    """Return an RGB colour. The hues stay far apart however many are used."""
    hue = (1 / 3 + index * _GOLDEN_RATIO) % 1
    return [round(255 * part) for part in colorsys.hsv_to_rgb(hue, 1, 1)]
