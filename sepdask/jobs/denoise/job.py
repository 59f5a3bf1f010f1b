"""Denoise an image of any size by sparse coding of its patches."""

import os
from collections.abc import Sequence
from dataclasses import asdict, replace
from functools import partial
from typing import Any

import numpy as np
from distributed import Client
from numpy.typing import DTypeLike

from sepdask.cluster.resources import usable_cores
from sepdask.engine.estimates import EstimatedJob, Estimates
from sepdask.engine.fingerprints import input_fingerprint
from sepdask.engine.job import Job, Stage
from sepdask.engine.options import RunOptions, on_demand
from sepdask.engine.output_region import OutputRegion
from sepdask.engine.planning.layout import LayoutOptions, ShapeLike
from sepdask.engine.pyramid import Pyramid
from sepdask.engine.run import run_job
from sepdask.errors import InputError, check_bool
from sepdask.io.image.image import Image
from sepdask.io.image.opening import as_image, open_aligned
from sepdask.io.image.views import channel_indices, cropped, with_channels
from sepdask.io.output.arrays import OutputArray, ShardLayout
from sepdask.io.output.folder import OutputFolder
from sepdask.io.output.ome import image_attributes
from sepdask.jobs.denoise.arrays import check_without_out, denoised_like
from sepdask.jobs.denoise.denoising import Denoising
from sepdask.jobs.denoise.settings import Settings
from sepdask.kernels.downsample import mean
from sepdask.overlap import is_xarray


def denoise(
    image: Any,
    *,
    out: str | os.PathLike[str] | None = None,
    sigma: Any = None,
    dictionary: Any = None,
    method: str | None = None,
    stride: ShapeLike = None,
    noise: str = "gaussian",
    gain: Any = None,
    offset: Any = None,
    mask: Any = None,
    skip_nan: bool = False,
    region: Any = None,
    channel: Any = None,
    dtype: DTypeLike | None = None,
    seed: int = 0,
    axes: str | None = None,
    level: int | None = None,
    voxel_size: Sequence[float] | None = None,
    chunk: ShapeLike = None,
    shard: ShapeLike = None,
    block: ShapeLike = None,
    ome_version: str | None = None,
    overwrite: bool = False,
    dry_run: bool = False,
    part: str | None = None,
    client: Client | None = None,
    workers: int | None = None,
    scheduler: str | None = None,
    memory: str | int | None = None,
    progress: bool = False,
) -> Any:
    """Denoise each channel of each frame of a 2D or 3D image.

    With ``out``, write OME-Zarr there as `segment` does, and return a report. Without it, return
    the same kind of array as ``image``: NumPy, lazy dask or xarray. Chunks and blocks never change
    the result.

    Parameters
    ----------
    sigma
        The noise's standard deviation, or one for each channel. Estimated if left out.
    dictionary
        One from `learn_dictionary`, a SeparableBank that approximates its atoms, or the path of
        either. If left out, one is learned from each channel by ``method`` ("ksvd", the default,
        "rank1" or "kronecker") with ``seed``.
    stride
        The step between patches, for all axes or each: 1 in 2D and 2 in 3D by default.
        A larger one is faster and less exact.
    noise, gain, offset
        With "poisson", the variance at a level is ``gain * (level - offset)``, and is stabilised.
        Both are estimated if left out.
    mask
        Where this is 0, values are neither used nor changed, and may be NaN.
    skip_nan
        NaN and infinity count as outside the mask.
    region
        Write only this box, equal to that part of the full run: the noise and the dictionary
        still come from the whole image. Only with ``out``.
    channel
        Denoise and write only these channels, by index or name. Only with ``out``.
    dtype
        The result's type, if not the image's. Values are rounded and clipped, never rescaled.
    dry_run, part, voxel_size, ome_version
        As for `segment`, and only with ``out``. A dry run learns nothing.
    axes, level, chunk, shard, block, overwrite, client, workers, scheduler, memory, progress
        As for `segment`. Without ``out``, the cluster only learns the dictionary, and a NumPy
        array is denoised on ``workers`` threads, by default one for each core.
    """
    options = RunOptions.parse(
        overwrite=overwrite,
        dry_run=dry_run,
        part=part,
        progress=progress,
        client=client,
        workers=workers,
        scheduler=scheduler,
        memory=memory,
    )
    if out is None:
        storage = {"chunk": chunk, "shard": shard, "block": block, "ome_version": ome_version}
        reading = {"level": level, "region": region, "channel": channel, "voxel_size": voxel_size}
        check_without_out(image, **storage, **reading, part=part, dry_run=dry_run or None)
    else:
        folder = OutputFolder.at(out)
        for role, item in {"image": image, "dictionary": dictionary, "mask": mask}.items():
            folder.refuse_overlap(role, item)
    declared = as_image(image, axes=axes, level=level)
    keep = None if mask is None else open_aligned(mask, declared, "mask", axes=axes, level=level)
    source = as_image(declared, voxel_size=voxel_size)
    source = with_channels(source, channel_indices(source, channel))
    preview = OutputRegion.of(source, region)
    settings = Settings.parse(
        source,
        noise=noise,
        sigma=sigma,
        gain=gain,
        offset=offset,
        dictionary=dictionary,
        method=method,
        stride=stride,
        seed=seed,
    )
    task = Denoising(
        source, keep, _result_dtype(dtype, source), preview, check_bool("skip_nan", skip_nan)
    )
    if isinstance(image.data if is_xarray(image) else image, np.ndarray):
        task.check_whole()
    if out is not None:
        request = LayoutOptions.parse(
            source.spatial_axes, preview.box.shape, chunk, shard, block, ome_version
        )
        return run_job(_enquiry(task, settings, folder, options), folder, request, options)
    with on_demand(options, (source, keep)) as cluster:
        estimates = settings.find(source, keep, task.dtype, cluster, progress)
    task = replace(task, denoisers=settings.denoisers(estimates))
    return denoised_like(image, task, workers or usable_cores())


