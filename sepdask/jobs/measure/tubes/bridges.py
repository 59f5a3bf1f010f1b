"""Bridge short gaps in tubes, from a free end to the centreline that it faces."""

from __future__ import annotations

import itertools
from dataclasses import dataclass

import numpy as np
from scipy.spatial import KDTree

from sepdask.geometry import Region
from sepdask.io.image.image import Image
from sepdask.jobs.measure.tubes.skeleton import Skeleton
from sepdask.kernels.morphology.chains import find_chains

_HEADING_STEPS = 8  # an end's heading is from so far back along its branch
_LEAST_COSINE = 0.5
_LEAST_SUPPORT = 0.02
_DETOUR = 4  # no bridge joins what is already joined by a way this many times its reach
_SAMPLES, _TIPS_AT_ONCE = 48, 256


@dataclass(frozen=True)
class Bridging:
    """``longest`` is the longest gap. ``channel`` of ``image`` holds the tubes' probabilities."""

    longest: float
    image: Image | None
    channel: int = 0

    def bridged(
        self, skeleton: Skeleton, mask: np.ndarray, context: Region, frame: int
    ) -> Skeleton:
        """Return the skeleton of a 3D ``mask`` of ``context``, with its bridges added last."""
        tips, headings = _free_ends(skeleton)
        if not len(tips):
            return skeleton
        odds = None
        if self.image is not None:
            odds = self.image.read(context, channels=[self.channel], frame=frame)
            odds = odds.reshape(mask.shape)
        nodes = np.flatnonzero(skeleton.degrees)
        tree = KDTree(skeleton.voxels[nodes] * skeleton.spacing)
        reaches = self.longest + 3 * skeleton.depths  # ends lie within their tubes
        choices = []
        for some in np.array_split(tips, -(-len(tips) // _TIPS_AT_ONCE)):
            near = tree.query_ball_point(skeleton.voxels[some] * skeleton.spacing, reaches[some])
            pairs = np.column_stack([some.repeat([*map(len, near)]), nodes[np.concatenate(near)]])
            choices += self._choices(skeleton, pairs, headings, mask, odds)
        builder = _Builder(skeleton)
        for _, tip, targets in sorted(choices):
            builder.join(tip, targets, round(_DETOUR * reaches[tip] / skeleton.spacing.min()))
        return builder.finished()

    def _choices(
        self,
        skeleton: Skeleton,
        pairs: np.ndarray,
        headings: np.ndarray,
        mask: np.ndarray,
        odds: np.ndarray | None,
    ) -> list[tuple[float, int, list[int]]]:
        """For each tip among ``pairs``: its least cost, itself, and its targets, cheapest first."""
        moves = np.diff(skeleton.voxels[pairs], axis=1)[:, 0]
        lengths = np.linalg.norm(moves * skeleton.spacing, axis=1)
        ahead, back = np.einsum("nki,ni->kn", headings[pairs], moves * skeleton.spacing)
        is_facing = ahead > _LEAST_COSINE * lengths
        if odds is None:  # with only shapes to go by, the other must be an end that faces back
            is_facing &= -back > _LEAST_COSINE * lengths
        pairs, moves, lengths = pairs[is_facing], moves[is_facing], lengths[is_facing]
        along = np.linspace(0, 1, _SAMPLES)
        places = skeleton.voxels[pairs[:, 0]].T[..., None] + moves.T[..., None] * along
        line = tuple(np.floor(places + 0.5).astype(np.int32))
        outside = ~mask[line]
        gaps = lengths * outside.mean(axis=1)
        support = np.ones(len(pairs))
        if odds is not None:
            support = (odds[line] * outside).sum(axis=1) / np.maximum(outside.sum(axis=1), 1)
            support /= 255 if odds.dtype == np.uint8 else 1
        is_short = (gaps > 0) & (gaps <= self.longest) & (support >= _LEAST_SUPPORT)
        costs = lengths[is_short] - gaps[is_short] * np.log(support[is_short])
        order = np.lexsort((pairs[is_short, 1], costs))
        found: dict[int, tuple[float, int, list[int]]] = {}
        for cost, (tip, target) in zip(costs[order], pairs[is_short][order].tolist(), strict=True):
            found.setdefault(tip, (cost, tip, []))[2].append(target)
        return list(found.values())


def _free_ends(skeleton: Skeleton) -> tuple[np.ndarray, np.ndarray]:
    """Return the ends, and for every node a unit vector that points out of it if it is one."""
    steps, bounds = find_chains(skeleton.edges, np.zeros(len(skeleton.voxels), bool))
    back, flat = np.minimum(np.diff(bounds), _HEADING_STEPS), skeleton.edges.ravel()
    ends = flat[np.append(steps[bounds[:-1]], steps[bounds[1:] - 1] ^ 1)]
    behind = flat[np.append(steps[bounds[:-1] + back - 1] ^ 1, steps[bounds[1:] - back])]
    is_free = skeleton.degrees[ends] == 1
    moves = (skeleton.voxels[ends] - skeleton.voxels[behind])[is_free] * skeleton.spacing
    headings = np.zeros(skeleton.voxels.shape)
    headings[ends[is_free]] = moves / np.linalg.norm(moves, axis=1, keepdims=True)
    return np.sort(ends[is_free]), headings


class _Builder:
    """Adds straight lines of voxels to a skeleton."""

    def __init__(self, skeleton: Skeleton) -> None:
        self._skeleton, self._edges = skeleton, skeleton.edges.tolist()
        self._voxels, self._depths = skeleton.voxels.tolist(), skeleton.depths.tolist()
        self._taken = set(map(tuple, skeleton.voxels[skeleton.degrees > 0].tolist()))
        self._beside: list[list[int]] = [[] for _ in self._voxels]
        for a, b in self._edges:
            self._beside[a].append(b)
            self._beside[b].append(a)

    def join(self, tip: int, targets: list[int], detour: int) -> None:
        """Join a tip that is still free to the first target over ``detour`` edges away."""
        if len(self._beside[tip]) > 1:
            return
        joined, front = {tip}, {tip}
        for _ in range(detour):
            front = {node for each in front for node in self._beside[each]} - joined
            joined |= front
        for target in (node for node in targets if node not in joined):
            start, stop = self._skeleton.voxels[[tip, target]]
            count = np.abs(stop - start).max()
            line = start + (2 * np.arange(1, count)[:, None] * (stop - start) + count) // (
                2 * count
            )
            if self._taken.isdisjoint(voxels := list(map(tuple, line.tolist()))):
                self._add(tip, voxels, target)
                return

    def _add(self, tip: int, voxels: list[tuple[int, ...]], target: int) -> None:
        nodes = [tip, *range(len(self._voxels), len(self._voxels) + len(voxels)), target]
        self._taken.update(voxels)
        self._voxels += voxels
        self._depths += [min(self._depths[tip], self._depths[target])] * len(voxels)
        self._beside += [[] for _ in voxels]
        for a, b in itertools.pairwise(nodes):
            self._edges.append([a, b])
            self._beside[a].append(b)
            self._beside[b].append(a)

    def finished(self) -> Skeleton:
        depths = np.array(self._depths, np.float32)
        return Skeleton(
            np.array(self._voxels), depths, self._skeleton.spacing, np.array(self._edges)
        )
