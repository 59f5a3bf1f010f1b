"""What `segment` estimates from the image, and computes in each block."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self

import numpy as np
from distributed import Client

from sepdask.engine.blockwise import prepare_task
from sepdask.engine.estimates import Estimates
from sepdask.engine.planning.memory import MemoryModel
from sepdask.engine.prepared import PreparedJob
from sepdask.engine.run import JobReport
from sepdask.engine.task import Piece
from sepdask.errors import InputError
from sepdask.geometry import Region, Shape
from sepdask.io.image.opening import as_image, open_aligned
from sepdask.io.image.resampled import fitting_level, resampled
from sepdask.jobs.segment.output import SegmentationTask
from sepdask.jobs.segment.resampled import ResampledTask
from sepdask.jobs.segment.spec import Segment
from sepdask.learn.adaptation import ImageAdapter, input_channels
from sepdask.models.classifiers.network import NetworkClassifier, working_memory
from sepdask.models.constant_tiles import classify_varying
from sepdask.models.features import NotFiniteError
from sepdask.models.intensity.adaptation import Adaptation
from sepdask.models.loading import load_model
from sepdask.models.model import Model
from sepdask.models.spacing import resampling_steps

# Flags for each voxel: finite in a channel, not finite in any, near those, and kept.
_NAN_BYTES = 4


def prepare(spec: Segment) -> PreparedJob[JobReport]:
    """Open and check the image, the model and the mask, and return the job."""
    out = spec.destination()
    # An output without estimates is the release's, which applied the model to the image as it is.
    adapts = out.recorded_job is None or "findings" in out.recorded_job
    task = segment_task(spec, adapts=adapts, resamples=not out.is_from_first_release)
    return prepare_task("segment", task, out, spec.region)


def segment_task(spec: Segment, *, adapts: bool = True, resamples: bool = True) -> SegmentationTask:
    """What the job computes in each block. The viewer's preview runs it too, with no output."""
    model = load_model(spec.model)
    declared = as_image(spec.image, axes=spec.axes, level=spec.level)
    image = as_image(declared, voxel_size=spec.voxel_size)
    channels = input_channels(model, image, spec.channel)
    mask = None
    if spec.mask is not None:
        # A coarse mask's spacing was written to match what the image declares, right or wrong.
        mask = open_aligned(spec.mask, declared, "mask", axes=spec.axes, level=spec.level)
    _refuse_conflicts(spec, model)
    chosen = {
        "channel": None if channels == model.channels else list(channels),
        "threshold": spec.threshold,
        "uncertainty": spec.uncertainty,
        "skip_nan": spec.skip_nan,
    }
    settings: dict[str, Any] = {"model": model.fingerprint(), "probabilities": spec.probabilities}
    settings |= {name: value for name, value in chosen.items() if value}
    is_low = (spec.threshold or 1) < model.least_threshold
    if model.least_threshold and (is_low or not spec.skip_background):
        model, settings["skip_background"] = model.without_skipping(), False
    if spec.renormalise or (adapts and spec.renormalise is not None):
        settings["renormalise"] = spec.renormalise
    given = None if spec.channel is None else channels
    steps = resampling_steps(
        model, image.voxel_size if resamples and spec.resample else None, image.name
    )
    seen, seen_mask = image, mask
    if steps:
        level = fitting_level(spec.image, declared, steps, spec.axes)
        seen = resampled(declared, steps, level=level)
        seen_mask = mask and resampled(mask, steps, is_mask=True)
    task = SegmentTask(
        seen,
        replace(model.decision, threshold=float(spec.threshold or model.threshold)),
        model.class_names or {},
        spec.probabilities,
        spec.uncertainty,
        model,
        channels,
        spec.skip_nan,
        settings,
        ImageAdapter(model, seen, seen_mask, given, spec.renormalise) if adapts else None,
        mask=seen_mask,
        instances=model.instances,
        has_separation=model.has_separation,
    )
    return ResampledTask.around(task, image, mask, steps) if steps else task


def _refuse_conflicts(spec: Segment, model: Model) -> None:
    if (spec.mask is not None or spec.skip_nan) and 0 in model.classes and model.background != 0:
        raise InputError(
            "Voxels outside a mask get 0, but to this model 0 is an object and the background is "
            f"{model.background}. Leave {'skip_nan' if spec.mask is None else 'the mask'} out, "
            "or train with another number for that class."
        )
    if spec.uncertainty and spec.probabilities == "none":
        raise InputError(
            "The uncertainty is a channel of the probabilities, so those cannot be 'none'. "
            "Leave one of the two options out."
        )


