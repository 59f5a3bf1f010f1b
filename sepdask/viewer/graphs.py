"""Graphs (SWC and GraphML) and clicked points, in an image's coordinates."""

from __future__ import annotations

import re
import warnings
from dataclasses import dataclass
from xml.etree import ElementTree

import numpy as np

from sepdask.errors import InputError, SepdaskWarning
from sepdask.io.image.axes import MICROMETRES, standard_unit
from sepdask.io.labels.points import read_points
from sepdask.io.labels.shapes import read_label_file
from sepdask.io.labels.swc import SWC_SUFFIXES, read_swc
from sepdask.viewer.sources import Layer, Placement, short_name

GRAPH_COLOUR = "00DCFF"
_SWC_UNIT = re.compile(rb"^#\s*units?\s*:\s*(\S+)", re.MULTILINE | re.IGNORECASE)
_MAX_PIECES = 64


@dataclass(frozen=True)
class Graph:
    """``lines`` are (n, 2 ends, axes), as indices of the voxels that ``placement`` describes.

    Points are lines with one end.
    """

    name: str
    lines: np.ndarray
    placement: Placement


def is_graph(source: str) -> bool:
    return source.lower().endswith((*SWC_SUFFIXES, ".graphml"))


def open_graph(source: str, over: Layer | None = None) -> Graph:
    """A file that names no unit is in micrometres, unless more of it fits ``over`` as voxels."""
    is_graphml = source.lower().endswith(".graphml")
    lines, frames, unit = _read_graphml(source) if is_graphml else _read_swc(source)
    if not len(lines):
        raise InputError(f"{source} holds no branch, so there is nothing to show.")
    factor = MICROMETRES.get(standard_unit(unit) or "")
    axes = over.levels[0].spatial_axes if over else "zyx" if lines[..., 0].any() else "yx"
    ndim = len(axes)
    lines = lines[..., -ndim:] * (factor or 1)
    place = Placement(axes, (1.0,) * ndim, (0.0,) * ndim, factor is not None)
    if over is not None:
        under, shape = over.placement, over.levels[0].spatial_shape
        place = Placement(axes, under.scale[-ndim:], under.origin[-ndim:], under.in_micrometres)
        if factor and not under.in_micrometres:
            problem = (
                f"{source} is in micrometres, but the image has no spacing. Give --voxel-size."
            )
            warnings.warn(problem, SepdaskWarning, stacklevel=1)
        readings = [(lines - place.origin) / place.scale, lines]
        fits = [((each > -1) & (each < shape)).all(axis=-1).sum() for each in readings]
        is_voxels = fits[1] > fits[0] if unit is None else not factor and under.in_micrometres
        lines = readings[int(is_voxels)]
    if frames is not None:
        lines = np.dstack([np.repeat(frames[:, None], 2, axis=1), lines])
        place = Placement(f"t{axes}", (1, *place.scale), (0, *place.origin), place.in_micrometres)
    return Graph(
        f"{short_name(source)}: graph", _cut_at_slices(lines) if ndim == 3 else lines, place
    )


def open_points(source: str, over: Layer) -> Graph:
    points = read_points(source, over.levels[0])
    places = np.column_stack([points.frames, points.places])[points.is_object]
    return Graph(short_name(source), places[:, None, -len(over.placement.axes) :], over.placement)


def _read_swc(source: str) -> tuple[np.ndarray, None, str | None]:
    points, _, parents = read_swc(source)
    unit = _SWC_UNIT.search(read_label_file(source)[:4096].removeprefix(b"\xef\xbb\xbf"))
    lines = np.stack([points[parents], points], axis=1)[parents != np.arange(len(points))]
    return lines, None, unit[1].decode(errors="replace") if unit else None


def _read_graphml(source: str) -> tuple[np.ndarray, np.ndarray | None, str | None]:
    """The lines in z, y, x, and any frames. An edge follows its ``points``, if it has them."""
    try:
        root = ElementTree.fromstring(read_label_file(source))
        names = {key.get("id"): key.get("attr.name") for key in root.iterfind("{*}key")}

        def data(element: ElementTree.Element) -> dict[str | None, str]:
            return {names[d.get("key")]: d.text or "" for d in element.iterfind("{*}data")}

        (graph,) = root.iterfind("{*}graph")
        nodes = {node.get("id"): data(node) for node in graph.iterfind("{*}node")}
        lines, frames = [np.empty((0, 2, 3))], []
        for edge in graph.iterfind("{*}edge"):
            ends = [nodes[edge.get(end)] for end in ("source", "target")]
            rows = [row.split()[:3] for row in data(edge).get("points", "").split(";") if row]
            points = np.array(rows or [[n["x"], n["y"], n.get("z", "0")] for n in ends], float)
            lines.append(np.stack([points[:-1, ::-1], points[1:, ::-1]], axis=1))
            frames += [int(ends[0]["t"])] * (len(points) - 1) if "t" in ends[0] else []
        return np.concatenate(lines), np.array(frames) if frames else None, data(graph).get("unit")
    except InputError:
        raise
    except (ElementTree.ParseError, KeyError, ValueError) as error:
        raise InputError(
            f"{source} cannot be read as GraphML whose nodes have an x and a y: {error!r}."
        ) from None


def _cut_at_slices(lines: np.ndarray) -> np.ndarray:
    """Cut up steep lines, as napari shows each only in the slice where it begins."""
    starts, steps = lines[:, 0], lines[:, 1] - lines[:, 0]
    counts = np.clip(np.ceil(np.abs(steps[:, -3])), 1, _MAX_PIECES).astype(int)
    starts, steps = (np.repeat(each, counts, axis=0) for each in (starts, steps / counts[:, None]))
    numbers = np.arange(len(starts)) - np.repeat(np.cumsum(counts) - counts, counts)
    return starts[:, None] + (numbers[:, None] + (0, 1))[..., None] * steps[:, None]
