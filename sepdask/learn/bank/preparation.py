"""Turn a piece of an image into a patch that is ready for sparse coding."""

import math
from dataclasses import dataclass

import numpy as np
from scipy import ndimage

from sepdask.geometry import Region, Shape

# The standard deviation of the local mean's Gaussian, as a fraction of the filter's size.
_BACKGROUND_WIDTH = 1 / 4
# A response is coded if it passes both this share of the patch's strongest, and this many
# standard deviations of its noise.
_SHARE_OF_PEAK = 0.15
_NOISE_SIGMAS = 3.0
_BLUR_OF_PURE_NOISE = 0.9  # voxels


@dataclass(frozen=True)
class Patch:
    """High-passed ``values``, in units where a response of 1 is just worth coding.

    ``valid`` is False, and the value 0, outside the mask or the image and where data was not
    finite. ``structure`` is the amplitude of what is not white noise, in the image's units.
    """

    values: np.ndarray
    valid: np.ndarray
    structure: float

    def __sizeof__(self) -> int:
        return self.values.nbytes + self.valid.nbytes


def prepare(data: np.ndarray, inside: np.ndarray, size: Shape, shape: Shape) -> Patch | None:
    """Return ``data`` as a patch of ``shape`` for filters of ``size``; None if constant."""
    valid = inside & np.isfinite(data)
    if _is_constant(data[valid]):
        return None
    values = _without_hot_pixels(np.where(valid, data, np.median(data[valid])).astype(float))
    if _is_constant(values[valid]):
        return None
    values = _high_pass(values, valid, size)
    noise, structure = _noise(values, valid), _structure(values, valid)
    values = _blur_noise(values, valid, noise)
    peak = math.sqrt(local_energy(values, size).max())
    threshold = max(_SHARE_OF_PEAK * peak, _NOISE_SIGMAS * noise)
    if not threshold > 0:
        return None
    padding = [(0, full - have) for full, have in zip(shape, data.shape, strict=True)]
    scaled = np.pad((values / threshold).astype(np.float32), padding)
    return Patch(scaled, np.pad(valid, padding), structure)


def squared_distances(size: Shape, unit: float) -> np.ndarray:
    """Return each tap's squared distance from the middle, in ``unit`` times the size."""
    offsets = np.moveaxis(np.indices(size), 0, -1) - (np.array(size) - 1) / 2
    return np.square(offsets / (unit * np.array(size))).sum(axis=-1)


def local_energy(values: np.ndarray, size: Shape) -> np.ndarray:
    """The sum of squares in a box of half the filter's size around each element."""
    box = [taps // 2 | 1 for taps in size]
    mean = ndimage.uniform_filter(np.square(values, dtype=float), box, mode="constant")
    return np.maximum(mean, 0) * math.prod(box)


def _is_constant(values: np.ndarray) -> bool:
    return values.size == 0 or values.min() == values.max()


def _without_hot_pixels(values: np.ndarray) -> np.ndarray:
    """Clip isolated outliers that lie beyond the other values by more than their range."""
    top, bottom = _highest_pair(values), -_highest_pair(-values)
    span = abs(top - bottom)
    lone = (values > top + span) | (values < bottom - span)
    return np.where(lone, np.median(values), values) if lone.any() else values


def _highest_pair(values: np.ndarray) -> float:
    """The highest level that two touching elements both reach."""
    best = float(values.min())
    remaining = values.copy()
    # Few elements are lone peaks, so walking down from the top ends almost at once.
    while remaining.max() > best:
        at = tuple(map(int, np.unravel_index(remaining.argmax(), values.shape)))
        around = Region(at, tuple(i + 1 for i in at)).grown([1] * values.ndim, values.shape)
        second = np.sort(values[around.slices], axis=None)[-2]
        best = max(best, min(second, values[at]))
        remaining[at] = -np.inf
    return best


def _high_pass(values: np.ndarray, valid: np.ndarray, size: Shape) -> np.ndarray:
    """Subtract the local mean of the valid elements, so that a mask's edge is not an edge."""
    widths = _BACKGROUND_WIDTH * np.array(size)
    total, weight = (
        ndimage.gaussian_filter(array, widths, mode="constant", truncate=3)
        for array in (values * valid, valid.astype(float))
    )
    return np.where(valid, values - total / np.where(valid, weight, 1), 0)


def _blur_noise(values: np.ndarray, valid: np.ndarray, noise: float) -> np.ndarray:
    """Blur in proportion to the noise's share of the variance, so filters do not fit noise."""
    variance = np.square(values[valid]).mean()
    share = noise**2 / variance if variance > noise**2 else 1.0
    return ndimage.gaussian_filter(values, _BLUR_OF_PURE_NOISE * share, mode="constant") * valid


def _neighbours(values: np.ndarray, valid: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return pairs of valid neighbours along y and x. z is left out, as it is often coarser."""
    in_rows, in_columns = valid[..., 1:] & valid[..., :-1], valid[..., 1:, :] & valid[..., :-1, :]
    return (
        np.concatenate([values[..., :-1][in_rows], values[..., :-1, :][in_columns]]),
        np.concatenate([values[..., 1:][in_rows], values[..., 1:, :][in_columns]]),
    )


def _noise(values: np.ndarray, valid: np.ndarray) -> float:
    """The standard deviation of white noise, from the median difference between neighbours."""
    first, second = _neighbours(values, valid)
    return float(np.median(np.abs(first - second))) / (0.6745 * math.sqrt(2)) if first.size else 0.0


def _structure(values: np.ndarray, valid: np.ndarray) -> float:
    """The root of the covariance of neighbours, less four standard errors."""
    first, second = _neighbours(values, valid)
    if not first.size:
        return 0.0
    products = first * second
    covariance = products.mean() - 4 * products.std() / math.sqrt(products.size)
    return math.sqrt(max(covariance, 0) * valid.mean())
