"""A truth that was drawn in Fiji, QuPath or Labkit, as a label image on the prediction's grid."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np

from sepdask.engine.output_region import OutputRegion
from sepdask.errors import InputError
from sepdask.geometry import Region
from sepdask.io.image.image import Image, read_mask
from sepdask.io.image.opening import find_labels, fitting_axes
from sepdask.io.labels.drawings import number_classes, open_drawing


def open_drawn_truth(
    truth: Any, prediction: Any, axes: str | None, level: int | None, *, as_ids: bool = False
) -> tuple[Image, Image | None]:
    """Return the truth, and, if it consists of strokes, the mask of what they cover.

    Classes are matched by name if the prediction has names. ``as_ids`` numbers each outline.
    """
    if level:
        raise InputError(f"{truth} has no levels. Leave level out, to score the finest one.")
    grid = find_labels(prediction, None)
    grid = grid if isinstance(grid, Image) else Image(grid, axes=fitting_axes(grid, axes))
    legend = grid.stored.provenance or {}
    names = {int(value): name for value, name in legend.get("class_names", {}).items()}
    preview = OutputRegion.recorded_in(grid)
    drawing = open_drawing(truth, grid, whole=preview.whole if preview else None)
    if as_ids and drawing.is_strokes:
        raise InputError(f"{truth} holds strokes, but objects are scored against whole outlines.")
    if as_ids:
        return drawing.label_image(range(1, len(drawing.shapes) + 1)), None
    drawn = {
        drawing.name_of(s.label).casefold()
        for s in drawing.shapes
        if not drawing.is_background(s.label)
    }
    is_matched = drawn <= {name.casefold() for name in names.values()}
    background = legend.get("background") or 0
    # One unmatched class is a mask, which stands for the foreground whatever its value.
    background = background if is_matched or len(drawn) > 1 else 0
    numbers = number_classes([drawing], names, background=background)
    labels = drawing.label_image([numbers[shape.label] for shape in drawing.shapes], background)
    return labels, drawing.label_image([1] * len(drawing.shapes)) if drawing.is_strokes else None


def within_strokes(strokes: Image, mask: Image) -> Image:
    """Return the mask of the voxels that are in both."""
    return Image(replace(strokes.stored, pixels=_Intersection(strokes, mask), origin={}))


class _Intersection:
    """Two masks of one shape as one (t, z, y, x) array."""

    def __init__(self, first: Image, second: Image) -> None:
        self.masks, self.dtype = (first, second), np.dtype(bool)
        self.shape = (first.n_frames, *(1, *first.spatial_shape)[-3:])
        self.chunks = (1, *(1, *second.spatial_chunks)[-3:])

    def read(self, region: Region) -> np.ndarray:
        ndim = len(self.masks[0].spatial_shape)
        box = Region(region.start[-ndim:], region.stop[-ndim:])
        frames = range(region.start[0], region.stop[0])
        both = [[read_mask(mask, box, frame) for frame in frames] for mask in self.masks]
        return np.all(both, axis=0).reshape(region.shape)

    def fingerprint(self) -> dict[str, Any]:
        return {"of": [mask.fingerprint() for mask in self.masks]}
