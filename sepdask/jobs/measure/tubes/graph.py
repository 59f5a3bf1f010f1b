"""Join the tiles' segments into one graph, without their points."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components
from scipy.spatial import KDTree

from sepdask.engine.packs import Packs
from sepdask.io.image.opening import as_image
from sepdask.io.output.folder import OutputFolder
from sepdask.jobs.measure.selection import Selection
from sepdask.jobs.measure.tubes.tracing import STAGE
from sepdask.kernels.morphology.chains import find_chains, merge_close

_SAME_POINT = 1e-3  # of a voxel: tiles round a point that they share in different ways
_FURTHEST_MEND = 8  # voxels


@dataclass(frozen=True)
class Segments:
    """Pieces of curve between ``vertices`` (n, 4): physical z, y and x, and the radius.

    Each has its two vertices in ``edges``, and the points between which it is measured in ``ends``.
    ``measures`` are those of a pack. ``spans`` say where its points lie among those of all packs.
    """

    vertices: np.ndarray
    edges: np.ndarray
    ends: np.ndarray
    measures: np.ndarray
    spans: np.ndarray
    frame: np.ndarray
    region: np.ndarray
    object: np.ndarray

    @property
    def degrees(self) -> np.ndarray:
        return np.bincount(self.edges.ravel(), minlength=len(self.vertices))

    def __getitem__(self, wanted: np.ndarray) -> Segments:
        rows = {name: values[wanted] for name, values in vars(self).items() if name != "vertices"}
        return replace(self, **rows)

    def chains(self) -> Chains:
        return Chains(self.edges, *find_chains(self.edges, np.zeros(len(self.vertices), bool)))

    def merged(self, pairs: np.ndarray, reaches: np.ndarray) -> Segments:
        """Merge each pair of vertices in turn, unless their groups are beyond its reach."""
        groups, centres = merge_close(pairs, reaches, self.vertices)
        return replace(self, vertices=centres, edges=groups[self.edges])

    def reaching_vertices(self) -> Segments:
        """Extend each segment straight to its vertices, which move when they are merged."""
        vertices, measures = self.vertices[self.edges], self.measures.copy()
        lengths = np.linalg.norm((vertices - self.ends)[..., :3], axis=2)
        measures[:, 0] += lengths.sum(axis=1)
        measures[:, 1] += (lengths * (vertices[..., 3] + self.ends[..., 3]) / 2).sum(axis=1)
        return replace(self, ends=vertices, measures=measures)


@dataclass(frozen=True)
class Chains:
    """Runs of ``edges`` from one end or junction to the next, as `find_chains` gives them."""

    edges: np.ndarray
    steps: np.ndarray
    bounds: np.ndarray

    @property
    def ends(self) -> np.ndarray:
        first, last = self.steps[self.bounds[:-1]], self.steps[self.bounds[1:] - 1]
        return self.edges.ravel()[np.column_stack([first, last ^ 1])]

    @cached_property
    def of_edges(self) -> np.ndarray:
        """Each edge's chain."""
        chains = np.empty(len(self.edges), np.int64)
        chains[self.steps >> 1] = np.repeat(np.arange(len(self.bounds) - 1), np.diff(self.bounds))
        return chains

    def sums(self, values: np.ndarray) -> np.ndarray:
        return np.add.reduceat(values[self.steps >> 1], self.bounds[:-1])

    def commonest(self, values: np.ndarray, weights: np.ndarray) -> np.ndarray:
        """The value that has the most weight among each chain's edges."""
        distinct, which = np.unique(values, return_inverse=True)
        pairs, which = np.unique(self.of_edges * len(distinct) + which, return_inverse=True)
        chains, found = np.divmod(pairs, max(len(distinct), 1))
        order = np.lexsort((-np.bincount(which, weights), chains))
        return distinct[found[order][np.diff(chains, prepend=-1) > 0]]


