"""Straight tubes of known radii, and how a light-sheet microscope would show them."""

import numpy as np
from scipy.ndimage import gaussian_filter


def tube(shape, start, stop, radius, spacing=1.0):
    """The voxels within ``radius`` of a segment. All three are physical."""
    steps = np.broadcast_to(spacing, len(shape))
    grid = np.ogrid[tuple(map(slice, shape))]
    offsets = [(i * step - a).astype("f4") for i, step, a in zip(grid, steps, start, strict=True)]
    along = np.subtract(stop, start).astype("f4")
    share = np.clip(sum(map(np.multiply, offsets, along)) / (along @ along), 0, 1)
    return sum((o - share * a) ** 2 for o, a in zip(offsets, along, strict=True)) <= radius**2


def light_sheet(seed, contrast, shape=(96, 144, 144), border=10):
    """The image, and at each voxel the radius of its tube or 0.

    Light fades fivefold with depth, shadows run along x, and the borders are padded with zeros.
    Tubes add ``contrast`` times the background's light.
    """
    rng, radii = np.random.default_rng(seed), np.zeros(shape, np.float32)
    for radius in (*rng.uniform(1, 2, 24), *rng.uniform(2, 5, 8), 7, 12, 20):
        middle, heading = rng.uniform(0.1, 0.9, 3) * shape, rng.normal(size=3)
        reach = 50 * heading / np.linalg.norm(heading)
        radii[tube(shape, middle - reach, middle + reach, radius)] = radius
    fading = 5 ** -np.linspace(0, 1, shape[0])[:, None, None]
    shadows = gaussian_filter(rng.normal(size=shape[:2]), (4, 1))[..., None]
    signal = gaussian_filter((radii > 0).astype(np.float32), (1.4, 0.8, 0.8))
    image = 100 + rng.poisson(
        40 * (1 + contrast * signal) * fading * np.exp(0.25 * shadows / shadows.std())
    )
    inside = np.zeros(shape, bool)
    inside[:, border:-border, border:-border] = True
    return (image * inside).astype(np.uint16), radii * inside


def vessels(shape, seed=0, pitch=32):
    """A mask of a vessel network: tubes of radius 1.5 to 8 between the points of a shaken grid."""
    rng, mask = np.random.default_rng(seed), np.zeros(shape, bool)
    counts = np.array(shape) // pitch
    points = pitch * (np.stack(np.indices(counts), -1) + rng.uniform(0.2, 0.8, (*counts, 3)))
    for index in np.ndindex(*counts):
        for other in index + np.eye(3, dtype=int):
            if (other < counts).all() and rng.random() < 0.55:
                radius = min(1.5 + rng.exponential(1.2), 8)
                ends = np.array([points[index], points[*other]])
                corner = np.maximum(ends.min(axis=0) - radius, 0).astype(int)
                box = mask[*map(slice, corner, (ends.max(axis=0) + radius + 2).astype(int))]
                box |= tube(box.shape, *(ends - corner), radius)
    return mask


def lattice(counts, pitch, radius, spacing=1.0):
    """A mask of tubes between the points of a grid, which lie half a pitch from the faces."""
    steps = np.broadcast_to(spacing, len(counts))
    places = np.ix_(*(np.arange(0, n * pitch, s) for n, s in zip(counts, steps, strict=True)))
    across = [(x % pitch - pitch // 2) ** 2 for x in places]
    beyond = [
        square * ((x < pitch // 2) | (x > (n - 1) * pitch + pitch // 2))
        for square, x, n in zip(across, places, counts, strict=True)
    ]
    each = (sum(across) - across[i] + beyond[i] <= radius**2 for i in range(len(counts)))
    return np.any(list(each), axis=0)
