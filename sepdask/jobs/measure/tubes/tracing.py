"""The stages of `measure_tubes`: tracing fixed tiles, and painting their centrelines."""

from __future__ import annotations

import itertools
import math
import warnings
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from sepdask.engine.job import Block, Stage
from sepdask.engine.packs import Packs
from sepdask.engine.planning.memory import MemoryModel, TimingSample
from sepdask.engine.pyramid import Pyramid
from sepdask.errors import SepdaskWarning
from sepdask.geometry import Grid, Region, Shape
from sepdask.io.image.image import Image
from sepdask.io.output.arrays import OutputArray, ShardLayout
from sepdask.io.output.ome import image_attributes
from sepdask.io.output.packs import PACKS_GROUP, PackArray, pack
from sepdask.jobs.measure.selection import Selection, whole_values
from sepdask.jobs.measure.tubes.bridges import Bridging
from sepdask.jobs.measure.tubes.centrelines import find_centrelines, halo_for
from sepdask.jobs.measure.tubes.holes import lumen_voxels, lumens
from sepdask.jobs.measure.tubes.segments import find_segments
from sepdask.kernels.downsample import highest

STAGE = "tubes"
TILE_SIDE = {2: 2048, 3: 256}
"""A tile's longest side, by the number of axes. A change to it can change a result."""
# Masks, and lists for the voxels of tubes if those fill a fifth of the image.
_CONTEXT_BYTES = 9
_SHEET_HALO = 72  # voxels more, for a tile with a sheet that its usual halo does not hold
_WIDE_SHEETS = (
    "The mask has sheets or solids that are far wider than its tubes. They have no true "
    "centreline, and theirs may be broken. Remove them, or use a coarser --level."
)


