"""An image, its segmentation and their errors, side by side."""

from pathlib import Path

import numpy as np
from matplotlib.colors import to_rgb
from matplotlib.figure import Figure
from matplotlib.patches import Patch

from sepdask.storage.local import atomic_write

_SLAB = 24  # slices projected: in a deeper projection, vessels hide each other
_COLOURS = {"correct": "#f2f2f2", "missed": "#e69f00", "false": "#56b4e9"}


def save_comparison(
    path: Path, image: np.ndarray, predicted: np.ndarray, truth: np.ndarray, *, title: str
) -> None:
    """Draw the middle of three (z, y, x) volumes; the last two are masks."""
    middle = len(image) // 2
    slab = slice(max(middle - _SLAB // 2, 0), middle + _SLAB // 2)
    projected = f"maximum of {len(image[slab])} slices"
    found, actual = predicted[slab].max(axis=0) > 0, truth[slab].max(axis=0) > 0
    panels = {
        "Image: one slice": _stretched(image[middle]),
        f"Image: {projected}": _stretched(image[slab].max(axis=0)),
        f"Segmentation: {projected}": found,
        "Against the truth": _errors(found, actual),
    }
    figure = Figure(figsize=(14, 4.3), layout="constrained")
    figure.suptitle(title, parse_math=False)
    for axes, (name, picture) in zip(figure.subplots(1, 4), panels.items(), strict=True):
        axes.imshow(picture, cmap="gray", vmin=0, vmax=1, interpolation="nearest")
        axes.set_title(name, fontsize=11)
        axes.set_axis_off()
    keys = [Patch(facecolor=c, edgecolor="black", label=name) for name, c in _COLOURS.items()]
    figure.legend(handles=keys, loc="outside lower right", ncols=len(keys), frameon=False)
    with atomic_write(Path(path)) as draft:
        figure.savefig(draft, dpi=110, format="png")


def _stretched(plane: np.ndarray) -> np.ndarray:
    low, high = np.percentile(plane, (0.5, 99.8))
    return (plane - low) / ((high - low) or 1.0)


def _errors(found: np.ndarray, actual: np.ndarray) -> np.ndarray:
    picture = np.zeros((*found.shape, 3))
    picture[found & actual] = to_rgb(_COLOURS["correct"])
    picture[~found & actual] = to_rgb(_COLOURS["missed"])
    picture[found & ~actual] = to_rgb(_COLOURS["false"])
    return picture
