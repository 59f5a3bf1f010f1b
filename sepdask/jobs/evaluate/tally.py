"""Histograms of what is predicted for each true value, and the scores that follow from them."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np
from distributed import Client

from sepdask.cluster.executor import map_unordered
from sepdask.cluster.progress import progress as progress_bar
from sepdask.errors import InputError
from sepdask.geometry import Grid, Region
from sepdask.io.image.image import Image, read_mask
from sepdask.io.image.label_values import refuse_intensities
from sepdask.io.image.lazy import grouped_chunks
from sepdask.jobs.evaluate.comparison import Comparison
from sepdask.jobs.evaluate.metrics import (
    ClassScores,
    Histogram,
    Scores,
    contingency,
    probability_bins,
    reaches,
    threshold_scores,
)
from sepdask.jobs.evaluate.predictions import Prediction

_BLOCK_VALUES = 2**22
_MAX_CLASSES = 256
_MAX_LABELS_AGAINST_A_MASK = 16
_UINT8_HALF = 128

# By truth value: the histogram of predicted labels, then one for each probability channel,
# then, with a threshold, one for each channel cut there.
Tally = dict[int, list[Histogram]]


def _blocks(inputs: Comparison) -> Grid:
    sources = [*inputs.prediction.sources, inputs.truth, *filter(None, [inputs.mask])]
    block = grouped_chunks(sources, _BLOCK_VALUES // sources[0].n_channels)
    return Grid(inputs.truth.spatial_shape, block)


def take_tally(cluster: Client, inputs: Comparison, progress: bool) -> Tally:
    grid = _blocks(inputs)
    frames = range(inputs.truth.n_frames)
    blocks = ((region, frame) for frame in frames for region in grid)
    tally: Tally = {}
    with progress_bar("Scoring", len(grid) * len(frames), show=progress) as advance:
        for _, part in map_unordered(cluster, _tally_block, blocks, inputs):
            _add(tally, part, inputs.truth)
            advance(1)
    if not tally:
        raise InputError("The mask is zero everywhere, so there is nothing to compare.")
    return tally


def _tally_block(block: tuple[Region, int], inputs: Comparison) -> Tally:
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
    if inputs.threshold is not None:
        layers.extend(reaches(probabilities, inputs.threshold))
    members = ((value, truth == value) for value in values)
    return {value: [Histogram.of(layer[chosen]) for layer in layers] for value, chosen in members}


def _add(tally: Tally, part: Tally, truth: Image) -> None:
    for value, layers in part.items():
        known = tally.get(value, [Histogram()] * len(layers))
        tally[value] = [Histogram.merged(pair) for pair in zip(known, layers, strict=True)]
    _check_class_count(len(tally), truth)


def _check_class_count(count: int, truth: Image) -> None:
    if count > _MAX_CLASSES:
        raise InputError(
            f"The truth ({truth.name}) has more than {_MAX_CLASSES} different values, too many "
            "for classes. If they number objects, add --objects, or give a mask of them."
        )


def name_classes(tally: Tally, inputs: Comparison) -> tuple[Tally, Prediction]:
    """Decide which class each predicted value stands for, once all have been seen."""
    prediction = inputs.prediction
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
    is_graded = len(seen) > _MAX_LABELS_AGAINST_A_MASK and seen[-1] >= _UINT8_HALF
    if is_graded and prediction.labels.dtype == np.uint8 and len(tally) <= 2:
        cut = 0.5 if inputs.threshold is None else inputs.threshold
        thresholded = {}
        for value, (levels,) in tally.items():
            labels = replace(levels, values=reaches(levels.values, cut).astype(np.int64))
            thresholded[value] = [labels, levels, labels]
        return thresholded, Prediction.of_foreground(prediction.labels)
    refuse_intensities(prediction.labels, "Give probabilities as floats from 0 to 1.")
    return tally, replace(prediction, classes=seen)


def _channel_classes(tally: Tally, probabilities: Image) -> tuple[int, ...]:
    count = probabilities.n_channels
    if len(tally) == count:
        return tuple(sorted(tally))
    if tally.keys() <= set(range(count)) or (count == 2 and len(tally) == 1):
        return tuple(range(count))
    raise InputError(
        f"{probabilities.name} has {count} classes, but the truth has the values {sorted(tally)}. "
        "Give an xarray array whose 'class' coordinate says which is which."
    )


def scores_from(
    tally: Tally, inputs: Comparison, pairs: dict[int, int], cl_dice: dict[int, float | None]
) -> Scores:
    prediction = inputs.prediction
    scores = {}
    for actual, predicted in pairs.items():
        inside = [layers for value, layers in tally.items() if value == actual]
        outside = [layers for value, layers in tally.items() if value != actual]
        decision, chosen, ranking = 0, predicted, {}
        if (channel := prediction.channel(predicted)) is not None:
            ranking = threshold_scores(
                Histogram.merged(layers[1 + channel] for layers in inside),
                Histogram.merged(layers[1 + channel] for layers in outside),
                prediction.sources[0].dtype,
            )
            if inputs.threshold is not None:
                decision, chosen = 1 + prediction.sources[0].n_channels + channel, 1
        hits = sum(layers[decision].count(chosen) for layers in inside)
        false_alarms = sum(layers[decision].count(chosen) for layers in outside)
        size = sum(layers[0].total for layers in inside)
        others = sum(layers[0].total for layers in outside)
        if size or false_alarms or len(pairs) == 1:  # a class that is nowhere is not a failure
            scores[actual] = ClassScores.from_counts(
                hits, false_alarms, size, others, cl_dice=cl_dice.get(actual), **ranking
            )
    if not scores:
        raise InputError("Both the truth and the prediction are all background: nothing to score.")
    if len(pairs) > 1:
        return Scores.from_classes(scores, contingency(layers[0] for layers in tally.values()))
    counts = [hits, size - hits, false_alarms, others - false_alarms]
    return Scores.from_classes(scores, np.array([[1, 1, 0, 0], [1, 0, 1, 0], counts]))
