"""Gaussian, Gabor and oriented-flux banks. Lengths are in the unit of the voxel size."""

import itertools
import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike
from scipy import ndimage

from sepdask.errors import InputError, whole_number
from sepdask.filters.banks import FilterBank, SeparableBank

_GAUSSIAN_REACH = 4.0  # standard deviations
_ENVELOPE_REACH = 3.0
_ONE_OCTAVE = 3 * math.sqrt(math.log(2) / 2) / math.pi  # a Gabor envelope's σ, in wavelengths
_SAMPLES_PER_VOXEL = 7  # along each axis, to find how much of a voxel is inside a ball
_WIDEST = {2: 1025, 3: 129}


def gaussian_bank(
    sigmas: ArrayLike, voxel_size: Sequence[float], *, order: int = 2
) -> SeparableBank:
    """A Gaussian and all its derivatives up to ``order``, for each of ``sigmas``.

    ``voxel_size`` has 2 or 3 lengths. In 2D each σ gives G, Gy, Gx, Gyy, Gyx, Gxx and so on.
    A derivative of order n is multiplied by σⁿ, so that scales can be compared.
    """
    scales, spacing = lengths("sigmas", sigmas), _spacing(voxel_size)
    order = whole_number("order", order, minimum=0, maximum=4)
    reach = np.maximum(_reach("sigmas", _GAUSSIAN_REACH * scales.max(), spacing), -(-order // 2))
    derivatives = [d for n in range(order + 1) for d in derivative_axes(len(spacing), n)]
    factors = []
    for axis, step in enumerate(spacing):
        rows = itertools.product(scales / step, [d.count(axis) for d in derivatives])
        factors.append([_derivative(sigma, n, reach[axis]) * sigma**n for sigma, n in rows])
    return SeparableBank(factors)


def gabor_bank(
    wavelengths: ArrayLike, voxel_size: Sequence[float], *, n_orientations: int | None = None
) -> FilterBank:
    """An even and an odd Gabor filter, one octave wide, for each wavelength and orientation.

    The filters have mean 0 and norm 1. Orientations turn from x towards y in 2D (8 by default),
    and cover a hemisphere evenly in 3D (13 by default).
    """
    periods, spacing = lengths("wavelengths", wavelengths), _spacing(voxel_size)
    if periods.min() <= 2 * spacing.max():
        raise InputError(
            f"wavelengths has {periods.min():g}, but voxels of size {spacing.max():g} can only "
            f"hold waves longer than {2 * spacing.max():g}. Give longer wavelengths."
        )
    if n_orientations is None:
        n_orientations = 8 if len(spacing) == 2 else 13
    directions = _directions(whole_number("n_orientations", n_orientations), len(spacing))
    reach = _reach("wavelengths", _ENVELOPE_REACH * _ONE_OCTAVE * periods.max(), spacing)
    places = _places(reach, spacing)
    filters = []
    for period in periods:
        envelope = np.exp(-0.5 * (places**2).sum(axis=-1) / (_ONE_OCTAVE * period) ** 2)
        for direction, wave in itertools.product(directions, (np.cos, np.sin)):
            carrier = wave(2 * np.pi * (places @ direction) / period)
            taps = envelope * (carrier - np.average(carrier, weights=envelope))
            filters.append(taps / np.linalg.norm(taps))
    return FilterBank(filters)


def flux_bank(
    radii: ArrayLike, voxel_size: Sequence[float], *, sigma: float | None = None
) -> FilterBank:
    """The oriented flux matrix of Law and Chung, for each of ``radii``.

    Entry (i, j) is the mean, over a sphere, of the image's derivative along i times the normal's
    component j. Each radius gives yy, yx, xx in 2D and zz, zy, zx, yy, yx, xx in 3D. The image is
    first smoothed by a Gaussian of ``sigma``, by default the least of ``voxel_size``.
    """
    sizes, spacing = lengths("radii", radii), _spacing(voxel_size)
    smoothing = spacing.min() if sigma is None else lengths("sigma", sigma, counts=(1,))[0]
    margin = np.ceil(_GAUSSIAN_REACH * smoothing / spacing)
    reach = _reach("radii and sigma", sizes.max() + (margin - 0.5) * spacing, spacing)
    filters = []
    for radius in sizes:
        # By the divergence theorem, the flux is the Hessian's mean in the ball times r / ndim.
        ball = _ball(radius, reach, spacing) * radius / len(spacing)
        for axes in derivative_axes(len(spacing), 2):
            taps = ball
            for axis, step in enumerate(spacing):
                line = _derivative(smoothing / step, axes.count(axis), int(margin[axis]))
                taps = ndimage.convolve1d(taps, line, axis, mode="constant")
            filters.append(taps / spacing[list(axes)].prod())
    return FilterBank(filters)


def derivative_axes(ndim: int, order: int) -> list[tuple[int, ...]]:
    """The axes of each partial derivative of this order, such as (0, 1) for yx."""
    return list(itertools.combinations_with_replacement(range(ndim), order))


def lengths(name: str, values: ArrayLike, *, counts: Sequence[int] = ()) -> np.ndarray:
    """Return the argument ``values`` as positive numbers, or refuse it by ``name``."""
    try:
        array = np.atleast_1d(np.asarray(values, float))
    except (TypeError, ValueError):
        array = np.empty(0)
    counted = array.size in counts if counts else array.size > 0
    if array.ndim != 1 or not counted or not (np.isfinite(array) & (array > 0)).all():
        how_many = " or ".join(map(str, counts)) or "one or more"
        raise InputError(f"{name} is {values!r}, but must hold {how_many} lengths above zero.")
    return array


def _spacing(voxel_size: Sequence[float]) -> np.ndarray:
    return lengths("voxel_size", voxel_size, counts=(2, 3))


def _reach(name: str, distance: ArrayLike, spacing: np.ndarray) -> np.ndarray:
    """The taps on each side of the middle that cover ``distance``, for each axis."""
    reach = np.ceil(distance / spacing)
    if 2 * reach.max() + 1 > _WIDEST[len(spacing)]:
        raise InputError(
            f"These {name} need filters {2 * reach.max() + 1:.0f} voxels wide, and the limit is "
            f"{_WIDEST[len(spacing)]}. Give them in the unit of voxel_size, or use a coarser level."
        )
    return reach.astype(int)


def _places(reach: np.ndarray, spacing: np.ndarray) -> np.ndarray:
    """The position of each tap, as (*size, ndim)."""
    return (np.moveaxis(np.indices(2 * reach + 1), 0, -1) - reach) * spacing


def _derivative(sigma: float, order: int, reach: int) -> np.ndarray:
    """A Gaussian times the polynomial that makes it exact on polynomials up to ``order``.

    The sampled formula would answer to a constant when σ is under a voxel, as it often is along z.
    These taps become finite differences instead.
    """
    offsets = np.arange(-reach, reach + 1.0)
    gaussian = np.exp(-0.5 * (offsets / sigma) ** 2)
    gaussian = np.maximum(gaussian, 1e-7 * (np.abs(offsets) <= (order + 1) // 2))
    powers = (-offsets) ** np.arange(order + 1)[:, None]
    moments = np.eye(order + 1)[order] * math.factorial(order)
    return gaussian * (np.linalg.solve(powers * gaussian @ powers.T, moments) @ powers)


def _ball(radius: float, reach: np.ndarray, spacing: np.ndarray) -> np.ndarray:
    """The share of a ball's volume that lies in each voxel."""
    within = (np.arange(_SAMPLES_PER_VOXEL) + 0.5) / _SAMPLES_PER_VOXEL - 0.5
    offsets = [np.arange(-n, n + 1) for n in reach]
    counts = np.zeros(2 * reach + 1)
    for shifts in itertools.product(within, repeat=len(spacing)):
        squares = [((o + s) * h) ** 2 for o, s, h in zip(offsets, shifts, spacing, strict=True)]
        counts += sum(np.ix_(*squares)) <= radius**2
    return counts / counts.sum()


def _directions(count: int, ndim: int) -> np.ndarray:
    """Unit vectors spread evenly over a half circle or a hemisphere."""
    steps = np.arange(count)
    if ndim == 2:
        return np.column_stack([np.sin(np.pi * steps / count), np.cos(np.pi * steps / count)])
    heights, turns = (steps + 0.5) / count, np.pi * (3 - math.sqrt(5)) * steps  # Fibonacci spiral
    widths = np.sqrt(1 - heights**2)
    return np.column_stack([heights, widths * np.sin(turns), widths * np.cos(turns)])
