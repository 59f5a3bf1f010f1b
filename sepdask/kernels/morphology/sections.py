"""How far a mask reaches from points within it."""

import math

import numpy as np

from sepdask.kernels.codegen.jit import kernel


@kernel
def ray_lengths(
    mask: np.ndarray, points: np.ndarray, directions: np.ndarray, longest: float
) -> np.ndarray:
    """For each point (n, 3) and its directions (n, rays, 3) in voxels, the multiple of each at
    which a ray leaves the mask's voxels. Negated if it leaves the array first."""
    lengths = np.empty(directions.shape[:2])
    at, exits = np.empty(3, np.int64), np.empty(3)
    for i in range(len(points)):
        for ray in range(directions.shape[1]):
            way, length = directions[i, ray], 0.0
            for axis in range(3):
                at[axis] = math.floor(points[i, axis] + 0.5)
                wall = at[axis] + math.copysign(0.5, way[axis])
                exits[axis] = (wall - points[i, axis]) / way[axis] if way[axis] else math.inf
            while length < longest and mask[at[0], at[1], at[2]]:
                axis = int(exits.argmin())
                length = exits[axis]
                exits[axis] += 1 / abs(way[axis])
                at[axis] += 1 if way[axis] > 0 else -1
                if not 0 <= at[axis] < mask.shape[axis]:
                    length = -length
                    break
            lengths[i, ray] = max(min(length, longest), -longest)
    return lengths
