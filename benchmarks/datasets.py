"""The public data sets, with their usual splits. docs/results/README.md gives their credits."""

from pathlib import Path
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


def learned_bank(name, cache=None):
    """The paper's bank by Eq. 1: 121 of 21² for "drive", 49 of 13³ for "diadem"."""
    split, file = {"drive": (drive, "drive121.bank"), "diadem": (diadem, "op49.bank")}[name]
    training = split("training")
    return cached(cache, file, lambda: sd.learn_filters(training.images, masks=training.masks))


def cached(cache, file, make):
    """``make()``, a bank or a model, kept in the folder ``cache`` if that is not None."""
    if cache is None:
        return make()
    path = Path(cache, file)
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        make().save(path)
    return sd.load(path)
