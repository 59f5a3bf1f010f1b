"""What a worker does with a block of `segment`."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from sepdask.engine.job import Block
from sepdask.engine.output_region import OutputRegion
from sepdask.engine.planning.memory import MemoryModel, TimingSample
from sepdask.errors import InputError
from sepdask.geometry import Region, Shape
from sepdask.io.image.coarse_masks import is_known_outside
from sepdask.io.image.image import Image, read_mask
from sepdask.jobs.segment.output import Contents
from sepdask.kernels.padding import Padding, read_filled
from sepdask.models.classifiers.deep import DeepClassifier
from sepdask.models.constant_tiles import classify_varying
from sepdask.models.features import NotFiniteError
from sepdask.models.model import Model

# Flags for each voxel: finite in a channel, not finite in any, near those, and kept.
_NAN_BYTES = 4


@dataclass(frozen=True)
class Segmenter:
    """``channels`` are those of the image that feed the model."""

    image: Image
    mask: Image | None
    model: Model
    channels: tuple[int, ...]
    contents: Contents
    preview: OutputRegion
    skip_nan: bool
    padding: Padding | None = None

    @property
    def halo(self) -> Shape:
        """A 2D model needs nothing of the slices around."""
        return (0, *self.model.halo)[-len(self.image.spatial_axes) :]

    @property
    def work(self) -> MemoryModel:
        def on(sample: Image) -> Segmenter:
            return replace(self, image=sample, mask=None, preview=OutputRegion.of(sample))

        work = MemoryModel.of(
            TimingSample(self.image, lambda sample: on(sample).compute),
            self.mask,
            self.model,
            channels=self.channels,
            halo=self.halo,
            written_bytes=self.contents.voxel_bytes,
        )
        read_bytes = work.read_bytes + self.skip_nan * _NAN_BYTES
        scratch = work.scratch_bytes
        if isinstance(classifier := self.model.classifier, DeepClassifier):
            shape = self.image.spatial_shape[-len(self.model.axes) :]
            scratch += classifier.scratch_bytes(self.model.features, shape)
        return self.preview.share_of(replace(work, read_bytes=read_bytes, scratch_bytes=scratch))

    def compute(self, block: Block) -> Iterator[list[np.ndarray]]:
        """Read the box around the shards that touch the mask, and classify one at a time."""
        block = self.preview.in_image(block)
        keeps = self._kept(block)
        shape, data = self.image.spatial_shape, None
        for number, shard in block.shards.items():
            if number not in keeps:
                arrays = self.contents.arrays
                yield [np.broadcast_to(t.type(0), (n, *shard.shape)) for n, t in arrays]
                continue
            if data is None:
                wanted = Block(block.frame, {n: block.shards[n] for n in keeps})
                outer = wanted.region.grown(self.halo, shape)
                read = partial(self.image.read, channels=self.channels, frame=block.frame)
                data, is_padding = read_filled(self.padding, read, outer, shape)
            padded = None if is_padding is None else is_padding[shard.relative_to(outer).slices]
            yield self._results(data, outer, shard, keeps[number], padded, block.frame)

    def _kept(self, block: Block) -> dict[int, np.ndarray | None]:
        """The mask of each shard that is not wholly outside it; None where all is inside."""
        if self.mask is None:
            return dict.fromkeys(block.shards)
        region = block.region
        if is_known_outside(self.mask, region, block.frame):
            return {}
        mask = read_mask(self.mask, region, block.frame)
        parts = {n: mask[shard.relative_to(region).slices] for n, shard in block.shards.items()}
        return {n: None if part.all() else part for n, part in parts.items() if part.any()}

    def _results(
        self,
        data: np.ndarray,
        outer: Region,
        shard: Region,
        keep: np.ndarray | None,
        padded: np.ndarray | None,
        frame: int,
    ) -> list[np.ndarray]:
        region = shard.relative_to(outer)
        if self.skip_nan and data.dtype.kind == "f":
            keep = self._away_from_nan(data, region, keep)
        classify = self._classify if len(self.halo) == len(self.model.halo) else self._by_slice
        try:
            if padded is None:
                return self.contents.completed(classify(data, region, keep))
            results = classify(data, region, ~padded if keep is None else keep & ~padded)
        except NotFiniteError as error:
            time = frame if "t" in self.image.axes else None
            raise InputError(
                f"{error.within(self.image.name, outer.start, time)} With --skip-nan "
                "(skip_nan=True), such places count as outside the mask."
            ) from None
        where = padded if keep is None else padded & keep
        return self.contents.completed(self.contents.with_background(results, where))

    def _away_from_nan(
        self, data: np.ndarray, region: Region, keep: np.ndarray | None
    ) -> np.ndarray | None:
        context = region.grown(self.halo, data.shape[1:])
        bad = np.zeros(context.shape, bool)
        for channel in data:
            bad |= ~np.isfinite(channel[context.slices])
        if not bad.any():
            return keep
        from scipy.ndimage import maximum_filter  # slow to import, and seldom needed

        size = [2 * reach + 1 for reach in self.halo]
        near = maximum_filter(bad, size, mode="constant")
        clean = ~near[region.relative_to(context).slices]
        return clean if keep is None else clean & keep

    def _classify(
        self, data: np.ndarray, region: Region, keep: np.ndarray | None
    ) -> list[np.ndarray]:
        probabilities, threshold = self.contents.probabilities, self.contents.decision.threshold
        return classify_varying(self.model, data, region, probabilities, keep, threshold)

    def _by_slice(
        self, data: np.ndarray, region: Region, keep: np.ndarray | None
    ) -> list[np.ndarray]:
        plain = replace(self.contents, uncertainty=False)
        results = [np.empty((n, *region.shape), dtype) for n, dtype in plain.arrays]
        plane = Region(region.start[1:], region.stop[1:])
        for i, z in enumerate(range(region.start[0], region.stop[0])):
            try:
                found = self._classify(data[:, z], plane, None if keep is None else keep[i])
            except NotFiniteError as error:
                raise NotFiniteError((z, *error.position)) from None
            for result, values in zip(results, found, strict=True):
                result[:, i] = values
        return results
