"""Train a model on labelled images."""

from __future__ import annotations

import os
import warnings
from dataclasses import replace
from functools import partial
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
from sepdask.learn.instances import fit_instances
from sepdask.learn.network.design import PRESETS
from sepdask.learn.network.fitting import NetworkOptions, fit_network
from sepdask.learn.partial_labels import refuse_partial_labels
from sepdask.learn.profiles import training_profiles
from sepdask.learn.sampling.blocks import Area
from sepdask.learn.sampling.label_index import LabelIndex, index_labels
from sepdask.learn.sampling.labels import Labelling
from sepdask.learn.sampling.object_size import downsampling_for
from sepdask.learn.sampling.resampled import resampled_labelling
from sepdask.learn.sampling.sampler import Sampler
from sepdask.models.classifiers.network import NetworkClassifier
from sepdask.models.features import Features
from sepdask.models.loading import load
from sepdask.models.model import Model
from sepdask.models.spacing import resampling_steps


def run(spec: Train) -> Model:
    """Train the model, and save it if ``out`` was given."""
    if spec.out is not None:
        check_model_destination(spec)
    model = replace(_train(spec), doubts=tuple(current_doubts()))
    if spec.out is not None:
        model.save(spec.out)
    return model


def _train(spec: Train) -> Model:
    bank: Any = load(spec.bank) if isinstance(spec.bank, str | os.PathLike) else spec.bank
    check_classifier(classifier := _chosen_classifier(spec, bank))
    check_names(spec.names)
    rank = None if spec.rank is None else whole_number("rank", spec.rank, maximum=MAX_FILTERS)
    options = _network_options(spec, classifier)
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
    ndim = 2 if spec.per_slice else len(inputs.sources[0].spatial_axes)
    choice = BankChoice.of(
        inputs,
        bank,
        filters=spec.filters,
        size=spec.size,
        rank=rank,
        per_slice=spec.per_slice,
        checkpoint=None if options else spec.checkpoint,
        preset=PRESETS[classifier, ndim] if options else None,
    )
    spacing = _shared_voxel_size(inputs.voxel_sizes)

    read = [*inputs.sources, *inputs.masks, *label_sources(labelling)]
    with spec.connect(read) as cluster:
        label_index = index_labels(cluster, labelling, show=spec.progress)
        named = class_names(spec.names, labelling, label_index.classes)
        background = background_class(spec.background, label_index.classes, spec.names, labelling)
        channels = inputs.channels
        sampler_of = partial(
            Sampler,
            cluster,
            channels=channels,
            background=background,
            seed=spec.seed,
            show=spec.progress,
        )
        sampler, steps = sampler_of(labelling, label_index), None
        is_clicked = labelling.zero == "instances" and spec.zero is None
        if background == 0 and (_may_be_partial(labelling, label_index) or is_clicked):
            refuse_partial_labels(sampler, spec.seed)
        banks = choice.banks(sampler, _labelled_areas(labelling, label_index), spec.seed)
        if options:
            lengths = spacing[-ndim:] if spacing and min(spacing) > 0 else (1.0,) * ndim
            start = bank if _is_continued(spec, bank, classifier, len(channels)) else banks
            if isinstance(start, Model):
                steps = resampling_steps(start, spacing, inputs.sources[0].name)
            elif spec.filters is None and bank is None:  # other filters are for the image's voxels
                steps = downsampling_for(sampler, lengths)
            if steps:
                coarse = resampled_labelling(labelling, [steps] * len(labelling.examples))
                sampler = sampler_of(coarse, _index_alike(sampler, coarse, label_index))
                lengths = tuple(np.multiply(lengths, steps).tolist())
            features, fitted = fit_network(sampler, classifier, start, lengths, options, spec.seed)
        else:
            features = Features(sampler.normalisation(), banks)
            applied = features.one_slice_deep() if choice.on_slices else features
            fitted = fit_classifier(classifier, sampler, applied, spec.samples, spec.seed)
        profiles = training_profiles(sampler)
        model = Model(
            features=features,
            classifier=fitted.classifier,
            n_channels=inputs.sources[0].n_channels,
            channels=channels,
            classes=label_index.classes,
            background=background,
            threshold=fitted.threshold,
            voxel_size=spacing and spacing[-ndim:],
            class_names=named or None,
            channel_names=inputs.channel_names,
            profiles=profiles,
            held_out=fitted.held_out,
            voxel_size_range=_voxel_size_range(inputs.voxel_sizes, ndim),
            downsampling=steps,
        )
        if labelling.zero == "instances":
            model = replace(model, instances=fit_instances(sampler, model))
    return model


