"""The axes, spacing and origin that OME-Zarr 0.1 to 0.6 declares for a level."""

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from sepdask.geometry import Shape, axis_letter
from sepdask.io.image.axes import MICROMETRES, standard_unit
from sepdask.io.image.axis_names import is_channel_like, standard_names

_VERSIONS = re.compile(r"0\.[1-6](?![0-9]).*")  # also drafts, such as 0.6.dev1

Json = Mapping[str, Any]


class UnsupportedError(Exception):
    """The metadata has a version or a transformation that sepdask does not know."""


class Geometry(NamedTuple):
    """These fields of a `RawImage`."""

    axis_names: list[str | None]
    scale: dict[int, float]
    origin: dict[int, float]
    units: dict[int, str]


def check_version(attributes: Json, multiscale: Json) -> None:
    """Refuse an unknown version. A group's ``attributes`` have had it since 0.5."""
    version = attributes.get("ome", {}).get("version") or multiscale.get("version")
    if version and not _VERSIONS.fullmatch(str(version)):
        raise UnsupportedError(f"is OME-Zarr {version}, but sepdask reads versions up to 0.6")


def geometry_of(multiscale: Json, level: int, shape: Shape) -> Geometry:
    """Return the geometry of a level, whose array has this ``shape``."""
    transforms = list(multiscale["datasets"][level].get("coordinateTransformations", ()))
    further = list(multiscale.get("coordinateTransformations", ()))
    if systems := multiscale.get("coordinateSystems"):
        axes_of = {system["name"]: system["axes"] for system in systems}
        name = (transforms and _system(transforms[-1].get("output"))) or systems[0]["name"]
        # Ways on lead to other systems, such as an atlas's. Only one that gives bare indices
        # their units is the image's own.
        further = [each for each in further if _system(each.get("input", name)) == name]
        further = [each for each in further if _system(each.get("output", name)) in axes_of]
        has_units = any(axis.get("unit") for axis in axes_of[name])
        further = further if len(further) == 1 and not has_units else []
        declared = axes_of[_system(further[0].get("output", name)) if further else name]
    else:  # before 0.4, axes were bare names, or left out and always five
        declared = multiscale.get("axes", "tczyx")
    scale, origin = _compose([*transforms, *further], len(shape))
    axes = [axis if isinstance(axis, dict) else {"name": axis} for axis in declared]
    if len(axes) != len(shape):
        raise ValueError(f"{len(axes)} axes are declared for an array of shape {shape}")
    units = {i: unit for i, axis in enumerate(axes) if (unit := standard_unit(axis.get("unit")))}
    return Geometry(standard_names(list(map(_name, axes)), shape), scale, origin, units)


def _system(reference: Any) -> str | None:
    """Return the name of one of this image's coordinate systems, or None for another's."""
    if isinstance(reference, dict):
        return None if reference.get("path") else reference.get("name")
    return reference


def _name(axis: Json) -> str | None:
    """Return what to call an axis. Its type counts for more than its name."""
    name, kind = axis["name"], str(axis.get("type") or "").lower()
    if kind in ("channel", "time"):
        return kind
    if kind.startswith("spa"):
        return name if axis_letter(name) else None
    is_depth = axis_letter(name) == "z" and standard_unit(axis.get("unit")) in MICROMETRES
    is_clear = axis_letter(name) in ("t", "y", "x") or is_channel_like(name)
    if kind in ("", "array") or is_clear or (is_depth and not is_channel_like(kind)):
        return name
    return kind


def _compose(transforms: Sequence[Json], ndim: int) -> tuple[dict[int, float], dict[int, float]]:
    """Return the scale and origin of the transforms in turn, each empty if none declares it."""
    scale, origin, kinds = np.ones(ndim), np.zeros(ndim), set()
    for kind, values in _steps(transforms):
        kinds.add(kind)
        if kind == "scale":
            scale, origin = scale * values, origin * values
        else:
            origin = origin + values
    return (
        dict(enumerate(scale.tolist())) if "scale" in kinds else {},
        dict(enumerate(origin.tolist())) if "translation" in kinds else {},
    )


def _steps(transforms: Sequence[Json]) -> Iterator[tuple[str, Any]]:
    """Break the transforms down into scales and translations."""
    for transform in transforms:
        kind = transform["type"]
        if kind == "sequence":
            yield from _steps(transform["transformations"])
        elif kind in ("scale", "translation") and kind in transform:
            yield kind, transform[kind]
        elif kind == "affine" and _only_scales(matrix := np.array(transform.get(kind, [[]]))):
            yield from (("scale", matrix[:, :-1].diagonal()), ("translation", matrix[:, -1]))
        elif kind != "identity":
            where = " that is stored as an array" if "path" in transform else ""
            raise UnsupportedError(
                f"has a transformation of the type {kind!r}{where}, but sepdask applies only "
                "scales and translations that the metadata lists"
            )


def _only_scales(affine: np.ndarray) -> bool:
    if affine.ndim != 2 or affine.shape[1] != len(affine) + 1:
        return False
    diagonal = affine.diagonal()
    return bool((diagonal > 0).all()) and np.array_equal(affine[:, :-1], np.diag(diagonal))
