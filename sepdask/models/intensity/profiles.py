"""Measures the background, noise and contrast of an image from a sample of its boxes.

Each is measured in small tiles, and on the side away from the objects or only in tiles that hold
some, so that it hardly depends on how many objects there are.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import astuple, dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from sepdask.errors import InputError
from sepdask.kernels.padding import find_padding, zeros_are_padding

# The boxes of a sample and their number, by the number of spatial axes.
BOX_SHAPE = {2: (128, 128), 3: (2, 128, 128)}
N_BOXES = {2: 64, 3: 32}
MAX_TRIES = 512

_TILE, _MIN_TILE_VOXELS, _MAX_FINE_TILES = 64, 256, 96
_MIN_TEXTURE_TILES = 48  # in fewer, chance outweighs the faint asymmetry of a texture
_EXTREME_RANK = 12  # past the nine smoothed voxels that one hot pixel reaches
_SIGNIFICANT = 5.5  # standard deviations of the smoothed noise
_MAX_VALUE = 1e15  # larger ones mark missing data, or would overflow when squared


@dataclass(frozen=True)
class Profile:
    """One channel of one image, in its own units. What could not be measured is 0.

    ``level`` is the background, which over the image runs from ``low`` to ``high``. ``contrast``
    is how far objects stand out from it, and ``floor`` is the extreme on the other side. ``step``
    is the quantisation. The rest do not change with the gain: ``skew`` and ``fine_skew`` are
    negative where broad or thin structures are dark, and ``detail`` is the thin ones' share.
    ``noise_skew`` is negative where dark parts are noisier, and ``islands`` where dark parts are
    more often enclosed by bright ones than the reverse.
    """

    level: float
    low: float
    high: float
    floor: float
    noise: float
    contrast: float
    step: float
    skew: float
    fine_skew: float = 0.0
    detail: float = 0.0
    noise_skew: float = 0.0
    islands: float = 0.0

    def __post_init__(self) -> None:
        if not all(map(math.isfinite, astuple(self))) or min(self.noise, self.contrast) < 0:
            raise InputError("an intensity profile must be finite, with no negative spread")

    def scaled(self, gain: float) -> Profile:
        """The profile of the image times a positive ``gain``."""
        names = ("level", "low", "high", "floor", "noise", "contrast", "step")
        return replace(self, **{name: gain * getattr(self, name) for name in names})


@dataclass(frozen=True)
class TrainingProfiles:
    """What a model records of its training images.

    ``channels[c]`` holds a profile for each image, measured with ``polarities[c]``: 1 if objects
    are brighter than the background, or -1. ``zeros_are_real`` unless they would be padding.
    """

    channels: tuple[tuple[Profile, ...], ...]
    polarities: tuple[int, ...]
    zeros_are_real: bool

    def __post_init__(self) -> None:
        if len(self.polarities) != len(self.channels) or not {*self.polarities} <= {1, -1}:
            raise InputError("each channel's intensity profiles need a polarity of 1 or -1")

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> TrainingProfiles:
        channels = tuple(tuple(Profile(**one) for one in own) for own in stored["channels"])
        return cls(channels, tuple(stored["polarities"]), bool(stored["zeros_are_real"]))


@dataclass(frozen=True)
class IntensitySample:
    """The ``channels`` of an image's sample, and whether runs of zeros in it are padding."""

    channels: tuple[ChannelSample, ...]
    zeros_are_padding: bool

    @classmethod
    def of(
        cls, boxes: Sequence[tuple[np.ndarray, np.ndarray]], n_channels: int, *, may_pad: bool
    ) -> IntensitySample:
        """From pairs of data (C, *spatial) and where it is valid."""
        is_padding = may_pad and zeros_are_padding(data for data, _ in boxes)
        planes: list[list[np.ndarray]] = [[] for _ in range(n_channels)]
        for data, valid in boxes:
            if is_padding and (padding := find_padding(data)) is not None:
                valid = valid & ~padding
            for own, channel in zip(planes, data, strict=True):
                with np.errstate(over="ignore"):
                    values = channel.astype(np.float32)
                values[~(valid & (np.abs(values) < _MAX_VALUE))] = np.nan
                own.append(values.reshape(-1, *values.shape[-2:]))
        return cls(tuple(map(ChannelSample, planes)), is_padding)


