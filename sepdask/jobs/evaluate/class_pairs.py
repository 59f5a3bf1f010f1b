"""Match the prediction's classes to the truth's."""

import warnings

from sepdask.errors import InputError, SepdaskWarning
from sepdask.jobs.evaluate.predictions import Prediction

_MAX_UNKNOWN_CLASSES = 2  # more are probably the numbers of objects


def _foreground(actual: set[int]) -> int:
    if len(actual) > 2:
        raise InputError(
            f"The prediction is of one class, but the truth has the values {sorted(actual)[:20]}. "
            "Say which class it is with label= or --label."
        )
    return max(actual - {0}, default=1)


def pair_classes(actual: set[int], prediction: Prediction, label: int | None) -> dict[int, int]:
    """For each class to score, its value in the truth and in the prediction."""
    predicted, legend = set(prediction.classes or ()), prediction.sources[0].stored.provenance
    if (
        (legend or {}).get("job", {}).get("kind") == "objects"
        and len(predicted) > 2
        and label is None
    ):
        raise InputError(
            "The prediction numbers objects, and ids are no classes. Add --objects (objects=True), "
            "or to score voxels, give the segmentation."
        )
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
    if len(found) == 1 and len(actual - predicted - {0}) > _MAX_UNKNOWN_CLASSES:
        raise InputError(
            f"The prediction has one class, but the truth has {len(marked)} values besides 0. If "
            "they number objects, add --objects, or give a mask of them (truth > 0). If they are "
            "classes, choose one with label= or --label."
        )
    if prediction.background is not None and actual - predicted:
        warnings.warn(
            f"The truth has the values {sorted(actual - predicted)}, which the model does not "
            "know. If they mean unlabelled, leave them out with a mask.",
            SepdaskWarning,
            stacklevel=3,
        )
    return {value: value for value in sorted(everything - {background})}
