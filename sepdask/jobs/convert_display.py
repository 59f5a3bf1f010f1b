"""The range of values that a viewer first shows of each channel, from a sample of the image."""

import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from sepdask.engine.enquiry import Findings
from sepdask.geometry import Grid, Region
from sepdask.io.source import Source

_BOXES, _BOX_VALUES = 16, 2**18
_PERCENTILES = (0.1, 99.9)  # which leave hot pixels out
_COLOURS = ("00FF00", "FF00FF", "00FFFF", "FFFF00", "FF0000", "0000FF")
_PHOTOGRAPH = ("FF0000", "00FF00", "0000FF")
_GOLDEN_RATIO = 0.618034


def sample_boxes(image: Source, values_each: int | None = None) -> Iterator[tuple[int, Region]]:
    """Frames and boxes, spread from the middle. Each voxel yields ``values_each`` values."""
    box = list(image.spatial_shape)
    while math.prod(box) > max(_BOX_VALUES // (values_each or image.n_channels), 1):
        axis = box.index(max(box))
        box[axis] = -(-box[axis] // 2)
    grid = Grid(image.spatial_shape, tuple(box))
    count = image.n_frames * len(grid)
    if count <= _BOXES:
        numbers = list(range(count))
    else:
        numbers = np.random.default_rng(0).choice(count, _BOXES, replace=False).tolist()
    for number in numbers:
        frame, cell = divmod(number, len(grid))
        yield frame, grid[cell]


def windows_of(samples: Iterable[np.ndarray], n_channels: int, dtype: np.dtype) -> Findings:
    """OME's window for each channel, from arrays (channels, ...)."""
    rows = [sample.reshape(n_channels, -1) for sample in samples]
    values = np.concatenate([np.empty((n_channels, 0), dtype), *rows], axis=1)
    return [_window(channel) for channel in values]


def _window(values: np.ndarray) -> dict[str, float]:
    finite = values[np.isfinite(values)].astype(float)
    least, most = (finite.min(), finite.max()) if finite.size else (0.0, 0.0)
    start, end = np.percentile(finite, _PERCENTILES, method="nearest") if finite.size else (0, 0)
    if start == end:  # sparse objects, or labels
        start, end = least, most
    if start == end:
        start, end = min(start, 0), max(end, 0) if end else 1
    if values.dtype.kind in "iu":
        least, most = np.iinfo(values.dtype).min, np.iinfo(values.dtype).max
    window = {"min": min(least, start), "max": max(most, end), "start": start, "end": end}
    return {name: float(value) for name, value in window.items()}


def with_display(
    root: dict[str, Any], names: Sequence[str] | None, windows: Findings
) -> dict[str, Any]:
    """The attributes of an image's group, with a name, a colour and a window for each channel."""
    colours = ("FFFFFF",) if len(windows) == 1 else _COLOURS
    channels = [
        {"color": colours[i % len(colours)], "window": window, "active": True}
        | ({"label": names[i]} if names and names[i] else {})
        for i, window in enumerate(windows)
    ]
    return root | {"ome": root["ome"] | {"omero": {"channels": channels}}}
