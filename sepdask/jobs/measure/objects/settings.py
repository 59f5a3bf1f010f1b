"""From the options and the segmentation to the rounds that find its objects."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from sepdask.errors import InputError, whole_number
from sepdask.io.image.opening import as_image, find_separation
from sepdask.io.image.views import cropped
from sepdask.jobs.measure.objects.pieces import HOLES, OBJECTS, SEEDS, Round
from sepdask.jobs.measure.objects.spec import LabelObjects
from sepdask.jobs.measure.objects.splitting import Splitting
from sepdask.jobs.measure.objects.survey import Survey
from sepdask.jobs.measure.selection import Selection
from sepdask.models.instances import SEPARATION, Instances


def choose_rounds(
    spec: LabelObjects, whole: Selection, survey: Survey, recorded: Mapping[str, Any] | None
) -> tuple[tuple[Round, ...], dict[str, Any]]:
    """Return the rounds, or none if the objects keep their ids, and their part of the fingerprint.

    What the survey decided for a ``recorded`` job still holds.
    """
    selection, ndim = survey.selection, len(whole.source.spatial_axes)
    instances, legend = _instances(whole), whole.source.stored.provenance or {}
    if legend.get("lost_separation") and spec.split is None:
        raise InputError(
            f"{whole.source.name} is a copy of a segmentation, without what separates its objects. "
            "Give the output of segment itself, or choose --split shape or --split none."
        )
    has_separation = instances and legend.get(SEPARATION)
    split = spec.split or ("learned" if has_separation else "shape" if instances else "none")
    usual = 1 if split == "none" else ndim
    connectivity = usual if spec.connectivity is None else spec.connectivity
    connectivity = whole_number("connectivity", connectivity, maximum=ndim)
    min_size = spec.min_size
    if min_size is None:
        min_size = instances.min_size if instances and split != "none" else 0
    last = Round(
        OBJECTS, connectivity, whole_number("min_size", min_size, minimum=0, maximum=2**62)
    )
    if spec.fill_holes and selection.only is None and selection.segmented:
        raise InputError(  # any other label image is checked as it is read
            f"Holes are filled for one class, but {selection.source.name} has several. "
            "Choose one (--label)."
        )
    settings: dict[str, Any] = {
        "connectivity": connectivity,
        "min_size": last.least,
        "hysteresis": selection.hysteresis,
        "fill_holes": spec.fill_holes,
    }
    if _keeps_ids(spec, survey, recorded):
        return (), settings | {"keep_ids": True}
    if split == "learned":
        if not (instances and (separation := find_separation(whole.source.stored))):
            raise InputError(
                f"{whole.source.name} holds no learned separation of its objects. Segment with a "
                "network that was trained with --zero instances or on points, or use --split shape."
            )
        splitting = Splitting.learned(cropped(separation, spec.region), instances, connectivity)
        least_peak = instances.min_peak * (spec.min_size != 0)
        last = replace(last, splitting=splitting, least_peak=least_peak)
    elif split == "shape":
        limit = (recorded or {}).get("watershed", {}).get("limit") or survey.distance_limit()
        last = replace(last, splitting=Splitting.by_shape(selection.source, limit, connectivity))
    if last.splitting:
        watershed = last.splitting.fingerprint() | {"least_peak": last.least_peak}
        settings |= {"split": split, "watershed": watershed}
    rounds = [Round(SEEDS, connectivity, 1)] * bool(selection.hysteresis)
    return (*rounds, *[Round(HOLES, 1, 0, 0)] * spec.fill_holes, last), settings


def _instances(whole: Selection) -> Instances | None:
    """What the segmentation's model knew of the selected objects, at the level that is read."""
    stored = whole.source.stored
    known = (stored.provenance or {}).get("instances")
    if not (known and whole.segmented and whole.only != whole.background):
        return None
    instances = Instances(**known)
    if not stored.level:
        return instances
    share = math.prod(whole.source.spatial_shape) / math.prod(
        as_image(whole.segmented).spatial_shape
    )
    return replace(instances, min_size=int(instances.min_size * share))


def _keeps_ids(spec: LabelObjects, survey: Survey, recorded: Mapping[str, Any] | None) -> bool:
    selection = survey.selection
    changes = {
        "label": spec.label is not None,
        "split": spec.split is not None,
        "connectivity": spec.connectivity is not None,
        "min_size": spec.min_size,
        "hysteresis": selection.hysteresis,
        "fill_holes": spec.fill_holes,
    }
    given = [name for name, is_given in changes.items() if is_given]
    is_classes = selection.segmented or selection.threshold or selection.source.dtype == bool
    if spec.keep_ids and is_classes:
        raise InputError(f"{selection.source.name} holds classes, not ids. Leave keep_ids out.")
    if spec.keep_ids and given:
        raise InputError(
            f"keep_ids measures the objects as they are, so it takes no {given[0]}. Leave one "
            "out. Objects that are numbered anew have their old value in the column class."
        )
    if spec.keep_ids is not None or given or is_classes:
        return bool(spec.keep_ids)
    return survey.holds_ids() if recorded is None else "keep_ids" in recorded
