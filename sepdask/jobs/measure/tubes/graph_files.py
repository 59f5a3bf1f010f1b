"""Write a graph as GraphML or SWC, a branch at a time."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Iterator
from typing import Any
from xml.sax.saxutils import escape

import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import breadth_first_order

from sepdask.io.export.files import ExportFile
from sepdask.jobs.measure.tubes.branches import BranchTable
from sepdask.jobs.measure.tubes.graph import Graph
from sepdask.kernels.morphology.chains import spanning_edges

Curves = Callable[[int], np.ndarray]

SUFFIXES = (".swc", ".graphml")
_XYZR = [2, 1, 0, 3]
_NOT_IN_XML = re.compile("[^\t\n\r -\ud7ff\ue000-\ufffd\U00010000-\U0010ffff]")


def is_swc(file: ExportFile) -> bool:
    return file.path.name.lower().endswith(".swc")


def write_graph(file: ExportFile, graph: Graph, table: BranchTable) -> None:
    """Write the graph in the format that the file's name says."""
    # A ten-thousandth of a voxel, in any unit.
    digits = max(4 - math.floor(math.log10(np.abs(graph.selection.spacing).min())), 0)
    point = " ".join([f"%.{digits}f"] * 4)
    with (
        file.writing() as draft,
        file.scratch() as scratch,
        graph.curves(scratch) as curves,
        draft.open("w", encoding="utf-8", newline="\n") as text,
    ):
        if is_swc(file):
            text.writelines(_swc(graph, curves, point))
        else:
            text.writelines(_graphml(graph, table, curves, point))


def _graphml(graph: Graph, table: BranchTable, curves: Curves, point: str) -> Iterator[str]:
    """Yield a node for each end and junction, and an edge for each branch, with its points."""
    at_nodes, axes = graph.node_segments, graph.selection.source.spatial_axes
    nodes = {axis: graph.points[:, "zyx".index(axis)] for axis in axes[::-1]}
    nodes |= {"radius": graph.points[:, 3], "degree": graph.degrees, "piece": graph.pieces + 1}
    optional = {"t": graph.segments.frame[at_nodes], "region": graph.segments.region[at_nodes]}
    nodes |= {name: values for name, values in optional.items() if name in table.columns}
    edges = {
        name: kind
        for name, kind in table.columns.items()
        if name not in ("id", "unit") and not name.startswith(("start_", "end_"))
    }
    kinds: dict[str, dict[str, Any]] = {
        "graph": {"unit": object},
        "node": {name: values.dtype for name, values in nodes.items()},
        "edge": edges | {"points": object},
    }
    yield '<?xml version="1.0" encoding="UTF-8"?>\n'
    yield '<graphml xmlns="http://graphml.graphdrawing.org/xmlns">\n'
    for owner, columns in kinds.items():
        for name, kind in columns.items():
            word = {"f": "double", "O": "string"}.get(np.dtype(kind).kind, "long")
            declared = f'attr.name="{name}" attr.type="{word}"'
            yield f'<key id="{owner}_{name}" for="{owner}" {declared}/>\n'
    yield f'<graph edgedefault="undirected">{_data("graph", {"unit": graph.selection.unit})}\n'
    for i in range(len(graph.points)):
        values = {name: column[i] for name, column in nodes.items()}
        yield f'<node id="{i + 1}">{_data("node", values)}</node>\n'
    for batch in table.batches(graph):
        for i, branch in enumerate(batch["id"].tolist()):
            curve = curves(branch - 1)[:, _XYZR]
            points = ";".join([point] * len(curve)) % tuple(curve.ravel().tolist())
            values = {name: batch[name][i] for name in edges} | {"points": points}
            ends = f'source="{batch["start_node"][i]}" target="{batch["end_node"][i]}"'
            yield f'<edge id="b{branch}" {ends}>{_data("edge", values)}</edge>\n'
    yield "</graph>\n</graphml>\n"


def _data(owner: str, values: dict[str, Any]) -> str:
    """Return the elements that hold ``values``, but for any that is NaN."""
    texts = {
        name: escape(_NOT_IN_XML.sub(" ", value)) if isinstance(value, str) else value
        for name, value in values.items()
        if value == value
    }
    return "".join(f'<data key="{owner}_{name}">{text}</data>' for name, text in texts.items())


def _swc(graph: Graph, curves: Curves, point: str) -> Iterator[str]:
    """Yield a tree for each piece. A branch that would close a loop ends in a copy of its node."""
    order, is_reversed, is_cut, roots = _trees(graph)
    ids = np.zeros(len(graph.points), np.int64)

    def numbered() -> Iterator[tuple[int, int, int, np.ndarray]]:
        """Yield each run of points with its branch (-1 for a root), first id and parent's id."""
        count, piece = 0, -1
        for branch in order.tolist():
            way = -1 if is_reversed[branch] else 1
            start, end = graph.ends[branch, ::way]
            if graph.pieces[start] != piece:
                piece = graph.pieces[start]
                ids[roots[piece]] = count = count + 1
                yield -1, count, -1, graph.points[roots[piece], None]
            points = curves(branch)[::way][1:]
            yield branch, count + 1, int(ids[start]), points
            count += len(points)
            if not is_cut[branch]:
                ids[end] = count

    yield "# Centrelines from sepdask. Columns: id, type, x, y, z, radius, parent.\n"
    yield f"# unit: {graph.selection.unit}\n# loops cut: {is_cut.sum()}\n"
    for branch, first, _, points in numbered() if is_cut.any() else ():
        if branch >= 0 and is_cut[branch]:
            node = ids[graph.ends[branch, int(not is_reversed[branch])]]
            place = (point % tuple(points[-1, _XYZR])).rpartition(" ")[0]
            last = first + len(points) - 1
            yield f"# loop cut at {place}: node {last} joins node {node} (branch {branch + 1})\n"
    for _, first, parent, points in numbered():
        own = np.arange(first, first + len(points))
        rows = np.column_stack([own, points[:, _XYZR], np.append(parent, own[:-1])])
        yield f"%d 0 {point} %d\n" * len(rows) % tuple(rows.ravel().tolist())


def _trees(graph: Graph) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    """Return the branches from the roots outward; which are reversed, and cut; and the roots.

    A loop is cut at a bridge, or else at its thinnest branch. A root is a piece's thickest end.
    """
    ends, count, (length, weighted, bridged) = graph.ends, len(graph.points), graph.measures.T
    radii = weighted / np.where(length > 0, length, 1)
    best = np.lexsort((-radii, bridged))
    is_cut = np.empty(len(ends), bool)
    is_cut[best] = ~spanning_edges(ends[best], count)
    thickness = np.zeros(count)
    np.maximum.at(thickness, ends, radii[:, None])
    ranked = np.lexsort((-thickness, graph.degrees > 1, graph.pieces))
    roots = ranked[np.diff(graph.pieces[ranked], prepend=-1) > 0]
    # One more node joins the roots, so that one search reaches all.
    links = np.concatenate([ends[~is_cut], np.column_stack([roots, np.full(len(roots), count)])])
    forest = coo_array((np.ones(len(links), bool), links.T), (count + 1,) * 2)
    ranks = np.argsort(breadth_first_order(forest, count, False, False))[ends]
    order = np.lexsort((ranks.max(axis=1), is_cut, graph.pieces[ends[:, 0]]))
    return order, ranks[:, 0] > ranks[:, 1], is_cut, roots
