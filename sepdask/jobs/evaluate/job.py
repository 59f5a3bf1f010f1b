"""Score a prediction against the truth, block by block."""

from __future__ import annotations

from dataclasses import replace
from numbers import Real
from typing import Any

import numpy as np
from distributed import Client

from sepdask.cluster.connect import connect
from sepdask.errors import InputError, whole_number
from sepdask.jobs.evaluate.class_pairs import pair_classes
from sepdask.jobs.evaluate.comparison import open_comparison
from sepdask.jobs.evaluate.connectivity import centreline_dice
from sepdask.jobs.evaluate.metrics import (
    Scores,
)
from sepdask.jobs.evaluate.predictions import Prediction
from sepdask.jobs.evaluate.tally import name_classes, scores_from, take_tally

_NOTHING_TO_CUT = (
    "A threshold was given, but the prediction has no probabilities of the class that is scored. "
    "Leave the threshold out to score its labels."
)
_ONE_CLASS_TO_CUT = "A threshold cuts one class from the rest. Say which with label= or --label."


def evaluate(
    prediction: Any,
    truth: Any,
    *,
    mask: Any = None,
    label: int | None = None,
    threshold: float | None = None,
    cl_dice: bool = False,
    axes: str | None = None,
    level: int | None = None,
    client: Client | None = None,
    workers: int | None = None,
    scheduler: str | None = None,
    memory: str | int | None = None,
    progress: bool = False,
) -> Scores:
    """Score ``prediction`` against ``truth`` (F1, AUC and more), without loading either whole.

    Parameters
    ----------
    prediction
        An output of `segment` (F1 is that of its labels, as written); a label image; the
        foreground's probability; or every class's, class axis first, as from `predict_proba`.
    truth
        A label image of the same shape. Two masks need not use the same non-zero value.
        For a preview (``region=``), it and the mask may be of the whole image.
    mask
        Only voxels where this is not zero are compared.
    label
        Score only this class, against all the others.
    threshold
        Score the voxels whose probability is at least this (0 to 1), instead of the labels.
    cl_dice
        Also score connectivity. This takes a second, much slower pass to find skeletons.
    axes, level
        As for `open_image`, for the inputs that they fit.
    client, workers, scheduler, memory, progress
        As for `segment`.
    """
    if label is not None:
        label = whole_number("label", label, minimum=0)
    inputs = open_comparison(prediction, truth, mask, axes, level)
    if threshold is not None:
        inputs = replace(inputs, threshold=_check_threshold(threshold))
        image = inputs.prediction.sources[0]
        if image.dtype.kind != "f" and image.dtype != np.uint8:
            raise InputError(_NOTHING_TO_CUT)
        if image.n_channels > 2 and label is None:
            raise InputError(_ONE_CLASS_TO_CUT)
    read = [*inputs.prediction.sources, inputs.truth, inputs.mask]
    with connect(
        client, workers=workers, scheduler=scheduler, memory=memory, inputs=read
    ) as cluster:
        tally, named = name_classes(take_tally(cluster, inputs, progress), inputs)
        inputs = replace(inputs, prediction=named)
        pairs = pair_classes(set(tally), named, label)
        if threshold is not None:
            _check_cut(named, pairs)
        connectivity = {}
        if cl_dice and pairs:
            connectivity = centreline_dice(cluster, inputs, pairs, progress=progress)
    return scores_from(tally, inputs, pairs, connectivity)


def _check_threshold(threshold: object) -> float:
    if (
        isinstance(threshold, bool)
        or not isinstance(threshold, Real)
        or not 0 <= float(threshold) <= 1
    ):
        raise InputError(
            f"threshold is {threshold!r}, but must be a probability from 0 to 1, "
            "even for uint8 images, where 1 stands for 255."
        )
    return float(threshold)


def _check_cut(prediction: Prediction, pairs: dict[int, int]) -> None:
    if len(pairs) > 1:
        raise InputError(_ONE_CLASS_TO_CUT)
    if any(prediction.channel(value) is None for value in pairs.values()):
        raise InputError(_NOTHING_TO_CUT)
