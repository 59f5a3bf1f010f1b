"""Open and align the prediction, the truth and the mask."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

from sepdask.engine.output_region import OutputRegion
from sepdask.errors import InputError
from sepdask.io.image.coarse_masks import stored_shape
from sepdask.io.image.image import Image
from sepdask.io.image.label_values import refuse_intensities, refuse_mask_without_zero
from sepdask.io.image.opening import find_labels, fitting_axes, open_aligned
from sepdask.io.image.views import cropped
from sepdask.io.labels.crops import fitting_level
from sepdask.io.labels.drawings import is_drawing
from sepdask.jobs.evaluate.drawn_truth import open_drawn_truth, within_strokes
from sepdask.jobs.evaluate.predictions import Prediction, open_prediction


@dataclass(frozen=True)
class Comparison:
    """The images to compare. A ``threshold`` on the probabilities replaces the labels."""

    prediction: Prediction
    truth: Image
    mask: Image | None
    threshold: float | None

    def within(self, region: Any) -> Comparison:
        """Only that box of the prediction, or all of it for None."""
        prediction = self.prediction
        images = prediction.labels, prediction.probabilities, self.mask
        labels, probabilities, mask = (image and cropped(image, region) for image in images)
        prediction = replace(prediction, labels=labels, probabilities=probabilities)
        return replace(self, prediction=prediction, truth=cropped(self.truth, region), mask=mask)


def open_comparison(
    prediction: Any,
    truth: Any,
    mask: Any,
    axes: str | None,
    level: int | None,
    voxel_size: Any = None,
    *,
    as_ids: bool = False,
) -> Comparison:
    """Open the three images and check that they match. ``voxel_size`` is the truth's.

    ``as_ids`` numbers each outline of a drawn truth.
    """
    strokes = None
    if is_drawing(truth):
        truth, strokes = open_drawn_truth(truth, prediction, axes, level, as_ids=as_ids)
    found = _open_truth(truth, axes, level, voxel_size)
    predicted = open_prediction(prediction, found, axes, level)
    image = predicted.sources[0]
    preview = OutputRegion.recorded_in(image)
    if found.stored.has_levels and not preview and found.spatial_shape != image.spatial_shape:
        found = _open_truth(truth, axes, fitting_level(truth, image, axes, level), voxel_size)
    is_cut = preview is not None and found.spatial_shape == preview.whole
    box = preview.box if preview and is_cut else None
    actual = open_aligned(cropped(found, box), image, "truth")
    _refuse_other_box(preview, found, "truth")
    refuse_intensities(found, "The prediction is the first argument, and the truth the second.")
    if mask is None:
        return Comparison(predicted, actual, strokes and cropped(strokes, box), None)
    like = found if is_cut or voxel_size is not None else image
    inside = open_aligned(mask, like, "mask", axes=axes, level=level)
    _refuse_other_box(preview, inside, "mask")
    refuse_mask_without_zero(inside)
    if box is not None and stored_shape(inside) == box.shape:
        raise InputError(
            f"The truth is of the whole image, but the mask ({inside.name}) has the preview's "
            f"shape, {box.shape}, so could be of its box or a coarser one of the whole. Give both "
            "for the box alone, or both at the whole image's size."
        )
    if strokes:
        inside = within_strokes(strokes, inside)
    return Comparison(predicted, actual, cropped(inside, box), None)


def _open_truth(truth: Any, axes: str | None, level: int | None, voxel_size: Any) -> Image:
    found = find_labels(truth, level)
    if not isinstance(found, Image):
        found = Image(found, axes=fitting_axes(found, axes) or axes)
    return found if voxel_size is None else found.with_voxel_size(voxel_size)


def _refuse_other_box(preview: OutputRegion | None, companion: Image, role: str) -> None:
    other = OutputRegion.recorded_in(companion)
    if preview and other and other.whole == preview.whole and other.box != preview.box:
        raise InputError(
            f"The prediction is a preview of {preview.box}, but the {role} ({companion.name}) is "
            f"one of {other.box}. Give previews of the same region."
        )
