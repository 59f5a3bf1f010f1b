"""Coarser levels of an output: each is one more stage, which reads the level before it."""

import itertools
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from sepdask.engine.job import Block, Stage
from sepdask.engine.planning.memory import MemoryModel
from sepdask.engine.worker import checked_file, on_output
from sepdask.geometry import Grid, Region, Shape, round_up
from sepdask.io.image.image import Image
from sepdask.io.output.arrays import OutputArray, StoredChunks
from sepdask.io.output.folder import OutputFolder
from sepdask.io.output.record import Record
from sepdask.kernels import buffers
from sepdask.kernels.boxes import copy_box
from sepdask.kernels.downsample import Rule
from sepdask.storage.access import store_of
from sepdask.storage.ranges import FETCH_MEMORY

# The longest side of the last level, by the number of spatial axes.
_MAX_LAST_SIDE = {2: 512, 3: 256}


_building_in: ContextVar[OutputFolder] = ContextVar("building_in")


@contextmanager
def building_in(folder: OutputFolder) -> Iterator[None]:
    """Make the stages that are built meanwhile read earlier stages from ``folder``."""
    token = _building_in.set(folder)
    try:
        yield
    finally:
        _building_in.reset(token)


@dataclass(frozen=True)
class Pyramid:
    """The levels of an output. ``steps`` are the factors from each level to the next."""

    steps: tuple[Shape, ...]

    @property
    def folder(self) -> OutputFolder:
        """Where the stages that are being built write: the output, or its replacement."""
        return _building_in.get()

    @classmethod
    def of(cls, image: Image) -> "Pyramid":
        """Return the levels for an output with the shape and voxel size of ``image``."""
        shape = image.spatial_shape
        voxel = [abs(size) or 1.0 for size in image.voxel_size or (1.0,) * len(shape)]
        steps: list[Shape] = []
        while max(shape) > _MAX_LAST_SIDE[len(shape)]:
            steps.append(_factors(shape, voxel))
            shape = Grid(shape, steps[-1]).counts
            voxel = [size * factor for size, factor in zip(voxel, steps[-1], strict=True)]
        return cls(tuple(steps))

    def stages(self, first: Stage, rules: Sequence[Sequence[Rule]]) -> list[Stage]:
        """Return ``first`` and a stage for each coarser level.

        ``rules[i][c]`` downsamples channel c of array i. Arrays with no rules have no levels.
        """
        stages = [first]
        for level, factors in enumerate(self.steps, start=1):
            finer = stages[-1]
            arrays = tuple(_coarser(array, level, factors) for array in finer.arrays[: len(rules)])
            downsampler = _Downsampler(self.folder, finer.record, factors, rules)
            name = f"level{level}"
            work = _work(arrays, self.folder)
            stages.append(Stage(name, arrays, work, downsampler.compute, finer.name, factors))
        return stages


def _factors(shape: Shape, voxel: Sequence[float]) -> Shape:
    """Return a level's factors: only the finer axes are halved until voxels are about isotropic."""
    finest = min(size for size, n in zip(voxel, shape, strict=True) if n > 1)
    waits = (n == 1 or size > math.sqrt(2) * finest for size, n in zip(voxel, shape, strict=True))
    return tuple(1 if wait else 2 for wait in waits)


def _coarser(array: OutputArray, level: int, factors: Shape) -> OutputArray:
    """Return the next level of ``array``, with the same chunks and shards as far as they fit."""
    shape = Grid(array.spatial_shape, factors).counts
    chunk = tuple(map(min, array.layout.chunk, shape))
    shard = tuple(map(min, array.layout.shard, map(round_up, shape, chunk)))
    path = f"{array.path.rpartition('/')[0]}/{level}".lstrip("/")
    layout = replace(array.layout, chunk=chunk, shard=shard)
    return replace(array, path=path, spatial_shape=shape, layout=layout)


