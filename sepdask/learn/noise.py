"""Estimate an image's noise from a seeded sample that does not depend on chunks or blocks.

The sample is cut into squares in the yx plane. White noise is equally strong at all of a square's
frequencies, and independent between them, while structure is mostly at the low ones. So the low
frequencies choose the plainest squares, and the high ones measure the noise without bias.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Literal

import numpy as np
from scipy import fft, optimize, special

from sepdask.io.image.image import Image
from sepdask.io.image.sampling import sample_boxes
from sepdask.models.denoising.noise import GaussianNoise, Noise, PhotonNoise

BOXES = {2: (512, 512), 3: (16, 128, 128)}
TRIES = 1024
_SIDE = 8
_MIN_BOXES, _ENOUGH_SQUARES = 16, 2**14  # reading goes on until there are both
_PLAIN_SHARE, _MIN_PLAIN, _MANY = 0.25, 16, 64
_LEVELS, _MIN_AT_A_LEVEL = 12, 8
_MIN_RISE = 1.2  # of the variance, from the darkest level to the brightest, for photon noise
_OUTLIER = 0.15  # in the logarithm of the variance
# Bands, by the sum of a coefficient's two frequencies as a share of the highest.
_BANDS = (0, 0.15, 0.3, 0.4, 0.55, 0.7, 1)
_LOWEST, _HIGH = _BANDS[1], _BANDS[4]
# Ratios of the power in one band to that in the next.
_MAX_WHITE_SLOPE, _MAX_USABLE_SLOPE = 1.4, 3  # between the two highest bands
_MAX_CORRELATED_SLOPE = 2  # between the second band and the third
_ROUNDING = 1e-14  # relative to the values
_MAX_VALUE = 1e100  # larger values mark missing data, and their squares could overflow


@dataclass(frozen=True)
class NoiseSample:
    """Each square's mean, and its mean power in the bands of ``structure`` and of ``noise``.

    The latter has ``n_frequencies``. It is the highest band, unless the noise ``is_correlated``
    between neighbours, which weakens it there. ``at_floor`` marks the squares that are clipped
    from below. ``varies`` is whether anything that was read is not constant.
    """

    means: np.ndarray
    structure: np.ndarray
    noise: np.ndarray
    at_floor: np.ndarray
    n_frequencies: int
    is_correlated: bool
    varies: bool

    @classmethod
    def of(cls, source: Image, mask: Image | None = None, channel: int = 0) -> NoiseSample:
        """Sample one channel, without constant, clipped, masked or non-finite squares."""
        shape = source.spatial_shape
        side = (min(_SIDE, shape[-2]), min(_SIDE, shape[-1]))
        frequency = np.add.outer(*(np.arange(n) / max(n - 1, 1) for n in side)).ravel()
        frequency /= frequency.max() or 1
        found = [(np.empty(0), np.empty((0, len(frequency))), np.empty((0, 3), bool))]
        for box in sample_boxes(
            source, BOXES[len(shape)], mask=mask, channels=[channel], tries=TRIES
        ):
            squares = _cut(box.data[0], side)[_cut(box.valid, side).all(axis=(1, 2))]
            found.append(_measure(squares.astype(float), frequency))
            if len(found) > _MIN_BOXES and sum(len(f[0]) for f in found) >= _ENOUGH_SQUARES:
                break
        means, power, flags = (np.concatenate(part) for part in zip(*found, strict=True))
        is_cut_off, has_spike, at_floor = flags.T
        kept = ~is_cut_off & ~has_spike
        if kept.sum() < _MIN_PLAIN:  # at very low counts, every photon is a spike
            kept = ~is_cut_off & (is_cut_off.sum() < 0.8 * len(means))
        means, power, at_floor = means[kept], power[kept], at_floor[kept]
        kind = _kind_of_noise(means[~at_floor], power[~at_floor], frequency)
        if kind == "hidden":
            means, power, at_floor = means[:0], power[:0], at_floor[:0]
        is_correlated = kind == "correlated"
        low, high = (_LOWEST, _HIGH) if is_correlated else (_HIGH, 1)
        structure, noise = _band(power, frequency, 0, low), _band(power, frequency, low, high)
        count = np.count_nonzero((frequency > low) & (frequency <= high))
        return cls(means, structure, noise, at_floor, int(count), is_correlated, len(found) > 1)

    def best_model(self) -> Noise:
        """Photon noise if the variance clearly rises with the level, and otherwise Gaussian."""
        model = self.photon_noise() or GaussianNoise(self.sigma())
        clear = ~self.at_floor
        if clear.sum() < _MIN_PLAIN or clear.mean() > 0.75:
            return model
        # A background that is clipped at 0 hides noise, so its variance may not predict the rest's.
        bright = clear & (self.means >= np.sort(self.means[clear])[-2 * _MIN_PLAIN :][0])
        level, variance = self._variance(np.flatnonzero(bright))
        if 2 / 3 < model.sigma_at(level) ** 2 / (variance or math.inf) < 3 / 2:
            return model
        columns = ("means", "structure", "noise", "at_floor")
        return replace(self, **{name: getattr(self, name)[clear] for name in columns}).best_model()

    def level_range(self) -> tuple[float, float]:
        """The means of the darkest square and of the brightest."""
        return float(self.means.min()), float(self.means.max())

    def sigma(self) -> float:
        """The standard deviation of the noise where the image is plainest; 0 if it has none."""
        if not len(self.means):
            return 0.0
        variance = self._variance(np.arange(len(self.means)))[1]
        is_rounding = variance < _ROUNDING**2 * np.median(self.means**2 + self.structure)
        return 0.0 if is_rounding else _rounded(math.sqrt(variance))

    def photon_noise(self) -> PhotonNoise | None:
        """Fit a line to the variance at each level of brightness; None unless it clearly rises."""
        if len(self.means) < 4 * _MIN_AT_A_LEVEL:
            return None
        level, variance, count = self._variance_by_level()
        if len(np.unique(level)) < 4:
            return None
        position = (level - level[0]) / (level[-1] - level[0])
        weights = np.sqrt(np.minimum(count / _MANY, 1))
        unit = np.median(variance)

        def errors(log_ends: np.ndarray) -> np.ndarray:
            line = np.interp(position, (0, 1), np.exp(log_ends))
            error = weights * np.log(line * unit / variance)
            # Texture can only add to a level's variance, so points far above the line count less.
            return error / np.sqrt(1 - np.minimum(error, 0) / _OUTLIER)

        start = np.log(variance[[0, -1]] / unit)
        fit = optimize.least_squares(errors, start)
        darkest, brightest = np.exp(fit.x) * unit
        # The typical error of one level, which is never below that of sampling.
        scatter = max(np.median(np.abs(fit.fun)) * 1.5, 0.04)
        if brightest < darkest * max(_MIN_RISE, math.exp(3 * scatter)):
            return None
        gain = (brightest - darkest) / (level[-1] - level[0])
        return PhotonNoise(_rounded(gain), level[0].item() - _rounded(darkest / gain))

    def _variance_by_level(self) -> np.ndarray:
        """The level, variance and number of squares of each group, from dark to bright."""
        order = np.argsort(self.means, kind="stable")
        means = self.means[order]
        # Most of a fluorescence image is dark, so the squares are split by value as well as count.
        top = means[-_MIN_AT_A_LEVEL]
        by_value = np.searchsorted(means, np.linspace(means[0], top, _LEVELS, endpoint=False))
        cuts = np.union1d(by_value, np.arange(0, _LEVELS, 2) * len(order) // _LEVELS)
        groups = [group for group in np.split(order, cuts) if len(group) >= _MIN_AT_A_LEVEL]
        points = np.array([(*self._variance(group), len(group)) for group in groups]).reshape(-1, 3)
        return points[points[:, 1] > 0].T

    def _variance(self, among: np.ndarray) -> tuple[float, float]:
        """The median level of the plainest squares ``among`` these, and their noise variance."""
        plain = among[_plainest(self.structure[among])]
        half = self.n_frequencies / 2
        median_of_unit_noise = special.gammaincinv(half, 0.5) / half
        variance = np.median(self.noise[plain]) / median_of_unit_noise
        return float(np.median(self.means[plain])), float(variance)


def _measure(
    squares: np.ndarray, frequency: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The mean and power spectrum of each square that varies, and three flags for it.

    They say if it meets saturation or padding, has a hot pixel, and reaches a clipped floor.
    """
    clipped = _piled_up(squares)
    least, most = squares.min(axis=(1, 2)), squares.max(axis=(1, 2))
    kept = (least < most) & (np.maximum(-least, most) < _MAX_VALUE)
    squares, least, most = squares[kept], least[kept], most[kept]
    means = squares.mean(axis=(1, 2))
    power = np.square(fft.dctn(squares, axes=(1, 2), norm="ortho")).reshape(-1, len(frequency))
    has_edge = _band(power, frequency, 0, _HIGH) > 3 * _band(power, frequency, _HIGH, 1)
    has_spike = np.maximum(most - means, means - least) ** 2 > power[:, 1:].sum(axis=1) / 2
    at_floor = np.isin(least, clipped)
    # A specimen fades into a clipped background, while padding leaves a gap in the values.
    above = squares > least[:, None, None]
    gap = squares.min(axis=(1, 2), where=above, initial=np.inf) - least
    has_gap = gap > (squares.mean(axis=(1, 2), where=above) - least) / 2
    is_cut_off = np.isin(most, clipped) | (at_floor & has_edge & has_gap)
    return means, power, np.stack([is_cut_off, has_spike, at_floor], axis=1)


