"""Score a prediction against the truth, block by block."""

from __future__ import annotations

import warnings
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from distributed import Client

from sepdask.engine.cluster import connect, map_unordered
from sepdask.engine.progress import progress as progress_bar
from sepdask.errors import InputError, SepdaskWarning, whole_number
from sepdask.geometry import Grid, Region
from sepdask.io.images import as_companion, find_labels, fitting_axes
from sepdask.io.lazy import grouped_chunks
from sepdask.io.source import Source, read_mask
from sepdask.jobs.metrics import ClassScores, Histogram, Scores, area_under_roc, probability_bins
from sepdask.jobs.predictions import Prediction, open_prediction

_BLOCK_VALUES = 2**22
_MOST_CLASSES = 256
_MOST_LABELS_AGAINST_A_MASK = 16
_UINT8_HALF = 128

# By truth value: the histogram of predicted labels, then one for each probability channel.
_Tally = dict[int, list[Histogram]]


@dataclass(frozen=True)
class _Inputs:
    prediction: Prediction
    truth: Source
    mask: Source | None


def evaluate(
    prediction: Any,
    truth: Any,
    *,
    mask: Any = None,
    label: int | None = None,
    axes: str | None = None,
    level: int | None = None,
    client: Client | None = None,
    workers: int | None = None,
    scheduler: str | None = None,
    memory: str | int | None = None,
    progress: bool = False,
) -> Scores:
    """Return the AUC, F1, precision and recall of ``prediction``, without loading it whole.

    Parameters
    ----------
    prediction
        An output of `segment` (F1 is that of its labels, as written); a label image; the
        foreground's probability; or every class's, class axis first, as from `predict_proba`.
    truth
        A label image of the same shape. Two masks need not use the same non-zero value.
    mask
        Only voxels where this is not zero are compared.
    label
        Score only this class, against all the others.
    axes, level
        As for `open_image`, for the inputs that they fit.
    client, workers, scheduler, memory, progress
        As for `segment`.
    """
    if label is not None:
        label = whole_number("label", label, minimum=0)
    inputs = _open(prediction, truth, mask, axes, level)
    grid = _blocks(inputs)
    frames = range(inputs.truth.n_frames)
    blocks = ((region, frame) for frame in frames for region in grid)
    tally: _Tally = {}
    with (
        connect(client, workers=workers, scheduler=scheduler, memory=memory) as cluster,
        progress_bar("Scoring", len(grid) * len(frames), show=progress) as advance,
    ):
        for _, part in map_unordered(cluster, _tally_block, blocks, inputs):
            _add(tally, part, inputs.truth)
            advance(1)
    if not tally:
        raise InputError("The mask is zero everywhere, so there is nothing to compare.")
    return _score(*_name_classes(tally, inputs.prediction), label)


def _open(prediction: Any, truth: Any, mask: Any, axes: str | None, level: int | None) -> _Inputs:
    found = find_labels(truth, level)
    if not isinstance(found, Source):
        found = Source(found, axes=fitting_axes(found, axes) or axes)
    predicted = open_prediction(prediction, found, axes, level)
    image = predicted.sources[0]
    actual = as_companion(found, image, "truth")
    inside = None if mask is None else as_companion(mask, image, "mask", axes=axes, level=level)
    return _Inputs(predicted, actual, inside)


