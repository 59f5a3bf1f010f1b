"""Trace and measure the tubes in one block."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from sepdask.engine.job import Block, Stage
from sepdask.engine.planning.memory import MemoryModel, TimingSample
from sepdask.engine.pyramid import Pyramid
from sepdask.geometry import Region, Shape
from sepdask.io.image.image import Image
from sepdask.io.output.arrays import OutputArray, ShardLayout
from sepdask.io.output.ome import image_attributes
from sepdask.io.output.packs import PACKS_GROUP, PackArray, pack
from sepdask.jobs.measure.selection import Selection, whole_values
from sepdask.jobs.measure.tubes.centrelines import find_centrelines, halo_for
from sepdask.jobs.measure.tubes.holes import lumens
from sepdask.kernels.downsample import highest

STAGE = "tubes"
SUMS = (
    "voxels",
    "tube_voxels",
    "length",
    "radius_times_length",
    "branch_points",
    "too_thick",
    "tangled_length",
    "lumen_voxels",
)
# Masks and distances, and lists for the voxels of tubes if those fill a fifth of the image.
_CONTEXT_BYTES = 16


@dataclass(frozen=True)
class Tracer:
    """Traces each shard with its own halo, so that blocks and workers make no difference."""

    selection: Selection
    regions: Image | None
    max_radius: float
    hollow: bool

    @property
    def halo(self) -> Shape:
        return halo_for(np.abs(self.selection.spacing), self.max_radius)

    @property
    def work(self) -> MemoryModel:
        def on(sample: Image) -> Any:
            if (size := self.selection.source.voxel_size) is not None:
                sample = sample.with_voxel_size(np.abs(size))
            return replace(
                self, selection=replace(self.selection, source=sample), regions=None
            ).compute

        timing_sample = TimingSample(self.selection.source, on)
        return MemoryModel.of(
            timing_sample, self.regions, None, channels=[0], halo=self.halo, written_bytes=4
        )

    def build(
        self, pyramid: Pyramid, tiling: ShardLayout
    ) -> tuple[list[Stage], dict[str, dict[str, Any]]]:
        source, work = self.selection.source, self.work
        frames, shape = source.n_frames, source.spatial_shape
        context = math.prod(map(min, Region.whole(tiling.shard).padded(self.halo).shape, shape))
        work = replace(work, scratch_bytes=work.scratch_bytes + _CONTEXT_BYTES * context)
        radii = OutputArray(
            "0", np.dtype("f4"), source.axes.replace("c", ""), frames, 1, shape, tiling
        )
        first = Stage(
            STAGE, (radii, PackArray.named(STAGE, frames, shape, tiling)), work, self.compute
        )
        groups = {"": image_attributes(radii, source, pyramid.steps, "radii"), PACKS_GROUP: {}}
        return pyramid.stages(first, [[highest]]), groups

    def compute(self, block: Block) -> Iterator[list[np.ndarray]]:
        """Yield each shard's radii on the centrelines, and a pack of its regions and their SUMS."""
        selection, shape = self.selection, self.selection.source.spatial_shape
        outer = block.region.grown(self.halo, shape)
        data, regions = selection.read(outer, block.frame), self._regions(block)
        for shard in block.shards.values():
            context = shard.grown(self.halo, shape)
            mask = selection.objects(data[context.relative_to(outer).slices]) != 0
            inner, radii = shard.relative_to(context), np.zeros(shard.shape, np.float32)
            labels = None if regions is None else regions[shard.relative_to(block.region).slices]
            inside = (
                lumens(mask, np.abs(selection.spacing), self.max_radius) if mask.any() else mask
            )
            if self.hollow:
                mask |= inside
            tally = _Tally(labels, mask[inner.slices])
            tally.add("lumen_voxels", np.nonzero(inside[inner.slices]), None)
            if tally.sums["tube_voxels"].any():
                lines = find_centrelines(
                    mask, np.abs(selection.spacing), context.start, self.max_radius
                )
                own, places = _within(lines.voxels, inner)
                radii[places] = lines.radii[own]
                tally.add("length", places, lines.lengths[own])
                tally.add("radius_times_length", places, (lines.radii * lines.lengths)[own])
                tally.add("tangled_length", places, (lines.is_tangled * lines.lengths)[own])
                tally.add("branch_points", places, lines.is_branch_point[own])
                tally.add("too_thick", _within(lines.too_thick, inner)[1], None)
            sums = np.column_stack([tally.sums[name] for name in SUMS]).astype(float)
            yield [radii[None], pack({"regions": tally.regions, "sums": sums})]

    def _regions(self, block: Block) -> np.ndarray | None:
        if self.regions is None:
            return None
        labels = self.regions.read(block.region, frame=block.frame % self.regions.n_frames)[0]
        if labels.dtype.kind == "f":
            return whole_values(labels, self.regions, "Resample an atlas by nearest neighbours.")
        return labels.astype(np.uint8) if labels.dtype == bool else labels


class _Tally:
    """Sums for each of the ``regions`` that a shard's ``labels`` hold; without any, for 0."""

    def __init__(self, labels: np.ndarray | None, mask: np.ndarray) -> None:
        self._labels = labels
        if labels is None:
            self.regions, voxels = np.zeros(1, np.int64), np.array([mask.size])
        else:  # by runs, of which an atlas has few
            flat = labels.ravel()
            starts = np.append(0, np.flatnonzero(flat[1:] != flat[:-1]) + 1)
            values, which = np.unique(flat[starts], return_inverse=True)
            self.regions, voxels = values, np.bincount(which, np.diff(starts, append=flat.size))
        self.sums = {name: np.zeros(len(voxels)) for name in SUMS} | {"voxels": voxels}
        if labels is None:
            self.sums["tube_voxels"] += np.count_nonzero(mask)
        else:
            self.add("tube_voxels", mask, None)

    def add(self, name: str, places: Any, weights: np.ndarray | None) -> None:
        if self._labels is None:
            self.sums[name] += len(places[0]) if weights is None else weights.sum()
        else:
            which = np.searchsorted(self.regions, self._labels[places])
            self.sums[name] += np.bincount(which, weights, len(self.regions))


def _within(voxels: np.ndarray, box: Region) -> tuple[np.ndarray, tuple[np.ndarray, ...]]:
    """Which of ``voxels`` are in ``box``, and their indices there."""
    own = np.flatnonzero(((voxels >= box.start) & (voxels < box.stop)).all(axis=1))
    return own, tuple((voxels[own] - box.start).T)