def _piled_up(values: np.ndarray) -> np.ndarray:
    """The values that are far more common than their neighbours: saturation and padding."""
    distinct, counts = np.unique(values, return_counts=True)
    neighbours = np.maximum(np.append(counts[1:], 0), np.append(0, counts[:-1]))
    return distinct[(counts >= 2 * _SIDE) & (counts > 3 * neighbours)]


def _kind_of_noise(
    means: np.ndarray, power: np.ndarray, frequency: np.ndarray
) -> Literal["white", "correlated", "hidden"]:
    """Judge the noise by the spectrum of the plainest squares.

    White noise is a level floor at the high frequencies. Interpolated noise is level at the low
    ones, and fainter than the specimen. With neither, noise cannot be told from texture.
    """
    if len(frequency) < _SIDE**2 or len(power) < _MANY:
        return "white"
    plain = power[_plainest(_band(power, frequency, 0, _LOWEST))]
    _, low, middle, _, high, highest = (
        np.median(_band(plain, frequency, *limits)) for limits in pairwise(_BANDS)
    )
    if high <= _MAX_WHITE_SLOPE * highest:
        return "white"
    if low < _MAX_CORRELATED_SLOPE * middle and means.var() * len(frequency) > 10 * low:
        return "correlated"
    return "white" if high < _MAX_USABLE_SLOPE * highest else "hidden"


def _plainest(structure: np.ndarray) -> np.ndarray:
    count = max(math.ceil(_PLAIN_SHARE * len(structure)), _MIN_PLAIN)
    return np.argsort(structure, kind="stable")[:count]


def _band(power: np.ndarray, frequency: np.ndarray, low: float, high: float) -> np.ndarray:
    """Each square's mean power at frequencies above ``low`` and up to ``high``."""
    inside = (frequency > low) & (frequency <= high)
    return power[:, inside].sum(axis=1) / max(inside.sum(), 1)


def _rounded(value: float) -> float:
    """Round to more digits than an estimate has, and too few to differ between maths libraries."""
    return float(f"{value:.4g}")


def _cut(box: np.ndarray, side: tuple[int, int]) -> np.ndarray:
    """The whole squares of every plane, as (n, *side)."""
    rows, columns = box.shape[-2] // side[0], box.shape[-1] // side[1]
    planes = box.reshape(-1, *box.shape[-2:])[:, : rows * side[0], : columns * side[1]]
    cells = planes.reshape(len(planes), rows, side[0], columns, side[1])
    return cells.swapaxes(2, 3).reshape(-1, *side)
