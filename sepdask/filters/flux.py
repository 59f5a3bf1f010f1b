"""Optimally oriented flux (Law and Chung): how much each voxel looks like the middle of a tube."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from sepdask.errors import InputError, check_bool
from sepdask.filters.banks import FilterBank
from sepdask.filters.convolution import direct_convolution, filtered_axes_last
from sepdask.filters.designed import derivative_axes, flux_bank
from sepdask.filters.fourier import FourierConvolution
from sepdask.geometry import Region, axis_letter
from sepdask.overlap import Stencil, is_xarray, like, real_array


def oriented_flux(
    array: Any,
    radii: ArrayLike,
    *,
    voxel_size: Sequence[float] | None = None,
    dark: bool = False,
    sigma: float | None = None,
    threads: int = 1,
) -> Any:
    """Tubularity: the inward flux of the gradient across a tube, at the best of ``radii``.

    That is minus the sum of all but the largest eigenvalue of the matrix of ``flux_bank``. Tubes
    are brighter than their surroundings, unless ``dark``. ``radii`` and ``sigma`` are in the unit
    of ``voxel_size``, or in voxels without it. Returns float32 of the shape and kind of ``array``.
    """
    data = real_array(array)
    dims = array.dims if is_xarray(array) else ()
    if voxel_size is None:
        ndim = sum(axis_letter(d) in ("z", "y", "x") for d in dims) or data.ndim
        if ndim not in (2, 3):
            raise InputError(
                f"The array has shape {data.shape}, but must be 2D or 3D, or an xarray.DataArray "
                "whose dims include y and x."
            )
        voxel_size = (1.0,) * ndim
    bank = flux_bank(radii, voxel_size, sigma=sigma)
    bank = FilterBank(-bank.filters) if check_bool("dark", dark) else bank
    order = filtered_axes_last(dims, data.shape, bank.ndim)
    matrices = FourierConvolution(bank.filters, direct_convolution(bank, "reflect", 0, threads))
    stencil = Stencil("oriented_flux", _Tubularity(matrices), tuple(n // 2 for n in bank.size), 1)
    result = stencil(data.transpose(order)[None]).transpose(0, *(np.argsort(order) + 1).tolist())
    result = like(array, result, "filter", [0], dims)[0]
    return result.drop_vars("filter") if dims else result


@dataclass(frozen=True)
class _Tubularity:
    matrices: FourierConvolution

    def __call__(self, data: np.ndarray, region: Region, out: np.ndarray) -> None:
        n_entries = len(derivative_axes(len(region.shape), 2))

        def keep_best(tile: Region, responses: Iterator[np.ndarray]) -> None:
            best = out[0][tile.slices]
            best[...] = -np.inf
            while entries := list(islice(responses, n_entries)):
                for plane in np.ndindex(best.shape[:-2]):  # so that the arithmetic stays in cache
                    flux = _inward_flux([entry[plane].astype(float) for entry in entries])
                    np.maximum(best[plane], flux, out=best[plane])

        self.matrices.for_each_tile(data, region, keep_best)


@np.errstate(invalid="ignore")  # an infinite voxel gives NaN
def _inward_flux(entries: list[np.ndarray]) -> np.ndarray:
    """The largest eigenvalue less the trace, in closed form, from a matrix's upper triangle."""
    if len(entries) == 3:
        yy, yx, xx = entries
        return np.sqrt((yy - xx) ** 2 / 4 + yx**2) - (yy + xx) / 2
    zz, zy, zx, yy, yx, xx = entries
    mean = (zz + yy + xx) / 3
    zz, yy, xx = zz - mean, yy - mean, xx - mean
    spread = np.sqrt((zz**2 + yy**2 + xx**2) / 6 + (zy**2 + zx**2 + yx**2) / 3)
    determinant = zz * yy * xx + 2 * zy * zx * yx - zz * yx**2 - yy * zx**2 - xx * zy**2
    cosine = determinant / (2 * spread * spread**2 + np.finfo(float).tiny)
    return 2 * (spread * np.cos(np.arccos(cosine.clip(-1, 1)) / 3) - mean)
