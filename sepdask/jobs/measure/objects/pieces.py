"""Find the pieces of each shard, and paint any box from the stored pieces."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from sepdask.engine.job import Block
from sepdask.engine.packs import Packs
from sepdask.geometry import Grid, Region, Shape
from sepdask.io.output.packs import pack
from sepdask.jobs.measure.objects.splitting import Splitting
from sepdask.jobs.measure.selection import Selection
from sepdask.kernels.morphology.components import Pieces, Runs

SEEDS, HOLES, OBJECTS = "seeds", "holes", "objects"


@dataclass(frozen=True)
class Round:
    """One pass of labelling. It keeps components whose weight is from ``least`` to ``most``.

    The weight counts voxels over the high threshold, touches of the image's edge, or voxels.
    With ``splitting``, the components are basins, whose peak must reach ``least_peak``.
    """

    name: str
    connectivity: int
    least: int
    most: float = math.inf
    splitting: Splitting | None = None
    least_peak: int = 0


def in_3d(region: Region) -> Region:
    return Region((0, *region.start)[-3:], (1, *region.stop)[-3:])


@dataclass(frozen=True)
class Numbered:
    """A finished round: each shard's ``runs``, and the ids that were ``merged`` for its pieces."""

    rule: Round
    runs: Packs
    merged: Packs

    def shards(self, box: Region, frame: int) -> Iterator[tuple[int, Shape, Runs, np.ndarray]]:
        """Yield the number, corner (z, y, x), runs and ids of each shard that ``box`` touches."""
        grid = self.runs.record.shards
        indices = map(range, grid.index(box), Grid(box.stop, grid.space.cell).counts)
        numbers = [grid.number(frame, index) for index in itertools.product(*indices)]
        both = zip(numbers, self.runs.each(numbers), self.merged.each(numbers), strict=True)
        for number, runs, merged in both:
            yield number, in_3d(grid.locate(number)[1]).start, Runs.of_arrays(runs), merged["ids"]

    def kept(self, box: Region, frame: int) -> np.ndarray:
        """Return uint8 (z, y, x) that is 1 in the components that were kept."""
        whole = in_3d(box)
        result = np.zeros(whole.shape, np.uint8)
        for _, corner, runs, ids in self.shards(box, frame):
            runs.paint_into(
                result, tuple(np.subtract(whole.start, corner)), (ids > 0).view(np.uint8)
            )
        return result


@dataclass(frozen=True)
class Finder:
    """Finds the pieces of the round ``rule``, in what the ``earlier`` rounds left."""

    selection: Selection
    rule: Round
    earlier: tuple[Numbered, ...] = ()

    @property
    def halo(self) -> Shape:
        halo = self.rule.splitting.halo if self.rule.splitting else (0, 0, 0)
        return halo[-len(self.selection.source.spatial_shape) :]

    def compute(self, block: Block) -> Iterator[list[np.ndarray]]:
        """Yield two packs for each shard: its runs, and what the merge needs of its pieces."""
        shape, splitting = self.selection.source.spatial_shape, self.rule.splitting
        box = block.region.grown(self.halo, shape)
        values = self.selection.read(box, block.frame).reshape(in_3d(box).shape)
        objects, heights = self._objects(values, box, block.frame), None
        if splitting and objects.any():
            heights = splitting.heights(objects, box, block.frame)
        for shard in map(in_3d, block.shards.values()):
            own = shard.relative_to(in_3d(box))
            if splitting:
                runs, found = _basins(splitting, objects, heights, own)
                found["ends"] += in_3d(box).start
            else:
                runs, found = self._components(values[own.slices], objects[own.slices], shard)
            firsts = runs.first_voxels + shard.start
            found["first"] = np.ravel_multi_index(tuple(firsts.T), (1, *shape)[-3:])
            yield [pack(runs.arrays()), pack(found)]

    def _objects(self, values: np.ndarray, box: Region, frame: int) -> np.ndarray:
        objects = self.selection.objects(values)
        for done in self.earlier:
            if done.rule.name == SEEDS:
                objects = done.kept(box, frame)
            elif len(around := done.merged[done.merged.of_frame(frame)[0]]["around"]):
                objects = np.where(done.kept(box, frame), around.astype(objects.dtype)[0], objects)
        return objects

    def _components(
        self, values: np.ndarray, objects: np.ndarray, shard: Region
    ) -> tuple[Runs, dict[str, np.ndarray]]:
        rule, selection = self.rule, self.selection
        if rule.name == HOLES:
            shape = selection.source.spatial_shape
            pieces = Pieces((objects == 0).view(np.uint8), rule.connectivity)
            starts, stops = (np.add(end, shard.start) for end in pieces.geometry()[1:3])
            at_edge = (starts[:, -len(shape) :] == 0) | (stops[:, -len(shape) :] == shape)
            return pieces, {"weight": at_edge.sum(axis=1), "around": _extreme_classes(objects)}
        pieces = Pieces(objects, rule.connectivity)
        if rule.name == SEEDS and selection.hysteresis:
            strong = selection.reaching(values, selection.hysteresis[1])
            return pieces, {"weight": pieces.sums(strong).astype(np.int64)}
        return pieces, {"weight": pieces.sizes}


def _basins(
    splitting: Splitting, objects: np.ndarray, heights: np.ndarray | None, shard: Region
) -> tuple[Runs, dict[str, np.ndarray]]:
    """Also says which basins are ``leaving`` the shard, and where each of those ``ends``."""
    if heights is None or not objects[shard.slices].any():
        runs: Runs = Pieces(objects[shard.slices], 1)
        ends, peaks = np.empty((0, 3), np.int64), np.empty(0, np.uint16)
    else:
        near = shard.grown(splitting.watershed.halo, objects.shape)
        numbers, ends, peaks = splitting.watershed.basins(
            heights[near.slices], objects[near.slices], shard.relative_to(near)
        )
        ends += near.start
        runs = Runs.of_numbers(numbers, objects[*ends.T])
    leaving = np.flatnonzero(((ends < shard.start) | (ends >= shard.stop)).any(axis=1))
    return runs, {"weight": runs.sizes, "peak": peaks, "leaving": leaving, "ends": ends[leaving]}


def _extreme_classes(objects: np.ndarray) -> np.ndarray:
    present = objects[objects != 0]
    extremes = [present.min(), present.max()] if present.size else []
    return np.array(extremes, objects.dtype).astype(np.int64)
