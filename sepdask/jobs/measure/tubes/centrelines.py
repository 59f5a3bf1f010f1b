"""Find the centrelines of a mask in memory, with a length and a radius at each voxel."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from sepdask.geometry import Shape
from sepdask.jobs.measure.tubes.graph import Graph, smoothing
from sepdask.jobs.measure.tubes.holes import cavities
from sepdask.kernels.morphology.sections import ray_lengths
from sepdask.kernels.morphology.thinning import thin

_ANGLES = {2: np.array([0, np.pi]), 3: (np.arange(16) + 0.5) * np.pi / 8}
_FURTHEST = 2.0  # times a section's median ray; beyond that a ray has run into another tube
_SECTIONS_AT_ONCE = 2**14


class Centrelines(NamedTuple):
    """Centreline ``voxels``, with the length that each stands for and the radius there.

    ``too_thick`` are the voxels of curves that were left out, as they lie too deep.
    """

    voxels: np.ndarray
    lengths: np.ndarray
    radii: np.ndarray
    is_branch_point: np.ndarray
    is_tangled: np.ndarray
    too_thick: np.ndarray


def halo_for(spacing: np.ndarray, max_radius: float) -> Shape:
    """The halo for tracing: a radius for a cut tube's end, and two more for a spur's parent."""
    reach = 3 * max_radius + 2 * smoothing(spacing).max() * spacing.min()
    return tuple((np.ceil(reach / spacing).astype(int) + 2).tolist())


def find_centrelines(
    mask: np.ndarray, spacing: np.ndarray, corner: Shape, max_radius: float
) -> Centrelines:
    """Trace a 2D or 3D ``mask`` at ``corner``. Voxels are (n, mask.ndim), within it."""
    ndim, mask = mask.ndim, np.require(mask[(None,) * (3 - mask.ndim)], bool, ["C", "W"])
    spacing = np.append(spacing.min(), spacing)[-3:]
    mask = mask | cavities(mask, spacing, max_radius, ndim)
    deepest = max_radius + spacing.min()  # a depth is to the centre of a voxel outside
    voxels, depths = thin(mask, spacing, (0, *corner)[-3:], deepest + spacing.min())
    graph = Graph.of(voxels, depths, spacing).without_spurs().without_spurs()
    is_branch_point = np.zeros(len(voxels), bool)
    is_branch_point[graph.branch_points()] = True
    is_tangled = np.bincount(graph.edges[graph.is_tangled].ravel(), minlength=len(voxels)) > 0
    places, is_thin = graph.smoothed(), depths <= deepest
    edges = graph.edges[is_thin[graph.edges].all(axis=1)]
    steps = (places[edges[:, 1]] - places[edges[:, 0]]) * spacing
    lengths, radii = np.linalg.norm(steps, axis=1), np.empty(len(edges))
    for start in range(0, len(edges), _SECTIONS_AT_ONCE):
        some = slice(start, start + _SECTIONS_AT_ONCE)
        middles = places[edges[some]].mean(axis=1)
        is_inside = mask[*np.floor(middles + 0.5).astype(int).T]
        origins = np.where(is_inside[:, None], middles, voxels[edges[some, 0]])
        directions = _across(steps[some], ndim) / spacing
        radii[some] = _radii(ray_lengths(mask, origins, directions, 2 * deepest), ndim)
    radii = np.where(np.isnan(radii), depths[edges[:, 0]], radii)
    radii = np.maximum(radii, spacing.min() / 2)  # where voxels meet only at their corners
    shares, weighted = (
        np.bincount(edges.ravel(), np.repeat(values / 2, 2), len(voxels)).astype(float)
        for values in (lengths, lengths * radii)
    )
    kept = shares > 0
    radii = weighted / np.where(kept, shares, 1)

    # Thinning wears ends away. Each goes on to a radius short of the wall, or to the image's edge.
    ends, sides = np.nonzero((graph.degrees[edges] == 1) & (lengths > 0)[:, None])
    tips, outward = edges[ends, sides], steps[ends] * ((2 * sides - 1) / lengths[ends])[:, None]
    rays = ray_lengths(mask, places[tips], (outward / spacing)[:, None], 3 * max_radius)[:, 0]
    shares[tips] += np.where(rays < 0, -rays, np.maximum(rays - radii[tips], 0))
    voxels, radii = voxels[:, -ndim:], radii[kept]
    return Centrelines(
        voxels[kept], shares[kept], radii, is_branch_point[kept], is_tangled[kept], voxels[~is_thin]
    )


def _across(steps: np.ndarray, ndim: int) -> np.ndarray:
    """Unit vectors (n, rays, 3) around each step. The first is in the plane of y and x."""
    heading = np.arctan2(steps[:, 1], steps[:, 2])
    climb = np.arctan2(steps[:, 0], np.hypot(steps[:, 1], steps[:, 2]))
    level = np.column_stack([np.zeros(len(steps)), np.cos(heading), -np.sin(heading)])
    tilt = -np.sin(climb)
    upward = np.column_stack([np.cos(climb), tilt * np.sin(heading), tilt * np.cos(heading)])
    angles = _ANGLES[ndim][:, None]
    return np.cos(angles) * level[:, None] + (ndim == 3) * np.sin(angles) * upward[:, None]


def _radii(rays: np.ndarray, ndim: int) -> np.ndarray:
    """Return each section's radius: by its area in 3D, or its width. NaN if no ray met a wall."""
    rays = np.where(rays < 0, np.nan, rays)
    counts = np.isfinite(rays).sum(axis=1)
    medians = np.sort(rays, axis=1)[np.arange(len(rays)), counts // 2, None]
    powers = np.nansum(np.minimum(rays, _FURTHEST * medians) ** (ndim - 1), axis=1)
    return (powers / np.where(counts, counts, np.nan)) ** (1 / (ndim - 1))