@dataclass(frozen=True)
class SegmentTask(SegmentationTask):
    """``adapter`` is there until the estimates are, which give the ``adaptation``."""

    model: Model
    read_channels: tuple[int, ...]
    skip_nan: bool
    settings: dict[str, Any]
    adapter: ImageAdapter | None
    adaptation: Adaptation | None = None

    @property
    def halo(self) -> Shape:
        return self.model.halo

    @property
    def channels(self) -> tuple[int, ...]:
        return self.read_channels

    @property
    def padding_fill(self) -> tuple[float, ...] | None:
        return self.adaptation.fill if self.adaptation else None

    @property
    def computes_whole_blocks(self) -> bool:
        return isinstance(self.model.classifier, NetworkClassifier)

    def fingerprint(self) -> dict[str, Any]:
        return self.settings

    def notes(self) -> dict[str, Any]:
        least = self.model.least_threshold
        notes = super().notes() | ({"least_threshold": least} if least else {})
        return notes | (self.adaptation.notes() if self.adaptation else {})

    def parameters(self) -> Model:
        return self.model

    def memory(self, usual: MemoryModel) -> MemoryModel:
        if isinstance(classifier := self.model.classifier, NetworkClassifier):
            network = classifier.architecture(self.model.features)
            usual = replace(usual, working_bytes=partial(working_memory, network, self.image.dtype))
        return replace(usual, read_bytes=usual.read_bytes + self.skip_nan * _NAN_BYTES)

    @property
    def needs_estimates(self) -> bool:
        return self.adapter is not None

    def placeholder_estimates(self) -> Estimates:
        """The real ones, which are quick, so that a dry run refuses what the job would."""
        assert self.adapter is not None
        return self.adapter.adaptation.to_json()

    def estimate(self, cluster: Callable[[], Client], region: Region) -> Estimates:
        return self.placeholder_estimates()

    def with_estimates(self, estimates: Estimates) -> Self:
        adaptation = Adaptation.from_json(estimates)
        model = self.model.adapted(adaptation)
        return replace(self, model=model, adapter=None, adaptation=adaptation)

    def compute(self, piece: Piece) -> list[np.ndarray]:
        region, threshold = piece.inner, self.decision.threshold
        keep = None if piece.mask is None else piece.mask[region.slices]
        if self.skip_nan and piece.data.dtype.kind == "f":
            keep = _both(keep, self._away_from_nan(piece))
        padding = None if piece.padding is None else _both(keep, piece.padding[region.slices])
        keep = _both(keep, None if padding is None else ~padding)
        if keep is not None and keep.all():
            keep = None
        try:
            found = classify_varying(
                self.model, piece.data, region, self.probabilities, keep, threshold, piece.box.start
            )
        except NotFiniteError as error:
            place = (0,) * (piece.z is not None) + error.position
            time = piece.frame if "t" in self.image.axes else None
            raise InputError(
                f"{NotFiniteError(place).within(self.image.name, piece.corner, time)} With "
                "--skip-nan (skip_nan=True), such places count as outside the mask."
            ) from None
        return self.with_uncertainty(found if padding is None else self._cleared(found, padding))

    def _away_from_nan(self, piece: Piece) -> np.ndarray | None:
        near = piece.around(self.halo)
        bad = np.zeros(near.box.shape, bool)
        for channel in near.data:
            bad |= ~np.isfinite(channel)
        if not bad.any():
            return None
        from scipy.ndimage import maximum_filter  # slow to import, and seldom needed

        size = [2 * reach + 1 for reach in self.halo]
        return ~maximum_filter(bad, size, mode="constant")[near.inner.slices]

    def _cleared(self, results: list[np.ndarray], where: np.ndarray) -> list[np.ndarray]:
        """Any probabilities and the labels, turned from 0 into certain background ``where``."""
        decision, count = self.decision, len(results) - self.has_separation
        *stored, labels = results[:count]
        if decision.background:
            labels = np.where(where, labels.dtype.type(decision.background), labels)
        if stored and decision.background in decision.output_classes:
            stored = [stored[0].copy()]
            certain = 255 if self.probabilities == "uint8" else 1
            stored[0][decision.output_classes.index(decision.background)][where] = certain
        return [*stored, labels, *results[count:]]


def _both(a: np.ndarray | None, b: np.ndarray | None) -> np.ndarray | None:
    """Where both are true. None stands for everywhere."""
    return b if a is None else a if b is None else a & b
