"""The public data sets, with their usual splits. docs/results.md gives their credits."""

from typing import NamedTuple

import numpy as np

import sepdask as sd
from benchmarks.common import data_folder


class Split(NamedTuple):
    """Paths, paired in order."""

    images: list
    labels: list
    masks: list | None = None

    def arrays(self, role):
        return [np.asarray(sd.open_image(path)) for path in getattr(self, role)]


def drive(part, observer="1st_manual"):
    """``part`` is "training" or "test"."""
    folder = data_folder() / "drive" / part
    return Split(*(sorted((folder / name).iterdir()) for name in ("images", observer, "mask")))


def diadem(part):
    folder = data_folder() / "diadem_op"
    numbers = {"training": (1, 6, 9), "test": (4,)}[part]
    return Split(*([folder / f"OP_{n}{kind}.tif" for n in numbers] for kind in ("", "_mask")))
