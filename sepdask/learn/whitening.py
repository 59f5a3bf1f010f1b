"""Removes the correlation between filter responses."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from sepdask.errors import InputError
from sepdask.models.classifiers.projection import Projection

_DAMPING, _HIGHEST_DAMPED_FLOOR = 10, 1e-2


@dataclass(frozen=True)
class Whitening:
    """``(features - mean) @ matrix`` are uncorrelated; separable responses are far from it."""

    mean: np.ndarray
    matrix: np.ndarray

    @classmethod
    def of(cls, features: np.ndarray, floor: float = 1e-6, *, damped: bool = False) -> Whitening:
        """``floor`` is a share of the largest variance. If ``damped``, it is raised past most of
        the variances: the faint directions are where one specimen differs from the next."""
        mean = features.mean(axis=0, dtype=np.float64)
        variances, axes = np.linalg.eigh((features - mean).T @ (features - mean) / len(features))
        if variances[-1] <= 1e-12 * (mean @ mean) + 1e-30:
            raise InputError(
                "The image looks the same at every labelled voxel, so there is nothing to learn. "
                "Check that the image and the channel are the ones that were labelled."
            )
        if damped:
            typical = float(np.median(variances) / variances[-1])
            floor = float(np.clip(_DAMPING * typical, floor, _HIGHEST_DAMPED_FLOOR))
        # The floor keeps float32 rounding, at least, from being amplified into a feature.
        return cls(mean, axes / np.sqrt(np.abs(variances) + floor * variances[-1]) @ axes.T)

    def __call__(self, features: np.ndarray) -> np.ndarray:
        return (features - self.mean.astype(np.float32)) @ self.matrix.astype(np.float32)

    def onto(self, directions: np.ndarray) -> Projection:
        """Whitens, and then projects onto the columns of ``directions``."""
        return Projection(self.matrix @ directions, -self.mean @ self.matrix @ directions)