@dataclass(frozen=True)
class Graph:
    """The tubes of all frames. Nodes are their ends and junctions, and one point of each ring.

    A branch is a chain of ``segments``. ``tangles`` are the segments that joined junctions within
    a tube's width; most of them were merged into nodes.
    """

    packs: Packs
    selection: Selection
    segments: Segments
    tangles: Segments

    @classmethod
    def of(cls, packs: Packs, selection: Selection) -> Graph:
        sizes = np.abs(selection.spacing)
        segments, depths, is_seam = _read_segments(packs, selection)
        segments = _mended(segments, is_seam, _FURTHEST_MEND * sizes.min())
        chains = segments.chains()
        ends, lengths = chains.ends, chains.sums(segments.measures[:, 0])
        widths = 2 * depths[ends].max(axis=1) + sizes.max()
        is_tangled = (segments.degrees[ends] > 2).all(axis=1) & (lengths <= widths)
        tangled = np.flatnonzero(is_tangled)[np.argsort(lengths[is_tangled], kind="stable")]
        merged = segments.merged(ends[tangled], widths[tangled])
        ends = replace(chains, edges=merged.edges).ends
        is_within_node = is_tangled & (ends[:, 0] == ends[:, 1])
        kept = merged[~is_within_node[chains.of_edges]].reaching_vertices()
        return cls(packs, selection, kept, segments[is_tangled[chains.of_edges]])

    @classmethod
    def of_output(cls, folder: OutputFolder) -> Graph:
        """Return the graph of a finished output, which lies where its segmentation does."""
        return cls.of(Packs.of(folder, STAGE), Selection(as_image(folder.location), None, 0, {}))

    @cached_property
    def branches(self) -> Chains:
        return self.segments.chains()

    @cached_property
    def _node_vertices(self) -> np.ndarray:
        return np.unique(self.branches.ends)

    @cached_property
    def ends(self) -> np.ndarray:
        """Each branch's two nodes."""
        return np.searchsorted(self._node_vertices, self.branches.ends)

    @cached_property
    def points(self) -> np.ndarray:
        """Each node's z, y, x and radius."""
        return self.segments.vertices[self._node_vertices]

    @cached_property
    def degrees(self) -> np.ndarray:
        return np.bincount(self.ends.ravel(), minlength=len(self.points))

    @cached_property
    def node_segments(self) -> np.ndarray:
        """A segment at each node, whose frame and region are the node's."""
        vertices, firsts = np.unique(self.segments.edges.ravel(), return_index=True)
        return firsts[np.searchsorted(vertices, self._node_vertices)] // 2

    @cached_property
    def pieces(self) -> np.ndarray:
        """Each node's connected component, from 0 in the order of their first nodes."""
        links = coo_array((np.ones(len(self.ends), bool), self.ends.T), (len(self.points),) * 2)
        return connected_components(links, directed=False)[1]

    @cached_property
    def measures(self) -> np.ndarray:
        """Each branch's length, radius times length, and bridged length."""
        return self.branches.sums(self.segments.measures)

    def counts(self) -> dict[str, int]:
        nodes, branches, pieces = len(self.points), len(self.ends), len(np.unique(self.pieces))
        loops = branches - nodes + pieces
        return {"nodes": nodes, "branches": branches, "pieces": pieces, "loops": loops}

    @contextmanager
    def curves(self, scratch: Path) -> Iterator[Callable[[int], np.ndarray]]:
        """Yield a function from a branch to its points (n, 4), which wait in a file meanwhile."""
        segments, chains = self.segments, self.branches
        least = (_SAME_POINT * np.abs(self.selection.spacing).min()) ** 2

        def curve(branch: int) -> np.ndarray:
            parts = []
            for step in chains.steps[chains.bounds[branch] : chains.bounds[branch + 1]].tolist():
                start, count = segments.spans[step >> 1].tolist()
                file.seek(32 * start)
                points = np.frombuffer(file.read(32 * count)).reshape(count, 4)
                parts += [
                    segments.ends[step >> 1, step & 1, None],
                    points[:: -1 if step & 1 else 1],
                ]
            points = np.concatenate([*parts, last := self.points[self.ends[branch, 1:]]])
            moves = points[1:, :3] - points[:-1, :3]
            inner = points[1:][np.einsum("ij,ij->i", moves, moves) > least][:-1]
            return np.concatenate([points[:1], inner, last])

        with (scratch / "points").open("w+b") as file:
            for number, found in enumerate(_each_pack(self.packs)):
                if "points" in found:
                    file.write(_physical(found["points"], number, self.packs, self.selection).data)
            yield curve


