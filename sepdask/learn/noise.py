"""Estimate an image's noise from a seeded sample that does not depend on chunks or blocks.

The sample is cut into squares in the yx plane. White noise is equally strong at all of a square's
frequencies, and independent between them, while structure is mostly at the low ones. So the low
frequencies choose the plainest squares, and the high ones measure the noise without bias.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from scipy import fft, special

from sepdask.geometry import Grid
from sepdask.io.image.image import Image, read_mask
from sepdask.models.denoising.noise import GaussianNoise, Noise, PhotonNoise

_SIDE = 8
_BOXES = {2: (512, 512), 3: (16, 128, 128)}
# Boxes are read until both the least of them and enough squares are seen, but never the most.
_MIN_BOXES, _MAX_BOXES = 16, 256
_ENOUGH_SQUARES = 2**14
_PLAIN_SHARE, _MIN_PLAIN = 0.25, 64
_LEVELS, _MIN_AT_A_LEVEL = 16, 8


@dataclass(frozen=True)
class _Squares:
    """Each square's mean, and its mean power at the low and at the ``n_high`` high frequencies."""

    mean: np.ndarray
    low: np.ndarray
    high: np.ndarray
    n_high: int

    def variance(self, among: np.ndarray) -> tuple[float, float]:
        """The mean level of the plainest squares ``among`` these numbers, and their noise."""
        count = max(math.ceil(_PLAIN_SHARE * len(among)), _MIN_PLAIN)
        plain = among[np.argsort(self.low[among], kind="stable")[:count]]
        median_of_unit_noise = 2 * special.gammaincinv(self.n_high / 2, 0.5) / self.n_high
        variance = np.median(self.high[plain]) / median_of_unit_noise
        return float(np.median(self.mean[plain])), float(variance)


def estimate_sigma(source: Image, mask: Image | None = None, channel: int = 0) -> float:
    """The standard deviation of white noise in one channel; 0 if all that is read is constant.

    Constant areas (padding, saturation), values that are not finite and whatever is outside
    ``mask`` are left out.
    """
    squares = _sample(source, mask, channel)
    if not len(squares.mean):
        return 0.0
    return _rounded(math.sqrt(squares.variance(np.arange(len(squares.mean)))[1]))


def estimate_photon_noise(
    source: Image, mask: Image | None = None, channel: int = 0
) -> PhotonNoise | None:
    """Fit a line to the variance at each level of brightness; None unless it clearly rises."""
    squares = _sample(source, mask, channel)
    order = np.argsort(squares.mean, kind="stable")
    if len(order) < 4 * _MIN_AT_A_LEVEL:
        return None
    # Most of a fluorescence image is dark, so the levels are split by value as well as by count.
    means = squares.mean[order]
    by_value = np.searchsorted(means, np.linspace(means[0], means[-1], _LEVELS, endpoint=False))
    cuts = np.union1d(by_value, np.arange(_LEVELS) * len(order) // _LEVELS)
    groups = [group for group in np.split(order, cuts) if len(group) >= _MIN_AT_A_LEVEL]
    points = np.array([(*squares.variance(group), len(group)) for group in groups]).reshape(-1, 3)
    level, variance, count = points[points[:, 1] > 0].T
    if len(np.unique(level)) < 4:
        return None
    weights = np.sqrt(np.minimum(count, 4 * _MIN_PLAIN)) / variance
    (gain, darkest), covariance = np.polyfit(level - level[0], variance, 1, w=weights, cov=True)
    if not (gain > 4 * math.sqrt(covariance[0, 0]) and gain * np.ptp(level) > 0.1 * darkest):
        return None
    return PhotonNoise(_rounded(gain), level[0].item() - _rounded(max(darkest, 0) / gain))


def doubts(
    noise: Noise, source: Image, mask: Image | None, channel: int, *, estimated: bool, whole: bool
) -> Iterator[str]:
    """Reasons why denoising with ``noise`` would disappoint; ``whole`` if it gives integers."""
    if isinstance(noise, GaussianNoise) and not (estimated and noise.sigma):
        return
    squares = _sample(source, mask, channel)
    if len(squares.mean) < _MIN_PLAIN // 4:
        return
    if isinstance(noise, GaussianNoise):
        brightest = np.argsort(squares.mean)[-max(len(squares.mean) // 20, _MIN_PLAIN // 4) :]
        bright = math.sqrt(squares.variance(brightest)[1])
        if bright > 2.5 * noise.sigma:
            yield (
                f"its noise is about {noise.sigma:.3g} where it is plain but {bright:.3g} where it "
                "is bright, so bright parts will hardly change. For fluorescence say "
                "noise='poisson' (--noise poisson); if the background is clipped, give sigma."
            )
        return
    lowest = noise.stabilise(squares.mean - 1.5 * np.sqrt(squares.high))
    if np.isnan(lowest).mean() > 0.1:
        yield (
            f"many values lie far below the offset, {noise.offset:.6g}, and will be left as they "
            "are. The offset is the dark level less (read noise)² / gain. Give a lower one."
        )
    elif whole and noise.gain * (np.quantile(squares.mean, 0.25) - noise.offset) < 1:
        yield (
            "its counts are so low that rounding to whole numbers will lose signal. "
            "Say dtype='float32' (--dtype float32)."
        )


def _rounded(value: float) -> float:
    """To more digits than the estimate has, and too few to differ between maths libraries."""
    return float(f"{value:.5g}")


def _sample(source: Image, mask: Image | None, channel: int) -> _Squares:
    shape = source.spatial_shape
    side = (min(_SIDE, shape[-2]), min(_SIDE, shape[-1]))
    frequency = np.add.outer(*(np.arange(n) / max(n - 1, 1) for n in side)).ravel()
    is_high = frequency > 0.55 * frequency.max()
    is_low = (frequency > 0) & ~is_high
    grid = Grid(shape, _BOXES[len(shape)])
    total = source.n_frames * len(grid)
    found: list[np.ndarray] = []
    for number in np.random.default_rng(0).choice(total, min(total, _MAX_BOXES), replace=False):
        frame, cell = divmod(int(number), len(grid))
        inside = _cut(read_mask(mask, grid[cell], frame), side).all(axis=(1, 2))
        if not inside.any():
            continue
        values = _cut(source.read(grid[cell], channels=[channel], frame=frame)[0], side)[inside]
        values = values[np.isfinite(values).all(axis=(1, 2))].astype(float)
        values = values[values.min(axis=(1, 2)) < values.max(axis=(1, 2))]
        if not len(values):
            continue
        power = np.square(fft.dctn(values, axes=(1, 2), norm="ortho")).reshape(len(values), -1)
        low = power[:, is_low].sum(axis=1) / max(is_low.sum(), 1)
        found.append(np.stack([values.mean(axis=(1, 2)), low, power[:, is_high].mean(axis=1)]))
        if len(found) >= _MIN_BOXES and sum(f.shape[1] for f in found) >= _ENOUGH_SQUARES:
            break
    mean, low, high = np.concatenate([np.empty((3, 0)), *found], axis=1)
    return _Squares(mean, low, high, int(is_high.sum()))


def _cut(box: np.ndarray, side: tuple[int, int]) -> np.ndarray:
    """The whole squares of every plane, as (n, *side)."""
    rows, columns = box.shape[-2] // side[0], box.shape[-1] // side[1]
    planes = box.reshape(-1, *box.shape[-2:])[:, : rows * side[0], : columns * side[1]]
    cells = planes.reshape(len(planes), rows, side[0], columns, side[1])
    return cells.swapaxes(2, 3).reshape(-1, *side)
