"""`denoise` without an output: an array in, and the same kind of array back."""

import os
from typing import Any

import numpy as np

from sepdask.errors import InputError
from sepdask.geometry import Region
from sepdask.io.image.lazy import unmodified_source
from sepdask.jobs.denoise.denoising import Denoising
from sepdask.overlap import is_dask, is_xarray, map_located, real_array


def check_without_out(image: Any, **options: Any) -> None:
    if isinstance(image, str | os.PathLike) or not hasattr(image, "shape"):
        raise InputError(
            "Without out, the image must be an array. Give out='result.ome.zarr', or pass "
            "sepdask.open_image(path) for a lazy result."
        )
    if given := [name for name, value in options.items() if value is not None]:
        raise InputError(f"{' and '.join(given)} cannot be used without out. Give out, or drop it.")


def denoised_like(image: Any, task: Denoising, threads: int) -> Any:
    """The result as an array of the same kind, shape and order of axes as ``image``."""
    source, given = task.image, real_array(image)
    is_opened = is_xarray(image) and unmodified_source(image) is not None
    stored = source.axes if is_opened else source.stored_axes
    order = [stored.index(axis) for axis in source.axes]
    data = given.reshape([source.sizes[axis] for axis in stored]).transpose(order)
    spread = data.reshape(source.n_frames, source.n_channels, *source.spatial_shape)
    if is_dask(spread):
        halo = (0, 0, *task.halo)
        result = map_located(task.on_array, spread, halo, dtype=task.dtype, name="denoise")
    else:
        whole = Region.whole(spread.shape)
        result = task.on_array(spread, whole, whole, threads)
    result = result.reshape(data.shape).transpose(np.argsort(order).tolist()).reshape(given.shape)
    if not is_xarray(image):
        return result
    return type(image)(result, image.coords, image.dims, image.name, image.attrs)
