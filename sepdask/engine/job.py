"""What a job gives the engine: stages, each of which computes blocks."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from sepdask.engine.planning.memory import MemoryModel
from sepdask.geometry import Region, Shape
from sepdask.io.image.image import Image
from sepdask.io.output.arrays import OutputArray, ShardLayout
from sepdask.io.output.record import Record


@dataclass(frozen=True)
class Block:
    """One task's work: the unfinished ``shards`` (by number) of a box of them, in one frame."""

    frame: int
    shards: dict[int, Region]

    @property
    def region(self) -> Region:
        """The least box around the shards."""
        starts = zip(*(shard.start for shard in self.shards.values()), strict=True)
        stops = zip(*(shard.stop for shard in self.shards.values()), strict=True)
        return Region(tuple(map(min, starts)), tuple(map(max, stops)))

    @property
    def voxels(self) -> int:
        return sum(shard.size for shard in self.shards.values())


@dataclass(frozen=True)
class Stage:
    """A blockwise map into ``arrays``, which share a grid of shards.

    ``compute`` runs on the workers. For each of a block's shards in turn, it yields one
    (C, *shard.shape) array for each of ``arrays``. A pyramid level names the stage that it
    reads (``source``), and its downsampling along each spatial axis (``factors``). A reduction
    takes each frame as one block, and reads only what earlier stages packed. ``name`` is stored
    in the output. Progress shows ``title`` in its place, if there is one.
    """

    name: str
    arrays: tuple[OutputArray, ...]
    work: MemoryModel
    compute: Callable[[Block], Iterator[Sequence[np.ndarray]]]
    source: str | None = None
    factors: Shape | None = None
    is_reduction: bool = False
    title: str | None = None

    @property
    def record(self) -> Record:
        return Record(self.name, self.arrays, self.source, self.factors)

    def wanted_block(self, given: Shape | None) -> Shape | None:
        """The user's block is for the image itself, not for what is made from the results."""
        return self.work.shape if self.is_reduction else None if self.source else given

    def with_file_buffer(self) -> "Stage":
        """Without shards, a whole file is packed or unpacked at once, which takes more memory."""
        layout, work = self.arrays[0].layout, self.work
        if layout.form.has_shards:
            return self
        scratch = work.scratch_bytes + math.prod(layout.chunk) * work.written_bytes
        return replace(self, work=replace(work, scratch_bytes=scratch))


@dataclass(frozen=True)
class Job:
    """``fingerprint`` names all that decides the output's values; ``work`` decides its layout.

    For a shard layout, ``build`` gives the stages in order, and each group's attributes by path.
    ``inputs`` are what the workers read.
    """

    fingerprint: dict[str, Any]
    work: MemoryModel
    build: Callable[[ShardLayout], tuple[list[Stage], dict[str, dict[str, Any]]]]
    inputs: Sequence[Image | None] = ()
