"""Kinds of noise, each with a transform that gives it a standard deviation of 1.

Only arithmetic and square roots are used, which give the same bits on every CPU.
"""

import math
from dataclasses import dataclass

import numpy as np

_ROOT = math.sqrt(1.5)  # the Anscombe transform of no photons
# Read noise of any strength takes fewer than one value in a million this many photons below.
_DEEPEST = 6


@dataclass(frozen=True)
class GaussianNoise:
    """Noise with the same standard deviation at every level."""

    sigma: float

    def sigma_at(self, level: float) -> float:
        return self.sigma

    def stabilise(self, values: np.ndarray) -> np.ndarray:
        return np.divide(values, self.sigma, dtype=float)

    def restore(self, values: np.ndarray, change: np.ndarray) -> np.ndarray:
        """``values`` after a ``change`` to their stabilised form."""
        return values + np.multiply(change, self.sigma, dtype=float)


@dataclass(frozen=True)
class PhotonNoise:
    """The variance at a level is ``gain * (level - offset)``.

    A camera with read noise r has an ``offset`` of its dark level less r² / gain.
    """

    gain: float
    offset: float

    def sigma_at(self, level: float) -> float:
        return math.sqrt(self.gain * max(level - self.offset, 0))

    def stabilise(self, values: np.ndarray) -> np.ndarray:
        """The generalised Anscombe transform; NaN for what no camera gave, such as padding."""
        photons = np.subtract(values, self.offset, dtype=float) / self.gain
        photons[photons < -_DEEPEST] = np.nan
        photons += 0.375
        np.sqrt(np.maximum(photons, 0, out=photons), out=photons)
        return np.multiply(photons, 2, out=photons)

    def restore(self, values: np.ndarray, change: np.ndarray) -> np.ndarray:
        """``values`` after a ``change``, by Mäkitalo and Foi's closed-form unbiased inverse."""
        mean = np.maximum(self.stabilise(values) + change, _ROOT)
        tail = (_ROOT / 4 + (5 * _ROOT / 8 / mean - 11 / 8) / mean) / mean
        return self.offset + self.gain * np.maximum(mean * mean / 4 - 1 / 8 + tail, 0)


Noise = GaussianNoise | PhotonNoise