def _index_alike(sampler: Sampler, resampled: Labelling, label_index: LabelIndex) -> LabelIndex:
    """The index of resampled labels, which must still hold every class."""
    found = index_labels(sampler.client, resampled, show=sampler.show)
    if lost := sorted({*label_index.classes} - {*found.classes}):
        raise InputError(
            f"The classes {lost} are too thin for the resolution at which the model in bank works. "
            "Label more of them, or leave bank out."
        )
    return found


def _may_be_partial(labelling: Labelling, label_index: LabelIndex) -> bool:
    """Whether 0 was taken to be background without the user or the labels' format saying so."""
    is_plain = not labelling.has_gaps and all(isinstance(p, Crop) for p in labelling.all_labels)
    return is_plain and labelling.zero is None and label_index.classes[0] == 0


def _voxel_size_range(sizes: np.ndarray, ndim: int) -> tuple[tuple[float, ...], ...] | None:
    if len(np.unique(sizes, axis=0)) < 2:
        return None
    return tuple(tuple(end[-ndim:].tolist()) for end in (sizes.min(axis=0), sizes.max(axis=0)))


def _labelled_areas(labelling: Labelling, label_index: LabelIndex) -> list[Area] | None:
    """Where to learn filters, if labels mark out a part of the images."""
    images = [example.image for example in labelling.examples]
    blocks = sum(image.n_frames * len(labelling.grid(i)) for i, image in enumerate(images))
    if (labelling.is_dense and not label_index.weights) or len(label_index.places) == blocks:
        return None
    places = (place for place in label_index.places if place not in label_index.weights)
    return [(place.example, place.frame, labelling.region(place)) for place in places]


def _chosen_classifier(spec: Train, bank: Any) -> Any:
    """The classifier that was asked for, or else the one that the other arguments call for."""
    if spec.classifier is not None:
        return spec.classifier
    if any(value is not None for value in (spec.filters, spec.size, spec.rank, spec.samples)):
        return "mlp"
    if _is_multiscale(bank):
        return bank.classifier.name
    return "multiscale" if bank is None else "mlp"


def _is_multiscale(model: Any) -> bool:
    classifier = model.classifier if isinstance(model, Model) else None
    return isinstance(classifier, NetworkClassifier) and bool(classifier.pooling)


def _is_continued(spec: Train, bank: Any, classifier: str, n_channels: int) -> bool:
    """Whether ``bank`` is a model whose whole network is to be trained further."""
    if spec.rank is not None or not _is_multiscale(bank):
        return False
    return (bank.classifier.name, len(bank.channels)) == (classifier, n_channels)


def _network_options(spec: Train, classifier: Any) -> NetworkOptions | None:
    """None if the classifier is no network. Options for the other kind are refused."""
    given = NetworkOptions(spec.steps, spec.minutes, spec.replicas, spec.augment, spec.checkpoint)
    if isinstance(classifier, str) and (classifier, 2) in PRESETS:
        if spec.samples is not None:
            raise InputError(
                f"samples is not for the {classifier} classifier, which trains on whole patches. "
                "Give steps or minutes to change how long it trains."
            )
        return given
    if replace(given, checkpoint=None) != NetworkOptions():
        raise InputError(
            "steps, minutes, replicas and augment are for classifier='deep' or 'multiscale' "
            "(--classifier). Choose one of those, or leave them out."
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
