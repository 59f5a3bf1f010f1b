"""The edges of a graph file, as short straight lines."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from sepdask.io.labels.swc import SWC_SUFFIXES, read_swc
from sepdask.viewer.sources import Layer, Placement, short_name

GRAPH_COLOUR = "00DCFF"


@dataclass(frozen=True)
class Graph:
    """``lines`` are (n, 2 ends, axes), in the coordinates of the image's ``placement``."""

    name: str
    lines: np.ndarray
    placement: Placement


def is_graph(source: str) -> bool:
    return source.lower().endswith((*SWC_SUFFIXES, ".graphml"))


def open_graph(source: str, over: Layer | None = None) -> Graph:
    points, _, parents = read_swc(source)
    lines = np.stack([points[parents], points], axis=1)
    return Graph(short_name(source), lines, over.placement)
