"""Paint each shard's ids, and measure the part of each object that lies in it."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from sepdask.engine.job import Block
from sepdask.errors import InputError
from sepdask.geometry import Region
from sepdask.io.image.image import Image
from sepdask.io.output.packs import pack
from sepdask.jobs.measure.objects.pieces import Numbered, in_3d
from sepdask.jobs.measure.selection import Selection
from sepdask.kernels.morphology.components import Pieces, Runs
from sepdask.kernels.morphology.shapes import shape_sums

_BEFORE = (0, 1, 1)  # the voxels before a shard that `shape_sums` needs


@dataclass(frozen=True)
class Painter:
    """The ids are those that were ``numbered``, or without that the selection's own values."""

    selection: Selection
    intensity: Image | None
    numbered: Numbered | None
    dtype: np.dtype
    chord_weights: np.ndarray

    def compute(self, block: Block) -> Iterator[list[np.ndarray]]:
        light = self.intensity.read(block.region, frame=block.frame) if self.intensity else None
        found = (
            self._copied(block) if self.numbered is None else self._painted(block, self.numbered)
        )
        for shard, (canvas, runs, ids) in zip(block.shards.values(), found, strict=True):
            rows = {"id": ids, "class": runs.values.astype(np.int64)}
            rows |= shape_sums(runs, in_3d(shard).start, canvas, self.chord_weights)
            if light is not None:
                channels = light[:, *shard.relative_to(block.region).slices]
                sums = np.stack([runs.statistics(channel) for channel in channels], axis=-1)
                rows |= dict(zip(("light", "squares", "brightest"), sums, strict=True))
            if not ids.all():
                rows = {name: values[ids != 0] for name, values in rows.items()}
            own = canvas[Region.whole(runs.shape).shifted(_BEFORE).slices]
            yield [own if len(shard.shape) == 2 else own[None], pack(rows)]

    def _painted(
        self, block: Block, numbered: Numbered
    ) -> Iterator[tuple[np.ndarray, Runs, np.ndarray]]:
        for number, shard in block.shards.items():
            box, within = self._around(shard)
            canvas = np.zeros(box.shape, self.dtype)
            for other, corner, runs, ids in numbered.shards(within, block.frame):
                runs.paint_into(
                    canvas, tuple(np.subtract(box.start, corner)), ids.astype(self.dtype)
                )
                if other == number:
                    own = runs, ids.astype(self.dtype)
                    if not len(runs):  # so the rest is not needed
                        break
            yield canvas, *own

    def _copied(self, block: Block) -> Iterator[tuple[np.ndarray, Runs, np.ndarray]]:
        read = self._around(block.region)[1]
        values = self.selection.objects(self.selection.read(read, block.frame))
        low, high, most = int(values.min()), int(values.max()), np.iinfo(self.dtype).max
        if low < 0 or high > most:
            raise InputError(
                f"{self.selection.source.name} holds values from {low} to {high}, but its ids must "
                f"be from 0 to {most}. Number them anew (--no-keep-ids --overwrite)."
            )
        for shard in block.shards.values():
            box, within = self._around(shard)
            canvas = np.zeros(box.shape, self.dtype)
            canvas[in_3d(within).relative_to(box).slices] = values[within.relative_to(read).slices]
            runs = Pieces(canvas[in_3d(shard).relative_to(box).slices], 1)
            yield canvas, runs, runs.values

    def _around(self, region: Region) -> tuple[Region, Region]:
        """The box (z, y, x) that `shape_sums` needs, and the part of it that is in the image."""
        shape, own = self.selection.source.spatial_shape, in_3d(region)
        start = tuple(np.subtract(own.start, _BEFORE).tolist())
        box = Region(start, own.padded((len(shape) - 2, 1, 1)).stop)
        first, stop = box.start[-len(shape) :], box.stop[-len(shape) :]
        return box, Region(tuple(max(n, 0) for n in first), tuple(map(min, stop, shape)))
