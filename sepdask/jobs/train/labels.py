"""The labels that `train` is given, opened and matched to their images; and the classes' names."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from numbers import Real
from typing import Any

import numpy as np

from sepdask.errors import InputError, counted, one_of, whole_number
from sepdask.io.labels.crops import Crop, LabelSource, open_crop
from sepdask.io.labels.ilastik import is_project, open_project
from sepdask.io.labels.traces import TRACE_UNITS, is_trace, open_trace
from sepdask.jobs.train.inputs import TrainingImages
from sepdask.learn.sampling.labels import ZERO_MEANINGS, Example, Labelling

Names = Mapping[int, str] | Sequence[str]


def open_labels(
    inputs: TrainingImages,
    labels: Any,
    *,
    zero: str | None,
    offsets: Any = None,
    trace_units: str | None = None,
    axes: str | None,
    level: int | None,
) -> Labelling:
    if zero is not None:
        one_of("zero", zero, ZERO_MEANINGS)
    if trace_units is not None:
        one_of("trace_units", trace_units, TRACE_UNITS)
    images, first = inputs.sources, inputs.sources[0]
    items = _with_images(labels, len(images))
    paintings: list[list[LabelSource]] = [[] for _ in images]
    for (item, indices), offset in zip(items, _offsets(offsets, len(items)), strict=True):
        image, own = images[indices[0]], paintings[indices[0]]
        if is_project(item):
            if offset is not None or zero == "instances":
                raise InputError(f"{item} holds strokes, so it takes no offset and no 'instances'.")
            lanes = open_project(item, [images[i] for i in indices])
            for index, crops in zip(indices, lanes, strict=True):
                paintings[index] += crops
        elif is_trace(item):
            is_complete = zero == "background"
            own.append(open_trace(item, image, offset, units=trace_units, is_complete=is_complete))
        else:
            declared = inputs.declared[indices[0]]
            crop = open_crop(item, image, declared, offset, axes=axes, level=level)
            extent = (crop.source.n_frames, crop.box.shape)
            if own and zero != "unlabelled" and extent == (image.n_frames, image.spatial_shape):
                raise InputError(
                    f"There are {len(images)} images but {len(items)} labels, and {crop.name} "
                    "covers its image, so would hide the labels before it. Give one for each "
                    "image, or say zero='unlabelled' (--zero unlabelled) if they are strokes."
                )
            own.append(crop)
    for image in images:
        if image.n_channels != first.n_channels:
            raise InputError(
                f"{image.name} has {counted(image.n_channels, 'channel')}, but {first.name} has "
                f"{first.n_channels}. One model takes images with the same channels."
            )
    if zero is None and all(is_project(item) for item, _ in items):
        zero = "unlabelled"
    return Labelling(list(map(Example, images, paintings, inputs.masks)), zero)


def _with_images(labels: Any, count: int) -> list[tuple[Any, list[int]]]:
    """Each item, with the index of its image; a project may serve them all."""
    given = _listed(labels)
    if len(given) == 1 and is_project(given[0]):
        return [(given[0], list(range(count)))]
    if count == 1 and len(given) > 1:
        given = [given]
    if len(given) != count:
        raise InputError(
            f"There are {count} images but {len(given)} labels. Give one for each image, in the "
            "same order. Where an image has several, give a list of them, or repeat the image."
        )
    for index, items in enumerate(map(_listed, given)):
        if not items or any(item is None for item in items):
            raise InputError(f"Image {index} has no labels. Give them, or leave the image out.")
    return [(item, [index]) for index, items in enumerate(given) for item in _listed(items)]


def _listed(given: Any) -> list[Any]:
    return list(given) if isinstance(given, list | tuple) else [given]


def _offsets(offsets: Any, count: int) -> list[Any]:
    if offsets is None:
        return [None] * count
    given = _listed(offsets.tolist() if isinstance(offsets, np.ndarray) else offsets)
    given = [given] if all(isinstance(number, Real) for number in given) else given
    if len(given) != count:
        raise InputError(
            f"There are {count} labels but {len(given)} offsets. Give one for each, in the same "
            "order, with None (--offset auto) for those that need none."
        )
    return given


def check_names(names: Any) -> None:
    if names is None:
        return
    texts = list(names.values()) if isinstance(names, Mapping) else names
    is_text = isinstance(texts, list | tuple) and all(isinstance(t, str) and t for t in texts)
    if not is_text or len(set(texts)) < len(texts):
        raise InputError(
            f"names is {names!r}, but must be different names, as {{1: 'background', 2: 'axon'}} "
            "or as a list in the order of the classes."
        )
    for value in names if isinstance(names, Mapping) else ():
        whole_number("A class in names", value, minimum=0)


def class_names(
    given: Names | None, labelling: Labelling, classes: Sequence[int]
) -> dict[int, str]:
    """Those that are given, and for the other classes those that the labels' files declare."""
    named = dict(
        given.items() if isinstance(given, Mapping) else zip(classes, given or (), strict=False)
    )
    is_short = isinstance(given, Sequence) and len(given) != len(classes)
    if is_short or not named.keys() <= set(classes):
        raise InputError(f"names is {given!r}, but the labels hold the classes {list(classes)}.")
    declared: dict[int, str] = {}
    for painting in () if labelling.zero == "instances" else labelling.paintings:
        for value in (painting.names.keys() & classes) - named.keys():
            name = painting.names[value]
            if declared.setdefault(value, name) != name:
                raise InputError(
                    f"Class {value} is {name!r} in {painting.name}, but {declared[value]!r} in "
                    "other labels. Renumber them, or if it is one class, name it (names=, --names)."
                )
    return {int(value): name for value, name in sorted((declared | named).items())}


def background_class(
    given: int | None, classes: Sequence[int], names: Names | None, labelling: Labelling
) -> int:
    """``given``; or the class that ``names`` or an ilastik project calls so; or the lowest."""
    if given is not None:
        if whole_number("background", given, minimum=0) not in classes:
            raise InputError(
                f"background is {given}, but must be one of the classes {list(classes)}."
            )
        return int(given)
    if names or any(isinstance(p, Crop) and p.is_brushed for p in labelling.paintings):
        for value, name in class_names(names, labelling, classes).items():
            if name.lower() in ("background", "bg"):
                return value
    return classes[0]


def label_sources(labelling: Labelling) -> list[Any]:
    """The label images that workers must be able to read."""
    return [painting.source for painting in labelling.paintings if isinstance(painting, Crop)]
