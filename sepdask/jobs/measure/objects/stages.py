"""The stages of finding objects, their memory, and the output that they write."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import numpy as np

from sepdask.engine.job import Stage
from sepdask.engine.packs import Packs
from sepdask.engine.planning.memory import MemoryModel, TimingSample
from sepdask.engine.pyramid import Pyramid
from sepdask.geometry import Grid, Shape
from sepdask.io.image.image import Image
from sepdask.io.output.arrays import OutputArray, ShardLayout
from sepdask.io.output.ome import label_attributes
from sepdask.io.output.packs import PACKS_GROUP, PackArray
from sepdask.jobs.measure.objects.links import find_links, follow_ends
from sepdask.jobs.measure.objects.merging import Merge
from sepdask.jobs.measure.objects.painting import Painter
from sepdask.jobs.measure.objects.pieces import HOLES, OBJECTS, SEEDS, Finder, Numbered, Round
from sepdask.jobs.measure.selection import Selection
from sepdask.kernels.downsample import first_object
from sepdask.kernels.morphology.shapes import chord_weights

_MAX_NARROW_IDS = 2**32 - 1
# Bytes: for each voxel of a shard, of a block that is split, and of a shard with its halo then;
# for each run and each piece of a shard; in the merge, for each linked piece and each of a band.
_SHARD_BYTES, _HEIGHT_BYTES, _BASIN_BYTES = 4, 8, 12
_RUN_BYTES, _PIECE_BYTES, _LINKED_BYTES, _BAND_BYTES = 64, 400, 160, 64
# For progress: what each round looks for, and what each of its steps does.
_SOUGHT = {SEEDS: "candidate objects", HOLES: "holes", OBJECTS: "objects"}
_STEPS = {"pieces": "Finding {}", "links": "Matching {} across shards", "merge": "Joining {}"}


def id_dtype(shape: tuple[int, ...], min_size: int, classes_touch: bool) -> np.dtype:
    """Return a type that can number as many objects as could fit, as none is counted yet."""
    most = math.prod(shape) // max(min_size, 1)
    if not classes_touch:
        most = min(most, -(-math.prod(shape) // 2))
    return np.dtype(np.uint32 if most <= _MAX_NARROW_IDS else np.uint64)


@dataclass(frozen=True)
class ObjectStages:
    """With no ``rounds``, the ids are the selection's own. ``densities`` are a `Survey`'s."""

    selection: Selection
    intensity: Image | None
    rounds: tuple[Round, ...]
    pyramid: Pyramid
    densities: tuple[float, float]

    @property
    def dtype(self) -> np.dtype:
        source = self.selection.source
        if not self.rounds:
            return np.dtype(np.uint32 if source.dtype.itemsize <= 4 else np.uint64)
        is_one_class = self.selection.only is not None or source.dtype == bool
        return id_dtype(source.spatial_shape, self.rounds[-1].least, not is_one_class)

    @cached_property
    def work(self) -> MemoryModel:
        """That of finding the objects, for which a job without rounds paints them."""
        source, last = self.selection.source, self.rounds[-1] if self.rounds else None
        splitting = last.splitting if last else None

        def on(sample: Image) -> Any:
            selection = replace(self.selection, source=sample)
            if last is None:
                return replace(self._painter(None), selection=selection, intensity=None).compute
            timed = splitting and replace(splitting, separation=None, limit=splitting.limit or 8)
            return Finder(selection, replace(last, splitting=timed)).compute

        work = MemoryModel.of(
            TimingSample(source, on),
            self.intensity,
            None,
            channels=[self.selection.channel],
            halo=Finder(self.selection, last).halo if last else (1,) * len(source.spatial_axes),
            written_bytes=self.dtype.itemsize,
        )
        light = self.intensity
        more = 0 if light is None else 2 * (light.n_channels - 1) * light.dtype.itemsize
        more += source.dtype.itemsize * (1 + len(self.rounds)) + _HEIGHT_BYTES * bool(splitting)
        return replace(work, read_bytes=work.read_bytes + more)

    def build(self, layout: ShardLayout) -> tuple[list[Stage], dict[str, dict[str, Any]]]:
        source, work = self.selection.source, self.work
        shard = tuple(map(min, layout.shard, work.shape))
        flat = replace(work, halo=(0,) * len(shard)) if self.rounds else work
        per_voxel = np.dot(self.densities, (_PIECE_BYTES, _RUN_BYTES)) + _SHARD_BYTES
        flat = _with_scratch(flat, per_voxel * math.prod(shard))
        on_packs = replace(flat, input_chunk=shard, chunk_bytes=0, read_bytes=0, written_bytes=0)
        padded = (min(n + 2 * h, m) for n, h, m in zip(shard, work.halo, work.shape, strict=True))
        splitting = _with_scratch(replace(flat, halo=work.halo), _BASIN_BYTES * math.prod(padded))
        stages: list[Stage] = []

        def packs(name: str) -> PackArray:
            return PackArray.named(name, source.n_frames, source.spatial_shape, layout)

        def add(rule: Round, step: str, work: MemoryModel, compute: Any) -> Packs:
            name, title = f"{rule.name}_{step}", _STEPS[step].format(_SOUGHT[rule.name])
            arrays = (packs(f"{rule.name}_runs"),) * (step == "pieces") + (packs(name),)
            stages.append(
                Stage(name, arrays, work, compute, is_reduction=step == "merge", title=title)
            )
            return Packs(self.pyramid.folder, stages[-1].record)

        done: tuple[Numbered, ...] = ()
        for rule in self.rounds:
            finder = Finder(self.selection, rule, done)
            pieces = add(rule, "pieces", splitting if rule.splitting else flat, finder.compute)
            runs = replace(pieces, which=0)
            link: Any = partial(find_links, runs, rule.connectivity)
            links = add(
                rule,
                "links",
                on_packs,
                partial(follow_ends, pieces, runs) if rule.splitting else link,
            )
            merging = _with_scratch(on_packs, self._merge_bytes(shard))
            done += (
                Numbered(
                    rule, runs, add(rule, "merge", merging, Merge(pieces, links, rule).compute)
                ),
            )
        axes = source.axes.replace("c", "")
        ids = OutputArray("0", self.dtype, axes, source.n_frames, 1, source.spatial_shape, layout)
        painter = self._painter(done[-1] if done else None)
        arrays = replace(ids, is_sparse=True), packs("objects_measures")
        painting = Stage(OBJECTS, arrays, flat, painter.compute, title="Writing objects")
        groups = {"": label_attributes(ids, source, self.pyramid.steps, "objects"), PACKS_GROUP: {}}
        _, *coarser = self.pyramid.stages(painting, [[first_object]])
        levels = [replace(s, title=f"Writing pyramid level {n}") for n, s in enumerate(coarser, 1)]
        return [*stages, painting, *levels], groups

    def _painter(self, numbered: Numbered | None) -> Painter:
        weights, _ = chord_weights(self.selection.spacing)
        return Painter(self.selection, self.intensity, numbered, self.dtype, weights)

    def _merge_bytes(self, shard: Shape) -> float:
        """For the pieces of objects that a face of a shard cuts, and those of a row of shards."""
        shape, (objects, runs) = self.work.shape, self.densities
        width = (runs / objects) ** (1 / (len(shape) - 1)) if objects else 0
        cuts = sum(
            (count - 1) / n for count, n in zip(Grid(shape, shard).counts, shape, strict=True)
        )
        linked = 2 * min(width * cuts, 1) * math.prod(shape)
        return objects * (_LINKED_BYTES * linked + _BAND_BYTES * math.prod(shard[:-1]) * shape[-1])


def _with_scratch(work: MemoryModel, more: float) -> MemoryModel:
    return replace(work, scratch_bytes=work.scratch_bytes + int(more))
