"""The voxels of thinned curves as a graph, without the artefacts of the grid."""

from __future__ import annotations

import itertools
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

# A branch is a bump on its parent's wall unless it is longer than this many of the parent's radii
# and of the voxel's longest side.
_SPUR_RADII, _SPUR_VOXELS = 1.5, 1.5
_SMOOTHING = 2.0  # nodes, as a standard deviation, along the finest axis
_MAX_ANISOTROPY = 10


@dataclass(frozen=True)
class Graph:
    """Centreline ``voxels`` (n, 3), their ``depths`` from the wall, and ``edges`` (m, 2)."""

    voxels: np.ndarray
    depths: np.ndarray
    spacing: np.ndarray
    edges: np.ndarray

    @classmethod
    def of(cls, voxels: np.ndarray, depths: np.ndarray, spacing: np.ndarray) -> Graph:
        """Join touching ``voxels``, given in C order, but not along a triangle's longest side."""
        strides = np.cumprod([1, *(voxels.max(axis=0, initial=0)[:0:-1] + 3)])[::-1]
        keys = voxels @ strides

        def find(nodes: np.ndarray, step: np.ndarray) -> np.ndarray:
            wanted = keys[nodes] + step @ strides
            found = np.minimum(np.searchsorted(keys, wanted), len(keys) - 1)
            return np.where(keys[found] == wanted, found, -1)

        def order(step: np.ndarray) -> tuple[int, tuple[int, ...]]:
            return int(step @ step), max(tuple(step), tuple(-step))

        steps = [np.array(s) for s in itertools.product((-1, 0, 1), repeat=3) if any(s)]
        edges = []
        for step in steps[len(steps) // 2 :]:
            starts = np.flatnonzero(find(np.arange(len(keys)), step) >= 0)
            for via in steps:
                rest = step - via
                if np.abs(rest).max() == 1 and max(order(via), order(rest)) < order(step):
                    starts = starts[find(starts, via) < 0]
            edges.append(np.column_stack([starts, find(starts, step)]))
        return cls(voxels, depths, spacing, np.concatenate(edges))

    @cached_property
    def degrees(self) -> np.ndarray:
        return np.bincount(self.edges.ravel(), minlength=len(self.voxels))

    def keeping(self, edges: np.ndarray) -> Graph:
        return Graph(self.voxels, self.depths, self.spacing, self.edges[edges])

    def without_spurs(self) -> Graph:
        branches, lengths, parents, has_tip = self._branches()
        least = _SPUR_RADII * parents + _SPUR_VOXELS * self.spacing.max()
        return self.keeping(~(has_tip & (parents > 0) & (lengths < least))[branches])

    @cached_property
    def is_tangled(self) -> np.ndarray:
        """For each edge, whether its branch joins two junctions within the tube's own width."""
        branches, lengths, parents, has_tip = self._branches()
        return (~has_tip & (lengths <= 2 * parents + self.spacing.max()))[branches]

    def branch_points(self) -> np.ndarray:
        """One node for each group of junctions that tangled edges join."""
        groups = _components(self.edges[self.is_tangled], len(self.voxels))
        junctions = np.flatnonzero(self.degrees > 2)
        # A small loop in a tube has junctions too, but only two ways lead out of it.
        ways_out = np.bincount(groups[self.edges[~self.is_tangled].ravel()], minlength=len(groups))
        found, firsts = np.unique(groups[junctions], return_index=True)
        return junctions[firsts[ways_out[found] > 2]]

    def smoothed(self) -> np.ndarray:
        """The nodes' places in voxels, without the staircase. Ends and junctions stay."""
        places, n = self.voxels.astype(float), len(self.voxels)
        is_free, (a, b) = self.degrees == 2, self.edges.T
        for axis, sigma in enumerate(smoothing(self.spacing)):
            values = places[:, axis]
            for _ in range(round(2 * sigma**2)):
                around = np.bincount(a, values[b], n) + np.bincount(b, values[a], n)
                values += is_free * (around / 4 - values / 2)
        return places

    def _branches(self) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
        """Each edge's branch; and each branch's length, deepest junction, and whether it ends."""
        n, degrees = len(self.voxels), self.degrees[self.edges]
        apart = np.where(degrees > 2, n + np.arange(self.edges.size).reshape(-1, 2), self.edges)
        branches = _components(apart, size := n + self.edges.size)[apart[:, 0]]
        steps = np.diff(self.voxels[self.edges], axis=1)[:, 0] * self.spacing
        lengths, parents = (
            np.bincount(branches, np.linalg.norm(steps, axis=1), size),
            np.zeros(size),
        )
        np.maximum.at(parents, branches, (self.depths[self.edges] * (degrees > 2)).max(axis=1))
        return (
            branches,
            lengths,
            parents,
            np.bincount(branches, (degrees == 1).any(axis=1), size) > 0,
        )


def smoothing(spacing: np.ndarray) -> np.ndarray:
    """The smoothing's sigma along each axis, in nodes. Coarser axes need more."""
    return _SMOOTHING * np.minimum(spacing / spacing.min(), _MAX_ANISOTROPY)


def _components(edges: np.ndarray, n_nodes: int) -> np.ndarray:
    graph = coo_array((np.ones(len(edges), bool), edges.T), (n_nodes, n_nodes))
    return connected_components(graph, directed=False)[1]
