"""What the report of `tubes` shows: totals, radii and lengths, and centrelines over the image."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from matplotlib import colormaps

from sepdask.geometry import Region
from sepdask.io.image.image import Image
from sepdask.report import panels
from sepdask.report.objects import histogram
from sepdask.report.output_pictures import Input
from sepdask.report.panels import Panel, Row

_BINS = 30
_WHOLE_VOXELS, _WHOLE_SIDE = 2**25, 1024  # up to which the overview is at full resolution
_SLAB = (32, 256, 256)


@dataclass(frozen=True)
class TubeFigures:
    """The ``totals`` as text, and each branch's length and mean radius."""

    totals: dict[str, str]
    lengths: np.ndarray
    radii: np.ndarray

    def histograms(self, like: Image) -> list[Row]:
        if not len(self.lengths):
            return []
        unit = panels.unit_of(like) if like.voxel_size is None or like.units else "unknown units"
        plots = {
            "length by radius": (self.radii, self.lengths, f"length, {unit}", "mean radius"),
            "branches by length": (self.lengths, None, "branches", "length"),
        }
        found = []
        for caption, (values, weights, name, measure) in plots.items():
            edges = np.geomspace(values.min() / 1.1, values.max() * 1.1, _BINS + 1)
            heights = np.histogram(values, edges, weights=weights)[0]
            found.append(Panel.of(caption, histogram(edges, heights, name, f"{measure}, {unit}")))
        return [Row("Of all branches", found)]


def tubes_overview(levels: Sequence[Image], image: Input | None) -> Row:
    """Project the first frame: over the image if that is small, or else from the last level."""
    shape = levels[0].spatial_shape
    if math.prod(shape) > _WHOLE_VOXELS or max(shape) > _WHOLE_SIDE:
        levels, image = levels[-1:], None
    whole = Region.whole(levels[0].spatial_shape)
    title = f"Level {levels[0].stored.level}, whole: {panels.place_of(levels[0], whole, 0)}"
    return Row(title, _projected(levels[0], whole, 0, image))


def tubes_close_up(
    result: Image, box: Region, within: Region, frame: int, image: Input | None
) -> Row:
    """Project a slab around the middle of ``box``."""
    middle = (np.add(box.start, box.stop) // 2).tolist()
    slab = panels.box_around(middle, _SLAB[-len(middle) :], within)
    return Row(panels.place_of(result, slab, frame), _projected(result, slab, frame, image))


def _projected(result: Image, box: Region, frame: int, image: Input | None) -> list[Panel]:
    """Return the centrelines, coloured by radius, over the image; and that alone."""

    def highest(source: Image, place: Region, channel: int) -> np.ndarray:
        values = source.read(place, channels=[channel], frame=frame)
        return np.fmax.reduce(values.reshape(-1, *place.shape[-2:]))

    radii, pictures = highest(result, box, 0), {}
    under = np.zeros((*radii.shape, 3))
    if image:
        shown, place = image.channels[: panels.MAX_CHANNELS], box.shifted(image.offset)
        under, caption = panels.merged([highest(image.source, place, c) for c in shown], shown)
        pictures[caption] = under
    is_line, caption = radii > 0, "no centrelines"
    if is_line.any():
        low, high = radii[is_line].min(), radii.max()
        colours = colormaps["autumn"]((radii - low) / ((high - low) or 1))[..., :3]
        under = np.where(is_line[..., None], colours, 0.4 * under)
        caption = f"centrelines, from a radius of {low:.2g} in red to {high:.2g} in yellow"
    bar, spacing = panels.scale_bar(result, box.shape[-1]), panels.spacing_of(result)[-2:]
    return [Panel.of(name, p, spacing, bar) for name, p in ({caption: under} | pictures).items()]
