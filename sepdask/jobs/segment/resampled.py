"""Segmenting at the model's spacing, with the results interpolated back to the image's."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields, replace
from functools import partial
from typing import Any, Self

import numpy as np
from distributed import Client

from sepdask.engine.blockwise import TaskRunner
from sepdask.engine.estimates import Estimates
from sepdask.engine.job import Block
from sepdask.engine.output_region import OutputRegion
from sepdask.engine.planning.memory import MemoryModel
from sepdask.engine.task import Piece
from sepdask.geometry import Region, Shape
from sepdask.io.image.image import Image
from sepdask.io.image.resampled import resampled
from sepdask.jobs.segment.output import SegmentationTask
from sepdask.kernels.classify.pointwise import to_bytes
from sepdask.kernels.resize import PIECE_VOXELS, Resize

_FLOATS_OF_A_PIECE = 4  # for each channel, while it is interpolated


@dataclass(frozen=True)
class ResampledTask(SegmentationTask):
    """``inner`` gives float32 probabilities of a view with one voxel for ``steps`` of the image.

    It reads that view itself, so that the wide halo is never held at the image's resolution.
    """

    inner: SegmentationTask
    steps: tuple[float, ...]

    reads_image = False

    @classmethod
    def around(
        cls, task: SegmentationTask, image: Image, mask: Image | None, steps: tuple[float, ...]
    ) -> ResampledTask:
        """The task that writes what ``task`` would, but on the grid of ``image``."""
        shared = {each.name: getattr(task, each.name) for each in fields(SegmentationTask)}
        inner = replace(task, probabilities="float32", uncertainty=False, mask=None)
        instances = task.instances and task.instances.enlarged(steps)
        shared |= {"image": image, "mask": mask, "instances": instances}
        return cls(**shared, inner=inner, steps=steps)

    @property
    def computes_whole_blocks(self) -> bool:
        return True

    def fingerprint(self) -> dict[str, Any]:
        return self.inner.fingerprint() | {"resampling": self.inner.image.fingerprint()["pixels"]}

    def notes(self) -> dict[str, Any]:
        return self.inner.notes() | super().notes() | {"resampled_by": list(self.steps)}

    def parameters(self) -> Any:
        return self.inner.parameters()

    def memory(self, usual: MemoryModel) -> MemoryModel:
        inner, steps = self._runner.work(), self._back.inverse().steps
        halo = tuple(math.ceil((n + 1) * step) for n, step in zip(inner.halo, steps, strict=True))
        channels = max(len(self.inner.channels), len(self.decision.output_classes))
        return replace(
            usual,
            halo=halo,
            working_bytes=inner.working_bytes and partial(_at_steps, inner.working_bytes, steps),
            read_bytes=(inner.read_bytes + inner.block_bytes) / math.prod(steps),
            block_bytes=usual.block_bytes + (self.mask is not None) * usual.read_bytes,
            scratch_bytes=inner.scratch_bytes + 4 * _FLOATS_OF_A_PIECE * channels * PIECE_VOXELS,
        )

    def on_sample(self, sample: Image) -> Self:
        inner = self.inner.on_sample(resampled(sample, self.steps))
        return replace(self, image=sample, mask=None, inner=inner)

    @property
    def needs_estimates(self) -> bool:
        return self.inner.needs_estimates

    def placeholder_estimates(self) -> Estimates:
        return self.inner.placeholder_estimates()

    def estimate(self, cluster: Callable[[], Client], region: Region) -> Estimates:
        return self.inner.estimate(cluster, self._back.source_box(region))

    def with_estimates(self, estimates: Estimates) -> Self:
        return replace(self, inner=self.inner.with_estimates(estimates))

    def compute(self, piece: Piece) -> list[np.ndarray]:
        back, region = self._back, piece.region
        keep = None if piece.mask is None else piece.mask[piece.inner.slices]
        under, coarse = back.source_box(region), self._inner_results(piece, keep)
        specs = self.outputs()
        results = [np.zeros((spec.n_channels or 1, *region.shape), spec.dtype) for spec in specs]
        for box in back.pieces(region):
            here, source = box.relative_to(region).slices, back.source_box(box).relative_to(under)
            if np.any(where := True if keep is None else keep[here]):
                found = self._interpolated([values[:, *source.slices] for values in coarse], box)
                for result, values in zip(results, found, strict=True):
                    np.copyto(result[:, *here], values, where=where)
        return results

    @property
    def _back(self) -> Resize:
        return Resize.of(self.image.spatial_shape, self.steps).inverse()

    @property
    def _runner(self) -> TaskRunner:
        return TaskRunner(self.inner, OutputRegion.of(self.inner.image))

    def _inner_results(self, piece: Piece, keep: np.ndarray | None) -> list[np.ndarray]:
        own, _ = self._runner.read(Block(piece.frame, {0: self._back.source_box(piece.region)}))
        assert own is not None
        if keep is not None:
            own = replace(own, mask=(needed := np.zeros(own.box.shape, bool)))
            needed[own.inner.slices] = self._back.needed(keep, piece.region)
        return list(self._runner.results_of(own))

    def _interpolated(self, coarse: list[np.ndarray], box: Region) -> list[np.ndarray]:
        """The outputs in ``box``, from the inner task's under it."""
        back, decision, (scores, labels, *more) = self._back, self.decision, coarse
        scores = np.minimum(back.interpolate(scores, box), 1, order="C")
        before = np.full(box.shape, decision.background, decision.label_dtype)
        if 0 not in decision.classes:  # so 0 marks the voxels that were skipped, near NaN
            before[back.interpolate(labels[0] == 0, box) > 0] = 0
        results = [decision.relabel(scores, before)[None]]
        results += [np.rint(back.interpolate(values, box)).astype(values.dtype) for values in more]
        if self.probabilities == "uint8":
            to_bytes(scores.ravel(), (scores := np.empty(scores.shape, np.uint8)).ravel())
        return (
            results if self.probabilities == "none" else self.with_uncertainty([scores, *results])
        )


def _at_steps(n_bytes: Callable[[Shape], int], steps: Sequence[float], block: Shape) -> int:
    """``n_bytes`` of a ``block`` of the image once it is resampled."""
    return n_bytes(tuple(math.ceil(n / step) for n, step in zip(block, steps, strict=True)))
