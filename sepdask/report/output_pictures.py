"""Pictures of an output and its input, from a bounded number of voxels."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from sepdask.geometry import Region, Shape
from sepdask.io.image.image import Image
from sepdask.report import panels
from sepdask.report.panels import MAX_CHANNELS, Legend, Panel, Row

# As large as the coarsest level of a pyramid can be.
_OVERVIEW = {2: (1024, 1024), 3: (256, 256, 256)}


@dataclass(frozen=True)
class Input:
    """The image that a job read. The output begins at its voxel ``offset``."""

    source: Image
    offset: Shape
    channels: Sequence[int]

    def plane(self, region: Region, frame: int, channel: int) -> np.ndarray:
        place = region.shifted(self.offset)
        return panels.read_plane(self.source, place, frame, self.channels[channel])


def overview(coarse: Image, legend: Legend | None, channel: int, *, as_mask: bool = False) -> Row:
    """Return projections of a level, or of its middle if it is too large.

    ``as_mask`` shows all that is not 0 as one class.
    """
    shape, axes, spacing = coarse.spatial_shape, coarse.spatial_axes, panels.spacing_of(coarse)
    box = panels.box_around([n // 2 for n in shape], _OVERVIEW[len(shape)], Region.whole(shape))
    values = coarse.read(box, channels=[channel])[0]
    if as_mask:
        values, legend = values != 0, Legend((0, 1), 0, {})
    title = f"Level {coarse.stored.level}"
    title += ", whole" if box.size == math.prod(shape) else ", the middle only"
    title += f": {panels.place_of(coarse, box, 0)}"
    if coarse.n_channels > 1:
        title += f", channel {channel}"
    if legend and coarse.stored.level:
        title += ". Objects look thicker than they are"
    if values.ndim == 2:
        pixels = panels.grey(values)
        if legend:
            pixels = panels.class_projection(values[None], 0, legend.colours(legend.objects))
        caption = "objects" if as_mask else "classes" if legend else "image"
        return Row(
            title, [Panel.of(caption, pixels, spacing, panels.scale_bar(coarse, box.shape[-1]))]
        )
    found = []
    for axis, letter in enumerate(axes):
        if legend:
            pixels = panels.class_projection(values, axis, legend.colours(legend.objects))
        else:
            pixels = panels.grey(np.fmax.reduce(values, axis=axis))
        caption = f"depth of objects along {letter}" if legend else f"maximum along {letter}"
        bar = panels.scale_bar(coarse, pixels.shape[1], 1 if axis == 2 else 2)
        found.append(Panel.of(caption, pixels, np.delete(spacing, axis).tolist(), bar))
    return Row(title, found)


def classes_close_up(
    labels: Image, plane: Region, frame: int, legend: Legend, image: Input | None
) -> list[Panel]:
    classes, colours = panels.read_plane(labels, plane, frame), legend.colours(legend.objects)
    pictures = {}
    if image:
        shown = image.channels[:MAX_CHANNELS]
        picture, caption = panels.merged(
            [image.plane(plane, frame, c) for c in range(len(shown))], shown
        )
        pictures = {caption: picture, "overlay": panels.tinted(picture, classes, colours)}
    pictures["classes"] = panels.class_projection(classes[None], 0, colours)
    bar = panels.scale_bar(labels, plane.shape[-1])
    return [Panel.of(name, p, panels.spacing_of(labels)[-2:], bar) for name, p in pictures.items()]


def values_close_up(
    result: Image, plane: Region, frame: int, channel: int, image: Input | None
) -> list[Panel]:
    after = panels.read_plane(result, plane, frame, channel)
    pictures = {"result": panels.grey(after)}
    if image:
        before = image.plane(plane, frame, channel)
        limits = panels.limits_of(before)
        with np.errstate(invalid="ignore"):
            removed = before.astype(float) - after
        pictures = {
            "image": panels.grey(before, limits),
            "result, on the same scale": panels.grey(after, limits),
            "what was removed, which should show no structure": panels.grey(removed),
        }
    bar = panels.scale_bar(result, plane.shape[-1])
    return [Panel.of(name, p, panels.spacing_of(result)[-2:], bar) for name, p in pictures.items()]
