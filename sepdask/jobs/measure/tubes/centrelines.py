"""Find the centrelines of a mask in memory, with a place and a radius at each voxel."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from sepdask.geometry import Region, Shape
from sepdask.jobs.measure.tubes.holes import fill_cavities
from sepdask.jobs.measure.tubes.skeleton import Skeleton, smoothing
from sepdask.kernels.morphology.sections import ray_lengths, section_radii
from sepdask.kernels.morphology.thinning import thin


class Centrelines(NamedTuple):
    """The ``edges`` that touch a box, between ``voxels`` (n, 3) of which some are its ``own``.

    ``points`` (n, 4) are the voxels' smoothed places, and the radii there. The curves go on
    from ``tips`` to the points ``beyond``. ``too_thick`` marks voxels that lie too deep to count.
    ``reach`` is about how many voxels thinning travelled along a sheet, where no depth guides it.
    """

    voxels: np.ndarray
    own: np.ndarray
    points: np.ndarray
    depths: np.ndarray
    edges: np.ndarray
    is_bridge: np.ndarray
    tips: np.ndarray
    beyond: np.ndarray
    too_thick: np.ndarray
    reach: int


def halo_for(spacing: np.ndarray, max_radius: float, longest_gap: float) -> Shape:
    """The halo for tracing: a radius for a cut tube's end, and two more for a spur's parent."""
    reach = 3 * max_radius + 2 * smoothing(spacing).max() * spacing.min() + longest_gap
    return tuple((np.ceil(reach / spacing).astype(int) + 2).tolist())


def find_centrelines(
    mask: np.ndarray,
    spacing: np.ndarray,
    context: Region,
    box: Region,
    max_radius: float,
    bridged: Callable[[Skeleton, np.ndarray], Skeleton] | None = None,
) -> Centrelines:
    """Trace ``box`` in a 2D or 3D ``mask`` of its ``context``. Voxels count from the box's corner.

    ``bridged`` may add voxels and edges to the skeleton of a mask, after those that it has.
    The mask may be changed.
    """
    ndim, mask = mask.ndim, np.require(mask[(None,) * (3 - mask.ndim)], bool, ["C", "W"])
    spacing = np.append(spacing.min(), spacing)[-3:]
    fill_cavities(mask, spacing, max_radius, ndim)
    deepest = max_radius + spacing.min()  # a depth is to the centre of a voxel outside
    voxels, depths, passes = thin(mask, spacing, (0, *context.start)[-3:], deepest + spacing.min())
    plain = Skeleton.of(voxels, depths, spacing).without_spurs().without_spurs()
    skeleton = bridged(plain, mask) if bridged else plain
    voxels, depths, places = skeleton.voxels, skeleton.depths, skeleton.smoothed()
    corner = np.array((0, *box.relative_to(context).start)[-3:])
    own = ((voxels >= corner) & (voxels < corner + (1, *box.shape)[-3:])).all(axis=1)
    is_thin, (first, second) = depths <= deepest, skeleton.edges.T
    wanted = np.flatnonzero(is_thin[first] & is_thin[second] & (own[first] | own[second]))
    edges, is_bridge = skeleton.edges[wanted], wanted >= len(plain.edges)

    # A section within a junction would run into the other tubes.
    clear = skeleton.clear_of_junctions()[wanted]
    starts, stops = skeleton.edges[np.where(clear < 0, wanted, clear)].T
    middles = (places[starts] + places[stops]) / 2
    is_inside = mask[*np.floor(middles + 0.5).astype(int).T]
    origins = np.where(is_inside[:, None], middles, voxels[starts])
    headings = (places[stops] - places[starts]) * spacing
    radii = section_radii(mask, origins, headings, spacing, 2 * deepest, ndim)
    has_no_section = np.isnan(radii) | (clear < 0) | is_bridge | (clear >= len(plain.edges))
    radii = np.where(has_no_section, depths[edges].min(axis=1), radii)
    radii = np.maximum(radii, spacing.min() / 2)  # where voxels meet only at their corners
    sums, counts = (
        np.bincount(edges.ravel(), weights, len(voxels)) for weights in (np.repeat(radii, 2), None)
    )
    points = np.column_stack([places - corner, sums / np.maximum(counts, 1)])

    # Thinning wears ends away. Each goes on to a radius short of the wall, or to the image's edge.
    steps = (places[edges[:, 1]] - places[edges[:, 0]]) * spacing
    lengths = np.linalg.norm(steps, axis=1)
    ends, sides = np.nonzero((skeleton.degrees[edges] == 1) & own[edges] & (lengths > 0)[:, None])
    tips = edges[ends, sides]
    outward = steps[ends] * ((2 * sides - 1) / lengths[ends])[:, None] / spacing
    rays = ray_lengths(mask, places[tips], outward, 3 * max_radius)
    further = np.where(rays < 0, -rays, rays - points[tips, 3])
    beyond = points[tips] + np.pad(further[:, None] * outward, [(0, 0), (0, 1)])
    tips, beyond = tips[further > 0], beyond[further > 0]
    return Centrelines(
        voxels - corner,
        own,
        points,
        depths,
        edges,
        is_bridge,
        tips,
        beyond,
        own & ~is_thin,
        2 * passes,
    )