@dataclass(frozen=True)
class Tracer:
    """Traces tiles that only the image's shape decides, so that shards and blocks never show."""

    selection: Selection
    regions: Image | None
    max_radius: float
    hollow: bool
    bridging: Bridging | None

    @property
    def halo(self) -> Shape:
        gap = self.bridging.longest if self.bridging else 0
        return halo_for(np.abs(self.selection.spacing), self.max_radius, gap)

    @property
    def tile(self) -> Shape:
        shape = self.selection.source.spatial_shape
        return Grid(shape, Grid(shape, (TILE_SIDE[len(shape)],) * len(shape)).counts).counts

    @property
    def work(self) -> MemoryModel:
        """That of painting, which decides the output's shards."""
        source = self.selection.source
        no_halo = (0,) * len(source.spatial_shape)
        return MemoryModel(source.spatial_shape, source.n_frames, self.tile, no_halo, 0, 4)

    def build(
        self, pyramid: Pyramid, layout: ShardLayout
    ) -> tuple[list[Stage], dict[str, dict[str, Any]]]:
        source = self.selection.source
        frames, shape = source.n_frames, source.spatial_shape
        tiles = PackArray.named(
            STAGE, frames, shape, replace(layout, chunk=self.tile, shard=self.tile)
        )
        tracing = Stage(STAGE, (tiles,), self._tracing_work(), self.compute, title="Tracing tubes")
        axes = source.axes.replace("c", "")
        radii = OutputArray("0", np.dtype("f4"), axes, frames, 1, shape, layout, is_sparse=True)
        paint = partial(_paint, Packs(pyramid.folder, tracing.record))
        finest = partial(paint, (1,) * len(shape))
        painting = Stage("radii", (radii,), self.work, finest, title="Writing centrelines")
        levels = pyramid.stages(painting, [[highest]])
        # Painting the next level too is quicker than decoding the zeros of the finest.
        levels[1:2] = [replace(s, compute=partial(paint, pyramid.steps[0])) for s in levels[1:2]]
        groups = {"": image_attributes(radii, source, pyramid.steps, "radii"), PACKS_GROUP: {}}
        return [tracing, *levels], groups

    def compute(self, block: Block) -> Iterator[list[np.ndarray]]:
        """Yield a pack for each tile: its segments, its centrelines' voxels, and its counts."""
        shape = self.selection.source.spatial_shape
        outer = block.region.grown(self.halo, shape)
        data = self.selection.read(outer, block.frame)
        for tile in block.shards.values():
            context = tile.grown(self.halo, shape)
            values = data[context.relative_to(outer).slices]
            yield [pack(self._trace(values, context, tile, block.frame))]

    def _trace(
        self, values: np.ndarray, context: Region, tile: Region, frame: int
    ) -> dict[str, np.ndarray]:
        selection, spacing = self.selection, np.abs(self.selection.spacing)
        mask, inner = selection.objects(values) != 0, tile.relative_to(context).slices
        if self.hollow and mask.any():
            mask |= lumens(mask, spacing, self.max_radius)
        labels = self._regions(tile, frame)
        found = _count_voxels(labels, mask[inner])
        if not found["tube_voxels"].any():
            return found
        if not self.hollow:
            shares = found["tube_voxels"] / found["tube_voxels"].sum()
            found["lumen_voxels"] = shares * lumen_voxels(mask[inner], spacing, self.max_radius)
        bridged = None
        if self.bridging:
            bridged = partial(self.bridging.bridged, context=context, frame=frame)
        lines = find_centrelines(mask, spacing, context, tile, self.max_radius, bridged)
        sides = zip(tile.start, context.start, context.stop, tile.stop, strict=True)
        is_cut = context.shape != selection.source.spatial_shape
        if is_cut and lines.reach > max(max(a - b, c - d) for a, b, c, d in sides):
            more = (_SHEET_HALO * spacing.min() // spacing).astype(int)
            wider = tile.grown((self.halo + more).tolist(), selection.source.spatial_shape)
            if wider != context:
                del mask, lines
                return self._trace(selection.read(wider, frame), wider, tile, frame)
            warnings.warn(_WIDE_SHEETS, SepdaskWarning, stacklevel=2)
        here = tuple((lines.voxels * lines.own[:, None]).T[-mask.ndim :])
        regions = np.zeros(len(lines.own), np.int64) if labels is None else labels[here]
        objects = values[inner][here] if has_object_ids(selection) else np.zeros_like(regions)
        thick = np.searchsorted(found["regions"], regions[lines.too_thick])
        found["too_thick"] = np.bincount(thick, minlength=len(found["regions"]))
        painted = lines.own & (lines.points[:, 3] > 0)
        found["centres"] = np.column_stack(here)[painted].astype(np.uint16)
        found["radii"] = lines.points[painted, 3].astype(np.float32)
        corner, shape = (0, *tile.start)[-3:], (1, *selection.source.spatial_shape)[-3:]
        geometry = np.append(1.0, spacing)[-3:], np.array(corner), np.array(shape)
        return found | find_segments(lines, regions, objects.astype(np.int64), *geometry)

    def _regions(self, tile: Region, frame: int) -> np.ndarray | None:
        if self.regions is None:
            return None
        labels = self.regions.read(tile, frame=frame % self.regions.n_frames)[0]
        if labels.dtype.kind == "f":
            return whole_values(labels, self.regions, "Resample an atlas by nearest neighbours.")
        return labels.astype(np.uint8) if labels.dtype == bool else labels

    def _tracing_work(self) -> MemoryModel:
        source = self.selection.source

        def on(sample: Image) -> Any:
            if source.voxel_size is not None:
                sample = sample.with_voxel_size(np.abs(source.voxel_size))
            selection = replace(self.selection, source=sample)
            compute = replace(self, selection=selection, regions=None, bridging=None).compute
            # The first trial may hold no tube, and so would not load the kernels.
            next(compute(Block(0, {0: Region.whole(sample.spatial_shape)})))
            return compute

        sample = TimingSample(source, on)
        channels = [self.selection.channel]
        work = MemoryModel.of(
            sample, None, None, channels=channels, halo=self.halo, written_bytes=0
        )
        context = map(min, Region.whole(self.tile).padded(self.halo).shape, source.spatial_shape)
        others = (self.regions, self.bridging and self.bridging.image)
        per_voxel = _CONTEXT_BYTES + sum(2 * image.dtype.itemsize for image in others if image)
        return replace(work, scratch_bytes=work.scratch_bytes + per_voxel * math.prod(context))


def has_object_ids(selection: Selection) -> bool:
    """Whether the segmentation is an output of `label_objects`."""
    return (selection.source.stored.provenance or {}).get("job", {}).get("kind") == "objects"


def _count_voxels(labels: np.ndarray | None, mask: np.ndarray) -> dict[str, np.ndarray]:
    """Count all voxels, and the mask's, in each region. Without ``labels``, the region is 0."""
    if labels is None:
        counts = {"regions": 0, "voxels": mask.size, "tube_voxels": np.count_nonzero(mask)}
        return {name: np.array([count]) for name, count in counts.items()}
    flat = labels.ravel()  # by runs, of which an atlas has few
    starts = np.append(0, np.flatnonzero(flat[1:] != flat[:-1]) + 1)
    regions, which = np.unique(flat[starts], return_inverse=True)
    return {
        "regions": regions,
        "voxels": np.bincount(which, np.diff(starts, append=flat.size)),
        "tube_voxels": np.bincount(np.searchsorted(regions, labels[mask]), minlength=len(regions)),
    }


def _paint(packs: Packs, factors: Shape, block: Block) -> Iterator[list[np.ndarray]]:
    """Yield each shard's radii, on a grid coarser by ``factors``, from the tiles under it."""
    tiles = packs.record.shards
    for shard in block.shards.values():
        radii = np.zeros(shard.shape, np.float32)
        start, stop = (np.multiply(corner, factors) for corner in (shard.start, shard.stop))
        stops = Grid(tuple(map(min, stop, tiles.space.shape)), tiles.space.cell).counts
        indices = itertools.product(*map(range, start // tiles.space.cell, stops))
        numbers = [tiles.number(block.frame, index) for index in indices]
        for number, found in zip(numbers, packs.each(numbers), strict=True):
            if "centres" in found:
                voxels = (found["centres"] + (tiles.locate(number)[1].start - start)) // factors
                inside = ((voxels >= 0) & (voxels < shard.shape)).all(axis=1)
                np.maximum.at(radii, tuple(voxels[inside].T), found["radii"][inside])
        yield [radii[None]]
