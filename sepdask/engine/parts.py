"""Which of a stage's shards a run takes, and their grouping into blocks."""

import itertools
import re
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from sepdask.engine.job import Block
from sepdask.errors import InputError
from sepdask.geometry import Shape
from sepdask.io.output.arrays import ShardGrid


@dataclass(frozen=True)
class Part:
    """One of ``count`` runs of consecutive shards, which no block shape or cluster changes."""

    index: int
    count: int

    @classmethod
    def parse(cls, text: object) -> "Part":
        match = re.fullmatch(r"(\d{1,18})/(\d{1,18})", text) if isinstance(text, str) else None
        if not match or int(match[1]) >= int(match[2]):
            raise InputError(
                f"part is {text!r}, but must be 'I/N' with I from 0 to N - 1: "
                "four parts are '0/4', '1/4', '2/4' and '3/4'."
            )
        return cls(int(match[1]), int(match[2]))

    def __str__(self) -> str:
        return f"{self.index}/{self.count}"

    def of(self, shards: ShardGrid) -> range:
        start, stop = (i * len(shards) // self.count for i in (self.index, self.index + 1))
        return range(start, stop)


WHOLE = Part(0, 1)


def shards_by_block(shards: ShardGrid, block: Shape, wanted: range) -> Iterator[list[int]]:
    """Yield the numbers of the ``wanted`` shards in each block that has any."""
    counts, per_frame = shards.space.counts, len(shards.space)
    sides = [b // s for b, s in zip(block, shards.space.cell, strict=True)]
    per_slab = per_frame // counts[0] * sides[0]
    for frame in range(wanted.start // per_frame, -(-wanted.stop // per_frame)):
        starts = [range(0, count, side) for count, side in zip(counts, sides, strict=True)]
        # A part visits only the slabs of blocks that it touches.
        first, stop = (max(end - frame * per_frame, 0) for end in (wanted.start, wanted.stop))
        starts[0] = starts[0][first // per_slab : -(-stop // per_slab)]
        for start in itertools.product(*starts):
            ranges = (range(a, min(a + n, c)) for a, n, c in zip(start, sides, counts, strict=True))
            numbers = (shards.number(frame, index) for index in itertools.product(*ranges))
            if found := [number for number in numbers if number in wanted]:
                yield found


def unfinished_blocks(
    shards: ShardGrid, block: Shape, wanted: range, done: np.ndarray
) -> Iterator[Block]:
    """Yield the blocks that have ``wanted`` shards which are not ``done``, with only those."""
    per_frame = len(shards.space)
    for numbers in shards_by_block(shards, block, wanted):
        if todo := {n: shards.locate(n)[1] for n in numbers if not done[n]}:
            yield Block(numbers[0] // per_frame, todo)
