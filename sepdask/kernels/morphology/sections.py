"""How far a mask reaches from points within it."""

import math

import numpy as np

from sepdask.kernels.codegen.jit import helper, kernel

_Vector = tuple[float, float, float]

_RAYS = 8
_FURTHEST = 2.0  # times a section's median ray; beyond that a ray has run into another tube
# Turned by a quarter of a step, they do as well as twice as many on a section that is symmetric.
_ANGLES = (np.arange(_RAYS) + 0.25) * 2 * np.pi / _RAYS
_IN_3D, _IN_2D = np.column_stack([np.cos(_ANGLES), np.sin(_ANGLES)]), np.array([[1.0, 0], [-1, 0]])


def section_radii(
    mask: np.ndarray,
    points: np.ndarray,
    steps: np.ndarray,
    spacing: np.ndarray,
    longest: float,
    ndim: int,
) -> np.ndarray:
    """Return the radius of the section at each point (in voxels), across its physical step.

    It is that of a circle of the same area, or in 2D half the width. NaN if no ray met a wall.
    """
    return _sections(mask, points, steps, spacing, longest, _IN_3D if ndim == 3 else _IN_2D)


@kernel
def _sections(
    mask: np.ndarray,
    points: np.ndarray,
    steps: np.ndarray,
    spacing: np.ndarray,
    longest: float,
    turns: np.ndarray,
) -> np.ndarray:
    radii, rays = np.empty(len(points)), np.empty(len(turns))
    for i in range(len(points)):
        dz, dy, dx = steps[i, 0], steps[i, 1], steps[i, 2]
        level, length = math.sqrt(dy * dy + dx * dx), math.sqrt(dz * dz + dy * dy + dx * dx)
        sine, cosine = (dy / level, dx / level) if level else (0.0, 1.0)
        rise, run = (dz / length, level / length) if length else (0.0, 1.0)
        count = 0
        for turn in range(len(turns)):
            aside, up = turns[turn, 0], turns[turn, 1]
            way = (
                up * run / spacing[0],
                (aside * cosine - up * rise * sine) / spacing[1],
                (-aside * sine - up * rise * cosine) / spacing[2],
            )
            rays[count] = _ray(mask, (points[i, 0], points[i, 1], points[i, 2]), way, longest)
            count += rays[count] >= 0
        median, total = math.inf, 0.0
        for ray in rays[:count]:
            shorter = 0
            for other in rays[:count]:
                shorter += other <= ray
            median = min(median, ray if shorter > count // 2 else math.inf)
        for ray in rays[:count]:
            total += min(ray, _FURTHEST * median) ** 2 if len(turns) > 2 else ray
        mean = total / count if count else math.nan
        radii[i] = math.sqrt(mean) if len(turns) > 2 else mean
    return radii


@kernel
def ray_lengths(
    mask: np.ndarray, points: np.ndarray, ways: np.ndarray, longest: float
) -> np.ndarray:
    """For each point (n, 3) and its way in voxels, the multiple of that at which a ray leaves the
    mask's voxels. Negated if it leaves the array first."""
    lengths = np.empty(len(points))
    for i in range(len(points)):
        point = points[i, 0], points[i, 1], points[i, 2]
        lengths[i] = _ray(mask, point, (ways[i, 0], ways[i, 1], ways[i, 2]), longest)
    return lengths


@helper
def _ray(mask: np.ndarray, point: _Vector, way: _Vector, longest: float) -> float:
    z, z_way, z_exit, z_step = _crossings(point[0], way[0])
    y, y_way, y_exit, y_step = _crossings(point[1], way[1])
    x, x_way, x_exit, x_step = _crossings(point[2], way[2])
    (nz, ny, nx), length = mask.shape, 0.0
    while length < longest and mask[np.uint64(z), np.uint64(y), np.uint64(x)]:
        length = min(z_exit, y_exit, x_exit)
        in_z = z_exit == length
        in_y = (y_exit == length) & (not in_z)
        in_x = not (in_z | in_y)
        z, z_exit = z + in_z * z_way, z_exit + in_z * z_step
        y, y_exit = y + in_y * y_way, y_exit + in_y * y_step
        x, x_exit = x + in_x * x_way, x_exit + in_x * x_step
        if not ((0 <= z < nz) & (0 <= y < ny) & (0 <= x < nx)):
            return -min(length, longest)
    return min(length, longest)


@helper
def _crossings(place: float, way: float) -> tuple[int, int, float, float]:
    """Along one axis: a ray's voxel, its sign, its first exit from a voxel, and their interval."""
    index = math.floor(place + 0.5)
    if abs(way) < 1e-12:
        return index, 0, math.inf, 0.0
    step = 1 / abs(way)
    return index, 1 if way > 0 else -1, abs(index + math.copysign(0.5, way) - place) * step, step
