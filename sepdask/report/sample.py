"""A bounded sample of an output's finest level, from its finished shards."""

from dataclasses import dataclass

import numpy as np

from sepdask.geometry import Grid, Region, random_boxes, round_up
from sepdask.io.image.image import Image
from sepdask.io.output.arrays import OutputArray

MAX_VOXELS = 2**27
_MAX_PIECES = 2048
_PIECE = {2: 512, 3: 64}

Piece = tuple[int, Region]  # a frame, and a box in it


@dataclass(frozen=True)
class ReportSample:
    """Random boxes (``pieces``), without repeats, that are the share ``coverage`` of all."""

    pieces: list[Piece]
    coverage: float

    @classmethod
    def of(cls, array: OutputArray, done: np.ndarray, seed: int) -> "ReportSample":
        shards, finished = array.shards, np.flatnonzero(done)
        whole = tuple(map(min, array.layout.shard, array.spatial_shape))
        side = _PIECE[len(whole)]
        # Whole chunks, where those are not huge, so that little is decoded in vain.
        piece = tuple(min(round_up(side, chunk), 2 * side) for chunk in array.layout.chunk)
        cells = Grid(whole, piece)
        slots = len(finished) * len(cells)
        wanted = min(slots, MAX_VOXELS // cells[0].size, _MAX_PIECES)
        pieces = []
        drawn = random_boxes(cells, wanted, n_frames=len(finished), seed=seed)
        for number, cell in sorted(drawn, key=lambda pair: (pair[0], pair[1].start)):
            frame, shard = shards.locate(int(finished[number]))
            box = cell.shifted(shard.start)
            # A shard at the edge is short, and some of its slots are empty.
            box = Region(box.start, tuple(map(min, box.stop, shard.stop)))
            if min(box.shape) > 0:
                pieces.append((frame, box))
        return cls(pieces, wanted / slots if slots else 1)

    @property
    def is_everything(self) -> bool:
        return self.coverage == 1

    def class_counts(self, labels: Image, values: list[int]) -> np.ndarray:
        """Return how often each of ``values`` occurs in each piece, with a row a piece."""
        boxes = (labels.read(box, frame=frame) for frame, box in self.pieces)
        counts = [[np.count_nonzero(box == value) for value in values] for box in boxes]
        return np.array(counts, np.int64).reshape(-1, len(values))

    def fractions(self, counts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return each column's share, and its standard error under cluster sampling."""
        sizes, n = counts.sum(axis=1, keepdims=True), len(counts)
        shares = counts.sum(axis=0) / sizes.sum()
        variance = np.square(counts - shares * sizes).sum(axis=0) / max(n - 1, 1)
        return shares, np.sqrt((1 - self.coverage) * variance / n) / sizes.mean()
