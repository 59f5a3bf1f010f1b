"""Train a model on labelled images."""

from __future__ import annotations

import warnings
from dataclasses import replace
from typing import Any

import numpy as np

from sepdask.errors import InputError, SepdaskWarning, current_doubts, whole_number
from sepdask.io.labels.crops import Crop
from sepdask.jobs.train.bank import BankChoice
from sepdask.jobs.train.destination import check_model_destination
from sepdask.jobs.train.inputs import MAX_FILTERS, TrainingImages
from sepdask.jobs.train.labels import (
    background_class,
    check_names,
    class_names,
    label_sources,
    open_labels,
)
from sepdask.jobs.train.spec import Train
from sepdask.learn.classifiers.fitting import check_classifier, fit_classifier
from sepdask.learn.network.fitting import DeepOptions, fit_deep
from sepdask.learn.partial_labels import refuse_partial_labels
from sepdask.learn.profiles import training_profiles
from sepdask.learn.sampling.blocks import Area
from sepdask.learn.sampling.label_index import LabelIndex, index_labels
from sepdask.learn.sampling.labels import Labelling
from sepdask.learn.sampling.sampler import Sampler
from sepdask.models.features import Features
from sepdask.models.model import Model


def run(spec: Train) -> Model:
    """Train the model, and save it if ``out`` was given."""
    if spec.out is not None:
        check_model_destination(spec)
    model = replace(_train(spec), doubts=tuple(current_doubts()))
    if spec.out is not None:
        model.save(spec.out)
    return model


def _train(spec: Train) -> Model:
    check_classifier(spec.classifier)
    check_names(spec.names)
    rank = None if spec.rank is None else whole_number("rank", spec.rank, maximum=MAX_FILTERS)
    deep = _deep_options(
        spec.classifier,
        spec.samples,
        DeepOptions(spec.steps, spec.minutes, spec.replicas, spec.augment, spec.checkpoint),
    )
    inputs = TrainingImages.open(spec.images, spec.masks, channel=spec.channel, **spec.reading)
    labelling = open_labels(
        inputs,
        spec.labels,
        zero=spec.zero,
        names=spec.names,
        offsets=spec.offsets,
        trace_units=spec.trace_units,
        axes=spec.axes,
        level=spec.level,
    )
    choice = BankChoice.of(
        inputs,
        spec.bank,
        filters=spec.filters,
        size=spec.size,
        rank=rank,
        per_slice=spec.per_slice,
        checkpoint=None if deep else spec.checkpoint,
        deep=deep is not None,
    )
    ndim = len(choice.size)
    spacing = _shared_voxel_size(inputs.voxel_sizes)

    read = [*inputs.sources, *inputs.masks, *label_sources(labelling)]
    with spec.connect(read) as cluster:
        census = index_labels(cluster, labelling, show=spec.progress)
        named = class_names(spec.names, labelling, census.classes)
        background = background_class(spec.background, census.classes, spec.names, labelling)
        channels = inputs.channels
        sampler = Sampler(
            cluster,
            labelling,
            census,
            channels=channels,
            background=background,
            seed=spec.seed,
            show=spec.progress,
        )
        if _may_be_partial(labelling, census) and background == 0:
            refuse_partial_labels(sampler, spec.seed)
        banks = choice.banks(sampler, _labelled_areas(labelling, census), spec.seed)
        features = Features(sampler.normalisation(), banks)
        if deep:
            lengths = spacing[-ndim:] if spacing and min(spacing) > 0 else (1.0,) * ndim
            features, fitted = fit_deep(sampler, features, lengths, deep, spec.seed)
        else:
            applied = features.one_slice_deep() if choice.on_slices else features
            fitted = fit_classifier(spec.classifier, sampler, applied, spec.samples, spec.seed)
        profiles = training_profiles(sampler)

    return Model(
        features=features,
        classifier=fitted.classifier,
        n_channels=inputs.sources[0].n_channels,
        channels=channels,
        classes=census.classes,
        background=background,
        threshold=fitted.threshold,
        voxel_size=spacing and spacing[-ndim:],
        class_names=named or None,
        channel_names=inputs.channel_names,
        profiles=profiles,
        voxel_size_range=_voxel_size_range(inputs.voxel_sizes, ndim),
    )


def _may_be_partial(labelling: Labelling, census: LabelIndex) -> bool:
    """Whether 0 was taken to be background without the user or the labels' format saying so."""
    is_plain = not labelling.has_gaps and all(isinstance(p, Crop) for p in labelling.paintings)
    return is_plain and labelling.zero is None and census.classes[0] == 0


def _voxel_size_range(sizes: np.ndarray, ndim: int) -> tuple[tuple[float, ...], ...] | None:
    if len(np.unique(sizes, axis=0)) < 2:
        return None
    return tuple(tuple(end[-ndim:].tolist()) for end in (sizes.min(axis=0), sizes.max(axis=0)))


def _labelled_areas(labelling: Labelling, census: LabelIndex) -> list[Area] | None:
    """Where to learn filters, if labels mark out a part of the images."""
    images = [example.image for example in labelling.examples]
    blocks = sum(image.n_frames * len(labelling.grid(i)) for i, image in enumerate(images))
    if (labelling.is_dense and not census.weights) or len(census.places) == blocks:
        return None
    places = (place for place in census.places if place not in census.weights)
    return [(place.example, place.frame, labelling.region(place)) for place in places]


def _deep_options(classifier: Any, samples: int | None, given: DeepOptions) -> DeepOptions | None:
    if isinstance(classifier, str) and classifier == "deep":
        if samples is not None:
            raise InputError(
                "samples is not for the deep classifier, which trains on whole patches. "
                "Give steps or minutes to change how long it trains."
            )
        return given
    if replace(given, checkpoint=None) != DeepOptions():
        raise InputError(
            "steps, minutes, replicas and augment are for classifier='deep' (--classifier deep). "
            "Choose that, or leave them out."
        )
    return None


def _shared_voxel_size(sizes: np.ndarray) -> tuple[float, ...] | None:
    if not len(sizes):
        return None
    if (sizes.max(axis=0) > 1.5 * sizes.min(axis=0)).any():
        warnings.warn(
            f"The images' voxel sizes range from {sizes.min(axis=0).tolist()} to "
            f"{sizes.max(axis=0).tolist()}, but filters work in voxels. "
            "Resample the images, or train a model for each size.",
            SepdaskWarning,
            stacklevel=3,
        )
    return tuple(np.median(sizes, axis=0).tolist())
