"""A bounded sample of an output's finest level, from its finished shards."""

import math
from dataclasses import dataclass

import numpy as np

from sepdask.geometry import Grid, Region
from sepdask.io.output_arrays import OutputArray
from sepdask.io.source import Source

MOST_VOXELS = 2**27
_MOST_PIECES = 2048
_PIECE = {2: 512, 3: 64}

Piece = tuple[int, Region]  # a frame, and a box in it


@dataclass(frozen=True)
class Sample:
    """``pieces`` are drawn evenly, without repeats, from ``population`` of them."""

    pieces: list[Piece]
    population: int

    @classmethod
    def of(cls, array: OutputArray, done: np.ndarray, seed: int) -> "Sample":
        shards, finished = array.shards, np.flatnonzero(done)
        whole = tuple(map(min, array.tiling.shard, array.spatial_shape))
        side = _PIECE[len(whole)]
        cells = Grid(
            whole, tuple(min(side * max(-(-c // side), 1), 4 * side) for c in array.tiling.chunk)
        )
        slots = len(finished) * len(cells)
        wanted = min(MOST_VOXELS // math.prod(map(min, cells.cell, whole)), _MOST_PIECES)
        drawn = np.random.default_rng(seed).choice(slots, min(max(wanted, 2), slots), replace=False)
        pieces = []
        for slot in np.sort(drawn).tolist():
            frame, shard = shards.locate(int(finished[slot // len(cells)]))
            box = cells[slot % len(cells)].shifted(shard.start)
            # A shard at the edge is short, and some of its slots are empty.
            box = Region(box.start, tuple(map(min, box.stop, shard.stop)))
            if min(box.shape) > 0:
                pieces.append((frame, box))
        return cls(
            pieces, len(pieces) * slots // max(len(drawn), 1) if slots > len(drawn) else len(pieces)
        )

    @property
    def is_everything(self) -> bool:
        return len(self.pieces) == self.population

    def class_counts(self, labels: Source, values: list[int]) -> np.ndarray:
        """(pieces, values)"""
        boxes = (labels.read(box, frame=frame) for frame, box in self.pieces)
        counts = [[np.count_nonzero(box == value) for value in values] for box in boxes]
        return np.array(counts, np.int64).reshape(-1, len(values))

    def fractions(self, counts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Each column's share, and its standard error as a ratio over a sample of clusters."""
        sizes, n = counts.sum(axis=1, keepdims=True), len(counts)
        shares = counts.sum(axis=0) / sizes.sum()
        variance = np.square(counts - shares * sizes).sum(axis=0) / max(n - 1, 1)
        return shares, np.sqrt((1 - n / self.population) * variance / n) / sizes.mean()
