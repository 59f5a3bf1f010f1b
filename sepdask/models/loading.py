"""Reads any saved value, checking all of it."""

from __future__ import annotations

import os
from collections.abc import Callable

from sepdask.errors import InputError
from sepdask.filters.archive import Archive, LimitError, StrPath, open_archive
from sepdask.filters.banks import Bank, bank_from_archive
from sepdask.models.classifiers.dense import DenseClassifier
from sepdask.models.classifiers.forest import ForestClassifier
from sepdask.models.classifiers.network import NetworkClassifier
from sepdask.models.denoising.dictionaries import AnyDictionary, dictionary_from_archive
from sepdask.models.features import Features
from sepdask.models.held_out_score import HeldOutScore
from sepdask.models.instances import Instances
from sepdask.models.intensity.profiles import TrainingProfiles
from sepdask.models.limits import MAX_CLASSES, check_bank_limits
from sepdask.models.model import Classifier, Model

_CLASSIFIERS: dict[str, Callable[[Archive], Classifier]] = {
    "deep": NetworkClassifier.from_archive,
    "network": NetworkClassifier.from_archive,
    "dense": DenseClassifier.from_archive,
    "forest": ForestClassifier.from_archive,
}


def load(path: StrPath) -> Model | Bank | AnyDictionary:
    """Read a saved model, bank or dictionary. Nothing in the file is ever executed."""
    with open_archive(path) as archive:
        if archive.kind == "dictionary":
            return dictionary_from_archive(archive)
        if archive.kind == "model":
            return _model(archive)
        return check_bank_limits(bank_from_archive(archive))


def load_model(model: Model | StrPath) -> Model:
    """``model`` itself, or the one that is saved at that path."""
    value = load(model) if isinstance(model, str | os.PathLike) else model
    if not isinstance(value, Model):
        raise InputError(
            f"The model given is a {type(value).__name__}. Give a model that train made, "
            "or the path of a saved one."
        )
    return value


def _model(archive: Archive) -> Model:
    meta, classifier = archive.meta, archive.part("classifier")
    if classifier.kind not in _CLASSIFIERS:
        raise InputError(f"its classifier, {classifier.kind!r}, is unknown to this sepdask")
    if len(meta["classes"]) > MAX_CLASSES:
        raise LimitError(f"It has {len(meta['classes'])} classes, and the limit is {MAX_CLASSES}.")
    features = Features.from_archive(archive.part("features"))
    check_bank_limits(features.banks[0])
    return Model(
        features=features,
        classifier=_CLASSIFIERS[classifier.kind](classifier),
        n_channels=meta["n_channels"],
        channels=tuple(meta["channels"]),
        classes=tuple(meta["classes"]),
        background=meta["background"],
        threshold=meta["threshold"],
        voxel_size=None if meta["voxel_size"] is None else tuple(meta["voxel_size"]),
        class_names={int(c): name for c, name in meta.get("class_names", {}).items()} or None,
        held_out=HeldOutScore(**meta["held_out"]) if "held_out" in meta else None,
        instances=Instances(**meta["instances"]) if "instances" in meta else None,
        downsampling=tuple(meta.get("downsampling", ())) or None,
        doubts=tuple(meta.get("doubts", ())),
        channel_names=tuple(meta.get("channel_names", ())) or None,
        intensities=tuple(map(tuple, meta.get("intensities", ()))) or None,
        profiles=TrainingProfiles.from_json(meta["profiles"]) if "profiles" in meta else None,
        voxel_size_range=tuple(map(tuple, meta.get("voxel_size_range", ()))) or None,
    )
