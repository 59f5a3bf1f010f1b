"""The table of objects: its columns, and how each follows from an object's sums."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from sepdask.io.export.tables import Batch
from sepdask.io.image.image import Image
from sepdask.jobs.measure.objects.counts import RegionCounts
from sepdask.jobs.measure.selection import Selection
from sepdask.kernels.morphology.shapes import PRODUCTS, chord_weights

_STATISTICS = ("mean", "sum", "max", "std")


@dataclass(frozen=True)
class ObjectTable:
    """An output of sepdask 0.1 ``is_basic``: of shapes it has none, and of intensities the mean."""

    selection: Selection
    intensity: Image | None
    regions: RegionCounts | None
    is_basic: bool
    has_own_ids: bool

    @property
    def columns(self) -> dict[str, Any]:
        axes = self.selection.source.spatial_axes
        columns: dict[str, Any] = {"t": np.int64} if "t" in self.selection.source.axes else {}
        columns |= {"id": self._class_type if self.has_own_ids else np.int64}
        columns |= {"class": self._class_type}
        if self.selection.names:
            columns["class_name"] = object
        columns |= {"voxels": np.int64, "volume": np.float64}
        columns |= {f"{end}_{axis}": np.int64 for end in ("start", "stop") for axis in axes}
        columns |= {f"centroid_{axis}": np.float64 for axis in axes}
        columns |= {f"mean_intensity{end}": np.float64 for end in self._numbers} | {"unit": object}
        if not self.is_basic:
            names = [*self._axis_names, self._surface_name, "sphericity"]
            names += [f"{kind}_intensity{end}" for end in self._names for kind in _STATISTICS]
            columns |= dict.fromkeys(names, np.float64)
        return columns | (self.regions.object_columns if self.regions else {})

    def batch(self, rows: Batch, frame: int) -> Batch:
        """Return the columns for some of `Totals.batches`."""
        selection, voxels = self.selection, rows["weight"]
        axes, count = selection.source.spatial_axes, len(voxels)
        classes = rows["class"].astype(self._class_type)  # packs hold the bits of a uint64 as int64
        if selection.only is not None:
            classes = np.full(count, selection.only, self._class_type)
        batch = {"t": np.full(count, frame), "id": rows["id"], "class": classes}
        if selection.names:
            batch["class_name"] = np.array([selection.names.get(c, "") for c in classes], object)
        batch |= {"voxels": voxels, "volume": voxels * abs(selection.spacing.prod())}
        places = rows["moments"][:, -len(axes) :] / voxels[:, None]
        by_axis = {"start": rows["start"], "stop": rows["stop"]}
        by_axis["centroid"] = selection.origin + places * selection.spacing
        for name, values in by_axis.items():
            batch |= {f"{name}_{axis}": values[:, i - len(axes)] for i, axis in enumerate(axes)}
        for c, end in enumerate(self._numbers):
            batch[f"mean_intensity{end}"] = rows["light"][:, c] / voxels
        if not self.is_basic:
            batch |= self._shapes(rows, batch["volume"]) | self._intensities(rows)
        if self.regions:
            batch |= self.regions.add(rows, frame)
        return batch | {"unit": np.full(count, selection.unit, object)}

    def _shapes(self, rows: Batch, volume: np.ndarray) -> dict[str, np.ndarray]:
        """The axes are those of the ellipsoid with the same second moments."""
        spacing, voxels = np.abs(self.selection.spacing), rows["weight"]
        ndim, (near, rest) = len(spacing), np.divmod(rows["moments"], voxels[:, None])
        spread = np.empty((len(voxels), 3, 3))
        for k, (a, b) in enumerate(PRODUCTS):
            # About a voxel near the centroid the sum is small, so any wrapping cancels.
            moments = near[:, a] * rows["moments"][:, b] + near[:, b] * rest[:, a]
            mean = (rows["products"][:, k] - moments) / voxels
            spread[:, a, b] = spread[:, b, a] = mean - rest[:, a] / voxels * rest[:, b] / voxels
        variances = np.linalg.eigvalsh(spread[:, -ndim:, -ndim:] * np.outer(spacing, spacing))
        lengths = 2 * np.sqrt((ndim + 2) * np.maximum(variances[:, ::-1], 0))
        lengths[voxels * ((rows["stop"] - rows["start"]).max(axis=1) / 2) ** 2 >= 2**63] = np.nan
        surface = rows["chords"] * self._chord_unit
        least = np.cbrt(36 * np.pi * volume**2) if ndim == 3 else np.sqrt(4 * np.pi * volume)
        found = dict(zip(self._axis_names, lengths.T, strict=True))
        return found | {self._surface_name: surface, "sphericity": np.minimum(least / surface, 1)}

    def _intensities(self, rows: Batch) -> dict[str, np.ndarray]:
        found: dict[str, np.ndarray] = {}
        for c, end in enumerate(self._names):
            total, squares, top = (rows[name][:, c] for name in ("light", "squares", "brightest"))
            mean = total / rows["weight"]
            with np.errstate(invalid="ignore"):  # infinite values
                deviation = np.sqrt(np.maximum(squares / rows["weight"] - mean**2, 0))
            values = mean, total, np.where(np.isnan(total), np.nan, top), deviation
            found |= {f"{k}_intensity{end}": v for k, v in zip(_STATISTICS, values, strict=True)}
        return found

    @cached_property
    def _chord_unit(self) -> float:
        return chord_weights(self.selection.spacing)[1]

    @property
    def _class_type(self) -> type[np.integer]:
        return np.uint64 if self.selection.source.dtype == np.uint64 else np.int64

    @property
    def _axis_names(self) -> list[str]:
        step = 4 - len(self.selection.spacing)
        return [f"axis_{name}_length" for name in ("major", "middle", "minor")[::step]]

    @property
    def _surface_name(self) -> str:
        return "surface_area" if len(self.selection.spacing) == 3 else "perimeter"

    @property
    def _numbers(self) -> list[str]:
        """How each channel's columns end, if it has no name."""
        count = 0 if self.intensity is None else self.intensity.n_channels
        return [""] if count == 1 else [f"_{c}" for c in range(count)]

    @property
    def _names(self) -> list[str]:
        names = [name.strip() for name in (self.intensity and self.intensity.channel_names) or ()]
        is_clear = len({name for name in names if name and not name.isdecimal()}) == len(names)
        return [f"_{name}" for name in names] if names and is_clear else self._numbers
