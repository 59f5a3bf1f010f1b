"""Draws patches from a pool, and varies them as other images of the same kind would."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from sepdask.geometry import Region, Shape
from sepdask.kernels.separable.load_rows import read_box
from sepdask.learn.network.pool import Pool
from sepdask.models.features import Normalisation

_BACKGROUND_SHARE = 1 / 3
_GAIN, _CHANNEL_GAIN, _MIN_OFFSET = 0.12, 0.04, 0.05  # standard deviations


@dataclass(frozen=True)
class Augmentation:
    """Mirrors on every axis, and changes contrast and brightness around the background's level.

    Only y and x are ever swapped, and only if ``transposes``: depth is blurred differently.
    """

    transposes: bool
    levels: np.ndarray  # for each channel
    spreads: np.ndarray  # of those levels, from image to image

    def apply(
        self, image: np.ndarray, targets: np.ndarray, turn: bool, rng: np.random.Generator
    ) -> np.ndarray:
        """Changes ``image`` (C, *spatial) in place, and returns its targets."""
        mirrors = [
            slice(None, None, -1 if turn and f else 1) for f in rng.integers(2, size=targets.ndim)
        ]
        turned, targets = image[:, *mirrors], targets[*mirrors]
        if turn and self.transposes and rng.random() < 0.5:
            turned, targets = turned.swapaxes(-1, -2), targets.swapaxes(-1, -2)
        # Often weak, so that classes which differ only in brightness can still be told apart.
        strength = 1.7 * rng.random()
        gains = np.exp(strength * rng.normal(rng.normal(0, _GAIN), _CHANNEL_GAIN, len(image)))
        shifts = strength * rng.normal(0, self.spreads + _MIN_OFFSET) + (1 - gains) * self.levels
        column = (-1, *[1] * targets.ndim)
        varied = turned * gains.astype(np.float32).reshape(column)
        np.add(varied, shifts.astype(np.float32).reshape(column), out=image)
        return targets


@dataclass(frozen=True)
class Patches:
    """Of ``shape``, with their ``halo``. Both have the images' axes, also for a 2D stack."""

    pool: Pool
    normalisation: Normalisation
    shape: Shape
    halo: Shape
    augmentation: Augmentation | None

    def draw(self, image: np.ndarray, turn: bool, rng: np.random.Generator) -> np.ndarray:
        """Fill ``image`` with a patch around a labelled voxel, and return its targets."""
        choice = np.searchsorted(self._cumulative_chances, rng.random(), side="right")
        index, wanted = divmod(int(choice), len(self.pool.cells[0].counts))
        cell = self.pool.cells[index]
        known = self.pool.crops[cell.crop].targets
        candidates = np.flatnonzero(known[cell.region.slices] == wanted)
        anchor = np.add(
            np.unravel_index(rng.choice(candidates), cell.region.shape), cell.region.start
        )
        last = np.maximum(np.subtract(known.shape, self.shape), 0)
        start = np.clip(anchor - rng.integers(self.shape), 0, last).tolist()
        region = Region.whole(self.shape).shifted(start)
        targets, inside = np.full(self.shape, -1, np.int8), known[region.slices]
        targets[Region.whole(inside.shape).slices] = inside
        filled = self.fill(image, cell.crop, region)
        return self.augmentation.apply(filled, targets, turn, rng) if self.augmentation else targets

    def fill(self, image: np.ndarray, crop: int, region: Region) -> np.ndarray:
        """Write a region of a crop and its halo to ``image``; return that with the crop's axes."""
        data, box, _ = self.pool.crops[crop]
        context = region.shifted(box.start).padded(self.halo)
        image = image.reshape(len(data), *context.shape)
        read_box(data, context, self.normalisation.scaling, image)
        return image

    @cached_property
    def _cumulative_chances(self) -> np.ndarray:
        """By cell and class. Busy background is drawn more often, as it is what misleads."""
        cells = self.pool.cells
        chances = np.array([cell.counts * cell.weight for cell in cells])
        contrasts = np.array([cell.contrast for cell in cells])
        chances[:, 0] *= 1 + contrasts / (np.average(contrasts, weights=chances[:, 0]) or 1)
        chances /= chances.sum(axis=0)
        chances[:, 0] *= _BACKGROUND_SHARE / (1 - _BACKGROUND_SHARE) * (chances.shape[1] - 1)
        cumulative = chances.cumsum()
        return cumulative / cumulative[-1]
