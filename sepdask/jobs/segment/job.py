"""Classify every voxel of an image of any size, into OME-Zarr."""

import os
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from distributed import Client

from sepdask.cluster.stopping import stoppable
from sepdask.engine.estimates import EstimatedJob, Estimates
from sepdask.engine.fingerprints import input_fingerprint
from sepdask.engine.job import Job
from sepdask.engine.options import RunOptions
from sepdask.engine.output_region import OutputRegion
from sepdask.engine.planning.layout import LayoutOptions, ShapeLike
from sepdask.engine.pyramid import Pyramid
from sepdask.engine.run import run_job
from sepdask.errors import InputError, check_bool, one_of
from sepdask.io.image.opening import as_image, open_aligned
from sepdask.io.image.views import cropped
from sepdask.io.output.folder import OutputFolder
from sepdask.io.output.state import holds_output
from sepdask.jobs.segment.intensities import estimate_normalisation, stored_normalisation
from sepdask.jobs.segment.output import Contents, SegmentationOutput
from sepdask.jobs.segment.suitability import feeding_channels, warn_of_intensities, warn_of_spacing
from sepdask.jobs.segment.task import Segmenter
from sepdask.models.decisions import check_threshold
from sepdask.models.features import Normalisation
from sepdask.models.loading import load_model
from sepdask.models.model import Model


