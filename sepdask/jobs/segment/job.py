"""Classify every voxel of an image of any size, into OME-Zarr."""

from dataclasses import replace
from functools import cache, partial
from typing import Any

from sepdask.engine.estimates import EstimatedJob, Estimates
from sepdask.engine.job import Job
from sepdask.engine.output_region import OutputRegion
from sepdask.engine.prepared import PreparedJob
from sepdask.engine.run import JobReport
from sepdask.engine.worker import own_attributes
from sepdask.errors import InputError
from sepdask.io.image.opening import as_image, open_aligned
from sepdask.io.image.views import cropped
from sepdask.io.output.state import holds_output
from sepdask.jobs.segment.channels import input_channels
from sepdask.jobs.segment.output import Contents, SegmentationOutput
from sepdask.jobs.segment.spec import Segment
from sepdask.jobs.segment.task import Segmenter
from sepdask.learn.adaptation import adapt_to_image
from sepdask.models.intensity.adaptation import Adaptation
from sepdask.models.loading import load_model


def prepare(spec: Segment) -> PreparedJob[JobReport]:
    """Open and check the image, the model and the mask, and return the job."""
    out = spec.destination()
    model = load_model(spec.model)
    declared = as_image(spec.image, axes=spec.axes, level=spec.level)
    source = as_image(declared, voxel_size=spec.voxel_size)
    channels = input_channels(model, source, spec.channel)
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
    _refuse_conflicts(task)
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
    output = SegmentationOutput(contents, like, out.pyramid(like), preview.record)
    is_resuming = holds_output(out.folder) and not spec.overwrite
    if is_resuming and "findings" not in own_attributes(out.folder.location)["job"]:
        # The release began it, and applied the model to the image as it is.
        return out.prepare(_job(task, output, fingerprint), like)
    if spec.renormalise is False:
        fingerprint["renormalise"] = False

    @cache
    def estimate() -> Estimates:
        given = None if spec.channel is None else channels
        return adapt_to_image(model, source, mask, given, spec.renormalise).to_json()

    def define(estimates: Estimates) -> Job:
        adaptation = Adaptation.from_json(estimates)
        padding = adaptation.padding(task.halo)
        adapted = replace(task, model=model.adapted(adaptation), padding=padding)
        noted = replace(output, notes={**output.notes, **adaptation.notes()})
        return _job(adapted, noted, fingerprint)

    # The estimate is quick, and a dry run should refuse what the job would.
    job = EstimatedJob(fingerprint, estimate, lambda _: estimate(), define, (source, mask))
    return out.prepare(job, like)


def _refuse_conflicts(task: Segmenter) -> None:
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


def _job(task: Segmenter, output: SegmentationOutput, fingerprint: dict[str, Any]) -> Job:
    work = task.work
    build = partial(output.build, "segment", work, task.compute)
    return Job(fingerprint, work, build, (task.image, task.mask))
