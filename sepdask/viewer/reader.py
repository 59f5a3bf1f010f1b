"""napari's reader for all that `open_image` opens, and for graphs and projects."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from sepdask.io.labels.points import is_points
from sepdask.viewer.arrays import pyramid
from sepdask.viewer.graphs import GRAPH_COLOUR, Graph, is_graph, open_graph, open_points
from sepdask.viewer.project import is_project, recorded_image
from sepdask.viewer.sources import Layer, Placement, open_layers

LayerData = tuple[Any, dict[str, Any], str]


def get_reader(path: str | list[str]) -> Callable[[str], list[LayerData]] | None:
    """napari's entry point. It gives a list for a stack of files, which is left to others."""
    return None if isinstance(path, list) else read


def read(path: str) -> list[LayerData]:
    return layer_data([str(path)], {})


def open_all(sources: Sequence[str], reading: Mapping[str, Any]) -> list[Layer | Graph]:
    """An image, read with the options ``reading``, and the results that lie over it."""
    found: list[Layer | Graph] = []
    for source in sources:
        over = next((each for each in found if isinstance(each, Layer)), None)
        if is_graph(source):
            found.append(open_graph(source, over))
        elif over and is_points(source):
            found.append(open_points(source, over))
        else:
            found += open_layers(source, {} if over else reading, over)
    return found


def with_project(
    sources: Sequence[str], reading: Mapping[str, Any]
) -> tuple[list[str], dict[str, Any], str | None]:
    """If the first source is a project, put its image and options in its place, and give it too."""
    given = {key: value for key, value in reading.items() if value is not None}
    if "://" in sources[0] or not is_project(sources[0]):
        return list(sources), given, None
    image, recorded = recorded_image(sources[0])
    return [image, *sources[1:]], recorded | given, sources[0]


def layer_data(sources: Sequence[str], reading: Mapping[str, Any]) -> list[LayerData]:
    """As `open_all`, for napari. The image's layers note how the widget can open it again."""
    sources, reading, project = with_project(sources, reading)
    found = open_all(sources, reading)
    layers = list(map(for_napari, found))
    for shown, (_, options, _) in zip(found, layers, strict=True):
        if isinstance(shown, Layer) and shown.levels is getattr(found[0], "levels", None):
            origin = {"source": sources[0], "reading": reading, "project": project, "layer": shown}
            options["metadata"] = {"sepdask": origin}
    return layers


def for_napari(shown: Layer | Graph) -> LayerData:
    options = {"name": shown.name, **placed(shown.placement)}
    if isinstance(shown, Graph):
        # napari's slider starts at the lowest layer, and must not come to lie between slices.
        lines = np.where((shown.lines > -1) & (shown.lines < 0), 0, shown.lines)
        options |= {"opacity": 1.0, "blending": "translucent_no_depth"}
        if lines.shape[1] == 1:
            look = {"size": 7, "face_color": "transparent", "border_color": f"#{GRAPH_COLOUR}"}
            return lines[:, 0], options | look | {"border_width": 0.2}, "points"
        # Unlike shapes, vectors show in each slice that they cross, and millions are no burden.
        options |= {"vector_style": "line", "edge_color": f"#{GRAPH_COLOUR}", "edge_width": 1}
        return np.stack([lines[:, 0], lines[:, 1] - lines[:, 0]], axis=1), options, "vectors"
    levels = pyramid(shown.levels, shown.channel)
    data = levels if len(levels) > 1 else levels[0]
    options |= {"multiscale": len(levels) > 1, "opacity": shown.opacity, "visible": shown.visible}
    if shown.kind == "labels":
        colours = {"colormap": label_colours(shown.colours)} if shown.colours else {}
        return data, options | colours, "labels"
    options |= {
        "rgb": False,
        "colormap": "gray" if shown.colour == "FFFFFF" else f"#{shown.colour}",
        "contrast_limits": shown.limits,
        "blending": "additive" if shown.kind == "overlay" else "translucent_no_depth",
    }
    return data, options, "image"


def placed(placement: Placement) -> dict[str, Any]:
    """The keywords that put a layer of napari's there."""
    unit = "micrometer" if placement.in_micrometres else "pixel"
    return {
        "scale": placement.scale,
        "translate": placement.origin,
        "axis_labels": tuple(placement.axes),
        "units": tuple("pixel" if axis == "t" else unit for axis in placement.axes),
    }


def label_colours(colours: Mapping[int, str]) -> dict[int | None, str]:
    """A colour map for labels, in which all other values are transparent."""
    return {None: "transparent", **{value: f"#{colour}" for value, colour in colours.items()}}
