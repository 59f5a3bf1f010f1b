"""Read QuPath's GeoJSON and Labkit's ``.labeling``."""

from __future__ import annotations

import gzip
import json
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import numpy as np

from sepdask.errors import InputError
from sepdask.io.labels.shapes import DrawnShape, class_in_name, read_label_file

_MAX_COORDINATE = 2**31


@contextmanager
def _parsed(name: str, kind: str) -> Iterator[Any]:
    content = read_label_file(name)
    try:
        yield json.loads(gzip.decompress(content) if name.lower().endswith(".gz") else content)
    except InputError:
        raise
    except (ValueError, LookupError, TypeError, AttributeError, OSError, EOFError, zlib.error) as e:
        cause = f"it lacks {e}" if isinstance(e, KeyError) else e
        raise InputError(f"{name} cannot be read as {kind}: {cause}. Export it again.") from None


def read_geojson(name: str) -> list[DrawnShape]:
    """Return the objects, the largest first, so that those inside others stay visible.

    An object's class is its classification. If none has one, their names are used.
    """
    with _parsed(name, "QuPath's GeoJSON") as document:
        features = list(_features(document))
        labels = list(map(_classification, features))
        if not any(labels):
            labels = [class_in_name(str(_properties(f).get("name") or "")) for f in features]
        shapes = [
            shape
            for feature, label in zip(features, labels, strict=True)
            for shape in _shapes_of(feature.get("geometry", feature), DrawnShape("area", (), label))
        ]
        return sorted(shapes, key=_area, reverse=True)


def _features(node: Any) -> Iterator[dict[str, Any]]:
    if isinstance(node, list) or "features" in node:
        for child in node if isinstance(node, list) else node["features"]:
            yield from _features(child)
    else:
        yield node
        yield from _features(_properties(node).get("childObjects", []))


def _properties(feature: dict[str, Any]) -> dict[str, Any]:
    return feature.get("properties") or {}


def _classification(feature: dict[str, Any]) -> str:
    found = _properties(feature).get("classification") or ""
    if isinstance(found, dict):
        found = found.get("name") or found.get("names") or ""
    return ": ".join(found) if isinstance(found, list) else str(found)


def _shapes_of(geometry: dict[str, Any] | None, like: DrawnShape) -> Iterator[DrawnShape]:
    if geometry is None:
        return
    plane = geometry.get("plane") or {}  # QuPath leaves out the first
    like = replace(like, z=int(plane.get("z", like.z or 0)), t=int(plane.get("t", like.t or 0)))
    kind = geometry["type"]
    if kind == "GeometryCollection":
        for part in geometry["geometries"]:
            yield from _shapes_of(part, like)
        return
    parts = geometry["coordinates"] if kind.startswith("Multi") else [geometry["coordinates"]]
    match kind.removeprefix("Multi"):
        case "Polygon":
            paths = [ring for polygon in parts for ring in polygon]
        case "LineString":
            paths, like = parts, replace(like, kind="line")
        case "Point":
            paths, like = [parts], replace(like, kind="points")
        case _:
            raise ValueError(f"{kind!r} is not a geometry")
    points = [np.array(path, float)[:, [1, 0]] for path in paths if path]
    if not all((np.abs(path) < _MAX_COORDINATE).all() for path in points):
        raise ValueError("a coordinate is not a pixel's")
    if points:
        yield replace(like, paths=points)


def _area(shape: DrawnShape) -> float:
    """Return the area within its largest outline, holes included."""
    rings = shape.paths if shape.kind == "area" else ()
    return max(
        (abs(y @ np.roll(x, 1) - x @ np.roll(y, 1)) / 2 for y, x in map(np.transpose, rings)),
        default=0,
    )


def read_labkit(name: str, image: Mapping[str, int]) -> tuple[list[DrawnShape], list[str]]:
    """Return the painted pixels of each plane and class, and the classes in Labkit's order.

    ``image`` gives the size of each axis of the image that they must fit.
    """
    with _parsed(name, "a Labkit labeling") as document:
        first = np.array(document["interval"]["min"], int)
        sizes = (np.array(document["interval"]["max"], int) - first + 1).tolist()
        long_axes = [i for i, size in enumerate(sizes) if i < 2 or size > 1]
        letters = [a for a in "xyzt" if a in "xy" or image.get(a, 1) > 1]
        if [sizes[i] for i in long_axes] != [image[a] for a in letters]:
            raise InputError(
                f"{name} was painted on an image of {' × '.join(map(str, sizes))} (x first), but "
                f"this one is {image}. Give the image and the level that were painted."
            )
        shapes = []
        for label, pixels in document["labels"].items():
            points = (np.array(pixels, int).reshape(len(pixels), len(sizes)) - first)[:, long_axes]
            points = points[np.lexsort(points.T)]
            changes = np.flatnonzero(np.diff(points[:, 2:], axis=0).any(axis=1)) + 1
            for part in np.split(points, changes) if len(points) else ():
                plane = dict(zip(letters, part[0].tolist(), strict=True))
                paths = [part[:, [1, 0]] + 0.5]
                shapes.append(DrawnShape("points", paths, label, plane.get("z"), plane.get("t")))
        return shapes, list(document["labels"])
