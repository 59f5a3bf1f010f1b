"""`denoise` without an output: an array in, and the same kind of array back."""

import os
from functools import partial
from typing import Any

import numpy as np

from sepdask.cluster.resources import usable_cores
from sepdask.engine.options import RunOptions, on_demand
from sepdask.errors import InputError
from sepdask.geometry import Region
from sepdask.io.image.label_values import refuse_mask_without_zero
from sepdask.io.image.lazy import unmodified_source
from sepdask.jobs.denoise.spec import Denoise
from sepdask.jobs.denoise.task import DenoiseTask, task_for
from sepdask.overlap import is_dask, is_xarray, map_located, real_array

_NEED_OUT = "chunk shard block ome_version level region channel voxel_size part report dry_run"


def denoise_array(spec: Denoise) -> Any:
    """Return the denoised image as the same kind of array that was given."""
    options = RunOptions.parse(
        overwrite=False, dry_run=False, part=None, progress=spec.progress, **spec.cluster
    )
    if isinstance(spec.image, str | os.PathLike) or not hasattr(spec.image, "shape"):
        raise InputError(
            "Without out, the image must be an array. Give out='result.ome.zarr', or pass "
            "sepdask.open_image(path) for a lazy result."
        )
    values = {name: getattr(spec, name) for name in _NEED_OUT.split()}
    if given := [name for name, v in values.items() if v is not None and v is not False]:
        raise InputError(f"{' and '.join(given)} cannot be used without out. Give out, or drop it.")
    task = task_for(spec)
    refuse_mask_without_zero(task.mask)
    with on_demand(options, (task.image, task.mask)) as cluster:
        task = task.with_estimates(task.estimate(cluster, Region.whole(task.image.spatial_shape)))
    return _denoised_like(spec.image, task, spec.workers or usable_cores())


def _denoised_like(image: Any, task: DenoiseTask, threads: int) -> Any:
    """The result as an array of the same kind, shape and order of axes as ``image``."""
    source, given = task.image, real_array(image)
    is_opened = is_xarray(image) and unmodified_source(image) is not None
    stored = source.axes if is_opened else source.stored_axes
    order = [stored.index(axis) for axis in source.axes]
    data = given.reshape([source.sizes[axis] for axis in stored]).transpose(order)
    spread = data.reshape(source.n_frames, source.n_channels, *source.spatial_shape)
    if is_dask(spread):
        halo, function = (0, 0, *task.halo), partial(_denoised_block, task)
        result = map_located(function, spread, halo, dtype=task.dtype, name="denoise")
    else:
        whole = Region.whole(spread.shape)
        result = _denoised_block(task, spread, whole, whole, threads)
    result = result.reshape(data.shape).transpose(np.argsort(order).tolist()).reshape(given.shape)
    if not is_xarray(image):
        return result
    return type(image)(result, image.coords, image.dims, image.name, image.attrs)


def _denoised_block(
    task: DenoiseTask, data: np.ndarray, box: Region, region: Region, threads: int = 1
) -> np.ndarray:
    """The result in ``region``, from the ``data`` in ``box``. All are over t, c and space."""
    result = np.empty(region.shape, task.dtype)
    read, wanted = (Region(each.start[2:], each.stop[2:]) for each in (box, region))
    for frame, (values, out) in enumerate(zip(data, result, strict=True), box.start[0]):
        task.fill(task.piece(values, read, wanted, frame), out, box.start[1], threads)
    return result
