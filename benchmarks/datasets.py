"""The public data sets, with their usual splits. docs/results/README.md gives their credits."""

from functools import partial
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


def _labelled(folder, names):
    """The images NAME.tif, with their NAME_labels.tif."""
    folder = data_folder() / folder
    return Split(*([folder / f"{name}{kind}.tif" for name in names] for kind in ("", "_labels")))


def _whole_folder(name, part):
    folder = Path(name, {"training": "train", "test": "test"}[part])
    files = sorted((data_folder() / folder).glob("*_labels.tif"))
    return _labelled(folder, [file.stem.removesuffix("_labels") for file in files])


def lucchi(part):
    return _labelled("lucchi_pp", [{"training": "train", "test": "test"}[part]])


def vesselnn(part):
    names = {
        "training": [
            "burgess2014_bbbDisruption",
            "burgess2014_lowerRes_hiSNR",
            "burgess2014_noisySparseVessels",
            "poon2015_BBB_Leakage",
            "poon2015_BBB_noLeakage",
            "poon2015_plaqueVessels",
        ],
        "test": [
            "burgess2014_tgMouse",
            "santos2015_lowContrastVessels",
            "santos2015_mixedSizelowContrastVessels",
        ],
    }
    return _labelled("vesselnn", names[part])


def delivr(part):
    return _labelled("delivr_cfos", {"training": (695, 753, 969), "test": (1008, 1147)}[part])


# Each gives the Split of "training" or "test". Any label but 0 is foreground.
REAL_SETS = {
    "lucchi": lucchi,
    "vesselnn": vesselnn,
    "delivr": delivr,
    "bbbc050": partial(_whole_folder, "bbbc050"),
    "dsb2018": partial(_whole_folder, "dsb2018"),
    "drive": drive,
    "op": diadem,
}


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