def _read_segments(packs: Packs, selection: Selection) -> tuple[Segments, np.ndarray, np.ndarray]:
    """Return all the segments; and each vertex's depth, and whether it lies between two tiles."""
    empty: dict[str, np.ndarray] = {
        "keys": np.empty((0, 2), np.int64),
        "ends": np.empty((0, 2, 4)),
        "depths": np.empty((0, 2), np.float32),
        "is_seam": np.empty((0, 2), bool),
        "measures": np.empty((0, 3)),
        **{name: np.empty(0, np.uint8) for name in ("region", "object", "count", "frame")},
    }
    parts = {name: [values] for name, values in empty.items()}
    keys_in_frame = 8 * math.prod(selection.source.spatial_shape)
    for number, found in enumerate(_each_pack(packs)):
        if "keys" in found:
            frame = packs.record.shards.locate(number)[0]
            placed = {
                "keys": found["keys"] + frame * keys_in_frame,
                "ends": _physical(found["ends"], number, packs, selection),
                "frame": np.full(len(found["count"]), frame),
            }
            for name, values in parts.items():
                values.append(placed[name] if name in placed else found[name])
    rows = {name: np.concatenate(parts.pop(name)) for name in empty}
    _, firsts, edges = np.unique(rows.pop("keys").ravel(), return_index=True, return_inverse=True)
    counts = rows.pop("count").astype(np.int64)
    spans = np.column_stack([counts.cumsum() - counts, counts])
    depths, is_seam = (rows.pop(name).ravel()[firsts] for name in ("depths", "is_seam"))
    vertices = rows["ends"].reshape(-1, 4)[firsts]
    return Segments(vertices, edges.reshape(-1, 2), spans=spans, **rows), depths, is_seam


def _mended(segments: Segments, is_seam: np.ndarray, reach: float) -> Segments:
    """Join the loose ends that are left if two tiles put a curve in slightly different places."""
    rows, sides = np.nonzero((is_seam & (segments.degrees == 1))[segments.edges])
    loose = segments.edges[rows, sides]
    places = np.column_stack([segments.vertices[loose, :3], segments.frame[rows] * 2 * reach])
    pairs = KDTree(places).query_pairs(reach, output_type="ndarray")
    distances = np.linalg.norm(places[pairs[:, 0]] - places[pairs[:, 1]], axis=1)
    taken: set[int] = set()
    matched = []
    for pair in loose[pairs[np.lexsort((*pairs.T, distances))]].tolist():
        if taken.isdisjoint(pair):
            taken.update(pair)
            matched.append(pair)
    return segments.merged(np.array(matched, int).reshape(-1, 2), np.full(len(matched), np.inf))


def _each_pack(packs: Packs) -> Iterator:
    return packs.each(range(len(packs.record.shards)))


def _physical(points: np.ndarray, number: int, packs: Packs, selection: Selection) -> np.ndarray:
    """Convert a tile's points, which count voxels from its corner. In 2D, z is 0."""
    corner, ndim = packs.record.shards.locate(number)[1].start, len(selection.spacing)
    placed = points.astype(float)
    placed[..., 3 - ndim : 3] += corner
    placed[..., 3 - ndim : 3] *= selection.spacing
    placed[..., 3 - ndim : 3] += selection.origin
    return placed
