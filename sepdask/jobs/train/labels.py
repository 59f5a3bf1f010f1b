"""The labels that `train` is given, opened and matched to their images; and the classes' names."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from numbers import Real
from typing import Any

import numpy as np

from sepdask.errors import InputError, counted, one_of, whole_number
from sepdask.io.image.image import Image
from sepdask.io.labels.clicks import Clicks, object_radii
from sepdask.io.labels.crops import Crop, LabelSource, open_crop
from sepdask.io.labels.drawings import (
    BACKGROUND_NAMES,
    Drawing,
    is_drawing,
    merged,
    number_classes,
    open_drawing,
    overlay_if_own,
)
from sepdask.io.labels.ilastik import is_project, open_project
from sepdask.io.labels.points import is_points, read_points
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
    names: Names | None = None,
    axes: str | None,
    level: int | None,
) -> Labelling:
    """Open each item of ``labels`` and place it in its image.

    Drawn classes that ``names`` numbers take those values.
    """
    if zero is not None:
        one_of("zero", zero, ZERO_MEANINGS)
    if trace_units is not None:
        one_of("trace_units", trace_units, TRACE_UNITS)
    images, first = inputs.sources, inputs.sources[0]
    items = _with_images(labels, len(images))
    by_image: list[list[LabelSource]] = [[] for _ in images]
    offsets = _offsets(offsets, len(items))
    if clicks := _clicks(items, inputs, offsets, zero, trace_units):
        zero = "instances"
    drawn, is_strokes = _drawn_crops(items, images, offsets, zero, names)
    for number, ((item, indices), offset) in enumerate(zip(items, offsets, strict=True)):
        image, own = images[indices[0]], by_image[indices[0]]
        if number in drawn:
            own += drawn[number]
        elif is_project(item):
            if offset is not None or zero == "instances":
                raise InputError(f"{item} holds strokes, so it takes no offset and no 'instances'.")
            lanes = open_project(item, [images[i] for i in indices])
            for index, crops in zip(indices, lanes, strict=True):
                by_image[index] += crops
        elif number in clicks:
            own.append(clicks[number])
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
    if zero is None and all(
        is_project(item) or (is_strokes and n in drawn) for n, (item, _) in enumerate(items)
    ):
        zero = "unlabelled"
    return Labelling(list(map(Example, images, by_image, inputs.masks)), zero)


def _clicks(
    items: Sequence[tuple[Any, list[int]]],
    inputs: TrainingImages,
    offsets: Sequence[Any],
    zero: str | None,
    units: str | None,
) -> dict[int, Clicks]:
    """Return the labels of each item that is points, by index. All have one size of object."""
    images = {n: inputs.sources[own[0]] for n, (item, own) in enumerate(items) if is_points(item)}
    if not images:
        return {}
    if zero == "unlabelled" or (len(images) < len(items) and zero != "instances"):
        raise InputError(
            f"{items[min(images)][0]} holds points, each of which is one object, so it cannot be "
            "strokes or go with classes. Leave zero out; or, if the other labels number their "
            "objects, say zero='instances' (--zero instances)."
        )
    points = {
        n: read_points(items[n][0], image, offsets[n], units=units) for n, image in images.items()
    }
    radii = object_radii([(points[n], image) for n, image in images.items()], inputs.channels)
    is_complete = zero == "background"
    return {n: Clicks(points[n], radii, images[n].spatial_shape, is_complete) for n in images}


def _drawn_crops(
    items: Sequence[tuple[Any, list[int]]],
    images: Sequence[Image],
    offsets: Sequence[Any],
    zero: str | None,
    names: Names | None,
) -> tuple[dict[int, list[Crop]], bool]:
    """Return the labels of each item that is a drawing, by index, and whether they are strokes."""
    drawings: dict[int, Drawing] = {}
    for number, (item, (index, *_)) in enumerate(items):
        if is_drawing(item := overlay_if_own(item, images[index])):
            drawings[number] = open_drawing(item, images[index], offsets[number])
    crops: dict[int, list[Crop]] = {number: [] for number in drawings}
    is_strokes = any(drawing.is_strokes for drawing in drawings.values())
    zero = zero or ("unlabelled" if is_strokes else None)
    numbers = number_classes(
        list(drawings.values()),
        names if isinstance(names, Mapping) else {},
        background=None if zero == "unlabelled" else 0,
    )
    for index in {indices[0] for _, indices in items} if zero != "unlabelled" else ():
        # The background around one file's outlines must not hide another's.
        own = [number for number in drawings if items[number][1] == [index]]
        if own:
            drawings[own[0]] = merged([drawings.pop(number) for number in own])
    return crops | {n: drawing.crops(numbers, zero) for n, drawing in drawings.items()}, is_strokes


def _with_images(labels: Any, count: int) -> list[tuple[Any, list[int]]]:
    """Return each item with the index of its image; a project may serve them all."""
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
    """Return the given names, and for the other classes those that the labels' files declare."""
    named = dict(
        given.items() if isinstance(given, Mapping) else zip(classes, given or (), strict=False)
    )
    is_short = isinstance(given, Sequence) and len(given) != len(classes)
    if is_short or not named.keys() <= set(classes):
        raise InputError(f"names is {given!r}, but the labels hold the classes {list(classes)}.")
    declared: dict[int, str] = {}
    for each in () if labelling.zero == "instances" else labelling.all_labels:
        for value in (each.names.keys() & classes) - named.keys():
            name = each.names[value]
            if declared.setdefault(value, name) != name:
                raise InputError(
                    f"Class {value} is {name!r} in {each.name}, but {declared[value]!r} in "
                    "other labels. Renumber them, or if it is one class, name it (names=, --names)."
                )
    return {int(value): name for value, name in sorted((declared | named).items())}


def background_class(
    given: int | None, classes: Sequence[int], names: Names | None, labelling: Labelling
) -> int:
    """Return ``given``, or else the class that ``names`` or strokes call so, or else the lowest."""
    if given is not None:
        if whole_number("background", given, minimum=0) not in classes:
            raise InputError(
                f"background is {given}, but must be one of the classes {list(classes)}."
            )
        return int(given)
    if names or any(isinstance(p, Crop) and p.is_brushed for p in labelling.all_labels):
        for value, name in class_names(names, labelling, classes).items():
            if name.lower() in BACKGROUND_NAMES:
                return value
    return classes[0]


def label_sources(labelling: Labelling) -> list[Any]:
    """Return the label images that workers must be able to read."""
    return [each.source for each in labelling.all_labels if isinstance(each, Crop)]
