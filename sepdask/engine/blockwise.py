"""Running a `BlockTask`: its reading, masks, region, slices, memory and pyramid."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from sepdask.engine.estimates import EstimatedJob, Estimates
from sepdask.engine.job import Block, Job, Stage
from sepdask.engine.output_region import OutputRegion
from sepdask.engine.planning.memory import MemoryModel, TimingSample
from sepdask.engine.prepared import Destination, PreparedJob
from sepdask.engine.pyramid import Pyramid
from sepdask.engine.run import JobReport
from sepdask.engine.task import BlockTask, Groups, Piece
from sepdask.geometry import Region, Shape
from sepdask.io.image.coarse_masks import is_known_outside
from sepdask.io.image.image import Image, read_mask
from sepdask.io.image.views import cropped
from sepdask.io.output.arrays import OutputArray, ShardLayout
from sepdask.kernels.downsample import mean
from sepdask.kernels.padding import Padding, read_filled


def prepare_task(
    kind: str, task: BlockTask, out: Destination, region: Any = None
) -> PreparedJob[JobReport]:
    """Return the job that writes ``region`` of the task's result. ``kind`` is its name."""
    box = OutputRegion.of(task.image, region)
    like = cropped(task.image, box.box)
    fingerprint = {"kind": kind, "image": out.fingerprint(task.image, "image")}
    if task.mask is not None:
        fingerprint["mask"] = out.fingerprint(task.mask, "mask")
    fingerprint |= task.fingerprint() | box.record
    inputs = (task.image, task.mask, *task.other_images)
    pyramid = out.pyramid(like)

    def job_of(ready: BlockTask) -> Job:
        runner = TaskRunner(ready, box)
        work = runner.work()
        return Job(fingerprint, work, partial(runner.build, kind, work, like, pyramid), inputs)

    def job_with(estimates: Estimates) -> Job:
        return job_of(task.with_estimates(estimates))

    if not task.needs_estimates:
        return out.prepare(job_of(task), like)
    estimate = partial(task.estimate, region=box.box)
    job = EstimatedJob(fingerprint, task.placeholder_estimates, estimate, job_with, inputs)
    return out.prepare(job, like)


@dataclass(frozen=True)
class TaskRunner:
    """Runs ``task`` for the part of its image that is written, whose corner is the output's."""

    task: BlockTask
    written: OutputRegion

    @property
    def halo(self) -> Shape:
        """Along all the image's axes: a 2D task needs nothing of the slices around."""
        return (0, *self.task.halo)[-len(self.task.image.spatial_shape) :]

    def work(self) -> MemoryModel:
        task = self.task

        def compute_on(sample: Image) -> Any:
            return TaskRunner(task.on_sample(sample), OutputRegion.of(sample)).compute

        work = MemoryModel.of(
            TimingSample(task.image, compute_on),
            task.mask,
            task.parameters(),
            channels=task.channels,
            halo=self.halo,
            written_bytes=sum(n * dtype.itemsize for n, dtype in self._results()),
        )
        others = sum(image.n_channels * image.dtype.itemsize for image in task.other_images)
        results = work.written_bytes * task.computes_whole_blocks
        work = task.memory(replace(work, read_bytes=work.read_bytes + others, block_bytes=results))
        return self.written.share_of(work)

    def build(
        self, name: str, work: MemoryModel, like: Image, pyramid: Pyramid, layout: ShardLayout
    ) -> tuple[list[Stage], Groups]:
        """Return the stages, and the attributes of the output's groups."""
        arrays, rules = [], []
        for spec, (count, dtype) in zip(self.task.outputs(), self._results(), strict=True):
            axes = "t" * ("t" in like.axes) + "c" * bool(spec.n_channels) + like.spatial_axes
            path, shape = f"{spec.group}/0".lstrip("/"), like.spatial_shape
            array = OutputArray(path, dtype, axes, like.n_frames, count, shape, layout)
            arrays.append(replace(array, is_sparse=spec.is_sparse))
            rules.append(spec.rules or [mean] * count)
        groups = self.task.groups(arrays, like, pyramid.steps)
        if notes := {**self.task.notes(), **self.written.record}:
            groups[""]["sepdask"] = notes
        return pyramid.stages(Stage(name, tuple(arrays), work, self.compute), rules), groups

    def compute(self, block: Block) -> Iterator[Sequence[np.ndarray]]:
        """Read once around the shards that touch the mask, and yield their results in turn."""
        block = self.written.in_image(block)
        piece, wanted = self.read(block)
        results = None
        if piece is not None and self.task.computes_whole_blocks:
            whole = Block(block.frame, wanted).region
            results = self.results_of(replace(piece, region=whole))
        for number, shard in block.shards.items():
            if results is not None and number in wanted:
                yield [result[:, *shard.relative_to(whole).slices] for result in results]
            elif piece is not None and number in wanted:
                yield self.results_of(replace(piece, region=shard))
            else:
                yield [np.broadcast_to(t.type(0), (n, *shard.shape)) for n, t in self._results()]

    def results_of(self, piece: Piece) -> Sequence[np.ndarray]:
        """The task's results for one piece, slice by slice if it is 2D and the image is not."""
        if len(self.task.halo) == len(piece.box.shape):
            return self.task.compute(piece)
        results = [np.empty((n, *piece.region.shape), dtype) for n, dtype in self._results()]
        for i, z in enumerate(range(piece.region.start[0], piece.region.stop[0])):
            for result, values in zip(results, self.task.compute(_slice(piece, z)), strict=True):
                result[:, i] = values
        return results

    def _results(self) -> list[tuple[int, np.dtype]]:
        return [(spec.n_channels or 1, np.dtype(spec.dtype)) for spec in self.task.outputs()]

    def read(self, block: Block) -> tuple[Piece | None, dict[int, Region]]:
        """The input around the shards that must be computed, and those shards."""
        task, frame, wanted = self.task, block.frame, block.shards
        shape, skips = task.image.spatial_shape, task.is_zero_outside_mask
        box, mask = block.region.grown(self.halo, shape), None
        if task.mask is not None:
            if skips and is_known_outside(task.mask, block.region, frame):
                return None, {}
            mask = read_mask(task.mask, box, frame)
            if skips:
                wanted = {n: s for n, s in wanted.items() if mask[s.relative_to(box).slices].any()}
                if not wanted:
                    return None, {}
                needed = Block(frame, wanted).region.grown(self.halo, shape)
                box, mask = needed, mask[needed.relative_to(box).slices]
        if not task.reads_image:
            return Piece(np.empty((0, *box.shape)), box, block.region, frame, mask), wanted
        read = partial(task.image.read, channels=task.channels, frame=frame)
        fill = task.padding_fill
        data, padding = read_filled(Padding(self.halo, fill) if fill else None, read, box, shape)
        others = [image.read(box, frame=frame) for image in task.other_images]
        return Piece(data, box, block.region, frame, mask, others, padding=padding), wanted


def _slice(piece: Piece, z: int) -> Piece:
    index = z - piece.box.start[0]
    box, region = (Region(each.start[1:], each.stop[1:]) for each in (piece.box, piece.region))
    mask = None if piece.mask is None else piece.mask[index]
    others = [other[:, index] for other in piece.others]
    padding = None if piece.padding is None else piece.padding[index]
    return Piece(piece.data[:, index], box, region, piece.frame, mask, others, z, padding)