class ChannelSample:
    """The tiles of one channel that are not constant, as rows with NaN where there is no value."""

    def __init__(self, boxes: Sequence[np.ndarray]) -> None:
        usable = [box for box in boxes if min(box.shape[1:]) > 2]
        none = np.empty((0, _TILE**2), np.float32)
        smooth = np.concatenate([none, *(_tiles(_smoothed(box)) for box in usable)])
        raw = np.concatenate([none, *(_tiles(box[:, 1:-1, 1:-1]) for box in usable)])
        ordered = np.sort(smooth, axis=1)
        counts = np.count_nonzero(ordered == ordered, axis=1)
        varies = ordered[np.arange(len(counts)), counts - 1] > ordered[:, 0]
        kept = varies & (counts >= max(counts.max(initial=0) // 4, _MIN_TILE_VOXELS))
        self._raw, self._smooth, self._ordered = raw[kept], smooth[kept], ordered[kept]
        self._counts = counts[kept]

    def __len__(self) -> int:
        return len(self._counts)

    @property
    def median(self) -> float:
        return float(np.median(self._at(0.5))) if len(self) else 0.0

    @cached_property
    def step(self) -> float:
        """The distance between neighbouring values, or 0 if they seem continuous."""
        values = self._raw.ravel()[:: max(self._raw.size // 2**16, 1) | 1]
        values = values[values == values]
        gaps = np.diff(np.unique(values).astype(float))
        if not 2 < len(gaps) < len(values) / 4:
            return 0.0
        single = gaps[gaps < 1.5 * gaps.min()]
        return float(single.mean()) if len(single) > len(gaps) / 4 else 0.0

    def quantiles(self, shares: Sequence[float], *, objects: int = 0) -> np.ndarray:
        """Of the values; with ``objects`` 1 or -1, only in tiles with bright or dark objects."""
        rows = self._raw[self._tile_statistics(objects)[-1]] if objects else self._raw
        values = np.sort(rows[rows == rows]).astype(float)
        return values[(np.array(shares) * (len(values) - 1)).round().astype(int)]

    def profile(self, polarity: int) -> Profile:
        """``polarity`` is 1 if objects are taken to be brighter than the background, or -1."""
        levels, heights, noise, has_objects = self._tile_statistics(polarity)
        low, level, high = np.quantile(levels, [0.1, 0.5, 0.9])
        # Structures on the other side, such as dark objects among bright ones, move the level.
        other = level + 1.5 * (self.median - level)
        low, high = min(low, other), max(high, other)
        darkest, middle, brightest = self._extreme(-1), self._at(0.5), self._extreme(1)
        spans = brightest - darkest
        shows = spans > 1.5 * self._threshold(noise)
        skews = (brightest + darkest - 2 * middle)[shows] / spans[shows]
        is_resolved = noise > 0.6 * self.step
        values = (
            level,
            low,
            high,
            np.median(darkest if polarity > 0 else brightest),
            math.sqrt(max(noise**2 - self.step**2 / 12, 0)) if is_resolved else 0,
            _weighted_median(heights[has_objects], heights[has_objects]),
            self.step,
            _weighted_median(skews, spans[shows]) * _trust(len(skews)),
            *self._fine_structure(np.flatnonzero(shows)[:_MAX_FINE_TILES]),
            *self._asymmetries(np.flatnonzero(shows)[:_MAX_FINE_TILES]),
        )
        # To more digits than they have, and too few to differ between maths libraries.
        return Profile(*(float(f"{value:.6g}") for value in values))

    def _fine_structure(self, tiles: np.ndarray) -> tuple[float, float]:
        """The skewness of a Laplacian in those tiles, and its spread over that of the values."""
        values = self._smooth[tiles].reshape(-1, _TILE, _TILE).astype(float)
        values = values[np.isfinite(values[:, :16, :16]).all(axis=(1, 2))]
        if not len(values):
            return 0.0, 0.0
        inner, before, after = slice(3, -3), slice(-6), slice(6, None)
        around = sum(values[:, end, inner] + values[:, inner, end] for end in (before, after))
        fine = values[:, inner, inner] - around / 4
        power = np.nanmean(fine * fine, axis=(1, 2)) + 1e-60
        skews = np.nanmean(fine * fine * fine, axis=(1, 2)) / power**1.5
        return np.median(skews) * _trust(len(skews)), np.median(
            np.sqrt(power) / np.nanstd(values, axis=(1, 2))
        )

    def _asymmetries(self, tiles: np.ndarray) -> tuple[float, float]:
        """The noise skew and the islands, which tell bright from dark in a dense texture."""
        tiles = tiles[self._counts[tiles] > 0.9 * _TILE**2]
        if len(tiles) < _MIN_TEXTURE_TILES:
            return 0.0, 0.0
        planes = self._smooth, self._raw
        smooth, raw = (a[tiles].reshape(-1, _TILE, _TILE)[:, :-2, :-2] for a in planes)
        bright = smooth > self._at(0.5)[tiles, None, None]
        pairs = bright[:, 1:].view("u1") + bright[:, :-1]
        corners = pairs[..., 1:] + pairs[..., :-1]
        convex, concave = np.count_nonzero(corners == 1), np.count_nonzero(corners == 3)
        power = np.nan_to_num(np.abs(np.diff(np.diff(raw, 2, axis=1), 2, axis=2)))
        inner = bright[:, 1:-1, 1:-1]
        if not (convex + concave and inner.any() and power.any()):
            return 0.0, 0.0
        high, low = (power.mean(where=half, dtype=float) for half in (inner, ~inner))
        return (high - low) / (high + low), (convex - concave) / (convex + concave)

    def _tile_statistics(self, polarity: int) -> tuple[np.ndarray, np.ndarray, float, np.ndarray]:
        """Each tile's background and its objects' height; the noise; which tiles have objects."""
        is_ground = polarity * self._smooth <= polarity * self._at(0.5)[:, None].astype("f4")
        squares = np.square(np.where(is_ground, self._raw - self._smooth, 0)).sum(1, dtype=float)
        noise = math.sqrt(np.median(squares / is_ground.sum(axis=1)) * 9 / 8)
        # Noise moves a low quantile by a known amount, and objects hardly move it.
        levels = self._at(0.5 - 0.4 * polarity) + polarity * 1.28 * noise / 3
        heights = polarity * (self._extreme(polarity) - levels)
        return levels, heights - noise / 2, noise, heights > self._threshold(noise)

    def _threshold(self, noise: float) -> float:
        return _SIGNIFICANT * max(noise, self.step) / 3

    def _at(self, share: float) -> np.ndarray:
        return self._ranked((share * self._counts).astype(int))

    def _extreme(self, side: int) -> np.ndarray:
        ranks = np.full(len(self), _EXTREME_RANK)
        return self._ranked(self._counts - 1 - ranks if side > 0 else ranks)

    def _ranked(self, ranks: np.ndarray) -> np.ndarray:
        return self._ordered[np.arange(len(self)), ranks].astype(float)


def _smoothed(planes: np.ndarray) -> np.ndarray:
    """The mean of each whole 3 x 3 square."""
    rows = planes[:, :-2] + planes[:, 1:-1] + planes[:, 2:]
    return (rows[..., :-2] + rows[..., 1:-1] + rows[..., 2:]) / np.float32(9)


def _tiles(planes: np.ndarray) -> np.ndarray:
    n, rows, columns = len(planes), *(-(-side // _TILE) for side in planes.shape[1:])
    whole = np.full((n, rows * _TILE, columns * _TILE), np.nan, np.float32)
    whole[:, : planes.shape[1], : planes.shape[2]] = planes
    return whole.reshape(n, rows, _TILE, columns, _TILE).swapaxes(2, 3).reshape(-1, _TILE**2)


def _trust(n_tiles: int) -> float:
    """A factor that shrinks a skew from few tiles, where it may be chance."""
    return n_tiles / (n_tiles + 1)


def _weighted_median(values: np.ndarray, weights: np.ndarray) -> float:
    if not len(values):
        return 0.0
    order = np.argsort(values, kind="stable")
    totals = weights[order].cumsum()
    return float(values[order][np.searchsorted(totals, totals[-1] / 2)])
