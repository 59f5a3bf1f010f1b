"""The voxels of thinned curves as a graph, without the artefacts of the grid."""

from __future__ import annotations

import itertools
from dataclasses import dataclass, replace
from functools import cache, cached_property

import numpy as np

from sepdask.kernels.morphology.chains import find_beside, find_chains

# A branch is a bump on its parent's wall unless it is longer than this many of the parent's radii
# and of the voxel's longest side.
_SPUR_RADII, _SPUR_VOXELS = 1.5, 1.5
_SMOOTHING = 2.0  # nodes, as a standard deviation, along the finest axis
_MAX_ANISOTROPY = 10
_STEPS = np.array([step for step in itertools.product((-1, 0, 1), repeat=3) if any(step)])


@dataclass(frozen=True)
class Skeleton:
    """Centreline ``voxels`` (n, 3), their ``depths`` from the wall, and ``edges`` (m, 2)."""

    voxels: np.ndarray
    depths: np.ndarray
    spacing: np.ndarray
    edges: np.ndarray

    @classmethod
    def of(cls, voxels: np.ndarray, depths: np.ndarray, spacing: np.ndarray) -> Skeleton:
        """Join touching ``voxels``, given in C order, but not along a triangle's longest side."""
        strides = np.cumprod([1, *(voxels.max(axis=0, initial=0)[:0:-1] + 3)])[::-1]
        found = find_beside(voxels @ strides, _STEPS @ strides)
        is_there, edges = found >= 0, []
        for step, detours in _detours().items():
            starts = np.flatnonzero(is_there[step] & ~is_there[detours].any(axis=0))
            edges.append(np.column_stack([starts, found[step, starts]]))
        return cls(voxels, depths, spacing, np.concatenate(edges))

    @cached_property
    def degrees(self) -> np.ndarray:
        return np.bincount(self.edges.ravel(), minlength=len(self.voxels))

    def without_spurs(self) -> Skeleton:
        steps, bounds, ends, along = self._branches()
        parents, lengths = self._junction_depths(ends).max(axis=1), np.diff(along[bounds])
        is_short = lengths < _SPUR_RADII * parents + _SPUR_VOXELS * self.spacing.max()
        is_spur = (self.degrees[ends] == 1).any(axis=1) & (parents > 0) & is_short
        spurs = steps[np.repeat(is_spur, np.diff(bounds))] >> 1
        return replace(self, edges=np.delete(self.edges, spurs, axis=0))

    def clear_of_junctions(self) -> np.ndarray:
        """For each edge, the nearest on its branch that lies outside the junctions; or else -1."""
        steps, bounds, ends, along = self._branches()
        margins, counts = self._junction_depths(ends), np.diff(bounds)
        first = along.searchsorted(along[bounds[:-1]] + margins[:, 0]).repeat(counts)
        last = along.searchsorted(along[bounds[1:]] - margins[:, 1], "right").repeat(counts) - 2
        nearest = steps[np.clip(np.arange(len(steps)), first, np.maximum(last, 0))] >> 1
        found = np.empty(len(steps), np.int64)
        found[steps >> 1] = np.where(first <= last, nearest, -1)
        return found

    def _branches(self) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
        """What `find_chains` gives; each chain's two ends; and the way walked before each step."""
        steps, bounds = find_chains(self.edges, np.zeros(len(self.voxels), bool))
        ends = self.edges.ravel()[np.column_stack([steps[bounds[:-1]], steps[bounds[1:] - 1] ^ 1])]
        moves = (self.voxels[self.edges[:, 1]] - self.voxels[self.edges[:, 0]]) * self.spacing
        # Sums of single-precision terms are exact, and so the same wherever in a tile they begin.
        lengths = np.linalg.norm(moves, axis=1).astype(np.float32)
        return steps, bounds, ends, np.append(0, lengths[steps >> 1].cumsum(dtype=float))

    def _junction_depths(self, ends: np.ndarray) -> np.ndarray:
        return self.depths[ends] * (self.degrees[ends] > 2)

    def smoothed(self) -> np.ndarray:
        """The nodes' places in voxels, without the staircase. Ends and junctions stay."""
        places, (starts, others) = self.voxels.astype(float), self.edges.T
        beside = np.tile(np.arange(len(places)), (2, 1))
        ends, across = np.append(starts, others), np.append(others, starts)
        free = np.flatnonzero(self.degrees[ends] == 2)
        free = free[np.argsort(ends[free], kind="stable")]
        beside[:, ends[free[::2]]] = across[free].reshape(-1, 2).T
        for axis, sigma in enumerate(smoothing(self.spacing)):
            values = places[:, axis].copy()
            for _ in range(round(2 * sigma**2)):
                values = (values[beside[0]] + values[beside[1]]) / 4 + values / 2
            places[:, axis] = values
        return places


@cache
def _detours() -> dict[int, list[int]]:
    """For each forward step, the steps to voxels through which two shorter ones lead as far."""

    def order(step: np.ndarray) -> tuple[int, tuple[int, ...]]:
        return int(step @ step), max(tuple(step), tuple(-step))

    return {
        i: [
            j
            for j, via in enumerate(_STEPS)
            if np.abs(step - via).max() == 1 and max(order(via), order(step - via)) < order(step)
        ]
        for i, step in enumerate(_STEPS)
        if i >= len(_STEPS) // 2
    }


def smoothing(spacing: np.ndarray) -> np.ndarray:
    """The smoothing's sigma along each axis, in nodes. Coarser axes need more."""
    return _SMOOTHING * np.minimum(spacing / spacing.min(), _MAX_ANISOTROPY)
