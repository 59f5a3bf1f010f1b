"""The table of a graph's branches. Ids of branches, nodes and pieces count from 1."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from sepdask.io.export.tables import Batch
from sepdask.io.image.image import Image
from sepdask.jobs.measure.regions import Structures
from sepdask.jobs.measure.selection import Selection
from sepdask.jobs.measure.tubes.graph import Graph
from sepdask.jobs.measure.tubes.tracing import has_object_ids

_ROWS_AT_ONCE = 2**14
_ENDS = ("start", "end")


@dataclass(frozen=True)
class BranchTable:
    selection: Selection
    atlas: Image | None
    structures: Structures

    @property
    def columns(self) -> dict[str, Any]:
        source = self.selection.source
        columns: dict[str, Any] = {"t": np.int64} if "t" in source.axes else {}
        columns |= dict.fromkeys(("id", "object", "piece"), np.int64)
        if self.atlas is not None:
            columns["region"] = np.uint64 if self.atlas.dtype == np.uint64 else np.int64
        columns |= self.structures.columns
        columns |= dict.fromkeys(
            ("length", "mean_radius", "tortuosity", "bridged_length"), np.float64
        )
        for end in _ENDS:
            columns |= {f"{end}_node": np.int64, f"{end}_degree": np.int64}
            columns |= {f"{end}_{axis}": np.float64 for axis in source.spatial_axes}
        return columns | {"unit": object}

    def batches(self, graph: Graph) -> Iterator[Batch]:
        """Yield the rows. A branch's region and object are those that hold most of its length."""
        segments, chains = graph.segments, graph.branches
        lengths, pieces = segments.measures[:, 0], graph.pieces[graph.ends[:, 0]] + 1
        regions, objects = chains.commonest(segments.region, lengths), pieces
        if has_object_ids(self.selection):
            objects = chains.commonest(segments.object, lengths * (segments.object > 0))
        for start in range(0, len(pieces), _ROWS_AT_ONCE):
            rows = np.arange(start, min(start + _ROWS_AT_ONCE, len(pieces)))
            ends, (length, weighted, bridged) = graph.ends[rows], graph.measures[rows].T
            chords = np.linalg.norm(np.diff(graph.points[ends, :3], axis=1)[:, 0], axis=1)
            batch = {
                "t": segments.frame[graph.node_segments[ends[:, 0]]],
                "id": rows + 1,
                "object": objects[rows],
                "piece": pieces[rows],
                "region": regions[rows],
                "length": length,
                "mean_radius": _ratio(weighted, length),
                "tortuosity": np.maximum(_ratio(length, chords), 1),
                "bridged_length": bridged,
                "unit": np.full(len(rows), self.selection.unit, object),
            } | self.structures.describe(regions[rows])
            for end, nodes in zip(_ENDS, ends.T, strict=True):
                batch |= {f"{end}_node": nodes + 1, f"{end}_degree": graph.degrees[nodes]}
                batch |= {f"{end}_{axis}": graph.points[nodes, i] for i, axis in enumerate("zyx")}
            yield {name: batch[name].astype(kind) for name, kind in self.columns.items()}


def _ratio(above: np.ndarray, below: np.ndarray) -> np.ndarray:
    return np.divide(above, below, out=np.full(len(above), np.nan), where=below > 0)