def _work(arrays: Sequence[OutputArray], folder: OutputFolder) -> MemoryModel:
    """Return a level's memory model: one shard of results, and one file of the finer level."""
    first = arrays[0]
    voxel_bytes = [array.n_channels * array.dtype.itemsize for array in arrays]
    return MemoryModel(
        shape=first.spatial_shape,
        n_frames=first.n_frames,
        input_chunk=first.layout.shard,
        halo=(0,) * len(first.spatial_shape),
        read_bytes=0,
        written_bytes=sum(voxel_bytes),
        scratch_bytes=math.prod(first.layout.shard) * max(voxel_bytes)
        + (FETCH_MEMORY if store_of(folder) else 0),
    )


@dataclass(frozen=True)
class _Downsampler:
    """Decodes the finer level a chunk at a time, and halves each while it is in the cache."""

    folder: OutputFolder
    finer: Record
    factors: Shape
    rules: Sequence[Sequence[Rule]]

    def compute(self, block: Block) -> Iterator[list[np.ndarray]]:
        arrays = range(len(self.rules))
        files = self._files(block)
        for shard in block.shards.values():
            yield [self._downsampled(i, shard, block.frame, files) for i in arrays]

    def _files(self, block: Block) -> Iterator[bytes]:
        """Yield the finer level's files in the order of use, so that a store can prefetch them."""
        wanted = [
            (which, number)
            for shard in block.shards.values()
            for which, array in enumerate(self.finer.arrays[: len(self.rules)])
            for part in self._cut(self._under(shard), array.layout.shard)
            for number in self._shards_in(part, block.frame)
        ]
        numbers = list({number for _, number in wanted})
        look_up = partial(self.finer.entry, self.folder)
        found = on_output(self.folder, lambda: list(self.folder.each(look_up, numbers)))
        entries = dict(zip(numbers, found, strict=True))
        sized = [(which, n, entries[n]) for which, n in wanted]
        return self.folder.each(
            lambda file: checked_file(self.folder, self.finer, *file),
            sized,
            lambda file: file[2][file[0]][0] if file[2] else 0,
        )

    def _under(self, shard: Region) -> Region:
        start = tuple(map(math.prod, zip(shard.start, self.factors, strict=True)))
        stop = map(math.prod, zip(shard.stop, self.factors, strict=True))
        return Region(start, tuple(map(min, stop, self.finer.arrays[0].spatial_shape)))

    def _downsampled(
        self, which: int, shard: Region, frame: int, stored: Iterator[bytes]
    ) -> np.ndarray:
        array = self.finer.arrays[which]
        result = buffers.zeros((array.n_channels, *shard.shape), array.dtype)
        under = self._under(shard)
        for part in self._cut(under, array.layout.shard):
            files = {number: next(stored) for number in self._shards_in(part, frame)}
            if not any(files.values()):
                continue
            chunks = StoredChunks(array, files, frame)
            for piece in self._cut(part, array.layout.chunk):
                spans = zip(piece.start, piece.stop, self.factors, shard.start, strict=True)
                here = [slice(a // f - first, -(-b // f) - first) for a, b, f, first in spans]
                for channel, rule in enumerate(self.rules[which]):
                    if (values := chunks.values(channel, piece)) is not None:
                        copy_box(rule(values, self.factors), result[channel][*here])
            del files, chunks, values  # or they would be held while the next are read
        return result

    def _cut(self, region: Region, cell: Shape) -> Iterator[Region]:
        """Split ``region`` into cells, or pairs of cells along axes where their length is odd."""
        even = tuple(map(math.lcm, cell, self.factors))
        return region.cells(even)

    def _shards_in(self, region: Region, frame: int) -> list[int]:
        shards = self.finer.shards
        stop = Grid(region.stop, shards.space.cell).counts
        indices = itertools.product(*map(range, shards.index(region), stop))
        return [shards.number(frame, index) for index in indices]
