"""Add up the graph, and the tiles' counts of voxels, into the totals that are reported."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np

from sepdask.io.export.tables import Batch
from sepdask.jobs.measure.regions import Structures
from sepdask.jobs.measure.selection import Selection
from sepdask.jobs.measure.tubes.graph import Graph

_SUMS = (
    "voxels",
    "tube_voxels",
    "length",
    "radius_times_length",
    "branch_points",
    "too_thick",
    "tangled_length",
    "lumen_voxels",
)
_COUNTS = ("branch_points", "too_thick")


@dataclass(frozen=True)
class TubeMeasures:
    """Totals for a region. ``volume`` is its own, and ``tube_volume`` its tubes'; in 2D, areas.

    ``mean_radius`` is weighted by length, and None where there is none. ``too_thick`` counts the
    voxels of centrelines that were left out, as their tubes are wider than the largest radius.
    ``tangled_length`` is that of the links between junctions within a tube's width, before those
    junctions were merged.
    """

    length: float
    mean_radius: float | None
    branch_points: int
    volume: float
    tube_volume: float
    volume_fraction: float
    too_thick: int
    tangled_length: float


@dataclass(frozen=True)
class Totals:
    """The sums for each frame and region."""

    sums: dict[int, dict[int, np.ndarray]]
    selection: Selection

    @classmethod
    def of(cls, graph: Graph) -> Totals:
        packs, segments, tangles = graph.packs, graph.segments, graph.tangles
        sums: dict[int, dict[int, np.ndarray]] = {}

        def add(frames: Any, regions: np.ndarray, **columns: Any) -> None:
            distinct, which = np.unique(regions, return_inverse=True)
            keys, which = np.unique(frames * len(distinct) + which, return_inverse=True)
            rows = np.zeros((len(keys), len(_SUMS)))
            for name, values in columns.items():
                rows[:, _SUMS.index(name)] = np.bincount(which, values, len(keys))
            for key, row in zip(keys.tolist(), rows, strict=True):
                frame, region = divmod(key, len(distinct))
                sums[frame][int(distinct[region])] += row

        for frame in range(graph.selection.source.n_frames):
            sums[frame] = defaultdict(lambda: np.zeros(len(_SUMS)))
            for found in packs.each(packs.of_frame(frame)):
                # The first release kept no segments, but a row of all the sums for each region.
                stored: Any = (
                    dict(zip(_SUMS, found["sums"].T, strict=True)) if "sums" in found else found
                )
                add(frame, found["regions"], **{n: stored[n] for n in _SUMS if n in stored})
        lengths, weighted, _ = segments.measures.T
        add(segments.frame, segments.region, length=lengths, radius_times_length=weighted)
        add(tangles.frame, tangles.region, tangled_length=tangles.measures[:, 0])
        forks = graph.node_segments[graph.degrees > 2]
        add(segments.frame[forks], segments.region[forks], branch_points=None)
        return cls(sums, graph.selection)

    def whole(self) -> TubeMeasures:
        return self._measures(self._by_region().values())

    @property
    def lumen_share(self) -> float:
        """The volume that the tubes enclose, divided by their own."""
        sums = _added(self._by_region().values())
        return sums["lumen_voxels"] / max(sums["tube_voxels"], 1)

    def by_region(self, structures: Structures) -> dict[int, TubeMeasures]:
        """Over all frames. A region that has others below it includes them."""
        return {
            r: self._measures([s]) for r, s in structures.with_parents(self._by_region()).items()
        }

    def batch(self, structures: Structures | None) -> Batch:
        """A row for each frame, whose region is "all"; with an atlas, then those of its regions."""
        rows: list[tuple[int, Any, Any]] = [(t, "all", s.values()) for t, s in self.sums.items()]
        if structures is not None:
            for frame, sums in self.sums.items():
                rows += [(frame, r, [row]) for r, row in structures.with_parents(sums).items()]
        unit = self.selection.unit
        records = [
            {"t": frame, "region": str(region), **asdict(self._measures(sums)), "unit": unit}
            for frame, region, sums in rows
        ]
        kinds = columns(self.selection, Structures()).items()
        batch = {name: np.array([record[name] for record in records], kind) for name, kind in kinds}
        return batch | (structures or Structures()).describe([region for _, region, _ in rows])

    def _by_region(self) -> Mapping[int, np.ndarray]:
        totals: dict[int, np.ndarray] = {}
        for sums in self.sums.values():
            totals |= {region: totals.get(region, 0) + row for region, row in sums.items()}
        return totals

    def _measures(self, rows: Iterable[np.ndarray]) -> TubeMeasures:
        sums = _added(rows)
        length, voxel = sums["length"], abs(float(self.selection.spacing.prod()))
        return TubeMeasures(
            length=length,
            tangled_length=sums["tangled_length"],
            mean_radius=sums["radius_times_length"] / length if length else None,
            volume=sums["voxels"] * voxel,
            tube_volume=sums["tube_voxels"] * voxel,
            volume_fraction=sums["tube_voxels"] / sums["voxels"],
            **{name: int(sums[name]) for name in _COUNTS},
        )


def _added(rows: Iterable[np.ndarray]) -> dict[str, float]:
    return dict(zip(_SUMS, np.sum(list(rows), axis=0).tolist(), strict=True))


def columns(selection: Selection, structures: Structures) -> dict[str, Any]:
    time = {"t": np.int64} if "t" in selection.source.axes else {}
    measures = {n: np.int64 if n in _COUNTS else np.float64 for n in TubeMeasures.__annotations__}
    return {**time, "region": object, **structures.columns, **measures, "unit": object}


def described(total: TubeMeasures, counts: dict[str, int] | None, unit: str) -> dict[str, str]:
    """Return the main figures as text."""
    unit = {"micrometer": "µm", "voxel": "voxels"}.get(unit, "units of the voxel size")
    return {
        "length": f"{total.length:,.1f} {unit}",
        "mean radius": "none" if total.mean_radius is None else f"{total.mean_radius:.3g} {unit}",
        "branch points": f"{total.branch_points:,}",
        **{name: f"{count:,}" for name, count in (counts or {}).items() if name != "nodes"},
        "volume fraction": f"{100 * total.volume_fraction:.3g}%",
    }
