"""Train a model on labelled images."""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from distributed import Client

from sepdask.cluster.connect import connect
from sepdask.errors import InputError, SepdaskWarning, check_bool, whole_number
from sepdask.filters.archive import StrPath
from sepdask.filters.banks import Bank
from sepdask.jobs.train.bank import BankChoice
from sepdask.jobs.train.inputs import MAX_FILTERS, TrainingImages
from sepdask.jobs.train.labels import (
    Names,
    background_class,
    check_names,
    class_names,
    label_sources,
    open_labels,
)
from sepdask.learn.classifiers.fitting import check_classifier, fit_classifier
from sepdask.learn.network.fitting import DeepOptions, fit_deep
from sepdask.learn.sampling.blocks import Area
from sepdask.learn.sampling.label_index import LabelIndex, take_census
from sepdask.learn.sampling.labels import Labelling
from sepdask.learn.sampling.sampler import Sampler
from sepdask.models.features import Features
from sepdask.models.model import Model

_MIN_SAMPLES = 1000


def train(
    images: Any,
    labels: Any,
    *,
    masks: Any = None,
    bank: Bank | Model | StrPath | None = None,
    classifier: Any = "mlp",
    filters: int | None = None,
    size: int | Sequence[int] | None = None,
    rank: int | None = None,
    samples: int | None = None,
    steps: int | None = None,
    minutes: float | None = None,
    replicas: int | None = None,
    augment: bool = True,
    channel: int | str | Sequence[int | str] | None = None,
    zero: str | None = None,
    background: int | None = None,
    names: Names | None = None,
    offsets: Any = None,
    trace_units: str | None = None,
    per_slice: bool = False,
    voxel_size: Sequence[float] | None = None,
    axes: str | None = None,
    level: int | None = None,
    seed: int = 0,
    checkpoint: StrPath | None = None,
    client: Client | None = None,
    workers: int | None = None,
    scheduler: str | None = None,
    memory: str | int | None = None,
    progress: bool = False,
) -> Model:
    """Learn filters, make them separable, and fit a classifier to their responses.

    Parameters
    ----------
    images, labels, masks
        One item or a list, paired in order. An item is a path, a URL or an array of any size.
        Voxels where the mask is 0 are ignored. Labels may also be a crop of the image, an ilastik
        project or an SWC trace, and one image may have a list of them.
    bank
        A bank to use as it is instead of learning one, or a model whose bank is reused, or the
        path of either. With ``rank``, it is made separable first.
    classifier
        "mlp", "logistic", "forest", "deep", or a scikit-learn classifier, whose copy is fitted.
    filters, size, rank
        Learn ``filters`` of ``size``, and replace them by ``rank`` separable ones. The defaults
        are 121, 21 and 25 in 2D, and 49, 13 and 16 in 3D; filters are shorter along axes where
        the voxels are longer. "deep" tunes its filters, and unless ``filters`` or ``bank`` is
        given, they start as ``rank`` Gaussian derivatives of ``size``.
    samples
        About how many labelled voxels to fit to, shared evenly among the classes. The default is
        600,000 for "mlp" and "logistic", and 100,000 otherwise. Not for "deep".
    steps, minutes, replicas, augment
        For "deep": the length of training, by default from the amount of labels; a time after
        which it is to end sooner; how many copies train at once (2); and whether patches are
        mirrored and varied in brightness.
    channel
        The indices or names of the channels to use; by default all.
    zero
        What 0 means in the labels: "background", "unlabelled", or the background of
        "instances". Needed if there is more than one non-zero value.
    background
        The class that is not wanted; by default one named "background" or "bg", or the lowest.
    names
        Names for the classes, by value or in their order. By default, those in the labels' files.
    offsets
        For each item of ``labels``, the index in the image of its first voxel; or None, where it
        is as large as the image or has coordinates that place it.
    trace_units
        What SWC traces are measured in: "voxels" or "micrometres".
    per_slice
        Train a 2D model on the slices of stacks.
    voxel_size
        Micrometres along each spatial axis, in place of what the images declare.
    checkpoint
        A file that keeps the progress of learning filters, as for `learn_filters`; or for
        "deep", of training.
    client, workers, scheduler, memory
        Where to run, as for `segment`. The model does not depend on it.
    """
    check_classifier(classifier)
    check_names(names)
    seed = whole_number("seed", seed, minimum=0)
    rank = None if rank is None else whole_number("rank", rank, maximum=MAX_FILTERS)
    samples = None if samples is None else whole_number("samples", samples, minimum=_MIN_SAMPLES)
    deep = _deep_options(
        classifier, samples, DeepOptions(steps, minutes, replicas, augment, checkpoint)
    )
    inputs = TrainingImages.open(
        images, masks, channel=channel, axes=axes, level=level, voxel_size=voxel_size
    )
    labelling = open_labels(
        inputs, labels, zero=zero, offsets=offsets, trace_units=trace_units, axes=axes, level=level
    )
    choice = BankChoice.of(
        inputs,
        bank,
        filters=filters,
        size=size,
        rank=rank,
        per_slice=check_bool("per_slice", per_slice),
        checkpoint=None if deep else checkpoint,
        deep=deep is not None,
    )
    ndim = len(choice.size)
    spacing = _shared_voxel_size(inputs.voxel_sizes)

    read = [*inputs.sources, *inputs.masks, *label_sources(labelling)]
    with connect(
        client, workers=workers, scheduler=scheduler, memory=memory, inputs=read
    ) as cluster:
        census = take_census(cluster, labelling, show=progress)
        named = class_names(names, labelling, census.classes)
        background = background_class(background, census.classes, names, labelling)
        channels = inputs.channels
        sampler = Sampler(
            cluster,
            labelling,
            census,
            channels=channels,
            background=background,
            seed=seed,
            show=progress,
        )
        banks = choice.banks(sampler, _labelled_areas(labelling, census), seed)
        features = Features(sampler.normalisation(), banks)
        if deep:
            lengths = spacing[-ndim:] if spacing and min(spacing) > 0 else (1.0,) * ndim
            features, fitted = fit_deep(sampler, features, lengths, deep, seed)
        else:
            applied = features.one_slice_deep() if choice.on_slices else features
            fitted = fit_classifier(classifier, sampler, applied, samples, seed)
        intensities = sampler.intensities()

    if zero is None and 0 in census.classes and fitted.precision < 0.5:
        warnings.warn(
            f"{1 - fitted.precision:.0%} of what the model finds in the training images is "
            "labelled 0, which was taken to be background. If only some objects were painted, "
            "paint some background with another value, and say zero='unlabelled' "
            "(--zero unlabelled). If all were, zero='background' silences this.",
            SepdaskWarning,
            stacklevel=2,
        )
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
        intensities=intensities,
    )


def _labelled_areas(labelling: Labelling, census: LabelIndex) -> list[Area] | None:
    """Where to learn filters, if labels mark out a part of the images."""
    images = [example.image for example in labelling.examples]
    blocks = sum(image.n_frames * len(labelling.grid(i)) for i, image in enumerate(images))
    if labelling.is_dense or len(census.places) == blocks:
        return None
    return [(place.example, place.frame, labelling.region(place)) for place in census.places]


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
