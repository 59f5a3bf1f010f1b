"""Score a prediction against the truth, block by block."""

from __future__ import annotations

from dataclasses import replace
from numbers import Real
from pathlib import Path

import numpy as np

from sepdask.errors import InputError, OutputExistsError
from sepdask.io.labels.points import is_points
from sepdask.io.labels.traces import is_trace
from sepdask.jobs.evaluate.class_pairs import pair_classes
from sepdask.jobs.evaluate.comparison import open_comparison
from sepdask.jobs.evaluate.connectivity import centreline_dice
from sepdask.jobs.evaluate.metrics import (
    Scores,
)
from sepdask.jobs.evaluate.predictions import Prediction
from sepdask.jobs.evaluate.spec import Evaluate
from sepdask.jobs.evaluate.tally import name_classes, scores_from, take_tally
from sepdask.jobs.evaluate.traced_truth import open_traced_truth
from sepdask.storage.local import atomic_write, file_destination

_NOTHING_TO_CUT = (
    "A threshold was given, but the prediction has no probabilities of the class that is scored. "
    "Leave the threshold out to score its labels."
)
_ONE_CLASS_TO_CUT = "A threshold cuts one class from the rest. Say which with label= or --label."


def run(spec: Evaluate) -> Scores:
    """Compare the prediction with the truth on the cluster, and return the scores."""
    if spec.iou is not None or spec.distance is not None or is_points(spec.truth):
        raise InputError(
            "Points, iou and distance are for scoring objects. Add --objects (objects=True)."
        )
    curves = None if spec.curves is None else _curves_destination(spec.curves)
    if not is_trace(spec.truth) and (spec.trace_units or spec.offset is not None):
        raise InputError("trace_units and offset are for an SWC trace or points. Leave them out.")
    truth = open_traced_truth(spec) if is_trace(spec.truth) else spec.truth
    inputs = open_comparison(spec.prediction, truth, spec.mask, **spec.reading)
    inputs = inputs.within(spec.region)
    if spec.threshold is not None:
        inputs = replace(inputs, threshold=_check_threshold(spec.threshold))
        image = inputs.prediction.sources[0]
        if image.dtype.kind != "f" and image.dtype != np.uint8:
            raise InputError(_NOTHING_TO_CUT)
        if image.n_channels > 2 and spec.label is None:
            raise InputError(_ONE_CLASS_TO_CUT)
    read = [*inputs.prediction.sources, inputs.truth, inputs.mask]
    with spec.connect(read) as cluster:
        tally, named = name_classes(take_tally(cluster, inputs, spec.progress), inputs)
        inputs = replace(inputs, prediction=named)
        pairs = pair_classes(set(tally), named, spec.label)
        if spec.threshold is not None:
            _check_cut(named, pairs)
        connectivity = {}
        if spec.cl_dice and pairs:
            connectivity = centreline_dice(cluster, inputs, pairs, progress=spec.progress)
    scores = scores_from(tally, inputs, pairs, connectivity)
    if curves is not None:
        from sepdask.report.curves import plot_curves  # matplotlib is slow to import

        with atomic_write(curves) as draft:
            plot_curves(scores).savefig(draft, dpi=110, format=curves.suffix[1:].lower())
    return scores


def _curves_destination(given: object) -> Path:
    """Return the picture's path, or refuse it. No file is replaced: inputs are often PNG too."""
    path = file_destination(given, "picture (--curves)", (".png", ".svg", ".pdf"))
    if path.exists():
        raise OutputExistsError(f"--curves is {path}, which exists. Delete it or use another name.")
    return path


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
