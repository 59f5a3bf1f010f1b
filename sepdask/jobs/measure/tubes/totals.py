"""Add up the shards' sums into the totals that are reported for tubes."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import asdict, dataclass
from typing import Any, Literal

import numpy as np

from sepdask.engine.packs import Packs
from sepdask.io.export.tables import Batch
from sepdask.jobs.measure.selection import Selection
from sepdask.jobs.measure.tubes.tracing import SUMS

_COUNTS = ("branch_points", "too_thick")


@dataclass(frozen=True)
class TubeMeasures:
    """Totals for a region. ``volume`` is its own, and ``tube_volume`` its tubes'; in 2D, areas.

    ``mean_radius`` is weighted by length, and None where there is none. ``too_thick`` counts the
    voxels of centrelines that were left out, as their tubes are wider than the largest radius.
    ``tangled_length`` is the part of the length that joins junctions within a tube's width.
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
    """The sums for each frame and region, each in the order of SUMS."""

    sums: dict[tuple[int, int], np.ndarray]
    selection: Selection

    @classmethod
    def of(cls, packs: Packs, selection: Selection) -> Totals:
        sums: dict[tuple[int, int], np.ndarray] = defaultdict(lambda: np.zeros(len(SUMS)))
        for frame in range(selection.source.n_frames):
            for found in packs.each(packs.of_frame(frame)):
                for region, row in zip(found["regions"].tolist(), found["sums"], strict=True):
                    sums[frame, region] += row
        return cls(dict(sorted(sums.items())), selection)

    def whole(self) -> TubeMeasures:
        return self._measures(self.sums.values())

    @property
    def lumen_share(self) -> float:
        """The volume that the tubes enclose, divided by their own."""
        sums = _added(self.sums.values())
        return sums["lumen_voxels"] / max(sums["tube_voxels"], 1)

    def by(self, which: Literal["frame", "region"]) -> dict[int, TubeMeasures]:
        groups = defaultdict(list)
        for (frame, region), row in self.sums.items():
            groups[frame if which == "frame" else region].append(row)
        return {key: self._measures(groups[key]) for key in sorted(groups)}

    def batch(self, *, with_regions: bool) -> Batch:
        """A row for each frame, whose region is "all"; then one for each frame and region."""
        rows = [(frame, "all", measures) for frame, measures in self.by("frame").items()]
        if with_regions:
            rows += [(t, str(r), self._measures([row])) for (t, r), row in self.sums.items()]
        unit = self.selection.unit
        records = [{"t": t, "region": r, **asdict(m), "unit": unit} for t, r, m in rows]
        kinds = columns(self.selection).items()
        return {name: np.array([record[name] for record in records], kind) for name, kind in kinds}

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
    return dict(zip(SUMS, np.sum(list(rows), axis=0).tolist(), strict=True))


def columns(selection: Selection) -> dict[str, Any]:
    time = {"t": np.int64} if "t" in selection.source.axes else {}
    measures = {n: np.int64 if n in _COUNTS else np.float64 for n in TubeMeasures.__annotations__}
    return {**time, "region": object, **measures, "unit": object}
