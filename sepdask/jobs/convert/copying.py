"""What a worker does with a block of `convert`."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from sepdask.engine.job import Block
from sepdask.engine.planning.memory import MemoryModel, TimingSample
from sepdask.io.image.image import Image
from sepdask.io.image.views import underlying
from sepdask.io.output.arrays import OutputArray, ShardLayout
from sepdask.io.readers.pictures import PictureReader

SHARD_BYTES = 128 * 2**20
"""What a default shard may hold, for jobs that write many channels."""


@dataclass(frozen=True)
class Copying:
    """Reads ``image`` as it is. ``work`` is what that takes."""

    image: Image
    work: MemoryModel

    @classmethod
    def of(cls, image: Image) -> "Copying":
        work = MemoryModel.of(
            TimingSample(image, lambda sample: cls.of(sample).compute),
            None,
            None,
            channels=range(image.n_channels),
            halo=(0,) * len(image.spatial_shape),
            written_bytes=image.n_channels * image.dtype.itemsize,
        )
        work = replace(work, shard_bytes=SHARD_BYTES, is_conversion=True)
        pixels = underlying(image.stored.pixels)
        if isinstance(pixels, PictureReader):  # which every process that reads it decodes whole
            whole = math.prod(pixels.shape) * pixels.dtype.itemsize
            work = replace(work, input_chunk=work.shape, chunk_bytes=whole)
        return cls(image, work)

    def array(self, tiling: ShardLayout) -> OutputArray:
        image = self.image
        counts = image.n_frames, image.n_channels
        return OutputArray("0", image.dtype, image.axes, *counts, image.spatial_shape, tiling)

    def compute(self, block: Block) -> Iterator[Sequence[np.ndarray]]:
        box = block.region
        data = self.image.read(box, frame=block.frame)
        for shard in block.shards.values():
            yield [data[:, *shard.relative_to(box).slices]]
