"""Denoise an image of any size by sparse coding of its patches."""

from dataclasses import asdict, replace
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from sepdask.cluster.resources import usable_cores
from sepdask.engine.estimates import EstimatedJob, Estimates
from sepdask.engine.fingerprints import input_fingerprint
from sepdask.engine.job import Job, Stage
from sepdask.engine.options import RunOptions, on_demand
from sepdask.engine.output_region import OutputRegion
from sepdask.engine.prepared import PreparedJob
from sepdask.engine.pyramid import Pyramid
from sepdask.engine.run import JobReport
from sepdask.errors import InputError
from sepdask.io.image.image import Image
from sepdask.io.image.opening import as_image, open_aligned
from sepdask.io.image.views import channel_indices, cropped, with_channels
from sepdask.io.output.arrays import OutputArray, ShardLayout
from sepdask.io.output.folder import OutputFolder
from sepdask.io.output.ome import image_attributes
from sepdask.jobs.denoise.arrays import check_without_out, denoised_like
from sepdask.jobs.denoise.denoising import Denoising
from sepdask.jobs.denoise.settings import Settings
from sepdask.jobs.denoise.spec import Denoise
from sepdask.kernels.downsample import mean
from sepdask.overlap import is_xarray


def prepare(spec: Denoise) -> PreparedJob[JobReport]:
    """Open and check the image and the settings, and return the job."""
    out = spec.destination()
    task, settings = _open(spec)
    job = _enquiry(task, settings, out.folder, out.options)
    return out.prepare(job, cropped(task.image, task.preview.box))


def denoise_array(spec: Denoise) -> Any:
    """Return the denoised image as the same kind of array that was given."""
    names = ["chunk", "shard", "block", "ome_version", "level", "region", "channel"]
    names += ["voxel_size", "part", "report"]
    given = {name: getattr(spec, name) for name in names}
    options = RunOptions.parse(
        overwrite=False, dry_run=False, part=None, progress=spec.progress, **spec.cluster
    )
    check_without_out(spec.image, **given, dry_run=spec.dry_run or None)
    task, settings = _open(spec)
    with on_demand(options, (task.image, task.mask)) as cluster:
        estimates = settings.find(task.image, task.mask, task.dtype, cluster, spec.progress)
    task = replace(task, denoisers=settings.denoisers(estimates))
    return denoised_like(spec.image, task, spec.workers or usable_cores())


def _open(spec: Denoise) -> tuple[Denoising, Settings]:
    declared = as_image(spec.image, axes=spec.axes, level=spec.level)
    mask = None
    if spec.mask is not None:
        mask = open_aligned(spec.mask, declared, "mask", axes=spec.axes, level=spec.level)
    source = as_image(declared, voxel_size=spec.voxel_size)
    source = with_channels(source, channel_indices(source, spec.channel))
    preview = OutputRegion.of(source, spec.region)
    settings = Settings.parse(
        source,
        noise=spec.noise,
        sigma=spec.sigma,
        gain=spec.gain,
        offset=spec.offset,
        dictionary=spec.dictionary,
        method=spec.method,
        stride=spec.stride,
        seed=spec.seed,
    )
    task = Denoising(source, mask, _result_dtype(spec.dtype, source), preview, spec.skip_nan)
    if isinstance(spec.image.data if is_xarray(spec.image) else spec.image, np.ndarray):
        task.check_whole()
    return task, settings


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
