"""Find which pieces of different shards are one object."""

from __future__ import annotations

import itertools
from collections.abc import Iterator

import numpy as np

from sepdask.engine.job import Block
from sepdask.engine.packs import Packs
from sepdask.geometry import Region, Shape
from sepdask.io.output.packs import pack
from sepdask.kernels.morphology.components import Runs

PIECE_BITS = 32
"""A piece's key is its index in these low bits, under the number of its shard in the frame."""

# For a step along an axis, this side's and the other side's voxels.
_ALONG = {1: (np.s_[:-1], np.s_[1:]), -1: (np.s_[1:], np.s_[:-1]), 0: (np.s_[:], np.s_[:])}


def find_links(runs: Packs, connectivity: int, block: Block) -> Iterator[list[np.ndarray]]:
    """For each shard, pairs of keys: one of its pieces, and a touching one of a later shard."""
    shards = runs.record.shards
    for (number, shard), stored in zip(block.shards.items(), runs.each(block.shards), strict=True):
        index, counts = np.array(shards.index(shard)), shards.space.counts
        own, later = Runs.of_arrays(stored), {}
        for step in _steps(len(index), connectivity):
            is_inside = ((index + step >= 0) & (index + step < counts)).all()
            way = (0, *step)[-3:]
            if way > (0, 0, 0) and is_inside and (side := _side(own, way)).any():
                later[shards.number(block.frame, tuple((index + step).tolist()))] = way, side
        links = [np.empty((0, 2), np.int64)]
        for (other, (step, side)), stored in zip(later.items(), runs.each(later), strict=True):
            theirs = Runs.of_arrays(stored)
            pairs = _touching(side, _side(theirs, tuple(-n for n in step)), step, connectivity)
            pairs = pairs[own.values[pairs[:, 0]] == theirs.values[pairs[:, 1]]]
            links.append((np.array([number, other]) % len(shards.space) << PIECE_BITS) + pairs)
        yield [pack({"links": np.concatenate(links)})]


def follow_ends(pieces: Packs, runs: Packs, block: Block) -> Iterator[list[np.ndarray]]:
    """For each shard, pairs of keys: one of its basins, and that of the voxel where it ends."""
    space, first = runs.record.shards.space, runs.of_frame(block.frame)[0]
    cell, counts = (1, *space.cell)[-3:], (1, *space.counts)[-3:]
    for number, own in zip(block.shards, pieces.each(block.shards), strict=True):
        indices, ends = np.divmod(own["ends"], cell)
        owners = np.ravel_multi_index(tuple(indices.T), counts)
        links = np.column_stack(
            [(number - first << PIECE_BITS) + own["leaving"], owners << PIECE_BITS]
        )
        others = np.unique(owners).tolist()
        for other, stored in zip(others, runs.each(first + n for n in others), strict=True):
            links[owners == other, 1] += Runs.of_arrays(stored).at(ends[owners == other])
        yield [pack({"links": links})]


def _side(runs: Runs, step: Shape) -> np.ndarray:
    """The face, edge or corner that looks along ``step``, with the pieces counted from 1."""
    start = tuple(n - 1 if way > 0 else 0 for way, n in zip(step, runs.shape, strict=True))
    stop = tuple(1 if way < 0 else n for way, n in zip(step, runs.shape, strict=True))
    return runs.paint(np.arange(1, len(runs) + 1, dtype=np.uint32), Region(start, stop))


def _steps(ndim: int, connectivity: int) -> list[Shape]:
    every = itertools.product((-1, 0, 1), repeat=ndim)
    return [step for step in every if np.count_nonzero(step) <= connectivity]


def _touching(own: np.ndarray, theirs: np.ndarray, step: Shape, connectivity: int) -> np.ndarray:
    """Return the pairs of pieces that touch in the facing sides of two shards, ``step`` apart."""
    found = []
    for move in _steps(3, connectivity):
        if any(across and across != way for across, way in zip(step, move, strict=True)):
            continue
        cuts = [_ALONG[0 if across else way] for across, way in zip(step, move, strict=True)]
        here, there = (face[*(cut[i] for cut in cuts)] for i, face in enumerate((own, theirs)))
        both = (here != 0) & (there != 0)
        pairs = (here[both] - 1).astype(np.int64) << PIECE_BITS | there[both] - 1
        found.append(pairs[np.diff(pairs, prepend=-1) != 0])
    return np.column_stack(np.divmod(np.unique(np.concatenate(found)), 1 << PIECE_BITS))
