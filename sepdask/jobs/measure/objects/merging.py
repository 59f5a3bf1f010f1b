"""Joins linked pieces, and numbers the components that are kept in the order of their first voxels.

It holds the pieces that have links, and those of one band: a row of shards along x. Within a
plane, all of a band's voxels come before the next band's, so counts are enough to place the rest.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from sepdask.engine.job import Block
from sepdask.engine.packs import Packs
from sepdask.errors import InputError
from sepdask.io.output.packs import Pack, pack
from sepdask.jobs.measure.objects.links import PIECE_BITS
from sepdask.jobs.measure.objects.pieces import Round
from sepdask.jobs.measure.objects.sizes import size_histogram

Arrays = dict[str, np.ndarray]

_SUMS: Mapping[str, np.ufunc] = {"first": np.minimum, "weight": np.add, "peak": np.maximum}


@dataclass(frozen=True)
class Merge:
    pieces: Packs
    links: Packs
    rule: Round

    def compute(self, block: Block) -> Iterator[list[np.ndarray]]:
        """For each shard: its pieces' ``ids`` (0 if dropped), and the whole frame's ``count`` of
        components and `size_histogram` of their weights."""
        frame = _Frame(self, block.frame)
        for number, found in frame.numbered():
            if number in block.shards:
                yield [pack(found)]


class _Frame:
    """Merges one frame. A component is *crossing* if it has links, or else one *inner* piece."""

    def __init__(self, merge: Merge, frame: int) -> None:
        self._merge, self._numbers = merge, merge.pieces.of_frame(frame)
        space = merge.pieces.record.shards.space
        self._shape, self._band_rows = (1, *space.shape)[-3:], space.cell[-2]
        self._n_bands, self._per_band = space.counts[-2:]
        links = np.concatenate([found["links"] for found in merge.links.each(self._numbers)])
        self._keys, ends = np.unique(links.ravel(), return_inverse=True)
        graph = coo_array(
            (np.ones(len(links), bool), ends.reshape(-1, 2).T), (len(self._keys),) * 2
        )
        self._components = connected_components(graph, directed=False)[1]

    def numbered(self) -> Iterator[tuple[int, dict[str, np.ndarray]]]:
        sums, inner_counts, before, common = self._survey()
        inner_before = inner_counts.cumsum() - inner_counts
        order = np.lexsort((sums["first"], self._components))
        bounds = np.flatnonzero(np.diff(self._components[order], prepend=-1))
        totals = {name: _SUMS[name].reduceat(sums[name][order], bounds) for name in sums}
        leaders = order[bounds]  # each component's linked piece with its first voxel
        kept = self._keeps(totals)
        crossing = np.sort(totals["first"][kept])

        def ids_of(firsts: np.ndarray, in_strip: np.ndarray) -> np.ndarray:
            earlier = inner_before[self._strips(firsts)] + np.searchsorted(crossing, firsts)
            return 1 + earlier + in_strip

        ids = np.where(kept, ids_of(totals["first"], before[leaders]), 0)
        common["count"] = np.array([inner_counts.sum() + len(crossing)])
        common["sizes"] += size_histogram(totals["weight"][kept])
        for band, inner in self._bands():
            for shard, found in band:
                span, linked = self._linked(shard)
                firsts = found["first"]
                own = ids_of(firsts, self._rank(inner, firsts)) * self._keeps(found)
                own[linked] = ids[self._components[span]]
                yield self._numbers[shard], {"ids": own} | common

    def _survey(self) -> tuple[dict[str, np.ndarray], np.ndarray, np.ndarray, Arrays]:
        """The linked pieces' sums; the kept inner pieces of each strip; how many of those come
        before each linked piece in its strip; the class around holes, and the inner sizes."""
        parts: dict[str, list[np.ndarray]] = {}
        counts, before, around = np.zeros(self._shape[0] * self._n_bands, np.int64), [], set()
        sizes = size_histogram(np.empty(0))
        for band, inner in self._bands():
            np.add.at(counts, self._strips(inner), 1)
            for shard, found in band:
                linked = self._linked(shard)[1]
                for name in filter(found.__contains__, _SUMS):
                    parts.setdefault(name, []).append(found[name][linked])
                before.append(self._rank(inner, parts["first"][-1]))
                sizes += size_histogram(found["weight"][self._is_inner(shard, found)])
                around.update(found.get("around", np.empty(0)).tolist())
        if len(around) > 1:
            raise InputError(
                f"Holes are filled for one class, but there are several, such as {min(around)} and "
                f"{max(around)}. Choose one (--label), and start again (--overwrite)."
            )
        sums = {name: np.concatenate(values) for name, values in parts.items()}
        common = {"around": np.array(list(around), np.int64), "sizes": sizes}
        return sums, counts, np.concatenate(before), common

    def _bands(self) -> Iterator[tuple[list[tuple[int, Pack]], np.ndarray]]:
        """Each band's shards, and the first voxels of its kept inner pieces, in order."""
        packs = enumerate(self._merge.pieces.each(self._numbers))
        while band := list(itertools.islice(packs, self._per_band)):
            firsts = [found["first"][self._is_inner(shard, found)] for shard, found in band]
            yield band, np.sort(np.concatenate(firsts), kind="stable")

    def _is_inner(self, shard: int, found: Pack) -> np.ndarray:
        """Which of a shard's pieces are kept, and have no links."""
        is_inner = self._keeps(found)
        is_inner[self._linked(shard)[1]] = False
        return is_inner

    def _linked(self, shard: int) -> tuple[slice, np.ndarray]:
        """Where a shard's linked pieces are among the keys, and their indices in the shard."""
        span = slice(*np.searchsorted(self._keys, [shard << PIECE_BITS, shard + 1 << PIECE_BITS]))
        return span, self._keys[span] - (shard << PIECE_BITS)

    def _keeps(self, sums: Mapping[str, np.ndarray]) -> np.ndarray:
        rule, weights = self._merge.rule, sums["weight"]
        kept = (weights >= rule.least) & (weights <= rule.most)
        return kept & (sums["peak"] >= rule.least_peak) if rule.least_peak else kept

    def _strips(self, voxels: np.ndarray) -> np.ndarray:
        """Return the strip of each voxel. A strip is one plane of one band."""
        z, y = np.divmod(voxels // self._shape[2], self._shape[1])
        return z * self._n_bands + y // self._band_rows

    def _rank(self, inner: np.ndarray, voxels: np.ndarray) -> np.ndarray:
        """How many of a band's ``inner`` come before each of its ``voxels`` in the same plane."""
        planes = voxels - voxels % (self._shape[1] * self._shape[2])
        return np.searchsorted(inner, voxels) - np.searchsorted(inner, planes)
