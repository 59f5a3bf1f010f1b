"""Compute how much a stage reads, and how much memory it needs, from the shape of a block."""

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any

from sepdask.cluster.resources import LARGEST_PLUGIN, RUNTIME_MEMORY, Capacity, pickled_size
from sepdask.geometry import Shape, round_up
from sepdask.io.image.image import Image
from sepdask.io.image.views import underlying
from sepdask.io.readers.arrays import MemoryReader
from sepdask.io.readers.zarr.reader import ZarrReader
from sepdask.storage.access import store_of
from sepdask.storage.ranges import FETCH_MEMORY

_SCRATCH = 24 * 2**20
# As stored, without its checksum, and decoded.
_CHUNK_COPIES = 3
# The message that brought it, the model, and a forest's tables with what it takes to make them.
_MODEL_COPIES = 4


@dataclass(frozen=True)
class TimingSample:
    """How to time a stage: ``compute_on(sample)`` is its ``compute`` for a piece of ``image``."""

    image: Image
    compute_on: Callable[[Image], Callable[..., Any]]


@dataclass(frozen=True)
class MemoryModel:
    """A stage's memory needs. ``read_bytes`` and ``written_bytes`` are per voxel, all channels.

    ``chunk_bytes`` is the largest decoded chunk, if that is more than ``input_chunk`` implies.
    A worker holds the model, and the inputs that are arrays in memory, once for all its tasks.
    """

    shape: Shape
    n_frames: int
    input_chunk: Shape
    halo: Shape
    read_bytes: float
    written_bytes: int
    block_bytes: float = 0  # held for each voxel of a block, but not of its halo
    # What computing a block of some shape takes besides.
    working_bytes: Callable[[Shape], int] | None = field(default=None, compare=False, repr=False)
    chunk_bytes: int = 0
    model_bytes: int = 0
    array_bytes: int = 0
    scratch_bytes: int = _SCRATCH
    within: Shape | None = None  # the image's shape, if ``shape`` is that of a box in it
    shard_bytes: int | None = None  # the most in a default shard, where channels may be many
    is_conversion: bool = False  # to which advice to convert is of no use
    timing_sample: TimingSample | None = field(default=None, compare=False, repr=False)

    @classmethod
    def of(
        cls,
        timing_sample: TimingSample,
        mask: Image | None,
        model: Any,
        *,
        channels: Sequence[int],
        halo: Shape,
        written_bytes: int,
        scratch_bytes: int = _SCRATCH,
    ) -> "MemoryModel":
        """Describe a stage that applies ``model`` to ``channels`` of an image."""
        image = timing_sample.image
        pixels = [source.stored.pixels for source in (image, mask) if source is not None]
        span = range(min(channels), max(channels) + 1)
        # Only our own reader of zarr decodes straight into the block.
        direct = isinstance(pixels[0], ZarrReader) and pixels[0].files is not None
        copies = 1 if direct and list(channels) == list(span) else 2
        mask_bytes = 0 if mask is None else mask.dtype.itemsize + 2
        arrays = [p.array.nbytes for p in map(underlying, pixels) if isinstance(p, MemoryReader)]
        is_remote = any(s is not None and store_of(s.location) for s in (image, mask))
        return cls(
            shape=image.spatial_shape,
            n_frames=image.n_frames,
            input_chunk=image.spatial_chunks,
            halo=halo,
            read_bytes=copies * len(span) * image.dtype.itemsize + mask_bytes,
            written_bytes=written_bytes,
            chunk_bytes=max(math.prod(p.chunks) * p.dtype.itemsize for p in pixels),
            model_bytes=pickled_size(model),
            array_bytes=sum(arrays),
            scratch_bytes=scratch_bytes + is_remote * FETCH_MEMORY,
            timing_sample=timing_sample,
        )

    @property
    def voxels(self) -> int:
        return self.n_frames * math.prod(self.shape)

    def read(self, block: Shape) -> int:
        """The voxels, with their halos, that are read for one frame in such blocks."""
        return math.prod(map(_decoded, self.shape, block, itertools.repeat(1), self.halo))

    def decoded(self, block: Shape) -> int:
        """The voxels that are decoded to read one frame in such blocks."""
        return math.prod(map(_decoded, self.shape, block, self.input_chunk, self.halo))

    def decode_overhead(self, block: Shape) -> float:
        return self.decoded(block) / math.prod(self.shape)

    @property
    def decoding_memory(self) -> int:
        chunk = self.chunk_bytes or math.ceil(math.prod(self.input_chunk) * self.read_bytes)
        return _CHUNK_COPIES * chunk

    def memory(self, block: Shape, shard: Shape) -> int:
        """A task's peak bytes: its block, plus a chunk being decoded or a shard being encoded."""
        axes = zip(map(min, block, self.shape), self.halo, self.within or self.shape, strict=True)
        read = math.prod(min(b + 2 * h, n) for b, h, n in axes)
        results = 2 * math.prod(map(min, shard, self.shape)) * self.written_bytes
        held = read * self.read_bytes + math.prod(map(min, block, self.shape)) * self.block_bytes
        if self.working_bytes:
            held += self.working_bytes(tuple(map(min, block, self.shape)))
        return math.ceil(held) + max(self.decoding_memory, results) + self.scratch_bytes

    def shared_memory(self, cluster: Capacity) -> int:
        arrays = 0 if cluster.in_process else self.array_bytes
        return _MODEL_COPIES * self.model_bytes + arrays + min(arrays, LARGEST_PLUGIN)

    def budget(self, cluster: Capacity) -> int:
        """The bytes that each task may use, after what a worker's tasks share."""
        return cluster.task_memory - self.shared_memory(cluster) // cluster.worker_threads

    def worker_memory(self, block: Shape, shard: Shape, cluster: Capacity) -> int:
        tasks = cluster.worker_threads * self.memory(block, shard)
        return RUNTIME_MEMORY + self.shared_memory(cluster) + tasks


@lru_cache(maxsize=1024)
def _decoded(length: int, step: int, chunk: int, halo: int) -> int:
    return sum(
        round_up(min(start + step + halo, length), chunk) - max(start - halo, 0) // chunk * chunk
        for start in range(0, length, step)
    )
