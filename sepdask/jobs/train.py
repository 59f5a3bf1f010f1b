"""Train a model on labelled images."""

from __future__ import annotations

import os
import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np
from distributed import Client

from sepdask.engine.cluster import connect
from sepdask.errors import InputError, SepdaskWarning, one_of, whole_number
from sepdask.filters.approximation import approximate, with_unit_norms
from sepdask.filters.archive import StrPath
from sepdask.filters.banks import Bank, SeparableBank
from sepdask.filters.convolution import check_bank
from sepdask.io.source import Source
from sepdask.jobs.training_inputs import TrainingImages, paired
from sepdask.learn.classifiers import check_classifier, fit_classifier
from sepdask.learn.filter_learning import focused, learn_bank
from sepdask.learn.labels import ZERO_MEANINGS, Example, Labelling, take_census
from sepdask.learn.samples import Sampler
from sepdask.models.features import Features
from sepdask.models.loading import load
from sepdask.models.model import Model

_DEFAULT_RANK = {2: 25, 3: 16}
_FEWEST_SAMPLES = 1000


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
    channel: int | Sequence[int] | None = None,
    zero: str | None = None,
    background: int | None = None,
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
        Voxels where the mask is 0 are ignored.
    bank
        A bank to use as it is instead of learning one, or a model whose bank is reused, or the
        path of either. With ``rank``, it is made separable first.
    classifier
        "mlp", "logistic", "forest", or a scikit-learn classifier, of which a copy is fitted.
    filters, size, rank
        Learn ``filters`` of ``size``, and replace them by ``rank`` separable ones. The defaults
        are 121, 21 and 25 in 2D, and 49, 13 and 16 in 3D.
    samples
        About how many labelled voxels to fit to, shared evenly among the classes. The default is
        600,000 for "mlp" and "logistic", and 100,000 otherwise.
    channel
        The index or indices of the channels to use; by default all.
    zero
        What 0 means in the labels: "background", "unlabelled", or the background of
        "instances". Needed if there is more than one non-zero value.
    background
        The class that is not wanted; by default the lowest.
    checkpoint
        A file that keeps the progress of learning filters, as for `learn_filters`.
    client, workers, scheduler, memory
        Where to run, as for `segment`. The model does not depend on it.
    """
    check_classifier(classifier)
    if zero is not None:
        one_of("zero", zero, ZERO_MEANINGS)
    seed = whole_number("seed", seed, minimum=0)
    rank = None if rank is None else whole_number("rank", rank)
    samples = None if samples is None else whole_number("samples", samples, minimum=_FEWEST_SAMPLES)
    inputs = TrainingImages.open(images, masks, channel=channel, axes=axes, level=level)
    labelling = Labelling(_examples(inputs, labels, axes, level), zero)
    n_filters, taps = inputs.bank_shape("filters", filters, size)
    if bank is not None:
        bank = _given_bank(
            bank, len(taps), learning=any(v is not None for v in (filters, size, checkpoint))
        )
    voxel_size = _shared_voxel_size(inputs.sources)

    read = [*inputs.sources, *inputs.masks, *(e.labels for e in labelling.examples)]
    with connect(
        client, workers=workers, scheduler=scheduler, memory=memory, inputs=read
    ) as cluster:
        census = take_census(cluster, labelling, show=progress)
        background = _background(background, census.classes)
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
        if bank is None:
            bank = focused(
                learn_bank(
                    cluster,
                    inputs.sources,
                    inputs.masks,
                    channels=channels,
                    n_filters=n_filters,
                    size=taps,
                    seed=seed,
                    checkpoint=checkpoint,
                    progress=progress,
                )
            )
            rank = rank or min(_DEFAULT_RANK[len(taps)], n_filters)
        if rank is not None:
            bank = approximate(with_unit_norms(bank), rank=rank, seed=seed)
        if isinstance(bank, SeparableBank):
            bank = bank.basis  # classifiers project or whiten, so combining first adds nothing
        features = Features(sampler.normalisation(), (bank,) * len(channels))
        fitted = fit_classifier(classifier, sampler, features, samples, seed)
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
        voxel_size=voxel_size,
        intensities=intensities,
    )


def _examples(
    inputs: TrainingImages, labels: Any, axes: str | None, level: int | None
) -> list[Example]:
    first, examples = inputs.sources[0], []
    painted = paired(labels, inputs.sources, "labels", axes, level)
    for image, label, mask in zip(inputs.sources, painted, inputs.masks, strict=True):
        if image.n_channels != first.n_channels:
            raise InputError(
                f"{image.name} has {image.n_channels} channel(s), but {first.name} has "
                f"{first.n_channels}. One model takes images with the same channels."
            )
        if label is None:
            raise InputError(f"{image.name} has no labels. Give them, or leave the image out.")
        examples.append(Example(image, label, mask))
    return examples


def _given_bank(given: Any, ndim: int, *, learning: bool) -> Bank:
    bank: Any = load(given) if isinstance(given, str | os.PathLike) else given
    if isinstance(bank, Model):
        bank = bank.features.banks[0]  # train gives every channel the same
    check_bank(bank)
    if learning:
        raise InputError(
            "filters, size and checkpoint are for a bank to learn. Give them or bank, not both."
        )
    if bank.ndim != ndim:
        raise InputError(f"The bank is {bank.ndim}D, but the images are {ndim}D. Use another bank.")
    return bank


def _background(given: int | None, classes: tuple[int, ...]) -> int:
    if given is None:
        return classes[0]
    if whole_number("background", given, minimum=0) not in classes:
        raise InputError(f"background is {given}, but must be one of the classes {list(classes)}.")
    return int(given)


def _shared_voxel_size(sources: Sequence[Source]) -> tuple[float, ...] | None:
    sizes = np.array([source.voxel_size for source in sources if source.voxel_size is not None])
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