def _blocks(inputs: _Inputs) -> Grid:
    sources = [*inputs.prediction.sources, inputs.truth, *filter(None, [inputs.mask])]
    block = grouped_chunks(sources, _BLOCK_VALUES // sources[0].n_channels)
    return Grid(inputs.truth.spatial_shape, block)


def _tally_block(block: tuple[Region, int], inputs: _Inputs) -> _Tally:
    region, frame = block
    keep: Any = slice(None)
    if inputs.mask is not None:
        keep = read_mask(inputs.mask, region, frame).ravel()
    truth = inputs.truth.read(region, frame=frame).ravel()[keep]
    if truth.dtype.kind == "f" and not (np.isfinite(truth) & (truth == np.rint(truth))).all():
        raise InputError(
            f"The truth ({inputs.truth.name}) has values that are not whole numbers in region "
            f"{region}. It must be a label image; the prediction is the first argument."
        )
    values = Histogram.of(truth).values.tolist()
    _check_class_count(len(values), inputs.truth)
    labels, probabilities = inputs.prediction.read(region, frame, keep)
    layers = [labels, *probability_bins(probabilities)]
    members = ((value, truth == value) for value in values)
    return {value: [Histogram.of(layer[chosen]) for layer in layers] for value, chosen in members}


def _add(tally: _Tally, part: _Tally, truth: Source) -> None:
    for value, layers in part.items():
        known = tally.get(value, [Histogram()] * len(layers))
        tally[value] = [Histogram.merged(pair) for pair in zip(known, layers, strict=True)]
    _check_class_count(len(tally), truth)


def _check_class_count(count: int, truth: Source) -> None:
    if count > _MOST_CLASSES:
        raise InputError(
            f"The truth ({truth.name}) has more than {_MOST_CLASSES} different values, too many "
            "for classes. If they number objects, give a mask of the non-zero ones."
        )


def _name_classes(tally: _Tally, prediction: Prediction) -> tuple[_Tally, Prediction]:
    """Settle what the predicted values stand for, now that all of them have been seen."""
    seen = tuple(Histogram.merged(layers[0] for layers in tally.values()).values.tolist())
    if prediction.labels is None:
        classes = prediction.classes or _channel_classes(tally, prediction.sources[0])
        renamed = {
            value: [replace(labels, values=np.take(classes, labels.values)), *others]
            for value, (labels, *others) in tally.items()
        }
        channels = prediction.channel_classes or classes
        return renamed, replace(prediction, classes=classes, channel_classes=channels)
    if prediction.classes is not None:
        return tally, prediction
    is_graded = len(seen) > _MOST_LABELS_AGAINST_A_MASK and seen[-1] >= _UINT8_HALF
    if is_graded and prediction.labels.dtype == np.uint8 and len(tally) <= 2:
        thresholded = {
            value: [replace(levels, values=levels.values // _UINT8_HALF), levels]
            for value, (levels,) in tally.items()
        }
        return thresholded, Prediction.of_foreground(prediction.labels)
    return tally, replace(prediction, classes=seen)


def _channel_classes(tally: _Tally, probabilities: Source) -> tuple[int, ...]:
    count = probabilities.n_channels
    if len(tally) == count:
        return tuple(sorted(tally))
    if tally.keys() <= set(range(count)) or (count == 2 and len(tally) == 1):
        return tuple(range(count))
    raise InputError(
        f"{probabilities.name} has {count} classes, but the truth has the values {sorted(tally)}. "
        "Give an xarray array whose 'class' coordinate says which is which."
    )


def _score(tally: _Tally, prediction: Prediction, label: int | None) -> Scores:
    pairs = _pair_classes(set(tally), prediction, label)
    channels = prediction.channel_classes or ()
    scores = {}
    for actual, predicted in pairs.items():
        inside = [layers for value, layers in tally.items() if value == actual]
        outside = [layers for value, layers in tally.items() if value != actual]
        auc = None
        if predicted in channels:
            layer = 1 + channels.index(predicted)
            auc = area_under_roc(
                Histogram.merged(layers[layer] for layers in inside),
                Histogram.merged(layers[layer] for layers in outside),
            )
        hits = sum(layers[0].count(predicted) for layers in inside)
        false_alarms = sum(layers[0].count(predicted) for layers in outside)
        size = sum(layers[0].total for layers in inside)
        if size or false_alarms or len(pairs) == 1:  # a class that is nowhere is not a failure
            scores[actual] = ClassScores.from_counts(hits, hits + false_alarms, size, auc)
    if not scores:
        raise InputError("Both the truth and the prediction are all background: nothing to score.")
    return Scores.from_classes(scores, sum(layers[0].total for layers in tally.values()))


def _foreground(actual: set[int]) -> int:
    if len(actual) > 2:
        raise InputError(
            f"The prediction is of one class, but the truth has the values {sorted(actual)[:20]}. "
            "Say which class it is with label= or --label."
        )
    return max(actual - {0}, default=1)


def _pair_classes(actual: set[int], prediction: Prediction, label: int | None) -> dict[int, int]:
    """For each class to score, its value in the truth and in the prediction."""
    predicted = set(prediction.classes or ())
    everything = actual | predicted
    background = prediction.background
    if background is None:
        background = min(everything) if len(everything) > 1 and 0 not in everything else 0
    if label is not None and label not in everything:
        raise InputError(f"label is {label}, but the classes are {sorted(everything)}.")
    if prediction.is_foreground_only:
        return {label if label is not None and label in actual else _foreground(actual): 1}
    marked, found = actual - {0}, predicted - {background}
    if not actual <= predicted and len(marked) == 1:  # the truth is a mask, with its own value
        if len(found) == 1 and label in (None, *marked, *found):
            return {min(marked): min(found)}
        if label in found and not marked & found:
            return {min(marked): label}
    if label is not None:
        return {label: label}
    if found and actual - {background} and not found & actual:
        raise InputError(
            f"The prediction has the classes {sorted(predicted)[:20]} and the truth "
            f"{sorted(actual)[:20]}. Give them the same values; or, against a mask, "
            "choose the predicted class with label= or --label."
        )
    if prediction.background is not None and actual - predicted:
        warnings.warn(
            f"The truth has the values {sorted(actual - predicted)}, which the model does not "
            "know. If they mean unlabelled, leave them out with a mask.",
            SepdaskWarning,
            stacklevel=4,
        )
    return {value: value for value in sorted(everything - {background})}
