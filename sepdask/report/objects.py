"""What the report of `objects` shows: the count, the sizes, and outlines over the image."""

import colorsys
from dataclasses import dataclass

import numpy as np
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator

from sepdask.geometry import Region
from sepdask.io.image.image import Image
from sepdask.report import panels
from sepdask.report.output_pictures import Input
from sepdask.report.panels import Panel, Row

_DRAWN_SIDE = 480  # pixels, up to which a plane is enlarged so that outlines are thin
_COLOURS = np.array([colorsys.hsv_to_rgb(i * 0.618034 % 1, 0.65, 1) for i in range(61)])


@dataclass(frozen=True)
class ObjectSizes:
    """``counts[i]`` objects, with ``voxels[i]`` in all, have at least ``edges[i]`` voxels each."""

    edges: np.ndarray
    counts: np.ndarray
    voxels: np.ndarray
    advice: str | None

    def histograms(self, like: Image) -> list[Row]:
        if not self.counts.any():
            return []
        used = slice(*np.flatnonzero(self.counts)[[0, -1]] + [0, 1])
        ndim, unit = len(like.spatial_axes), panels.unit_of(like)
        size, measure = 1.0, "voxels" if ndim == 3 else "pixels"
        if unit == "µm":
            size = abs(float(np.prod(like.voxel_size or 1)))
            measure = "volume, µm³" if ndim == 3 else "area, µm²"
        edges = self.edges[used.start : used.stop + 1] * size
        plots = {
            "objects by size": (self.counts[used], "objects"),
            "where the volume lies": (
                100 * self.voxels[used] / self.voxels.sum(),
                "% of the total",
            ),
        }
        found = [Panel.of(name, histogram(edges, *plot, measure)) for name, plot in plots.items()]
        return [Row("Of all objects. Merged ones form a second hump or a tail to the right", found)]


def histogram(edges: np.ndarray, heights: np.ndarray, name: str, measure: str) -> np.ndarray:
    """Return the pixels of a histogram on a logarithmic axis."""
    figure = Figure(figsize=(4.8, 3), dpi=100, layout="constrained")
    axes = figure.subplots()
    axes.stairs(heights, edges, fill=True, color="#0072b2")
    low, high = np.log10(edges[[0, -1]])
    spare = max(1.2 - (high - low), 0.1) / 2  # so that there are a few ticks
    axes.set(
        xscale="log", xlim=(10 ** (low - spare), 10 ** (high + spare)), xlabel=measure, ylabel=name
    )
    axes.xaxis.set_major_locator(LogLocator(subs=(1, 2, 5) if high - low < 2.5 else (1,)))
    axes.xaxis.set_major_formatter("{x:,g}")
    axes.tick_params(which="minor", labelbottom=False)
    (canvas := FigureCanvasAgg(figure)).draw()
    return np.asarray(canvas.buffer_rgba())[..., :3] / 255


def objects_close_up(result: Image, plane: Region, frame: int, image: Input | None) -> list[Panel]:
    ids = panels.read_plane(result, plane, frame)
    zoom = max(_DRAWN_SIDE // max(ids.shape), 1)
    ids = ids.repeat(zoom, 0).repeat(zoom, 1)
    colours = _COLOURS[ids % len(_COLOURS)] * (ids != 0)[..., None]
    pictures = {"objects": colours}
    if image:
        shown = image.channels[: panels.MAX_CHANNELS]
        picture, _ = panels.merged([image.plane(plane, frame, c) for c in range(len(shown))], shown)
        around = np.pad(ids, n := min(-(-zoom // 3), 2), "edge")
        middle, moves = np.s_[n:-n], (np.s_[2 * n :], np.s_[: -2 * n])
        sides = [around[move, middle] for move in moves] + [around[middle, move] for move in moves]
        is_outline = (np.not_equal(sides, ids).any(axis=0) & (ids != 0))[..., None]
        picture = np.where(is_outline, colours, picture.repeat(zoom, 0).repeat(zoom, 1))
        pictures = {"outlines over the image": picture} | pictures
    bar, spacing = panels.scale_bar(result, plane.shape[-1]), panels.spacing_of(result)[-2:]
    return [Panel.of(name, picture, spacing, bar) for name, picture in pictures.items()]
