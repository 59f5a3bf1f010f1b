"""Labels stored probabilities at a threshold, without filtering again."""

import math
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from sepdask.engine.blockwise import prepare_task
from sepdask.engine.prepared import PreparedJob
from sepdask.engine.run import JobReport
from sepdask.engine.task import Piece
from sepdask.errors import InputError
from sepdask.io.image.image import Image
from sepdask.io.image.opening import as_image, find_labels, find_separation, holds_probabilities
from sepdask.io.image.views import cropped
from sepdask.jobs.segment.output import SegmentationTask
from sepdask.jobs.segment.spec import Threshold
from sepdask.models.decisions import Decision
from sepdask.models.instances import Instances


def prepare(spec: Threshold) -> PreparedJob[JobReport]:
    """Open the stored probabilities and any labels, and return the job."""
    out, whole = spec.destination(), as_image(spec.image, **spec.reading)
    legend: Any = whole.stored.provenance or {}
    is_segmentation = holds_probabilities(whole.stored)
    if not (is_segmentation or legend.get("is_probability")) or whole.stored.level:
        raise InputError(
            f"{whole.name} is not an output of segment or apply with probabilities, at its finest "
            "level. Give the folder that the job wrote, or segment the image again with "
            "--threshold (threshold=)."
        )
    if spec.threshold < (least := legend.get("least_threshold", 0)):
        raise InputError(
            f"{whole.name} lacks the faintest probabilities, as its sure background was skipped, "
            f"so the threshold must be at least {math.ceil(1000 * least) / 1000}. For a lower one, "
            "segment the image again with --threshold (threshold=), or with --no-skip-background."
        )
    labels, separation = None, find_separation(whole.stored)
    if is_segmentation:
        found = find_labels(whole, None)
        labels = cropped(found if isinstance(found, Image) else Image(found), spec.region)
    classes = legend["classes"] if is_segmentation else range(max(whole.n_channels, 2))
    task = ThresholdTask(
        cropped(whole, spec.region),
        Decision(tuple(classes), legend.get("background", 0), spec.threshold),
        {int(value): name for value, name in legend.get("class_names", {}).items()},
        "none" if spec.labels_only else legend.get("probabilities", "float32"),
        not spec.labels_only and legend.get("uncertainty", False),
        labels,
        {key: legend[key] for key in ("region", "least_threshold") if key in legend},
        separation and cropped(separation, spec.region),
        instances=Instances(**legend["instances"]) if "instances" in legend else None,
        has_separation=separation is not None,
    )
    return prepare_task("threshold", task, out)


@dataclass(frozen=True)
class ThresholdTask(SegmentationTask):
    """``labels`` are those that segment stored; apply stores none. ``kept`` notes are copied."""

    labels: Image | None
    kept: dict[str, Any]
    separation: Image | None

    @property
    def channels(self) -> range:
        count = len(self.decision.output_classes)
        first = self.image.n_channels - count if self.labels is None else 0
        return range(first, first + count)

    @property
    def other_images(self) -> list[Image]:
        return [image for image in (self.labels, self.separation) if image is not None]

    def fingerprint(self) -> dict[str, Any]:
        return {"threshold": self.decision.threshold, "probabilities": self.probabilities}

    def notes(self) -> dict[str, Any]:
        return super().notes() | self.kept

    def on_sample(self, sample: Image) -> Self:
        blank = np.zeros(sample.spatial_shape, self.decision.label_dtype)
        labels = as_image(blank, axes=sample.spatial_axes)
        return replace(self, image=sample, labels=labels, separation=None)

    def compute(self, piece: Piece) -> list[np.ndarray]:
        piece = piece.within(piece.region)
        scores = piece.data
        if self.labels is not None:
            before = piece.others[0][0]
        elif 0 <= scores.min() <= scores.max() <= 1:
            scores, before = scores.astype(np.float32), np.zeros(piece.region.shape, np.uint8)
        else:
            raise InputError(
                f"{self.image.name} holds values from {scores.min():.4g} to {scores.max():.4g} in "
                f"the region {piece.region}, so they are not probabilities. Apply the function "
                "again with an activation (--activation)."
            )
        labels = self.decision.relabel(scores, before)[None]
        results = [labels, *piece.others[1:]]
        if self.probabilities == "none":
            return results
        return self.with_uncertainty([scores, *results])
