"""Build the table of objects, in the order of their ids, from a finished output."""

from __future__ import annotations

import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from sepdask.engine.packs import Packs
from sepdask.io.export.tables import Batch
from sepdask.io.image.image import Image
from sepdask.jobs.measure.objects.merging import SUMS
from sepdask.jobs.measure.selection import Selection

_ROWS_AT_ONCE = 2**16


@dataclass(frozen=True)
class ObjectTable:
    selection: Selection
    intensity: Image | None

    @property
    def columns(self) -> dict[str, Any]:
        axes = self.selection.source.spatial_axes
        columns: dict[str, Any] = {"t": np.int64} if "t" in self.selection.source.axes else {}
        columns |= {"id": np.int64, "class": self._class_type}
        if self.selection.names:
            columns["class_name"] = object
        columns |= {"voxels": np.int64, "volume": np.float64}
        columns |= {f"{end}_{axis}": np.int64 for end in ("start", "stop") for axis in axes}
        columns |= {f"centroid_{axis}": np.float64 for axis in axes}
        return columns | dict.fromkeys(self._means, np.float64) | {"unit": object}

    def batches(self, pieces: Packs, merged: Packs, scratch: Path) -> Iterator[Batch]:
        """Yield the rows in the order of their ids, after sorting them into temporary files."""
        for frame in range(self.selection.source.n_frames):
            numbers = pieces.of_frame(frame)
            with tempfile.TemporaryDirectory(prefix=".sepdask-", dir=scratch) as folder:
                count = 0
                for own, joined in zip(pieces.each(numbers), merged.each(numbers), strict=True):
                    rows, count = _rows(own, joined), int(joined["count"][0])
                    batches, starts = np.unique(
                        (rows["id"] - 1) // _ROWS_AT_ONCE, return_index=True
                    )
                    for batch, some in zip(batches, np.split(rows, starts)[1:], strict=True):
                        with Path(folder, str(batch)).open("ab") as file:
                            file.write(some.tobytes())
                for batch in range(-(-count // _ROWS_AT_ONCE)):
                    some = np.fromfile(Path(folder, str(batch)), rows.dtype)
                    yield self._batch(some[some["id"].argsort()], frame)

    @property
    def _class_type(self) -> type[np.integer]:
        return np.uint64 if self.selection.source.dtype == np.uint64 else np.int64

    @property
    def _means(self) -> list[str]:
        count = 0 if self.intensity is None else self.intensity.n_channels
        return ["mean_intensity"] if count == 1 else [f"mean_intensity_{c}" for c in range(count)]

    def _batch(self, rows: np.ndarray, frame: int) -> Batch:
        selection, voxels = self.selection, rows["weight"]
        axes = selection.source.spatial_axes
        classes = rows["class"].astype(self._class_type)  # packs hold the bits of a uint64 as int64
        if selection.only is not None:
            classes = np.full(len(rows), selection.only, self._class_type)
        batch = {"t": np.full(len(rows), frame), "id": rows["id"], "class": classes}
        if selection.names:
            batch["class_name"] = np.array([selection.names.get(c, "") for c in classes], object)
        batch |= {"voxels": voxels, "volume": voxels * abs(selection.spacing.prod())}
        places = rows["moments"][:, -len(axes) :] / voxels[:, None]
        by_axis = {"start": rows["start"], "stop": rows["stop"]}
        by_axis["centroid"] = selection.origin + places * selection.spacing
        for name, values in by_axis.items():
            batch |= {f"{name}_{axis}": values[:, i - len(axes)] for i, axis in enumerate(axes)}
        batch |= {name: rows["light"][:, c] / voxels for c, name in enumerate(self._means)}
        return batch | {"unit": np.full(len(rows), selection.unit, object)}


def _rows(own: Any, joined: Any) -> np.ndarray:
    """The objects that begin in a shard, in the order of their ids."""
    is_inner = joined["ids"] > 0
    is_inner[joined["linked"]] = False
    fields = {"id": np.concatenate([joined["ids"][is_inner], joined["id"]])}
    fields |= {n: np.concatenate([own[n][is_inner], joined[n]]) for n in SUMS if n in own}
    rows = np.empty(len(fields["id"]), [(n, a.dtype, a.shape[1:]) for n, a in fields.items()])
    order = fields["id"].argsort(kind="stable")
    for name, values in fields.items():
        rows[name] = values[order]
    return rows
