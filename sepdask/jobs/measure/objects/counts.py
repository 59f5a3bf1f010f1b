"""Each object's region in an atlas, and the table of counts and densities by region."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterator
from functools import lru_cache, reduce
from typing import Any

import numpy as np

from sepdask.geometry import Grid, Region
from sepdask.io.export.tables import Batch
from sepdask.io.image.coarse_masks import stored_indices, unstretched
from sepdask.io.image.image import Image
from sepdask.io.image.lazy import grouped_chunks
from sepdask.jobs.measure.regions import NOT_AN_ANNOTATION, Structures
from sepdask.jobs.measure.selection import Selection, whole_values

_TILE_VOXELS, _TILES_HELD = 2**20, 32


class RegionCounts:
    """Counts the objects that it is given, in ``box`` of ``atlas``, which is read as stored."""

    def __init__(
        self, selection: Selection, atlas: Image, box: Region, structures: Structures
    ) -> None:
        self._selection, self._structures = selection, structures
        self._atlas, self._indices = unstretched(atlas), stored_indices(atlas, box)
        self._tiles = Grid(self._atlas.spatial_shape, grouped_chunks([self._atlas], _TILE_VOXELS))
        self._tile = lru_cache(_TILES_HELD)(self._read)
        self._type = np.uint64 if self._atlas.dtype == np.uint64 else np.int64
        self._counts: dict[int, Counter[int]] = defaultdict(Counter)

    @property
    def object_columns(self) -> dict[str, Any]:
        return {"region": self._type} | self._structures.columns

    @property
    def columns(self) -> dict[str, Any]:
        """With a structure list, the totals are those of a region and all below it."""
        columns: dict[str, Any] = {"t": np.int64} if "t" in self._selection.source.axes else {}
        columns |= self.object_columns
        for start in ("", "total_") if self._structures.by_id else ("",):
            columns[f"{start}count"] = np.int64
            columns |= {start + name: np.float64 for name in ("volume", *self._densities)}
        return columns | {"unit": object}

    @property
    def by_region(self) -> dict[int, int]:
        """The objects so far in each region that has any, over all frames."""
        return dict(sorted(sum(self._counts.values(), Counter()).items()))

    def clear(self) -> None:
        self._counts.clear()

    def add(self, rows: Batch, frame: int) -> dict[str, np.ndarray]:
        """Count some of `Totals.batches`, and return their `object_columns`."""
        voxels, ndim = rows["weight"][:, None], len(self._indices)
        centres = (2 * rows["moments"][:, -ndim:] + voxels) // (2 * voxels)
        places = np.transpose([own[at] for own, at in zip(self._indices, centres.T, strict=True)])
        cells, places = np.divmod(places, self._tiles.cell)
        numbers = np.ravel_multi_index(tuple(cells.T), self._tiles.counts)
        order, regions = numbers.argsort(), np.empty(len(voxels), self._type)
        for some in np.split(order, np.flatnonzero(np.diff(numbers[order])) + 1):
            tile = self._tile(int(numbers[some[0]]), frame % self._atlas.n_frames)
            regions[some] = tile[*places[some].T]
        found, inverse, counts = np.unique(regions, return_inverse=True, return_counts=True)
        self._counts[frame].update(dict(zip(found.tolist(), counts.tolist(), strict=True)))
        described = self._structures.describe(found.tolist())
        return {"region": regions} | {name: texts[inverse] for name, texts in described.items()}

    def batches(self) -> Iterator[Batch]:
        """Yield the table of counts, with a row for each region of the atlas and each parent."""
        selection, voxels_in = self._selection, lru_cache(1)(self._voxels)
        for frame in range(selection.source.n_frames):
            counts, voxels = self._counts[frame], voxels_in(frame % self._atlas.n_frames)
            own = {region: np.array([counts[region], n]) for region, n in voxels.items()}
            totals = self._structures.with_parents(own)
            batch = {"t": np.full(len(totals), frame), "region": np.array([*totals], self._type)}
            for start, sums in {"": own, "total_": totals}.items():
                count, size = np.transpose([sums.get(region, (0, 0)) for region in totals])
                volume = size * abs(selection.spacing.prod())
                density = count / np.where(size, volume, np.nan)
                batch |= {f"{start}count": count, f"{start}volume": volume}
                batch |= {start + name: density * by for name, by in self._densities.items()}
            batch["unit"] = np.full(len(totals), selection.unit, object)
            yield batch | self._structures.describe([*totals])

    @property
    def _densities(self) -> dict[str, int]:
        ndim = len(self._indices)
        in_mm = {f"density_per_mm{ndim}": 1000**ndim}
        return {"density": 1} | (in_mm if self._selection.unit == "micrometer" else {})

    def _read(self, number: int, frame: int) -> np.ndarray:
        values = self._atlas.read(self._tiles[number], frame=frame)[0]
        if values.dtype.kind == "f":
            return whole_values(values, self._atlas, NOT_AN_ANNOTATION)
        return values.view(np.uint8) if values.dtype == bool else values

    def _voxels(self, frame: int) -> Counter[int]:
        """The image's voxels in each region."""
        covered = list(map(np.bincount, self._indices, [None] * 3, self._tiles.shape))
        totals: Counter[int] = Counter()
        for number, tile in enumerate(self._tiles):
            shares = np.ix_(*(own[span] for own, span in zip(covered, tile.slices, strict=True)))
            if not all(share.any() for share in shares):
                continue
            values, weights = self._tile(number, frame).ravel(), reduce(np.multiply, shares).ravel()
            starts = np.flatnonzero(np.concatenate([[True], values[1:] != values[:-1]]))
            found, inverse = np.unique(values[starts], return_inverse=True)
            sizes = np.bincount(inverse, np.add.reduceat(weights, starts)).astype(np.int64)
            totals.update(dict(zip(found.tolist(), sizes.tolist(), strict=True)))
        return +totals
