"""Find which pieces touch across the faces, edges and corners of shards."""

from __future__ import annotations

import itertools
from collections.abc import Iterator

import numpy as np

from sepdask.engine.job import Block
from sepdask.engine.packs import Packs
from sepdask.geometry import Shape
from sepdask.io.output.packs import Pack, pack

PIECE_BITS = 32
"""A piece's key is its index in these low bits, under the number of its shard in the frame."""

# For a step along an axis, this side's and the other side's voxels: across shards, and within.
_ACROSS = {1: (np.s_[-1:], np.s_[:1]), -1: (np.s_[:1], np.s_[-1:])}
_ALONG = {1: (np.s_[:-1], np.s_[1:]), -1: (np.s_[1:], np.s_[:-1]), 0: (np.s_[:], np.s_[:])}


def find_links(pieces: Packs, connectivity: int, block: Block) -> Iterator[list[np.ndarray]]:
    """For each shard, pairs of keys: one of its pieces, and one of a later shard."""
    shards = pieces.record.shards
    for (number, shard), own in zip(block.shards.items(), pieces.each(block.shards), strict=True):
        index, counts = np.array(shards.index(shard)), shards.space.counts
        later = {
            shards.number(block.frame, tuple((index + step).tolist())): (0, *step)[-3:]
            for step in _steps(len(index), connectivity)
            if step > (0,) * len(step) and ((index + step >= 0) & (index + step < counts)).all()
        }
        links = [np.empty((0, 2), np.int64)]
        if len(own["first"]):
            for (other, step), theirs in zip(later.items(), pieces.each(later), strict=True):
                bases = np.array([number, other]) % len(shards.space) << PIECE_BITS
                links.append(bases + _touching(own, theirs, step, connectivity))
        yield [pack({"links": np.concatenate(links)})]


def _steps(ndim: int, connectivity: int) -> list[Shape]:
    every = itertools.product((-1, 0, 1), repeat=ndim)
    return [step for step in every if np.count_nonzero(step) <= connectivity]


def _touching(own: Pack, theirs: Pack, step: Shape, connectivity: int) -> np.ndarray:
    """Return the pairs of touching pieces of one class in two shards, ``step`` apart."""
    first = step.index(1)
    faces, found = (own[f"high{first}"], theirs[f"low{first}"]), []
    for move in _steps(3, connectivity):
        if any(across and across != way for across, way in zip(step, move, strict=True)):
            continue
        cuts = [
            (_ACROSS if across else _ALONG)[way] for across, way in zip(step, move, strict=True)
        ]
        here, there = (face[*(cut[side] for cut in cuts)] for side, face in enumerate(faces))
        both = (here != 0) & (there != 0)
        pairs = (here[both] - 1).astype(np.int64) << PIECE_BITS | there[both] - 1
        found.append(pairs[np.diff(pairs, prepend=-1) != 0])
    mine, others = np.divmod(np.unique(np.concatenate(found)), 1 << PIECE_BITS)
    return np.column_stack([mine, others])[own["class"][mine] == theirs["class"][others]]
