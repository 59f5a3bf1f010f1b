"""The stages of finding objects, and the output that they write."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from sepdask.engine.job import Stage
from sepdask.engine.packs import Packs
from sepdask.engine.planning.memory import MemoryModel, TimingSample
from sepdask.engine.pyramid import Pyramid
from sepdask.io.image.image import Image
from sepdask.io.output.arrays import OutputArray, ShardLayout
from sepdask.io.output.ome import image_attributes
from sepdask.io.output.packs import PACKS_GROUP, PackArray
from sepdask.jobs.measure.objects.links import find_links
from sepdask.jobs.measure.objects.merging import Merge
from sepdask.jobs.measure.objects.pieces import HOLES, OBJECTS, SEEDS, Finder, Round
from sepdask.jobs.measure.selection import Selection
from sepdask.kernels.downsample import first_object

_MAX_NARROW_IDS = 2**32 - 1
# A shard's copies and masks, and its runs at one for every eight voxels.
_SHARD_BYTES = 8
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
    selection: Selection
    intensity: Image | None
    rounds: tuple[Round, ...]
    pyramid: Pyramid

    @property
    def dtype(self) -> np.dtype:
        source = self.selection.source
        is_one_class = self.selection.only is not None or source.dtype == bool
        return id_dtype(source.spatial_shape, self.rounds[-1].least, not is_one_class)

    @property
    def work(self) -> MemoryModel:
        source, light = self.selection.source, self.intensity

        def on(sample: Image) -> Any:
            return Finder(
                replace(self.selection, source=sample), None, self.rounds[:1], ()
            ).describe

        work = MemoryModel.of(
            TimingSample(source, on),
            light,
            None,
            channels=[self.selection.channel],
            halo=(0,) * len(source.spatial_axes),
            written_bytes=self.dtype.itemsize,
        )
        more = 0 if light is None else (light.n_channels - 1) * light.dtype.itemsize
        return replace(work, read_bytes=work.read_bytes + 2 * more)

    def build(self, tiling: ShardLayout) -> tuple[list[Stage], dict[str, dict[str, Any]]]:
        source, work = self.selection.source, self.work
        shard = math.prod(map(min, tiling.shard, work.shape))
        work = replace(work, scratch_bytes=work.scratch_bytes + _SHARD_BYTES * shard)
        on_packs = replace(
            work, input_chunk=tiling.shard, chunk_bytes=0, read_bytes=0, written_bytes=0
        )
        stages: list[Stage] = []

        def add(rule: Round, step: str, work: MemoryModel, compute: Any) -> Packs:
            name, title = f"{rule.name}_{step}", _STEPS[step].format(_SOUGHT[rule.name])
            array = PackArray.named(name, source.n_frames, source.spatial_shape, tiling)
            stages.append(
                Stage(name, (array,), work, compute, is_reduction=step == "merge", title=title)
            )
            return Packs(self.pyramid.folder, stages[-1].record)

        merges: tuple[Packs, ...] = ()
        for count, rule in enumerate(self.rounds, start=1):
            finder = Finder(self.selection, self.intensity, self.rounds[:count], merges)
            pieces = add(rule, "pieces", work, finder.describe)
            links = add(rule, "links", on_packs, partial(find_links, pieces, rule.connectivity))
            merge = Merge(pieces, links, rule).compute
            merges += (add(rule, "merge", on_packs, merge),)
        axes = source.axes.replace("c", "")
        ids = OutputArray("0", self.dtype, axes, source.n_frames, 1, source.spatial_shape, tiling)
        painter = Finder(self.selection, None, self.rounds, merges)
        painting = Stage(
            "objects", (ids,), work, partial(painter.paint, self.dtype), title="Writing objects"
        )
        groups = {"": image_attributes(ids, source, self.pyramid.steps, "objects"), PACKS_GROUP: {}}
        _, *coarser = self.pyramid.stages(painting, [[first_object]])
        levels = [replace(s, title=f"Writing pyramid level {n}") for n, s in enumerate(coarser, 1)]
        return [*stages, painting, *levels], groups
