"""Add up the measures of each object's pieces, from a finished output, in flat memory."""

from __future__ import annotations

import tempfile
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from sepdask.engine.packs import Packs
from sepdask.engine.worker import own_attributes
from sepdask.io.output.folder import OutputFolder
from sepdask.jobs.measure.objects.sizes import size_histogram

_ROWS_AT_ONCE = 2**16
_SAMPLING = 256
_COMBINED: Mapping[str, np.ufunc] = {
    "id": np.maximum,
    "class": np.maximum,
    "weight": np.add,
    "start": np.minimum,
    "stop": np.maximum,
    "moments": np.add,
    "products": np.add,
    "chords": np.add,
    "light": np.add,
    "squares": np.add,
    "brightest": np.maximum,
}


@dataclass(frozen=True)
class Totals:
    """``pieces`` hold the measures. ``merged`` is None if the objects kept their own ids.

    In an output of sepdask 0.1, which ``is_basic``, they have no ids, shapes, maxima or squares.
    """

    pieces: Packs
    merged: Packs | None
    is_basic: bool

    @classmethod
    def of(cls, folder: OutputFolder) -> Totals:
        pieces = Packs.of(folder, "objects")
        is_basic = len(pieces.record.arrays) == 1
        has_own_ids = "keep_ids" in own_attributes(folder.location)["job"]
        merged = None if has_own_ids else Packs.of(folder, "objects_merge")
        return cls(Packs.of(folder, "objects_pieces") if is_basic else pieces, merged, is_basic)

    @property
    def frames(self) -> range:
        return range(self.pieces.record.shards.n_frames)

    def count_and_sizes(self) -> tuple[int, np.ndarray | None]:
        """The number of objects in all frames, and their `size_histogram` if that is stored."""
        if self.merged is None:
            sizes = self.sizes()
            return int(sizes[0].sum()), sizes
        firsts = (self.merged.of_frame(frame)[0] for frame in self.frames)
        count, sizes = 0, size_histogram(np.empty(0))
        for found in self.merged.each(firsts):
            count, sizes = count + int(found["count"][0]), sizes + found.get("sizes", 0)
        return count, None if self.is_basic else sizes

    def sizes(self) -> np.ndarray:
        """The `size_histogram` of all frames, from the measures."""
        sizes = size_histogram(np.empty(0))
        for frame in self.frames:
            for rows in self.batches(frame, fields=["weight"]):
                sizes += size_histogram(rows["weight"])
        return sizes

    def batches(
        self, frame: int, scratch: Path | None = None, fields: Sequence[str] = tuple(_COMBINED)
    ) -> Iterator[dict[str, np.ndarray]]:
        """Yield a frame's objects in the order of their ids, after sorting them into files."""
        edges = self._edges(frame)
        with tempfile.TemporaryDirectory(prefix=".sepdask-", dir=scratch) as folder:
            for rows in self._rows(frame, fields):
                bins = np.searchsorted(edges, rows["id"].astype(np.uint64), side="right")
                batches, starts = np.unique(bins, return_index=True)
                for batch, some in zip(batches, np.split(rows, starts)[1:], strict=True):
                    with Path(folder, str(batch)).open("ab") as file:
                        file.write(some.tobytes())
            for path in sorted(Path(folder).iterdir(), key=lambda path: int(path.name)):
                some = np.fromfile(path, rows.dtype)
                order, names = some["id"].argsort(kind="stable"), some.dtype.names or ()
                bounds = np.unique(some["id"][order], return_index=True)[1]
                yield {n: _COMBINED[n].reduceat(some[n][order], bounds) for n in names}

    def _edges(self, frame: int) -> np.ndarray:
        """Ids between which there are about _ROWS_AT_ONCE objects."""
        numbers = self.pieces.of_frame(frame)
        if self.merged is not None:
            return np.arange(0, self.merged[numbers[0]]["count"][0], _ROWS_AT_ONCE, dtype=np.uint64)
        sample = [np.sort(found["id"])[::_SAMPLING].copy() for found in self.pieces.each(numbers)]
        step = max(_ROWS_AT_ONCE // _SAMPLING, 1)
        return np.sort(np.concatenate(sample))[::step].astype(np.uint64)

    def _rows(self, frame: int, fields: Sequence[str]) -> Iterator[np.ndarray]:
        """Yield each shard's pieces that were kept, as records in the order of their ids."""
        numbers = self.pieces.of_frame(frame)
        for number, found in zip(numbers, self.pieces.each(numbers), strict=True):
            ids = self.merged[number]["ids"] if self.merged and self.is_basic else found["id"]
            columns = {"id": ids} | {name: found[name] for name in fields if name in found}
            order = ids.argsort(kind="stable")[np.count_nonzero(ids == 0) :]
            rows = np.empty(len(order), [(n, a.dtype, a.shape[1:]) for n, a in columns.items()])
            for name, values in columns.items():
                rows[name] = values[order]
            yield rows