def _result_dtype(dtype: DTypeLike | None, source: Image) -> np.dtype:
    try:
        result = source.dtype if dtype is None else np.dtype(dtype).newbyteorder("=")
    except TypeError:
        result = np.dtype(object)
    if result.kind not in "uif" or result.itemsize > 8:
        named = f"{source.name} holds {result}" if dtype is None else f"dtype is {dtype!r}"
        raise InputError(f"{named}, but the result needs a dtype such as 'uint16' or 'float32'.")
    return result


def _enquiry(
    task: Denoising, settings: Settings, folder: OutputFolder, options: RunOptions
) -> EstimatedJob:
    image, mask = task.image, task.mask
    asked = {
        "kind": "denoise",
        "image": input_fingerprint(image, "image", folder),
        "mask": None if mask is None else input_fingerprint(mask, "mask", folder),
        "dtype": task.dtype.name,
        **settings.fingerprint(),
        **({"skip_nan": True} if task.skip_nan else {}),
        **task.preview.record,
    }
    like = cropped(image, task.preview.box)
    pyramid = Pyramid.of(like, folder, overwrite=options.overwrite)

    def build(
        task: Denoising, tiling: ShardLayout
    ) -> tuple[list[Stage], dict[str, dict[str, Any]]]:
        counts = image.n_frames, image.n_channels
        array = OutputArray("0", task.dtype, image.axes, *counts, like.spatial_shape, tiling)
        root = image_attributes(array, like, pyramid.steps, "denoised")
        root["sepdask"] = {"noise": [asdict(denoiser.noise) for denoiser in task.denoisers]}
        root["sepdask"] |= task.preview.record
        first = Stage("denoise", (array,), task.work, task.compute)
        return pyramid.stages(first, [[mean] * image.n_channels]), {"": root}

    def define(estimates: Estimates) -> Job:
        ready = replace(task, denoisers=settings.denoisers(estimates))
        return Job(asked, ready.work, partial(build, ready))

    guess = partial(settings.guess, image, mask, for_timing=options.dry_run)
    find = partial(settings.find, image, mask, task.dtype, progress=options.progress)
    return EstimatedJob(asked, guess, find, define, (image, mask))
