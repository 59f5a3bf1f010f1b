"""Copy blocks of an image, and of its label images."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from sepdask.engine.job import Block
from sepdask.engine.planning.memory import MemoryModel, TimingSample
from sepdask.io.image.image import Image
from sepdask.io.image.views import underlying
from sepdask.io.output.arrays import OutputArray, ShardLayout
from sepdask.io.readers.pictures import PictureReader

SHARD_BYTES = 128 * 2**20
"""The most that a default shard holds, for jobs that write many channels."""


@dataclass(frozen=True)
class Copying:
    """Copies ``image`` and its ``labels`` (by name) unchanged. ``work`` is the memory it takes."""

    image: Image
    work: MemoryModel
    labels: Mapping[str, Image] = field(default_factory=dict)

    @classmethod
    def of(cls, image: Image) -> "Copying":
        work = MemoryModel.of(
            TimingSample(image, lambda sample: cls.of(sample).compute),
            None,
            None,
            channels=range(image.n_channels),
            halo=(0,) * len(image.spatial_shape),
            written_bytes=_voxel_bytes(image),
        )
        work = replace(work, shard_bytes=SHARD_BYTES, is_conversion=True)
        pixels = underlying(image.stored.pixels)
        if isinstance(pixels, PictureReader):  # which every process that reads it decodes whole
            whole = math.prod(pixels.shape) * pixels.dtype.itemsize
            work = replace(work, input_chunk=work.shape, chunk_bytes=whole)
        return cls(image, work)

    def with_labels(self, labels: Mapping[str, Image]) -> "Copying":
        """Also copy these label images, which have the image's shape."""
        more, work = sum(map(_voxel_bytes, labels.values())), self.work
        read, written = work.read_bytes + 2 * more, work.written_bytes + more
        return Copying(self.image, replace(work, read_bytes=read, written_bytes=written), labels)

    @property
    def sources(self) -> list[Image]:
        return [self.image, *self.labels.values()]

    def arrays(self, layout: ShardLayout) -> tuple[OutputArray, ...]:
        """The output's array for each of `sources`."""
        paths, like = ["0", *(f"labels/{name}/0" for name in self.labels)], self.image
        arrays = []
        for path, source in zip(paths, self.sources, strict=True):
            axes = "t" * ("t" in like.axes) + "c" * ("c" in source.axes) + like.spatial_axes
            counts = like.n_frames, source.n_channels
            arrays.append(
                OutputArray(path, source.dtype, axes, *counts, like.spatial_shape, layout)
            )
        return tuple(arrays)

    def compute(self, block: Block) -> Iterator[Sequence[np.ndarray]]:
        box = block.region
        blocks = [source.read(box, frame=block.frame) for source in self.sources]
        for shard in block.shards.values():
            yield [data[:, *shard.relative_to(box).slices] for data in blocks]


def _voxel_bytes(image: Image) -> int:
    return image.n_channels * image.dtype.itemsize
