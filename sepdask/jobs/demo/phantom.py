"""Synthetic vessels, for trying sepdask without data."""

import numpy as np
from scipy import ndimage

from sepdask.geometry import Shape

_VESSEL_FRACTION = 0.022
_THICKEST, _THINNEST = 3.2, 1.2  # radii, in voxels
_BRANCH_CHANCE = 0.025  # at each step of one voxel


def vessel_phantom(shape: Shape, *, seed: int) -> tuple[np.ndarray, np.ndarray]:
    """A noisy uint16 volume of branching tubes, and the uint8 mask of the tubes.

    Uneven light and bright round specks keep a threshold from solving it.
    """
    rng = np.random.default_rng(seed)
    mask = np.zeros(shape, np.uint8)
    while np.count_nonzero(mask) < _VESSEL_FRACTION * mask.size:
        _grow_tree(mask, rng)
    specks = np.zeros(shape, np.uint8)
    for centre in rng.uniform(0, shape, (mask.size // 12_000, 3)):
        _paint_ball(specks, centre, rng.uniform(1.0, 2.0))
    signal = ndimage.gaussian_filter(np.maximum(mask, specks).astype(np.float32), 0.8)
    light = 300 + 60 * _smooth_field(shape, rng) + signal * (260 + 40 * _smooth_field(shape, rng))
    image = light + rng.normal(0, 90, shape)
    return np.clip(image, 0, None).round().astype(np.uint16), mask


def _grow_tree(mask: np.ndarray, rng: np.random.Generator) -> None:
    root, heading = rng.uniform(0, mask.shape), rng.normal(size=3)
    tips = [(root, sign * heading, rng.uniform(2.0, _THICKEST)) for sign in (1, -1)]
    while tips:
        place, heading, radius = tips.pop()
        while radius >= _THINNEST and ((place >= 0) & (place < mask.shape)).all():
            _paint_ball(mask, place, radius)
            heading = heading / np.linalg.norm(heading) + rng.normal(0, 0.09, 3)
            place, radius = place + heading, radius * 0.996
            if rng.random() < _BRANCH_CHANCE:
                tips.append((place, heading + rng.normal(0, 0.8, 3), radius * 0.7))


def _paint_ball(mask: np.ndarray, centre: np.ndarray, radius: float) -> None:
    box = tuple(
        slice(max(int(c - radius), 0), min(int(c + radius) + 1, size))
        for c, size in zip(centre, mask.shape, strict=True)
    )
    squared = sum((axis - c) ** 2 for axis, c in zip(np.ogrid[box], centre, strict=True))
    mask[box] |= squared <= radius**2


def _smooth_field(shape: Shape, rng: np.random.Generator) -> np.ndarray:
    knots = 5
    return ndimage.zoom(rng.normal(size=(knots,) * 3), np.divide(shape, knots), order=1)
