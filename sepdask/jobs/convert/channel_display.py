"""Choose each channel's colour and display range, for viewers."""

import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from sepdask.engine.estimates import Estimates
from sepdask.errors import UnreadableError
from sepdask.geometry import Grid, Region, random_boxes
from sepdask.io.image.image import Image
from sepdask.io.image.lazy import grouped_chunks

_BOXES, _BOX_VOXELS, _MAX_DECODED = 16, 2**18, 2**26
_KEPT_OF_A_BOX = 2**18  # values, over all channels
_PERCENTILES = (0.1, 99.9)  # which leave hot pixels out
_STAINS = ("00FF00", "FF00FF", "00FFFF", "FFFF00", "FF0000", "0000FF")
_PHOTOGRAPH = ("FF0000", "00FF00", "0000FF")


def is_photograph(image: Image) -> bool:
    return image.stored_axes[-1] == "c" and image.n_channels == 3 and image.dtype == np.uint8


def sampled_windows(
    image: Image, values_in: Callable[[int, Region], np.ndarray], n_channels: int, dtype: np.dtype
) -> Estimates:
    """Return OME's display window for each channel of ``values_in(frame, box)``, from a sample."""
    rows = [np.empty((n_channels, 0), dtype)]
    random = np.random.default_rng(0)
    for frame, box in _boxes(image, random):
        with suppress(UnreadableError):  # the job goes on past a damaged chunk, and names it
            values = values_in(frame, box)
            count, most = values[0].size, max(_KEPT_OF_A_BOX // n_channels, 1)
            picks = np.arange(count) if count <= most else random.integers(count, size=most)
            places = np.unravel_index(picks, values.shape[1:])
            rows.append(np.stack([channel[places] for channel in values]))
    return [window_of(channel) for channel in np.concatenate(rows, axis=1)]


def plain_windows(n_channels: int, end: float = 1.0) -> Estimates:
    return [{"min": 0.0, "max": end, "start": 0.0, "end": end}] * n_channels


def _boxes(image: Image, random: np.random.Generator) -> list[tuple[int, Region]]:
    """Yield a few random boxes of whole chunks, so that no chunk is decoded twice."""
    grid = Grid(image.spatial_shape, grouped_chunks([image], _BOX_VOXELS))
    count = min(_BOXES, max(_MAX_DECODED // math.prod(grid.cell), 1))
    return random_boxes(grid, count, n_frames=image.n_frames, seed=random)


def window_of(values: np.ndarray) -> dict[str, float]:
    finite = values[np.isfinite(values)].astype(float)
    if not finite.size:
        finite = np.zeros(1)
    least, most = finite.min(), finite.max()
    start, end = np.percentile(finite, _PERCENTILES, method="nearest")
    if start == end:  # sparse objects
        start, end = least, most
    if start == end:
        start, end = min(start, 0), max(end, 0) if end else 1
    if values.dtype.kind in "iu":
        least, most = np.iinfo(values.dtype).min, np.iinfo(values.dtype).max
    window = {"min": min(least, start), "max": max(most, end), "start": start, "end": end}
    return {name: float(value) for name, value in window.items()}


def channel_colours_of(image: Image, declared: Sequence[str | None]) -> Sequence[str]:
    """The ``declared`` colours, and defaults for the rest. Channels past the last are hidden."""
    usual: Sequence[str] = _STAINS if image.n_channels > 1 else ("FFFFFF",)
    usual = _PHOTOGRAPH if is_photograph(image) else usual
    if not any(declared):
        return usual[: image.n_channels]
    return [colour or usual[i % len(usual)] for i, colour in enumerate(declared)]


def with_display(
    root: dict[str, Any], names: Sequence[str] | None, windows: Estimates, colours: Sequence[str]
) -> dict[str, Any]:
    """Add the ``omero`` display settings to a group's attributes."""
    channels = [
        {"color": colours[i % len(colours)], "window": window, "active": i < len(colours)}
        | ({"label": names[i]} if names else {})
        for i, window in enumerate(windows)
    ]
    return root | {"ome": root["ome"] | {"omero": {"channels": channels}}}
