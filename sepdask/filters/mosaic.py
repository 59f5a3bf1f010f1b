"""A bank's filters side by side, for pictures."""

import math

import numpy as np

MAX_SHOWN = 128
_BLUE_WHITE_RED = np.array([[0.02, 0.25, 0.55], [0.97, 0.97, 0.97], [0.65, 0.05, 0.15]])
_GAP_GREY = 0.33


def mosaic(filters: np.ndarray, reference: np.ndarray, *, aspect: float = 1) -> np.ndarray:
    """A grid of filters, each divided by its reference's peak, with NaN between them.

    It is about ``aspect`` times as wide as it is high.
    """
    cells = [_cell(*pair) for pair in zip(filters, reference, strict=True)]
    height, width = cells[0].shape
    columns = min(math.ceil(math.sqrt(aspect * len(cells) * height / width)), len(cells))
    if aspect > 1:  # a few long rows would leave the last one nearly empty
        columns = math.ceil(len(cells) / max(round(len(cells) / columns), 1))
    cells += [np.full_like(cells[0], np.nan)] * (-len(cells) % columns)
    return np.block([cells[at : at + columns] for at in range(0, len(cells), columns)])


def coloured_mosaic(filters: np.ndarray) -> np.ndarray | None:
    """The mosaic as an RGB image in red and blue, or None if the filters have over 3 axes."""
    if filters.ndim > 4:
        return None
    shown = filters[:, None] if filters.ndim == 2 else filters
    values = mosaic(shown, shown, aspect=5)
    colours = [np.interp(values, (-1, 0, 1), part) for part in _BLUE_WHITE_RED.T]
    return np.where(np.isnan(values)[..., None], _GAP_GREY, np.stack(colours, axis=-1))


def _cell(taps: np.ndarray, reference: np.ndarray) -> np.ndarray:
    """One filter's picture. A 3D filter is shown as three planes through its peak."""
    # Not through the middle, where an odd filter is zero.
    peak = np.unravel_index(np.abs(reference).argmax(), reference.shape)
    taps = taps / (abs(reference[peak]) or 1)
    planes = [taps] if taps.ndim == 2 else [taps.take(at, axis) for axis, at in enumerate(peak)]
    width = max(plane.shape[1] for plane in planes)
    padded = [np.pad(p, ((0, 0), (0, width - p.shape[1])), constant_values=np.nan) for p in planes]
    return np.pad(np.vstack(padded), 1, constant_values=np.nan)