def segment(
    image: Any,
    model: Model | str | os.PathLike[str],
    out: str | os.PathLike[str],
    *,
    mask: Any = None,
    region: Any = None,
    channel: Any = None,
    threshold: float | None = None,
    probabilities: str = "uint8",
    uncertainty: bool = False,
    renormalise: bool = False,
    skip_nan: bool = False,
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
    """Segment ``image`` block by block, write OME-Zarr to ``out``, and return a report.

    The result does not depend on the blocks or the cluster. Running the same job again
    resumes it, or does nothing if it is finished.

    Parameters
    ----------
    image
        A path, a URL or an array, read with ``axes``, ``level`` and ``voxel_size`` as by
        `open_image`. A time series goes frame by frame, and with a 2D model a stack goes
        slice by slice.
    model
        A model, or the path of its file.
    mask
        An image of the same field, perhaps coarser, with one frame or as many as ``image``.
        Where it is 0, so are the labels and the probabilities.
    region
        Write only this box, equal to that part of the full run: "10:20,100:200,:" or slices.
    channel
        The image's channel, by index or name, for each one that the model reads.
    threshold
        In place of the model's.
    probabilities
        How to store them: "uint8" is round(255 p). With "none", the image is the labels.
    uncertainty
        Add a channel to the probabilities that is bright where more labels would help.
    renormalise
        Match the image's intensities to those of the training images, from a sample.
    skip_nan
        Voxels within the filters' reach of NaN or infinity count as outside the mask.
    ome_version
        Of the output: "0.5", the default, or "0.4".
    chunk, shard, block
        Lengths along the spatial axes, or one for all. A shard is a file of whole chunks;
        a block is one task's whole shards. Chosen from the image and the cluster if left out.
    overwrite
        Replace an earlier sepdask output. Nothing else is ever replaced.
    dry_run
        Return the job's plan in place of a report, and write nothing.
    part
        "I/N" does only that share of the full-resolution shards, with I from 0. Parts may run
        at once. A last run without ``part`` completes the output.
    client, workers, scheduler, memory
        Where to run: on a Dask client, on new processes with ``memory`` each, or on the
        scheduler at an address. By default, on the current client or else on threads.
    progress
        Show progress on stderr.
    """
    one_of("probabilities", probabilities, ("uint8", "float32", "none"))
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
    folder = OutputFolder.at(out)
    for role, item in {"image": image, "model": model, "mask": mask}.items():
        if isinstance(item, str | os.PathLike):
            folder.refuse_overlap(role, item)
    loaded = load_model(model)
    declared = as_image(image, axes=axes, level=level)
    source = as_image(declared, voxel_size=voxel_size)
    channels = feeding_channels(loaded, source, channel)
    # A coarse mask's spacing was written to match what the image declares, right or wrong.
    keep = None if mask is None else open_aligned(mask, declared, "mask", axes=axes, level=level)
    chosen = {
        "channel": None if channels == loaded.channels else list(channels),
        "threshold": None if threshold is None else check_threshold(threshold),
        "uncertainty": check_bool("uncertainty", uncertainty),
        "renormalise": check_bool("renormalise", renormalise),
        "skip_nan": check_bool("skip_nan", skip_nan),
    }
    decision = replace(loaded.decision, threshold=float(threshold or loaded.threshold))
    contents = Contents(decision, loaded.class_names or {}, probabilities, bool(uncertainty))
    preview = OutputRegion.of(source, region)
    task = Segmenter(source, keep, loaded, channels, contents, preview, bool(skip_nan))
    _refuse_conflicts(task, renormalise)
    like = cropped(source, preview.box)
    request = LayoutOptions.parse(
        like.spatial_axes, like.spatial_shape, chunk, shard, block, ome_version=ome_version
    )
    fingerprint = {
        "kind": "segment",
        "image": input_fingerprint(source, "image", folder),
        "mask": None if keep is None else input_fingerprint(keep, "mask", folder),
        "model": loaded.fingerprint(),
        "probabilities": probabilities,
        # Only the options in use, so that outputs from before they existed can be resumed.
        **{name: value for name, value in chosen.items() if value},
        **preview.record,
    }
    if not holds_output(folder) or overwrite:  # so the rerun of a finished job reads no pixels
        warn_of_spacing(loaded, source)
        if not renormalise:
            with stoppable(folder, lambda: bool(overwrite)):
                warn_of_intensities(loaded, source, keep, channels)
    pyramid = Pyramid.of(like, folder, overwrite=overwrite)
    output = SegmentationOutput(contents, like, pyramid, preview.record)
    job = (_renormalising if renormalise else _job)(task, output, fingerprint)
    return run_job(job, folder, request, options)


def _refuse_conflicts(task: Segmenter, renormalise: bool) -> None:
    model = task.model
    if (task.mask is not None or task.skip_nan) and 0 in model.classes and model.background != 0:
        raise InputError(
            "Voxels outside a mask get 0, but to this model 0 is an object and the background is "
            f"{model.background}. Leave {'skip_nan' if task.mask is None else 'the mask'} out, "
            "or train with another number for that class."
        )
    if task.contents.uncertainty and task.contents.probabilities == "none":
        raise InputError(
            "The uncertainty is a channel of the probabilities, so those cannot be 'none'. "
            "Leave one of the two options out."
        )
    if renormalise and model.intensities is None:
        raise InputError(
            "This model does not record the intensities of its training images, so an image "
            "cannot be matched to them. Train it again, or leave renormalise out."
        )


def _job(task: Segmenter, output: SegmentationOutput, fingerprint: dict[str, Any]) -> Job:
    work = task.work
    build = partial(output.build, "segment", work, task.compute)
    return Job(fingerprint, work, build, (task.image, task.mask))


def _renormalising(
    task: Segmenter, output: SegmentationOutput, asked: dict[str, Any]
) -> EstimatedJob:
    def find(_cluster: object) -> Estimates:
        return estimate_normalisation(task.model, task.image, task.mask, task.channels)

    def define(estimates: Estimates) -> Job:
        offset, scale = ([found[name] for found in estimates] for name in ("offset", "scale"))
        normalisation = Normalisation(np.array(offset), np.array(scale))
        features = replace(task.model.features, normalisation=normalisation)
        ready = replace(task, model=replace(task.model, features=features))
        noted = replace(output, notes={**output.notes, "normalisation": estimates})
        return _job(ready, noted, asked)

    guess = partial(stored_normalisation, task.model)
    return EstimatedJob(asked, guess, find, define, (task.image, task.mask))
