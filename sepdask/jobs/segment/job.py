"""Classify every voxel of an image of any size, into OME-Zarr."""

from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from sepdask.engine.estimates import EstimatedJob, Estimates
from sepdask.engine.job import Job
from sepdask.engine.output_region import OutputRegion
from sepdask.engine.prepared import PreparedJob
from sepdask.engine.run import JobReport
from sepdask.errors import InputError
from sepdask.io.image.opening import as_image, open_aligned
from sepdask.io.image.views import cropped
from sepdask.io.output.state import holds_output
from sepdask.jobs.segment.intensities import estimate_normalisation, stored_normalisation
from sepdask.jobs.segment.output import Contents, SegmentationOutput
from sepdask.jobs.segment.spec import Segment
from sepdask.jobs.segment.suitability import feeding_channels, warn_of_intensities, warn_of_spacing
from sepdask.jobs.segment.task import Segmenter
from sepdask.models.features import Normalisation
from sepdask.models.loading import load_model


def prepare(spec: Segment) -> PreparedJob[JobReport]:
    """Open and check the image, the model and the mask, and return the job."""
    out = spec.destination()
    model = load_model(spec.model)
    declared = as_image(spec.image, axes=spec.axes, level=spec.level)
    source = as_image(declared, voxel_size=spec.voxel_size)
    channels = feeding_channels(model, source, spec.channel)
    mask = None
    if spec.mask is not None:
        # A coarse mask's spacing was written to match what the image declares, right or wrong.
        mask = open_aligned(spec.mask, declared, "mask", axes=spec.axes, level=spec.level)
    chosen = {
        "channel": None if channels == model.channels else list(channels),
        "threshold": spec.threshold,
        "uncertainty": spec.uncertainty,
        "renormalise": spec.renormalise,
        "skip_nan": spec.skip_nan,
    }
    decision = replace(model.decision, threshold=float(spec.threshold or model.threshold))
    contents = Contents(decision, model.class_names or {}, spec.probabilities, spec.uncertainty)
    preview = OutputRegion.of(source, spec.region)
    task = Segmenter(source, mask, model, channels, contents, preview, spec.skip_nan)
    _refuse_conflicts(task, spec.renormalise)
    like = cropped(source, preview.box)
    fingerprint = {
        "kind": "segment",
        "image": out.fingerprint(source, "image"),
        "mask": out.fingerprint(mask, "mask"),
        "model": model.fingerprint(),
        "probabilities": spec.probabilities,
        # Only the options in use, so that outputs from before they existed can be resumed.
        **{name: value for name, value in chosen.items() if value},
        **preview.record,
    }
    if not holds_output(out.folder) or spec.overwrite:  # a finished job's rerun reads no pixels
        warn_of_spacing(model, source)
        if not spec.renormalise:
            warn_of_intensities(model, source, mask, channels)
    output = SegmentationOutput(contents, like, out.pyramid(like), preview.record)
    job = (_renormalising if spec.renormalise else _job)(task, output, fingerprint)
    return out.prepare(job, like)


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
