"""Cut one tile's centrelines into segments, which the driver joins without their points.

A segment runs between ends, junctions, and places where a curve leaves the tile or its region.
Its ends have keys, which are indices in a grid of twice the image's size: the sum of the two
voxels of an edge that is cut, or twice the end's own voxel. So neighbours agree on them.
"""

import numpy as np

from sepdask.jobs.measure.tubes.centrelines import Centrelines
from sepdask.kernels.morphology.chains import find_chains


def find_segments(
    lines: Centrelines,
    regions: np.ndarray,
    objects: np.ndarray,
    spacing: np.ndarray,
    corner: np.ndarray,
    shape: np.ndarray,
) -> dict[str, np.ndarray]:
    """Return the arrays of a pack, for a tile at ``corner`` in an image of this 3D ``shape``.

    ``regions`` and ``objects`` hold a value for each of the voxels. For each segment there are its
    ``keys``, ``ends``, ``depths`` and ``is_seam`` (for both ends), its ``region`` and ``object``,
    its ``measures`` (length, radius times length, bridged length), and its ``count`` of ``points``.
    """
    own, (first, second) = lines.own, lines.edges.T
    is_cut = (own[first] != own[second]) | (regions[first] != regions[second])
    cut, tips = lines.edges[is_cut], lines.tips
    # A new node halves each edge that is cut, and another lies beyond each tip.
    middles = len(own) + np.arange(len(cut))
    outer = len(own) + len(cut) + np.arange(len(tips))
    halves = np.column_stack([cut.ravel(), np.repeat(middles, 2)])
    edges = np.concatenate([lines.edges[~is_cut], halves, np.column_stack([tips, outer])])
    flags = lines.is_bridge[~is_cut], np.repeat(lines.is_bridge[is_cut], 2), np.zeros(len(tips))
    is_bridge, edges = np.concatenate(flags)[own[edges[:, 0]]], edges[own[edges[:, 0]]]
    if not len(edges):
        return {}
    points = np.concatenate([lines.points, lines.points[cut].mean(axis=1), lines.beyond])
    points = points.astype(np.float32)
    voxels = lines.voxels + corner
    doubled = np.concatenate([2 * voxels, voxels[cut].sum(axis=1), 2 * voxels[tips]])
    is_middle, is_seam = np.zeros((2, len(points)), bool)
    is_middle[middles], is_seam[middles] = True, ~own[cut].all(axis=1)

    steps, bounds = find_chains(edges, is_middle)
    starts, stops, firsts = edges.ravel()[steps], edges.ravel()[steps ^ 1], bounds[:-1]
    ends = np.column_stack([starts[firsts], stops[bounds[1:] - 1]])
    moves = np.subtract(points[stops, :3], points[starts, :3], dtype=float)
    lengths = np.linalg.norm(moves * spacing, axis=1)
    radii = np.add(points[starts, 3], points[stops, 3], dtype=float) / 2
    measures = np.column_stack([lengths, lengths * radii, lengths * is_bridge[steps >> 1]])
    within = edges[steps >> 1, 0]  # always one of the tile's voxels
    return {
        "keys": np.ravel_multi_index(tuple(doubled[ends].transpose(2, 0, 1)), 2 * shape),
        "ends": points[ends],
        "depths": np.pad(lines.depths, (0, len(cut) + len(tips)))[ends],
        "is_seam": is_seam[ends],
        "region": regions[within[firsts]],
        "object": np.maximum.reduceat(objects[within], firsts),
        "measures": np.add.reduceat(measures, firsts),
        "count": np.diff(bounds).astype(np.int32) + 1,
        "points": points[np.insert(starts, bounds[1:], ends[:, 1])],
    }
